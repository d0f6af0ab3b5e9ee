"""Shapes of ONNX Runtime's com.microsoft operators."""

from functools import partial

from onnx import TensorProto

from onnxgraft.model.graph import Node
from onnxgraft.ops.shapes import operands
from onnxgraft.ops.shapes.operands import (
    PartialShape,
    Shape,
    broadcast_shapes,
    get_dtype,
    get_optional_input,
    get_shape,
    get_shape_of_rank,
    normalize_axis,
    replace_dim,
    require_proven,
)
from onnxgraft.ops.shapes.operators import arithmetic, network

shapes = partial(operands.shapes, domain="com.microsoft")
dtypes = partial(operands.dtypes, domain="com.microsoft")

shapes(
    """BiasAdd BiasGelu BiasSoftmax DequantizeLinear FastGelu Gelu GroupNorm MoE QMoE QLinearLeakyRelu QLinearSigmoid
    QLinearSoftmax QuantizeLinear QuickGelu RotaryEmbedding SkipGroupNorm Trilu"""
)(get_shape)
shapes("FusedConv")(network.infer_conv_shape)
shapes("FusedGemm")(arithmetic.infer_gemm_shape)
shapes("QGemm")(lambda node: arithmetic.infer_gemm_shape(node, 3))
shapes("DynamicQuantizeLSTM")(network.infer_recurrent_shape)
shapes("DynamicQuantizeMatMul MatMulIntegerToFloat")(
    lambda node: arithmetic.compute_matmul_shape(get_shape(node), get_shape(node, 1))
)
shapes("MatMulNBits")(lambda node: replace_dim(get_shape(node), -1, node.attrs["N"]))
shapes("BiasSplitGelu")(lambda node: replace_dim(get_shape(node), -1, get_shape(node)[-1] // 2))
shapes("QLinearAdd QLinearMul")(lambda node: broadcast_shapes(get_shape(node), get_shape(node, 3)))
shapes("SkipLayerNormalization SkipSimplifiedLayerNormalization")(
    lambda node: [get_shape(node), None, None, get_shape(node)]
)

dtypes("QuantizeLinear")(arithmetic.infer_quantized_dtype)
dtypes("DequantizeLinear")(lambda node: get_dtype(node, 1))
dtypes("MatMulIntegerToFloat GatherBlockQuantized")(lambda node: get_dtype(node, 2))
dtypes("MultiHeadAttention")(lambda node: [get_dtype(node)] * 3)
dtypes("QAttention")(lambda node: get_dtype(node, 3))
dtypes("QGemm")(
    lambda node: (
        get_dtype(node, 8) if get_optional_input(node, 8) else 0 if get_optional_input(node, 7) else TensorProto.FLOAT
    )
)
dtypes("EmbedLayerNormalization")(lambda node: [get_dtype(node, 2), TensorProto.INT32, get_dtype(node, 2)])
dtypes("GroupQueryAttention")(lambda node: [get_dtype(node), get_dtype(node, 3), get_dtype(node, 4)])
dtypes("SkipLayerNormalization SkipSimplifiedLayerNormalization")(lambda node: [get_dtype(node), 0, 0, get_dtype(node)])


@shapes("FusedMatMul")
def _infer_fused_matmul_shape(node: Node) -> Shape:
    def transpose_operand(dims: Shape, side: str) -> Shape:
        if node.attrs.get(f"transBatch{side}"):
            dims = (*dims[1:-1], dims[0], dims[-1])
        return arithmetic.transpose_last_two(dims, node.attrs.get(f"trans{side}"))

    return arithmetic.compute_matmul_shape(
        transpose_operand(get_shape(node), "A"), transpose_operand(get_shape(node, 1), "B")
    )


@shapes("GatherBlockQuantized")
def _infer_gather_block_quantized_shape(node: Node) -> Shape:
    dims = get_shape(node)
    axis = normalize_axis(node.attrs.get("gather_axis", 0), len(dims))
    if get_dtype(node) == TensorProto.UINT8:  # several elements are packed into a byte
        dims = (*dims[:-1], dims[-1] * (8 // node.attrs.get("bits", 4)))
    return dims[:axis] + get_shape(node, 1) + dims[axis + 1 :]


@shapes("EmbedLayerNormalization")
def _infer_embed_layer_normalization_shape(node: Node) -> list[PartialShape | None]:
    batch, length = get_shape_of_rank(node, 0, 2)
    output = (batch, length, get_shape(node, 2)[1])
    return [output, (batch,), output]


def _infer_present_shape(node: Node, index: int, axis: int) -> PartialShape | None:
    """A cache's new length depends on whether the caller shares its buffer with the old one."""
    past = get_optional_input(node, index)
    return replace_dim(past.shape, axis, None) if past and past.shape else None


@shapes("Attention QAttention")
def _infer_packed_attention_shape(node: Node) -> list[PartialShape | None]:
    sizes = node.attrs.get("qkv_hidden_sizes")
    output = replace_dim(get_shape_of_rank(node, 0, 3), 2, sizes[2] if sizes else get_shape(node, 1)[1] // 3)
    return [output, _infer_present_shape(node, 8 if node.op.endswith("QAttention") else 4, 3)]


@shapes("MultiHeadAttention")
def _infer_multi_head_attention_shape(node: Node) -> list[PartialShape | None]:
    query, heads = get_shape(node), node.attrs["num_heads"]
    if not get_optional_input(node, 2):  # keys and values are packed together, or with the query
        return [(*query[:2], query[2] if len(query) == 3 else query[2] * query[4])]
    key, value = (network.split_heads(get_shape(node, index), heads) for index in (1, 2))
    output = (*query[:2], get_shape(node, 2)[2] if len(get_shape(node, 2)) == 3 else value[1] * value[3])
    if get_optional_input(node, 8) or len(get_shape(node, 1)) == 4:
        return [output]
    total = key[2] + (get_shape(node, 6)[2] if get_optional_input(node, 6) else 0)
    return [output, replace_dim(key, 2, total), replace_dim(value, 2, total)]


@shapes("GroupQueryAttention")
def _infer_group_query_attention_shape(node: Node) -> list[PartialShape | None]:
    query, heads = get_shape(node), node.attrs["num_heads"]
    require_proven(len(query) == 3)
    if not get_optional_input(node, 1):  # packed with keys and values
        query = (*query[:2], query[2] // (heads + 2 * node.attrs["kv_num_heads"]) * heads)
    return [query, _infer_present_shape(node, 3, 2), _infer_present_shape(node, 4, 2)]
