"""Gives a model a path that a runtime can load."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxgraft.model.graph import Model
from onnxgraft.model.io.read import ModelSource, read_model
from onnxgraft.model.io.text import TEXT_SUFFIXES
from onnxgraft.model.io.write import write_model


@contextmanager
def open_temporary_copy(model: Model) -> Iterator[Path]:
    """Yield the path of a binary copy of `model`, which is removed on exit."""
    with TemporaryDirectory(prefix="onnxgraft-", ignore_cleanup_errors=True) as directory:
        write_model(model, path := Path(directory, "model.onnx"))
        yield path


@contextmanager
def open_as_file(source: ModelSource) -> Iterator[Path]:
    """Yield the path of `source`, or that of a temporary copy if it is in memory."""
    if isinstance(source, str | os.PathLike):
        yield Path(source)
        return
    with open_temporary_copy(read_model(source)) as path:
        yield path


@contextmanager
def open_as_binary_file(model: Model) -> Iterator[Path]:
    """Yield the file of the unedited `model`, or a copy if runtimes reject it: text, or links to external data."""
    path = model.source
    has_links = path and model.weights_files and any(file.is_symlink() for file in (path, *model.weights_files))
    if path and not has_links and path.suffix.lower() not in TEXT_SUFFIXES:
        yield path
        return
    with open_temporary_copy(model) as path:
        yield path
