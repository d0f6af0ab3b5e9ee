"""Records a drawing of the first firing of each rule."""

from collections.abc import Container, Sequence
from typing import Any

from onnxgraft.dsl.syntax import Rule
from onnxgraft.engine import Match, RewritePlan
from onnxgraft.engine.diagnostics import (
    format_binding,
    format_contents,
    format_node,
    format_op,
    format_operand,
    format_value_type,
)
from onnxgraft.engine.semantics import is_static
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import Tensor

_MAX_NODE_COUNT = 80  # in one drawing
_MAX_DETAIL_LINES = 5  # lines under an operator's name
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type")

Drawing = dict[str, Any]


class DrawingRecorder:
    """An observer for the rewriter."""

    def __init__(self) -> None:
        self._by_identity: dict[int, dict[str, Any]] = {}  # two rules may be equal but for their capabilities

    def get_sample(self, rule: Rule) -> dict[str, Any] | None:
        return self._by_identity.get(id(rule))

    def __call__(self, match: Match, plan: RewritePlan) -> None:
        if self.get_sample(match.rule):
            return
        old, new = zip(*plan.pairs, strict=True)
        names = [value.name for value in old]
        retained_nodes = _find_ancestors(plan.reused_values, plan.matched)
        self._by_identity[id(match.rule)] = {
            "at": format_node(match.nodes[0]),
            "before": _draw_nodes(plan.matched, plan.removed, "removed", old, names),
            "after": _draw_nodes([*plan.added, *retained_nodes], plan.added, "added", new, names),
        }


def _find_ancestors(values: set[Value], candidates: Sequence[Node]) -> list[Node]:
    ancestors = {value.producer for value in values}
    for node in sorted(candidates, key=lambda node: -node.order):
        if node in ancestors:
            ancestors.update(value.producer for value in node.inputs if value)
    return [node for node in candidates if node in ancestors]


def _draw_nodes(
    nodes: Sequence[Node], changed: Container[Node], change: str, results: Sequence[Value], names: list[str]
) -> Drawing:
    """Draw `nodes` with their inputs and `results`. A constant is a line in its consumer's box.

    The nodes in `changed` get the kind `change`, and `names` label the results.
    """
    boxes: list[dict[str, Any]] = []
    edges: list[dict[str, Any]] = []
    box_indices: dict[Node | Value | None, int] = {}

    def add_box(kind: str, label: str, details: Sequence[str] = ()) -> int:
        boxes.append({"kind": kind, "label": label, "details": list(details)})
        return len(boxes) - 1

    def add_edge(value: Value, consumer_index: int) -> None:
        if value.producer not in box_indices and value not in box_indices:
            label = (
                format_contents(value)
                if value.const
                else value.name or (value.producer and format_op(value.producer.op))
            )
            box_indices[value] = add_box("input", label or "constant", [format_value_type(value)])
        edges.append({"from": box_indices.get(value.producer, box_indices.get(value)), "to": consumer_index})

    for node in nodes[:_MAX_NODE_COUNT]:
        is_folded = change == "added" and is_static(node.outputs[0])
        kind = "kept" if node not in changed else "folded" if is_folded else change
        box_indices[node] = add_box(kind, format_op(node.op), _list_details(node))
    for node in nodes[:_MAX_NODE_COUNT]:
        for value in dict.fromkeys(value for value in node.inputs[:_MAX_NODE_COUNT] if value and not value.const):
            add_edge(value, box_indices[node])
    for value, name in zip(results[:_MAX_NODE_COUNT], names, strict=False):
        add_edge(value, add_box("output", name or "result", [format_value_type(value)]))
    return {"boxes": boxes, "edges": edges, "omitted": max(0, len(nodes) - _MAX_NODE_COUNT)}


def _list_details(node: Node) -> list[str]:
    lines = [format_contents(value) or format_value_type(value) for value in node.inputs if value and value.const]
    for name, attr in node.attrs.items():
        if isinstance(attr, Tensor):
            lines.append(f"{name}={format_contents(Value(const=attr)) or format_value_type(Value(const=attr))}")
        elif name in _TYPE_ATTRIBUTES:
            lines.append(f"{name}={format_binding(attr, is_type=True)}")
        else:
            lines.append(f"{name}={attr:.6g}" if type(attr) is float else f"{name}={format_operand(attr)}")
    return lines if len(lines) <= _MAX_DETAIL_LINES else [*lines[: _MAX_DETAIL_LINES - 1], "…"]
