"""Run the original model on input sets that it accepts, and record its outputs."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxgraft.equivalence.compare import compare, is_float, is_vacuous, iter_arrays
from onnxgraft.equivalence.generation import Generation, Prompt
from onnxgraft.equivalence.inputs.dims import DimValues
from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.runner import ModelRunner, RunnerSession
from onnxgraft.runtimes import CrashError, OutOfMemoryError, RunError, TimedOutError, UnavailableError, UnsupportedError

_FATAL_ERRORS = (TimedOutError, UnavailableError, UnsupportedError)  # independent of the inputs
_MAX_OUTPUT_GROWTH = 500  # exceeds the square of the factor in InputSet.scale_down
_MAX_ATTEMPTS = 60  # per scenario
_MAX_COSTLY_FAILURES = 3  # per scenario: crashes and vacuous outputs, which cost a whole run or a reload
_FILL_BYTES = (0xBE, 0x3E)  # their complements repeat to about 12 and -24 in float32
_MIN_VARIANT_TIMEOUT_SECONDS = 10
_VARIANT_TIMEOUT_FACTOR = 10  # times the duration of the load and all scenarios


@dataclass
class Recording:
    runs: list[tuple[InputSet, list[Any]]] = field(default_factory=list)  # inputs and outputs
    backend: str = ""
    precision: str = ""  # as in RuntimeInfo
    failure: str = ""  # why there are no runs
    is_unsupported: bool = False  # whether the runtime lacks an operator or kernel of the model


def record_outputs(
    original: ModelRunner,
    scenarios: Iterable[Iterable[InputSet]],
    generate_variants: Callable[[DimValues], Iterable[InputSet]] | None = None,
    prompts: Iterable[Prompt] = (),
) -> Recording:
    """Record the first input set of each of `scenarios` that `original` accepts.

    `generate_variants` maps the first accepted dimensions to further input sets, all accepted ones being recorded.
    So are the steps of each of `prompts`, up to the first that fails.
    """
    recording, start_time = Recording(), time.monotonic()
    try:
        with original.load() as session:
            recording.backend, recording.precision = str(session.info), session.info.precision
            for input_sets in scenarios:
                try:
                    recording.runs.append(_run_first_accepted(session, input_sets))
                except RunError as error:
                    recording.failure = recording.failure or f"the original does not run here: {describe_error(error)}"
                    if isinstance(error, _FATAL_ERRORS):
                        return recording
            if generate_variants and recording.runs:
                timeout = max(_MIN_VARIANT_TIMEOUT_SECONDS, _VARIANT_TIMEOUT_FACTOR * (time.monotonic() - start_time))
                with original.worker.limit_timeout(timeout):
                    recording.runs += _run_all_accepted(session, generate_variants(recording.runs[0][0].dims))
            for prompt in prompts:
                try:
                    recording.runs.extend(_iter_generation_runs(original, session, prompt))
                except RunError as error:
                    recording.failure = recording.failure or f"the original does not run here: {describe_error(error)}"
    except RunError as error:
        recording.is_unsupported = isinstance(error, UnsupportedError)
        recording.failure = f"the original does not load here: {describe_error(error)}"
    except MemoryError:
        recording.failure = "out of memory while preparing the original's inputs"
    return recording


def describe_error(error: RunError) -> str:
    text = str(error) if len(str(error)) <= 600 else f"{str(error)[:600]}..."
    return f"out of memory ({text})" if type(error) is OutOfMemoryError else text


def _iter_generation_runs(
    original: ModelRunner, session: RunnerSession, prompt: Prompt
) -> Iterator[tuple[InputSet, list[Any]]]:
    generation, names = Generation.from_model(original.model), [info.name for info in original.model.graph.output_infos]
    assert generation
    steps = generation.iter_steps(prompt, lambda feeds: dict(zip(names, session.run(feeds), strict=True)))
    for input_set, outputs in steps:
        if original.interface_changes and np.isnan(outputs[generation.decoder.logits]).any():
            raise RunError(f"its logits are NaN ({input_set.note}), which the changed interface rules out")
        yield input_set, list(outputs.values())


def _get_max_magnitude(outputs: list[Any]) -> float:
    """Return the maximum finite magnitude in `outputs`, or infinity if an output has no finite element."""
    floats = [
        np.abs(array).astype(np.float64) for array in iter_arrays(outputs) if is_float(array.dtype) and array.size
    ]
    return max((float(a[finite].max()) if (finite := np.isfinite(a)).any() else math.inf for a in floats), default=0.0)


def _run_in_range(session: RunnerSession, input_set: InputSet) -> tuple[InputSet, list[Any]]:
    """Run `input_set`, scaled down if the outputs diverge, as they do far outside a network's training range."""
    outputs = session.run(input_set.feeds)
    if input_set.scalable_inputs and (peak := _get_max_magnitude(outputs)) > _MAX_OUTPUT_GROWTH:
        scaled_set = input_set.scale_down()
        with suppress(RunError):
            if peak > _MAX_OUTPUT_GROWTH * max(_get_max_magnitude(scaled_outputs := session.run(scaled_set.feeds)), 1):
                return scaled_set, scaled_outputs
    return input_set, outputs


def _run_all_accepted(session: RunnerSession, input_sets: Iterable[InputSet]) -> list[tuple[InputSet, list[Any]]]:
    """Run `input_sets`, skipping those on which `session` fails, crashes, hangs or returns uninitialised memory."""
    runs, crash_count = [], 0
    for input_set in input_sets:
        try:
            session.check_feeds(input_set.feeds)
            run = _run_in_range(session, input_set)
            if not _has_uninitialized_outputs(session, *run):
                runs.append(run)
        except RunError as error:
            crash_count += isinstance(error, CrashError | OutOfMemoryError | TimedOutError)
            if crash_count >= _MAX_COSTLY_FAILURES:
                break
    return runs


def _has_uninitialized_outputs(session: RunnerSession, input_set: InputSet, outputs: list[Any]) -> bool:
    """Whether `outputs` depend on the heap's contents. Given an empty input, some kernels leave elements unwritten."""
    if all(array.size for array in iter_arrays(list(input_set.feeds.values()))):
        return False
    if not any(array.size for array in iter_arrays(outputs)):
        return False
    reruns = (session.run_with_filled_memory(input_set.feeds, fill_byte) for fill_byte in _FILL_BYTES)
    return any(compare(outputs, rerun).problem for rerun in reruns)


def _run_first_accepted(session: RunnerSession, input_sets: Iterable[InputSet]) -> tuple[InputSet, list[Any]]:
    errors: list[RunError] = []
    vacuous: list[tuple[InputSet, list[Any]]] = []
    for input_set in itertools.islice(input_sets, _MAX_ATTEMPTS):
        try:
            input_set, outputs = _run_in_range(session, input_set)
        except _FATAL_ERRORS:
            raise
        except RunError as error:
            errors.append(error)
        else:
            if not any(map(is_vacuous, outputs)):
                return input_set, outputs
            vacuous.append((input_set, outputs))
        if (
            max(len(vacuous) // 2, sum(isinstance(e, CrashError | OutOfMemoryError) for e in errors))
            >= _MAX_COSTLY_FAILURES
        ):
            break
    if not vacuous:
        raise errors[0] if errors else OutOfMemoryError("no input set fits the memory budget")
    return min(vacuous, key=lambda run: sum(map(is_vacuous, run[1])))
