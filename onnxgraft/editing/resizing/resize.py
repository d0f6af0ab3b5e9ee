"""The steps of a change of input shapes: the batch, then other static axes, then the axes that become static."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxgraft.catalogue.targets import Target
from onnxgraft.editing.comparison import OVER_BUDGET_REASON, record_inputs
from onnxgraft.editing.resizing.changes import DimChange, RequestedShapes, find_dim_changes
from onnxgraft.editing.resizing.repair import REPAIR_RULE, make_axes_symbolic
from onnxgraft.editing.resizing.rows import RowComparison, explain_run_error
from onnxgraft.editing.session import EditSession
from onnxgraft.engine import canonicalize, finalize_model, make_inputs_static, make_outputs_static
from onnxgraft.equivalence.inputs.generator import InputGenerator
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.segments.cutting import remove_dead_nodes
from onnxgraft.equivalence.verification import Verification
from onnxgraft.errors import InputError, NotEquivalentError
from onnxgraft.model.declared import Dimension
from onnxgraft.model.graph import Model, Value
from onnxgraft.model.io.encode import get_recorded_rule
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor
from onnxgraft.ops.shapes.operands import require_static
from onnxgraft.runtimes import RunError


def resize_inputs(session: EditSession, shapes: RequestedShapes) -> None:
    """Give the inputs of the model of `session` the `shapes`. Raise `NotEquivalentError` unless that is verified."""
    changes = find_dim_changes(session.read_model(), shapes)
    for is_batch in True, False:
        if group := [change for change in changes if change.is_batch == is_batch]:
            try:
                if is_batch:
                    _change_batch(session, *group)
                else:
                    _change_lengths(session, group)
            except (NotEquivalentError, RunError) as error:
                raise NotEquivalentError(f"cannot change {' and '.join(map(str, group))}: {error}") from None
    model = session.read_model()
    static_dims = _declare_shapes(model, shapes)
    original, result = session.replace_model(model)
    if any(change.new_value for change in changes):
        dynamic_verification, session.user_inputs = session.verification, []  # those have the old shapes
        if session.compare_outputs(original, result, static_dims).status != "verified":  # too large to run
            session.verification = dynamic_verification
    session.discard_invalid_inputs()


def _change_batch(session: EditSession, change: DimChange) -> None:
    """Try each hypothesis about Reshapes until one is verified. If none is, raise the error of the first."""
    errors, original_path = [], session.path
    for can_transpose in (False, True)[: 1 + (change.old_value == 1)]:
        session.path = original_path
        try:
            original, resized, repaired_count = _repair_model(session, [change], can_transpose)
            session.add_verification(RowComparison(original, resized, change).run(session.user_inputs))
        except NotEquivalentError as error:
            errors.append(error)
        else:
            session.repaired_count += repaired_count
            return
    raise errors[0]


def _repair_model(
    session: EditSession, changes: Sequence[DimChange], can_transpose: bool = False
) -> tuple[ModelRunner, ModelRunner, int]:
    """Apply `changes` to the model of `session`. Return runners for before and after, and the repaired node count."""
    session.report_progress("repairing the graph")
    repaired_count = make_axes_symbolic(model := session.read_model(), changes, can_transpose)
    session.report_progress("verifying")
    return *session.replace_model(model), repaired_count


def _change_lengths(session: EditSession, changes: Sequence[DimChange]) -> None:
    original, resized, repaired_count = _repair_model(session, changes)
    session.repaired_count += repaired_count
    verification = session.compare_outputs(original, resized)
    if verification.status != "verified":
        raise explain_run_error(original, None, "in the original", RunError(verification.reason))
    session.add_verification(_run_at_new_lengths(resized, changes, verification))


def _run_at_new_lengths(resized: ModelRunner, changes: Sequence[DimChange], verification: Verification) -> Verification:
    """Check that `resized` runs at the requested lengths, or for dynamic ones at twice or half the old lengths."""
    dim_choices = [
        {change.name: change.new_value or max(int(change.old_value * factor), 1) for change in changes}
        for factor in (2, 0.5)
    ]
    recordings = (record_inputs(resized, [], dims, scenario_count=1) for dims in dim_choices)
    first = next(recordings)
    if first.failure == OVER_BUDGET_REASON:
        raise NotEquivalentError(f"the new shape was {OVER_BUDGET_REASON}")
    if not first.runs and not next(recordings).runs:
        generator = InputGenerator(resized.model, get_input_specs(resized.model), dim_choices[0])
        feeds = next(generator.generate_scenarios()[0]).feeds
        cause = first.failure.partition(": ")[2]
        raise explain_run_error(resized, feeds, "at the new shape", RunError(cause))
    reason = "compared at the old lengths; the new ones run, but the original gives no reference for them"
    return replace(verification, reason=reason, bindings=())


def _declare_shapes(model: Model, shapes: RequestedShapes) -> dict[str, int]:
    """Give the symbolic input dimensions of `model` the names and values in `shapes`, and return the values by name."""
    static_dims: dict[str, int] = {}
    for spec, value in zip(get_input_specs(model), model.graph.inputs, strict=True):
        if spec.name in shapes and spec.shape is None and value.declared:
            value.declared.type.tensor_type.shape.dim.extend(Dimension() for _ in shapes[spec.name])
    for spec, value in zip(get_input_specs(model), model.graph.inputs, strict=True):
        for axis, (old, new) in enumerate(zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)):
            if isinstance(old, str) and value.declared:
                dim = value.declared.type.tensor_type.shape.dim[axis]
                if isinstance(new, str):
                    dim.dim_param = new
                elif new != -1 and static_dims.setdefault(old, int(new)) != new:
                    raise InputError(f"'{old}' cannot be both {static_dims[old]} and {new}")
    make_inputs_static(model, static_dims, {})
    context = canonicalize(model, Target("portable"))
    _fold_repairs(model)
    make_outputs_static(model)
    finalize_model(context)
    return static_dims


def _fold_repairs(model: Model) -> None:
    """Replace the shape arithmetic that the repairs added by constants, where it is now static."""
    repairs = [node for node in model.graph.nodes if node.proto and get_recorded_rule(node.proto) == REPAIR_RULE]
    for value in (node.outputs[0] for node in repairs):
        if value.content and all(isinstance(dim, int) for dim in value.content):
            array = np.array(value.content, NUMPY_TYPES[value.dtype]).reshape(require_static(value.shape or ()))
            model.graph.replace(value, Value(value.name, Tensor.from_array(array)))
    if repairs:
        remove_dead_nodes(model)
