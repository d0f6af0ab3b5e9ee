"""Shapes of convolutions, pools, normalisations, recurrent layers and attention."""

from onnx import TensorProto

from onnxgraft.model.dims import Dim, compute_min, get_bounds
from onnxgraft.model.graph import Node
from onnxgraft.ops.shapes.operands import (
    PartialShape,
    Shape,
    divide_ceil,
    dtypes,
    get_dtype,
    get_elements,
    get_input,
    get_optional_input,
    get_shape,
    get_shape_of_rank,
    multiply_dims,
    normalize_axis,
    replace_dim,
    require_proven,
    shapes,
)
from onnxgraft.ops.traits import CONVOLUTION_OPS, RECURRENT_OPS

dtypes("ConvInteger")(lambda node: TensorProto.INT32)
dtypes("QLinearConv")(lambda node: get_dtype(node, 7))
dtypes("MaxPool")(lambda node: [get_dtype(node), TensorProto.INT64])
dtypes("RMSNormalization")(lambda node: get_dtype(node, 1))
dtypes("BatchNormalization")(lambda node: [get_dtype(node), get_dtype(node, 3), get_dtype(node, 3)])
dtypes("LayerNormalization")(lambda node: [get_dtype(node), *[node.attrs.get("stash_type", TensorProto.FLOAT)] * 2])
dtypes("SimplifiedLayerNormalization")(
    lambda node: [get_dtype(node, 1), node.attrs.get("stash_type", TensorProto.FLOAT)]
)
dtypes("Attention")(lambda node: [get_dtype(node), get_dtype(node), get_dtype(node, 2), get_dtype(node)])
shapes("RMSNormalization SimplifiedLayerNormalization")(lambda node: [get_shape(node)])
shapes("BatchNormalization")(lambda node: [get_shape(node), get_shape(node)[1:2], get_shape(node)[1:2]])
shapes("GlobalAveragePool GlobalMaxPool GlobalLpPool")(
    lambda node: get_shape(node)[:2] + (1,) * (len(get_shape(node)) - 2)
)


@shapes("LayerNormalization")
def _infer_layer_normalization_shape(node: Node) -> list[PartialShape | None]:
    dims = get_shape(node)
    axis = normalize_axis(node.attrs.get("axis", -1), len(dims))
    statistics = dims[:axis] + (1,) * (len(dims) - axis)
    return [dims, statistics, statistics]


def _list_windows(node: Node, sizes: PartialShape, kernel: Shape) -> list[tuple[Dim | None, Dim, int, int, int]]:
    """The size, dilated kernel size, stride and two pads of each spatial axis."""
    count, get = len(kernel), node.attrs.get
    ones, zeros = (1,) * count, (0,) * (2 * count)
    pads = (get("auto_pad", "NOTSET") == "NOTSET" and get("pads")) or zeros
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, get("dilations") or ones, strict=True)]
    return list(zip(sizes, spans, get("strides") or ones, pads[:count], pads[count:], strict=True))


