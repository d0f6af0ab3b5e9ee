"""The small files that a run writes beside its model."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxgraft.atomic import write_atomically
from onnxgraft.errors import InputError
from onnxgraft.paths import validate_path


def check_unused(path: Path, in_use: Iterable[object]) -> None:
    """Raise `InputError` if `path` is one of the paths in `in_use`."""
    others = [validate_path(other).resolve() for other in in_use if isinstance(other, str | os.PathLike)]
    if validate_path(path).resolve() in others:
        raise InputError(f"{path}: this run uses that file; choose another name")


def check_writable(path: Path, in_use: Iterable[object] = ()) -> None:
    """Raise `InputError` if `path` is among `in_use` or cannot be a file, before any work is done."""
    check_unused(path, in_use)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"{path}: {'this is a directory' if path.is_dir() else 'there is no such directory'}")


def write_text(path: Path, text: str) -> None:
    """Replace `path` atomically with `text`. A symbolic link or a pipe is written in place."""
    data = text.encode(errors="backslashreplace")
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):
            path.write_bytes(data)
        else:
            write_atomically(path, data)
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror}") from None


def write_json(path: Path, data: Any) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n")
