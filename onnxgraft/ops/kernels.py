"""NumPy kernels for frequent operators, restricted to the cases in which they equal ONNX Runtime exactly.

MatMul alone may round differently, as the runtime does from one processor to the next.
Each takes the canonical node's inputs as arrays and its attributes as keywords, and raises for any other case.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from onnxgraft.model.tensor import Array, Tensor

Kernel = Callable[..., Any]


def _require_supported(condition: object) -> None:
    if not condition:
        raise ValueError("the NumPy kernel does not support these operands")


def _to_list(array: Array) -> list[int]:
    _require_supported(array.ndim == 1)
    return list(array.tolist())


def _run_reshape(data: Array, shape: Array, *, allowzero: int = 0) -> Array:
    _require_supported((shape >= -1).all())
    return data.reshape([size if size or allowzero else data.shape[axis] for axis, size in enumerate(_to_list(shape))])


def _run_flatten(data: Array, *, axis: int = 1) -> Array:
    _require_supported(abs(axis) <= data.ndim)
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


def _run_squeeze(data: Array, axes: Array | None = None) -> Array:
    _require_supported(axes is None or axes.size)
    return data.squeeze(None if axes is None else tuple(_to_list(axes)))


def _run_transpose(data: Array, *, perm: Sequence[int] | None = None) -> Array:
    _require_supported(min(perm or [0]) == 0)
    return data.transpose(perm)


def _run_slice(data: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    _require_supported(data.ndim)
    index = [slice(None)] * data.ndim
    axis_list = range(starts.size) if axes is None else _to_list(axes)
    strides = [1] * starts.size if steps is None else _to_list(steps)
    for start, end, axis, step in zip(_to_list(starts), _to_list(ends), axis_list, strides, strict=True):
        _require_supported(index[axis] == slice(None))
        _require_supported(
            step > 0 or end not in (2**31 - 1, 2**63 - 1)
        )  # onnxruntime slices through index 0 for these
        index[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(index)]


def _run_gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    size = data.shape[axis]
    _require_supported(
        ((indices >= -size) & (indices < size)).all()
    )  # NumPy skips the bounds check for an empty result
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis:][1:])
    return data.take(indices.ravel(), axis).reshape(shape)


def _run_split(data: Array, split: Array | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Array]:
    size = data.shape[axis]
    if split is None:
        part = -(-size // num_outputs)
        split = np.array([part] * (num_outputs - 1) + [size - part * (num_outputs - 1)])
        _require_supported(split.all())
    _require_supported(sum(_to_list(split)) == size and (split >= 0).all())
    return np.split(data, np.cumsum(split)[:-1], axis)


def _run_tile(data: Array, repeats: Array) -> Array:
    _require_supported(repeats.size == data.ndim)
    return np.tile(data, _to_list(repeats))


def _run_trilu(data: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    _require_supported(data.ndim >= 2 and data.dtype != object)
    max_offset = max(data.shape[-2:])
    return (np.triu if upper else np.tril)(data, 0 if k is None else max(-max_offset, min(k.item(), max_offset)))


def _run_constant_of_shape(shape: Array, *, value: Tensor | None = None) -> Array:
    return np.broadcast_to(value.to_array().reshape(()) if value else np.float32(0), _to_list(shape))


def _run_range(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    bounds = start.item(), limit.item(), delta.item()
    _require_supported(
        start.dtype.kind == "i" and max(map(abs, bounds)) < 2**52
    )  # both count the elements in floating point
    return np.arange(*bounds, dtype=np.int64).astype(start.dtype)


def _reduce_integers(function: np.ufunc) -> Kernel:
    def run_kernel(data: Array, axes: Array | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        axis_list = () if axes is None else tuple(_to_list(axes))
        _require_supported(data.dtype.kind == "i" and data.size and (axis_list or not noop_with_empty_axes))
        bound = function.reduce(np.maximum(np.abs(data.astype(np.float64)), 1), axis_list or None)
        _require_supported((bound < 2**31).all())  # onnxruntime does not wrap around as numpy does
        return function.reduce(data, axis_list or None, data.dtype, keepdims=bool(keepdims))

    return run_kernel


def _reduce_max(data: Array, axes: Array, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    _require_supported(data.dtype == np.float32 and data.size and axes.size)
    result = data.max(tuple(axes.tolist()), keepdims=True)
    _require_supported(np.isfinite(result).all())  # the runtime's handling of NaN and -inf is its own
    return result if keepdims else result.squeeze(tuple(axes.tolist()))


def _run_matmul(left: Array, right: Array) -> Any:
    """Multiply the vector `left`, such as a bias, by the matrix `right`. Unlike BLAS, it sums in a fixed order."""
    _require_supported(left.dtype == np.float32 and left.ndim == 1 and right.ndim == 2)
    return np.einsum("k,kn->n", left, right, dtype=np.float64).astype(np.float32)


def _restrict_to_integers(function: Kernel) -> Kernel:
    """Restrict `function` to integers, because the runtime treats NaN and signed zeros differently from NumPy."""

    def run_kernel(*arrays: Array, **attrs: Any) -> Any:
        _require_supported(arrays[0].dtype.kind in "iu")
        return function(*arrays, **attrs)

    return run_kernel


def _run_div(left: Array, right: Array) -> Any:
    return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right


def _run_mod(left: Array, right: Array, *, fmod: int = 0) -> Any:
    _require_supported(not fmod)
    return np.mod(left, right)


def _run_cast(data: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    target = helper.tensor_dtype_to_np_dtype(to)
    _require_supported(all(is_native_dtype(dtype) or dtype == ml_dtypes.bfloat16 for dtype in (data.dtype, target)))
    if data.dtype == ml_dtypes.bfloat16 or target in (np.float16, ml_dtypes.bfloat16):
        data = data.astype(np.float32, copy=False)  # onnxruntime goes through float, and so may round twice
    if data.dtype.kind == "f" and target.kind in "iu" and data.size:
        limits = np.iinfo(target)
        _require_supported(limits.min <= data.min().item() and data.max().item() <= limits.max)  # undefined otherwise
    return data.astype(target, copy=False)


def is_native_dtype(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is a real or boolean type that NumPy defines itself."""
    return dtype.kind in "biuf" and dtype.type.__module__ == "numpy"


