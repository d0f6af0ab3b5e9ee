"""Rules and internal operators in their compiled form, which serves any number of models."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from onnxgraft.catalogue.catalogue import Capability, Setting
from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.dsl import syntax as s
from onnxgraft.engine.compiler.compiled import CompiledRule
from onnxgraft.engine.compiler.definitions import compile_operators
from onnxgraft.engine.compiler.index import RuleIndex, get_index_constraints
from onnxgraft.model.graph import Node


class BoundRule:
    """A rule or query with the values of its `parameters`. It is compiled on first use."""

    def __init__(self, rule: s.Rule, parameters: Mapping[str, Any]) -> None:
        self.rule, self._parameters = rule, parameters
        self.index_constraints = get_index_constraints(rule)

    @cached_property
    def compiled(self) -> CompiledRule:
        return CompiledRule(self.rule, self._parameters)

    @cached_property
    def _index(self) -> RuleIndex[s.Rule]:
        return RuleIndex([(self.rule, self.index_constraints)])

    def can_anchor_at(self, node: Node) -> bool:
        """Whether the operators and constants above `node` allow a match. This does not compile the rule."""
        return bool(node.outputs and self._index.get_candidates(node))


class EnabledRule(BoundRule):
    """A rule of an enabled `capability`. Its `name` is FLAG/RULE."""

    def __init__(self, rule: s.Rule, capability: Capability, parameters: Mapping[str, Setting]) -> None:
        super().__init__(rule, parameters)
        self.capability, self.name = capability, f"{capability.flag}/{rule.name}"


class RuleSet:
    """A cache of compiled rules. `operators` are the internal operators that the rules use."""

    def __init__(self, operators: Mapping[str, s.Operator]) -> None:
        self.internal_operators = compile_operators(operators)
        self._rules: dict[object, list[EnabledRule]] = {}

    def list_rules(self, enabled: Sequence[EnabledCapability]) -> list[EnabledRule]:
        """Return the rules of the `enabled` capabilities, in the order in which they are tried at a node."""
        rules: list[EnabledRule] = []
        for selection in sorted(enabled, key=lambda selection: selection.capability.sort_key):
            capability, parameters = selection.capability, selection.parameters
            if (key := (capability, *parameters.items())) not in self._rules:
                self._rules[key] = [EnabledRule(rule, capability, parameters) for rule in capability.rules]
            rules += (rule for rule in self._rules[key] if rule.name not in selection.disabled_rules)
        return rules
