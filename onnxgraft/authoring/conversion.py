"""Converts packs and rule files between rule text and JSON trees."""

import os
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from onnxgraft.catalogue.document import Document, read_text
from onnxgraft.catalogue.examples import parse_with_examples
from onnxgraft.catalogue.loader import load_without_warnings
from onnxgraft.catalogue.modules import MODULES_FORMAT
from onnxgraft.catalogue.packs import (
    find_source_file,
    get_standalone_flag,
    parse_inline_definitions,
    parse_inline_rule,
)
from onnxgraft.catalogue.tree_writer import encode_definition, encode_rule, format_json
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.formatter import format_source
from onnxgraft.dsl.parser import parse_file
from onnxgraft.dsl.printer import to_text
from onnxgraft.dsl.source import RuleError, Source
from onnxgraft.errors import InputError
from onnxgraft.paths import get_examples_path, is_examples_file

_STRING_OR_COMMENT = re.compile(r'""".*?"""|"[^"\n]*"|# ?(?P<comment>[^\n]*)', re.DOTALL)
_STANDALONE_SETTINGS = {"numerics": "rounding", "default": True}


class Described(NamedTuple):
    declaration: Any  # a rule or a definition
    description: str


@dataclass
class PackContents:
    """A pack, independent of the notation of its rules."""

    data: dict[str, Any]  # its JSON, without sources, definitions and rules
    definitions: list[Described] = field(default_factory=list)
    rules: list[list[Described]] = field(default_factory=list)  # for each capability
    queries: dict[int, s.Rule] = field(default_factory=dict)  # by the index of a validator
    files: list[Path] = field(default_factory=list)  # that it was read from


def read_contents(path: Path) -> PackContents:
    if is_examples_file(path):
        raise InputError(f"{path}: holds only examples; convert the file of their rules, which includes them")
    if path.suffix.lower() == ".graft":
        return _read_standalone_file(path)
    path = path / "pack.json" if path.is_dir() else path
    return read_pack(Document(path, read_text(path)))


def read_pack(document: Document) -> PackContents:
    document.validate("pack.schema.json")
    data = document.data
    contents = PackContents(_omit_keys(data, "sources", "definitions"), files=[document.path])

    def read_sources(entry: dict[str, Any]) -> list[Described]:
        paths = (find_source_file(document, name) for name in entry.get("sources", ()))
        return [rule for path in paths for rule in _read_rule_file(path, contents)]

    if misplaced_rules := read_sources(data):
        raise RuleError(misplaced_rules[0].declaration.span, "this rule is in the sources of no capability")
    for entry, definition in zip(data.get("definitions", ()), parse_inline_definitions(document), strict=True):
        contents.definitions.append(Described(definition, entry.get("description", "")))
    for entry in data.get("capabilities", ()):
        inline_rules = [
            Described(parse_inline_rule(document, rule), rule.get("description", "")) for rule in entry.get("rules", ())
        ]
        contents.rules.append(read_sources(entry) + inline_rules)
    if "capabilities" in data:
        contents.data["capabilities"] = [_omit_keys(entry, "sources", "rules") for entry in data["capabilities"]]
    for index, entry in enumerate(data.get("validators", ())):
        if "match" in entry:
            contents.queries[index] = parse_inline_rule(document, entry)
    return contents


def _omit_keys(entry: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key not in keys}


def _read_standalone_file(path: Path) -> PackContents:
    contents = PackContents({"format": MODULES_FORMAT, "name": path.stem})
    if rules := _read_rule_file(path, contents):
        contents.data["capabilities"] = [{"flag": get_standalone_flag(path), **_STANDALONE_SETTINGS}]
        contents.rules.append(rules)
    elif not contents.definitions:
        raise InputError(f"{path}: holds no rule and no definition")
    with suppress(InputError):  # a file of a pack may not load alone
        module = load_without_warnings(path).modules.get(os.path.abspath(path))
        if module and module.released_names:
            contents.data["format"] = 1
    return contents


def _read_rule_file(path: Path, contents: PackContents) -> list[Described]:
    """Return the rules in `path`. Its imports and definitions are added to `contents`, once."""
    declarations = parse_with_examples(path, read_text)
    named = [declaration for declaration in declarations if not isinstance(declaration, s.Import)]
    described = list(map(Described, named, _collect_comments(named), strict=True))
    if (sibling := get_examples_path(path)).is_file():
        blocks: Sequence[Any] = parse_file(Source(str(sibling), read_text(sibling)))
        for block, comment in zip(blocks, _collect_comments(blocks), strict=True):
            described = [
                Described(rule, f"{text}\n{comment}".strip("\n") if _is_rule(rule, block.name) else text)
                for rule, text in described
            ]
    if path.resolve() not in contents.files:
        contents.files += [path.resolve(), sibling]
        contents.definitions += (entry for entry in described if not isinstance(entry.declaration, s.Rule))
        if imports := [line.pack for line in declarations if isinstance(line, s.Import)]:
            contents.data["imports"] = list(dict.fromkeys([*contents.data.get("imports", ()), *imports]))
    return [entry for entry in described if isinstance(entry.declaration, s.Rule)]


def _is_rule(declaration: s.Syntax, name: str) -> bool:
    return isinstance(declaration, s.Rule) and declaration.name == name


