"""The inputs of a rule besides the graph: its capability's parameters and the target."""

from dataclasses import dataclass, field, replace

from onnxgraft.catalogue.catalogue import Setting
from onnxgraft.catalogue.targets import Target
from onnxgraft.fuzzer.generation.choices import ChoiceSource
from onnxgraft.fuzzer.rule_under_test import RuleUnderTest
from onnxgraft.model.dtypes import DTYPE_NAMES

_RANKS = (4, 3, 2, 5)
_LIMITS = (4, 2, 3, 8, 16, 64, 256)


@dataclass
class RuleSettings:
    """The target is a restriction of the local runtime, so every rewrite for it can be run."""

    parameters: dict[str, Setting] = field(default_factory=dict)
    unsupported_dtypes: dict[str, list[int]] = field(default_factory=dict)  # by operator
    limits: dict[str, float] = field(default_factory=dict)
    keeps_opset: bool = False

    def make_target(self, runtime: Target) -> Target:
        if not (self.unsupported_dtypes or self.limits or self.keeps_opset):
            return runtime
        operators = dict(runtime.operators or {})
        for op, dtypes in self.unsupported_dtypes.items():
            if remaining := operators.pop(op, frozenset()).difference(dtypes):
                operators[op] = remaining
        opset = None if self.keeps_opset else runtime.opset
        return replace(runtime, operators=operators, limits=runtime.limits | self.limits, opset=opset)

    def __str__(self) -> str:
        lines = [f"{name} = {value}" for name, value in self.parameters.items()]
        lines += [f'limit("{name}") = {value}' for name, value in self.limits.items()]
        for op, dtypes in self.unsupported_dtypes.items():
            suffix = f" for {', '.join(DTYPE_NAMES[dtype] for dtype in dtypes)}" * (len(dtypes) < len(DTYPE_NAMES))
            lines.append(f"the target lacks {op}{suffix}")
        return "\n".join(lines + ["the target keeps the model's opset"] * self.keeps_opset)


def draw_settings(tested_rule: RuleUnderTest, choices: ChoiceSource) -> RuleSettings:
    """Draw restrictions on the operators and limits that `tested_rule` queries."""
    settings = RuleSettings(keeps_opset=choices.draw_boolean("keeps opset", 0.4 if tested_rule.reads_opset else 0.08))
    for op in tested_rule.queried_operators:
        kind = choices.choose_weighted(op, {"supported": 5, "unsupported": 3, "float only": 1, "floats only": 1})
        supported = {"supported": DTYPE_NAMES, "unsupported": (), "float only": (1,), "floats only": (1, 10)}[kind]
        if dtypes := [dtype for dtype in DTYPE_NAMES if dtype not in supported]:
            settings.unsupported_dtypes[op] = dtypes
    for name in tested_rule.queried_limits:
        settings.limits[name] = choices.choose(name, _RANKS if "rank" in name else _LIMITS)
    return settings
