"""Operators that select elements by their positions."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxgraft.fuzzer.generation.families.common import (
    draw_axes,
    draw_axis,
    get_min_rank,
    get_requested_shape,
    register_family,
)
from onnxgraft.fuzzer.generation.node_builder import NodeBuilder
from onnxgraft.fuzzer.generation.solver import Shape, replace_dim

_INT64_MAX = 2**63 - 1


def _draw_slice_bounds(builder: NodeBuilder, dim: int, length: int | None, step: int) -> tuple[int, int]:
    """Draw the start and end of a slice of `length` elements from `dim`, in one of their equivalent encodings."""
    choices, stride = builder.choices, abs(step) or 1
    max_length = -(-dim // stride)
    length = (
        min(max_length, length)
        if length is not None
        else max_length - choices.choose_weighted("shorter", {0: 2, 1: 2, 2: 1, 3: 0.5})
    )
    span = max(0, (length - 1) * stride + 1)
    start = choices.draw_integer("start", 0, max(0, dim - span))
    if step < 0:
        start, end = dim - 1 - start, dim - 1 - start - span
        return start - dim * choices.draw_boolean("negative", 0.5), end if end >= 0 else choices.choose(
            "front", (-_INT64_MAX - 1, -dim - 1)
        )
    end = start + span
    end = (
        choices.choose("end", (end, _INT64_MAX, _INT64_MAX, end + 1, 2**31 - 1))
        if end >= dim
        else end - dim * choices.draw_boolean("back", 0.3)
    )
    return start - dim * (start < dim and choices.draw_boolean("negative", 0.25)), end


@register_family("Slice")
def _build_slice(builder: NodeBuilder) -> None:
    choices, axes, steps = builder.choices, builder.get_fixed_setting(3), builder.get_fixed_setting(4)
    count = next(filter(None, map(builder.get_length, (1, 2, 3, 4))), None) or choices.choose_weighted(
        "count", {1: 6, 2: 2, 3: 0.5}
    )
    result = get_requested_shape(builder, max(1, get_min_rank(axes), 0 if builder.request.shape else count)) or (1,)
    count = min(count, len(result))
    steps = steps or tuple(
        choices.choose_weighted("step", {1: 8, 2: 2, -1: 2, 3: 0.5, -2: 0.5}) if builder.has(4) else 1
        for _ in range(count)
    )
    axes = axes or (draw_axes(builder, len(result), count) if builder.has(3) else tuple(range(count)))
    requested = result
    for axis, step in zip(axes, steps, strict=False):
        requested = replace_dim(
            requested,
            axis,
            max(0, (result[axis] - 1) * abs(step) + 1) + choices.choose_weighted("more", {0: 2, 1: 2, 2: 2, 4: 1}),
        )
    shape = builder.add_input(0, requested, builder.request.domain, _embed_requested_content(builder, requested))
    if len(shape) != len(requested) and builder.has(3):
        axes = draw_axes(builder, len(shape), count)
    axes = builder.add_setting(3, axes, tuple(range(count)))
    steps = builder.add_setting(4, tuple(np.resize(steps, len(axes)).tolist()), (1,) * len(axes))
    lengths = [result[axis] if builder.request.shape and len(shape) == len(result) else None for axis in axes]
    ranges = [
        _draw_slice_bounds(builder, shape[axis], length, step)
        for axis, length, step in zip(axes, lengths, steps, strict=True)
    ]
    starts = builder.add_setting(1, tuple(start for start, _ in ranges))
    # If the pattern forces another start, move the end to keep the requested length.
    ends = [
        (start % shape[axis] + length * step if shape[axis] else 0)
        if start != proposed and length and step > 0
        else end
        for start, (proposed, end), axis, length, step in zip(starts, ranges, axes, lengths, steps, strict=True)
    ]
    builder.add_setting(2, tuple(ends))


def _embed_requested_content(builder: NodeBuilder, shape: Shape) -> Shape | None:
    """Return contents for a vector of `shape` that begin with the requested contents, if there are any."""
    content = builder.request.content
    if content is None or len(shape) != 1:
        return None
    return (*content, *builder.solver.draw_shape(builder.choices, max(0, shape[0] - len(content))))[: shape[0]]


def _draw_indices(builder: NodeBuilder, shape: Sequence[int], dim: int) -> object:
    choices, count = builder.choices, math.prod(shape)
    kind = choices.choose_weighted("indices", {"any": 4, "run": 3, "signed": 2})
    random = np.random.default_rng(choices.draw_index("seed", 2**16))
    if kind == "run" and dim:
        indices = (choices.draw_integer("first", 0, max(0, dim - count)) + np.arange(count)).reshape(shape) % dim
    else:
        indices = random.integers(-dim if kind == "signed" else 0, dim, shape)
    return tuple(indices.tolist()) if len(shape) == 1 else indices.item() if not shape else indices


@register_family("Gather")
def _build_gather(builder: NodeBuilder) -> None:
    choices, output_shape, axis, known = (
        builder.choices,
        builder.request.shape,
        builder.get_fixed_setting("axis"),
        builder.get_fixed_setting(1),
    )
    indices_shape = builder.predict_shape(1) if known is None else np.shape(known)
    depth = choices.choose_weighted("depth", {0: 4, 1: 4, 2: 1.5}) if indices_shape is None else len(indices_shape)
    requested = get_requested_shape(builder, max(1, get_min_rank(axis)))
    if output_shape is not None and get_min_rank(axis) <= (
        rank := len(output_shape) + 1 - (depth := min(depth, len(output_shape)))
    ):
        axis = draw_axis(builder, rank) if axis is None else axis
        index, min_dim = axis % rank, get_min_rank(tuple(np.ravel(known).tolist())) if known is not None else 1
        requested, indices_shape = (
            (*output_shape[:index], max(min_dim, builder.solver.draw_dim(choices)), *output_shape[index + depth :]),
            output_shape[index : index + depth],
        )
    shape = builder.add_input(0, requested, builder.request.domain, _embed_requested_content(builder, requested or ()))
    axis = builder.add_setting(
        "axis", axis if axis is not None and get_min_rank(axis) <= len(shape) else draw_axis(builder, len(shape))
    )
    indices_shape = builder.solver.draw_shape(choices, depth) if indices_shape is None else indices_shape
    if len(indices_shape) == 1 and output_shape is None and choices.draw_boolean("all", 0.3):
        indices_shape = (shape[axis],)
    source, requested_content = builder.get_input_content(0), builder.request.content
    if source and requested_content and set(requested_content) <= set(source) and len(indices_shape) <= 1:
        indices = tuple(map(source.index, requested_content))
        builder.add_setting(1, indices if indices_shape else indices[0])
    else:
        builder.add_setting(1, _draw_indices(builder, builder.predict_shape(1, indices_shape) or (), shape[axis]))


@register_family("GatherElements ScatterElements")
def _build_element_indexing(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, get_requested_shape(builder, max(1, get_min_rank(builder.get_fixed_setting("axis")))))
    axis = builder.add_setting("axis", draw_axis(builder, len(shape)))
    indices_shape = replace_dim(
        shape, axis, 1 if builder.op == "ScatterElements" else builder.solver.draw_dim(builder.choices)
    )
    builder.add_setting(1, _draw_indices(builder, indices_shape, shape[axis]))
    builder.add_input(2, indices_shape)


@register_family("GatherND ScatterND")
def _build_nd_indexing(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, get_requested_shape(builder, 1))
    depth, random = (
        builder.choices.draw_integer("depth", 1, len(shape)),
        np.random.default_rng(builder.choices.draw_index("seed", 2**16)),
    )
    coordinates = np.argwhere(np.ones(shape[:depth]))
    coordinates = (
        random.permutation(coordinates)[: builder.solver.draw_dim(builder.choices)]
        if builder.choices.draw_boolean("some", 0.7)
        else coordinates
    )
    builder.add_setting(1, coordinates)
    builder.add_input(2, (len(coordinates), *shape[depth:]))


@register_family("OneHot")
def _build_one_hot(builder: NodeBuilder) -> None:
    depth = builder.add_setting(1, builder.solver.draw_dim(builder.choices) + 1, dtype=TensorProto.INT64)
    shape = builder.solver.draw_shape(builder.choices, min_rank=1)
    builder.add_setting(0, _draw_indices(builder, shape, depth), dtype=TensorProto.INT64)
    builder.add_setting(2, builder.choices.choose("values", ((0, 1), (1, 3))))
    builder.add_setting("axis", draw_axis(builder, len(shape) + 1))
