"""Generates the pattern lines that match a region of a graph."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np

from onnxgraft.dsl import syntax as s
from onnxgraft.engine.diagnostics.formatting import MAX_SHOWN_ELEMENTS, format_node, format_op
from onnxgraft.engine.evaluation import view
from onnxgraft.engine.evaluation.context import Context
from onnxgraft.engine.evaluation.values import FLOATING, RawAxes
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.traits import BROADCASTING_OPS

MAX_NODES = 100
_MAX_NESTING = 4  # nested operator calls on one line

_WILDCARD = s.Name("_")


def find_region(starts: Sequence[Value], ends: Sequence[Value]) -> list[Node]:
    """Return the nodes on the paths from `starts` to `ends`, in topological order."""
    upstream: dict[Node, None] = {}
    worklist = list(ends)
    for value in worklist:
        if value not in starts and value.producer and value.producer not in upstream:
            upstream[value.producer] = None
            worklist += filter(None, value.producer.inputs)
    region: dict[Node, None] = {}
    reached = list(starts)
    for value in reached:
        for consumer in value.uses.keys() & upstream.keys() - region.keys():
            region[consumer] = None
            reached += consumer.outputs
    if unreachable := [value for value in ends if value.producer not in region]:
        raise InputError(
            f"'{unreachable[0].name}' is not computed from {', '.join(repr(value.name) for value in starts)}"
        )
    if len(region) > MAX_NODES:
        raise InputError(f"the region has {len(region)} nodes, and a pattern is written for at most {MAX_NODES}")
    graph = next(iter(region)).graph
    assert graph
    if any(node.graph is not graph for node in region):
        raise InputError("the region extends into a subgraph of an If, Loop or Scan")
    return [node for node in graph.sort() if node in region]


class PatternWriter:
    """Writes a value with one consumer inline. Any other value gets a variable and a line of its own."""

    def __init__(self, context: Context, starts: Sequence[Value], ends: Sequence[Value]) -> None:
        self._context, self._nodes = context, find_region(starts, ends)
        self._names = _assign_names("x", starts) | _assign_names("y", ends)
        self._counters = {prefix: count(1) for prefix in "act"}
        self._inline: dict[Value, tuple[s.Expr, int]] = {}  # with its depth
        self.roots = [self._names[value] for value in dict.fromkeys(ends)]

    def build_lines(self) -> list[s.Bind]:
        lines, consumed_values = [], [value for node in self._nodes for value in node.inputs]
        for node in self._nodes:
            call, first = self._build_call(node), node.outputs[0]
            depth = 1 + max((self._inline[value][1] for value in node.inputs if value in self._inline), default=0)
            last = max((value.index for value in node.outputs if value.used), default=0)
            if last == 0 and consumed_values.count(first) == 1 and first not in self._names and depth < _MAX_NESTING:
                self._inline[first] = call, depth
                continue
            outputs = node.outputs[: last + 1]
            targets = [
                self._get_name(value, "t") if value in consumed_values or value in self._names else _WILDCARD
                for value in outputs
            ]
            lines.append(s.Bind(tuple(targets), call))
        return lines

    def _get_name(self, value: Value, prefix: str) -> s.Name:
        if value not in self._names:
            self._names[value] = s.Name(f"{prefix}{next(self._counters[prefix])}")
        return self._names[value]

    def _build_call(self, node: Node) -> s.Op:
        if node.is_pinned:
            raise InputError(f"no pattern matches {format_node(node)}, which has no exact form in the newest opset")
        signature = self._context.get_signature(node.op)
        input_count = max(
            (index + 1 for index in range(len(node.inputs)) if not view.is_default_input(node, index)), default=0
        )
        required = {name for name, formal in signature.attributes.items() if formal.required} if signature else set()
        names = [
            name for name in node.attrs if name in required or not view.is_default_attribute(node, name, signature)
        ]
        keywords = (
            s.Keyword(name, _make_literal(view.get_attribute(node, name, signature), node.attrs[name]))
            for name in names
        )
        return s.Op(
            (format_op(node.op),),
            tuple(self._build_operand(node, index) for index in range(input_count)),
            tuple(keywords),
        )

    def _build_operand(self, node: Node, position: int) -> s.Expr:
        value = node.inputs[position]
        if value is None:
            return _WILDCARD if node.op in view.NORMALIZED_OPS else s.Name("none")
        if value in self._inline:
            return self._inline[value][0]
        if value in self._names or value.const is None:
            return self._get_name(value, "a")
        operand, is_small = view.get_operand(node, position), value.const.size <= MAX_SHOWN_ELEMENTS
        is_vector = len(value.const.shape) == 1 and value.dtype not in FLOATING
        if operand is not value:  # axes
            literal = _make_literal(tuple(value.const.to_array().ravel().tolist()))
        elif (
            value.const.size == 1
            and view.is_scalar(value, [node])
            and not (is_vector and node.op not in BROADCASTING_OPS)
        ):
            literal = _make_literal(value.const.to_array().ravel()[0])
        else:
            literal = _make_literal(tuple(value.const.to_array())) if is_vector and is_small else _WILDCARD
        return s.Const(self._get_name(value, "c")) if literal is _WILDCARD else literal


def _assign_names(prefix: str, values: Sequence[Value]) -> dict[Value, s.Name]:
    unique = list(dict.fromkeys(values))
    return {value: s.Name(f"{prefix}{index}" if len(unique) > 1 else prefix) for index, value in enumerate(unique, 1)}


def _make_literal(constant: Any, raw_value: Any = None) -> s.Expr:
    """Return `constant` as a literal, or `_` if the language has none for it. Axes keep the sign of `raw_value`."""
    if type(constant) is RawAxes or (type(raw_value) in (int, tuple) and constant is not raw_value):
        return _make_literal(raw_value)
    match constant:
        case tuple():
            items = tuple(map(_make_literal, constant))
            return _WILDCARD if _WILDCARD in items else s.ListOf(items)
        case bool() | np.bool_():
            return s.Name(str(constant).lower())
        case int() | np.integer():
            return s.Literal(int(constant))
        case str():
            return s.Literal(str(constant)) if constant.isprintable() and '"' not in constant else _WILDCARD
        case float() | np.floating() if not np.isnan(constant):
            number = float(str(constant))  # the shortest that rounds to it
            return s.Literal(int(number) if number.is_integer() and abs(number) < 1e6 else number)
    return _WILDCARD
