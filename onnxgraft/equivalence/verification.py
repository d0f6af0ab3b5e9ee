"""The result type of verification."""

import math
import operator
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any, Literal

from onnxgraft.equivalence.compare import Tolerance
from onnxgraft.equivalence.metrics import ErrorSums

Status = Literal["verified", "failed", "unverified"]
SEVERITY = ("verified", "unverified", "failed")
Method = Literal["none", "outputs", "outputs and pieces", "pieces"]


@dataclass(frozen=True)
class OutputError:
    """The errors of one output over all input sets: the largest of any element, and those of all together."""

    absolute: float
    relative: float  # relative to the element's magnitude plus the tensor's scale
    sums: ErrorSums = field(default_factory=ErrorSums, repr=False)

    @property
    def relative_l2(self) -> float:
        return self.sums.relative_l2

    @property
    def cosine(self) -> float:
        return self.sums.cosine

    def merge(self, other: OutputError) -> OutputError:
        sums = ErrorSums(*map(operator.add, astuple(self.sums), astuple(other.sums), strict=True))
        return OutputError(max(self.absolute, other.absolute), max(self.relative, other.relative), sums)

    def to_json(self) -> dict[str, float | None]:
        relative_l2 = self.relative_l2 if math.isfinite(self.relative_l2) else None
        return {"absolute": self.absolute, "relative": self.relative, "relative_l2": relative_l2, "cosine": self.cosine}


@dataclass(frozen=True)
class Binding:
    """The dimension values and description of one input set."""

    dims: dict[str, int]
    note: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [*(f"{name}={dim}" for name, dim in self.dims.items()), self.note]))


@dataclass(frozen=True)
class Verification:
    status: Status
    reason: str = ""  # why it failed or is unverified, or why the outputs alone did not decide
    errors: dict[str, OutputError] = field(default_factory=dict)  # by output
    tolerances: dict[str, Tolerance] = field(default_factory=dict)  # by the outputs' types
    bindings: tuple[Binding, ...] = ()
    backend: str = ""  # the runtime, version, device and precision that were used
    method: Method = "none"  # what was compared; "pieces" means by segment, the outputs differing by rounding
    segment_error: float | None = None  # the largest relative error of a segment, if any were compared
    advice: str = ""  # what would help if it is unverified

    @property
    def exit_code(self) -> int:
        return {"verified": 0, "failed": 1, "unverified": 3}[self.status]

    @property
    def max_absolute(self) -> float:
        return max((error.absolute for error in self.errors.values()), default=0.0)

    @property
    def max_relative(self) -> float:
        return max((error.relative for error in self.errors.values()), default=0.0)

    @property
    def max_relative_l2(self) -> float:
        return max((error.relative_l2 for error in self.errors.values()), default=0.0)

    def to_json(self) -> dict[str, Any]:
        """Plain data for `json.dumps`."""
        errors = {name: error.to_json() for name, error in self.errors.items()}
        return asdict(self) | {"errors": errors, "bindings": [asdict(binding) for binding in self.bindings]}


def merge_verifications(first: Verification, second: Verification) -> Verification:
    """Combine the verifications of two groups of inputs. The result has the more severe status."""
    shared = {name: error.merge(second.errors[name]) for name, error in first.errors.items() if name in second.errors}
    worse = max(first, second, key=lambda verification: SEVERITY.index(verification.status))
    return replace(worse, errors=first.errors | second.errors | shared, bindings=first.bindings + second.bindings)
