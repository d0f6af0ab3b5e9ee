"""Random one-operator models. They share nothing with the samples from which `targets probe` builds a profile."""

import random
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxgraft.runtimes import ORT_CPU, RunError, open_session

GENERATORS = {}  # by operator: a function from a Builder to the inputs and the attributes


class Builder(random.Random):
    """Draws the operands of one node, and collects the feeds and initializers."""

    def __init__(self, seed):
        super().__init__(seed)
        self.feeds, self.constants, self.output_count = {}, {}, 1
        self.floating = self.choices([np.float32, np.float16], [5, 1])[0]
        self.numeric = self.choices([self.floating, np.int32, np.int64], [6, 1, 1])[0]

    def draw_shape(self, min_rank=1, max_rank=6):
        ranks = range(min_rank, max_rank + 1)
        return [self.randint(2, 5) for _ in range(self.choices(ranks, [(1, 2, 4, 4, 6, 3, 1)[r] for r in ranks])[0])]

    def draw_axis(self, shape):
        return self.choice([-1, self.randrange(len(shape))])

    def draw_flag(self, probability=0.5):
        return int(self.random() < probability)

    def add_input(self, shape, dtype=None, constant_probability=0.0):
        array = np.ones(shape, dtype or self.floating)
        return self.add_operand(array if array.dtype == bool else array * 2, constant_probability)

    def add_weight(self, shape):
        return self.add_input(shape, constant_probability=0.85)

    def add_integers(self, values):
        return self.add_operand(np.array(values, np.int64), 1.0)

    def add_operand(self, array, constant_probability):
        name = f"v{len(self.feeds) + len(self.constants)}"
        (self.constants if self.draw_flag(constant_probability) else self.feeds)[name] = np.asarray(array)
        return name


def register_generator(ops):
    return lambda generator: GENERATORS.update(dict.fromkeys(ops.split(), generator))


@register_generator("""Relu Sigmoid Tanh Exp Log Sqrt Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Floor Ceil Round
    Reciprocal Softplus Softsign HardSwish Mish Selu IsNaN IsInf""")
def draw_floating_unary(builder, op):
    return [builder.add_input(builder.draw_shape())], {}


@register_generator("Abs Neg Sign")
def draw_numeric_unary(builder, op):
    return [builder.add_input(builder.draw_shape(), builder.numeric)], {}


@register_generator("LeakyRelu Elu HardSigmoid ThresholdedRelu Celu")
def draw_activation(builder, op):
    return [builder.add_input(builder.draw_shape())], {"alpha": builder.choice([0.1, 0.2, 1.0])}


@register_generator("Gelu")
def draw_gelu(builder, op):
    return [builder.add_input(builder.draw_shape())], {"approximate": builder.choice(["none", "tanh"])}


@register_generator(
    "Add Sub Mul Div Pow Max Min Sum Mean Mod Equal Less Greater LessOrEqual GreaterOrEqual PRelu And Or Xor"
)
def draw_binary(builder, op):
    shape, dtype = builder.draw_shape(), bool if op in ("And", "Or", "Xor") else builder.numeric
    return [builder.add_input(shape, dtype), builder.add_input(shape[builder.randint(0, len(shape)) :], dtype, 0.5)], {}


@register_generator("Not")
def draw_not(builder, op):
    return [builder.add_input(builder.draw_shape(), bool)], {}


@register_generator("Where")
def draw_where(builder, op):
    shape = builder.draw_shape()
    return [
        builder.add_input(shape, bool),
        builder.add_input(shape, builder.numeric),
        builder.add_input([], builder.numeric, 0.7),
    ], {}


@register_generator("Clip")
def draw_clip(builder, op):
    return [
        builder.add_input(builder.draw_shape()),
        *(builder.add_weight([]) for _ in range(builder.randint(1, 2))),
    ], {}


@register_generator("Cast")
def draw_cast(builder, op):
    source, result = builder.sample([np.float32, np.float16, np.int32, np.int64, np.uint8, np.bool_], 2)
    return [builder.add_input(builder.draw_shape(), source)], {"to": helper.np_dtype_to_tensor_dtype(np.dtype(result))}


