"""Verifies lossy capabilities in steps, so that each bound covers only the error of its own rewrites."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxgraft.catalogue.catalogue import Capability
from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.engine import Match, RewritePlan
from onnxgraft.equivalence.tolerance import LossyBound
from onnxgraft.equivalence.verification import SEVERITY, Verification
from onnxgraft.model.graph import Model, Value
from onnxgraft.model.io.write import write_model
from onnxgraft.pipeline.job import InputModel
from onnxgraft.pipeline.rewriting import RewriteResult, rewrite

# Arguments: the reference model (None for the original), the model to check against it, and the permitted error.
CheckStep = Callable[[Path | None, Path, LossyBound | None], Verification]


def verify_in_steps(model: InputModel, rewritten: RewriteResult, path: Path, check_step: CheckStep) -> Verification:
    """Check the result without bounded capabilities strictly, then each of those against its own bound.

    `path` holds the model of `rewritten`. The verdict is that of the worst step, or of the last among equals.
    """
    bounded = [entry for entry in rewritten.effective if entry.capability.bound]
    options, selection = model.job.options, rewritten.selection
    if not bounded or options.atol is not None or options.rtol is not None:
        return check_step(None, path, None)
    *others, last = bounded
    unused = [entry for entry in selection.enabled if entry.capability.bound and entry not in others]
    previous = rewrite(model, selection.restrict_to(entry for entry in selection.enabled if entry not in unused))
    with TemporaryDirectory(prefix="onnxgraft-") as directory:
        write_model(previous.model, previous_path := Path(directory, "model.onnx"))
        earlier = verify_in_steps(model, previous, previous_path, check_step)
        if earlier.status == "failed":
            return earlier
        step = check_step(previous_path, path, _get_bound(model, selection.enabled, last.capability))
    note = f"'{last.capability.flag}' against the result without it"
    step = replace(step, reason=f"{note}: {step.reason}" if step.reason else f"errors are those of {note}")
    return max(step, earlier, key=lambda verification: SEVERITY.index(verification.status))


def _get_bound(input_model: InputModel, enabled: Sequence[EnabledCapability], capability: Capability) -> LossyBound:
    """Return the bound of `capability` for the outputs that its rewrites reach when `enabled` runs."""
    assert capability.bound is not None
    model, outputs = input_model.copy(), set[str]()

    def record_outputs(match: Match, plan: RewritePlan) -> None:
        if any(match.rule is rule for rule in capability.rules):
            outputs.update(_find_dependent_outputs(model, [old for old, _ in plan.pairs]))

    input_model.job.create_rewriter(model, enabled, record_outputs).run()
    return LossyBound(capability.bound.atol, capability.bound.rtol, frozenset(outputs), capability.bound.l2)


def _find_dependent_outputs(model: Model, values: Sequence[Value]) -> list[str]:
    """Return the names of the outputs of `model` that depend on `values`."""
    reached, worklist = set(values), list(values)
    functions = {graph for function in model.functions for graph in function.walk()}
    while worklist:
        value = worklist.pop()
        if value.producer and value.producer.graph in functions:  # any call may reach any output
            return [info.name for info in model.graph.output_infos]
        consumers = list(value.uses)
        if value.exported:
            consumers += [graph.owner for graph in model.graph.walk() if graph.owner and value in graph.outputs]
        successors = {output for node in consumers for output in node.outputs} - reached
        reached |= successors
        worklist += successors
    graph = model.graph
    return [info.name for info, value in zip(graph.output_infos, graph.outputs, strict=True) if value in reached]
