"""Elementwise operators, reductions and other operators along axes."""

import numpy as np

from onnxgraft.engine.semantics import FLOATING
from onnxgraft.fuzzer.generation.families.common import (
    draw_axes,
    draw_axis,
    get_min_rank,
    get_requested_shape,
    register_family,
)
from onnxgraft.fuzzer.generation.node_builder import NodeBuilder
from onnxgraft.fuzzer.generation.solver import Shape, is_broadcastable_to, replace_dim
from onnxgraft.fuzzer.generation.tensors import SPECIAL_VALUES
from onnxgraft.ops.traits import BROADCASTING_OPS, REDUCTION_OPS

_DOMAINS = {("Div", 1): "nonzero", ("Mod", 1): "nonzero", ("Pow", 1): "bounded", ("BitShift", 1): "bounded"}


@register_family(" ".join(BROADCASTING_OPS - {"PRelu"}))
def _build_broadcasting(builder: NodeBuilder) -> None:
    output_shape, order = builder.request.shape, builder.sort_by_freedom(range(len(builder.inputs)))
    broadcast_shape: Shape | None = None
    for position in order:
        if broadcast_shape is None:
            is_smaller = (
                output_shape is not None
                and len(order) > 1
                and builder.is_unconstrained(order[-1])
                and builder.choices.draw_boolean("part", 0.2)
            )
            requested = builder.draw_broadcastable_shape(output_shape or ()) if is_smaller else output_shape
        elif (
            output_shape is not None
            and broadcast_shape != output_shape
            and is_broadcastable_to(broadcast_shape, output_shape)
        ):
            requested = output_shape
        else:
            requested = builder.draw_broadcastable_shape(broadcast_shape, may_grow=output_shape is None)
        domain = _DOMAINS.get(
            (builder.op, position), builder.request.domain if builder.request.domain == "positive" else ""
        )
        actual = builder.add_input(position, requested, domain)
        broadcast_shape = actual if broadcast_shape is None else np.broadcast_shapes(broadcast_shape, actual)


@register_family("PRelu")
def _build_prelu(builder: NodeBuilder) -> None:
    builder.add_input(1, builder.draw_broadcastable_shape(builder.add_input(0, builder.request.shape)))


@register_family("Sqrt Log")
def _build_positive_unary(builder: NodeBuilder) -> None:
    builder.add_input(0, builder.request.shape, "" if builder.choices.draw_boolean("signed", 0.3) else "positive")


@register_family("Cast")
def _build_cast(builder: NodeBuilder) -> None:
    builder.add_setting("to", builder.request.dtype)
    builder.add_input(0, builder.request.shape, content=builder.request.content)


@register_family("CastLike")
def _build_cast_like(builder: NodeBuilder) -> None:
    builder.add_input(0, builder.request.shape, content=builder.request.content)
    builder.add_input(1)


@register_family("Clip")
def _build_clip(builder: NodeBuilder) -> None:
    builder.add_input(0, builder.request.shape)
    bounds = [builder.choices.choose("bound", (0, 6, 1, -1, 2, 0.5, -3, np.inf, -np.inf)) for _ in range(2)]
    for position, bound in enumerate(
        bounds if builder.choices.draw_boolean("reversed bounds", 0.1) else sorted(bounds), 1
    ):
        builder.add_setting(
            position, bound if builder.get_input_dtype(0) in FLOATING else int(np.clip(bound, -100, 100))
        )


@register_family("Dropout")
def _build_dropout(builder: NodeBuilder) -> None:
    builder.add_input(0, builder.request.shape)
    builder.add_setting(1, builder.choices.choose("ratio", (0.0, 0.5)))
    builder.add_setting(2, builder.choices.draw_boolean("training", 0.5))
    builder.add_setting("seed", 1)


@register_family("Softmax LogSoftmax Hardmax LpNormalization")
def _build_axis_op(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, get_requested_shape(builder, max(1, get_min_rank(builder.get_fixed_setting("axis")))))
    builder.add_setting("axis", draw_axis(builder, len(shape)))


@register_family("CumSum")
def _build_cumsum(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, get_requested_shape(builder, max(1, get_min_rank(builder.get_fixed_setting(1)))))
    builder.add_setting(1, draw_axis(builder, len(shape)))


