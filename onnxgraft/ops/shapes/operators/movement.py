"""Shapes of the operators that create, select or rearrange elements."""

import math

import numpy as np
from onnx import TensorProto

from onnxgraft.model.dims import (
    MAX_SIZE,
    Dim,
    Sym,
    broadcast_dims,
    compare_dims,
    compute_max,
    compute_min,
    divide_wildcard,
    get_bounds,
    is_zero_implied,
    scale_dim,
    select_nonzero,
)
from onnxgraft.model.graph import Node
from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.shapes.operands import (
    PartialShape,
    Shape,
    clamp_nonnegative,
    divide_ceil,
    dtypes,
    get_constant,
    get_content,
    get_dtype,
    get_elements,
    get_input,
    get_integers,
    get_optional_input,
    get_shape,
    get_shape_of_rank,
    is_nonnegative,
    is_nonnegative_if,
    multiply_dims,
    normalize_axis,
    replace_dim,
    require_known,
    require_proven,
    require_static,
    select_simplest,
    shapes,
)

_MAX_CONCAT_TERMS = 64  # a longer sum of symbols is unknown, or a chain of Concats would take quadratic time
OPEN_ENDS = (2**31 - 1, 2**63 - 1)  # the `ends` with which exporters slice to the end of an axis

dtypes("Shape Size NonZero")(lambda node: TensorProto.INT64)
dtypes("OneHot")(lambda node: get_dtype(node, 2))
dtypes("ConstantOfShape")(lambda node: get_fill_value(node).dtype)
shapes("Size")(lambda node: ())
shapes("ConstantOfShape")(get_elements)
shapes("GatherElements")(lambda node: get_shape(node, 1))


def get_fill_value(node: Node) -> Tensor:
    value = node.attrs.get("value") or Tensor.from_array(np.zeros(1, np.float32))
    return require_known(value if isinstance(value, Tensor) else None)


def get_selected_dims(node: Node) -> Shape:
    """The dimensions that the Shape `node` returns."""
    return get_shape(node)[node.attrs.get("start") : node.attrs.get("end")]


@shapes("Shape")
def _infer_shape_op_shape(node: Node) -> PartialShape:
    return (None if get_input(node).shape is None else len(get_selected_dims(node)),)


@shapes("NonZero")
def _infer_non_zero_shape(node: Node) -> PartialShape:
    return len(get_input(node).shape or ()) or None, None  # runtimes disagree on a scalar


@shapes("Reshape")
def _infer_reshape_shape(node: Node) -> PartialShape:
    source = get_input(node).shape
    # An entry such as n - 1 may be the wildcard -1.
    target = [None if isinstance(dim, Sym) and not is_nonnegative(dim, node) else dim for dim in get_elements(node, 1)]
    allows_zero = node.attrs.get("allowzero")
    dims = target if allows_zero else _resolve_zeros(source, target)
    if -1 in dims:
        axis = dims.index(-1)
        others = dims[:axis] + dims[axis + 1 :]
        is_known = source is not None and None not in others
        dims[axis] = (
            _infer_wildcard(require_known(source), [*map(require_known, others)], bool(allows_zero))
            if is_known
            else None
        )
    return tuple(dims)


def _resolve_zeros(source: Shape | None, target: list[Dim | None]) -> list[Dim | None]:
    """Replace each 0 in a Reshape's `target`, also one that appears only at run time, by the dimension of `source`."""

    def resolve_zero(axis: int, dim: Dim | None) -> Dim | None:
        if dim is None or get_bounds(dim)[0] > 0 or dim == -1:
            return dim
        if source is None:
            return None
        return select_nonzero(dim, source[axis]) if axis < len(source) else dim  # past the last axis, 0 is an error

    dims = [resolve_zero(axis, dim) for axis, dim in enumerate(target)]
    element_count = None if source is None else multiply_dims(source)
    for axis, dim in enumerate(target):
        # A copied dimension would make the result of an empty tensor non-empty, which is an error too.
        others = dims[:axis] + dims[axis + 1 :]
        if not isinstance(dim, Sym) or dim == dims[axis] or element_count is None:
            continue
        if all(other is not None and get_bounds(other)[0] > 0 for other in others) and is_zero_implied(
            dim, element_count
        ):
            dims[axis] = dim
    return dims


def _infer_wildcard(source: Shape, others: list[Dim], allows_zero: bool) -> Dim | None:
    """The dimension for a Reshape's -1, beside `others`.

    A 0 among `others` is an error unless `allows_zero`. ONNX Runtime then leaves the zeros out of both shapes.
    """
    dividend, divisor = list(source), list(others)
    for dim in others:
        if dim in dividend:
            dividend.remove(dim)
            divisor.remove(dim)
    if allows_zero and not is_nonempty((*dividend, *divisor)):
        return divide_wildcard(math.prod(dividend), math.prod(divisor), math.prod(others))
    return None if 0 in divisor else math.prod(dividend) // math.prod(divisor)


