"""Finds the closest partial matches of a rule in a whole graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxgraft.dsl import syntax as s
from onnxgraft.engine.compiler.index import get_root_operators
from onnxgraft.engine.diagnostics.formatting import format_node, format_op
from onnxgraft.engine.diagnostics.reasons import Reason
from onnxgraft.engine.diagnostics.tracer import Trace, Tracer
from onnxgraft.engine.evaluation.context import Context
from onnxgraft.model.graph import Node


@dataclass(frozen=True)
class Miss:
    """An element of a rule that fails at one or more nodes. `reason` is that of the closest partial match."""

    reason: Reason
    node: str  # the node being matched at the failure
    anchors: list[str]  # the nodes at which the rule was tried
    matched: list[str]
    is_only_fault: bool
    changed_by: dict[str, str]  # by FLAG/RULE, a node that it built at or beside the failure

    def to_json(self) -> dict[str, Any]:
        kind, span, expected, actual, note = self.reason
        return {
            "kind": kind,
            "location": span.location,
            "text": span.text,
            "excerpt": span.format_excerpt(),
            "node": self.node,
            "expected": expected,
            "found": actual,
            "note": note,
            "anchors": self.anchors,
            "matched": self.matched,
            "is_only_fault": self.is_only_fault,
            "changed_by": self.changed_by,
        }


def find_nearest_misses(
    context: Context, rule: s.Rule, parameters: Mapping[str, Any], at: Node | None = None, name: str = ""
) -> list[Miss]:
    """Return the partial matches of `rule`, closest first; with `at`, those anchored at that node or else containing
    it.

    `name` is the rule's FLAG/RULE. Nodes that it has built are skipped.
    """
    tracer, roots = Tracer(rule, parameters, context), get_root_operators(rule)
    nodes = [
        node for node in context.model.iter_nodes() if node.outputs and (node is at or not name or node.rule != name)
    ]
    candidates = [node for node in nodes if not roots or node.base_op in roots]
    traces = [trace for trace in map(tracer.trace, [at] if at in candidates and at else candidates) if trace]
    if at and at not in candidates:
        traces = [trace for trace in traces if _contains_node(trace, at)] or [*filter(None, [tracer.trace(at)])]
    groups: dict[object, list[Trace]] = {}
    for trace in sorted(traces, key=lambda trace: trace.nearness, reverse=True):
        groups.setdefault((trace.reason.span, trace.reason.kind, trace.nearness[:2]), []).append(trace)
    return [
        Miss(
            first.reason,
            format_node(first.at),
            [format_node(trace.anchor) for trace in group],
            [format_op(node.op) for node in first.nodes],
            first.is_only_fault,
            _find_earlier_rewrites(first),
        )
        for group in groups.values()
        for first in group[:1]
    ]


def _find_earlier_rewrites(trace: Trace) -> dict[str, str]:
    """Return the rules that built the failing node of `trace`, its producers, or a node that was matched before it."""
    producers = [value.producer for value in trace.at.inputs if value and value.producer]
    rewrites: dict[str, str] = {}
    for node in (trace.at, *producers, *trace.nodes):
        if "/" in node.rule:
            rewrites.setdefault(node.rule, format_op(node.op))
    return rewrites


def _contains_node(trace: Trace, node: Node) -> bool:
    return node in trace.nodes or any(value in trace.at.inputs for value in node.outputs)
