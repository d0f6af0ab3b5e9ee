"""For each operator, the operands on which onnxruntime's result is undefined."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxgraft.equivalence.compare import is_float, iter_arrays
from onnxgraft.fuzzer.oracle.tracing import Values
from onnxgraft.model.tensor import NUMPY_TYPES, Array
from onnxgraft.ops.traits import REDUCTION_OPS

Attributes = dict[str, Any]

_MAX_MEAN_TO_VARIANCE = 256  # squared mean divided by variance
_MAX_PIXEL_POSITION = 2**31


def has_undefined_result(node: onnx.NodeProto, values: Values) -> bool:
    predicate = _PREDICATES.get(f"{node.domain}.{node.op_type}".lstrip("."))
    operands = [array for name in node.input for array in iter_arrays(values.get(name))]
    attrs = {attr.name: onnx.helper.get_attribute_value(attr) for attr in node.attribute}
    if node.op_type == "Attention" and not any(node.input[3:4]):
        operands = operands[:3]  # otherwise a KV cache would be read as the mask
    with np.errstate(all="ignore"):
        return bool(predicate and operands and predicate(attrs, *operands))


def _is_nearly_constant(attrs: Attributes, image: Array, *_: Array) -> bool:
    """ONNX's GroupNormalization function rejects an empty `image`, and its variance formula loses precision."""
    wide, spatial_axes = image.astype(np.float64), tuple(range(2, image.ndim))
    return bool(
        not image.size or (_MAX_MEAN_TO_VARIANCE * wide.var(spatial_axes) <= wide.mean(spatial_axes) ** 2).any()
    )


def _has_axes_on_scalar(attrs: Attributes, x: Array, *axes: Array) -> bool:
    """A scalar `x` has no axes, but the runtime accepts any."""
    return not x.ndim and bool(attrs.get("axes") or any(array.size for array in axes))


def _is_order_dependent(attrs: Attributes, x: Array, *axes_inputs: Array) -> bool:
    """Return whether the large factors of `x` alone overflow, or its small ones underflow. The order is undefined."""
    if not x.ndim or not is_float(x.dtype):
        return _has_axes_on_scalar(attrs, x, *axes_inputs)
    axes = tuple(axes_inputs[0].tolist() if axes_inputs else attrs.get("axes", ())) or None
    magnitudes, limits = np.abs(x.astype(np.float64)), ml_dtypes.finfo(x.dtype)
    large, small = np.fmax(magnitudes, 1).prod(axes), np.fmin(magnitudes + (magnitudes == 0), 1).prod(axes)
    return bool((large > float(limits.max)).any() or (small < float(limits.tiny)).any())


def _is_cast_out_of_range(attrs: Attributes, x: Array, *like: Array) -> bool:
    """The standard does not define the cast of a float `x` outside the integer type's range."""
    numpy_dtype = like[0].dtype if like else NUMPY_TYPES[attrs["to"]]
    if not is_float(x.dtype) or numpy_dtype.kind not in "iu":
        return False
    truncated, limits = np.trunc(x.astype(np.float64)), np.iinfo(numpy_dtype)
    return not ((limits.min <= truncated) & (truncated < float(limits.max + 1))).all()


def _has_mismatched_shapes(attrs: Attributes, *parts: Array) -> bool:
    """The runtime does not check the shape of an empty tensor in `parts`."""
    return len({(*part.shape[: attrs["axis"]], *part.shape[attrs["axis"] :][1:]) for part in parts}) > 1


def _has_integer_overflow(attrs: Attributes, base: Array, exponent: Array) -> bool:
    """The kernel wraps or saturates, depending on the shape of `exponent`."""
    if base.dtype.kind not in "iu":
        return False
    return bool((np.abs(np.float_power(base, exponent)) > min(np.iinfo(base.dtype).max, 2**53)).any())


def _has_nan(attrs: Attributes, x: Array) -> bool:
    """How far a NaN in `x` propagates depends on the axis."""
    return bool(np.isnan(x).any())


def _has_empty_operand(attrs: Attributes, *operands: Array) -> bool:
    """With an empty tensor in `operands`, the kernel skips its checks and leaves its output uninitialised."""
    return not all(array.size for array in operands)


def _has_empty_weights(attrs: Attributes, x: Array, *weights: Array) -> bool:
    """Empty `weights` do not broadcast to `x`, and the kernel treats them as absent."""
    return bool(x.size) and _has_empty_operand(attrs, *weights)