@register_generator("Softmax LogSoftmax Hardmax Flatten")
def draw_with_axis(builder, op):
    shape = builder.draw_shape()
    return [builder.add_input(shape)], {"axis": builder.draw_axis(shape)}


@register_generator("ArgMax ArgMin")
def draw_arg_reduction(builder, op):
    shape = builder.draw_shape()
    attributes = {
        "axis": builder.draw_axis(shape),
        "keepdims": builder.draw_flag(),
        "select_last_index": builder.draw_flag(0.2),
    }
    return [builder.add_input(shape)], attributes


@register_generator(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSumExp ReduceSumSquare"
)
def draw_reduction(builder, op):
    shape = builder.draw_shape()
    axes = builder.sample(range(len(shape)), builder.randint(1, min(2, len(shape))))
    return [builder.add_input(shape, builder.numeric), builder.add_integers(axes)], {"keepdims": builder.draw_flag()}


@register_generator("CumSum")
def draw_cumulative_sum(builder, op):
    shape = builder.draw_shape()
    attributes = {"exclusive": builder.draw_flag(0.2), "reverse": builder.draw_flag(0.2)}
    return [builder.add_input(shape, builder.numeric), builder.add_integers(builder.draw_axis(shape))], attributes


@register_generator("TopK")
def draw_top_k(builder, op):
    shape, builder.output_count = builder.draw_shape(), 2
    return [builder.add_input(shape), builder.add_integers([2])], {
        "axis": builder.draw_axis(shape),
        "largest": builder.draw_flag(0.8),
    }


@register_generator("MatMul")
def draw_matmul(builder, op):
    shape = builder.draw_shape(2)
    batch = shape[:-2] * builder.draw_flag()
    return [builder.add_input(shape), builder.add_input([*batch, shape[-1], 3], constant_probability=0.5)], {}


@register_generator("Gemm")
def draw_gemm(builder, op):
    (m, k, n), flip_a, flip_b = builder.draw_shape(3, 3), builder.draw_flag(0.2), builder.draw_flag()
    inputs = [builder.add_input([k, m] if flip_a else [m, k]), builder.add_weight([n, k] if flip_b else [k, n])]
    inputs += [builder.add_weight(builder.choice([[n], [n], [1, n], [m, n]]))] if builder.draw_flag(0.7) else []
    return inputs, {"transA": flip_a, "transB": flip_b, "alpha": builder.choice([1.0, 1.0, 1.0, 0.125])}


@register_generator("Einsum")
def draw_einsum(builder, op):
    equation = builder.choice(
        ["ij,jk->ik", "bij,bjk->bik", "bhid,bhjd->bhij", "bhij,bhjd->bhid", "bi,bi->b", "ijk->kji"]
    )
    dims = {letter: builder.randint(2, 5) for letter in "bhijkd"}
    terms = equation.partition("->")[0].split(",")
    return [builder.add_input([dims[letter] for letter in term]) for term in terms], {"equation": equation}


def draw_window(builder):
    count = builder.choices([1, 2, 3], [2, 5, 1])[0]
    attributes = {"kernel_shape": [builder.randint(2, 3)] * count, "strides": [builder.randint(1, 2)] * count}
    attributes |= {"pads": [1] * 2 * count} if builder.draw_flag() else {}
    attributes |= {"dilations": [2] * count} if builder.draw_flag(0.2) else {}
    return [builder.randint(1, 2), 4, *(builder.randint(7, 9) for _ in range(count))], attributes


