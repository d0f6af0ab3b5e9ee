"""Models from ONNX Runtime's static quantiser keep their QDQ groups when optimised for an NPU."""

import onnx
import pytest
from onnx import numpy_helper

from benchmarks.harness.quantization import count_qdq_groups, quantize_model
from tests.support import make_random_feeds, optimize_for_target, parse_graph

CNN = """(float[1,3,8,8] x, float[4,3,3,3] w1, float[4] b1, float[4,4,1,1] w2, float[5,4] w3) => (float[1,5] y) {
    c = Conv<pads=[1, 1, 1, 1]>(x, w1, b1) r = Relu(c) d = Conv(r, w2) s = Add(d, r)
    p = GlobalAveragePool(s) f = Flatten(p) y = Gemm<transB=1>(f, w3) }"""

VIT = """(float[1,3,8,8] x, float[8,3,4,4] w, float[8] g, float[8,8] wq, float[8,8] wk, float[8,8] wv, float[8] b)
    => (float[1,4,8] y) <int64[3] flat = {1, 8, 4}, int64[4] heads = {1, 4, 2, 4},
    int64[3] whole = {1, 4, 8}, float half = {0.5}> {
    c = Conv<strides=[4, 4]>(x, w) f = Reshape(c, flat) t = Transpose<perm=[0, 2, 1]>(f) n = LayerNormalization(t, g)
    q1 = MatMul(n, wq) q2 = Add(q1, b) q3 = Reshape(q2, heads) q = Transpose<perm=[0, 2, 1, 3]>(q3)
    k1 = MatMul(n, wk) k2 = Reshape(k1, heads) k = Transpose<perm=[0, 2, 3, 1]>(k2)
    v1 = MatMul(n, wv) v2 = Reshape(v1, heads) v = Transpose<perm=[0, 2, 1, 3]>(v2)
    s1 = MatMul(q, k) s = Mul(s1, half) p = Softmax(s) a = MatMul(p, v)
    m = Transpose<perm=[0, 2, 1, 3]>(a) o = Reshape(m, whole) y = Add(o, t) }"""


@pytest.mark.parametrize("text", [CNN, VIT], ids=["cnn", "vit"])
def test_qdq_groups_are_preserved(text, tmp_path):
    model = parse_graph(text)
    weights = make_random_feeds(model)
    feeds = {"x": weights.pop("x")}
    model.graph.initializer.extend(numpy_helper.from_array(array / 2, name) for name, array in weights.items())
    del model.graph.input[1:]
    onnx.save(model, tmp_path / "float.onnx")
    quantize_model(tmp_path / "float.onnx", before := tmp_path / "before.onnx", feeds)

    result = optimize_for_target(before, "qnn-npu", output=tmp_path / "after.onnx", verify=True)
    assert (result.exit_code, result.verification.status, result.left_out) == (0, "verified", {})
    assert count_qdq_groups(result.path) >= count_qdq_groups(before) and count_qdq_groups(before)["Conv"]
