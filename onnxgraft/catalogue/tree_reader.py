"""Translates the JSON trees of a validated pack to rule text, whose offsets point into the JSON file.

The parser then applies its limits and checks to both notations, and errors show the JSON value at fault.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from onnxgraft.catalogue.document import Document, as_list
from onnxgraft.dsl.printer import format_literal
from onnxgraft.dsl.source import Source

_INFIX_OPERATORS = {"+", "-", "*", "/", "//", "%", "and", "or", "==", "!=", "<", "<=", ">", ">=", "in", "not in"}
_LOW_PRECEDENCE_KEYS = {*_INFIX_OPERATORS, "not", "~", "compare", "any_of", "if", "const", "as", "dtype", "shape"}
_CONSTANT_NAMES = {None: "none", True: "true", False: "false"}


class _Located(NamedTuple):
    """Text that was generated from the JSON container `value`."""

    value: Any
    content: _Text


type _Text = str | _Located | list[_Text]


def render_statements(document: Document, statements: Any) -> Source:
    """The text of a `match` or `replace` value: strings of rule text, or statement objects."""
    return _build_source(document, _join_texts("\n", map(_render_statement, as_list(statements))))


def render_guards(document: Document, guards: Any) -> Source:
    """The text of a `where` value: strings of rule text, or trees."""
    lines = (guard if isinstance(guard, str) else _render_guard(guard) for guard in as_list(guards))
    return _build_source(document, _join_texts("\n", lines))


def render_definition(document: Document, definition: dict[str, Any]) -> Source:
    prefix = "export " * definition.get("export", False)
    return _build_source(document, _Located(definition, [prefix, _render_definition(definition)]))


def _build_source(document: Document, text: _Text) -> Source:
    parts: list[str] = []
    offsets = [0]  # one more than there are characters: the last is where the previous string ended
    stack = [(text, 0)]
    while stack:
        item, offset = stack.pop()
        if isinstance(item, _Located):
            offsets[-1] = document.get_span(item.value).start
            stack.append((item.content, offsets[-1]))
        elif isinstance(item, list):
            stack += ((child, offset) for child in reversed(item))
        else:
            parts.append(item)
            if document.has_span(item):
                offsets[-1:] = document.extract_source(item).offsets
            else:
                offsets += [offset] * len(item)
    return Source(document.source.path, "".join(parts), document.source.text, offsets)


def _join_texts(separator: str, items: Iterable[_Text]) -> _Text:
    return [part for item in items for part in (separator, item)][1:]


def _render_names(names: Any) -> _Text:
    return _join_texts(", ", as_list(names))


def _render_keywords(keywords: dict[str, Any]) -> list[_Text]:
    return [_Located(keywords, [name, "=", _render_term(value)]) for name, value in keywords.items()]


def _render_definition(definition: dict[str, Any]) -> _Text:
    parameters: _Text = ["(", _render_names(definition.get("parameters", [])), ")"]
    match definition:
        case {"ops": name}:
            return ["ops ", name, " = ", _join_texts(" | ", definition["members"])]
        case {"pattern": name}:
            cases = (
                _Located(case, ["case ", _render_term(case["pattern"]), _render_guard_lines(case)])
                for case in definition["cases"]
            )
            return ["pattern ", name, parameters, " {\n", _join_texts("\n", cases), "\n}"]
        case {"fn": name, "value": value}:
            return ["fn ", name, parameters, " = ", _render_expression(value)]
        case {"fn": name}:
            return ["fn ", name, parameters, " ", _render_block(definition)]
    formals = _join_texts(", ", [*definition["inputs"], *_render_keywords(definition.get("attributes", {}))])
    body: _Text = [[_render_statement(statement), "\n"] for statement in definition.get("body", ())]
    if "returns" in definition:
        results: _Text = ["returns ", _join_texts(", ", map(_render_type, definition["returns"]))]
    else:
        results = ["return ", _join_texts(", ", map(_render_expression, definition["return"]))]
    keyword = "external operator " if definition.get("external") else "operator "
    return [keyword, definition["operator"], "(", formals, ") {\n", body, results, "\n}"]


def _render_guard_lines(owner: dict[str, Any]) -> _Text:
    return [["\n", _render_guard(guard)] for guard in owner.get("where", ())]


def _render_block(owner: dict[str, Any]) -> _Text:
    results = _join_texts(", ", map(_render_expression, owner["return"]))
    return ["{", _render_guard_lines(owner), "\nreturn ", results, "}"]


def _render_guard(guard: Any) -> _Text:
    if isinstance(guard, dict) and ("let" in guard or "hint" in guard):
        return _render_statement(guard)
    return _Located(guard, ["where ", _render_expression(guard)])


def _render_statement(statement: Any) -> _Text:
    text: _Text
    match statement:
        case str():
            return statement
        case {"bind": targets}:
            text = [_render_names(targets), " = ", _render_term(statement["pattern"])]
        case {"declare": name}:
            text = [name, ": ", _render_type(statement)]
        case {"let": targets}:
            text = ["let ", _render_names(targets), " = ", _render_expression(statement["value"])]
        case {"where": condition}:
            text = ["where ", _render_expression(condition)]
        case {"hint": term}:
            text = ["hint ", _render_term(term)]
        case {"nonempty": names}:
            text = ["nonempty ", _render_names(names)]
        case _:
            text = [statement["root"], " => ", _render_expression(statement["value"])]
    return _Located(statement, text)


def _render_type(node: dict[str, Any]) -> _Text:
    return [node.get("dtype", ""), _render_term(node["shape"]) if "shape" in node else ""]


def _render_expression(node: Any) -> _Text:
    """`node` where the grammar allows no type annotation."""
    is_typed = isinstance(node, dict) and ("dtype" in node or "shape" in node)
    return ["(", _render_term(node), ")"] if is_typed else _render_term(node)


def _render_operand(node: Any) -> _Text:
    if isinstance(node, dict):
        needs_parentheses = "pattern" in node or not _LOW_PRECEDENCE_KEYS.isdisjoint(node)
    else:
        needs_parentheses = isinstance(node, int | float) and str(node).startswith("-")
    return ["(", _render_term(node), ")"] if needs_parentheses else _render_term(node)


def _render_term(node: Any) -> _Text:
    match node:
        case None | bool():
            return _CONSTANT_NAMES[node]
        case str():
            return node
        case int() | float():
            return format_literal(node)
        case list():
            return _Located(node, ["[", _join_texts(", ", map(_render_term, node)), "]"])
    text = _render_object(node)
    modifier_keys = node.keys() & {"as", "dtype", "shape"}
    if modifier_keys and not _LOW_PRECEDENCE_KEYS.isdisjoint(node.keys() - modifier_keys - {"const"}):
        text = ["(", text, ")"]
    if "as" in node:
        text = [node["as"], " @ ", text]
    return _Located(node, [text, ": ", _render_type(node)] if modifier_keys - {"as"} else text)


def _render_object(node: dict[str, Any]) -> _Text:
    """`node` without its `as`, `dtype` and `shape`."""
    counts = "{{{}, {}}}".format(*node["repeat"]) if "repeat" in node else ""
    sources = _join_texts(", ", map(_render_operand, node.get("over", ())))
    match node:
        case {"op": names}:
            callee: _Text = ["(", _join_texts(" | ", names), ")"] if isinstance(names, list) else names
            arguments = [*map(_render_term, node.get("inputs", ())), *_render_keywords(node.get("attributes", {}))]
            arguments += [["**", node["other_attributes"]]] if "other_attributes" in node else []
            brackets = "{}" if node.get("any_order") else "()"
            return [
                callee,
                counts,
                "?" * node.get("optional", False),
                brackets[0],
                _join_texts(", ", arguments),
                brackets[1],
            ]
        case {"call": name}:
            return [name, counts, "(", _join_texts(", ", map(_render_term, node.get("args", ()))), ")"]
        case {"pattern": inner}:
            return _render_operand(inner)
        case {"const": name}:
            return ["const ", name]
        case {"string": text}:
            return ['"', text, '"']
        case {"splat": items}:
            return ["*", _render_operand(items)]
        case {"any_of": options}:
            return _join_texts(" | ", map(_render_operand, options))
        case {"if": condition}:
            otherwise = _render_expression(node["else"])
            return [_render_operand(node["then"]), " if ", _render_operand(condition), " else ", otherwise]
        case {"each": item}:
            condition = [" if ", _render_operand(node["filter"])] if "filter" in node else ""
            return ["[", _render_term(item), " for ", _render_names(node["for"]), " in ", sources, condition, "]"]
        case {"fold": names}:
            carried = _join_texts(", ", _render_keywords(node["from"]))
            return ["fold ", _render_names(names), " in ", sources, " from (", carried, ") ", _render_block(node)]
        case {"get": base}:
            return [_render_operand(base), "[", _render_expression(node["index"]), "]"]
        case {"slice": base}:
            keys = ("start", "stop", "step") if "step" in node else ("start", "stop")
            bounds = (_render_expression(node[key]) if key in node else "" for key in keys)
            return [_render_operand(base), "[", _join_texts(":", bounds), "]"]
        case {"rebuild": name}:
            return [name, " with {", _join_texts(", ", _render_keywords(node["with"])), "}"]
        case {"not": operand}:
            return ["not ", _render_operand(operand)]
        case {"~": operand}:
            return ["~", _render_operand(operand)]
        case {"-": [operand]}:
            return ["-", _render_operand(operand)]
        case {"compare": [first, *links]}:
            return [_render_operand(first), [[" ", operator, " ", _render_operand(other)] for operator, other in links]]
    for operator in _INFIX_OPERATORS.intersection(node):
        return _join_texts(f" {operator} ", map(_render_operand, node[operator]))
    return "_"
