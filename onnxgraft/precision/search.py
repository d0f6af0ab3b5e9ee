"""The precision search: estimate every candidate, solve the knapsack, and back off until the measured error fits."""

import gc
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import Candidate, StatisticReader
from onnxgraft.equivalence.compare import is_float
from onnxgraft.equivalence.inputs.user_inputs import select_evenly
from onnxgraft.equivalence.interface import get_output_specs
from onnxgraft.equivalence.metrics import ErrorSums
from onnxgraft.model.graph import Model, Value
from onnxgraft.model.io.read import count_file_bytes, read_model
from onnxgraft.model.tensor import Array
from onnxgraft.precision.budget import Budget
from onnxgraft.precision.clock import Clock
from onnxgraft.precision.error_model import ErrorModel
from onnxgraft.precision.knapsack import Knapsack
from onnxgraft.precision.measurement.estimation import SiteEstimate, estimate_sites
from onnxgraft.precision.measurement.evaluation import DeviceMeasurement, Evaluator
from onnxgraft.precision.measurement.generation import GenerationProfiler
from onnxgraft.precision.measurement.instrumentation import open_capturing
from onnxgraft.precision.measurement.profiling import Profiler
from onnxgraft.precision.measurement.statistics import collect_statistics
from onnxgraft.precision.plan import PrecisionPlan, StatisticKey
from onnxgraft.precision.report import CurvePoint, PrecisionReport, SiteReport
from onnxgraft.precision.samples import Samples
from onnxgraft.precision.sites import Choice, Site, group_sites, merge_sibling_sites
from onnxgraft.runtimes import ORT_CPU, Backend, Feeds, OutOfMemoryError, RunError, TimedOutError, Worker

_MAX_TRIALS = 8
_MAX_EMULATOR_TRIALS = 3
_MIN_IMPROVEMENT = 1.01  # of the predicted gain, for which another trial is worth its time
_MIN_SPEEDUP = 1.05  # over the lossless result; a smaller one may be noise, and is not worth any error
_MAX_MISSES = 3  # trials over the budget, after which the corrections of single choices are no longer trusted
_BACK_OFF = 0.95
_MAX_CORRECTION = 8  # by which one trial can show the predicted error to be off
_AIM = 0.975  # of the budget
_FIRST_AIM = 0.92  # of that, which leaves room for the margin of the measurement
_STATISTICS_SHARE, _TRIALS_SHARE = 0.15, 0.9  # of the time budget, by which each step ends
_GENERATED_MARGIN = 8
_MAX_FRONTIER_POINTS = 100


class Rewriting(Protocol):
    """How the search rewrites the lossless model."""

    def list_candidates(self, read_statistic: StatisticReader) -> tuple[Model, list[Candidate]]: ...

    def write_model(self, plan: PrecisionPlan, path: Path) -> None: ...


@dataclass(frozen=True)
class Problem:
    original: Path
    lossless: Path
    target: Target
    backend: Backend | None  # the target's, if it runs here
    objective: str  # "speed", "size" or "conversion"
    budget: Budget
    samples: Samples
    rewriting: Rewriting
    clock: Clock
    report_progress: Callable[[str], None]
    emulator: Backend | None  # the target's backend, if it runs here too slowly for the search
    emulator_timeout_seconds: float  # for each model


@dataclass(frozen=True)
class _Trial:
    rules: dict[str, str]
    path: Path
    error: float
    upper_bound: float
    sums: dict[str, ErrorSums]
    gain: float = 0.0  # predicted


