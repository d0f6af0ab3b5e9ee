"""Rewrites a copy of the input model, with a fixed selection or with autoconf."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxgraft.catalogue.phases import PRECISION_PHASE
from onnxgraft.catalogue.selection import EnabledCapability, resolve_parameters
from onnxgraft.engine import NodeFilter, Observer, Rewriter, RuleTimer, make_outputs_static
from onnxgraft.engine.semantics import expand_internal_nodes
from onnxgraft.model.graph import Model
from onnxgraft.model.io.read import ModelSource, count_file_bytes, read_model
from onnxgraft.model.isomorphism import are_isomorphic
from onnxgraft.model.protos import pause_gc
from onnxgraft.ops.flops import FlopFormula
from onnxgraft.pipeline.job import InputModel, Job, prefix_errors
from onnxgraft.pipeline.selection import Selection
from onnxgraft.precision.plan import PlanApplier
from onnxgraft.validators.autoconf import Autoconf
from onnxgraft.validators.finding import Finding
from onnxgraft.validators.placement import Placement


@dataclass(frozen=True)
class RewriteResult:
    model: Model
    selection: Selection
    operators_before: Counter[str]
    opset_before: int | None
    fired: Counter[str]  # by FLAG/RULE, or by FLAG for a pass
    observer: Observer | None = None  # from `Job.make_observer`
    findings: Sequence[Finding] = ()
    flops_before: FlopFormula | None = None
    file_bytes_before: int | None = None
    placement_before: Placement | None = None  # these two only with `validate_input`
    placement_after: Placement | None = None
    flops_after: FlopFormula | None = None  # if it has custom operators, whose saved functions have no shapes
    node_filter: NodeFilter | None = None
    timer: RuleTimer | None = None  # if `Options.time_rules` is set

    @property
    def effective(self) -> list[EnabledCapability]:
        """The enabled capabilities that changed the model."""
        flags = {name.partition("/")[0] for name in self.fired}
        return [entry for entry in self.selection.enabled if entry.capability.flag in flags]


class _CanonicalResult(NamedTuple):
    """A result whose model is still in the engine's canonical form, which validators match against."""

    rewriter: Rewriter
    result: RewriteResult


def rewrite(model: InputModel, selection: Selection) -> RewriteResult:
    """Rewrite a copy of `model` with exactly the capabilities of `selection`."""
    with _pause_collector_between_phases(model.job), prefix_errors(model.job.name):
        return _finalize_result(model, _run_phases(model, selection))


def rewrite_with_autoconf(model: InputModel, selection: Selection, validate_input: bool = False) -> RewriteResult:
    """Rewrite `model` with `selection` and the workarounds that the target's validators require.

    With `validate_input`, the findings include those in `model` before any rewrite, and the result has the placements.
    """
    job = model.job
    autoconf = Autoconf(job.catalogue, resolve_parameters(job.catalogue, selection.options.set).__getitem__)
    with _pause_collector_between_phases(job), prefix_errors(job.name):
        before = None
        if validate_input:
            context = job.canonicalize(model.copy())
            context.read_statistic = model.magnitudes.get_statistic
            before = autoconf.validate(context).predict_placement()
        canonical, findings = autoconf.run(
            lambda workarounds: selection.with_workarounds(workarounds).enabled,
            lambda workarounds: _run_phases(model, selection.with_workarounds(workarounds)),
        )
        after = autoconf.last_validation.predict_placement() if before and autoconf.last_validation else None
        result = _finalize_result(model, canonical)
        return replace(result, findings=findings, placement_before=before, placement_after=after)


def count_operators(model: Model) -> Counter[str]:
    """Count the nodes of `model` by operator. Constants are values, not nodes, and are not counted."""
    return Counter(node.op for node in model.iter_nodes())


def _pause_collector_between_phases(job: Job) -> AbstractContextManager[None]:
    """A collection between phases would scan the live graph. It is allowed only if `job.progress` runs there."""
    return pause_gc() if job.progress is None else nullcontext()


def _run_phases(model: InputModel, selection: Selection) -> _CanonicalResult:
    job, graph = model.job, model.copy()
    operator_counts, opset = count_operators(graph), graph.opsets.get("")
    observer = job.make_observer() if job.make_observer else None
    with pause_gc():
        rewriter = job.create_rewriter(graph, selection.enabled, observer)
    flops, file_bytes = FlopFormula(graph, expand_internal_nodes), count_file_bytes(graph)
    applier = selection.plan and PlanApplier(selection.plan)
    if selection.plan and applier:
        rewriter.set_predicate(applier.can_apply)
    for phase in rewriter.phases:
        plan = selection.plan if phase == PRECISION_PHASE else None
        rewriter.context.read_statistic = plan.get_statistic if plan else model.magnitudes.record_statistic
        job.report_progress(f"rewriting ({phase})")
        with pause_gc():
            rewriter.run_phase(phase)
    rewriter.context.read_statistic = model.magnitudes.get_statistic  # for the validators
    if applier:
        selection = replace(selection, plan=applier.applied_plan)
    result = RewriteResult(graph, selection, operator_counts, opset, rewriter.fired, observer, (), flops, file_bytes)
    if rewriter.context.custom_operators:
        result = replace(result, flops_after=FlopFormula(graph, expand_internal_nodes))
    return _CanonicalResult(rewriter, replace(result, node_filter=rewriter.node_filter, timer=rewriter.timer))


@pause_gc()
def _finalize_result(model: InputModel, canonical: _CanonicalResult) -> RewriteResult:
    canonical.rewriter.finish()
    if model.static_dims:
        make_outputs_static(canonical.result.model)
    else:
        _restore_if_unchanged(canonical.result, model.job.source)
    return canonical.result


def _restore_if_unchanged(result: RewriteResult, source: ModelSource) -> None:
    """Keep the names and annotations of `source` if the rewrites cancel out, as a fusion and its expansion do."""
    if count_operators(result.model) == result.operators_before:
        original = read_model(source)
        is_untouched = not result.fired and original.opsets == result.model.opsets
        if is_untouched or are_isomorphic(original, result.model):
            result.model.original = original
            result.fired.clear()