@shapes("Flatten")
def _infer_flatten_shape(node: Node) -> PartialShape:
    dims, axis = get_input(node).shape, node.attrs.get("axis", 1)
    return (None, None) if dims is None else (multiply_dims(dims[:axis]), multiply_dims(dims[axis:]))


@shapes("Squeeze")
def _infer_squeeze_shape(node: Node) -> Shape:
    require_proven(not node.attrs)
    dims = get_shape(node)
    if axes := {normalize_axis(axis, len(dims)) for axis in get_integers(node, 1)}:
        return tuple(dim for axis, dim in enumerate(dims) if axis not in axes)
    non_unit_dims = tuple(dim for dim in dims if require_known(compare_dims(dim, "!=", 1)))
    require_proven(
        non_unit_dims == dims or not get_optional_input(node, 1)
    )  # runtimes disagree on an empty list of axes
    return non_unit_dims


@shapes("Unsqueeze")
def _infer_unsqueeze_shape(node: Node) -> Shape:
    dims, axes = list(get_shape(node)), require_static(get_elements(node, 1))
    rank = len(dims) + len(axes)
    for axis in sorted([normalize_axis(axis, rank) for axis in axes]):
        dims.insert(axis, 1)
    return tuple(dims)


@shapes("Transpose")
def _infer_transpose_shape(node: Node) -> PartialShape:
    perm = node.attrs.get("perm")
    if not perm:
        return get_shape(node)[::-1]
    dims = get_shape_of_rank(node, 0, len(perm))
    require_proven(len(perm) == len(dims))
    return tuple([dims[axis] for axis in perm])


def is_nonempty(dims: Shape) -> bool:
    return all(get_bounds(dim)[0] > 0 for dim in dims)


def concat_shapes(parts: list[Shape], axis: int) -> PartialShape:
    """Runtimes do not check the other dimensions of an empty operand, so only a non-empty one proves them."""
    nonempty = [part for part in parts if is_nonempty(part)]
    if nonempty:
        dims: PartialShape = tuple(map(select_simplest, zip(*nonempty, strict=True)))
    else:
        dims = tuple(same[0] if same.count(same[0]) == len(same) else None for same in zip(*parts, strict=True))
    length: Dim = 0
    for part in parts:
        length += part[axis]
        if isinstance(length, Sym) and len(length.terms) > _MAX_CONCAT_TERMS:
            return replace_dim(dims, axis, None)
    return replace_dim(dims, axis, length)


@shapes("Concat")
def _infer_concat_shape(node: Node) -> PartialShape:
    parts, axis = [value.shape for value in node.inputs if value and value.shape is not None], node.attrs["axis"]
    dims = concat_shapes(parts, axis)
    if len(parts) == len(node.inputs):
        return dims
    return replace_dim(dims, axis, None) if any(map(is_nonempty, parts)) else (None,) * len(dims)


@shapes("Split")
def _infer_split_shape(node: Node) -> list[PartialShape | None]:
    require_proven("split" not in node.attrs)
    dims, axis, count = get_shape(node), node.attrs.get("axis", 0), len(node.outputs)
    split = get_optional_input(node, 1)
    sizes: PartialShape
    if split and split.shape != (0,):
        sizes = tuple(get_constant(node, 1)) if split.const else split.content or (None,) * count
    else:
        chunk = divide_ceil(dims[axis], count)
        sizes = (chunk,) * (count - 1) + (dims[axis] - chunk * (count - 1),)
    return [replace_dim(dims, axis, size) for size in sizes]


def get_slice_ranges(node: Node) -> list[tuple[int, Dim | None, Dim | None, int | None]]:
    """The axis, start, end and step of each range of a Slice."""
    axes = get_integers(node, 3) if get_optional_input(node, 3) else range(len(get_elements(node, 1)))
    starts, ends = _get_per_axis_elements(node, 1, len(axes)), _get_per_axis_elements(node, 2, len(axes))
    steps = get_elements(node, 4) if get_optional_input(node, 4) else (1,) * len(axes)
    return list(zip(axes, starts, ends, [step if type(step) is int else None for step in steps], strict=True))


@shapes("Slice")
def _infer_slice_shape(node: Node) -> PartialShape:
    source = get_shape(node)
    if (axes := get_optional_input(node, 3)) and get_content(axes) is None:
        return (None,) * len(source)
    dims: list[Dim | None] = list(source)
    for axis, start, end, step in get_slice_ranges(node):
        is_known = start is not None and end is not None and step
        dims[axis] = (
            _compute_slice_length(node, source[axis], require_known(start), require_known(end), require_known(step))
            if is_known
            else None
        )
    return tuple(dims)


