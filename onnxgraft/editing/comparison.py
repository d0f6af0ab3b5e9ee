"""Runs a model on inputs that it accepts, and compares an edited model's outputs with the recorded ones."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxgraft.equivalence.compare import iter_arrays
from onnxgraft.equivalence.inputs.budget import OverBudgetError, WorkBudget
from onnxgraft.equivalence.inputs.generator import InputGenerator, InputSet
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.equivalence.recording import Recording, record_outputs
from onnxgraft.equivalence.rounding import trace_rounding
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.tolerance import TolerancePolicy
from onnxgraft.equivalence.verification import Binding, OutputError, Verification
from onnxgraft.model.graph import Model

OVER_BUDGET_REASON = "not run: generated inputs exceed the memory budget"


def generate_scenarios(
    runner: ModelRunner, user_inputs: Sequence[InputSet], dims: Mapping[str, int], scenario_count: int
) -> list[Iterable[InputSet]]:
    """Return a scenario for each of `user_inputs`, or else `scenario_count` generated ones for `runner` at `dims`."""
    if user_inputs:
        return [[input_set] for input_set in user_inputs]
    generator = InputGenerator(
        model := runner.model, get_input_specs(model), dims, WorkBudget(model, runner.read_model)
    )
    try:
        return [*generator.generate_scenarios()[:scenario_count]]
    except OverBudgetError:
        return []


def record_inputs(
    runner: ModelRunner, user_inputs: Sequence[InputSet], dims: Mapping[str, int], scenario_count: int
) -> Recording:
    """Run `runner` on the scenarios of `generate_scenarios`."""
    scenarios = generate_scenarios(runner, user_inputs, dims, scenario_count)
    return record_outputs(runner, scenarios) if scenarios else Recording(failure=OVER_BUDGET_REASON)


class OutputComparison:
    """Accumulates the errors of outputs, at the tolerances for `reference`."""

    def __init__(self, reference: Model) -> None:
        rounding = trace_rounding(reference)
        self.policy = TolerancePolicy(None, rounding.precision, rounding.is_deep)
        self._errors: dict[str, OutputError] = {}
        self._dtypes: set[np.dtype[Any]] = set()

    def add(self, name: str, expected: Any, actual: Any, noisy: Sequence[Any] = ()) -> str:
        """Compare one result of the output `name`, and describe any mismatch. `noisy` is as in `compare`."""
        difference = self.policy.compare(name, expected, actual, noisy)
        if not difference.problem:
            error = OutputError(difference.absolute, difference.relative)
            error.sums.add(expected, actual)
            self._errors[name] = error.merge(self._errors[name]) if name in self._errors else error
            self._dtypes.update(array.dtype for array in iter_arrays(expected))
        return difference.problem

    def summarize(self, bindings: Sequence[Binding], backend: str) -> Verification:
        tolerances = {dtype.name: self.policy.get_tolerance(dtype) for dtype in sorted(self._dtypes, key=str)}
        return Verification("verified", "", self._errors, tolerances, tuple(bindings), backend, "outputs")