def _collect_comments(declarations: Sequence[s.Syntax]) -> list[str]:
    """For each of a file's `declarations`, the comments above it and on its lines. The last also gets those below."""
    if not declarations:
        return []
    text = declarations[0].span.source.text + "\n"
    line_ends = [text.index("\n", declaration.span.end) for declaration in declarations[:-1]]
    comments: list[list[str]] = [[] for _ in declarations]
    for match in _STRING_OR_COMMENT.finditer(text):
        if match["comment"] is not None:
            lines = comments[bisect_left(line_ends, match.start())]
            lines += [match["comment"].rstrip(), *[""] * text.startswith("\n\n", match.end())]
    return ["\n".join(lines).strip("\n") for lines in comments]


def format_tree_pack(contents: PackContents, path: Path) -> str:
    """The text of the pack `path`, with every rule and definition of `contents` as a JSON tree."""

    def add_description(entry: dict[str, Any], description: str) -> dict[str, Any]:
        return dict(list(entry.items())[:1]) | ({"description": description} if description else {}) | entry

    data = _omit_keys(contents.data, "capabilities", "validators", "targets")
    if contents.definitions:
        data["definitions"] = [
            add_description(encode_definition(definition), text) for definition, text in contents.definitions
        ]
    for capability, rules in zip(contents.data.get("capabilities", ()), contents.rules, strict=True):
        entries = [add_description({"name": rule.name} | encode_rule(rule), text) for rule, text in rules]
        data.setdefault("capabilities", []).append(capability | ({"rules": entries} if entries else {}))
    for index, validator in enumerate(contents.data.get("validators", ())):
        query = contents.queries.get(index)
        data.setdefault("validators", []).append(_omit_keys(validator, "where") | (encode_rule(query) if query else {}))
    text = format_json(data | _omit_keys(contents.data, *data))
    result = read_pack(Document(path, text))
    _check_unchanged(_list_declarations(contents), _list_declarations(result))
    return text


def _list_declarations(contents: PackContents) -> list[Any]:
    described = [*contents.definitions, *(rule for rules in contents.rules for rule in rules)]
    return [*(entry.declaration for entry in described), *contents.queries.values()]


def _check_unchanged(originals: Sequence[Any], results: Sequence[Any]) -> None:
    for original, result in zip(originals, results, strict=True):
        if repr(_sort_examples(original)) != repr(_sort_examples(result)):  # unlike ==, this tells 1 from 1.0
            raise RuleError(original.span, f"'{original.name}' cannot be written in the other notation unchanged")


def _sort_examples(declaration: s.Syntax) -> s.Syntax:
    if not isinstance(declaration, s.Rule):
        return declaration
    return replace(declaration, examples=tuple(sorted(declaration.examples, key=lambda example: not example.matches)))


def format_standalone_file(contents: PackContents, path: Path) -> str:
    """The text of the rule file `path`. Raises `InputError` if `contents` has settings that only a pack can hold."""
    capabilities = contents.data.get("capabilities", [])
    lost_keys = [key for key in ("validators", "targets") if contents.data.get(key)]
    lost_keys += ["capabilities"] if len(capabilities) > 1 else []
    for capability in capabilities[:1]:
        settings = {"default": False} | _omit_keys(capability, "flag", "description")
        lost_keys += (key for key, value in settings.items() if _STANDALONE_SETTINGS.get(key) != value)
    if lost_keys:
        raise InputError(
            f"{path}: a rule file cannot hold the pack's {', '.join(map(repr, lost_keys))}; "
            "give a directory as the output, to get pack.json and rule files"
        )
    header = [_format_comment(entry.get("description", "")) for entry in (contents.data, *capabilities)]
    header += ["\n".join(to_text(s.Import(str(name))) for name in contents.data.get("imports", ()))]
    return _format_rule_file([*contents.definitions, *(rule for rules in contents.rules for rule in rules)], header)


def format_text_pack(contents: PackContents) -> dict[str, str]:
    """The texts of pack.json and of its rule files, by file name."""
    data = _omit_keys(contents.data, "capabilities", "validators", "targets")
    texts: dict[str, str] = {}

    def add_file(stem: str, declarations: list[Described]) -> dict[str, Any]:
        while (name := f"{stem}.graft").lower() in map(str.lower, texts):
            stem += "_"
        if declarations:
            texts[name] = _format_rule_file(declarations)
        return {"sources": [name]} if declarations else {}

    data |= add_file("definitions", contents.definitions)
    for capability, rules in zip(contents.data.get("capabilities", ()), contents.rules, strict=True):
        data.setdefault("capabilities", []).append(capability | add_file(capability["flag"], rules))
    for index, validator in enumerate(contents.data.get("validators", ())):
        query = contents.queries.get(index)
        lines = {"match": list(map(to_text, query.statements))} if query else {}
        data.setdefault("validators", []).append(_omit_keys(validator, "where") | lines)
    return texts | {"pack.json": format_json(data | _omit_keys(contents.data, *data))}


def _format_comment(description: str) -> str:
    return "".join(f"# {line}\n" for line in description.splitlines())


def _format_rule_file(declarations: list[Described], header: Sequence[str] = ()) -> str:
    paragraphs = list(header)
    for declaration, description in declarations:
        text = to_text(declaration)
        try:
            results = parse_file(Source("", text))
        except RuleError as error:
            message = f"'{declaration.name}' cannot be written as rule text ({error.message})"
            raise RuleError(
                declaration.span, f'{message}; its name must be an identifier, and no example may hold """'
            ) from None
        _check_unchanged([declaration], results[:1])
        paragraphs.append(_format_comment(description) + text)
    return format_source(Source("the converted text", "\n\n".join(paragraphs)))