def _compute_slice_length(node: Node, size: Dim, start: Dim, end: Dim, step: int) -> Dim | None:
    def normalize_index(index: Dim) -> Dim | None:
        if type(index) is int and (abs(index) >= MAX_SIZE or index in OPEN_ENDS):
            return size if index > 0 else -1
        if is_nonnegative(index, node):
            return index
        if get_bounds(index)[1] < 0:
            return index + size
        return (
            compute_max(index, 0) if is_nonnegative_if(index, size - 1) else None
        )  # only an empty axis lets it be negative

    first, last = normalize_index(start), normalize_index(end)
    if first is None or last is None:
        return None
    if step > 0:
        stop, begin = compute_min(last, size), clamp_nonnegative(first, node)
        atom = begin.atom if isinstance(begin, Sym) else None
        span = compute_min(*(stop - arg for arg in atom.args)) if atom and atom.kind == "max" else stop - begin
        return divide_ceil(span if first == 0 and is_nonnegative(end, node) else clamp_nonnegative(span, node), step)
    if end in OPEN_ENDS:  # ONNX Runtime slices through index 0 here, against the specification
        return None
    stop = 0 if last == -1 else compute_max(last + 1, 0)
    top = size if first == size - 1 else compute_min(compute_max(first, 0) + 1, size)
    return divide_ceil(clamp_nonnegative(top - stop, node), -step)


@shapes("Gather")
def _infer_gather_shape(node: Node) -> Shape:
    dims = get_shape(node)
    axis = normalize_axis(node.attrs.get("axis", 0), len(dims))
    return dims[:axis] + get_shape(node, 1) + dims[axis + 1 :]


@shapes("GatherND")
def _infer_gather_nd_shape(node: Node) -> Shape:
    indices = get_shape(node, 1)
    return indices[:-1] + get_shape(node)[node.attrs.get("batch_dims", 0) + require_static(indices[-1:])[0] :]


@shapes("Expand")
def _infer_expand_shape(node: Node) -> PartialShape:
    dims, target = get_shape(node), get_elements(node, 1)
    extra = len(dims) - len(target)
    return tuple(
        broadcast_dims(dim, target_dim) if target_dim is not None else dim if get_bounds(dim)[0] > 1 else None
        for dim, target_dim in zip((1,) * -extra + dims, (1,) * extra + target, strict=True)
    )


def _get_per_axis_elements(node: Node, index: int, count: int) -> PartialShape:
    return get_content(get_input(node, index)) or (None,) * count


@shapes("Tile")
def _infer_tile_shape(node: Node) -> PartialShape:
    dims = get_shape(node)
    return tuple(map(multiply_dims, zip(dims, _get_per_axis_elements(node, 1, len(dims)), strict=True)))


@shapes("Pad")
def _infer_pad_shape(node: Node) -> PartialShape:
    source = get_shape(node)
    axes = get_integers(node, 3, range(len(source)))
    pads = _get_per_axis_elements(node, 1, 2 * len(axes))
    dims: list[Dim | None] = list(source)
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        dims[axis] = None if before is None or after is None else source[axis] + before + after
    return tuple(dims)


@shapes("Range")
def _infer_range_shape(node: Node) -> PartialShape:
    start, limit, step = (_get_per_axis_elements(node, index, 1)[0] for index in range(3))
    if start is None or limit is None or type(step) is not int:
        return (None,)
    return (divide_ceil(clamp_nonnegative(limit - start if step > 0 else start - limit, node), abs(step)),)


@shapes("OneHot")
def _infer_one_hot_shape(node: Node) -> PartialShape:
    dims = get_shape(node)
    axis = normalize_axis(node.attrs.get("axis", -1), len(dims) + 1)
    depth = int(get_constant(node, 1)[0]) if get_input(node, 1).const else _get_per_axis_elements(node, 1, 1)[0]
    return (*dims[:axis], depth, *dims[axis:])


@shapes("DepthToSpace")
def _infer_depth_to_space_shape(node: Node) -> Shape:
    (batch, channels, height, width), block = get_shape(node), node.attrs["blocksize"]
    return batch, channels // (block * block), height * block, width * block


@shapes("SpaceToDepth")
def _infer_space_to_depth_shape(node: Node) -> Shape:
    (batch, channels, height, width), block = get_shape(node), node.attrs["blocksize"]
    return batch, channels * block * block, height // block, width // block


@shapes("Resize")
def _infer_resize_shape(node: Node) -> PartialShape:
    source = get_shape(node)
    axes = node.attrs.get("axes") or range(len(source))
    sizes = get_optional_input(node, 3)
    resized: PartialShape = (None,) * len(axes)
    if sizes and sizes.shape != (0,):
        if node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            resized = _get_per_axis_elements(node, 3, len(axes))
    elif get_input(node, 2).const and node.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        resized = tuple(
            _scale_dim(source[axis], scale) for axis, scale in zip(axes, get_constant(node, 2), strict=True)
        )
    dims: list[Dim | None] = list(source)
    for axis, size in zip(axes, resized, strict=True):
        dims[axis] = size
    return tuple(dims)


def _scale_dim(size: Dim, scale: float) -> Dim | None:
    """A static `size` is scaled only where the result does not depend on the precision that a runtime multiplies in."""
    if isinstance(size, int):
        exact = math.floor(size * scale)
        return exact if exact < 2**24 and exact == math.floor(np.float32(size * scale)) else None
    return scale_dim(size, *scale.as_integer_ratio()) if 0 < scale < math.inf else None