@register_generator("Conv ConvTranspose")
def draw_convolution(builder, op):
    (shape, attributes), group = draw_window(builder), builder.choice([1, 1, 2, 4])
    inputs = [builder.add_input(shape), builder.add_weight([4, 4 // group, *attributes["kernel_shape"]])]
    return inputs + ([builder.add_weight([4])] if builder.draw_flag() else []), attributes | {"group": group}


@register_generator("MaxPool AveragePool LpPool")
def draw_pool(builder, op):
    shape, attributes = draw_window(builder)
    attributes |= {"count_include_pad": builder.draw_flag()} if op == "AveragePool" else {}
    return [builder.add_input(shape)], attributes | {"ceil_mode": builder.draw_flag(0.2)}


@register_generator("GlobalAveragePool GlobalMaxPool")
def draw_global_pool(builder, op):
    return [builder.add_input(builder.draw_shape(3, 5))], {}


@register_generator("BatchNormalization InstanceNormalization GroupNormalization")
def draw_channel_norm(builder, op):
    shape = builder.draw_shape(3, 5)
    weights = [builder.add_input([4], constant_probability=0.95) for _ in range(4 if op.startswith("Batch") else 2)]
    return [builder.add_input([shape[0], 4, *shape[2:]]), *weights], {"num_groups": 2} if op.startswith("Group") else {}


@register_generator("LayerNormalization RMSNormalization")
def draw_layer_norm(builder, op):
    shape, axis = builder.draw_shape(2), builder.choice([-1, -1, -2])
    weights = [builder.add_weight(shape[axis:]) for _ in range(builder.randint(1, 2) if op.startswith("Layer") else 1)]
    return [builder.add_input(shape), *weights], {"axis": axis, "epsilon": builder.choice([1e-5, 1e-6, 1e-12])}


@register_generator("LpNormalization")
def draw_lp_norm(builder, op):
    shape = builder.draw_shape(2)
    return [builder.add_input(shape)], {"axis": builder.draw_axis(shape), "p": builder.choice([1, 2, 2])}


@register_generator("Attention")
def draw_attention(builder, op):
    batch, length, past = builder.draw_shape(3, 3)
    key_shape = [batch, builder.choice([2, 4]), past, 8]
    inputs = [builder.add_input([batch, 4, length, 8]), builder.add_input(key_shape), builder.add_input(key_shape)]
    inputs += (
        [builder.add_input([length, past], builder.choice([bool, builder.floating]))] if builder.draw_flag() else []
    )
    return inputs, {"is_causal": builder.draw_flag(0.3)}


@register_generator("RotaryEmbedding")
def draw_rotary_embedding(builder, op):
    batch, heads, length = builder.draw_shape(3, 3)
    tables = [builder.add_weight([batch, length, 4]) for _ in range(2)]
    return [builder.add_input([batch, heads, length, 8]), *tables], {"interleaved": builder.draw_flag()}


@register_generator("LSTM GRU RNN")
def draw_recurrent(builder, op):
    (length, batch, width), count = builder.draw_shape(3, 3), builder.randint(1, 2)
    rows = {"LSTM": 16, "GRU": 12, "RNN": 4}[op]
    weights = [builder.add_input([count, rows, columns], constant_probability=1) for columns in (width, 4)]
    direction = "bidirectional" if count == 2 else "forward"
    return [builder.add_input([length, batch, width]), *weights], {"hidden_size": 4, "direction": direction}


@register_generator("Transpose")
def draw_transpose(builder, op):
    shape = builder.draw_shape(2)
    perm = builder.sample(range(len(shape)), len(shape))
    return [builder.add_input(shape, builder.numeric)], {"perm": perm[::-1] if perm == sorted(perm) else perm}


@register_generator("Reshape Unsqueeze Expand Tile")
def draw_reshape(builder, op):
    shape = builder.draw_shape()
    operand = {"Reshape": [-1, 1, shape[-1]], "Unsqueeze": [0], "Expand": [2, *shape], "Tile": [2] * len(shape)}[op]
    return [builder.add_input(shape, builder.numeric), builder.add_integers(operand)], {}


@register_generator("Concat")
def draw_concat(builder, op):
    shape = builder.draw_shape()
    return [builder.add_input(shape, builder.numeric) for _ in range(builder.randint(2, 4))], {
        "axis": builder.draw_axis(shape)
    }


@register_generator("Split")
def draw_split(builder, op):
    shape, builder.output_count = builder.draw_shape(), 2
    axis = builder.draw_axis(shape)
    return [builder.add_input(shape, builder.numeric), builder.add_integers([1, shape[axis] - 1])], {"axis": axis}


@register_generator("Slice")
def draw_slice(builder, op):
    shape = builder.draw_shape()
    start, stop, step = builder.choice([(1, 9, 1), (0, -1, 1), (0, 9, 2), (-1, -9, -1)])
    bounds = [builder.add_integers([bound]) for bound in (start, stop, builder.draw_axis(shape), step)]
    return [builder.add_input(shape, builder.numeric), *bounds], {}


@register_generator("Pad")
def draw_pad(builder, op):
    shape = builder.draw_shape(2)
    pads = ([0] * (len(shape) - 2) + [builder.randint(0, 1), 1]) * 2
    return [builder.add_input(shape), builder.add_integers(pads)], {
        "mode": builder.choice(["constant", "reflect", "edge", "wrap"])
    }


@register_generator("Gather GatherElements ScatterElements")
def draw_indexing(builder, op):
    shape = builder.draw_shape(1, 5)
    index_shape = builder.draw_shape(0, 2) if op == "Gather" else shape
    indices = builder.add_operand(np.full(index_shape, builder.choice([0, 1, -1]), np.int64), 0.6)
    updates = [builder.add_input(shape, builder.numeric)] if op == "ScatterElements" else []
    return [builder.add_input(shape, builder.numeric), indices, *updates], {"axis": builder.draw_axis(shape)}


@register_generator("GatherND ScatterND")
def draw_nd_indexing(builder, op):
    shape = builder.draw_shape(2, 5)
    updates = [builder.add_input([2, *shape[1:]])] if op == "ScatterND" else []
    return [builder.add_input(shape), builder.add_operand(np.array([[0], [1]], np.int64), 0.6), *updates], {}


@register_generator("Resize")
def draw_resize(builder, op):
    shape = builder.draw_shape(3, 5)
    scales = builder.add_operand(np.array([1, 1] + [builder.choice([2, 3])] * (len(shape) - 2), np.float32), 1.0)
    attributes = {
        "mode": builder.choice(["nearest", "nearest", "linear", "linear", "cubic"]),
        "coordinate_transformation_mode": builder.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
        "nearest_mode": builder.choice(["floor", "round_prefer_floor"]),
    }
    return [builder.add_input(shape), "", scales], attributes


@register_generator("GridSample")
def draw_grid_sample(builder, op):
    shape = builder.draw_shape(4, 4)
    attributes = {
        "mode": builder.choice(["linear", "nearest", "cubic"]),
        "padding_mode": builder.choice(["zeros", "border"]),
    }
    return [builder.add_input(shape), builder.add_input([shape[0], 3, 3, 2])], attributes | {
        "align_corners": builder.draw_flag()
    }


@register_generator("DepthToSpace SpaceToDepth")
def draw_block_rearrangement(builder, op):
    return [builder.add_input([builder.randint(1, 2), 8, 4, 6])], {"blocksize": 2}


@register_generator("Trilu NonZero")
def draw_masking(builder, op):
    return [builder.add_input(builder.draw_shape(2))], {}


def build_model(op: str, seed: str) -> tuple[onnx.ModelProto, dict]:
    builder = Builder(seed)
    input_names, attributes = GENERATORS[op](builder, op)
    output_names = [f"y{index}" for index in range(builder.output_count)]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in builder.feeds.items()
    ]
    graph = helper.make_graph(
        [helper.make_node(op, input_names, output_names, **attributes)],
        seed,
        inputs,
        [onnx.ValueInfoProto(name=name) for name in output_names],
        [numpy_helper.from_array(array, name) for name, array in builder.constants.items()],
    )
    opset = 23 if op in ("Attention", "RMSNormalization", "RotaryEmbedding") else builder.choice([20, 21, 23])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11)
    return onnx.shape_inference.infer_shapes(model, data_prop=True), builder.feeds


def iter_models(seed: int) -> Iterator[onnx.ModelProto]:
    """Yield models that the CPU provider runs, without end: rounds of one for each operator, in shuffled order."""
    generator = random.Random(seed)
    while True:
        for op in generator.sample(sorted(GENERATORS), len(GENERATORS)):
            model, feeds = build_model(op, f"{op}-{generator.getrandbits(32)}")
            with suppress(RunError):
                open_session(ORT_CPU, model.SerializeToString(), threads=1).run(feeds)
                yield model
