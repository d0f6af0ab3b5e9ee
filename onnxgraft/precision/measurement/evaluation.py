"""Measures whole models against the original: their error on the held-out batches, and their speed."""

import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from onnxgraft.equivalence.generation import Feeds, Generation
from onnxgraft.equivalence.inputs.user_inputs import Batch, select_evenly
from onnxgraft.model.io.read import read_model
from onnxgraft.model.tensor import Array
from onnxgraft.performance.timing import time_interleaved
from onnxgraft.precision.budget import Budget, Measurement, Outputs
from onnxgraft.precision.measurement.generation import TIMED_STEP_COUNT, run_prompt
from onnxgraft.precision.measurement.instrumentation import NamedSession, open_model
from onnxgraft.precision.samples import Samples
from onnxgraft.runtimes import Backend, TimedOutError, Worker

_MAX_EXTRA_BATCHES = 12
_TIMING_ROUNDS, _TIMING_SECONDS = range(5, 42), 2.0


class DeviceMeasurement(NamedTuple):
    measurement: Measurement
    backend_name: str
    batch_count: int  # of the held-out batches that ran in time
    fallback_count: int  # of the nodes that ran on the CPU


class Evaluator:
    """Runs `original` once on `reference_backend`, and keeps its outputs in `directory`. Others run on `backend`."""

    def __init__(
        self,
        worker: Worker,
        backend: Backend,
        reference_backend: Backend,
        original: Path,
        samples: Samples,
        budget: Budget,
        directory: Path,
        checks_calibration: bool,
    ) -> None:
        self._worker, self._backend, self._samples, self._budget = worker, backend, samples, budget
        self._directory = directory
        extra_count = _MAX_EXTRA_BATCHES if checks_calibration and samples.calibration is not samples.held_out else 0
        self._splits = {"held-out": samples.held_out, "calibration": select_evenly(samples.calibration, extra_count)}
        with open_model(worker, reference_backend, original) as session:
            self.backend_name = str(session.session.info)
            for split, batches in self._splits.items():
                for index, outputs in enumerate(self._iter_outputs(session, original, batches)):
                    with (directory / f"{split}-{index}").open("wb") as file:
                        pickle.dump({name: outputs[name] for name in budget.outputs}, file)

    def measure_error(self, path: Path) -> Measurement:
        """Measure the held-out batches. If they fit the budget, the calibration batches can still raise its bound.

        Errors have heavy tails, which a few held-out batches may miss.
        """
        with open_model(self._worker, self._backend, path) as session:
            self.backend_name = str(session.session.info)

            def measure_split(split: str) -> Measurement:
                runs = enumerate(self._iter_outputs(session, path, self._splits[split]))
                return self._budget.measure((self._load_expected(split, index), run) for index, run in runs)

            held_out = measure_split("held-out")
            if not self._splits["calibration"] or held_out.upper_bound > (self._budget.max_error or 0):
                return held_out
            return held_out._replace(upper_bound=max(held_out.upper_bound, measure_split("calibration").upper_bound))

    def measure_on_device(self, path: Path, backend: Backend, timeout_seconds: float) -> DeviceMeasurement:
        """Measure on `backend` the held-out batches that finish in `timeout_seconds`. Raises RunError if none does."""
        deadline, batch_count = time.monotonic() + timeout_seconds, 0
        with Worker(timeout_seconds) as worker, open_model(worker, backend, path) as session:
            fallback_count = len(session.session.list_fallbacks())

            def iter_runs() -> Iterator[tuple[Outputs, Outputs]]:
                nonlocal batch_count
                worker.timeout = max(deadline - time.monotonic(), 0)
                try:
                    for outputs in self._iter_outputs(session, path, self._splits["held-out"]):
                        yield self._load_expected("held-out", batch_count), outputs
                        batch_count, worker.timeout = batch_count + 1, max(deadline - time.monotonic(), 0)
                except TimedOutError:
                    if not batch_count:
                        raise

            measurement = self._budget.measure(iter_runs())
            return DeviceMeasurement(measurement, str(session.session.info), batch_count, fallback_count)

    def _load_expected(self, split: str, index: int) -> Outputs:
        outputs: Outputs = pickle.loads((self._directory / f"{split}-{index}").read_bytes())
        return outputs

    def measure_seconds(self, paths: Sequence[Path]) -> list[float]:
        """Return the median time of each model in `paths` on one held-out batch, from interleaved runs.

        For a prompt, that includes the steps that follow it.
        """
        all_samples, batch = [*map(self._adapt_samples, paths)], self._samples.held_out[0]
        with ExitStack() as stack:
            sessions = [stack.enter_context(self._worker.open(self._backend, path, optimize=True)) for path in paths]

            def time_runs(all_feeds: list[Feeds]) -> Array:
                deadline = time.monotonic() + _TIMING_SECONDS
                return np.array([*map(median, time_interleaved(sessions, all_feeds, _TIMING_ROUNDS, deadline))])

            if not self._samples.has_steps or not (prompt := self._samples.load_prompt(batch)):
                return list(time_runs([samples.load(batch) for samples in all_samples]).tolist())
            generations, length = [s.generation for s in all_samples if s.generation], sum(prompt.step_lengths)
            prompt_seconds, step_seconds = (
                time_runs([generation.make_step_feeds(prompt, start, length) for generation in generations])
                for start in (0, length - 1)
            )
            return list((prompt_seconds + TIMED_STEP_COUNT * step_seconds).tolist())

    def _adapt_samples(self, path: Path) -> Samples:
        """Return the samples for the interface of the model at `path`."""
        generation = self._samples.generation and Generation.from_model(read_model(path))
        return replace(self._samples, generation=generation)

    def _iter_outputs(self, session: NamedSession, path: Path, batches: Sequence[Batch]) -> Iterator[Outputs]:
        """Yield the outputs for each of `batches`. A decoder's logits are those that the lossless result has."""
        samples, lossless = self._adapt_samples(path), self._samples.generation
        for batch in batches:
            if not lossless or not samples.generation:
                yield session.run(samples.load(batch))
            elif prompt := samples.load_prompt(batch):
                yield run_prompt(samples.generation, prompt, session.run, lossless.is_last_only)
            else:
                outputs, name = session.run(samples.load(batch)), lossless.decoder.logits
                yield outputs | {name: outputs[name][:, -1:] if lossless.is_last_only else outputs[name]}
