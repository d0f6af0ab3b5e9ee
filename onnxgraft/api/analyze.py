"""`onnxgraft.analyze`"""

from dataclasses import dataclass
from typing import Any

from onnxgraft.catalogue.targets import Target
from onnxgraft.model.io.read import ModelSource
from onnxgraft.pipeline.job import InputModel, Progress, create_job
from onnxgraft.pipeline.options import Options
from onnxgraft.pipeline.recovery import rewrite_with_recovery
from onnxgraft.recursion import allow_deep_recursion
from onnxgraft.validators.finding import Finding
from onnxgraft.validators.placement import Placement


@dataclass(frozen=True)
class Analysis:
    target: Target
    findings: list[Finding]  # `found` refers to the input model, or else to the first result that had it
    capabilities: dict[str, str]  # the flags that the findings enable, with their reasons
    placement: Placement | None = None  # of the input model; None for a target without a CPU fallback
    optimized_placement: Placement | None = None  # of the result of `optimize`

    @property
    def exit_code(self) -> int:
        """1 if the target cannot compile the input model."""
        return int(any(finding.severity == "error" for finding in self.findings))

    def to_json(self) -> dict[str, Any]:
        return {
            "target": self.target.name,
            "profile": self.target.summarize(),
            "findings": [finding.to_json() for finding in self.findings],
            "capabilities": self.capabilities,
            "placement": self.placement and self.placement.to_json(),
            "optimized_placement": self.optimized_placement and self.optimized_placement.to_json(),
        }


@allow_deep_recursion()
def analyze(model: ModelSource, *, progress: Progress | None = None, **options: Any) -> Analysis:
    """Run the target's validators on `model`, and try their workarounds. `options` are those of `optimize`."""
    job = create_job(model, Options(**options), progress)
    selection = job.select_capabilities()
    initial_flags = {entry.capability.flag for entry in selection.enabled}
    rewritten = rewrite_with_recovery(InputModel(job), selection, validate_input=True)
    reasons = {entry.capability.flag: entry.reason for entry in rewritten.selection.enabled}
    workarounds = {flag: reason for flag, reason in reasons.items() if flag not in initial_flags}
    return Analysis(
        job.target, list(rewritten.findings), workarounds, rewritten.placement_before, rewritten.placement_after
    )
