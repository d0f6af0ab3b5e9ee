"""The location of the built-in data, and validation of caller-supplied paths."""

import errno
import os
from pathlib import Path

from onnxgraft.errors import InputError

RULES_DIRECTORY = Path(__file__).with_name("rules")  # the built-in packs, profiles and schemas
EXAMPLES_SUFFIX = ".examples.graft"

StrPath = str | os.PathLike[str]


def validate_path(name: StrPath) -> Path:
    """Raises `InputError` if no file can have `name`, which `Path.exists` would report as a missing file."""
    path = Path(name)
    try:
        path.stat()
    except ValueError:
        raise InputError(f"{str(path)!r}: no file can have this name") from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(f"{path}: its symbolic links form a loop") from None
        if error.errno == errno.ENAMETOOLONG:
            raise InputError(f"{path}: {error.strerror}") from None
    return path


def is_examples_file(path: Path) -> bool:
    return path.name.lower().endswith(EXAMPLES_SUFFIX)


def get_examples_path(rule_path: Path) -> Path:
    """The sibling file that may hold the examples of the rules in `rule_path`."""
    return rule_path.with_suffix(EXAMPLES_SUFFIX)
