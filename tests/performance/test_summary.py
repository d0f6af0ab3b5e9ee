import numpy as np
import onnx
import pytest

import onnxgraft
from onnxgraft.model.regions import Region
from tests.support import ROOT, parse_graph


@pytest.mark.parametrize(
    ("graph", "flops"),
    [
        ("(float[N,3,4] a, float[4,5] b) => (y) { y = MatMul(a, b) }", 2 * 3 * 4 * 5),
        ("(float[4,3] a, float[4,5] b) => (y) { y = Gemm<transA=1>(a, b) }", 2 * 3 * 4 * 5),
        ("(float[1,4,6,6] x, float[8,2,3,3] w) => (y) { y = Conv<group=2>(x, w) }", 2 * 8 * 4 * 4 * 2 * 9),
        ("(float[1,4,6] x, float[4,2,3] w) => (y) { y = ConvTranspose<strides=[2]>(x, w) }", 2 * 4 * 6 * 2 * 3),
        ('(float[2,3] a, float[3,5] b) => (y) { y = Einsum<equation="ij,jk->ik">(a, b) }', 2 * 2 * 3 * 5),
        ("(float[5,1,3] x, float[1,8,3] w, float[1,8,2] r) => (y) { y = LSTM<hidden_size=2>(x, w, r) }", 2 * 5 * 40),
        ("(float[1,2,3,4] q, float[1,2,5,4] k) => (y) { y = Attention(q, k, k) }", 2 * 2 * 2 * 3 * 5 * 4),
        (
            """(bool c, float[2,2] a) => (y) { y = If(c) <then_branch = t () => (p) { p = MatMul(a, a) },
            else_branch = e () => (r) { q = MatMul(a, a) r = MatMul(q, a) }> }""",
            2 * 2 * 8,
        ),
    ],
)
def test_flops_are_twice_the_multiply_accumulates(graph, flops):
    (summary,) = onnxgraft.inspect(parse_graph(graph, opset=23))
    assert (summary.flops, summary.uncounted_nodes) == (flops, 0)


def test_a_data_dependent_shape_is_reported_as_uncounted():
    graph = "(float[4,2] a, bool[4] c, float[2,2] w) => (y) { k = Compress<axis=0>(a, c) y = MatMul(k, w) }"
    assert onnxgraft.inspect(parse_graph(graph))[0].uncounted_nodes == 1


def test_fusion_keeps_the_flops_and_a_static_model_ignores_a_shared_dimension():
    source = ROOT / "examples/tiny_transformer.onnxtxt"
    fused = onnxgraft.optimize(source, target="ort-cpu", dims={"seq": 9}, verify=False).model
    before, after = onnxgraft.inspect(source, fused, dims={"seq": 9})
    assert (before.dims, after.dims) == ({"batch": 1, "seq": 9}, {"batch": 1})
    assert before.flops == after.flops > 0
    with pytest.raises(onnxgraft.InputError, match="did you mean 'seq'"):
        onnxgraft.inspect(source, dims={"sq": 9})


def test_weights_are_counted_without_being_read(tmp_path, monkeypatch):
    model = parse_graph("(float[N,64] x) => (float[N,64] y) { h = MatMul(x, w) y = MatMul(h, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 64), np.float32), "w"))
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    monkeypatch.delattr(Region, "read")
    (summary,) = onnxgraft.inspect(path, shapes={"x": (3, 64)})
    assert (summary.parameters, summary.weight_bytes, summary.operators) == (4096, 16384, {"MatMul": 2})
    assert (summary.file_bytes, summary.flops) == (path.stat().st_size + 16384, 2 * 2 * 3 * 4096)