@register_family("Trilu")
def _build_trilu(builder: NodeBuilder) -> None:
    builder.add_input(0, get_requested_shape(builder, 2))
    builder.add_setting(1, builder.choices.choose("k", (0, 1, -1, 2, -3)))


@register_family(" ".join(REDUCTION_OPS))
@register_family("ArgMax ArgMin")
def _build_reduction(builder: NodeBuilder) -> None:
    choices, key = builder.choices, "axis" if builder.op.startswith("Arg") else 1
    keepdims = builder.add_setting("keepdims", 1 - choices.draw_index("keepdims", 2))
    known, output_shape, count = (
        builder.get_fixed_setting(key),
        builder.request.shape,
        1 if key == "axis" else builder.get_length(key),
    )
    axes, requested = (
        (known,) if isinstance(known, int) else known,
        get_requested_shape(builder, max(count or 0, get_min_rank(known))),
    )
    if output_shape is not None and builder.has(key):
        if axes is None:
            count = count or choices.draw_integer("count", 1, 2)
            unit_axes = [axis for axis, dim in enumerate(output_shape) if dim == 1]
            axes = (
                draw_axes(builder, len(output_shape), count, unit_axes or None)
                if keepdims
                else draw_axes(builder, len(output_shape) + count, count)
            )
        rank = len(output_shape) + (0 if keepdims else len(axes))
        if get_min_rank(axes) <= rank:
            reduced, kept = {axis % rank for axis in axes}, iter(output_shape)
            dims = [next(kept) if keepdims or axis not in reduced else 1 for axis in range(rank)]
            requested = tuple(
                builder.solver.draw_dim(choices) if axis in reduced else dim for axis, dim in enumerate(dims)
            )
    shape = builder.add_input(0, requested, builder.request.domain)
    if axes is None or shape != requested or get_min_rank(axes) > len(shape):
        axes = draw_axes(builder, len(shape), 0 if not count and choices.draw_boolean("no axes", 0.05) else count)
    builder.add_setting(key, axes[0] if key == "axis" else axes)


@register_family("TopK")
def _build_top_k(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, get_requested_shape(builder, max(1, get_min_rank(builder.get_fixed_setting("axis")))))
    axis = builder.add_setting("axis", draw_axis(builder, len(shape)))
    builder.add_setting(1, (builder.choices.draw_integer("k", 1, shape[axis]),))
    builder.add_setting("sorted", 1)


@register_family("QuantizeLinear DequantizeLinear")
def _build_quantisation(builder: NodeBuilder) -> None:
    choices, shape = builder.choices, builder.add_input(0, builder.request.shape)
    known = builder.predict_shape(1)
    per_axis = len(known) == 1 if known is not None else shape and choices.draw_boolean("per axis", 0.35)
    candidate_axes = [axis for axis, dim in enumerate(shape) if known is None or (dim,) == known]
    axis = builder.add_setting("axis", draw_axes(builder, len(shape), 1, candidate_axes)[0] if candidate_axes else 1)
    dims: Shape = (shape[axis],) if per_axis and -len(shape) <= axis < len(shape) else ()
    if (
        dims
        and builder.has("block_size")
        and choices.draw_boolean("blocked", 0.3)
        and builder.add_setting("block_size", 2)
    ):
        dims = replace_dim(shape, axis, -(-shape[axis] // 2))
    dims = builder.add_input(1, dims, "positive")
    if builder.op.endswith("QuantizeLinear") and choices.draw_boolean("typed", 0.7):
        builder.set_presence(2)
    builder.add_input(2, dims)


@register_family("ConstantOfShape")
def _build_constant_of_shape(builder: NodeBuilder) -> None:
    builder.add_setting(
        0, builder.solver.draw_shape(builder.choices) if builder.request.shape is None else builder.request.shape
    )
    builder.set_presence("value", builder.has("value") or builder.request.dtype != 1)
    builder.add_setting("value", builder.choices.choose("fill", SPECIAL_VALUES[:6]), dtype=builder.request.dtype)


@register_family("Range")
def _build_range(builder: NodeBuilder) -> None:
    choices = builder.choices
    count = builder.request.shape[0] if builder.request.shape else builder.solver.draw_dim(choices)
    start, step = (
        builder.add_setting(0, choices.choose("start", (0, 0, 1, -2))),
        builder.add_setting(2, choices.choose("step", (1, 1, 2, -1))),
    )
    builder.add_setting(1, start + count * step)
