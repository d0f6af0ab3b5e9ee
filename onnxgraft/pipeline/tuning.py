"""Benchmarks each capability enabled and disabled on the target's runtime, and keeps significant speed-ups."""

import time
from dataclasses import asdict, dataclass, field
from operator import truediv
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from onnxgraft.catalogue.catalogue import Capability
from onnxgraft.catalogue.selection import REASON_REQUESTED
from onnxgraft.errors import InputError
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.write import write_model
from onnxgraft.performance.timing import choose_inputs, is_significant_speedup, time_interleaved
from onnxgraft.pipeline.job import InputModel
from onnxgraft.pipeline.recovery import rewrite_with_recovery
from onnxgraft.pipeline.rewriting import RewriteResult
from onnxgraft.pipeline.selection import Selection
from onnxgraft.runtimes import RunError, Worker, WorkerSession

_PHASE_PRIORITY = ("precision", "lower", "device", "fuse", "cleanup", "simplify")  # by decreasing effect on speed
_DEFAULT_BUDGET_SECONDS = 60
_ROUND_COUNTS = range(1, 15)  # of one A/B benchmark


@dataclass(frozen=True)
class TuningTrial:
    flag: str
    on: bool  # whether the capability was enabled or disabled
    speedup: float  # the median ratio to the best model before it; 0 if it did not run
    kept: bool


@dataclass
class Tuning:
    backend: str = ""  # the runtime, device and precision really used
    inputs: str = ""
    trials: list[TuningTrial] = field(default_factory=list)
    untried: list[str] = field(default_factory=list)  # the flags that `tune_budget` did not reach

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def tune_selection(model: InputModel, selection: Selection) -> tuple[Selection, Tuning]:
    """Return the fastest variant of `selection` found for `model` within `tune_budget`, and the trials."""
    job = model.job
    if job.options.only or job.replayed is not None:
        raise InputError("cannot tune: --only and --config fix the capabilities, and leave nothing to choose")
    if not job.target.backend:
        raise InputError(f"cannot tune: the target {job.target.name} names no backend to run on")
    with TemporaryDirectory(prefix="onnxgraft-") as directory, Worker() as worker:
        try:
            tuner = _Tuner(model, selection, worker, Path(directory))
            tuning = tuner.run()
        except RunError as error:
            raise InputError(f"{job.name}: cannot tune for {job.target.name} here: {error}") from None
    return tuner.best_selection, tuning


class _Tuner:
    def __init__(self, model: InputModel, selection: Selection, worker: Worker, directory: Path) -> None:
        self._model, job = model, model.job
        self._job, self._worker, self._backend = job, worker, job.target.get_backend()
        self._best_path, self._candidate_path = directory / "a.onnx", directory / "b.onnx"
        self._best = rewrite_with_recovery(model, selection)
        self.best_selection = self._best.selection
        self._deadline = time.monotonic() + (job.options.tune_budget or _DEFAULT_BUDGET_SECONDS)
        write_model(self._best.model, self._best_path)
        with self._open(self._best_path) as session:
            if session.info.is_emulated:
                raise RunError(f"{session.info} is an emulator, whose timings are not the device's")
            batch = next(iter(job.options.list_batches()), None)
            self._input_set = choose_inputs(read_model(self._best_path), session, batch, {})
            shapes = (f"{name}{list(getattr(feed, 'shape', ()))}" for name, feed in self._input_set.feeds.items())
            self._tuning = Tuning(str(session.info), ", ".join(shapes))

    def _open(self, path: Path) -> WorkerSession:
        return self._worker.open(self._backend, path, optimize=True)

    def run(self) -> Tuning:
        for capability, on in self._list_alternatives():
            if time.monotonic() > self._deadline:
                self._tuning.untried.append(capability.flag)
            elif trial := self._run_trial(capability.flag, on):
                self._tuning.trials.append(trial)
        return self._tuning

    def _list_alternatives(self) -> list[tuple[Capability, bool]]:
        """Return each capability with the state to try, except lossy ones, interface changes and the options' own."""
        job, enabled = self._job, {entry.capability for entry in self.best_selection.enabled}
        removable = (entry.capability for entry in self._best.effective if entry.reason != REASON_REQUESTED)
        disabled = (capability for capability in job.catalogue.capabilities.values() if capability not in enabled)
        alternatives = [(capability, False) for capability in removable if not capability.engine_pass]
        alternatives += (
            (capability, True)
            for capability in disabled
            if capability.numerics != "lossy" and not capability.changes_interface
            if capability.flag not in job.options.disable
        )
        return sorted(alternatives, key=lambda pair: (_PHASE_PRIORITY.index(pair[0].phases[0]), pair[1]))

    def _run_trial(self, flag: str, on: bool) -> TuningTrial | None:
        """Benchmark `flag` enabled or disabled. Return None if that changes nothing, or adds a blocking finding."""
        selection = self.best_selection
        try:
            candidate = rewrite_with_recovery(self._model, selection.with_tuned(flag, "being measured" if on else None))
        except InputError:
            return None
        if candidate.fired == self._best.fired or _count_blocking_nodes(candidate) > _count_blocking_nodes(self._best):
            return None
        self._job.report_progress(f"timing {flag} {'on' if on else 'off'}")
        write_model(candidate.model, self._candidate_path)
        trial = TuningTrial(flag, on, *self._measure_speedup())
        if trial.kept:
            reason = f"measured {trial.speedup:.2f}x faster on {self._tuning.backend}" if on else None
            self.best_selection = candidate.selection.with_tuned(flag, reason)
            self._best, self._best_path, self._candidate_path = candidate, self._candidate_path, self._best_path
        return trial

    def _measure_speedup(self) -> tuple[float, bool]:
        """Return the speed-up of the candidate, and whether it is significant.

        Two sessions of one model can differ by a few percent, so it must be significant again with fresh ones.
        """
        try:
            ratios = self._benchmark_pair(self._best_path, self._candidate_path)
            if not is_significant_speedup(ratios):
                return round(median(ratios), 3), False
            repeat_ratios = [1 / ratio for ratio in self._benchmark_pair(self._candidate_path, self._best_path)]
        except RunError:
            return 0.0, False
        return round(median(ratios + repeat_ratios), 3), is_significant_speedup(repeat_ratios)

    def _benchmark_pair(self, first: Path, second: Path) -> list[float]:
        """Return the time of `first` divided by that of `second` for each round. The order alternates."""
        with self._open(first) as first_session, self._open(second) as second_session:
            sessions, feeds = (first_session, second_session), [self._input_set.feeds] * 2
            return list(map(truediv, *time_interleaved(sessions, feeds, _ROUND_COUNTS, self._deadline), strict=True))


def _count_blocking_nodes(rewritten: RewriteResult) -> int:
    return sum(len(finding.remaining) for finding in rewritten.findings if finding.blocks)
