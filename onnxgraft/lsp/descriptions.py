"""Markdown descriptions of operators, attributes, built-in functions and definitions."""

import inspect
import re
from functools import cache
from itertools import takewhile
from pathlib import Path

import onnx

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.printer import format_as_written
from onnxgraft.dsl.signature import Attribute
from onnxgraft.dsl.vocabulary import FUNCTIONS

_REFERENCE_PATH = Path(__file__).with_name("language.md")  # a link to the page in docs/, whose table is read
_MAX_DEFINITION_LINES = 25


def describe_definition(definition: s.Definition) -> str:
    """The text of `definition`, and the comment above it."""
    lines = format_as_written(definition).splitlines()
    lines[_MAX_DEFINITION_LINES:] = ["  ..."] if lines[_MAX_DEFINITION_LINES:] else []
    preceding_lines = definition.span.source.text[: definition.span.start].split("\n")[:-1]
    comments = list(takewhile(lambda line: line.startswith("#"), reversed(preceding_lines)))
    return _format_description("\n".join(lines), "\n".join(line[1:].strip() for line in reversed(comments)))


def describe_function(name: str) -> str:
    signature = f"{name}({', '.join(FUNCTIONS[name].parameters.split())})"
    return _format_description(signature, _load_function_rows().get(name, ""))


@cache
def _load_function_rows() -> dict[str, str]:
    """For each function, its row of the reference. A row may describe several functions."""
    table = _REFERENCE_PATH.read_text("utf-8").partition("| function | result |\n")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| (`.*?) \| (.*) \|$", re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", table), re.MULTILINE)
    return {name: f"{calls}: {result}" for calls, result in rows for name in re.findall(r"`(\w+)[(`]", calls)}


def describe_operator(name: str) -> str | None:
    """The signature of the published operator `name`, and the first paragraph of its specification."""
    if not (signature := OPERATORS.get_published_signature(name)):
        return None
    formals = [formal.name + "?" * formal.optional for formal in signature.inputs]
    formals[-1:] = [f"*{formal.name}" for formal in signature.inputs[-1:]] if signature.variadic else formals[-1:]
    formals += (_format_attribute(key, attribute) for key, attribute in signature.attributes.items())
    schema = _find_schema(name)
    summary = inspect.cleandoc(schema.doc or "").partition("\n\n")[0] if schema else ""
    return _format_description(f"{name}({', '.join(formals)})", summary)


def describe_attribute(op: str, name: str, attribute: Attribute) -> str:
    schema = _find_schema(op)
    summary = schema.attributes[name].description if schema and name in schema.attributes else ""
    return _format_description(_format_attribute(name, attribute), summary)


def _find_schema(name: str) -> onnx.defs.OpSchema | None:
    domain, _, op = name.rpartition(".")
    return onnx.defs.get_schema(op, domain) if onnx.defs.has(op, domain) else None


def _format_attribute(name: str, attribute: Attribute) -> str:
    default = f"{attribute.default:g}" if isinstance(attribute.default, float) else repr(attribute.default)
    return f"{name}: {attribute.kind}" + ("" if attribute.default is None else f" = {default}".replace("'", '"'))


def _format_description(code: str, summary: str) -> str:
    return f"```graft\n{code}\n```\n\n{summary}".rstrip()
