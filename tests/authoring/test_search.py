import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import list_ops, parse_graph, run_model

MODEL = """(float[n,4] x) => (float[n,2] y) <float[4,2] w = {1,2,3,4,5,6,7,8}, float k = {2}> {
    i = Identity(x)  a = Relu(i)  p = MatMul(a, w)  s = Mul(p, k)  y = Relu(s) }"""


@pytest.mark.parametrize(
    ("pattern", "nodes"),
    [
        ("Relu", ["Relu 'a'", "Relu 'y'"]),
        ("Relu(Mul(_, 2))", ["Relu 'y'"]),
        ("Relu(x) where shape(x)[1] == 4", ["Relu 'a'"]),
        ("out = Relu(x)\nx: [_, 2]", ["Relu 'y'"]),
        ("# comment\nout = Mul(p, _)  p = MatMul(_, const _)", ["Mul 's'"]),
        ("remove_identity", ["Identity 'i'"]),
        ("Tanh(x)", []),
    ],
)
def test_every_pattern_form_matches(pattern, nodes):
    assert [actual.node for actual in onnxgraft.find(parse_graph(MODEL), pattern)] == nodes


def test_bindings_include_shapes():
    (actual,) = onnxgraft.find(parse_graph(MODEL), "Mul(MatMul(a: T[N, _], const w), k)")
    assert actual.bindings == {
        "a": "Relu 'a': float[n, 4]",
        "T": "float",
        "N": "n",
        "w": "constant [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]: float[4, 2]",
        "k": "constant 2.0: float[]",
    }
    assert actual.to_json()["bindings"]["a"]["shape"] == ["n", 4]


def test_after_searches_the_rewritten_graph():
    model = parse_graph(MODEL)
    assert onnxgraft.find(model, "Identity", after="simplify") == []
    assert model == parse_graph(MODEL)


def test_no_match_comes_with_the_nearest_miss():
    matches = onnxgraft.find(parse_graph(MODEL), "Relu(Mul(_, 3))")
    assert matches.misses[0].reason.span.location == "<pattern>:1:13"
    assert matches.misses[0].reason.found == "constant 2.0: float[]"


def test_error_points_into_the_original_pattern_text():
    with pytest.raises(onnxgraft.InputError) as error:
        onnxgraft.find(parse_graph(MODEL), "Relu(Matmul(a, b))")
    assert str(error.value).splitlines() == [
        "<pattern>:1:6: unknown operator 'Matmul'; did you mean 'MatMul'?",
        "  Relu(Matmul(a, b))",
        "       ^^^^^^",
    ]


def save_first_match(text, pattern, opset=18, **options):
    model = onnxgraft.find(parse_graph(text, opset), pattern, **options)[0].model
    onnx.checker.check_model(model, full_check=True)
    return model


def test_a_saved_match_runs_with_its_weights():
    model = save_first_match(MODEL, "Mul(MatMul(_, _), _)")
    assert ([value.name for value in model.graph.input], list_ops(model)) == (["a"], ["MatMul", "Mul"])
    np.testing.assert_array_equal(run_model(model, a=np.ones((3, 4), np.float32))[0], [[32, 40]] * 3)


def test_a_saved_match_keeps_its_shape_arithmetic_and_its_opset():
    text = """(float[n,6] x) => (float[n,2,3] y) <int64 zero = {0}, int64[2] rest = {2, 3}> {
        r = Relu(x)  s = Shape(r)  g = Gather(s, zero)  u = Unsqueeze<axes=[0]>(g)  c = Concat<axis=0>(u, rest)
        y = Reshape(r, c) }"""
    model = save_first_match(text, "Reshape", 11)
    assert list_ops(model) == ["Shape", "Gather", "Unsqueeze", "Concat", "Reshape"]
    assert run_model(model, r=np.zeros((5, 6), np.float32))[0].shape == (5, 2, 3)


def test_match_with_or_inside_a_subgraph_can_be_saved():
    text = """(bool c, float[2] x) => (float[2] y) { r = Relu(x)  y = If(c) <
        then_branch = a () => (float[2] t) { t = Neg(r) }, else_branch = b () => (float[2] e) { e = Abs(r) }> }"""
    two = np.float32([1, 2])
    assert run_model(save_first_match(text, "If"), c=np.array(True), r=two)[0].tolist() == [-1, -2]
    assert run_model(save_first_match(text, "Neg"), r=two)[0].tolist() == [-1, -2]


def test_an_internal_operator_is_saved_as_its_expansion(tmp_path):
    (tmp_path / "mine.graft").write_text(
        "operator Twice(x) { return Add(x, x) }  rule r { y = Mul(x, 2)  y => Twice(x) }"
    )
    model = save_first_match(MODEL, "Twice", after="simplify", rules=tmp_path)
    assert run_model(model, p=np.float32([[1, 3]]))[0].tolist() == [[2, 6]]


def test_the_searched_file_is_not_overwritten(tmp_path):
    onnx.save(parse_graph(MODEL), path := tmp_path / "m.onnx")
    with pytest.raises(onnxgraft.InputError, match="the model being searched"):
        onnxgraft.find(path, "Relu")[0].save(path)
    assert onnx.load(path) == parse_graph(MODEL)
