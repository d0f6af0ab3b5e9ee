"""`onnxgraft lsp`"""

import click


@click.command()
@click.option("--stdio", is_flag=True, expose_value=False, help="Has no effect. Some editors pass it.")
def lsp() -> None:
    """Run the language server for rule files, on stdin and stdout."""
    from onnxgraft import serve_lsp

    serve_lsp()
