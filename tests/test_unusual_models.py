"""Constructs that no rule handles are preserved, while the rest of the same model is rewritten."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxgraft
from tests.support import assert_same_results, list_ops, load_builtin_rules, parse_model, run_model

both_targets = pytest.mark.parametrize("target", ["portable", "ort-cpu"])

# ONNX Runtime has one operator for this, which raises the opset.
NORM = "q = Mul(x, x) v = ReduceMean<axes=[1]>(q) g = Add(v, e) r = Sqrt(g) d = Div(x, r) n = Identity(d)"


def parse_with_domains(text, opset, **domains):
    imports = ", ".join(f'"{name.replace("_", ".")}": {version}' for name, version in {"": opset, **domains}.items())
    return parse_model(f"g {text}", imports)


def optimize_model(model, target):
    result = onnxgraft.optimize(model, target=target, verify=False).model
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    return result


@both_targets
@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_model_of_every_opset_is_optimized(opset, target):
    text = """(float[N,2,3] x) => (float[N,6] y) <float[3] w = {1, 2, -1}> {
        t = Transpose<perm=[0,2,1]>(x) u = Transpose<perm=[0,2,1]>(t) s = Softmax<axis=1>(u)
        g = Sigmoid(s) h = Mul(s, g)
        m = Mul(h, w) y = Flatten(m) }"""
    original = parse_with_domains(text, opset)
    result = optimize_model(original, target)
    assert "Transpose" not in list_ops(result)
    if opset <= load_builtin_rules().get_target("ort-cpu").max_opset:
        assert_same_results(original, result)


@both_targets
def test_unknown_operators_are_neither_matched_nor_merged(target):
    text = f"""(float[N,4] x) => (float[N,4] y) <float e = {{1e-5}}> {{ {NORM}
        a = acme.Identity<words=["p", "q"]>(n) b = acme.Identity<words=["p", "q"]>(n)
        c = acme.Neg(e) y = acme.Sum(a, b, c) }}"""
    original = parse_with_domains(text, 13, acme=7)
    result = optimize_model(original, target)
    foreign = [[(n.op_type, n.attribute, n.output) for n in m.graph.node if n.domain] for m in (original, result)]
    assert sorted(foreign[0], key=str) == sorted(foreign[1], key=str)
    assert helper.make_opsetid("acme", 7) in result.opset_import


@both_targets
def test_classical_models_with_maps_and_strings_are_preserved(target):
    text = f"""(float[N,2] x) => (seq(map(int64, float)) odds, string[N] names) <float e = {{1e-5}}> {{ {NORM}
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_ints=[0,1],
        coefficients=[1.0,2.0,3.0,-4.0], intercepts=[0.0,1.0]>(n)
        odds = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(scores)
        names = ai.onnx.ml.LabelEncoder<keys_int64s=[0,1], values_strings=["no", "sí"]>(label) }}"""
    original, x = parse_with_domains(text, 13, ai_onnx_ml=3), np.float32([[1, 2], [3, -1]])
    (odds, names), (new_odds, new_names) = run_model(original, x=x), run_model(optimize_model(original, target), x=x)
    assert new_names.tolist() == names.tolist() == ["no", "sí"]
    assert new_odds == [pytest.approx(row, abs=1e-5) for row in odds]


@both_targets
def test_sequences_of_strings_are_preserved(target):
    text = """(string[N] x) => (seq(string[?]) first, seq(string[?]) second)
        <string[1] word = {"é"}, int64 front = {0}> {
        twice = Concat<axis=0>(word, word) one = SequenceConstruct(x) both = SequenceInsert(one, twice, front)
        first = Identity(both) second = Identity(both) }"""
    results = run_model(optimize_model(parse_with_domains(text, 17), target), x=np.array(["a", ""], object))
    assert [[item.tolist() for item in each] for each in results] == [[["é", "é"], ["a", ""]]] * 2


@both_targets
@pytest.mark.parametrize(
    "name", ["int4", "uint4", "float4_e2m1fn", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_narrow_weights_keep_their_type_and_bits(name, target):
    text = """(float[N,3] x) => (float[N,3] y) <float s = {0.5}> { d = DequantizeLinear(w, s)
        m = Mul(x, d) y = Identity(m) }"""
    original = parse_with_domains(text, 23)
    weights = numpy_helper.from_array(np.array([1, 6, 3], getattr(ml_dtypes, name)), "w")
    original.graph.initializer.append(weights)
    result = optimize_model(original, target)
    assert list_ops(result) == ["DequantizeLinear", "Mul"]
    assert weights in result.graph.initializer


@both_targets
def test_a_sparse_initializer_stays_sparse(target):
    text = f"(float[N,4] x) => (float[N,4] y) <float e = {{1e-5}}> {{ {NORM} w = Neg(s) y = Mul(n, w) }}"
    original, x = parse_with_domains(text, 13), np.float32([[1, 2, 3, 4]])
    values, indices = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.int64([1]))
    original.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    result = optimize_model(original, target)
    assert result.graph.sparse_initializer == original.graph.sparse_initializer
    np.testing.assert_allclose(run_model(result, x=x), run_model(original, x=x), rtol=1e-5)


def test_a_repeated_and_an_unnamed_initializer_are_accepted():
    model = parse_model("g (float[2] x) => (float[2] y) <float[2] b = {1,2}, float[2] b = {1,2}> { y = Add(x, b) }")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(3, np.float32)))
    result = onnxgraft.optimize(model)
    assert result.verification.status == "verified"
    assert [tensor.name for tensor in result.model.graph.initializer] == ["b"]
    model.graph.initializer[1].float_data[0] = 3
    with pytest.raises(onnxgraft.InputError, match="'b' is defined twice, by initializers that differ"):
        onnxgraft.optimize(model)
