"""The return value of `optimize`."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from onnxgraft.catalogue.loader import load_builtin_rules
from onnxgraft.catalogue.targets import Target
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.write import write_model
from onnxgraft.ops.flops import FlopFormula
from onnxgraft.paths import StrPath
from onnxgraft.pipeline.rewriting import RewriteResult, count_operators
from onnxgraft.precision.report import PrecisionReport
from onnxgraft.recursion import allow_deep_recursion
from onnxgraft.validators.default_dims import get_default_dims
from onnxgraft.validators.finding import Finding
from onnxgraft.validators.oldest_release import find_oldest_release

if TYPE_CHECKING:
    from onnxgraft.equivalence.verification import Verification
    from onnxgraft.performance.benchmark import Benchmark
    from onnxgraft.pipeline.tuning import Tuning


@dataclass
class Result:
    rewritten: RewriteResult = field(repr=False)
    path: Path | None = None  # the file that was written
    tuning: Tuning | None = None
    verification: Verification | None = None  # None if `verify` is false
    on_device: Verification | None = None  # on the target's backend, if that is installed and not the CPU provider
    precision: PrecisionReport | None = None  # of the search for lossy rules; `verification` is of the step before
    shape_verification: Verification | None = None  # of the static dimensions that `shapes` changed
    file_bytes: int | None = None  # of `path` and its external data
    benchmark: Benchmark | None = None  # of the original and the result, if `bench` is true
    benchmark_error: str = ""  # why there is none
    warnings: list[str] = field(default_factory=list)  # about changed rules, and globs that match no node

    @property
    def target(self) -> Target:
        return self.rewritten.selection.target

    @property
    def left_out(self) -> dict[str, str]:
        """The default capabilities that were disabled, each with the failure that it caused."""
        return dict(self.rewritten.selection.left_out)

    @cached_property
    @allow_deep_recursion()
    def model(self) -> onnx.ModelProto:
        """The optimised model, with its weights read into memory."""
        return to_proto(self.rewritten.model)

    @allow_deep_recursion()
    def save(self, path: StrPath) -> None:
        write_model(self.rewritten.model, path)

    @property
    def before(self) -> Counter[str]:
        """The node count of each operator in the input model, without constants."""
        return self.rewritten.operators_before

    @cached_property
    def after(self) -> Counter[str]:
        return count_operators(self.rewritten.model)

    @cached_property
    def oldest_onnxruntime(self) -> str | None:
        """The oldest ONNX Runtime release whose CPU provider loads the model, or None if no known release does."""
        return find_oldest_release(self.rewritten.model, load_builtin_rules().targets["ort-cpu"])

    @cached_property
    def flops(self) -> dict[str, Any]:
        """The FLOPs "before" and "after" at the symbolic "dims", and the number of "uncounted_nodes" in either."""
        model, verify_dims = self.rewritten.model, self.rewritten.selection.options.verify_dims
        dims = {name: verify_dims.get(name, dim) for name, dim in get_default_dims(model).items()}
        formula = self.rewritten.flops_after or FlopFormula(model)
        before, after = (self.rewritten.flops_before or formula).evaluate(dims), formula.evaluate(dims)
        uncounted_nodes = max(before.uncounted_nodes, after.uncounted_nodes)
        return {"before": before.flops, "after": after.flops, "dims": dims, "uncounted_nodes": uncounted_nodes}

    @property
    def overridable_inputs(self) -> list[str]:
        """The initializers that are also inputs, which are not folded without `freeze_initializers`."""
        graph = self.rewritten.model.graph
        return [value.name for value in graph.inputs if value in graph.defaults]

    @property
    def fired(self) -> Counter[str]:
        """The rewrites by each FLAG/RULE, and by the FLAG of each pass."""
        return self.rewritten.fired

    @property
    def rule_statistics(self) -> dict[str, dict[str, float]]:
        """With `time_rules`: how often each rule or pass "fired", its "attempts" and their "seconds", slowest first."""
        timer = self.rewritten.timer
        return (
            {
                name: {"fired": self.fired[name], "attempts": timer.attempts[name], "seconds": timer.seconds[name]}
                for name in sorted(timer.seconds, key=timer.seconds.__getitem__, reverse=True)
            }
            if timer
            else {}
        )

    def describe_unmatched_globs(self) -> list[str]:
        node_filter = self.rewritten.node_filter
        return [f"{glob} matches no node" for glob in node_filter.list_unmatched()] if node_filter else []

    @property
    def strict_failures(self) -> list[str]:
        """With `strict`: why `exit_code` is 1."""
        selection = self.rewritten.selection
        if not selection.options.strict:
            return []
        failures = [
            f"the rule '{name}' fired nowhere"
            for entry in selection.enabled
            if not entry.capability.is_builtin
            for name in (f"{entry.capability.flag}/{rule.name}" for rule in entry.capability.rules)
            if not self.fired[name] and name not in entry.disabled_rules
        ]
        user_flags = (flag for flag in selection.left_out if not selection.catalogue.capabilities[flag].is_builtin)
        failures += (f"the capability '{flag}' was disabled after a failure" for flag in user_flags)
        failures += self.describe_unmatched_globs()
        if self.verification and self.verification.status == "unverified":
            failures.append("the result is unverified")
        return failures

    @property
    def findings(self) -> list[Finding]:
        """What the target's validators found, the most severe first."""
        return list(self.rewritten.findings)

    @property
    def exit_code(self) -> int:
        """The exit status of `onnxgraft optimize` for this result."""
        if self.strict_failures or any(finding.blocks for finding in self.findings):
            return 1
        return self.verification.exit_code if self.verification else 0

    def to_json(self) -> dict[str, Any]:
        return {
            "output": self.path and str(self.path),
            "target": self.target.name,
            "profile": self.target.summarize(),
            "opset": {"before": self.rewritten.opset_before, "after": self.rewritten.model.opsets.get("")},
            "oldest_onnxruntime": self.oldest_onnxruntime,
            "nodes": {"before": self.before.total(), "after": self.after.total()},
            "operators": {"before": dict(self.before.most_common()), "after": dict(self.after.most_common())},
            "file_bytes": {"before": self.rewritten.file_bytes_before, "after": self.file_bytes},
            "flops": self.flops,
            "benchmark": self.benchmark and self.benchmark.to_json(),
            "overridable_inputs": self.overridable_inputs,
            "shape_verification": self.shape_verification and self.shape_verification.to_json(),
            "capabilities": {entry.capability.flag: entry.reason for entry in self.rewritten.selection.enabled},
            "fired": dict(self.fired.most_common()),
            "rule_statistics": self.rule_statistics,
            "warnings": self.warnings,
            "strict_failures": self.strict_failures,
            "left_out": self.left_out,
            "verification": self.verification and self.verification.to_json(),
            "on_device": self.on_device and self.on_device.to_json(),
            "findings": [finding.to_json() for finding in self.findings],
            "precision": self.precision and self.precision.to_json(),
            "tuning": self.tuning and self.tuning.to_json(),
        }
