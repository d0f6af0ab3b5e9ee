"""`onnxgraft.format_rules`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxgraft.catalogue.document import read_text
from onnxgraft.catalogue.loader import list_pack_files
from onnxgraft.dsl.formatter import format_source
from onnxgraft.dsl.source import Source
from onnxgraft.errors import InputError
from onnxgraft.output_files import write_text
from onnxgraft.paths import StrPath, validate_path


@dataclass(frozen=True)
class FormatResult:
    files: tuple[Path, ...]
    changed: tuple[Path, ...]

    def to_json(self) -> dict[str, Any]:
        return {"files": list(map(str, self.files)), "changed": list(map(str, self.changed))}


def format_rules(*paths: StrPath, check: bool = False) -> FormatResult:
    """Format the `.graft` files in `paths`, which are files or directories. With `check`, write nothing."""
    files = {file.resolve(): file for path in map(validate_path, paths) for file in _list_rule_files(path)}
    sources = {file: Source(str(file), read_text(file)) for file in files.values()}
    changed = {file: text for file, source in sources.items() if (text := format_source(source)) != source.text}
    if not check:
        for file, text in changed.items():
            write_text(file.resolve(), text)
    return FormatResult(tuple(sources), tuple(changed))


def _list_rule_files(path: Path) -> list[Path]:
    if path.is_dir():
        return [validate_path(file) for file in list_pack_files(path) if file.suffix.lower() == ".graft"]
    if path.exists() and path.suffix.lower() != ".graft":
        raise InputError(f"{path}: only .graft files are formatted; give one, or a directory")
    return [path]
