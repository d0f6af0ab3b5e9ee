"""Translates unchecked syntax trees to the JSON trees of a pack."""

import json
import math
from collections.abc import Iterable
from typing import Any

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.layout import SPACE, Layout, enclose_in_brackets, render_layout
from onnxgraft.dsl.printer import format_literal

_CONSTANT_VALUES = {"none": None, "true": True, "false": False}
_MODIFIER_KEYS = {"as", "dtype", "shape"}


def encode_rule(rule: s.Rule) -> dict[str, Any]:
    """The keys of an inline rule, other than `name`. Statements keep their order."""
    statements = rule.statements
    guard_start = 1 + max(
        (index for index, line in enumerate(statements) if not isinstance(line, s.Let | s.Where)), default=0
    )
    return _drop_empty(
        match=list(map(_encode_statement, statements[:guard_start])),
        where=_encode_guards(statements[guard_start:]),
        replace=[{"root": line.root.id, "value": _encode_node(line.value)} for line in rule.replacements],
        matches=[example.text for example in rule.examples if example.matches],
        misses=[example.text for example in rule.examples if not example.matches],
    )


def encode_definition(definition: s.Definition) -> dict[str, Any]:
    """The JSON object of `definition`. Its first key gives its kind and name."""
    entry: dict[str, Any]
    match definition:
        case s.OpSet(name, members):
            entry = {"ops": name, "members": [member.id for member in members]}
        case s.Pattern(name, parameters, cases):
            encoded_cases = [
                {"pattern": _encode_node(case.term), **_drop_empty(where=_encode_guards(case.statements))}
                for case in cases
            ]
            entry = {"pattern": name, "parameters": list(parameters), "cases": encoded_cases}
        case s.Function(name, parameters, body):
            result = _encode_block(body) if isinstance(body, s.Block) else {"value": _encode_node(body)}
            entry = {"fn": name, "parameters": list(parameters), **result}
        case s.Operator(name, inputs, required):
            formals = [*inputs[:required], *(f"{formal}?" for formal in inputs[required:])]
            if definition.is_variadic:
                formals[-1] = f"*{inputs[-1]}"
            entry = {"operator": name, "inputs": formals} | _drop_empty(
                external=definition.is_external,
                attributes=_encode_keywords(definition.attributes),
                body=list(map(_encode_statement, definition.statements)),
                returns=list(map(_encode_type, definition.result_types)),
                **{"return": _encode_nodes(definition.results)},
            )
    return entry | _drop_empty(export=definition.is_exported)


def format_json(data: Any) -> str:
    """The JSON text of `data`, with each array or object on one line if it fits."""
    return render_layout(_lay_out_json(data))


def _lay_out_json(data: Any) -> Layout:
    items: list[Layout]
    if isinstance(data, dict):
        brackets, items = "{}", [[_lay_out_json(key), ": ", _lay_out_json(value)] for key, value in data.items()]
    elif isinstance(data, list):
        brackets, items = "[]", list(map(_lay_out_json, data))
    else:
        return format_literal(data) if data == math.inf else json.dumps(data, ensure_ascii=False)
    return enclose_in_brackets(brackets[0], [*items[:1], *([",", SPACE, item] for item in items[1:])], brackets[1])


def _drop_empty(**members: Any) -> dict[str, Any]:
    return {key: value for key, value in members.items() if value}


def _unwrap_single(items: Iterable[Any]) -> Any:
    first, *others = items
    return [first, *others] if others else first


def _encode_nodes(nodes: Iterable[s.Expr]) -> list[Any]:
    return list(map(_encode_node, nodes))


def _encode_keywords(keywords: Iterable[s.Keyword]) -> dict[str, Any]:
    return {keyword.name: _encode_node(keyword.value) for keyword in keywords}


def _encode_type(typed: s.Typed) -> dict[str, Any]:
    shape = {"shape": _encode_node(typed.dims)} if typed.dims else {}
    return _drop_empty(dtype=typed.dtype and typed.dtype.id) | shape


def _encode_guards(statements: Iterable[s.Statement]) -> list[Any]:
    return [
        _encode_node(line.condition) if isinstance(line, s.Where) else _encode_statement(line) for line in statements
    ]


def _encode_block(block: s.Block) -> dict[str, Any]:
    return _drop_empty(where=_encode_guards(block.statements)) | {"return": _encode_nodes(block.results)}