# These only move the elements of their first input (Concat: of all inputs), or read nothing but its shape.
MOVEMENT_KERNELS: dict[str, Kernel] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda data, shape: np.broadcast_to(data, np.broadcast_shapes(data.shape, _to_list(shape))),
    "Flatten": _run_flatten,
    "Gather": _run_gather,
    "Reshape": _run_reshape,
    "Shape": lambda data, *, start=0, end=None: np.array(data.shape[start:end], np.int64),
    "Size": lambda data: np.array(data.size, np.int64),
    "Slice": _run_slice,
    "Split": _run_split,
    "Squeeze": _run_squeeze,
    "Tile": _run_tile,
    "Transpose": _run_transpose,
    "Trilu": _run_trilu,
    "Unsqueeze": lambda data, axes: np.expand_dims(data, tuple(_to_list(np.atleast_1d(axes)))),
}

# These broadcast their inputs, and except for Cast take only NumPy's native dtypes.
ELEMENTWISE_KERNELS: dict[str, Kernel] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": _run_cast,
    "Ceil": np.ceil,
    "Div": _run_div,
    "Equal": np.equal,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": _restrict_to_integers(lambda *arrays: reduce(np.maximum, arrays)),
    "Min": _restrict_to_integers(lambda *arrays: reduce(np.minimum, arrays)),
    "Mod": _restrict_to_integers(_run_mod),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Where": np.where,
    "Xor": np.logical_xor,
}

# These are evaluated eagerly: their results are small, or take no memory until they are read.
EAGER_KERNELS: dict[str, Kernel] = {
    "ConstantOfShape": _run_constant_of_shape,
    "MatMul": _run_matmul,
    "Range": _run_range,
    "ReduceMax": _reduce_max,
    "ReduceProd": _reduce_integers(np.multiply),
    "ReduceSum": _reduce_integers(np.add),
}
