"""The names that one version of a file can use: hover text, completions and definition locations."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.parser import parse_file
from onnxgraft.dsl.signature import Attribute
from onnxgraft.dsl.source import RuleError, Source, Span
from onnxgraft.dsl.vocabulary import FUNCTIONS, KEYWORDS, RESERVED
from onnxgraft.lint.workspace import analyze_file
from onnxgraft.lsp import cursor, descriptions

_DEFINITION_KINDS = {s.Function: "Function", s.Pattern: "Function", s.OpSet: "Enum", s.Operator: "Class"}


class Completion(NamedTuple):
    label: str
    kind: str  # a member of the protocol's CompletionItemKind
    description: str | None = None


class SymbolTable:
    def __init__(self, path: Path, texts: Mapping[Path, str], previous: SymbolTable | None = None) -> None:
        """`texts` are the open files, including `path`. While its pack does not load, `previous` supplies imports."""
        self.source = Source(str(path), texts[path])
        self._is_pack = path.suffix.lower() == ".json"  # its names are inside strings
        self._code = self.source.text if self._is_pack else cursor.mask_literals(self.source.text)
        valid_text = self.source.text if self._is_pack else cursor.blank_invalid_declarations(self.source.text)
        analysis = analyze_file(path, {**texts, path: valid_text})
        self._definitions: dict[str, s.Definition] = {}
        if previous and any(diagnostic.kind == "load" for diagnostic in analysis.diagnostics):
            for name, definition in previous._definitions.items():
                if definition.span.source.path != self.source.path:
                    self._definitions[name] = definition
        self._definitions |= analysis.definitions
        with suppress(RuleError):  # a definition that parses is known even if its pack does not load
            for declaration in () if self._is_pack else parse_file(Source(str(path), valid_text)):
                if isinstance(declaration, s.Definition):
                    self._definitions[declaration.name] = declaration

    def describe_word(self, offset: int) -> tuple[Span, str] | None:
        """The span of the name at `offset`, and its description."""
        if not (word := cursor.find_word(self._code, offset)):
            return None
        name, description = word[0], None
        if self._is_keyword_argument(word) and (op := cursor.find_callee(self._code, word.start())):
            attribute = self._list_attributes(op).get(name)
            description = descriptions.describe_attribute(op, name, attribute) if attribute else None
        elif definition := self._find_definition(word):
            description = descriptions.describe_definition(definition)
        elif name in FUNCTIONS and self._is_called(word):
            description = descriptions.describe_function(name)
        elif name.rpartition(".")[2][0].isupper():
            description = descriptions.describe_operator(name)
        return (Span(self.source, *word.span()), description) if description else None

    def locate_definition(self, offset: int) -> Span | None:
        """The name in the definition of the name at `offset`. For a variable, its first occurrence."""
        if not (word := cursor.find_word(self._code, offset)):
            return None
        if definition := self._find_definition(word):
            source, start, end = definition.span
            name = re.compile(rf"\s({re.escape(definition.name)})\b").search(source.text, start, end)
            return Span(source, *name.span(1)) if name else definition.span
        variables = (variable for variable in self._iter_variables(offset) if variable[0] == word[0])
        return next((Span(self.source, *variable.span()) for variable in variables), None)

    def list_completions(self, offset: int) -> tuple[Span, list[Completion]]:
        """The typed prefix that ends at `offset`, and the names that may replace it."""
        prefix = re.compile(r"[\w.]*\Z").search(self._code, self._code.rfind("\n", 0, offset) + 1, offset)
        span = Span(self.source, prefix.start() if prefix else offset, offset)
        if self._is_pack or cursor.is_in_literal(self.source.text, offset):
            return span, []
        completions = []
        if op := cursor.find_callee(self._code, offset):
            for name, attribute in self._list_attributes(op).items():
                completions.append(
                    Completion(f"{name}=", "Property", descriptions.describe_attribute(op, name, attribute))
                )
        variables = (word[0] for word in self._iter_variables(offset) if word.start() != span.start)
        completions += (Completion(name, "Variable") for name in dict.fromkeys(variables))
        for name, definition in self._definitions.items():
            kind = _DEFINITION_KINDS[type(definition)]
            completions.append(Completion(name, kind, descriptions.describe_definition(definition)))
        functions = (name for name in FUNCTIONS if name not in self._definitions)
        completions += (Completion(name, "Function", descriptions.describe_function(name)) for name in functions)
        completions += (Completion(name, "Class") for name in sorted(set(OPERATORS.list_names("com.microsoft."))))
        completions += (Completion(name, "Constant") for name in sorted(RESERVED))
        completions += (Completion(name, "Keyword") for name in sorted(KEYWORDS))
        return span, completions

    def _is_called(self, word: re.Match[str]) -> bool:
        return self._is_pack or self._code.startswith(("(", "{", "?"), word.end())

    def _is_keyword_argument(self, word: re.Match[str]) -> bool:
        return bool(re.compile(r"\s*=(?![=>])").match(self._code, word.end()))

    def _find_definition(self, word: re.Match[str]) -> s.Definition | None:
        """A variable may have the name of a function, so that only a call refers to the function."""
        definition = self._definitions.get(word[0])
        return definition if self._is_called(word) or isinstance(definition, s.OpSet | s.Operator) else None

    def _iter_variables(self, offset: int) -> Iterator[re.Match[str]]:
        """The occurrences of variables in the declaration around `offset`."""
        start, end = cursor.find_declaration_range(self._code, offset)
        for word in cursor.WORD.finditer(self._code, start, end):
            is_attribute = self._code.startswith("=", word.end()) and cursor.find_callee(self._code, word.start())
            is_rule_name = self._code.endswith(("rule ", "examples "), 0, word.start())
            is_predefined = word[0] in KEYWORDS or word[0] in RESERVED or word[0] == "_"
            if not (
                is_attribute or is_rule_name or is_predefined or self._is_called(word) or self._find_definition(word)
            ):
                yield word

    def _list_attributes(self, op: str) -> dict[str, Attribute]:
        """The attributes of the operator `op`, or of any member of the set `op`."""
        definition = self._definitions.get(op)
        names = [member.id for member in definition.members] if isinstance(definition, s.OpSet) else [op]
        operator = definition if isinstance(definition, s.Operator) else None
        signatures = filter(None, (OPERATORS.get_signature(name, operator) for name in names))
        return {name: attribute for signature in signatures for name, attribute in signature.attributes.items()}