def _encode_targets(targets: Iterable[s.Name | s.Splat]) -> Any:
    return _unwrap_single("*" * isinstance(target, s.Splat) + s.get_target_name(target).id for target in targets)


def _encode_statement(statement: s.Statement) -> dict[str, Any]:
    match statement:
        case s.Bind(targets, term):
            return {"bind": _encode_targets(targets), "pattern": _encode_node(term)}
        case s.Declare(typed):
            return {"declare": s.get_subject_names(typed)[0], **_encode_type(typed)}
        case s.Let(targets, value):
            return {"let": _encode_targets(targets), "value": _encode_node(value)}
        case s.Where(condition):
            return {"where": _encode_node(condition)}
        case s.Hint(term):
            return {"hint": _encode_node(term)}
        case s.NonEmpty(names):
            return {"nonempty": [name.id for name in names]}


def _encode_modified(term: s.Expr, conflicting_keys: set[str]) -> dict[str, Any]:
    """An object for `term` that lacks `conflicting_keys`, so that a label or type can be added to it."""
    node = _encode_node(term)
    return node if isinstance(node, dict) and conflicting_keys.isdisjoint(node) else {"pattern": node}


def _encode_node(node: s.Expr) -> Any:
    match node:
        case s.Name(name):
            return _CONSTANT_VALUES.get(name, name)
        case s.Literal(value):
            return {"string": value} if isinstance(value, str) else value
        case s.Unary("-", s.Literal(int(value) | float(value))) if 0 < value < math.inf:
            return -value
        case s.ListOf(items):
            return _encode_nodes(items)
        case s.Splat(items):
            return f"*{items.id}" if isinstance(items, s.Name) else {"splat": _encode_node(items)}
        case s.Op(names, args, keywords, rest, optional, any_order):
            return {"op": _unwrap_single(names), "inputs": _encode_nodes(args)} | _drop_empty(
                attributes=_encode_keywords(keywords),
                other_attributes=rest and rest.id,
                optional=optional,
                any_order=any_order,
            )
        case s.Call(name, args):
            return {"call": name, "args": _encode_nodes(args)}
        case s.Repeat(call, min_count, max_count):
            return _encode_node(call) | {"repeat": [min_count, max_count]}
        case s.Const(name):
            return {"const": name.id}
        case s.Label(name, term):
            return {"as": name.id} | _encode_modified(term, _MODIFIER_KEYS)
        case s.Typed(term):
            return _encode_modified(term, _MODIFIER_KEYS - {"as"}) | _encode_type(node)
        case s.Alternatives(options):
            return {"any_of": _encode_nodes(options)}
        case s.Unary(operator, operand):
            return {operator: [_encode_node(operand)] if operator == "-" else _encode_node(operand)}
        case s.Binary(operator, left, right):
            is_chain = isinstance(left, s.Binary) and left.operator == operator
            return {
                operator: [*(_encode_node(left)[operator] if is_chain else [_encode_node(left)]), _encode_node(right)]
            }
        case s.Compare(operators, operands):
            first, *others = _encode_nodes(operands)
            if len(set(operators)) == 1:
                return {operators[0]: [first, *others]}
            return {"compare": [first, *map(list, zip(operators, others, strict=True))]}
        case s.Choose(then, condition, otherwise):
            return {"if": _encode_node(condition), "then": _encode_node(then), "else": _encode_node(otherwise)}
        case s.Index(base, index):
            return {"get": _encode_node(base), "index": _encode_node(index)}
        case s.Sliced(base, start, stop, step):
            parts = {"slice": base, "start": start, "stop": stop, "step": step}
            return {key: _encode_node(part) for key, part in parts.items() if part}
        case s.Rebuild(name, changes):
            return {"rebuild": name.id, "with": _encode_keywords(changes)}
        case s.Comprehension(item, names, sources, condition):
            entry = {"each": _encode_node(item), "for": _unwrap_single(names), "over": _encode_nodes(sources)}
            return entry | ({"filter": _encode_node(condition)} if condition else {})
        case s.Fold(names, sources, carried, body):
            entry = {"fold": _unwrap_single(names), "over": _encode_nodes(sources), "from": _encode_keywords(carried)}
            return entry | _encode_block(body)
    raise TypeError(node)
