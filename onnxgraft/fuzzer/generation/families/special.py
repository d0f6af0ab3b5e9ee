"""Recurrent, sampling, quantised and sequence operators."""

import numpy as np
from onnx import TensorProto

from onnxgraft.fuzzer.generation.families.common import draw_axis, get_min_rank, get_requested_shape, register_family
from onnxgraft.fuzzer.generation.node_builder import NodeBuilder
from onnxgraft.fuzzer.generation.solver import Shape

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_BLOCK_SIZE = 16  # the minimum for MatMulNBits


def _draw_positive_dims(builder: NodeBuilder, count: int) -> Shape:
    return tuple(max(1, size) for size in builder.solver.draw_shape(builder.choices, count))


@register_family("RNN GRU LSTM")
def _build_recurrent(builder: NodeBuilder) -> None:
    steps, batch, width = builder.add_input(0, _draw_positive_dims(builder, 3))
    builder.set_presence("hidden_size")
    hidden = builder.add_setting("hidden_size", _draw_positive_dims(builder, 1)[0])
    direction_count = 1 + (
        builder.add_setting("direction", builder.choices.choose("direction", ("forward", "reverse", "bidirectional")))
        == "bidirectional"
    )
    rows = _GATES[builder.op] * hidden
    shapes = {
        1: (direction_count, rows, width),
        2: (direction_count, rows, hidden),
        3: (direction_count, 2 * rows),
        7: (direction_count, 3 * hidden),
    }
    for position in (1, 2, 3, 5, 6, 7):
        builder.add_input(position, shapes.get(position, (direction_count, batch, hidden)))
    builder.add_setting(4, tuple(builder.choices.draw_integer("length", 1, steps) for _ in range(batch)))
    builder.add_setting("clip", 3.0)
    builder.add_setting("linear_before_reset", builder.choices.draw_index("reset", 2))


@register_family("GridSample")
def _build_grid_sample(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, _draw_positive_dims(builder, 4))
    builder.add_input(1, (shape[0], *_draw_positive_dims(builder, len(shape) - 2), len(shape) - 2))
    builder.add_setting("mode", builder.choices.choose("mode", ("linear", "nearest")))
    builder.add_setting("padding_mode", builder.choices.choose("padding", ("zeros", "border", "reflection")))
    builder.add_setting("align_corners", builder.choices.draw_index("corners", 2))


@register_family("RoiAlign")
def _build_roi_align(builder: NodeBuilder) -> None:
    builder.add_input(0, _draw_positive_dims(builder, 4))
    count = builder.add_input(1, (_draw_positive_dims(builder, 1)[0], 4), "bounded")[0]
    builder.add_setting(2, (0,) * count)


@register_family("NonMaxSuppression")
def _build_non_max_suppression(builder: NodeBuilder) -> None:
    batch, boxes, _ = builder.add_input(0, (*_draw_positive_dims(builder, 2), 4))
    builder.add_input(1, (batch, _draw_positive_dims(builder, 1)[0], boxes))
    for position, number in enumerate((3, 0.5, 0.0), 2):
        builder.add_setting(position, (number,))


@register_family("ReverseSequence")
def _build_reverse_sequence(builder: NodeBuilder) -> None:
    shape, time = (
        builder.add_input(0, get_requested_shape(builder, 2)),
        builder.add_setting("time_axis", builder.choices.draw_index("time", 2)),
    )
    builder.add_setting("batch_axis", 1 - time)
    builder.add_setting(
        1, tuple(builder.choices.draw_integer("length", 1, shape[time]) for _ in range(shape[1 - time]))
    )


@register_family("EyeLike Det")
def _build_matrix_op(builder: NodeBuilder) -> None:
    builder.add_input(
        0, _draw_positive_dims(builder, 1) * 2 if builder.op == "Det" else get_requested_shape(builder, rank=2)
    )


@register_family("RandomNormal RandomUniform RandomNormalLike RandomUniformLike")
def _build_random(builder: NodeBuilder) -> None:
    builder.add_input(0, builder.request.shape)
    for name, value in {"shape": get_requested_shape(builder, 1), "scale": 2.0, "low": -1.0, "high": 2.0}.items():
        builder.add_setting(name, value)