class PrecisionSearch:
    """Solves `problem` with models that run in `worker` and are written to `directory`, and fills in `report`."""

    def __init__(self, problem: Problem, worker: Worker, directory: Path, report: PrecisionReport) -> None:
        self._problem, self._worker, self._directory, self._report = problem, worker, directory, report
        self._backend = problem.backend or ORT_CPU
        self._lossless_model = read_model(problem.lossless)
        graph = self._lossless_model.graph
        self._names = {value.name for value in (*graph.inputs, *(v for node in graph.nodes for v in node.outputs))}
        self._statistics: dict[StatisticKey, Array] = {}
        self._trials: list[_Trial] = []
        self._estimates: list[SiteEstimate] = []
        self._lossless_seconds = 0.0
        problem.report_progress("running the original")
        # A generation is slow to run, and averages over many steps anyway.
        checks_calibration = problem.clock.get_deadline(1) is None and not problem.samples.has_steps
        # The original itself may overflow on a 16-bit device.
        reference = ORT_CPU if problem.target.precision and problem.objective != "conversion" else self._backend
        self._evaluator = Evaluator(
            worker,
            self._backend,
            reference,
            problem.original,
            problem.samples,
            problem.budget,
            directory,
            checks_calibration,
        )

    def run(self) -> PrecisionPlan:
        problem, max_error = self._problem, self._problem.budget.max_error
        self._statistics = self._calibrate()
        model, candidates = problem.rewriting.list_candidates(PrecisionPlan({}, self._statistics).get_statistic)
        sites = group_sites(candidates, model.graph, self._names)
        sites = merge_sibling_sites(sites) if problem.objective == "speed" else sites
        best = None
        if sites and problem.objective == "conversion":
            best = self._run_trial(_get_rules([site.choices[0] for site in sites]))
            if max_error is not None and best.upper_bound > max_error and best.sums:
                best = None
        if sites and best is None:
            best = self._search(sites, model.opsets)
        best = self._measure_speed(best)
        if best and problem.emulator and problem.objective != "conversion":
            return self._confirm_on_emulator(best, problem.emulator, sites)
        self._describe(best or self._evaluate({}, problem.lossless), sites)
        return PrecisionPlan(best.rules if best else {}, self._statistics)

    def _confirm_on_emulator(self, trial: _Trial, emulator: Backend, sites: Sequence[Site]) -> PrecisionPlan:
        """Measure `trial` on `emulator`. While it exceeds the budget there, search again with a lower CPU limit."""
        problem, report, max_error = self._problem, self._report, self._problem.budget.max_error
        assert max_error is not None
        next_trial: _Trial | None = trial
        for index in range(_MAX_EMULATOR_TRIALS):
            if next_trial is None:
                break
            trial = next_trial
            problem.report_progress(f"measuring on {emulator} (up to {problem.emulator_timeout_seconds:g} s)")
            try:
                device = self._evaluator.measure_on_device(trial.path, emulator, problem.emulator_timeout_seconds)
            except (TimedOutError, OutOfMemoryError) as error:
                self._describe(trial, sites)
                report.note = f"the error was not measured on {emulator}: {error}; see --device-timeout"
                return PrecisionPlan(trial.rules, self._statistics)
            except RunError as error:
                report.note = f"a result does not run on {emulator}: {error}"
                break
            device_error, device_bound, sums = device.measurement
            if device_bound <= max_error:
                self._describe(replace(trial, error=device_error, sums=sums), sites)
                self._describe_device(device)
                return PrecisionPlan(trial.rules, self._statistics)
            report.note = f"the last result that fitted on the CPU has an error of {device_error:.3g} on {emulator}"
            if index + 1 < _MAX_EMULATOR_TRIALS:
                next_trial = self._back_off(_compute_cpu_limit(trial.upper_bound, device_bound, max_error))
        self._describe(self._evaluate({}, problem.lossless), sites)
        return PrecisionPlan({}, self._statistics)

    def _describe_device(self, device: DeviceMeasurement) -> None:
        report = self._report
        report.backend, report.held_out_count = device.backend_name, device.batch_count
        if device.fallback_count:
            report.note = f"{device.fallback_count} nodes of the result fall back to the CPU"

    def _calibrate(self) -> dict[StatisticKey, Array]:
        """Find the statistics that the rules read, by answering each with ones, and then measure those."""
        problem, keys = self._problem, set[StatisticKey]()

        def record_key(value: Value, kind: str, axis: int | None) -> Array | None:
            length = 1 if axis is None or value.shape is None else value.shape[axis]
            if value.name not in self._names or not isinstance(length, int):
                return None
            keys.add(StatisticKey(value.name, kind, axis))
            return np.ones(length**2 if kind == "gram" else length, np.float32)

        problem.rewriting.list_candidates(record_key)
        gc.collect()
        if not keys:
            return {}
        with open_capturing(self._worker, problem.lossless, {key.value for key in keys}) as session:

            def iter_runs() -> Iterator[Feeds]:
                batches = problem.samples.calibration
                for index, feeds in enumerate(problem.samples.iter_feeds(batches)):
                    problem.report_progress(f"calibrating ({index + 1} of {len(batches)} batches)")
                    yield {**feeds, **session.run(feeds)}
                    if problem.clock.is_past(_STATISTICS_SHARE):
                        return

            statistics = collect_statistics(keys, iter_runs())
        if problem.samples.origin == "generated":
            statistics |= {key: _widen_range(data) for key, data in statistics.items() if key.kind == "absmax"}
        return statistics

    def _search(self, sites: Sequence[Site], opsets: Mapping[str, int]) -> _Trial | None:
        problem, budget = self._problem, self._problem.budget
        assert budget.max_error is not None
        is_timed = problem.backend is not None
        profiler_class = GenerationProfiler if problem.samples.has_steps else Profiler
        profiler = profiler_class(self._worker, self._backend, problem.target, opsets, problem.objective, is_timed)
        specs = get_output_specs(self._lossless_model)
        float_names = [spec.name for spec in specs if is_float(spec.dtype)]
        outputs = [name for name in float_names if name in budget.outputs] or float_names
        feeds = problem.samples.load(problem.samples.calibration[0])
        self._estimates = estimate_sites(
            self._worker, problem.lossless, sites, profiler, feeds, outputs, problem.clock, problem.report_progress
        )
        return self._back_off(budget.max_error)

    def _back_off(self, max_error: float) -> _Trial | None:
        """Solve the knapsack and measure the solution, until its error is just within `max_error`."""
        budget, clock = self._problem.budget, self._problem.clock
        error_model = ErrorModel([estimate.options for estimate in self._estimates])
        best: _Trial | None = None
        aim, trial_seconds = budget.estimate_l2(_AIM * max_error), 0.0
        for index in range(_MAX_TRIALS):
            is_misled = best is None and index >= _MAX_MISSES
            knapsack = error_model.create_pessimistic_knapsack() if is_misled else error_model.create_knapsack()
            choices = knapsack.solve((aim if index else _FIRST_AIM * aim) ** 2)
            gain = knapsack.sum_options(choices).gain
            is_late = trial_seconds and clock.is_past(_TRIALS_SHARE, trial_seconds)
            if not choices or is_late or (best and gain < _MIN_IMPROVEMENT * best.gain):
                break
            start_time = time.monotonic()
            trial = self._run_trial(_get_rules([self._estimates[site].choices[i] for site, i in choices.items()]), gain)
            trial_seconds = time.monotonic() - start_time
            if trial.upper_bound <= max_error:
                best = trial
            elif index:  # so that some trial fits, however wrong the model is
                aim *= _BACK_OFF if best else _BACK_OFF**index
            error = min(max(budget.estimate_l2(trial.upper_bound), aim / _MAX_CORRECTION), aim * _MAX_CORRECTION)
            error_model.observe(choices, error**2)
        return best

    def _run_trial(self, rules: dict[str, str], gain: float = 0.0) -> _Trial:
        self._problem.report_progress(f"trying {len(rules)} sites (trial {len(self._trials) + 1})")
        path = self._directory / f"trial-{len(self._trials)}.onnx"
        self._problem.rewriting.write_model(PrecisionPlan(rules, self._statistics), path)
        gc.collect()  # the rewritten graph, with its weights
        self._trials.append(trial := self._evaluate(rules, path, gain))
        return trial

    def _evaluate(self, rules: dict[str, str], path: Path, gain: float = 0.0) -> _Trial:
        try:
            return _Trial(rules, path, *self._evaluator.measure_error(path), gain)
        except RunError as error:
            if self._problem.backend and self._problem.objective == "conversion":
                raise
            self._report.note = f"a result does not run on {self._evaluator.backend_name}: {error}"
            return _Trial(rules, path, math.inf, math.inf, {}, gain)

    def _measure_speed(self, best: _Trial | None) -> _Trial | None:
        """Time `best`, and return None instead if speed is the objective and the lossless model is as fast."""
        problem, report = self._problem, self._report
        if problem.backend is None:
            return best
        problem.report_progress("timing the result")
        paths = [problem.original, problem.lossless, *([best.path] if best else [])]
        original_seconds, lossless_seconds, *others = self._evaluator.measure_seconds(paths)
        self._lossless_seconds = lossless_seconds
        report.speedup = report.lossless_speedup = original_seconds / lossless_seconds
        if best and problem.objective == "speed" and lossless_seconds < _MIN_SPEEDUP * others[0]:
            report.note = "the recipes that fit the budget made the model no faster"
            return None
        report.speedup = original_seconds / others[0] if best else report.speedup
        return best

    def _describe(self, result: _Trial, sites: Sequence[Site]) -> None:
        report = self._report
        report.backend = self._evaluator.backend_name
        report.error = result.error if result.sums else None
        report.outputs = {
            name: {"l2": sums.relative_l2, "cosine": sums.cosine, "top1": sums.top1_agreement}
            for name, sums in result.sums.items()
        }
        report.bytes_after = count_file_bytes(read_model(result.path)) or 0
        if not result.rules:
            report.note = report.note or ("no recipe gains within the budget" if sites else "no recipe applies")
        elif result.sums:
            report.note = ""
        sensitivities = {estimate.site.name: math.sqrt(estimate.sensitivity) for estimate in self._estimates}
        for site in sites:
            rule = next(filter(None, (result.rules.get(choice.root_names[0]) for choice in site.choices)), None)
            report.sites.append(SiteReport(site.name, site.op, rule, sensitivities.get(site.name)))
        report.recipes = dict(Counter(result.rules.values()).most_common())
        frontier = select_evenly(Knapsack([e.options for e in self._estimates]).list_frontier(), _MAX_FRONTIER_POINTS)
        if frontier and self._predict_ratio(0):
            report.frontier = [CurvePoint(math.sqrt(cost), self._predict_ratio(gain)) for cost, gain in frontier]
            finite_trials = (trial for trial in self._trials if trial.error < math.inf)
            report.trials = [CurvePoint(trial.error, self._predict_ratio(trial.gain)) for trial in finite_trials]

    def _predict_ratio(self, gain: float) -> float:
        """Convert `gain` to a speed-up or size ratio over the original; 0 if its unit is neither seconds nor bytes."""
        report = self._report
        if self._problem.objective == "size":
            return report.bytes_before / max((count_file_bytes(self._lossless_model) or 0) - gain, 1)
        if self._problem.objective != "speed" or report.lossless_speedup is None:
            return 0
        return report.lossless_speedup / max(1 - gain / self._lossless_seconds, 0.05)


def _compute_cpu_limit(cpu_error: float, device_error: float, max_error: float) -> float:
    """Return the error on the CPU that should give `max_error` on the device, whose own error adds in quadrature.

    Where that leaves little or nothing, assume instead that the device multiplies the error.
    """
    remaining_square = max_error**2 - (device_error**2 - cpu_error**2)
    return _BACK_OFF * max(math.sqrt(max(remaining_square, 0)), cpu_error * max_error / device_error / 2)


def _widen_range(absmax: Array) -> Array:
    """Real inputs often give larger values than generated ones."""
    return np.asarray(np.minimum(absmax, np.finfo(absmax.dtype).max / _GENERATED_MARGIN) * _GENERATED_MARGIN)


def _get_rules(choices: Sequence[Choice]) -> dict[str, str]:
    return {name: choice.rule.name for choice in choices for name in choice.root_names}
