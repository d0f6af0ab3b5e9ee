"""What a precision search found, for the summary and the report."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class SiteReport:
    name: str  # of the value that it computes
    op: str
    rule: str | None  # FLAG/RULE, or None if it keeps its precision
    sensitivity: float | None  # the relative L2 error of the outputs if only this site gets its typical recipe


@dataclass(frozen=True)
class CurvePoint:
    error: float  # in the budget's metric
    gain: float  # the predicted speed-up over the original, or the original's size over the predicted one


@dataclass
class PrecisionReport:
    objective: str  # "speed", "size", or the type of `--precision`
    metric: str
    max_error: float | None
    error: float | None = None  # against the original, on the held-out batches; None if it cannot run here
    outputs: dict[str, dict[str, float]] = field(default_factory=dict)  # every built-in metric, by output
    backend: str = ""  # on which the error was measured
    calibration_count: int = 0  # of batches
    held_out_count: int = 0
    origin: str = "held-out"  # of those batches; "given" and "generated" ones were also calibrated on
    speedup: float | None = None  # over the original; None if the target does not run here
    lossless_speedup: float | None = None
    bytes_before: int = 0
    bytes_after: int = 0
    recipes: dict[str, int] = field(default_factory=dict)  # the site count of each FLAG/RULE
    sites: list[SiteReport] = field(default_factory=list)
    trials: list[CurvePoint] = field(default_factory=list)  # whole models whose error was measured
    frontier: list[CurvePoint] = field(default_factory=list)  # predicted, with errors as relative L2
    seconds: float = 0.0
    note: str = ""  # why no site was changed, or why the error is unknown

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