@register_family("QLinearMatMul QLinearConv QLinearAdd QLinearMul")
def _build_qlinear(builder: NodeBuilder) -> None:
    rows, inner, columns, length = _draw_positive_dims(builder, 4)
    requested = {"QLinearMatMul": (rows, inner), "QLinearConv": (rows, inner, length + 1)}.get(
        builder.op, builder.request.shape
    )
    shape = builder.add_input(0, requested)
    if builder.op == "QLinearConv":
        builder.add_input(
            8,
            builder.add_input(
                3, (columns, shape[1], *[builder.choices.draw_integer("kernel", 1, 2)] * (len(shape) - 2))
            )[:1],
        )
    else:
        builder.add_input(
            3, (shape[-1], columns) if builder.op == "QLinearMatMul" else builder.draw_broadcastable_shape(shape)
        )
    for position in (1, 2, 4, 5, 6, 7):
        builder.add_input(position, (), "positive" if position in (1, 4, 6) else "")


@register_family("MatMulNBits")
def _build_matmul_nbits(builder: NodeBuilder) -> None:
    columns, bits, block = (
        builder.add_setting("N", _draw_positive_dims(builder, 1)[0]),
        builder.add_setting("bits", 4),
        builder.add_setting("block_size", _BLOCK_SIZE),
    )
    inner = builder.add_setting("K", block * builder.choices.draw_integer("blocks", 1, 2))
    blocks = -(-inner // block)
    builder.add_input(0, (*_draw_positive_dims(builder, builder.choices.draw_integer("rank", 1, 2)), inner))
    builder.add_input(1, (columns, blocks, block * bits // 8))
    builder.add_input(2, (columns, blocks), "positive")
    builder.set_presence(3, False), builder.set_presence(4, False)
    builder.add_input(3, (columns, -(-blocks * bits // 8)))
    builder.add_input(5, (columns,))


@register_family("com.microsoft.Attention")
def _build_contrib_attention(builder: NodeBuilder) -> None:
    batch, rows, width = builder.add_input(0, _draw_positive_dims(builder, 3))
    heads = builder.add_setting("num_heads", builder.choices.draw_integer("heads", 1, 3))
    hidden = heads * _draw_positive_dims(builder, 1)[0]
    packed = builder.add_input(1, (width, sum(builder.add_setting("qkv_hidden_sizes", (hidden,) * 3, (hidden,) * 3))))[
        1
    ]
    builder.set_presence(2)
    builder.add_input(2, (packed,))
    builder.add_setting(3, np.ones((batch, rows), np.int32), dtype=TensorProto.INT32)
    builder.set_presence(4, False), builder.set_presence(6, False)
    builder.add_input(5, (batch, heads, rows, rows))
    builder.add_setting("scale", 0.5)


@register_family("SequenceConstruct")
def _build_sequence_construct(builder: NodeBuilder) -> None:
    shape = get_requested_shape(builder, 1)
    for position in builder.sort_by_freedom(range(len(builder.inputs))):
        shape = builder.add_input(position, shape)


@register_family("SplitToSequence")
def _build_split_to_sequence(builder: NodeBuilder) -> None:
    shape = builder.add_input(0, get_requested_shape(builder, max(1, get_min_rank(builder.get_fixed_setting("axis")))))
    size = shape[builder.add_setting("axis", draw_axis(builder, len(shape)))]
    split_size = builder.choices.draw_integer("cut", 1, size)
    builder.add_setting(
        1,
        (split_size, size - split_size)
        if builder.get_length(1) or builder.choices.draw_boolean("listed", 0.3)
        else split_size,
    )


@register_family("SequenceAt SequenceErase SequenceInsert")
def _build_sequence_access(builder: NodeBuilder) -> None:
    shape, is_insert = builder.add_input(0, get_requested_shape(builder, 1)), builder.op == "SequenceInsert"
    if is_insert:
        builder.add_input(1, shape)
    builder.add_setting(1 + is_insert, builder.choices.choose("position", (0, -1, 1, -2)))
