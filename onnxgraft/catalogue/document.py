"""JSON files, checked against a schema, with the source location of each value."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from json.decoder import JSONArray, JSONObject, scanstring  # type: ignore[attr-defined]
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from pathlib import Path
from typing import Any

from onnxgraft.dsl.source import RuleError, Source, Span
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.paths import RULES_DIRECTORY, validate_path
from onnxgraft.recursion import allow_deep_recursion

MAX_FILE_BYTES = 10_000_000  # bytes
MAX_JSON_DEPTH = 256
MAX_JSON_VALUES = 200_000
_MAX_RANKED_ERRORS = 100

_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|.", re.DOTALL)


def read_text(path: Path) -> str:
    try:
        if validate_path(path).stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_FILE_BYTES // 10**6} MB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text (at byte {error.start}); save it as UTF-8") from None


class _LocatedString(str):
    """A string that is not interned, so that its `id` maps to its span."""


class Document:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.source = Source(str(path), text)
        self._spans: dict[int, Span] = {}
        decoder: Any = json.JSONDecoder(object_pairs_hook=list)
        decoder.parse_string = self._track_spans(scanstring, lambda text, span: _LocatedString(text))
        decoder.parse_array = self._track_spans(JSONArray, lambda items, span: items)
        decoder.parse_object = self._track_spans(JSONObject, _build_unique_dict)
        decoder.scan_once = py_make_scanner(decoder)
        try:
            self.data: Any = json.loads(text)
            self._value_count = sum(map(len, _iter_levels(self.data)))
            if self._value_count <= MAX_JSON_VALUES:  # tracking spans is slow, and `validate` rejects a larger file
                self.data = decoder.decode(text)
        except json.JSONDecodeError as error:
            raise RuleError(
                Span(self.source, error.pos, error.pos + 1), f"not valid JSON: {_describe_json_error(error)}"
            ) from None
        except RecursionError, ValueError:
            raise InputError(f"{path}: nested too deeply, or holds a number of thousands of digits") from None

    def _track_spans(self, parse: Callable[..., Any], finish: Callable[[Any, Span], Any]) -> Callable[..., Any]:
        def parse_with_span(*args: Any) -> tuple[Any, int]:
            start = args[1] if isinstance(args[0], str) else args[0][1]
            value, end = parse(*args)
            span = Span(self.source, start - 1, end)
            value = finish(value, span)
            self._spans[id(value)] = span
            return value, end

        return parse_with_span

    def has_span(self, value: Any) -> bool:
        """Whether `value` is a string, list or object of this document."""
        return id(value) in self._spans

    def get_span(self, value: Any, key: Any = None) -> Span:
        """The span of the string, list or object `value`, or of its `key` if there is one."""
        span = self._spans.get(id(value), Span(self.source, 0, 1))
        match = re.search(rf'("{re.escape(key)}")\s*:', span.text) if isinstance(key, str) else None
        return Span(self.source, span.start + match.start(1), span.start + match.end(1)) if match else span

    def extract_source(self, lines: str | list[str]) -> Source:
        """Join `lines`, which are strings of this document, into a source whose offsets point into the file."""
        lines = [lines] if isinstance(lines, str) else lines
        offsets: list[int] = []
        for span in map(self.get_span, lines):
            offsets += (match.start() for match in _CHARACTER.finditer(self.source.text, span.start + 1, span.end))
        return Source(self.source.path, "\n".join(lines), self.source.text, offsets)

    def _check_size(self) -> None:
        """Bound the time and the stack that validation takes."""
        if self._value_count > MAX_JSON_VALUES:
            raise InputError(f"{self.path}: holds more than {MAX_JSON_VALUES:,} values; split it")
        for values in islice(_iter_levels(self.data), MAX_JSON_DEPTH, None):
            raise RuleError(self.get_span(values[0]), f"nested more than {MAX_JSON_DEPTH} levels deep")

    @allow_deep_recursion()
    def validate(self, schema_file: str) -> None:
        from jsonschema import Draft202012Validator, validators

        self._check_size()
        schema = json.loads((RULES_DIRECTORY / schema_file).read_bytes())
        # JSON Schema accepts 2.0 as an integer, but Python does not.
        types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
        types = types.redefine("number", lambda _, value: type(value) in (int, float) and value == value)  # not NaN
        strict = validators.extend(Draft202012Validator, type_checker=types)  # type: ignore[no-untyped-call]
        errors = islice(strict(schema).iter_errors(self.data), _MAX_RANKED_ERRORS)
        # A misspelt key also shows as a missing one, but the misspelling is what to fix.
        error: Any = min(errors, key=lambda error: error.validator != "additionalProperties", default=None)
        if error is None:
            return
        parent, key, message = self.data, None, error.message
        for step in error.absolute_path:
            parent, key = (parent[key] if key is not None else parent), step
        if error.validator == "additionalProperties":
            parent, known_keys = error.instance, error.schema["properties"]
            key = next(name for name in parent if name not in known_keys)
            raise RuleError(self.get_span(parent, key), f"unknown key '{key}'{format_suggestion(key, known_keys)}")
        if error.validator in ("enum", "not") and "errorMessage" in error.schema:
            message = f"the key '{error.instance}' {error.schema['errorMessage']}"
            raise RuleError(self.get_span(parent if key is None else parent[key], error.instance), message)
        if error.validator == "enum":
            message += format_suggestion(str(error.instance), map(str, error.validator_value))
        elif error.validator == "const":
            message += f". {error.schema['description']}"
        elif error.validator in ("pattern", "anyOf", "oneOf") and "errorMessage" in error.schema:
            message = f"{error.schema['errorMessage']}, not {json.dumps(error.instance)[:60]}"
        elif error.validator == "type":
            message = f"expected {' or '.join(as_list(error.validator_value))}, not {json.dumps(error.instance)[:60]}"
        span = self.get_span(error.instance) if self.has_span(error.instance) else self.get_span(parent, key)
        raise RuleError(span, f"{error.json_path.removeprefix('$').removeprefix('.') or 'the file'}: {message}")


def _iter_levels(data: Any) -> Iterator[list[Any]]:
    """Yield the values of `data` at each depth."""
    values = [data]
    while values:
        yield values
        containers = (value for value in values if isinstance(value, dict | list))
        values = [value for parent in containers for value in (parent.values() if isinstance(parent, dict) else parent)]


def _describe_json_error(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "the file is empty"
    if not before and re.search(r"^\s*rule\s+\w+\s*{", rest, re.MULTILINE):
        return "if this is a rule file, its name must end in .graft"
    if rest.startswith(("//", "/*", "#")):
        return "it cannot hold comments"
    return "remove the comma before this" if before.endswith(",") and rest.startswith(("]", "}")) else error.msg


def as_list(value: Any) -> list[Any]:
    """Wrap `value` in a list unless it is one: packs accept a single item for a list."""
    return value if isinstance(value, list) else [value]


def _build_unique_dict(pairs: list[tuple[str, Any]], span: Span) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise RuleError(span, f"the key '{key}' is given twice in this object")
        members[key] = value
    return members
