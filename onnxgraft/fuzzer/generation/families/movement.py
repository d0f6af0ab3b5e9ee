"""Operators that rearrange elements, and those that read shapes."""

import math
from itertools import pairwise

import numpy as np

from onnxgraft.fuzzer.generation.families.common import (
    draw_axes,
    draw_axis,
    draw_axis_sign,
    get_min_rank,
    get_requested_shape,
    register_family,
)
from onnxgraft.fuzzer.generation.node_builder import NodeBuilder
from onnxgraft.fuzzer.generation.solver import Shape, is_broadcastable_to, replace_dim

_MAX_REGROUP_ATTEMPTS = 8  # to find a shape that the pattern's type accepts


def _regroup_dims(builder: NodeBuilder, shape: Shape, rank: int | None = None) -> Shape:
    """Draw a shape of `rank` with the element count of `shape`, mostly by merging and splitting adjacent axes."""
    choices, dims = builder.choices, list(shape)
    for step in range(12):
        if step and (len(dims) == rank or (rank is None and not choices.draw_boolean("more", 0.4))):
            break
        should_merge = (
            len(dims) > rank if rank is not None and rank != len(dims) else choices.draw_boolean("merge", 0.45)
        )
        if should_merge and len(dims) > 1:
            index = len(dims) - 2 - choices.draw_index("merged", len(dims) - 1)
            dims[index : index + 2] = [dims[index] * dims[index + 1]]
        elif should_merge and dims == [1]:
            dims = []
        elif dims and (len(dims) < 5 or rank):
            composite = [index for index, dim in enumerate(dims) if _list_divisors(dim)]
            index = choices.choose(
                "split", (composite if composite and not choices.draw_boolean("unit", 0.25) else range(len(dims)))[::-1]
            )
            factor = choices.choose("factor", [*_list_divisors(dims[index]) * 3, 1, dims[index] or 2])
            dims[index : index + 1] = [dims[index] // factor, factor]
        else:
            dims = dims or [1]
    return tuple(choices.shuffle("shuffled", dims) if choices.draw_boolean("shuffle", 0.12) else dims)


def _list_divisors(dim: int) -> list[int]:
    return [factor for factor in range(2, min(dim, 65)) if dim % factor == 0]


@register_family("Reshape")
def _build_reshape(builder: NodeBuilder) -> None:
    choices, target, rank = builder.choices, builder.get_fixed_setting(1), builder.get_length(1)
    result = get_requested_shape(builder, rank=rank)
    if type(target) is tuple and result is not None:
        result = tuple(dim if dim > 0 else other for dim, other in zip(target, result, strict=True))
    requested = None
    for _ in range(_MAX_REGROUP_ATTEMPTS if result is not None else 0):
        copied = max((index + 1 for index, dim in enumerate(target or ()) if dim == 0), default=0)
        typed = builder.predict_shape(0)
        rest = None if typed is None or builder.has_free_rank(0) else max(0, len(typed) - copied)
        requested = (result or ())[:copied] + _regroup_dims(builder, (result or ())[copied:], rest)
        if math.prod(builder.predict_shape(0, requested) or ()) == math.prod(requested):
            break
    source = builder.add_input(0, requested, builder.request.domain, builder.request.content)
    for _ in range(_MAX_REGROUP_ATTEMPTS):
        if result is not None and math.prod(result) == math.prod(source):
            break
        result = builder.solve_output_shape(
            _regroup_dims(builder, source, len(result) if result and builder.has_typed_output() else rank)
        )
    assert result is not None
    allowzero = builder.add_setting("allowzero", int(0 in result or choices.draw_boolean("allowzero", 0.3)))
    dims = [
        0 if not allowzero and source[index : index + 1] == (dim,) and choices.draw_boolean("copy", 0.4) else dim
        for index, dim in enumerate(result)
    ]
    if dims and 0 not in result and choices.draw_boolean("infer", 0.45):
        dims[choices.draw_index("inferred", len(dims))] = -1
    builder.add_setting(1, tuple(dims))


@register_family("Flatten")
def _build_flatten(builder: NodeBuilder) -> None:
    output_shape, axis = builder.request.shape, builder.get_fixed_setting("axis")
    requested, front = get_requested_shape(builder, abs(axis or 0)), None
    if output_shape is not None and len(output_shape) == 2:
        front = _regroup_dims(builder, output_shape[:1], axis if axis and axis > 0 else None)
        requested = front + _regroup_dims(builder, output_shape[1:], -axis if axis and axis < 0 else None)
    shape = builder.add_input(0, requested)
    index = (
        len(front) if front is not None and shape == requested else builder.choices.draw_integer("axis", 0, len(shape))
    )
    builder.add_setting("axis", index if index == len(shape) else draw_axis_sign(builder, index, len(shape)))


@register_family("Squeeze")
def _build_squeeze(builder: NodeBuilder) -> None:
    axes, count = (
        builder.get_fixed_setting(1),
        builder.get_length(1) or builder.choices.choose_weighted("count", {1: 3, 2: 1}),
    )
    result = get_requested_shape(builder, max(0, get_min_rank(axes) - count)) or (
        builder.solver.draw_shape(builder.choices) if builder.request.shape is None else ()
    )
    rank = len(result) + count
    axes = axes if type(axes) is tuple else draw_axes(builder, rank, count)
    kept, removed_axes = iter(result), {axis % rank for axis in axes}
    requested = tuple(1 if axis in removed_axes else next(kept) for axis in range(rank))
    if (shape := builder.add_input(0, requested, builder.request.domain, builder.request.content)) != requested:
        axes = draw_axes(builder, len(shape), count, [axis for axis, dim in enumerate(shape) if dim == 1])
    builder.add_setting(1, axes)


@register_family("Unsqueeze")
def _build_unsqueeze(builder: NodeBuilder) -> None:
    axes, output_shape, count = (
        builder.get_fixed_setting(1),
        builder.request.shape,
        builder.get_length(1) or builder.choices.choose_weighted("count", {1: 3, 2: 1}),
    )
    requested = get_requested_shape(builder, max(0, get_min_rank(axes) - count))
    if output_shape and get_min_rank(axes) <= len(output_shape):
        unit_axes = [axis for axis, dim in enumerate(output_shape) if dim == 1]
        axes = axes if type(axes) is tuple else draw_axes(builder, len(output_shape), count, unit_axes or None)
        requested = tuple(
            dim for axis, dim in enumerate(output_shape) if axis not in axes and axis - len(output_shape) not in axes
        )
    shape = builder.add_input(0, requested, builder.request.domain, builder.request.content)
    if shape != requested or axes is None:
        typed = builder.solve_output_shape((*shape, 1)) if builder.has_typed_output() else ()
        unit_axes = [
            axis for axis, dim in enumerate(typed) if dim == 1 and (*typed[:axis], *typed[axis + 1 :]) == shape
        ]
        axes = (
            draw_axes(builder, len(typed), 1, unit_axes) if unit_axes else draw_axes(builder, len(shape) + count, count)
        )
    builder.add_setting(1, axes)


def _draw_permutation(builder: NodeBuilder, rank: int) -> tuple[int, ...]:
    kind, order = builder.choices.choose_weighted("order", {"any": 6, "last two": 3, "swap": 1}), list(range(rank))
    if kind == "any" or rank < 2:
        return tuple(builder.choices.shuffle("perm", order))
    index = rank - 2 if kind == "last two" else builder.choices.draw_index("swap", rank - 1)
    return (*order[:index], index + 1, index, *order[index + 2 :])


@register_family("Transpose")
def _build_transpose(builder: NodeBuilder) -> None:
    perm, result, requested = (
        builder.get_fixed_setting("perm"),
        get_requested_shape(builder, rank=builder.get_length("perm")),
        None,
    )
    if result is not None:
        perm = perm or (
            builder.preview_setting("perm", _draw_permutation(builder, len(result))) if builder.has("perm") else None
        )
        perm = perm if perm and len(perm) == len(result) else tuple(range(len(result)))[::-1]
        requested = tuple(result[axis] for axis in np.argsort(perm))
    rank = len(builder.add_input(0, requested, builder.request.domain))
    if rank or not builder.set_presence("perm", False):
        builder.add_setting("perm", perm if perm and len(perm) == rank else _draw_permutation(builder, rank))


@register_family("Expand")
def _build_expand(builder: NodeBuilder) -> None:
    result = builder.request.shape if builder.get_fixed_setting(1) is None else builder.get_fixed_setting(1)
    shape = builder.add_input(
        0, None if result is None else builder.draw_broadcastable_shape(result), builder.request.domain
    )
    if result is None or not is_broadcastable_to(shape, result):
        result = builder.draw_broadcastable_shape(shape, may_grow=True)
    padded = ((1,) * len(result) + shape)[len(shape) :]
    builder.add_setting(
        1,
        tuple(
            1 if a == b and builder.choices.draw_boolean("one", 0.25) else b
            for a, b in zip(padded, result, strict=True)
        ),
    )


@register_family("Tile")
def _build_tile(builder: NodeBuilder) -> None:
    result, repeats = get_requested_shape(builder, rank=builder.get_length(1)), builder.get_fixed_setting(1)
    if result is not None and repeats is None:
        repeats = tuple(builder.choices.choose("multiple", [1, 1, *_list_divisors(dim), dim or 1]) for dim in result)
    requested = result and tuple(
        max(1, dim // max(1, repeat_count)) for dim, repeat_count in zip(result, repeats, strict=True)
    )
    if (shape := builder.add_input(0, requested)) != requested:
        repeats = tuple(builder.choices.choose_weighted("multiple", {1: 6, 2: 3, 3: 1, 0: 0.2}) for _ in shape)
    builder.add_setting(1, repeats or ())


def _draw_partition(builder: NodeBuilder, total: int, count: int) -> list[int]:
    if total % count == 0 and not builder.choices.draw_boolean("uneven", 0.5):
        return [total // count] * count
    margin = total >= count and not builder.choices.draw_boolean("empty", 0.1)
    boundaries = sorted(builder.choices.draw_integer("cut", 0, total - count * margin) for _ in range(count - 1))
    return [end - start + margin for start, end in pairwise([0, *boundaries, total - count * margin])]


@register_family("Concat")
def _build_concat(builder: NodeBuilder) -> None:
    order, output_shape, content = (
        builder.sort_by_freedom(range(len(builder.inputs))),
        builder.request.shape,
        builder.request.content,
    )
    base = (
        builder.predict_shape(order[0])
        or get_requested_shape(builder, max(1, get_min_rank(builder.get_fixed_setting("axis"))))
        or (1,)
    )
    axis = builder.get_fixed_setting("axis")
    axis = draw_axis(builder, len(base)) if axis is None else axis
    lengths = (
        _draw_partition(builder, output_shape[axis], len(order))
        if output_shape and len(output_shape) == len(base)
        else None
    )
    others = [
        shape
        for index in order[1:]
        if builder.is_built(index) and (shape := builder.predict_shape(index)) and len(shape) == len(base)
    ]
    for number, position in enumerate(order):
        dim = lengths[position] if lengths else builder.solver.draw_dim(builder.choices)
        part = content[sum(lengths[:position]) :][:dim] if content and lengths else None
        actual = builder.add_input(position, replace_dim(base, axis, dim), builder.request.domain, part)
        if number == 0 and len(actual) != len(base):
            axis, lengths = draw_axis(builder, len(actual)), None
        base, others = (actual, others) if number == 0 else (base, [*others, actual])
        axis = next(
            (index for other in others for index, dim in enumerate(other) if base[index : index + 1] != (dim,)), axis
        )
    builder.add_setting("axis", axis)


@register_family("Split")
def _build_split(builder: NodeBuilder) -> None:
    count, axis, dims = len(builder.call.outputs), builder.get_fixed_setting("axis"), builder.get_fixed_setting(1)
    requested = get_requested_shape(builder, max(1, get_min_rank(axis))) or (1,)
    axis = draw_axis(builder, len(requested)) if axis is None else axis
    requested = replace_dim(
        requested,
        axis,
        sum(dims) if dims else requested[axis] * count + builder.choices.choose_weighted("odd", {0: 3, 1: 1}),
    )
    shape = builder.add_input(0, requested, builder.request.domain)
    axis = builder.add_setting("axis", axis if len(shape) == len(requested) else draw_axis(builder, len(shape)))
    if builder.has(1):
        builder.assigned.add("num_outputs")
        builder.add_setting(1, tuple(_draw_partition(builder, shape[axis], count)))
    else:
        builder.set_presence("num_outputs")
        builder.attrs["num_outputs"] = builder.add_setting("num_outputs", count, count)


@register_family("Pad")
def _build_pad(builder: NodeBuilder) -> None:
    choices, axes, count = builder.choices, builder.get_fixed_setting(3), builder.get_length(1)
    result = get_requested_shape(
        builder, max(1, get_min_rank(axes)), count // 2 if count and not builder.has(3) else None
    ) or (1,)
    axes = axes or (draw_axes(builder, len(result), count and count // 2) if builder.has(3) else None)
    widths = {0: choices.choose_weighted("sparse", {4: 2, 24: 1}), 1: 4, 2: 1.5, -1: 0.5}
    spatial = choices.draw_boolean("spatial", 0.5)

    def draw_pads(rank: int) -> tuple[int, ...]:
        listed = [axis % rank for axis in axes] if axes else range(rank)
        return tuple(
            0 if spatial and rank > 2 > axis else choices.choose_weighted("pad", widths) for axis in [*listed, *listed]
        )

    pads, requested = builder.preview_setting(1, draw_pads(len(result))), result
    for axis, before, after in zip(axes or range(len(result)), pads, pads[len(pads) // 2 :], strict=False):
        requested = replace_dim(requested, axis, max(1, result[axis] - before - after))
    rank = len(builder.add_input(0, requested, builder.request.domain))
    if rank != len(result):
        axes = axes and draw_axes(builder, rank, len(axes))
        pads = draw_pads(rank)
    builder.add_setting(3, axes)
    builder.add_setting(1, pads)
    builder.add_setting(2, choices.choose("fill", (0, 0, 1, -1)))
    builder.add_setting("mode", choices.choose_weighted("mode", {"constant": 3, "reflect": 3, "edge": 1, "wrap": 1.5}))


@register_family("Shape")
def _build_shape(builder: NodeBuilder) -> None:
    choices, content, output_shape = builder.choices, builder.request.content, builder.request.shape
    dims = (
        tuple(max(1, dim) for dim in content)
        if content is not None
        else builder.solver.draw_shape(choices, output_shape[0])
        if output_shape and output_shape[0] < 7
        else None
    )
    before, after = (
        builder.solver.draw_shape(choices, choices.draw_integer(key, 0, 2) * builder.has(key))
        for key in ("start", "end")
    )
    requested = None if dims is None else before + dims + after
    rank = len(shape := builder.add_input(0, requested))
    start, end = (
        (len(before), rank - len(after))
        if shape == requested
        else sorted(choices.draw_integer("bound", 0, rank + 1) for _ in "se")
    )
    builder.add_setting("start", draw_axis_sign(builder, start, rank) if start < rank else start)
    builder.add_setting("end", draw_axis_sign(builder, end, rank) if end < rank else end)


@register_family("Size NonZero")
def _build_shape_agnostic(builder: NodeBuilder) -> None:
    builder.add_input(0)


@register_family("DepthToSpace SpaceToDepth")
def _build_depth_space(builder: NodeBuilder) -> None:
    block, (batch, channels, height, width) = (
        builder.add_setting("blocksize", builder.choices.choose("block", (2, 3, 1))),
        get_requested_shape(builder, rank=4) or (),
    )
    is_depth_to_space = builder.op == "DepthToSpace"
    builder.add_input(
        0,
        (batch, channels * block**2, height, width)
        if is_depth_to_space
        else (batch, channels, height * block, width * block),
    )
    builder.add_setting("mode", builder.choices.choose("mode", ("DCR", "CRD")))


@register_family("Resize")
def _build_resize(builder: NodeBuilder) -> None:
    choices, shape = (
        builder.choices,
        builder.add_input(0, get_requested_shape(builder, rank=builder.get_length(2) or builder.get_length(3) or 4)),
    )
    scales = tuple(
        1.0 if axis < 2 else choices.choose("scale", (1.0, 2.0, 0.5, 1.5, 3.0, 1.1)) for axis in range(len(shape))
    )
    by_size = builder.set_presence(3, not builder.get_var(2) or choices.draw_boolean("by value", 0.5))
    builder.set_presence(1, False)
    builder.set_presence(2, not by_size)
    builder.add_setting(1, ())
    builder.add_setting(2, () if by_size else scales)
    builder.add_setting(3, tuple(max(1, int(dim * scale)) for dim, scale in zip(shape, scales, strict=True)))
    builder.add_setting("mode", choices.choose("mode", ("nearest", "linear", "cubic")))
    builder.add_setting(
        "nearest_mode", choices.choose("nearest", ("floor", "round_prefer_floor", "ceil", "round_prefer_ceil"))
    )
    mappings = ("asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel")
    builder.add_setting("coordinate_transformation_mode", choices.choose("mapping", mappings))
