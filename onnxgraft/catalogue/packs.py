"""Reads packs and rule files into a catalogue."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from onnxgraft.catalogue.cache import hash_text
from onnxgraft.catalogue.catalogue import Bound, Capability, Catalogue, Parameter, Validator
from onnxgraft.catalogue.document import Document, as_list, read_text
from onnxgraft.catalogue.examples import parse_with_examples
from onnxgraft.catalogue.modules import MODULES_FORMAT, Linker, ModuleSource
from onnxgraft.catalogue.targets import read_gates, read_target
from onnxgraft.catalogue.tree_reader import render_definition, render_guards, render_statements
from onnxgraft.dsl import parser
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.checker import Checker
from onnxgraft.dsl.namespace import Module
from onnxgraft.dsl.source import RuleError, Span
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.paths import is_examples_file

_FLAG_LIST_KEYS = ("requires", "conflicts", "precedes", "cures")
_PACK_KEYS = {"capabilities", "validators", "targets"}

_Declarations = tuple[s.Declaration, ...]


class ParsedPack(NamedTuple):
    source: ModuleSource
    capabilities: list[tuple[Capability, list[s.Rule]]]
    validators: list[Validator]  # like the rules, their queries are unchecked


class PackReader:
    """Adds files, whose text `read_file` returns, to `catalogue`."""

    def __init__(self, catalogue: Catalogue, is_builtin: bool, read_file: Callable[[Path], str] = read_text) -> None:
        self.catalogue = catalogue
        self.is_builtin = is_builtin
        self._read_file = read_file
        self._parsed: dict[Path, _Declarations] = {}
        self._listed_files: set[Path] = set()  # the rule files of packs
        self._flags: dict[str, Span] = {}
        self._flag_references: list[tuple[str, Span]] = []
        self._validators: dict[str, Span] = {}

    def read(self, files: Sequence[Path], explicit_paths: Sequence[Path]) -> None:
        """Read `files`. JSON files that are not packs are skipped, unless they are in `explicit_paths`."""
        packs: list[ParsedPack] = []
        targets: list[tuple[Document, Any]] = []
        files = [path for path in files if not is_examples_file(path)]  # each is read with its rule file
        for path in (path for path in files if path.suffix.lower() != ".graft"):
            document = Document(path, self._read_and_hash(path))
            if path in explicit_paths or (isinstance(document.data, dict) and is_pack(document.data)):
                document.validate("pack.schema.json")
                packs.append(self._parse_pack(document))
                targets += ((document, entry) for entry in document.data.get("targets", ()))
        standalone_files = [
            path for path in files if path.suffix.lower() == ".graft" and path.resolve() not in self._listed_files
        ]
        for path in (path for path in standalone_files if path in explicit_paths and not self._parse_file(path)):
            raise InputError(f"{path}: holds no rule and no definition")
        packs += map(self._parse_standalone_file, standalone_files)
        linker = Linker(self.catalogue, [pack.source for pack in packs])
        for pack in packs:
            self.add_pack(pack, linker.link_module(pack.source.module))
        self._read_targets(targets)
        self._check_references()

    def _read_and_hash(self, path: Path) -> str:
        text = self._read_file(path)
        self.catalogue.files[str(path.absolute())] = hash_text(text)
        return text

    def _parse_file(self, path: Path) -> _Declarations:
        if path.resolve() not in self._parsed:
            self._parsed[path.resolve()] = parse_with_examples(path, self._read_and_hash)
        return self._parsed[path.resolve()]

    def _parse_standalone_file(self, path: Path) -> ParsedPack:
        declarations = self._parse_file(path)
        source = ModuleSource(Module(path.stem, str(path), os.path.abspath(path), self.is_builtin), declarations)
        if not (rules := _filter_rules(declarations)):
            return ParsedPack(source, [], [])
        flag = get_standalone_flag(path)
        capability = Capability(flag, path.stem, f"The rules in {path.name}.", default=True, span=rules[0].span)
        return ParsedPack(source, [(capability, rules)], [])

    def _parse_pack(self, document: Document) -> ParsedPack:
        data, capabilities = document.data, []
        files = self._parse_sources(document, data)
        if misplaced_rules := [rule for declarations in files for rule in _filter_rules(declarations)]:
            raise RuleError(
                misplaced_rules[0].span, 'a rule belongs to a capability; list this file under one\'s "sources"'
            )
        files.append(parse_inline_definitions(document))
        for entry in data.get("capabilities", ()):
            files += (rule_files := self._parse_sources(document, entry))
            rules = [rule for declarations in rule_files for rule in _filter_rules(declarations)]
            rules += (parse_inline_rule(document, definition_json) for definition_json in entry.get("rules", ()))
            capabilities.append((_read_capability(document, entry), rules))
        source = ModuleSource(
            Module(str(data["name"]), str(document.path), os.path.abspath(document.path), self.is_builtin),
            list({id(declaration): declaration for declarations in files for declaration in declarations}.values()),
            [s.Import(str(name), span=document.get_span(name)) for name in data.get("imports", ())],
            MODULES_FORMAT if self.is_builtin else data["format"],
        )
        for entry in (*data.get("capabilities", ()), *data.get("validators", ())):
            flags = (flag for key in _FLAG_LIST_KEYS for flag in entry.get(key, ()))
            self._flag_references += ((str(flag), document.get_span(flag)) for flag in flags)
        validators = [_read_validator(document, entry) for entry in data.get("validators", ())]
        return ParsedPack(source, capabilities, validators)

    def add_pack(self, pack: ParsedPack, checker: Checker) -> None:
        for capability, rules in pack.capabilities:
            self._add_capability(capability, rules, checker)
        for validator in pack.validators:
            _register_name(self._validators, validator.name, validator.span)
            query = validator.query and self.check_rule(validator.query, checker)
            self.catalogue.validators[validator.name] = replace(validator, query=query)

    def check_rule(self, rule: s.Rule, checker: Checker, parameters: Iterable[str] = ()) -> s.Rule | None:
        """The checked `rule`. A subclass may return None for an invalid one, which is then omitted."""
        return checker.check_rule(rule, parameters)

    def _parse_sources(self, document: Document, entry: dict[str, Any]) -> list[_Declarations]:
        paths = [find_source_file(document, name) for name in entry.get("sources", ())]
        self._listed_files.update(path.resolve() for path in paths)
        return list(map(self._parse_file, paths))

    def _add_capability(self, capability: Capability, rules: list[s.Rule], checker: Checker) -> None:
        _register_name(self._flags, capability.flag, capability.span)
        names: dict[str, Span] = {}
        for rule in rules:
            _register_name(names, rule.name, rule.span)
        checked = tuple(filter(None, (self.check_rule(rule, checker, capability.parameters) for rule in rules)))
        if not self.is_builtin:  # a built-in pack that an editor reloads keeps its position
            self.catalogue.capabilities.pop(capability.flag, None)
        self.catalogue.capabilities[capability.flag] = replace(capability, rules=checked, is_builtin=self.is_builtin)

    def _read_targets(self, pending: list[tuple[Document, Any]]) -> None:
        while pending:
            names = [entry["name"].lower() for _, entry in pending]
            parents = (entry.get("extends", "").lower() for _, entry in pending)
            ready = (index for index, parent in enumerate(parents) if parent not in names[:index] + names[index + 1 :])
            target = read_target(*pending.pop(next(ready, 0)), self.catalogue.targets)
            self.catalogue.targets[target.name] = target

    def _check_references(self) -> None:
        capabilities = self.catalogue.capabilities
        for flag, span in self._flag_references:
            if flag not in capabilities:
                raise RuleError(span, f"names the unknown capability '{flag}'{format_suggestion(flag, capabilities)}")
        for capability in (capabilities[flag] for flag in self._flags):
            for flag in capability.requires:
                if capabilities[flag].numerics == "lossy" and capability.numerics != "lossy":
                    raise RuleError(capability.span, f"requires the lossy '{flag}', so it must be lossy itself")
                if capabilities[flag].changes_interface and not capability.changes_interface:
                    raise RuleError(capability.span, f"requires '{flag}', so it must set changes_interface too")


def get_standalone_flag(path: Path) -> str:
    """The flag of the capability that the rule file `path` becomes if no pack lists it."""
    return re.sub(r"[^\w-]+", "-", path.stem)


def find_source_file(document: Document, name: str) -> Path:
    """The file that `name`, a string in a `sources` list of `document`, refers to."""
    path = document.path.parent / name.replace("\\", "/")
    if not path.is_file():
        sibling_names = (sibling.name for sibling in document.path.parent.glob("*.graft"))
        raise RuleError(document.get_span(name), f"there is no file '{path}'{format_suggestion(name, sibling_names)}")
    return path


def is_pack(data: dict[str, Any]) -> bool:
    return {"format", "name"} <= data.keys() or bool(_PACK_KEYS & data.keys() and {"format", "name"} & data.keys())


def _filter_rules(declarations: _Declarations) -> list[s.Rule]:
    return [declaration for declaration in declarations if isinstance(declaration, s.Rule)]


def _register_name(spans_by_name: dict[str, Span], name: str, span: Span) -> None:
    if name in spans_by_name:
        raise RuleError(span, f"'{name}' is already defined at {spans_by_name[name].location}")
    spans_by_name[name] = span


def _read_setting(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_read_setting, value))
    return str(value) if isinstance(value, str) else value


def _read_capability(document: Document, entry: dict[str, Any]) -> Capability:
    parameters = {}
    for name, definition_json in entry.get("parameters", {}).items():
        default, description = (
            Parameter(**definition_json) if isinstance(definition_json, dict) else Parameter(definition_json)
        )
        parameters[name] = Parameter(_read_setting(default), str(description))
    return Capability(
        flag=str(entry["flag"]),
        pack=str(document.data["name"]),
        description=str(entry.get("description", "")),
        numerics=str(entry["numerics"]),
        objectives=tuple(map(str, entry.get("objectives", ()))),
        precision=str(entry["precision"]) if "precision" in entry else None,
        bound=Bound(**entry["bound"]) if "bound" in entry else None,
        changes_interface=entry.get("changes_interface", False),
        default=entry.get("default", False),
        when=read_gates(document, entry.get("when", [])),
        unless=read_gates(document, entry.get("unless", [])),
        phases=tuple(map(str, as_list(entry.get("phase", "simplify")))),
        priority=entry.get("priority", 0),
        is_ordered=entry.get("ordered", False),
        precedes=tuple(map(str, entry.get("precedes", ()))),
        requires=tuple(map(str, entry.get("requires", ()))),
        conflicts=tuple(map(str, entry.get("conflicts", ()))),
        parameters=parameters,
        engine_pass=str(entry["pass"]) if "pass" in entry else None,
        span=document.get_span(entry["flag"]),
    )


def _read_validator(document: Document, entry: dict[str, Any]) -> Validator:
    span = document.get_span(entry["name"])
    if "match" in entry and "limit" in entry:
        raise RuleError(span, 'a validator has either "match" or "limit", not both')
    if not ("match" in entry or "limit" in entry or entry.get("cures")):
        raise RuleError(span, 'a validator needs "match", "limit", or "cures" whose rules say where it fires')
    return Validator(
        name=str(entry["name"]),
        severity=str(entry["severity"]),
        message=str(entry["message"]),
        when=read_gates(document, entry.get("when", [])),
        unless=read_gates(document, entry.get("unless", [])),
        query=parse_inline_rule(document, entry) if "match" in entry else None,
        limit=str(entry["limit"]) if "limit" in entry else None,
        cures=tuple(map(str, entry.get("cures", ()))),
        source=str(entry.get("source", "")),
        span=span,
    )


def parse_inline_definitions(document: Document) -> _Declarations:
    """The unchecked `definitions` of the pack `document`."""
    entries = document.data.get("definitions", ())
    return tuple(parser.parse_file(render_definition(document, entry))[0] for entry in entries)


def parse_inline_rule(document: Document, entry: dict[str, Any]) -> s.Rule:
    """The unchecked rule of a JSON object with `name` and `match`, and perhaps `where` and `replace`."""
    statements = parser.parse_statements(render_statements(document, entry["match"])) + _parse_guards(
        document, entry.get("where", [])
    )
    lets, replacements = (
        parser.parse_replacements(render_statements(document, entry["replace"])) if "replace" in entry else ((), ())
    )
    examples = tuple(
        s.Example(key == "matches", str(text), span=document.get_span(text))
        for key in ("matches", "misses")
        for text in as_list(entry.get(key, []))
    )
    return s.Rule(str(entry["name"]), statements + lets, replacements, examples, span=document.get_span(entry["name"]))


def _parse_guards(document: Document, lines: Any) -> tuple[s.Statement, ...]:
    """Parse `lines` as one guard per line or, if that fails, as one multi-line text."""
    with suppress(RuleError):
        return tuple(guard for line in as_list(lines) for guard in parser.parse_guards(render_guards(document, [line])))
    return parser.parse_guards(render_guards(document, lines))
