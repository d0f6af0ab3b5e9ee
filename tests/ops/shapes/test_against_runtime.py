"""Inferred shapes and contents against those that ONNX Runtime produces."""

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

MICROSOFT = "com.microsoft."
OPTIONS = ort.SessionOptions()
OPTIONS.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
OPTIONS.log_severity_level = 4
OPTIONS.intra_op_num_threads = 1


class Case:
    """A model under construction. Each input size is declared either as a number or by a name."""

    def __init__(self, draw):
        self.draw, self.nodes, self.inputs, self.constants, self.feeds = draw, [], [], [], {}

    def draw_int(self, low, high):
        return self.draw(st.integers(low, high))

    def draw_ints(self, count, low, high):
        return [self.draw_int(low, high) for _ in range(count)]

    def draw_choice(self, *options):
        return self.draw(st.sampled_from(options))

    def draw_axes(self, rank):
        chosen = self.draw(st.permutations(range(rank)))[: self.draw_int(1, rank)]
        return [axis - self.draw_choice(0, rank) for axis in chosen]

    def add_input(self, *shape, dtype=np.float32):
        name = f"x{len(self.inputs)}"
        dims = [self.draw_choice(f"n{size}", f"{name}_{axis}", size) for axis, size in enumerate(shape)]
        self.feeds[name] = np.ones(shape, dtype)
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims))
        return name

    def add_const(self, data, dtype=np.int64):
        self.constants.append(numpy_helper.from_array(np.array(data, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add_weights(self, *shape, dtype=np.float32):
        return self.add_const(np.ones(shape), dtype)

    def add_computed_vector(self, numbers):
        """A vector of these numbers, some of which come from the shape of an input."""
        parts = []
        for number in numbers:
            if abs(number) < 20 and self.draw_choice(False, True):
                offset = self.draw_choice(0, 0, 1)
                size = self.add_node(
                    "Sub", self.add_node("Shape", self.add_input(abs(number) + offset)), self.add_const([offset])
                )
                parts.append(size if number >= 0 else self.add_node("Neg", size))
            else:
                parts.append(self.add_const([number]))
        return self.add_node("Concat", *parts, axis=0)

    def add_node(self, op, *inputs, outputs=1, **attrs):
        names = [f"y{len(self.nodes)}_{index}" for index in range(outputs)]
        domain, _, op = op.rpartition(".")
        self.nodes.append(helper.make_node(op, inputs, names, domain=domain, **attrs))
        return names[0]

    def build_model(self):
        outputs = [helper.make_empty_tensor_value_info(name) for node in self.nodes for name in node.output]
        graph = helper.make_graph(self.nodes, "case", self.inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def draw_broadcasting(c):
    shape = c.draw_ints(3, 0, 3)
    a, b, d = (c.add_input(*[c.draw_choice(size, 1) for size in shape[c.draw_int(0, 3) :]]) for _ in range(3))
    c.add_node("Where", c.add_node("Less", a, b), c.add_node("Add", b, d), a)
    c.add_node("Expand", a, c.add_computed_vector([c.draw_choice(size, 1) for size in shape[c.draw_int(0, 2) :]]))


def draw_matmuls(c):
    m, k, n, batch = c.draw_ints(4, 1, 3)
    a, b = c.draw_choice([k], [m, k], [batch, m, k]), c.draw_choice([k], [k, n], [1, k, n], [2, batch, k, n])
    c.add_node("MatMul", c.add_input(*a), c.add_input(*b))
    c.add_node("Gemm", c.add_input(k, m), c.add_input(n, k), transA=1, transB=1)
    c.add_node(
        "Einsum", c.add_input(batch, m, k), c.add_input(1, k, n), equation=c.draw_choice("...ij,...jk", "bij, bjk->kb")
    )
    c.add_node(
        MICROSOFT + "FusedMatMul", c.add_input(k, batch, m), c.add_input(batch, n, k), transA=1, transBatchA=1, transB=1
    )


def draw_reductions(c):
    x = c.add_input(*c.draw_ints(3, 1, 3))
    axes = c.draw_choice(c.draw_axes(3), [])
    c.add_node("ReduceSum", x, c.add_const(axes), keepdims=c.draw_int(0, 1), noop_with_empty_axes=c.draw_int(0, 1))
    c.add_node("ArgMax", x, axis=c.draw_int(-3, 2), keepdims=c.draw_int(0, 1))
    c.add_node("TopK", x, c.add_computed_vector([1]), axis=c.draw_int(-3, 2), outputs=2)


def draw_slices(c):
    def draw_positions():
        return c.add_computed_vector(
            [c.draw_choice(*range(-7, 8), 2**63 - 1, 2**31 - 1, -(2**63), 1 - 2**63) for _ in axes]
        )

    axes = c.draw_axes(2)
    x = c.draw_choice(c.add_input(*c.draw_ints(2, 0, 5)), c.add_const(np.arange(12).reshape(3, 4)))
    c.add_node(
        "Slice", x, c.add_const([0]), c.add_node("Sub", c.add_node("Shape", x, end=1), c.add_const([c.draw_int(1, 2)]))
    )
    c.add_node(
        "Slice",
        x,
        draw_positions(),
        draw_positions(),
        c.add_const(axes),
        c.add_const([c.draw_choice(1, 2, 3, -1, -2) for _ in axes]),
    )


def draw_reshapes(c):
    a, b, d = c.draw_ints(3, 1, 4)
    x = c.add_input(a, b, d)
    c.add_node("Reshape", x, c.add_computed_vector(c.draw_choice([a * b, d], [-1, d, 1], [b, -1, a])))
    c.add_node("Reshape", x, c.add_const([0, -1]))
    c.add_node("Flatten", x, axis=c.draw_int(-3, 3))
    axes = c.add_const(c.draw_axes(4)[:1])
    c.add_node("Squeeze", c.add_node("Unsqueeze", x, axes), axes)
    c.add_node("Transpose", x, perm=c.draw(st.permutations(range(3))))


def draw_rearrangements(c):
    a, b = c.draw_ints(2, 1, 5)
    x = c.add_input(a, b)
    c.add_node(
        "Split", c.add_node("Concat", x, c.add_input(a, c.draw_int(0, 3)), x, axis=-1), axis=1, num_outputs=2, outputs=2
    )
    c.add_node("Split", x, c.add_computed_vector([a - 1, 1]), outputs=2)
    c.add_node("Tile", x, c.add_computed_vector(c.draw_ints(2, 0, 2)))
    c.add_node(
        "Pad", x, c.add_computed_vector([c.draw_int(-1, 2), c.draw_int(0, 2)]), "", c.add_const([c.draw_int(-2, 1)])
    )
    c.add_node("Gather", x, c.add_const(np.zeros(c.draw_ints(c.draw_int(0, 2), 1, 2))), axis=c.draw_int(-2, 1))
    c.add_node("GatherND", x, c.add_const(np.zeros((3, c.draw_int(1, 2)))))
    c.add_node(
        "OneHot",
        c.add_input(a, b, dtype=np.int64),
        c.add_const(3),
        c.add_const([0, 1], np.float32),
        axis=c.draw_int(-3, 2),
    )
    c.add_node("NonZero", x)
    c.add_node("SpaceToDepth", c.add_node("DepthToSpace", c.add_input(1, 8, a, b), blocksize=2), blocksize=2)


def draw_sequences(c):
    x = c.add_input(c.draw_int(3, 5), c.draw_int(3, 5))
    split = c.draw_choice([], [c.add_const(2)], [c.add_computed_vector([1, 2])])
    parts = c.add_node("SplitToSequence", x, *split, axis=c.draw_int(-2, 1), keepdims=1 if split else c.draw_int(0, 1))
    part = c.add_node("SequenceAt", parts, c.add_const(c.draw_int(-1, 1)))
    c.add_node(
        "ConcatFromSequence",
        c.add_node("SequenceConstruct", part, part),
        axis=c.draw_int(-1, 0),
        new_axis=c.draw_int(0, 1),
    )


def draw_ranges(c):
    start, limit = (c.add_node("Squeeze", c.add_computed_vector([c.draw_int(-5, 5)])) for _ in range(2))
    c.add_node("Range", start, limit, c.add_const(c.draw_choice(1, 2, -1, -3)))


def draw_resizes(c):
    x = c.add_input(1, 1, *c.draw_ints(2, 4, 10))
    c.add_node(
        "Resize", x, "", c.add_const([1, 1, c.draw_choice(0.5, 0.7, 1.5), c.draw_choice(2, 3, 1 / 3)], np.float32)
    )
    c.add_node("Resize", x, "", "", c.add_computed_vector(c.draw_ints(2, 1, 5)), axes=[3, 2])


def draw_integer_arithmetic(c):
    values = [c.add_computed_vector(c.draw_ints(2, -9, 9)) for _ in range(2)]
    for _ in range(3):
        op, a = (
            c.draw_choice("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where", "Cast", "Abs"),
            c.draw_choice(*values),
        )
        if op in ("Div", "Mod"):
            attrs = {"fmod": c.draw_int(0, 1)} if op == "Mod" else {}
            values.append(c.add_node(op, a, c.add_computed_vector([c.draw_choice(-3, -2, 2, 5)]), **attrs))
        elif op == "Where":
            test = c.add_node(c.draw_choice("Equal", "Less", "GreaterOrEqual"), a, c.add_const(c.draw_int(-1, 1)))
            values.append(
                c.add_node(
                    op, c.add_node(c.draw_choice("And", "Or", "Xor"), test, c.add_node("Not", test)), a, values[0]
                )
            )
            values.append(c.add_node(op, test, a, values[0]))
        elif op == "Cast":
            to = c.draw_choice(TensorProto.BOOL, TensorProto.UINT8, TensorProto.INT8, TensorProto.INT32)
            values.append(
                c.add_node(op, c.add_node(op, c.add_node("Mul", a, c.add_const(50)), to=to), to=TensorProto.INT64)
            )
        else:
            values.append(c.add_node(op, a) if op == "Abs" else c.add_node(op, a, c.draw_choice(*values)))
    c.add_node(c.draw_choice("ReduceProd", "ReduceSum", "ReduceMax"), values[-1])


def draw_window_attrs(c, kernel):
    attrs = {"kernel_shape": [kernel], "strides": [c.draw_int(1, 3)]}
    mode = c.draw_choice("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if mode == "NOTSET":
        return attrs | {"pads": c.draw_ints(2, 0, kernel - 1), "dilations": [c.draw_int(1, 2)]}
    return attrs | {"auto_pad": mode}


def draw_convolutions(c):
    kernel = c.draw_int(1, 4)
    c.add_node(
        "Conv",
        c.add_input(2, 4, c.draw_int(7, 12)),
        c.add_weights(6, 2, kernel),
        group=2,
        **draw_window_attrs(c, kernel),
    )


def draw_transposed_convolutions(c):
    attrs = draw_window_attrs(c, kernel := c.draw_int(1, 4))
    extra = [c.draw_int(0, attrs["strides"][0] - 1)]
    c.add_node(
        "ConvTranspose",
        c.add_input(2, 4, c.draw_int(4, 7)),
        c.add_weights(4, 3, kernel),
        group=2,
        output_padding=extra,
        **attrs,
    )


def draw_pools(c):
    x = c.add_input(2, 3, c.draw_int(1, 12))
    c.add_node(
        c.draw_choice("MaxPool", "AveragePool", "LpPool"),
        x,
        ceil_mode=c.draw_int(0, 1),
        **draw_window_attrs(c, c.draw_int(1, 4)),
    )
    c.add_node("GlobalAveragePool", x)


def draw_layers(c):
    batch, length = c.draw_ints(2, 1, 3)
    x, gain = c.add_input(batch, length, 16), c.add_weights(16)
    c.add_node("LayerNormalization", x, gain, outputs=3)
    c.add_node(c.draw_choice("RMSNormalization", "SimplifiedLayerNormalization", MICROSOFT + "BiasGelu"), x, gain)
    c.add_node(MICROSOFT + c.draw_choice("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), x, x, gain)
    c.add_node(
        "LSTM",
        x,
        c.add_weights(2, 12, 16),
        c.add_weights(2, 12, 3),
        hidden_size=3,
        direction="bidirectional",
        outputs=3,
    )
    c.add_node(
        "STFT",
        c.add_input(batch, c.draw_int(8, 20), 1),
        c.add_const(c.draw_int(1, 3)),
        c.add_weights(c.draw_choice(4, 8)),
        onesided=c.draw_int(0, 1),
    )
    c.add_node("DynamicQuantizeLinear", x, outputs=3)
    c.add_node(MICROSOFT + "DynamicQuantizeMatMul", x, c.add_weights(16, 5, dtype=np.uint8), c.add_weights(1))
    c.add_node(
        MICROSOFT + "MatMulNBits", x, c.add_weights(5, 1, 8, dtype=np.uint8), c.add_weights(5), K=16, N=5, block_size=16
    )


def draw_attention(c):
    batch, length, past = 1, c.draw_int(1, 3), c.draw_int(0, 3)
    q, kv, cache = c.add_input(batch, length, 32), c.add_input(batch, length, 16), c.add_input(batch, 2, past, 8)
    c.add_node("Attention", q, kv, kv, "", cache, cache, q_num_heads=4, kv_num_heads=2, outputs=4)
    c.add_node(MICROSOFT + "MultiHeadAttention", kv, kv, kv, "", "", "", cache, cache, num_heads=2, outputs=3)
    c.add_node(MICROSOFT + "Attention", q, c.add_weights(32, 48), c.add_weights(48), num_heads=2)
    lengths = c.add_const([past + length - 1], np.int32), c.add_const(past + length, np.int32)
    qkv = c.draw_choice((q, kv, kv), (c.add_input(batch, length, 64), "", ""))
    c.add_node(MICROSOFT + "GroupQueryAttention", *qkv, cache, cache, *lengths, num_heads=4, kv_num_heads=2, outputs=3)


FAMILIES = [
    *(
        draw_broadcasting,
        draw_matmuls,
        draw_reductions,
        draw_slices,
        draw_reshapes,
        draw_rearrangements,
        draw_ranges,
        draw_resizes,
        draw_integer_arithmetic,
    ),
    *(draw_convolutions, draw_transposed_convolutions, draw_pools, draw_layers, draw_attention, draw_sequences),
]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
@given(data=st.data())
def test_inference_agrees_with_the_runtime(family, data, infer_values, assert_inference_holds):
    case = Case(data.draw)
    family(case)
    model = case.build_model()
    values = infer_values(model)
    names = [output.name for output in model.graph.output]
    try:
        arrays = ort.InferenceSession(model.SerializeToString(), OPTIONS).run(names, case.feeds)
    except Fail, InvalidArgument, RuntimeException:
        assume(False)
    tensors = [name for name, array in zip(names, arrays, strict=True) if not isinstance(array, list)]
    assert all(values[name].dtype and values[name].shape is not None for name in tensors)
    assert_inference_holds(values, case.feeds | dict(zip(names, arrays, strict=True)))
