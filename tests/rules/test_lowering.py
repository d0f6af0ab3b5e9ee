"""The lowered forms make ONNX Runtime's CPU provider select the intended kernels."""

import onnx
import pytest

import onnxgraft
from onnxgraft.runtimes.ort import ort
from tests.rules.weights import declare_weights
from tests.support import list_ops, optimize_and_check, parse_graph

BLOCK = f"""(float[N,S,4] x) => (float[N,S,4] y) <{declare_weights(w=[4, 8], b=[8], v=[8, 4], c=[4], g=[4])}> {{
    m = MatMul(x, w)  a = Add(m, b)  h = Gelu(a)  n = MatMul(h, v)  o = Add(n, c)  s = Add(o, x)
    t = LayerNormalization(s, g, c)  u = Add(t, x)  y = LayerNormalization(u, g, c) }}"""
RESIDUAL = f"""(float[N,16,3,3] x) => (float[N,16,3,3] y) <{declare_weights(u=[16, 16, 1, 1], w=[16, 16, 1, 1])}> {{
    a = Conv(x, u)  r = Relu(a)  c = Conv(r, w)  s = Add(c, r)  y = Tanh(s) }}"""
SIGNAL = f"""(float[N,64,8] x) => (float[N,64,8] y) <{declare_weights(u=[64, 1, 3], w=[64, 1, 3])}> {{
    a = Conv<group=64, pads=[1,1]>(x, u)  n = Sin(a)  m = Mul(n, a)
    y = Conv<group=64, pads=[2,2], dilations=[2]>(m, w) }}"""


def get_runtime_optimized_ops(model, tmp_path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return set(list_ops(onnx.load(options.optimized_model_filepath)))


def test_lowering_prevents_slow_runtime_fusions(tmp_path):
    slow = {"SkipLayerNormalization", "BiasGelu"}
    assert slow <= get_runtime_optimized_ops(parse_graph(BLOCK, 20), tmp_path)
    assert not slow & get_runtime_optimized_ops(optimize_and_check(BLOCK, 20, target="ort-cpu"), tmp_path)


def test_residual_block_becomes_two_fused_convs_on_request():
    assert list_ops(optimize_and_check(RESIDUAL, target="ort-cpu", enable="fuse-ort-operators")) == ["FusedConv"] * 2


def test_rank_4_layout_is_kept_between_two_1d_convs():
    assert list_ops(optimize_and_check(SIGNAL, target="ort-cpu")) == [
        "Unsqueeze",
        "Conv",
        "Sin",
        "Mul",
        "Conv",
        "Squeeze",
    ]


def test_conv_with_too_few_filters_per_thread_is_not_converted():
    result = optimize_and_check(SIGNAL, target="ort-cpu", set={"convolve-as-images.threads": 8})
    assert list_ops(result) == ["Conv", "Sin", "Mul", "Conv"]


@pytest.mark.parametrize("text", [BLOCK, RESIDUAL, SIGNAL], ids=["block", "residual", "signal"])
def test_lowering_is_runtime_specific_and_idempotent(text):
    assert list_ops(optimize_and_check(text, 20, target="openvino-cpu")) == list_ops(parse_graph(text, 20))
    once = optimize_and_check(text, 20, target="ort-cpu")
    assert onnxgraft.optimize(once, target="ort-cpu", verify=False).model == once


@pytest.mark.parametrize(
    ("rows", "expected"), [("N,S", ["Add", "Add", "MatMul", "MatMul"]), ("1,1", ["Add", "MatMul", "Split"])]
)
def test_packed_projection_of_many_rows_is_split(rows, expected):
    text = f"""(float[{rows},2] x) => (float[{rows},2] p, float[{rows},2] q) <{declare_weights(w=[2, 4], b=[4])}> {{
        m = MatMul(x, w)  a = Add(m, b)  p, q = Split<axis=-1, num_outputs=2>(a) }}"""
    assert sorted(list_ops(optimize_and_check(text, target="ort-cpu"))) == expected