def _has_same_padding(node: Node) -> bool:
    return node.attrs.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _compute_spatial_dims(node: Node, sizes: PartialShape, kernel: Shape, pooling: bool = False) -> PartialShape:
    dims: list[Dim | None] = []
    for size, span, stride, before, after in _list_windows(node, sizes, kernel):
        span_limit = None if size is None else size + (before + after - span)
        if size is not None and _has_same_padding(node):
            dims.append(divide_ceil(size, stride))
        elif size is None or span_limit is None or (isinstance(span_limit, int) and span_limit < 0):
            dims.append(None)
        elif pooling and stride > 1 and get_bounds(span_limit)[0] < 0 and get_bounds(before + after - span)[0] < -1:
            dims.append(None)  # an axis shorter than the window gives 0 by the specification and 1 in ONNX Runtime
        elif node.attrs.get("ceil_mode"):  # no window starts in the padding at the end
            count, starts = divide_ceil(span_limit, stride) + 1, divide_ceil(size + before, stride)
            # Before opset 22 ONNX's inference counts that window, and its checker rejects any other annotation.
            is_disputed = isinstance(count, int) and isinstance(starts, int) and starts < count
            dims.append(None if is_disputed else compute_min(count, starts))
        else:
            dims.append(span_limit // stride + 1)
    return tuple(dims)


@shapes(CONVOLUTION_OPS)
def infer_conv_shape(node: Node) -> PartialShape:
    weights = get_shape(node, 3 if node.op == "QLinearConv" else 1)
    dims = get_shape_of_rank(node, 0, len(weights))
    return (dims[0], weights[0], *_compute_spatial_dims(node, dims[2:], weights[2:]))


@shapes("MaxPool AveragePool LpPool")
def _infer_pool_shape(node: Node) -> PartialShape:
    get, kernel = node.attrs.get, node.attrs["kernel_shape"]
    dims = get_shape_of_rank(node, 0, len(kernel) + 2)
    dilated = any(dilation != 1 for dilation in get("dilations", ()))
    if get("auto_pad", "NOTSET") != "NOTSET" and (get("ceil_mode") or dilated):  # runtimes disagree
        return dims[:2] + (None,) * len(kernel)
    return dims[:2] + _compute_spatial_dims(node, dims[2:], kernel, pooling=True)


@shapes("ConvTranspose")
def _infer_conv_transpose_shape(node: Node) -> PartialShape:
    weights, get = get_shape(node, 1), node.attrs.get
    dims, count = get_shape_of_rank(node, 0, len(weights)), len(weights) - 2
    result = [dims[0], weights[1] * get("group", 1)]
    if get("output_shape"):
        return (*result, *node.attrs["output_shape"][-count:])
    extras = get("output_padding") or (0,) * count
    for (size, span, stride, before, after), extra in zip(
        _list_windows(node, dims[2:], weights[2:]), extras, strict=True
    ):
        if _has_same_padding(node):  # runtimes disagree where that takes negative pads or output padding
            result.append(
                multiply_dims((size, stride)) if isinstance(span, int) and span >= stride and not extra else None
            )
        else:
            result.append(None if size is None else (size - 1) * stride + span + extra - before - after)
    return tuple(result)


@shapes(RECURRENT_OPS)
def infer_recurrent_shape(node: Node) -> list[PartialShape | None]:
    first, second, _ = get_shape_of_rank(node, 0, 3)
    directions = 2 if node.attrs.get("direction") == "bidirectional" else 1
    hidden = node.attrs.get("hidden_size") or get_shape(node, 2)[-1]
    if node.attrs.get("layout"):
        return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
    return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]


@shapes("STFT")
def _infer_stft_shape(node: Node) -> PartialShape:
    batch, length = get_shape_of_rank(node, 0, 3)[:2]
    (step,), (frame,) = (
        get_elements(node, 1),
        get_elements(node, 3) if get_optional_input(node, 3) else get_shape(node, 2),
    )
    if frame is None:
        return batch, None, None, 2
    frames = None if length is None or step is None else (length - frame) // step + 1
    return batch, frames, frame // 2 + 1 if node.attrs.get("onesided", 1) else frame, 2


def split_heads(dims: Shape, heads: int) -> Shape:
    """(batch, heads, length, head size), from that or from (batch, length, heads * head size)."""
    require_proven(len(dims) in (3, 4))
    return dims if len(dims) == 4 else (dims[0], heads, dims[1], dims[2] // heads)


@shapes("Attention")
def _infer_attention_shape(node: Node) -> list[PartialShape | None]:
    batch, heads, length, _ = split_heads(get_shape(node), node.attrs.get("q_num_heads", 0))
    key, value = (split_heads(get_shape(node, index), node.attrs.get("kv_num_heads", 0)) for index in (1, 2))
    total: Dim | None = key[2]
    if get_optional_input(node, 4):
        past = get_input(node, 4).shape
        total = None if past is None else past[2] + key[2]
    output = (batch, heads, length, value[3]) if len(get_shape(node)) == 4 else (batch, length, heads * value[3])
    return [output, replace_dim(key, 2, total), replace_dim(value, 2, total), (batch, heads, length, total)]
