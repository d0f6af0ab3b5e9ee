"""`onnxgraft rules fmt` and `onnxgraft rules convert`"""

from pathlib import Path

import click

from onnxgraft.cli import display, options


@click.command("fmt")
@click.argument("paths", nargs=-1, required=True, type=options.PATH, metavar="PATH...")
@click.option("--check", is_flag=True, help="Write nothing, and fail if a file would change.")
@options.as_json
def format_files(paths: tuple[Path, ...], check: bool, as_json: bool) -> None:
    """Format .graft files, or directories of them. Comments are kept."""
    from onnxgraft import format_rules

    result = format_rules(*paths, check=check)
    if as_json:
        display.print_json(result.to_json())
    else:
        for path in result.changed:
            click.echo(f"{'would format' if check else 'formatted'} {display.escape_controls(path)}")
        click.echo(f"{len(result.files) - len(result.changed)} of {len(result.files)} file(s) already formatted")
    raise SystemExit(int(check and bool(result.changed)))


@click.command()
@click.argument("path", type=options.PATH)
@click.option("-o", "--output", type=options.PATH, required=True, help="A .json file, a .graft file or a directory.")
@options.as_json
def convert(path: Path, output: Path, as_json: bool) -> None:
    """Convert a pack or rule file between rule text and JSON trees.

    \b
    Examples:
      onnxgraft rules convert my-rules.graft -o my-rules.json
      onnxgraft rules convert my-rules.json -o my-rules.graft
      onnxgraft rules convert acme.json -o acme
    """
    from onnxgraft import convert_rules

    files = list(map(str, convert_rules(path, output)))
    if as_json:
        display.print_json({"files": files})
    else:
        click.echo(f"wrote {display.escape_controls(', '.join(files))}")
