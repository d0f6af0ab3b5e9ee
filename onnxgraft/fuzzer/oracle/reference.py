"""A high-precision reference for a model, and its sensitivity to rounding."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxgraft.fuzzer.generation.tensors import cast_array
from onnxgraft.fuzzer.operator_traits import RECURRENT_OPS
from onnxgraft.fuzzer.oracle.overflow import estimate_input_term
from onnxgraft.fuzzer.oracle.tracing import SessionFactory, Values
from onnxgraft.model.tensor import NUMPY_TYPES, Array
from onnxgraft.runtimes import RunError

_NARROW_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_EXACT_INPUTS = {"Pow": (1,), "Resize": (1, 2), "Range": (0, 1, 2), "Dropout": (1,), "OneHot": (0, 1), "CastLike": (1,)}
# These operators add no rounding error, but the piecewise ones can amplify their operand's.
_SELECTION_OPS = {
    "Shape",
    "Size",
    "IsNaN",
    "IsInf",
    "Constant",
    "ConstantOfShape",
    "Identity",
    "Equal",
    "Where",
    "Gather",
}
_SELECTION_OPS |= {
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Expand",
    "Tile",
    "Concat",
    "Split",
    "Slice",
}
_PIECEWISE_OPS = {
    "Floor",
    "Ceil",
    "Round",
    "Sign",
    "Less",
    "LessOrEqual",
    "Greater",
    "GreaterOrEqual",
    "ArgMax",
    "ArgMin",
}
_PIECEWISE_OPS |= {"Cast", "CastLike", "Neg", "Abs", "Relu", "Min", "Max", "Clip", "Not", "And", "Or", "Xor"}
_EXACT_OPS = _SELECTION_OPS | _PIECEWISE_OPS


def is_pure_rounding(graph: onnx.GraphProto) -> bool:
    """Return whether `graph` rounds to integers without arithmetic, so that a tie has exactly one correct result."""
    ops = {node.op_type for node in graph.node}
    return ops <= _EXACT_OPS and bool(ops & {"Floor", "Ceil", "Round"})


def find_rounded_values(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the values in `graph` that depend on floating-point arithmetic."""
    rounded: set[str] = set()
    for node in graph.node:
        if node.op_type not in _EXACT_OPS or rounded.intersection(node.input):
            rounded.update(node.output)
    return rounded


class Reference:
    """The model in the widest float type that runs, with a perturbation factor on each inexact operand."""

    def __init__(self, model: onnx.ModelProto, feeds: Values, traced: Values, session_factory: SessionFactory) -> None:
        """`traced` holds the intermediate values of `model` on `feeds`. Raise `RunError` if no precision runs."""
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._nodes = model.graph.node
        for self._wide_dtype in (TensorProto.DOUBLE, TensorProto.FLOAT, 0):
            copy = onnx.ModelProto()
            copy.CopyFrom(model)
            self._operands = _add_perturbation_inputs(copy.graph, self._constants | feeds | traced, self._wide_dtype)
            self._names = [info.name for info in copy.graph.output]
            with suppress(RunError):
                self._session = session_factory(copy.SerializeToString())
                next(self.iter_runs(feeds, traced))
                return
        raise RunError("the reference does not run")

    def iter_runs(self, feeds: Values, traced: Values) -> Iterator[Values]:
        """Yield the unperturbed outputs for `feeds`, then, indefinitely, outputs with each operand perturbed by about
        one ULP.
        """
        arrays, random = self._constants | feeds | traced, np.random.default_rng(0)
        reference_feeds = {name: _widen_array(array, self._wide_dtype) for name, array in feeds.items()}
        internal_error = max((_estimate_internal_error(node, arrays) for node in self._nodes), default=0.0)
        ulps = {factor: _get_relative_ulp(arrays[name], internal_error) for factor, name in self._operands.items()}
        for draw in count():
            for factor, ulp in ulps.items():
                steps = random.uniform(0.5, 1.6, ulp.shape) * random.choice((-1, 1), ulp.shape) * bool(draw)
                numpy_dtype = _widen_array(arrays[self._operands[factor]], self._wide_dtype).dtype
                reference_feeds[factor] = cast_array(np.maximum(1 + ulp * steps, 0.1), numpy_dtype)
            yield dict(zip(self._names, self._session.run(reference_feeds), strict=True))


def _get_dtype(value: object) -> int:
    return helper.np_dtype_to_tensor_dtype(value.dtype) if isinstance(value, np.ndarray) else 0


