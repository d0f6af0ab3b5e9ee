"""A static batch becomes dynamic, or the edit fails and names the node."""

import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import ROOT, list_ops, parse_graph, run_model

WEIGHTS = "{" + ", ".join(str(round(np.sin(index), 2)) for index in range(16)) + "}"
REPAIRED = {
    "class token and heads": """(float[1,3,4] x) => (float[1,2,4,2] y)
        <float[1,1,4] token = {1,2,3,4}, int64[4] heads = {1,-1,2,2}> {
        c = Concat<axis=1>(token, x) r = Reshape(c, heads) y = Transpose<perm=[0,2,1,3]>(r) }""",
    "heads merged into the batch, with a mask for each": """(float[1,2,3,2] x) => (float[1,2,3,3] y)
        <int64[3] merged = {2,3,2}, int64[4] split = {1,2,3,3}, float[2,1,3] mask = {1,2,3,4,5,6}> {
        m = Reshape(x, merged) t = Transpose<perm=[0,2,1]>(m) s = MatMul(m, t) a = Add(s, mask)
        y = Reshape(a, split) }""",
    "sequence first": f"""(float[1,3,4] x) => (float[1,3,4] y)
        <int64[2] rows = {{3,4}}, int64[3] back = {{3,1,4}}, float[4,4] w = {WEIGHTS}> {{
        t = Transpose<perm=[1,0,2]>(x) r = Reshape(t, rows) g = Gemm(r, w) b = Reshape(g, back)
        y = Transpose<perm=[1,0,2]>(b) }}""",
    "batch of two, expanded token": """(float[2,3,2] x) => (float[2,8] y)
        <float[1,1,2] token = {1,2}, int64[3] size = {2,1,2}, int64[2] flat = {2,8}> {
        e = Expand(token, size) c = Concat<axis=1>(e, x) y = Reshape(c, flat) }""",
    "batch of two, expanded data": """(float[2,1,3] x) => (float[2,2,3] y)
        <int64[3] size = {2,2,3}, float[2,1,3] bias = {1,2,3,1,2,3}> { e = Expand(x, size) y = Add(e, bias) }""",
    "slice of the whole batch": """(float[1,4] x) => (float[1,2] y) <int64[2] a = {0,1}, int64[2] b = {1,3}> {
        y = Slice(x, a, b) }""",
    "folded row indices": """(float[1,3] x) => (float[1,2] y) <int64[1,2,2] i = {0,2,0,1}> { y = GatherND(x, i) }""",
    "folded offsets": """(float[1,3] x) => (float[1,2] y) <int64[1] flat = {3}, int64[1,2] i = {2,1}> {
        f = Reshape(x, flat) y = Gather(f, i) }""",
    "initial state": f"""(float[1,3,4] x) => (float[1,4] y) <float[1,4,4] w = {WEIGHTS}, float[1,1,4] h = {{1,0,1,0}},
        int64[1] zero = {{0}}> {{ t = Transpose<perm=[1,0,2]>(x) a, last = RNN<hidden_size=4>(t, w, w, , , h)
        y = Squeeze(last, zero) }}""",
    "squeezed batch": f"""(float[1,3,4] x) => (float[3,4] y) <int64[1] zero = {{0}}, float[4,4] w = {WEIGHTS}> {{
        s = Squeeze(x, zero) y = Gemm(s, w) }}""",
    "mask without its leading axes": """(float[1,3] x) => (float[1,2,3,3] y) <float[1,2,3,1] c = {1,2,3,4,5,6}> {
        y = Mul(c, x) }""",
    "transpose written as a reshape": """(float[1,3,4] x) => (float[1,3,4] y) <int64[3] s = {3,1,4}> {
        r = Reshape(x, s) m = Softmax<axis=0>(r) y = Transpose<perm=[1,0,2]>(m) }""",
    "inside a branch": """(float[1,4] x) => (float[1,2,2] y) <bool on = {1}, int64[3] s = {1,2,2}> {
        y = If(on) <then_branch = a () => (float[1,2,2] p) { p = Reshape(x, s) },
                    else_branch = b () => (float[1,2,2] q) { n = Neg(x) q = Reshape(n, s) }> }""",
}


