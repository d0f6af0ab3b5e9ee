"""Adds newly proven facts to a value without losing or renaming the old ones."""

from typing import cast

from onnx import TensorProto

from onnxgraft.model.dims import Dim, Sym, create_unknown_dim
from onnxgraft.model.graph import Value
from onnxgraft.ops.shapes.operands import PartialShape, Shape, has_unknowns, select_simplest

_DTYPES = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}


def refine_type(value: Value, dtype: int, shape: PartialShape | None) -> None:
    if type(dtype) is int and dtype in _DTYPES:
        value.dtype = dtype
    if shape is None or shape == value.shape:
        return
    is_complete = value.shape is None
    for dim in shape:
        if dim is None:
            is_complete = False
        elif dim < 0 if type(dim) is int else type(dim) is not Sym:  # the node is invalid
            return
    value.shape = cast("Shape", shape) if is_complete else merge_shapes(value.shape, shape)


def merge_shapes(old: Shape | None, new: PartialShape, signed: bool = False) -> Shape:
    if old is not None and len(old) == len(new):
        return tuple(map(_merge_dims, old, new, strict=True))
    return tuple([create_unknown_dim(signed) if dim is None else dim for dim in new])


def _merge_dims(old: Dim, new: Dim | None) -> Dim:
    if new is None or new == old:
        return old
    # Among unknowns the newer expression is used, because it is the one that the node's inputs now use.
    return new if has_unknowns(old) else select_simplest((new, old))
