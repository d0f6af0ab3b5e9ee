"""Runs the validators of a target on a graph in its current state."""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import cached_property
from typing import Any

from onnxgraft.catalogue.catalogue import Capability, Catalogue, Setting, Validator
from onnxgraft.catalogue.selection import with_requirements
from onnxgraft.dsl.syntax import INTERNAL_DOMAIN, Rule
from onnxgraft.engine import BoundRule, Context, Match, can_rewrite, get_root_operators, iter_matches
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.graph import Node
from onnxgraft.validators.default_dims import suggest_shape_options
from onnxgraft.validators.finding import NodeLocation
from onnxgraft.validators.graph_summary import GraphSummary, format_type
from onnxgraft.validators.limits import CHECKS
from onnxgraft.validators.placement import Placement, predict_placement
from onnxgraft.validators.runtime_graph import RuntimeGraph

GetParameters = Callable[[str], Mapping[str, Setting]]  # from a capability's flag to its parameter values


class ValidationRun:
    """`locations` has the findings of each applicable validator in the graph of `context`."""

    def __init__(self, context: Context, catalogue: Catalogue, get_parameters: GetParameters) -> None:
        self._context, self._catalogue, self._get_parameters = context, catalogue, get_parameters
        self._summary = GraphSummary(context)
        applicable = (
            validator for validator in catalogue.validators.values() if validator.is_applicable_to(context.target)
        )
        self.locations: dict[Validator, tuple[NodeLocation, ...]] = {}
        self._cpu_reasons: dict[Node, str] = {}
        for validator in applicable:
            locations = list(self._iter_locations(validator))
            if locations and context.target.cpu_fallback and _is_about_placement(validator):
                locations = [location for location in locations if location.node not in self._exempt_nodes]
                reasons = {
                    entry.node: f"{validator.name}: {entry.detail}".rstrip(": ") for entry in locations if entry.node
                }
                self._cpu_reasons = reasons | self._cpu_reasons
            if locations:
                self.locations[validator] = tuple(location.detach() for location in locations)

    @cached_property
    def _runtime_graph(self) -> RuntimeGraph:
        return RuntimeGraph(self._summary)

    @cached_property
    def _exempt_nodes(self) -> set[Node]:
        """The nodes that the runtime removes or fuses, so that the device need not support them."""
        capabilities, fused = self._catalogue.capabilities, set[Node]()
        for flag in self._context.target.fuses:
            if flag not in capabilities:
                message = f"target {self._context.target.name}: \"fuses\" names the unknown capability '{flag}'"
                raise InputError(message + format_suggestion(flag, capabilities))
            for rule in capabilities[flag].rules:
                matches = self._iter_matches(rule, self._get_parameters(flag), must_fire=False)
                fused.update(*(match.nodes for match in matches))
        quantizers = {
            node
            for node in self._summary.nodes_by_op.get("DynamicQuantizeLinear", ())
            if all(not value.exported and fused.issuperset(value.uses) for value in node.outputs)
        }
        return self._runtime_graph.removed | fused | quantizers

    def predict_placement(self) -> Placement | None:
        """Return the split between the device and the CPU, or None for a target without a CPU fallback."""
        if not self._context.target.cpu_fallback:
            return None
        return predict_placement(self._summary, self._runtime_graph, self._cpu_reasons)

    def _iter_locations(self, validator: Validator) -> Iterator[NodeLocation]:
        if validator.limit:
            return CHECKS[validator.limit](self._summary)
        if validator.query:
            nodes: Iterator[Node] = (match.anchor for match in self._iter_matches(validator.query, {}))
        else:
            nodes = (
                node
                for flag in validator.cures
                for node in self._iter_rewritable_nodes(self._catalogue.capabilities[flag])
            )
        return (
            NodeLocation.from_node(node, ", ".join(map(format_type, node.inputs[:3]))) for node in dict.fromkeys(nodes)
        )

    def can_fix(self, validator: Validator, workaround: Capability) -> bool:
        """Whether `workaround` might remove the findings of `validator`.

        Assume so for a pass, and for rules on internal operators, which are already expanded and cannot be matched.
        """
        roots = (op for rule in workaround.rules for op in get_root_operators(rule))
        if workaround.engine_pass or any(op.startswith(INTERNAL_DOMAIN) for op in roots):
            return True
        # A missing operator is fixed only by a rule that matches it.
        missing_ops = (
            {location.op for location in self.locations[validator]}
            if validator.limit in ("operators", "opset")
            else None
        )
        capabilities = with_requirements(self._catalogue, workaround.flag)
        return any(next(self._iter_rewritable_nodes(capability, missing_ops), None) for capability in capabilities)

    def get_advice(self, validator: Validator) -> str:
        shape_options = validator.limit in ("static-inputs", "dynamic-inputs", "shapes") and suggest_shape_options(
            self._summary
        )
        return f"add these options, with your own dimensions: {shape_options}" if shape_options else ""

    def _iter_rewritable_nodes(self, workaround: Capability, required_ops: Set[str] | None = None) -> Iterator[Node]:
        return (
            match.anchor
            for rule in workaround.rules
            for match in self._iter_matches(rule, self._get_parameters(workaround.flag), required_ops)
        )

    def _iter_matches(
        self, rule: Rule, parameters: Mapping[str, Any], required_ops: Set[str] | None = None, must_fire: bool = True
    ) -> Iterator[Match]:
        """Yield the matches of `rule` with a node in any `required_ops`; with `must_fire`, only where it could fire.

        `rule` is compiled only if the index has a candidate node for it.
        """

        def is_accepted(match: Match) -> bool:
            has_required_op = required_ops is None or any(node.op in required_ops for node in match.nodes)
            return has_required_op and (not must_fire or can_rewrite(match))

        root_ops = get_root_operators(rule) or self._summary.nodes_by_op.keys()
        nodes = (node for op, nodes in self._summary.nodes_by_op.items() if op in root_ops for node in nodes)
        return iter_matches(self._context, BoundRule(rule, parameters), nodes, accept=is_accepted)


def _is_about_placement(validator: Validator) -> bool:
    """Whether the nodes that `validator` finds run on the CPU."""
    return validator.severity == "unsupported" or validator.limit in ("host", "domains")
