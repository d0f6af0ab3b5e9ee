"""Constant evaluation of a single node, with the same results as ONNX Runtime."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, ModelProto, ValueInfoProto, helper

from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.tensor import Array, Tensor
from onnxgraft.ops.kernels import EAGER_KERNELS, ELEMENTWISE_KERNELS, MOVEMENT_KERNELS, Kernel, is_native_dtype
from onnxgraft.ops.opsets import NEWEST_OPSET, convert_to_opset, find_min_opset, get_schema
from onnxgraft.ops.traits import RECURRENT_OPS, is_random
from onnxgraft.runtimes import ORT_CPU, RunError, open_session

# ONNX Runtime aborts on some degenerate inputs of the recurrent operators and STFT. Optional does not return a tensor.
_EXCLUDED_OPS = {*RECURRENT_OPS, "STFT", "Optional"}
NUMPY_OPS = frozenset(
    {*MOVEMENT_KERNELS, *ELEMENTWISE_KERNELS, *EAGER_KERNELS, "Identity", "CastLike"}
)  # these mostly need no runtime
_RUNTIME_OPSET = 28  # the newest that the oldest supported onnxruntime loads
_EMPTY_DTYPE: np.dtype[Any] = np.dtype([])  # zero-byte elements, to compute a kernel's result shape without data
_MAX_RECOMPUTE_FACTOR = 16  # the elements computed for one read of a lazy tensor, relative to its size
_MAX_FLATTENED_PARTS = 256  # of one lazy Concat

Operands = Sequence[Tensor | None]


def evaluate_node(node: Node, opsets: Mapping[str, int]) -> list[Tensor] | None:
    """One tensor for each output of `node` (canonical or version-pinned), or None if it cannot safely be evaluated."""
    op = node.base_op
    if get_schema(op, NEWEST_OPSET) is None or op in _EXCLUDED_OPS or is_random(node) or node.list_subgraphs():
        return None
    if any(value and not value.const for value in node.inputs):
        return None
    if any(isinstance(attr, AttributeProto) and attr.ref_attr_name for attr in node.attrs.values()):
        return None
    opset = (
        node.pinned_opset if node.is_pinned else find_min_opset(node, min(opsets.get("", NEWEST_OPSET), _RUNTIME_OPSET))
    )
    operands = [value.const if value else None for value in node.inputs]
    if opset is None or can_trap(op, operands):
        return None
    results = None
    with suppress(ValueError, IndexError, TypeError, KeyError, ArithmeticError, MemoryError):  # use the runtime
        results = _evaluate_with_numpy(node, operands) if node.op in NUMPY_OPS else None
    if results is None:
        results = _evaluate_with_runtime(node, opset)
    if (
        results is None
        or len(results) != len(node.outputs)
        or not all(map(_has_inferred_type, results, node.outputs, strict=True))
    ):
        return None
    return results


def can_trap(op: str, operands: Operands) -> bool:
    """Whether `op` on `operands` would raise SIGFPE: integer division by zero, or of the dtype's minimum by -1."""
    if op not in ("Div", "Mod", "ReduceMean") or not operands or not (left := operands[0]):
        return False
    dtype = helper.tensor_dtype_to_np_dtype(left.dtype)
    if dtype.kind not in "iu":
        return False
    if op == "ReduceMean":
        return not left.size
    right = operands[-1].to_array() if operands[-1] else np.zeros(())
    return bool(not right.all() or ((right == -1).any() and (left.to_array() == np.iinfo(dtype).min).any()))


def _has_inferred_type(result: Tensor, value: Value) -> bool:
    """Whether `result` has the inferred type of `value`. If not, the node is ill-defined and must not be folded."""
    if value.dtype not in (0, result.dtype):
        return False
    return value.shape is None or (
        len(value.shape) == len(result.shape)
        and all(dim == size for dim, size in zip(value.shape, result.shape, strict=True) if isinstance(dim, int))
    )


def _evaluate_with_numpy(node: Node, operands: Operands) -> list[Tensor] | None:
    op, attrs = node.op, node.attrs
    tensors = [tensor for tensor in operands if tensor]
    if op == "CastLike":
        op, attrs, tensors = "Cast", {**attrs, "to": tensors[1].dtype}, tensors[:1]
    if op == "Identity" or (op == "Cast" and attrs["to"] == tensors[0].dtype):
        return tensors
    if op == "Split":
        attrs = {**attrs, "num_outputs": len(node.outputs)}
    if op == "Concat":
        return _evaluate_concat(tensors, attrs["axis"])
    if op in MOVEMENT_KERNELS:
        return _evaluate_movement(partial(MOVEMENT_KERNELS[op], **attrs), operands)
    if op in ELEMENTWISE_KERNELS:
        return _evaluate_elementwise(partial(ELEMENTWISE_KERNELS[op], **attrs), tensors, op == "Cast")
    result = np.asarray(_call_kernel(partial(EAGER_KERNELS[op], **attrs), operands))
    return [Tensor(Tensor.from_array(result).dtype, result.shape, lambda: np.asarray(result, order="C"))]


