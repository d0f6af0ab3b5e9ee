"""The lossy step of `optimize`: applies precision rules to the verified lossless result."""

import shutil
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from onnxgraft.catalogue.phases import LOWERING_PHASE, PRECISION_PHASE
from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import Candidate, StatisticReader
from onnxgraft.equivalence.generation import Generation
from onnxgraft.equivalence.interface import get_input_specs, get_output_specs
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model
from onnxgraft.model.io.read import count_file_bytes, read_model
from onnxgraft.model.io.temporary import open_as_binary_file, open_as_file
from onnxgraft.model.io.write import write_model
from onnxgraft.pipeline.job import InputModel, prefix_errors
from onnxgraft.pipeline.recovery import rewrite_with_recovery
from onnxgraft.pipeline.rewriting import RewriteResult
from onnxgraft.pipeline.selection import Selection
from onnxgraft.precision.budget import create_budget
from onnxgraft.precision.clock import Clock
from onnxgraft.precision.generated_samples import generate_samples
from onnxgraft.precision.measurement.instrumentation import open_model
from onnxgraft.precision.plan import PrecisionPlan
from onnxgraft.precision.recipes import is_recipe, list_searched_flags
from onnxgraft.precision.report import PrecisionReport
from onnxgraft.precision.samples import Samples, split_samples
from onnxgraft.precision.search import PrecisionSearch, Problem
from onnxgraft.probing.prober import get_runtime_info
from onnxgraft.runtimes import ORT_CPU, Backend, RunError, Worker

# The relative L2 error that `precision` allows without `max_error`: about ten times the type's rounding error.
_DEFAULT_MAX_ERRORS = {"float16": 0.005, "bfloat16": 0.04}


class PrecisionStep:
    """Validates the precision options for `model` at once. The caller writes the lossless result to `lossless_path`."""

    def __init__(self, model: InputModel, selection: Selection) -> None:
        self._model, job = model, model.job
        options, graph = job.options, model.copy()
        if options.max_error is not None and options.inputs is None:
            raise InputError("--max-error needs --inputs: real samples, as .npz files or a directory of them")
        max_error = _DEFAULT_MAX_ERRORS.get(options.precision or "") if options.max_error is None else options.max_error
        generation = Generation.from_model(graph)
        metric_outputs = options.metric_outputs or ([generation.decoder.logits] if generation else [])
        with prefix_errors(job.name):
            self._budget = create_budget(max_error, options.metric, metric_outputs, get_output_specs(graph))
        self._samples = None
        if options.inputs is not None:
            batches, needs_held_out = options.list_batches(), options.max_error is not None
            self._samples = split_samples(
                batches, get_input_specs(graph), model.static_dims, needs_held_out, generation
            )
        is_generation = options.objective == "speed" and self._samples is not None and self._samples.has_steps
        objective = "generation" if is_generation else options.objective
        self._flags = _select_recipes(selection, objective, is_searching=max_error is not None)
        self._directory = Path(mkdtemp(prefix="onnxgraft-"))
        self._cleanup = weakref.finalize(self, shutil.rmtree, self._directory, ignore_errors=True)
        self.lossless_path = self._directory / "lossless.onnx"

    def run(self, lossless: RewriteResult) -> tuple[RewriteResult, PrecisionReport | None]:
        """Return `lossless` with the rules that the search or a replayed config chooses, and the search's report."""
        job = self._model.job
        options = replace(job.options, dims={}, shapes={})
        lossy_job = replace(job, source=self.lossless_path, options=options, display_name=job.name, progress=None)
        if lossless.node_filter:
            lossy_job = replace(lossy_job, saved_masks=lossless.node_filter.save_masks())
        lossless_model = InputModel(replace(lossy_job, make_observer=None), self._model.magnitudes)
        rewriting = _Rewriting(lossless_model, lossless.selection, self._flags)
        plan, report = (job.replayed_plan, None) if job.replayed_plan else self._search(rewriting)
        if not plan.rules:
            return lossless, report
        if observer := lossless.observer:
            observed_job = replace(lossy_job, make_observer=lambda: observer)
            rewriting = replace(rewriting, model=InputModel(observed_job, self._model.magnitudes))
        lossy = rewriting.rewrite(plan)
        assert lossy.selection.plan
        if job.replayed_plan and (missing := plan.rules.keys() - lossy.selection.plan.rules.keys()):
            raise InputError(f"{job.options.config}: its rule for '{min(missing)}' does not apply to {job.name}")
        # The result reads weights from `lossless_path` for as long as it lives.
        self._cleanup.detach()
        weakref.finalize(lossy.model, shutil.rmtree, self._directory, ignore_errors=True)
        return _combine_results(lossless, lossy), report

    def _search(self, rewriting: _Rewriting) -> tuple[PrecisionPlan, PrecisionReport]:
        job, budget = self._model.job, self._budget
        options, clock = job.options, Clock(job.options.tune_budget)
        is_conversion = options.precision is not None or options.max_error is None
        report = PrecisionReport(options.precision or options.objective, budget.metric_name, budget.max_error)
        with (
            Worker() as worker,
            open_as_file(job.source) as source,
            open_as_binary_file(source_model := read_model(source)) as original,
            TemporaryDirectory(dir=self._directory) as directory,
        ):
            try:
                report.bytes_before = count_file_bytes(source_model) or 0
                samples = self._samples or self._generate_samples(worker)
                samples = replace(samples, generation=Generation.from_model(read_model(self.lossless_path)))
                objective = "conversion" if is_conversion else options.objective
                backend, emulator = _find_backends(worker, job.target)
                report.calibration_count, report.held_out_count = len(samples.calibration), len(samples.held_out)
                problem = Problem(
                    original, self.lossless_path, job.target, backend, objective, budget, samples, rewriting, clock,
                    job.report_progress, emulator, options.device_timeout,
                )  # fmt: skip
                plan = PrecisionSearch(problem, worker, Path(directory), report).run()
            except RunError as error:
                raise InputError(f"{job.name}: cannot measure its error, as it does not run here: {error}") from None
        report.origin, report.seconds = samples.origin, clock.elapsed_seconds
        return plan, report

    def _generate_samples(self, worker: Worker) -> Samples:
        with open_model(worker, ORT_CPU, self.lossless_path) as session:
            return generate_samples(self._model.copy(), self._model.static_dims, session.run)


