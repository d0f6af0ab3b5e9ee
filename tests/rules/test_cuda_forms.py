"""Float16 transformers get the forms that ONNX Runtime's fused CUDA kernels take. Without a GPU they run on the CPU."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from onnxgraft.runtimes import ORT_CPU, Backend, available_backends, open_session
from tests.rules.weights import declare_weights
from tests.support import list_ops, optimize_for_target, parse_graph, run_model

CUDA = Backend.parse("onnxruntime CUDA")
WEIGHTS = declare_weights(gamma=[16], b=[16], packed_b=[48], w=[16, 16], packed_w=[16, 48], grouped_w=[16, 8])
CONSTANTS = """float scale = {0.35}, float zero = {0}, float lowest = {-65504}, float low = {-inf},
    float wide_zero = {0}, float wide_low = {-inf}, int64[3] merged = {0, 0, 16},
    int64[3] thirds = {16, 16, 16}, int64[2] groups = {0, 0}, int64 start = {0}, int64 one = {1},
    int64[1] second = {1}"""
PROJECTIONS = {
    "separate": "q0 = MatMul(n, w) q1 = Add(q0, b) u = Neg(w) k1 = MatMul(n, u) v0 = MatMul(n, w) v1 = Add(v0, gamma)",
    "packed": "p0 = MatMul(n, packed_w) p1 = Add(p0, packed_b) q1, k1, v1 = Split<axis=2>(p1, thirds)",
    "unprojected": "q1 = Identity(n) k1 = MatMul(n, w) v1 = Identity(k1)",
    "grouped": "q1 = MatMul(n, w) k1 = MatMul(n, grouped_w) u = Neg(grouped_w) v1 = MatMul(n, u)",
}
CAUSAL = "dims = Shape(x) S = Gather(dims, one) j = Range(start, S, one) i = Unsqueeze(j, second) c = LessOrEqual(j, i)"
MASKED = "a = Add(s, m) p = Softmax(a) o = MatMul(p, v)"
GUARDED = "p = Softmax(a) is_nan = IsNaN(p) g = Where(is_nan, {zero}, p)"
MASKS = {
    "none": "p = Softmax(s) o = MatMul(p, v)",
    "padding": f"m = Where(visible, zero, lowest) {MASKED}",
    "causal": f"{CAUSAL} m = Where(c, zero, low) {MASKED}",
    "guarded": f"m = Where(visible, zero, lowest) a = Add(s, m) {GUARDED.format(zero='zero')} o = MatMul(g, v)",
    "upcast": f"""m = Where(visible, wide_zero, wide_low) t = Cast<to=1>(s) a = Add(t, m)
        {GUARDED.format(zero="wide_zero")} wide_v = Cast<to=1>(v) o = MatMul(g, wide_v)""",
}


def convert_to_half(model):
    """Convert the float constants of `model` to float16, except those named wide_*."""
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and not tensor.name.startswith("wide_"):
            array = numpy_helper.to_array(tensor)
            array = array - 0.6 if array.ndim == 2 else array
            tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float16), tensor.name))
    return model


def make_attention(projections, mask, batch="2", heads="{0, 0, -1, 8}"):
    split = " ".join(f"{x}2 = Reshape({x}1, heads) {x}3 = Transpose<perm=[0, 2, 1, 3]>({x}2)" for x in "qkv")
    repeat = "Gather<axis=1>({}3, groups)" if projections == "grouped" else "Identity({}3)"
    output_type = "float" if mask == "upcast" else "float16"
    text = f"""(float16[{batch},S,16] x, bool[{batch},1,1,S] visible) => ({output_type}[?,?,16] y)
        <{WEIGHTS}, {CONSTANTS}, int64[4] heads = {heads}> {{
        n = LayerNormalization(x, gamma) {PROJECTIONS[projections]} {split} k = {repeat.format("k")}
        v = {repeat.format("v")} kt = Transpose<perm=[0, 1, 3, 2]>(k) raw = MatMul(q3, kt) s = Mul(raw, scale)
        {MASKS[mask]} r = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(r, merged) }}"""
    return convert_to_half(parse_graph(text))


def make_feeds(batch_size=2, length=8):
    visible = np.ones((batch_size, 1, 1, length), bool)
    visible[1:, ..., :3] = False
    x = np.random.default_rng(1).normal(size=(batch_size, length, 16)).astype(np.float16)
    return {"x": x, "visible": visible}


def optimize_for_cuda(original, feeds, target="ort-cuda"):
    """The result, which is checked to give the original's outputs on the CPU, and on CUDA where that is installed."""
    result = optimize_for_target(original, target).model
    onnx.checker.check_model(result, full_check=True)
    expected_outputs = run_model(original, **feeds)
    for backend in [ORT_CPU, *([CUDA] if CUDA in available_backends() else [])]:
        actual_outputs = open_session(backend, result.SerializeToString()).run(feeds)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.02, strict=True)
    return result


def get_kernel(model):
    (node,) = (node for node in model.graph.node if node.op_type.endswith("Attention"))
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return node, attributes


