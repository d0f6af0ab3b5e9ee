"""Checks one file in the context of its pack, with unsaved text, for the language server."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.document import read_text
from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY, get_rule_file, load_builtin_rules, load_without_warnings
from onnxgraft.catalogue.packs import PackReader, ParsedPack, is_pack
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.checker import Checker
from onnxgraft.dsl.namespace import PRELUDE, Namespace
from onnxgraft.dsl.source import RuleError, Source, Span
from onnxgraft.errors import InputError
from onnxgraft.lint.diagnostic import LintDiagnostic
from onnxgraft.lint.static import check_statically, sort_diagnostics

_MAX_PACK_DISTANCE = 3  # directories between a rule file and the pack that lists it
_MAX_NEIGHBOURS = 200  # files that are read in search of a pack


class FileAnalysis(NamedTuple):
    diagnostics: list[LintDiagnostic]  # all located in the file
    definitions: dict[str, s.Definition]  # those that are visible in it
    catalogue: Catalogue


def analyze_file(path: Path, texts: Mapping[Path, str]) -> FileAnalysis:
    """Check the pack or rule file `path`. `texts` override the contents of files. Bad input gives diagnostics."""
    path, buffers = Path(os.path.abspath(path)), {os.path.realpath(file): text for file, text in texts.items()}

    def read_file(file: Path) -> str:
        text = buffers.get(os.path.realpath(file))
        return read_text(file) if text is None else text

    base = load_builtin_rules()
    with suppress(InputError):
        base = load_without_warnings()  # with the installed packs
    reader = _TolerantReader(base.merge_with(Catalogue()), path, read_file)
    diagnostics = []
    try:
        reader.read_with_imports(_find_pack(get_rule_file(path), read_file))
        # A profile's limits may be read in any file of its pack.
        only_file = str(path) if path.suffix.lower() == ".graft" else ""
        diagnostics = check_statically(reader.catalogue, base, read_file, only_file)
    except InputError as error:
        reader.errors.append(error)
    diagnostics = [diagnostic for diagnostic in diagnostics if Path(diagnostic.span.source.path) == path]
    diagnostics += filter(None, (_describe_error(error, path) for error in reader.errors))
    return FileAnalysis(sort_diagnostics(diagnostics), reader.visible_definitions, reader.catalogue)


class _TolerantReader(PackReader):
    """Skips invalid rules, and records their `errors` and the `visible_definitions` of `path`."""

    def __init__(self, catalogue: Catalogue, path: Path, read_file: Callable[[Path], str]) -> None:
        super().__init__(catalogue, path.is_relative_to(BUILTIN_DIRECTORY), read_file)
        self.path = path
        self.errors: list[InputError] = []
        preludes = [module for module in catalogue.modules.values() if module.is_builtin and module.name == PRELUDE]
        self.visible_definitions = Namespace(preludes).list_visible(str(path))

    def read_with_imports(self, pack_path: Path) -> None:
        """Read `pack_path`, and the packs and rule files near it that it imports, directly or not."""
        files = [pack_path]
        for file in files:
            for name in _list_imports(file, self._read_file, self._parse_file):
                neighbour = None if self.is_builtin else _find_module(name, file, self._read_file)
                if neighbour and neighbour not in files:
                    files.append(neighbour)
        self.read(files, [file for file in files if file.suffix.lower() != ".graft"])

    def add_pack(self, pack: ParsedPack, checker: Checker) -> None:
        if pack.source.module.path == str(self.path) or self._has_file(pack):
            self.visible_definitions = checker.namespace.list_visible(str(self.path)) | checker.definitions
        super().add_pack(pack, checker)

    def _has_file(self, pack: ParsedPack) -> bool:
        return any(declaration.span.source.path == str(self.path) for declaration in pack.source.declarations)

    def check_rule(self, rule: s.Rule, checker: Checker, parameters: Iterable[str] = ()) -> s.Rule | None:
        try:
            return super().check_rule(rule, checker, parameters)
        except RuleError as error:
            self.errors.append(error)
            return None


def _describe_error(error: InputError, path: Path) -> LintDiagnostic:
    """An error in another file is shown at the start of `path`."""
    if isinstance(error, RuleError) and Path(error.span.source.path) == path:
        return LintDiagnostic("load", "error", "", error.span, error.message)
    return LintDiagnostic("load", "error", "", Span(Source(str(path), ""), 0, 0), str(error).partition("\n")[0])


def _iter_packs(files: Iterable[Path], read_file: Callable[[Path], str]) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in islice(files, _MAX_NEIGHBOURS):
        try:
            data = json.loads(read_file(file))
        except InputError, ValueError, RecursionError:
            continue
        if isinstance(data, dict) and is_pack(data):
            yield file, data


def _list_sources(pack_path: Path, data: dict[str, Any]) -> list[Path]:
    """The rule files of the unvalidated pack `data`."""
    try:
        names = [name for entry in (data, *data.get("capabilities", ())) for name in entry.get("sources", ())]
        return [Path(os.path.normpath(pack_path.parent / name.replace("\\", "/"))) for name in names]
    except AttributeError, TypeError:
        return []


def _find_pack(path: Path, read_file: Callable[[Path], str]) -> Path:
    """The nearest pack that lists `path`, or else `path`."""
    files = (file for directory in path.parents[:_MAX_PACK_DISTANCE] for file in sorted(directory.glob("*.json")))
    packs = _iter_packs(files, read_file) if path.suffix.lower() == ".graft" else ()
    return next((file for file, data in packs if path in _list_sources(file, data)), path)


def _list_imports(
    path: Path, read_file: Callable[[Path], str], parse_rules: Callable[[Path], Iterable[s.Declaration]]
) -> list[str]:
    names: list[str] = []
    sources = [path] if path.suffix.lower() == ".graft" else []
    for _, data in () if sources else _iter_packs([path], read_file):
        names += map(str, imports) if isinstance(imports := data.get("imports"), list) else ()
        sources = [source for source in _list_sources(path, data) if os.path.isfile(source)]
    return names + [line.pack for source in sources for line in parse_rules(source) if isinstance(line, s.Import)]


def _find_module(name: str, importer: Path, read_file: Callable[[Path], str]) -> Path | None:
    """The pack or rule file `name` in the directory of `importer`, or the pack in a directory next to or below it."""
    directory = importer.parent
    searches = ((directory, "*.json"), (directory, "*/pack.json"), (directory.parent, "*/pack.json"))
    files = (file for root, pattern in searches for file in sorted(root.glob(pattern)))
    pack = next((file for file, data in _iter_packs(files, read_file) if data.get("name") == name), None)
    rule_file = directory / f"{name}.graft"
    is_standalone = os.path.isfile(rule_file) and _find_pack(rule_file, read_file) == rule_file
    return pack or (rule_file if is_standalone else None)
