"""Check that a rewritten model computes what the original does. docs/verification.md explains the method."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial, reduce
from itertools import batched
from pathlib import Path
from typing import Any, Self

from onnx import TensorProto

from onnxgraft.equivalence.compare import Tolerance
from onnxgraft.equivalence.device import check_on_device
from onnxgraft.equivalence.generation import Generation, Prompt
from onnxgraft.equivalence.inputs.budget import OverBudgetError, WorkBudget
from onnxgraft.equivalence.inputs.generator import InputGenerator, InputSet
from onnxgraft.equivalence.inputs.user_inputs import Batch, UserInputs, list_batches, load_user_inputs, select_evenly
from onnxgraft.equivalence.interface import (
    TensorSpec,
    constrain_input_specs,
    find_interface_mismatch,
    get_input_specs,
    get_output_specs,
)
from onnxgraft.equivalence.model_comparison import ModelComparison
from onnxgraft.equivalence.recording import Recording, record_outputs
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.segments.partial import verify_supported_part
from onnxgraft.equivalence.tolerance import LossyBound
from onnxgraft.equivalence.verification import Verification, merge_verifications
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.temporary import open_temporary_copy
from onnxgraft.model.widening import widen_floats
from onnxgraft.paths import StrPath
from onnxgraft.runtimes import ORT_CPU, Backend, Worker

__all__ = ["Baseline", "Verification", "verify_files"]

_MAX_RECORDED_BATCHES = 4  # of the user's inputs, whose outputs are in memory at one time
_GENERATED_STEP_COUNT = 3  # the last tokens of a user's prompt, which are fed one at a time

Progress = Callable[[str], None]


def verify_files(
    original: StrPath,
    result: StrPath,
    *,
    inputs: UserInputs | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    dims: Mapping[str, int] | None = None,
    trust_shapes: bool = False,
    backend: Backend = ORT_CPU,
    foreign_ok: bool = False,
    progress: Progress | None = None,
) -> Verification:
    """Compare the model files `original` and `result`. Raises InputError only for an unusable file or argument."""
    groups = [None] if inputs is None else batched(list_batches(inputs), _MAX_RECORDED_BATCHES, strict=False)
    verifications, interface_changes = [], read_model(Path(result)).interface_changes
    for group in groups:
        with Baseline(
            original,
            inputs=group,
            atol=atol,
            rtol=rtol,
            verify_dims=dims,
            trust_shapes=trust_shapes,
            backend=backend,
            interface_changes=interface_changes,
        ) as baseline:
            verifications.append(baseline.check(result, foreign_ok=foreign_ok, progress=progress))
    return reduce(merge_verifications, verifications)


class Baseline:
    """Runs `original` once, to check any number of results. The file must not change while this is open."""

    def __init__(
        self,
        original: StrPath,
        *,
        inputs: UserInputs | None = None,
        atol: float | None = None,
        rtol: float | None = None,
        dims: Mapping[str, int] | None = None,
        trust_shapes: bool = False,
        backend: Backend = ORT_CPU,
        interface_changes: Sequence[str] = (),
        verify_dims: Mapping[str, int] | None = None,
    ) -> None:
        """`dims` makes symbolic dimensions static; an unnamed one is named by input and axis, as in "x[0]".

        With `trust_shapes`, generated inputs keep axes of one name equal. `inputs`, or a few of them if there are
        many, replace the generated inputs. `atol` and `rtol` replace the default tolerances. Results are compared
        through the adapter for `interface_changes`. `verify_dims` are further values for dimensions, which the user
        chose, and which may therefore exceed the memory budget.
        """
        for name, value in ("atol", atol), ("rtol", rtol):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be finite and non-negative, but is {value}")
        if conflict := next(
            (name for name, dim in (verify_dims or {}).items() if (dims or {}).get(name, dim) != dim), None
        ):
            raise InputError(f"the dimension '{conflict}' is made static, so it cannot be verified at another value")
        dims, self._limits_memory = {**(dims or {}), **(verify_dims or {})}, not verify_dims
        self._precision = ""  # as in `RuntimeInfo`, for models that were converted to float32
        if negative := [f"{name}={dim}" for name, dim in dims.items() if dim < 0]:
            raise InputError(f"a dimension cannot be negative: {negative[0]}")
        self._explicit_tolerance = (
            None if atol is None and rtol is None else Tolerance(rtol=rtol or 0.0, atol=atol or 0.0)
        )
        self.backend, self._worker = backend, Worker().start()
        self._original = ModelRunner(Path(original), self._worker, backend, interface_changes=interface_changes)
        self._specs, self._dims = get_input_specs(self._original.model), dict(dims or {})
        self.symbols = {dim for spec in self._specs for dim in spec.shape or () if isinstance(dim, str)}
        if unknown := next((name for name in verify_dims or () if name not in self.symbols), None):
            raise InputError(
                f"{original}: no input has the dimension '{unknown}'{format_suggestion(unknown, self.symbols)}"
            )
        self._batches = [] if inputs is None else select_evenly(list_batches(inputs), _MAX_RECORDED_BATCHES)
        self._trust_shapes = trust_shapes
        self._generation = Generation.from_model(self._original.model)
        self._user_input_sets = [self._load_batch(batch, self._specs, self._dims) for batch in self._batches]
        self._recordings: dict[tuple[Any, ...], Future[Recording]] = {}
        self._background = ThreadPoolExecutor(max_workers=1)

    def start(self) -> Self:
        """Run the original in the background, at `dims`."""
        self._request_recording(self._original)
        return self

    def check(
        self,
        result: StrPath,
        *,
        foreign_ok: bool = False,
        bound: LossyBound | None = None,
        progress: Progress | None = None,
    ) -> Verification:
        """Verify the model file `result`, permitting the lossy error `bound`.

        With `foreign_ok`, a result that needs an operator or kernel that the runtime lacks is unverified, not failed.
        """
        report_progress = progress or (lambda _: None)
        candidate = ModelRunner(Path(result), self._worker, self.backend, self._original)
        verification, is_unsupported = self._compare(candidate, foreign_ok, bound, report_progress)
        if verification.status == "unverified" and is_unsupported and self.backend == ORT_CPU:
            report_progress("checking the supported nodes")
            verification = self._check_as_float32(candidate, bound) or verify_supported_part(
                self._original, candidate, verification, partial(self._check_stubbed, bound=bound)
            )
        if verification.status != "unverified":
            return verification
        return replace(verification, advice=_suggest_remedy(verification.reason, is_unsupported, bool(self._batches)))

    def check_on_device(
        self, result: StrPath, backend: Backend, timeout_seconds: float, result_baseline: Baseline | None = None
    ) -> Verification:
        """Compare `result` on the 16-bit `backend` with the outputs recorded here, or by any `result_baseline`."""
        with Worker() as worker:
            original = ModelRunner(self._original.path, worker, backend, None, self._original.interface_changes)
            candidate = ModelRunner(Path(result), worker, backend, original)
            original_recording, result_recording = (
                baseline._request_recording(candidate).result() for baseline in (self, result_baseline or self)
            )
            if failure := next((r.failure for r in (original_recording, result_recording) if not r.runs), None):
                return Verification("unverified", f"there are no outputs from the CPU to compare with: {failure}")
            return check_on_device(original, original_recording.runs, candidate, result_recording.runs, timeout_seconds)

    def _check_as_float32(self, candidate: ModelRunner, bound: LossyBound | None) -> Verification | None:
        """Compare float32 copies of bfloat16 models, which the CPU provider has few kernels for. None if undecided."""
        models = self._original.read_model(), candidate.read_model()
        if not sum(widen_floats(model, [TensorProto.BFLOAT16]) for model in models):
            return None
        with open_temporary_copy(models[0]) as original, open_temporary_copy(models[1]) as result:
            verification = self._check_stubbed(original, result, bound, precision="bf16")
        reason = "; ".join(filter(None, (verification.reason, "bfloat16 was computed as float32 in both models")))
        return None if verification.status == "unverified" else replace(verification, reason=reason)

    def _compare(
        self, candidate: ModelRunner, foreign_ok: bool, bound: LossyBound | None, report_progress: Progress
    ) -> tuple[Verification, bool]:
        """Return the verdict on `candidate`, and whether the runtime lacks an operator or kernel of either model."""
        if problem := find_interface_mismatch(self._original.model, candidate.model):
            return Verification("failed", problem), False
        report_progress("running the original")
        recording = self._request_recording(candidate).result()
        wait(self._recordings.values())  # the worker serves one thread at a time
        if not recording.runs:
            return Verification("unverified", recording.failure, backend=recording.backend), recording.is_unsupported
        recording = replace(recording, precision=self._precision or recording.precision)
        try:
            comparison = ModelComparison(
                self._original, candidate, recording, self._explicit_tolerance, bound, report_progress
            )
            return comparison.run(foreign_ok), comparison.is_unsupported
        except MemoryError:
            return Verification("unverified", "out of memory while comparing", backend=recording.backend), False

    def _check_stubbed(
        self, original: Path, result: Path, bound: LossyBound | None, precision: str = ""
    ) -> Verification:
        """Compare the stubbed or converted copies `original` and `result` with this baseline's settings."""
        with Baseline(original, dims=self._dims, trust_shapes=self._trust_shapes, backend=self.backend) as baseline:
            baseline._explicit_tolerance, baseline._precision = self._explicit_tolerance, precision
            baseline._limits_memory = self._limits_memory
            if len(baseline._specs) == len(self._specs):  # the user's inputs have no values for generated stubs
                baseline._user_input_sets = [
                    replace(inputs, feeds=_widen_feeds(inputs.feeds)) if precision else inputs
                    for inputs in self._user_input_sets
                ]
            if bound:  # nothing says which of the added outputs a lossy rewrite reaches
                names = [{spec.name for spec in get_output_specs(side._original.model)} for side in (baseline, self)]
                bound = replace(bound, outputs=bound.outputs | (names[0] - names[1]))
            candidate = ModelRunner(result, baseline._worker, self.backend, baseline._original)
            return baseline._compare(candidate, True, bound, lambda _: None)[0]

    def _request_recording(self, candidate: ModelRunner) -> Future[Recording]:
        """Return the recording of the original at the dimensions that `candidate` accepts, starting it if needed."""
        specs, dims = constrain_input_specs(self._specs, get_input_specs(candidate.model), self._dims)
        for batch in self._batches if dims != self._dims else ():
            self._load_batch(batch, specs, dims)  # they must be valid for the result too
        shapes = (tuple(dims.get(str(dim), dim) for dim in spec.shape or ()) for spec in specs)
        key = () if self._user_input_sets else tuple(shapes)
        if key not in self._recordings:
            self._recordings[key] = self._background.submit(self._record, specs, dims)
        return self._recordings[key]

    def _record(self, specs: Sequence[TensorSpec], dims: Mapping[str, int]) -> Recording:
        try:
            return self._plan_recording(specs, dims)()
        except OverBudgetError as error:
            return Recording(failure=str(error))

    def _plan_recording(self, specs: Sequence[TensorSpec], dims: Mapping[str, int]) -> Callable[[], Recording]:
        record = partial(record_outputs, self._original)
        if self._user_input_sets:
            scenarios = [[inputs] for inputs in self._user_input_sets if isinstance(inputs, InputSet)]
            prompts = [inputs for inputs in self._user_input_sets if isinstance(inputs, Prompt)]
            return partial(record, scenarios, prompts=prompts)
        budget = WorkBudget(self._original.model, self._original.read_model, self._limits_memory)
        generator, prompts = InputGenerator(self._original.model, specs, dims, budget), []
        if self._generation and self._generation.can_continue(dims):
            prompts = self._generation.create_prompts(next(generator.generate_scenarios()[0]).feeds, dims)
        if self._original.interface_changes:  # other inputs may violate the preconditions of that interface
            return partial(record, [] if prompts else generator.generate_scenarios(), prompts=prompts)
        generate_variants = partial(generator.generate_shape_variants, trust_shapes=self._trust_shapes)
        return partial(record, generator.generate_scenarios(), generate_variants, prompts)

    def _load_batch(self, batch: Batch, specs: Sequence[TensorSpec], dims: Mapping[str, int]) -> InputSet | Prompt:
        prompt = self._generation and self._generation.load_prompt(batch, dims, _GENERATED_STEP_COUNT)
        return prompt or load_user_inputs(batch, specs, dims)

    def close(self) -> None:
        self._worker.close()
        self._background.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _widen_feeds(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: feed.astype("float32") if str(getattr(feed, "dtype", "")) == "bfloat16" else feed
        for name, feed in feeds.items()
    }


def _suggest_remedy(reason: str, is_unsupported: bool, has_user_inputs: bool) -> str:
    """Return what would let a verification decide that is unverified for `reason`."""
    if is_unsupported:
        return "compare the models on a runtime that has all their operators, or give --custom-op-library"
    if "does not load" in reason:
        return "repair the original, or compare the models on a runtime that loads it"
    if "memory" in reason:
        return "choose the dimensions with --verify-dim NAME=N, or give --inputs, which have no budget"
    if has_user_inputs:
        return "give other --inputs, on which the original runs and has finite outputs"
    return "give real inputs with --inputs FILE.npz, or dimensions that the model accepts with --verify-dim NAME=N"