def _evaluate_concat(operands: list[Tensor], axis: int) -> list[Tensor]:
    """Concatenate the parts of lazy operands at once, so that a chain of Concats copies each element once."""
    parts: list[Tensor] = []
    for operand in operands:
        parts += operand.parts if isinstance(operand, _LazyTensor) and operand.concat_axis == axis else [operand]
    parts = parts if len(parts) <= _MAX_FLATTENED_PARTS else operands
    first, index = parts[0].shape, range(len(parts[0].shape))[axis]
    if len({(len(part.shape), *part.shape[:index], *part.shape[index + 1 :]) for part in parts}) > 1:
        raise ValueError(f"the operands of Concat differ on an axis other than {axis}")
    shape = (*first[:index], sum(part.shape[index] for part in parts), *first[index + 1 :])
    result = _create_result(parts[0].dtype, shape, partial(MOVEMENT_KERNELS["Concat"], axis=axis), parts)
    if isinstance(result, _LazyTensor):
        result.concat_axis, result.parts = axis, parts
    return [result]


def _evaluate_movement(kernel: Kernel, operands: Operands) -> list[Tensor]:
    if (data := operands[0]) is None:
        raise ValueError("the first input is omitted")
    dry_run = _call_kernel(partial(kernel, np.empty(data.shape, _EMPTY_DTYPE)), operands[1:])
    if isinstance(dry_run, list):
        if (
            len(dry_run) > _MAX_RECOMPUTE_FACTOR or data.size <= Tensor.MAX_CACHED_ELEMENTS
        ):  # each lazy part would read the whole input
            return [Tensor.from_array(part.copy()) for part in _call_kernel(kernel, operands)]
        return [
            _create_result(data.dtype, part.shape, partial(_compute_output, kernel, index), operands)
            for index, part in enumerate(dry_run)
        ]
    if dry_run.dtype != _EMPTY_DTYPE:  # the kernel reads only the shape
        return [Tensor.from_array(dry_run)]
    return [_create_result(data.dtype, dry_run.shape, kernel, operands)]


def _compute_output(kernel: Kernel, index: int, *arrays: Array) -> Any:
    return kernel(*arrays)[index]


def _evaluate_elementwise(kernel: Kernel, operands: list[Tensor], is_cast: bool) -> list[Tensor] | None:
    dtypes = [helper.tensor_dtype_to_np_dtype(tensor.dtype) for tensor in operands]
    if not is_cast and not all(map(is_native_dtype, dtypes)):
        return None
    sample = kernel(*(np.ones(1, dtype) for dtype in dtypes))
    shape = np.broadcast_shapes(*(tensor.shape for tensor in operands))
    if is_cast and sample.dtype.kind in "iu" and dtypes[0].kind not in "biu":
        _call_kernel(kernel, operands)  # raises for out-of-range values, which must happen before the result is lazy
    return [_create_result(helper.np_dtype_to_tensor_dtype(sample.dtype), shape, kernel, operands)]


def _call_kernel(kernel: Kernel, operands: Operands) -> Any:
    arrays = [tensor.to_array() if tensor else None for tensor in operands]
    with np.errstate(all="ignore"):
        return kernel(*arrays)


class _LazyTensor(Tensor):
    """A large result that is computed whenever it is read, so that folding holds no weights in memory."""

    work: int  # the elements computed for one read, with those of lazy operands
    concat_axis: int | None = None  # for the result of a Concat
    parts: Sequence[Tensor] = ()  # the operands of that Concat


def _create_result(dtype: int, shape: tuple[int, ...], kernel: Kernel, operands: Operands) -> Tensor:
    def compute_array() -> Array:
        array = np.asarray(_call_kernel(kernel, operands), order="C")
        is_view = isinstance(array.base, np.ndarray) and array.base.nbytes > array.nbytes
        return array.copy() if is_view else array  # a view would keep its base array in memory

    lazy = _LazyTensor(dtype, shape, compute_array)
    lazy.work = lazy.size + sum(tensor.work for tensor in operands if isinstance(tensor, _LazyTensor))
    # Materialising the array ends a chain of lazy tensors, which bounds both recursion depth and repeated work.
    if lazy.size <= Tensor.MAX_CACHED_ELEMENTS or lazy.work > _MAX_RECOMPUTE_FACTOR * max(
        tensor.size for tensor in (lazy, *operands) if tensor
    ):
        return Tensor.from_array(compute_array())
    return lazy


def _evaluate_with_runtime(node: Node, opset: int) -> list[Tensor] | None:
    try:
        model, feeds = _build_single_node_model(node, opset)
        results = open_session(ORT_CPU, model, threads=1).run(feeds)
    except RunError, ValueError, TypeError:  # the last two for malformed attributes
        return None
    if not all(isinstance(result, np.ndarray) for result in results):  # a sequence, or an empty optional
        return None
    return [Tensor.from_array(result) for result in results]


def _build_single_node_model(node: Node, opset: int) -> tuple[bytes, dict[str, Array]]:
    """A model of `node` at `opset`, and its feeds. Embedding the operands instead would copy them three times."""
    node_copy = Node(node.op, list(node.inputs), dict(node.attrs), [Value() for _ in node.outputs])
    convert_to_opset(node_copy, opset)
    graph, feeds = Graph(), {}
    for index, value in enumerate(node_copy.inputs):
        if value and value.const:
            node_copy.inputs[index] = graph_input = Value(f"x{index}")
            graph_input.dtype, graph_input.shape = value.const.dtype, value.const.shape
            graph.inputs.append(graph_input)
            feeds[graph_input.name] = value.const.to_array()
    graph.set_outputs(graph.add(node_copy).outputs)
    graph.output_infos = [ValueInfoProto(name=f"y{value.index}") for value in graph.outputs]
    return to_proto(Model(graph, {"": opset}, ir_version=0, proto=ModelProto())).SerializeToString(), feeds
