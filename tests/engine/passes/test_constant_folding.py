"""Which nodes constant folding evaluates, and its growth budget."""

import numpy as np
import onnx

import onnxgraft
from tests.support import assert_same_results, list_ops, optimize_and_check, parse_graph


def test_total_growth_of_many_small_folds_is_bounded():
    steps = " ".join(f"t{i + 1} = Cos(t{i}) x{i + 1} = Mul(x{i}, t{i + 1})" for i in range(10))
    text = f"""(float[N,4000] x0) => (float[N,4000] x10)
        <float start = {{0}}, float stop = {{4000}}, float step = {{1}}> {{
        t0 = Range(start, stop, step) {steps} }}"""
    assert optimize_and_check(text).ByteSize() < 100_000


def test_duplicate_folds_are_charged_to_the_budget_once():
    steps = " ".join(f"r{i} = Range(start, stop, step) t{i} = Cos(r{i}) x{i + 1} = Pow(t{i}, x{i})" for i in range(10))
    text = f"""(float[4000] x0) => (float[4000] x10) <float start = {{0}}, float stop = {{4000}}, float step = {{1}}> {{
        {steps} }}"""
    assert list_ops(optimize_and_check(text)) == ["Pow"] * 10


def test_matmul_of_constants_is_folded_although_its_weights_are_still_used():
    model = parse_graph("(float[N,96] x) => (float[N,96] y, float[96,96] z) { y = MatMul(x, w) z = MatMul(w, w) }")
    weights = np.random.default_rng(0).normal(size=(96, 96)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    result = onnxgraft.optimize(model, verify=False).model
    assert list_ops(result) == ["MatMul"]
    assert_same_results(model, result)


def test_an_empty_tensor_of_varying_shape_is_not_folded():
    text = "(int64[N,0] x) => (int64[N,0,1] y) <int64[1] k = {2}> { y = Unsqueeze(x, k) }"
    assert list_ops(optimize_and_check(text)) == ["Unsqueeze"]


def test_folding_is_disabled_if_it_exposes_a_zero_divisor_in_a_subgraph():
    text = """(int64[2] x, bool c) => (int64[2] y) <int64[1] two = {2}> { n = Shape(x) zero = Sub(n, two)
        y = If(c) <then_branch = a () => (int64[2] q) { q = Div(x, zero) },
        else_branch = b () => (int64[2] m) { m = Neg(x) }> }"""
    result = onnxgraft.optimize(parse_graph(text), verify=False)
    assert list_ops(result.model) == ["Shape", "Sub", "If"]
    assert "a Div in a branch" in result.left_out["fold-constants"]