def get_dims(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


@pytest.mark.parametrize("case", REPAIRED)
def test_rows_of_a_larger_batch_equal_the_original(case):
    original = parse_graph(REPAIRED[case])
    old_size, *row_shape = get_dims(original.graph.input[0])
    result = onnxgraft.edit(original, shapes={"x": ["batch", *row_shape]})
    assert result.verification.status == "verified" and result.repaired_nodes
    onnx.checker.check_model(result.model, full_check=True)
    chunks = np.random.default_rng(1).normal(size=(5, old_size, *row_shape)).astype(np.float32)
    expected = np.concatenate([run_model(original, x=chunk)[0] for chunk in chunks])
    np.testing.assert_allclose(run_model(result.model, x=np.concatenate(chunks))[0], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("graph", "node"),
    [
        ("(float[1,4] x) => (float[1,4] y) { a = Abs(x) m = ReduceMax(a) y = Div(x, m) }", "ReduceMax 'm'"),
        ("(float[1,4] x) => (float[4] y) <int64 i = {0}> { g = Gather(x, i) y = Exp(g) }", "Gather 'g'"),
        ("(float[2,2] x) => (float[2,2] y) <float[2,1] c = {1,2}> { a = Add(x, c) y = Exp(a) }", "Add 'a'"),
        ("(float[4,2] x) => (float[2,2,2] y) <int64[3] s = {2,2,2}> { y = Reshape(x, s) }", "Reshape 'y'"),
        ("(float[9,2] x) => (float[8,2] y) <int64[1] a = {0}, int64[1] b = {8}> { y = Slice(x, a, b) }", "Slice 'y'"),
        ("(float[1,4] x) => (float[1,4] y) { u = com.microsoft.Unheard(x) y = Exp(u) }", "Unheard 'u'"),
        (
            """(float[1,2] x) => (int64[1] y) <float[2] c = {1000, 0}, int64 i = {0}, int64[1] zero = {0}> {
            g = Gather(x, i) u = Unsqueeze(g, zero) a = Add(u, c) y = ArgMax<axis=1, keepdims=0>(a) }""",
            "Gather 'g'",
        ),
    ],
)
def test_an_unverifiable_batch_names_the_node_and_writes_nothing(tmp_path, graph, node):
    model = parse_graph(graph)
    shapes = {"x": ["batch", *get_dims(model.graph.input[0])[1:]]}
    with pytest.raises(onnxgraft.NotEquivalentError, match=f"{node} "):
        onnxgraft.edit(model, tmp_path / "out.onnx", shapes=shapes, verify=False)
    assert not list(tmp_path.iterdir())


def test_a_static_batch_changes_to_another_without_shape_arithmetic():
    result = onnxgraft.edit(parse_graph(REPAIRED["class token and heads"]), shapes={"x": (4, 3, 4)}).model
    assert (get_dims(result.graph.input[0]), get_dims(result.graph.output[0])) == ([4, 3, 4], [4, 2, 4, 2])
    assert list_ops(result) == ["Expand", "Concat", "Reshape", "Transpose"]


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_a_transformer_optimised_at_batch_one_becomes_dynamic(target):
    source = ROOT / "examples/tiny_transformer.onnxtxt"
    static = onnxgraft.optimize(source, dims={"batch": 1, "seq": 5}, target=target, verify=False).model
    result = onnxgraft.edit(static, shapes=dict.fromkeys(("input_ids", "attention_mask"), ("batch", 5)))
    feeds = {"input_ids": np.arange(15).reshape(3, 5), "attention_mask": np.tri(3, 5, 2, np.int64)}
    assert onnxgraft.verify(source, result.model, inputs=feeds).status == "verified"
