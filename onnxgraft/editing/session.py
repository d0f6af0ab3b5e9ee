"""The state of a sequence of edits: the current model file, the user's inputs for it, and the verification so far."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxgraft.editing.comparison import OVER_BUDGET_REASON, OutputComparison, generate_scenarios
from onnxgraft.equivalence.compare import is_float, is_vacuous
from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.inputs.user_inputs import Batch, load_user_inputs, select_evenly
from onnxgraft.equivalence.interface import TensorSpec, get_input_specs, get_output_specs
from onnxgraft.equivalence.recording import describe_error, record_outputs
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.segments.comparison import sample_noisy_outputs
from onnxgraft.equivalence.verification import Binding, Verification, merge_verifications
from onnxgraft.errors import InputError, NotEquivalentError
from onnxgraft.model.graph import Model
from onnxgraft.model.io.read import ModelSource, read_model
from onnxgraft.model.io.temporary import open_as_file, open_temporary_copy
from onnxgraft.runtimes import ORT_CPU, Feeds, RunError, Worker

_SCENARIO_COUNT = 2
_MAX_USER_BATCHES = 4


class EditSession:
    """Edits `source`, whose temporary copies live as long as `stack`. `batches` are inputs for `source`."""

    def __init__(
        self,
        source: ModelSource,
        batches: Sequence[Batch],
        stack: ExitStack,
        report_progress: Callable[[str], None],
        should_verify: bool = True,
    ) -> None:
        self.report_progress, self.should_verify, self._stack = report_progress, should_verify, stack
        self.path: Path = stack.enter_context(open_as_file(source))
        self._worker = stack.enter_context(Worker())
        specs = get_input_specs(self.read_model()) if batches else []
        self.user_inputs = [load_user_inputs(batch, specs, {}) for batch in select_evenly(batches, _MAX_USER_BATCHES)]
        self.verification: Verification | None = None
        self.repaired_count = 0

    def read_model(self) -> Model:
        return read_model(self.path)

    def create_runner(self, model: Model | None = None, original: ModelRunner | None = None) -> ModelRunner:
        """Return a runner for a temporary copy of `model`, or the current model, seeded like `original`."""
        path = self._stack.enter_context(open_temporary_copy(model)) if model else self.path
        return ModelRunner(path, self._worker, ORT_CPU, original)

    def replace_model(self, model: Model) -> tuple[ModelRunner, ModelRunner]:
        """Make `model` the current one. Return runners for the previous model and for it."""
        original = self.create_runner()
        self.path = self._stack.enter_context(open_temporary_copy(model))
        return original, self.create_runner(original=original)

    def add_verification(self, verification: Verification) -> None:
        previous = self.verification
        self.verification = merge_verifications(previous, verification) if previous else verification
        if previous and not self.verification.reason:
            self.verification = replace(self.verification, reason=verification.reason)

    def discard_invalid_inputs(self) -> None:
        """Keep those of `user_inputs` that the current model accepts."""
        specs, valid_inputs = get_input_specs(self.read_model()), []
        for input_set in self.user_inputs:
            with suppress(InputError):
                valid_inputs.append(load_user_inputs(input_set.feeds, specs, {}))
        self.user_inputs = valid_inputs

    def compare_outputs(
        self,
        reference: ModelRunner,
        result: ModelRunner,
        dims: Mapping[str, int] | None = None,
        old_names: Mapping[str, str] | None = None,
        allows_noise: bool = False,
    ) -> Verification:
        """Compare `result` with `reference` at `dims`, and add the verification or raise `NotEquivalentError`.

        Each input and output of `result` stands for the input or output of `reference` with its name in `old_names`,
        or else with its own name, converted to its dtype. The inputs of `result` replace any `user_inputs`.
        With `allows_noise`, the outputs may also differ by the rounding noise of `reference`.
        """
        self.report_progress("verifying")
        input_specs, output_specs = get_input_specs(result.model), get_output_specs(result.model)
        names = {spec.name: spec.name for spec in (*input_specs, *output_specs)} | dict(old_names or {})

        def round_inputs(input_set: InputSet) -> InputSet:
            rounded = _convert_feeds(input_set.feeds, input_specs, names)
            feeds = {names[name]: _convert_like(feed, input_set.feeds[names[name]]) for name, feed in rounded.items()}
            return replace(input_set, feeds=input_set.feeds | feeds)

        scenarios = generate_scenarios(reference, self.user_inputs, dims or {}, _SCENARIO_COUNT)
        recording = record_outputs(reference, [map(round_inputs, scenario) for scenario in scenarios])
        reference_names = [spec.name for spec in get_output_specs(reference.model)]
        comparison, result_inputs = OutputComparison(reference.model), []
        noisy_runs = (
            sample_noisy_outputs(reference, [inputs.feeds for inputs, _ in recording.runs]) if allows_noise else []
        )
        try:
            with ExitStack() as stack:
                session = stack.enter_context(result.load()) if recording.runs else None
                for index, (input_set, outputs) in enumerate(recording.runs):
                    assert session
                    noisy = dict(zip(reference_names, noisy_runs[index], strict=True)) if noisy_runs else {}
                    values = input_set.feeds | dict(zip(reference_names, outputs, strict=True))
                    result_inputs.append(replace(input_set, feeds=_convert_feeds(values, input_specs, names)))
                    for spec, actual in zip(output_specs, session.run(result_inputs[-1].feeds), strict=True):
                        expected = _convert_output(values[names[spec.name]], spec)
                        if problem := comparison.add(spec.name, expected, actual, noisy.get(spec.name, ())):
                            raise NotEquivalentError(f"the output '{spec.name}' {problem}")
        except RunError as error:
            raise NotEquivalentError(f"the result does not run: {describe_error(error)}") from None
        bindings = [Binding(input_set.dims, input_set.note) for input_set in result_inputs]
        verification = comparison.summarize(bindings, recording.backend)
        if all(is_vacuous(outputs) for _, outputs in recording.runs):
            reason = recording.failure or "every output of the original is empty, NaN or infinite"
            reason, advice = reason if scenarios else OVER_BUDGET_REASON, "give inputs that it accepts with --inputs"
            verification = replace(verification, status="unverified", reason=reason, advice=advice)
        self.user_inputs = result_inputs if self.user_inputs else []
        self.add_verification(verification)
        return verification


def _convert_feeds(values: Feeds, specs: Sequence[TensorSpec], old_names: Mapping[str, str]) -> dict[str, Any]:
    return {
        spec.name: _convert_value(values[old_names[spec.name]], spec)
        for spec in specs
        if old_names[spec.name] in values
    }


def _convert_value(value: Any, spec: TensorSpec) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(value).astype(spec.dtype) if spec.type.tensor_type.elem_type else value


def _convert_like(value: Any, original: Any) -> Any:
    return value.astype(original.dtype) if isinstance(original, np.ndarray) else value


def _convert_output(value: Any, spec: TensorSpec) -> Any:
    """Return `value` in the dtype of `spec`. Raise `NotEquivalentError` if that overflows or truncates it."""
    converted = _convert_value(value, spec)
    if isinstance(value, np.ndarray) and converted.dtype != value.dtype:
        is_kept = np.isfinite(converted) == np.isfinite(value) if is_float(spec.dtype) else converted == value
        if not is_kept.all():
            example = value[~is_kept].flat[0]
            raise NotEquivalentError(f"the output '{spec.name}' holds {example}, which {spec.dtype} cannot represent")
    return converted
