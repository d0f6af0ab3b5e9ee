"""The outcome of a precision search, in the form that the engine applies and a config stores."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxgraft.engine import EnabledRule, Match
from onnxgraft.model.graph import Value
from onnxgraft.model.tensor import Array
from onnxgraft.precision.recipes import is_recipe


class StatisticKey(NamedTuple):
    """The arguments of one call of the built-in `stat`."""

    value: str  # by name
    kind: str
    axis: int | None  # which is kept; all others are reduced


@dataclass(frozen=True)
class PrecisionPlan:
    rules: Mapping[str, str] = field(default_factory=dict)  # FLAG/RULE, by the name of the match's first root
    statistics: Mapping[StatisticKey, Array] = field(default_factory=dict)

    @property
    def flags(self) -> list[str]:
        """The capabilities of its rules."""
        return sorted({rule.partition("/")[0] for rule in self.rules.values()})

    def get_statistic(self, value: Value, kind: str, axis: int | None) -> Array | None:
        return self.statistics.get(StatisticKey(value.name, kind, axis))

    def to_json(self) -> dict[str, Any]:
        statistics = [
            key._asdict() | {"data": b64encode(data.astype("<f4").tobytes()).decode()}
            for key, data in self.statistics.items()
        ]
        return {"rules": dict(self.rules), "statistics": statistics}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> PrecisionPlan:
        statistics = {
            StatisticKey(entry["value"], entry["kind"], entry["axis"]): np.frombuffer(b64decode(entry["data"]), "<f4")
            for entry in data.get("statistics", ())
        }
        return cls(data["rules"], statistics)


class PlanApplier:
    """Restricts the recipes to the sites of `plan` during one rewrite, and records which of them it finds."""

    def __init__(self, plan: PrecisionPlan) -> None:
        self._plan = plan
        self._applied_rules: dict[str, str] = {}
        self._matched_names: set[str] = set()

    def can_apply(self, rule: EnabledRule, match: Match) -> bool:
        if not is_recipe(rule.capability):
            return True
        root = next(iter(match.roots), None)
        # The new value takes the root's name, and must not be rewritten again.
        if (
            not root
            or self._plan.rules.get(root.name) != rule.name
            or (root.producer and root.producer.rule == rule.name)
        ):
            return False
        self._applied_rules[root.name] = rule.name
        self._matched_names.update(
            value.name for node in match.nodes for value in (*node.inputs, *node.outputs) if value
        )
        return True

    @property
    def applied_plan(self) -> PrecisionPlan:
        """The part of the plan that has been used."""
        statistics = {key: data for key, data in self._plan.statistics.items() if key.value in self._matched_names}
        return PrecisionPlan(self._applied_rules, statistics)