@dataclass(frozen=True)
class _Rewriting:
    model: InputModel  # the lossless result
    selection: Selection  # that gave it
    flags: Sequence[str]  # of the recipes to choose from

    def list_candidates(self, read_statistic: StatisticReader) -> tuple[Model, list[Candidate]]:
        graph, selection = self.model.copy(), self.selection.with_recipes(self.flags, PrecisionPlan())
        rewriter = self.model.job.create_rewriter(graph, selection.enabled)
        rewriter.context.read_statistic = read_statistic
        rewriter.run(until=LOWERING_PHASE)
        candidates = rewriter.iter_candidates(PRECISION_PHASE)
        return graph, [candidate for candidate in candidates if is_recipe(candidate.rule.capability)]

    def rewrite(self, plan: PrecisionPlan) -> RewriteResult:
        return rewrite_with_recovery(self.model, self.selection.with_recipes(plan.flags, plan))

    def write_model(self, plan: PrecisionPlan, path: Path) -> None:
        write_model(self.rewrite(plan).model, path)


def _select_recipes(selection: Selection, objective: str, is_searching: bool) -> list[str]:
    """Return the recipes that `selection` enables and, if `is_searching` and `only` is not set, those of its target."""
    options = selection.options
    enabled = {entry.capability.flag: entry.capability for entry in selection.enabled}
    flags = [flag for flag, capability in enabled.items() if is_recipe(capability)]
    if is_searching and not options.only:
        flags += list_searched_flags(selection.catalogue, selection.target, options.precision, objective, enabled)
    disabled = {selection.catalogue.get_capability(flag).flag for flag in options.disabled_flags}
    return [flag for flag in selection.catalogue.capabilities if flag in flags and flag not in disabled]


def _combine_results(lossless: RewriteResult, lossy: RewriteResult) -> RewriteResult:
    """Return `lossy` as the result of both steps, with the input model's files, operators and findings."""
    lossy.model.source, lossy.model.weights_files = lossless.model.source, lossless.model.weights_files
    new_validators = {finding.validator for finding in lossy.findings}
    earlier_findings = [finding for finding in lossless.findings if finding.validator not in new_validators]
    if lossy.timer and lossless.timer:
        lossy.timer.add(lossless.timer)
    return replace(
        lossy,
        node_filter=lossless.node_filter,
        operators_before=lossless.operators_before,
        flops_before=lossless.flops_before,
        file_bytes_before=lossless.file_bytes_before,
        opset_before=lossless.opset_before,
        fired=lossless.fired + lossy.fired,
        findings=[*lossy.findings, *earlier_findings],
    )


def _find_backends(worker: Worker, target: Target) -> tuple[Backend | None, Backend | None]:
    """Return the backend of `target`: first if it runs on real hardware, or second if it emulates a 16-bit device."""
    with suppress(RunError):
        if target.backend and not get_runtime_info(worker, backend := target.get_backend()).is_emulated:
            return backend, None
        if target.backend and target.precision:
            return None, target.get_backend()
    return None, None
