"""Names the weights file of an output, and finds the weights files that replacing an output orphans."""

import filecmp
import re
from pathlib import Path

from google.protobuf.message import DecodeError

from onnxgraft.errors import InputError
from onnxgraft.model.io.text import TEXT_SUFFIXES
from onnxgraft.model.io.wire import read_without_raw_data
from onnxgraft.model.regions import SourceFile

MAX_SIBLINGS = 1000  # in a larger directory, searching for other references to a weights file takes too long
MAX_TEXT_BYTES = 64 << 20  # a longer text file is not searched, and is assumed to reference every weights file


def get_weights_prefix(model_path: Path) -> str:
    """Runtimes reject two consecutive dots in a location, and protobuf rejects surrogates."""
    return re.sub(r"[.\ud800-\udfff]+", ".", f"{model_path.name}.")


def format_weights_name(model_path: Path, digest: int) -> str:
    return f"{get_weights_prefix(model_path)}{digest:08x}.data"


def find_weights_name(weights_path: Path, model_path: Path, digest: int) -> str:
    """The first name from `digest` on that, beside `model_path`, is unused or has the contents of `weights_path`.

    `digest` covers only samples of the file, so equal digests do not imply equal contents.
    """
    while True:
        candidate = model_path.with_name(format_weights_name(model_path, digest))
        if not candidate.is_symlink() and (
            not candidate.exists() or filecmp.cmp(weights_path, candidate, shallow=False)
        ):
            return candidate.name
        digest = (digest + 1) % 2**32


def find_exclusive_weights(model_path: Path) -> set[Path]:
    """The weights files that onnxgraft wrote for `model_path`, and that no other file in its directory references."""
    name_pattern = re.compile(re.escape(get_weights_prefix(model_path)) + r"[0-9a-f]{8}\.data")
    try:
        siblings = list(model_path.parent.iterdir()) if model_path.is_file() and not model_path.is_symlink() else []
        candidates = {path for path in siblings if name_pattern.fullmatch(path.name) and not path.is_symlink()}
        if not candidates or len(siblings) > MAX_SIBLINGS:
            return set()
        other_files = [path for path in siblings if path.name != model_path.name and path.is_file()]
        candidates = _filter_referenced(candidates, model_path)
        for other in other_files:
            candidates -= {path for path in candidates if path != other and path.samefile(other)}  # a link to it
            if not other.name.endswith("data"):  # a weights file is not a model, and is slow to parse as one
                candidates -= _filter_referenced(candidates, other)
    except OSError, InputError:  # an unreadable file may reference them
        return set()
    return candidates


def _filter_referenced(weights_paths: set[Path], model_path: Path) -> set[Path]:
    file, is_text = SourceFile(model_path), model_path.suffix.lower() in TEXT_SUFFIXES
    if is_text and file.size > MAX_TEXT_BYTES:
        return weights_paths
    try:
        content = file.read(0, file.size) if is_text else read_without_raw_data(file)
    except DecodeError:
        return set()
    return {path for path in weights_paths if path.name.encode() in content}
