"""Shapes of elementwise operators, reductions and matrix multiplications."""

from functools import reduce

from onnx import TensorProto

from onnxgraft.model.dims import Dim, broadcast_dims
from onnxgraft.model.graph import Node
from onnxgraft.ops.shapes.operands import (
    PartialShape,
    Shape,
    broadcast_shapes,
    dtypes,
    get_content,
    get_dtype,
    get_input,
    get_integers,
    get_optional_input,
    get_shape,
    get_shape_of_rank,
    normalize_axis,
    replace_dim,
    require_proven,
    shapes,
)
from onnxgraft.ops.traits import (
    BINARY_OPS,
    COMPARISON_OPS,
    MATMUL_OPS,
    REDUCTION_OPS,
    VARIADIC_OPS,
    parse_einsum_labels,
)

shapes(
    """Abs Acos Acosh Asin Asinh Atan Atanh Bernoulli BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh CumProd CumSum
    DequantizeLinear Dropout Elu Erf Exp Expm1 Floor Gelu GroupNormalization HardSigmoid HardSwish Hardmax Hardmax@1
    Hardmax@11 Identity InstanceNormalization IsInf IsNaN LRN LeakyRelu Log Log1p LogCumSumExp LogSoftmax
    LogSoftmax@1 LogSoftmax@11 LpNormalization MeanVarianceNormalization Mish Neg Not QuantizeLinear RandomNormalLike
    RandomUniformLike Reciprocal Relu ReverseSequence RotaryEmbedding Round ScatterElements ScatterND Selu Shrink
    Sigmoid Sign Sin Sinh Softmax Softmax@1 Softmax@11 Softplus Softsign Sqrt Swish Tan Tanh TensorScatter
    ThresholdedRelu Trilu"""
)(get_shape)

dtypes((*COMPARISON_OPS, "IsInf", "IsNaN"))(lambda node: TensorProto.BOOL)
dtypes("ArgMax ArgMin")(lambda node: TensorProto.INT64)
dtypes("MatMulInteger")(lambda node: TensorProto.INT32)
dtypes("Cast")(lambda node: node.attrs["to"])
dtypes("CastLike")(lambda node: get_dtype(node, 1))
dtypes("Where")(lambda node: get_dtype(node, 1) or get_dtype(node, 2))
dtypes("Add Sub Mul Div MatMul Gemm Conv Concat")(lambda node: get_dtype(node) or get_dtype(node, 1))
dtypes("QLinearMatMul")(lambda node: get_dtype(node, 7))
dtypes("Dropout")(lambda node: [get_dtype(node), TensorProto.BOOL])
dtypes("TopK")(lambda node: [get_dtype(node), TensorProto.INT64])
dtypes("Bernoulli RandomNormalLike RandomUniformLike")(lambda node: node.attrs.get("dtype") or get_dtype(node))
dtypes("DequantizeLinear")(lambda node: node.attrs.get("output_dtype") or get_dtype(node, 1))
dtypes("DynamicQuantizeLinear")(lambda node: [TensorProto.UINT8, TensorProto.FLOAT, TensorProto.UINT8])
shapes("DynamicQuantizeLinear")(lambda node: [get_shape(node), (), ()])


@dtypes("QuantizeLinear")
def infer_quantized_dtype(node: Node) -> int:
    return get_dtype(node, 2) if get_optional_input(node, 2) else node.attrs.get("output_dtype") or TensorProto.UINT8


@shapes(BINARY_OPS)
def _infer_binary_shape(node: Node) -> Shape:
    return broadcast_shapes(get_shape(node), get_shape(node, 1))


@shapes((*VARIADIC_OPS, "Where"))
def _infer_variadic_shape(node: Node) -> Shape:
    return reduce(broadcast_shapes, [get_shape(node, index) for index in range(len(node.inputs))])


def _reduce_shape(node: Node, axes: tuple[int, ...]) -> Shape:
    dims = get_shape(node)
    reduced_axes = {normalize_axis(axis, len(dims)) for axis in axes}
    if node.attrs.get("keepdims", 1):
        return tuple(1 if axis in reduced_axes else dim for axis, dim in enumerate(dims))
    return tuple(dim for axis, dim in enumerate(dims) if axis not in reduced_axes)


shapes("ArgMax ArgMin")(lambda node: _reduce_shape(node, (node.attrs.get("axis", 0),)))


@shapes(REDUCTION_OPS)
def _infer_reduce_shape(node: Node) -> PartialShape:
    require_proven("axes" not in node.attrs)
    keepdims = node.attrs.get("keepdims", 1)
    axes = get_optional_input(node, 1)
    if axes and keepdims and get_content(axes) is None:
        return tuple(1 if dim == 1 else None for dim in get_shape(node))
    if static_axes := get_integers(node, 1):
        return _reduce_shape(node, static_axes)
    if node.attrs.get("noop_with_empty_axes"):
        return get_shape(node)
    return (1,) * len(get_shape(node)) if keepdims else ()


@shapes("TopK")
def _infer_top_k_shape(node: Node) -> PartialShape:
    (count,) = get_content(get_input(node, 1)) or (None,)
    return replace_dim(get_shape(node), node.attrs.get("axis", -1), count)


def transpose_last_two(dims: Shape, flag: object) -> Shape:
    return dims[:-2] + dims[-2:][::-1] if flag else dims


def compute_matmul_shape(a: Shape, b: Shape) -> Shape:
    require_proven(a and b)
    columns = b[-1:] if len(b) > 1 else ()
    return broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + columns


shapes(MATMUL_OPS)(lambda node: compute_matmul_shape(get_shape(node), get_shape(node, 1)))
shapes("QLinearMatMul")(lambda node: compute_matmul_shape(get_shape(node), get_shape(node, 3)))


def infer_gemm_shape(node: Node, second: int = 1) -> PartialShape:
    a, (rows, columns) = get_shape(node), get_shape_of_rank(node, second, 2)
    return *transpose_last_two(a, node.attrs.get("transA"))[:-1], rows if node.attrs.get("transB") else columns


shapes("Gemm")(infer_gemm_shape)


@shapes("Einsum")
def _infer_einsum_shape(node: Node) -> Shape:
    operands = [get_shape(node, index) for index in range(len(node.inputs))]
    *terms, result = parse_einsum_labels(str(node.attrs["equation"]), [*map(len, operands)])
    dims_by_label: dict[int, Dim] = {}
    for term, dims in zip(terms, operands, strict=True):
        for label, dim in zip(term, dims, strict=True):
            dims_by_label[label] = broadcast_dims(dims_by_label.get(label, 1), dim)
    return tuple(dims_by_label[label] for label in result)