@pytest.mark.parametrize("mask", ["none", "padding", "causal", "guarded"])
@pytest.mark.parametrize(
    ("projections", "expected_op", "matmul_count"),
    [("separate", "Attention", 0), ("packed", "Attention", 0), ("unprojected", "MultiHeadAttention", 1)],
)
def test_attention_leaves_no_mul_or_transpose(projections, mask, expected_op, matmul_count):
    result = optimize_for_cuda(make_attention(projections, mask), make_feeds())
    node, attributes = get_kernel(result)
    assert (node.domain, node.op_type) == ("com.microsoft", expected_op)
    assert attributes["scale"] == pytest.approx(0.35, rel=1e-3)
    assert not {"Mul", "Transpose", "Softmax", "IsNaN", "Split"} & set(list_ops(result))
    assert list_ops(result).count("MatMul") == matmul_count
    has_bias = len(node.input) > 5
    assert (has_bias, attributes.get("unidirectional", 0)) == (mask in ("padding", "guarded"), mask == "causal")


@pytest.mark.parametrize(
    ("mask", "expected_op", "is_causal"),
    [("none", "Attention", 0), ("causal", "Attention", 1), ("padding", "MultiHeadAttention", 0)],
)
def test_grouped_heads_are_repeated_only_under_a_mask(mask, expected_op, is_causal):
    result = optimize_for_cuda(make_attention("grouped", mask), make_feeds())
    node, attributes = get_kernel(result)
    assert (node.op_type, attributes.get("is_causal", 0)) == (expected_op, is_causal)
    assert not {"Mul", "Transpose"} & set(list_ops(result))
    assert (len(node.input), attributes.get("kv_num_heads")) == ((6, None) if mask == "padding" else (3, 1))


@pytest.mark.parametrize("projections", ["separate", "grouped"])
def test_upcast_attention_is_fused_in_float16(projections):
    feeds = make_feeds()
    feeds["visible"][0] = False
    result = optimize_for_cuda(make_attention(projections, "upcast"), feeds)
    node, _ = get_kernel(result)
    values = onnx.shape_inference.infer_shapes(result).graph.value_info
    assert [info.type.tensor_type.elem_type for info in values if info.name == node.input[0]] == [TensorProto.FLOAT16]
    assert not {"Softmax", "Transpose"} & set(list_ops(result))


@pytest.mark.parametrize("projections", ["separate", "unprojected"])
@pytest.mark.parametrize("batch_size", [0, 2])
def test_batch_that_may_be_empty_is_padded_without_transposes(projections, batch_size):
    original = make_attention(projections, "none", batch="B", heads="{0, 0, 2, 8}")
    ops = list_ops(optimize_for_cuda(original, make_feeds(batch_size)))
    assert "Pad" in ops
    assert "Transpose" not in ops


def test_float32_mask_stays_above_the_threshold_of_masked_rows():
    text = """(float[2,1,8,8] q, bool[2,1,1,8] visible) => (float[2,1,8,8] y)
        <float zero = {0}, float lowest = {-3.40282347e38}> {
        kt = Transpose<perm=[0, 1, 3, 2]>(q) s = MatMul(q, kt) m = Where(visible, zero, lowest) a = Add(s, m)
        p = Softmax(a) y = MatMul(p, q) }"""
    feeds = {"q": make_feeds()["x"].reshape(2, 2, 8, 8)[:, :1].astype(np.float32), "visible": make_feeds()["visible"]}
    feeds["visible"][0] = False
    result = optimize_for_cuda(parse_graph(text), feeds)
    result.graph.output.append(onnx.helper.make_tensor_value_info(get_kernel(result)[0].input[3], 1, None))
    assert -1e30 < run_model(result, **feeds)[1].min() < -1e27


def make_residual_block(norm, approximate="none"):
    text = f"""(float16[B,S,16] x) => (float16[B,S,16] y, float16[B,S,16] total) <{WEIGHTS}> {{
        m = MatMul(x, w) a = Add(m, b) h = Gelu<approximate="{approximate}">(a) n = MatMul(h, w) o = Add(n, b)
        total = Add(x, o) y = {norm} }}"""
    return convert_to_half(parse_graph(text, 23))


@pytest.mark.parametrize(
    ("norm", "approximate", "expected"),
    [
        ("LayerNormalization(total, gamma, b)", "none", ["BiasGelu", "SkipLayerNormalization"]),
        ("RMSNormalization(total, gamma)", "tanh", ["FastGelu", "SkipSimplifiedLayerNormalization"]),
    ],
)
def test_bias_and_residual_adds_are_fused(norm, approximate, expected):
    original = make_residual_block(norm, approximate)
    result = optimize_for_cuda(original, {"x": make_feeds()["x"]})
    assert [op for op in list_ops(result) if op != "MatMul"] == expected
    assert not set(expected) & set(list_ops(optimize_for_target(original, "ort-cpu").model))


def test_release_that_accumulates_in_float16_keeps_the_normalisation():
    original = make_residual_block("LayerNormalization(total, gamma, b)")
    assert "LayerNormalization" in list_ops(optimize_for_target(original, "ort-cuda@1.26").model)
