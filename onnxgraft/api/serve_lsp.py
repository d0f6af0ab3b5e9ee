"""`onnxgraft.serve_lsp`"""

from importlib.util import find_spec

from onnxgraft.errors import InputError
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def serve_lsp() -> None:
    """Run the language server on stdin and stdout until the client exits."""
    if find_spec("pygls") is None:
        raise InputError("the language server needs pygls; install it with: pip install 'onnxgraft[lsp]'")
    from onnxgraft.lsp.server import create_server

    create_server().start_io()