def _widen_array(array: Array, wide_dtype: int) -> Array:
    return cast_array(array, NUMPY_TYPES[wide_dtype]) if wide_dtype and _get_dtype(array) in _NARROW_FLOATS else array


def _widen_graph(graph: onnx.GraphProto, wide_dtype: int) -> None:
    tensors = list(graph.initializer)
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in _NARROW_FLOATS:
            info.type.tensor_type.elem_type = wide_dtype
    for attr in (attr for node in graph.node for attr in node.attribute):
        if attr.name in ("to", "dtype") and attr.i in _NARROW_FLOATS:
            attr.i = wide_dtype
        tensors += [attr.t] if attr.HasField("t") else []
        if attr.HasField("g"):
            _widen_graph(attr.g, wide_dtype)
    for tensor in tensors:
        if tensor.data_type in _NARROW_FLOATS:
            tensor.CopyFrom(
                numpy_helper.from_array(_widen_array(numpy_helper.to_array(tensor), wide_dtype), tensor.name)
            )


def _add_perturbation_inputs(graph: onnx.GraphProto, arrays: Values, wide_dtype: int) -> dict[str, str]:
    """Widen `graph` to `wide_dtype`, and multiply each float operand by a new input.

    Return the operand of each such input.

    A cast of a value that depends on no arithmetic is part of the model's semantics, and is kept.
    """
    operands: dict[str, str] = {}
    nodes, rounded = [], find_rounded_values(graph)
    if wide_dtype:
        _widen_graph(graph, wide_dtype)
    for node in graph.node:
        is_cast = node.op_type in ("Cast", "CastLike")
        for position, name in enumerate(node.input):
            is_inexact = name in rounded if node.op_type in _PIECEWISE_OPS else node.op_type not in _EXACT_OPS
            is_float = _get_dtype(arrays.get(name)) in (*_NARROW_FLOATS, TensorProto.DOUBLE)
            if is_float and is_inexact and position not in _EXACT_INPUTS.get(node.op_type, ()):
                operands[factor := f"noise {len(operands)}"] = name
                nodes.append(helper.make_node("Mul", [name, factor], [f"with {factor}"]))
                node.input[position] = f"with {factor}"
                graph.input.append(
                    helper.make_tensor_value_info(factor, _get_dtype(_widen_array(arrays[name], wide_dtype)), None)
                )
        if (
            is_cast
            and node.output[0] not in rounded
            and (narrow := _get_dtype(arrays[node.output[0]])) in _NARROW_FLOATS
        ):
            nodes.append(helper.make_node("Cast", node.input[:1], [f"narrow {node.output[0]}"], to=narrow))
            node.input[0] = nodes[-1].output[0]
        nodes.append(node)
    changed = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.MergeFrom(changed)
    return operands


def _estimate_internal_error(node: onnx.NodeProto, arrays: Values) -> float:
    """Return the relative error inside the kernel of `node`.

    Attention computes the square root of its scale in float32, and com.microsoft kernels add -10,000 to a fully padded
    row. A recurrent kernel's activations have an absolute error, which is relatively large for a small input term.
    """
    if node.op_type in RECURRENT_OPS:
        return float(np.finfo(np.float32).eps) / min(1, estimate_input_term(node, arrays) or 1)
    if not node.op_type.endswith("Attention"):
        return 0.0
    masks = (array for name in node.input if _get_dtype(array := arrays.get(name, ())) == TensorProto.INT32)
    is_padding = bool(node.domain) and any(not (mask > 0).any(-1 if mask.ndim > 1 else ()).all() for mask in masks)
    return float(np.finfo(np.float32).eps) * (1e4 if is_padding else 1)


def _get_relative_ulp(operand: Array, minimum: float) -> Array:
    """Return the relative size of one ULP of `operand`, at least `minimum`. It is larger for subnormal numbers.

    Mask values get 0, except in 16 bits: the runtime may add scores to those in float32, which does not absorb them.
    """
    limits, magnitude = ml_dtypes.finfo(operand.dtype), np.abs(cast_array(operand, np.dtype(np.float64)))
    with np.errstate(all="ignore"):
        ulp = float(limits.eps) * np.clip(float(limits.tiny) / magnitude, 1, 1 / float(limits.eps))
    mask_threshold = float(limits.max) / 2 if operand.itemsize > 2 else np.inf
    return np.asarray(np.where(magnitude < mask_threshold, np.maximum(ulp, minimum), 0))
