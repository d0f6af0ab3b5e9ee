"""The user's libraries of custom operators for ONNX Runtime. Only worker processes load them."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onnxgraft.errors import InputError
from onnxgraft.runtimes.base import RunError
from onnxgraft.runtimes.worker import CUSTOM_OP_LIBRARIES, Worker


def get_custom_op_libraries() -> tuple[str, ...]:
    return CUSTOM_OP_LIBRARIES.get()


@contextmanager
def use_custom_op_libraries(paths: Sequence[str | os.PathLike[str]] | str | os.PathLike[str]) -> Iterator[None]:
    """Make each `Worker` that is created in the block register `paths`. Raises `InputError` if one does not load."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    for path in paths:
        if not os.path.isfile(path):
            raise InputError(f"{path}: no such file")
        with Worker() as worker:
            try:
                worker.call(_register_library, os.path.abspath(path))
            except RunError as error:
                raise InputError(f"{path}: ONNX Runtime cannot load it as a custom operator library: {error}") from None
    with CUSTOM_OP_LIBRARIES.set(tuple(map(os.path.abspath, paths))):
        yield


def _register_library(path: str) -> None:
    from onnxgraft.runtimes.ort import check_custom_op_library

    check_custom_op_library(path)
