"""Find the values that carry rounding errors and the discontinuous operators that consume them."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnxgraft.equivalence.compare import HALF_MASK_MAGNITUDE, MASK_MAGNITUDE
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor

_FLOATS = (TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)  # finest first
_DEEP_OPERATION_COUNT = 100  # above this many rounding operations, errors accumulate measurably


def _parse_ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


_ARITHMETIC_OPS = _parse_ops(
    "Add Sub Mul Div Pow Sum Mean Sqrt Reciprocal Exp Log Erf Tanh Sigmoid Softplus Gelu Sin Cos Softmax LogSoftmax"
    " MatMul Gemm Einsum Conv ConvTranspose ReduceSum ReduceMean ReduceL2 CumSum AveragePool GlobalAveragePool Resize"
    " LayerNormalization BatchNormalization InstanceNormalization GroupNormalization RMSNormalization LSTM GRU RNN"
    " SimplifiedLayerNormalization SkipLayerNormalization Attention MultiHeadAttention GroupQueryAttention"
)
_DISCRETE_OUTPUT_OPS = _parse_ops(  # discontinuous, with an exact output
    "Round Floor Ceil Sign ArgMax ArgMin Hardmax QuantizeLinear DynamicQuantizeLinear NonMaxSuppression Multinomial"
    " Bernoulli Binarizer"
)
_COMPARISON_OPS = _parse_ops("Less LessOrEqual Greater GreaterOrEqual Equal NonZero")
_DISCONTINUOUS_FLOAT_OPS = _parse_ops(  # discontinuous, with an inexact float output
    "TopK Mod ThresholdedRelu Shrink DynamicQuantizeMatMul DynamicQuantizeLSTM MatMulNBits TreeEnsembleRegressor"
    " TreeEnsemble"
)
_VALUE_INDEPENDENT_OPS = _parse_ops("Shape Size IsNaN IsInf EyeLike ConstantOfShape ZipMap")
_MULTI_OUTPUT_OPS = _parse_ops("Split LSTM GRU RNN If Loop Scan")  # of other operators, only the first output counts


@dataclass
class RoundingAnalysis:
    inexact: dict[Value, int]  # the float values that carry rounding errors, with their types
    discontinuities: list[Node]  # the nodes whose output is discontinuous in those values
    precision: np.dtype[np.generic] | None  # the coarsest type that the model computes in
    operation_count: int  # how many nodes round

    @property
    def is_deep(self) -> bool:
        return self.operation_count > _DEEP_OPERATION_COUNT


def trace_rounding(model: Model) -> RoundingAnalysis:
    inexact = {
        value: dtype
        for value in model.graph.inputs
        if value.declared and (dtype := value.declared.type.tensor_type.elem_type) in _FLOATS
    }
    compute_dtypes: list[int] = []
    discontinuities = _trace_graph(model.graph, inexact, compute_dtypes)
    precision = NUMPY_TYPES[max(compute_dtypes, key=_FLOATS.index)] if compute_dtypes else None
    return RoundingAnalysis(inexact, discontinuities, precision, len(compute_dtypes))


def _trace_graph(graph: Graph, inexact: dict[Value, int], compute_dtypes: list[int]) -> list[Node]:
    discontinuities = []
    for node in graph.nodes:
        op = node.op.rpartition(".")[2]
        if op in _VALUE_INDEPENDENT_OPS or not node.outputs:
            continue
        dtype = _get_operand_dtype(node, inexact)
        for subgraph in node.list_subgraphs():
            inexact.update(dict.fromkeys(subgraph.inputs[2 if op == "Loop" else 0 :], dtype) if dtype else {})
            discontinuities += [node] * bool(_trace_graph(subgraph, inexact, compute_dtypes))
            dtype = next((inexact[value] for value in subgraph.outputs if value in inexact), dtype)
        if op.startswith("Random"):
            dtype = node.attrs.get("dtype", dtype or TensorProto.FLOAT)
        if dtype not in _FLOATS:
            continue
        if op in _ARITHMETIC_OPS:
            compute_dtypes.append(dtype)
        target = node.attrs.get("to") if op == "Cast" else dtype
        if target not in _FLOATS or op in _DISCRETE_OUTPUT_OPS or op in _COMPARISON_OPS or op.endswith("Classifier"):
            discontinuities.append(node)
            if op == "DynamicQuantizeLinear":
                inexact.update(dict.fromkeys(node.outputs[1:2], dtype))
        elif not op.startswith("QLinear"):
            if op in _DISCONTINUOUS_FLOAT_OPS or (
                NUMPY_TYPES[target].itemsize < 4 and _is_only_widened(node.outputs[0], op)
            ):
                discontinuities.append(node)
            inexact.update(dict.fromkeys(node.outputs if op in _MULTI_OUTPUT_OPS else node.outputs[:1], target))
    return discontinuities


def _is_only_widened(value: Value, op: str) -> bool:
    """Whether `op` is a Cast whose output `value` is only cast again: a round trip through 16 bits quantises."""
    return op == "Cast" and bool(value.uses) and all(consumer.op == "Cast" for consumer in value.uses)


def _get_operand_dtype(node: Node, inexact: dict[Value, int]) -> int:
    """Return the dtype of the first inexact input of `node`, or 0. Weights count as inexact; scalars do not."""
    operands = node.inputs[:1] if node.op in ("Resize", "Upsample", "Pow") else node.inputs
    for value in operands:
        if value in inexact:
            return inexact[value]
        if value and value.const and value.dtype in _FLOATS and (value.const.size > 1 or "Dequantize" in node.op):
            return value.dtype
    return 0


def add_jitter(model: Model) -> None:
    """Perturb each float input and arithmetic result of `model` by a few ulps, differently in each run."""
    graph = model.graph
    for index, (value, dtype) in enumerate(trace_rounding(model).inexact.items()):
        producer = value.producer
        if value in graph.inputs if producer is None else producer.graph is graph and _is_arithmetic(producer):
            _perturb_value(graph, value, dtype, seed=1009 + 7919 * index)
    model.opsets.setdefault("", 13)


def _is_arithmetic(node: Node) -> bool:
    return node.op.rpartition(".")[2] in _ARITHMETIC_OPS


def _perturb_value(graph: Graph, value: Value, dtype: int, seed: int) -> None:
    def add_node(op: str, *inputs: Value, **attrs: object) -> Value:
        return graph.add(Node(op, [*inputs], attrs, [Value()])).outputs[0]

    if value.producer is None and value in graph.outputs:
        return
    jittered = Value()
    graph.replace(value, jittered)
    wide_dtype = TensorProto.DOUBLE if dtype == TensorProto.DOUBLE else TensorProto.FLOAT
    amplitude = float(ml_dtypes.finfo(NUMPY_TYPES[dtype]).eps) * (8 if dtype == wide_dtype else 0.5)
    # Mask values absorb their addends, so they stay unperturbed.
    limit = Value(
        const=Tensor.from_array(np.array(MASK_MAGNITUDE if dtype == wide_dtype else HALF_MASK_MAGNITUDE, np.float32))
    )
    as_float32 = add_node("Cast", value, to=TensorProto.FLOAT)
    is_not_mask = add_node("Cast", add_node("Less", add_node("Abs", as_float32), limit), to=wide_dtype)
    noise = add_node(
        "Mul", is_not_mask, add_node("RandomUniformLike", is_not_mask, low=-amplitude, high=amplitude, seed=float(seed))
    )
    factor = add_node("Add", noise, Value(const=Tensor.from_array(np.ones((), NUMPY_TYPES[wide_dtype]))))
    graph.add(
        Node("Cast", [add_node("Mul", add_node("Cast", value, to=wide_dtype), factor)], {"to": dtype}, [jittered])
    )