def _has_duplicate_axes(attrs: Attributes, x: Array, *settings: Array) -> bool:
    axes = settings[-1] if len(settings) > 1 and settings[-1].size > 1 else np.zeros(0)
    return len(set(axes % x.ndim)) < len(axes)


def _has_odd_rotary_dim(attrs: Attributes, x: Array, *_: Array) -> bool:
    """The unpaired element of `x` is left uninitialised."""
    heads = attrs.get("num_heads") or 1 if x.ndim == 3 else 1
    return bool((attrs.get("rotary_embedding_dim") or x.shape[-1] // heads) % 2)


def _has_nonstandard_broadcast(attrs: Attributes, q: Array, k: Array, v: Array, *rest: Array) -> bool:
    """Without a kernel, the runtime runs the function body, which broadcasts more than the standard allows."""
    if len({(array.ndim, len(array)) for array in (q, k, v)}) > 1 or k.shape[-2] != v.shape[-2]:
        return True
    # it merges the head axis
    if q.ndim == 4 and q.dtype not in (np.float16, np.float32) and attrs.get("q_num_heads"):
        return True
    heads, groups = (q.shape[1], 0) if q.ndim == 4 else (attrs["q_num_heads"], attrs["kv_num_heads"])
    if q.shape[-1] * groups != k.shape[-1] * heads if groups else q.shape[-1] != k.shape[-1]:
        return True
    rows, mask = (len(q), heads, q.shape[-2]), rest[0].shape if rest else ()
    return len(mask) > 4 or any(
        dim not in (1, expected) for dim, expected in zip(mask[-2::-1], rows[::-1], strict=False)
    )


def _has_no_whole_window(attrs: Attributes, image: Array) -> bool:
    """The standard gives a pool no output if its window exceeds the padded `image`; the kernel's result varies."""
    dims, kernel = np.array(image.shape[2:]), np.array(attrs["kernel_shape"])
    if attrs.get("auto_pad", b"").startswith(b"SAME"):
        return not dims.all()
    padding = np.reshape(attrs.get("pads", [0] * 2 * len(dims)), (2, -1)).sum(0)
    slack = dims + padding - (kernel - 1) * np.array(attrs.get("dilations", 1)) - 1
    return bool((slack + (np.array(attrs.get("strides", 1)) - 1) * attrs.get("ceil_mode", 0) < 0).any())


def _has_nonfinite_weights(attrs: Attributes, x: Array, *weights: Array) -> bool:
    """Whether a kernel multiplies `weights` by the zeros of padding or of an initial state is its own choice."""
    return not all(np.isfinite(array).all() for array in weights if array.ndim > 2)


def _has_unrepresentable_coordinates(attrs: Attributes, image: Array, grid: Array) -> bool:
    """The kernel casts the pixel positions that `grid` denotes to integers, which is undefined beyond their range."""
    return not (np.abs(grid.astype(np.float64)) * max(image.shape[2:], default=1) < _MAX_PIXEL_POSITION).all()


_UNCHECKED_WHEN_EMPTY = (
    *("ConcatFromSequence", "MatMulInteger", "QLinearMatMul"),
    *(f"com.microsoft.{op}" for op in ("FusedMatMul", "MatMulNBits", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")),
)
_PREDICATES: dict[str, Callable[..., bool]] = {
    "Attention": _has_nonstandard_broadcast,
    "Cast": _is_cast_out_of_range,
    "CastLike": _is_cast_out_of_range,
    "Concat": _has_mismatched_shapes,
    "GroupNormalization": _is_nearly_constant,
    "GridSample": _has_unrepresentable_coordinates,
    "InstanceNormalization": _is_nearly_constant,
    "LayerNormalization": _has_empty_weights,
    "LogSoftmax": _has_nan,
    "Pad": _has_duplicate_axes,
    "Pow": _has_integer_overflow,
    "RotaryEmbedding": _has_odd_rotary_dim,
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _has_no_whole_window),
    **dict.fromkeys(("Conv", "ConvTranspose", "com.microsoft.FusedConv", "RNN", "GRU"), _has_nonfinite_weights),
    "LSTM": lambda *arguments: _has_nonfinite_weights(*arguments) or _has_empty_operand(*arguments),
    **dict.fromkeys(REDUCTION_OPS, _has_axes_on_scalar),
    "ReduceProd": _is_order_dependent,
    **dict.fromkeys(_UNCHECKED_WHEN_EMPTY, _has_empty_operand),
}
