"""The workarounds for OpenVINO's GPU device."""

import numpy as np
import pytest

from onnxgraft.runtimes import open_session
from tests.support import (
    OPENVINO,
    assert_same_results,
    list_ops,
    optimize_for_target,
    parse_graph,
    require_backend,
    run_model,
)
from tests.validators.support import find_finding

OLD = "openvino-gpu@2025.4"
WEIGHTS = "{1, 2, 3, 4, 5, 6, 7, 8}"
TIED = f"(float[N,M,2] x) => (float[N,M,4] y) <float[1,2,4] w = {WEIGHTS}> {{ y = MatMul(x, w) }}"


def count_constant_operands(model):
    """For each MatMul, how many of its operands depend on no input."""
    varying = {info.name for info in model.graph.input}
    for node in model.graph.node:
        if varying & {*node.input}:
            varying.update(node.output)
    return [sum(name not in varying for name in node.input) for node in model.graph.node if node.op_type == "MatMul"]


@pytest.mark.parametrize(
    "text",
    [
        TIED,
        f"(float[N,2,M] x) => (float[N,4,M] y) <float[1,4,2] w = {WEIGHTS}> {{ y = MatMul(w, x) }}",
        f"(float[2,M,2] x) => (float[2,M,2] y) {{ w = Constant<value=float[2,2,2] {WEIGHTS}>() y = MatMul(x, w) }}",
        f"(float[2] x) => (float[2,2] y) <float[2,2,2] w = {WEIGHTS}> {{ y = MatMul(x, w) }}",
        f"(float[2,0,2] x) => (float[2,0,2] y) <float[2,2,2] w = {WEIGHTS}> {{ y = MatMul(x, w) }}",
        f"(float[N,M] a) => (int64[2,2] y) <int64[2,2,2] w = {WEIGHTS}> {{ x = Shape(a) y = MatMul(x, w) }}",
        f"(int64[2,M,2] x) => (int64[2,M,2] y) <int64[2,2,2] w = {WEIGHTS}> {{ y = MatMul(x, w) }}",
        f"""(float[2,M,2] x) => (float[2,M,2] y) <float[8] flat = {WEIGHTS}, int64[3] s = {{2, 2, 2}}> {{
            e = Sqrt(flat) w = Reshape(e, s) y = MatMul(x, w) }}""",
        f"""(float[2,M,2] x) => (float[2,M,2] y) <int8[2,2,2] q = {WEIGHTS}, float s = {{0.5}}> {{
            w = DequantizeLinear(q, s) y = MatMul(x, w) }}""",
        f"""(int8[2,M,2] i) => (int8[2,M,2] y) <int8[2,2,2] q = {WEIGHTS}, float s = {{0.5}}, int8 z = {{0}}> {{
            x = DequantizeLinear(i, s) w = DequantizeLinear(q, s) p = MatMul(x, w) y = QuantizeLinear(p, s, z) }}""",
        f"""(float[2,M,2] a) => (float[2,M,2] y) <float[2,2,2] w = {WEIGHTS}> {{
            b = MatMul(a, w) c = Tanh(b) d = MatMul(c, w) e = Tanh(d) y = MatMul(e, w) }}""",
        f"""(float[M,2,2] a) => (float[2,M,2] y) <float[2,2,2] w = {WEIGHTS}> {{
            x = Transpose<perm=[1, 0, 2]>(a) y = MatMul(x, w) }}""",
        f"""(float[2,5,2] a) => (float[2,3,2] y) <float[2,2,2] w = {WEIGHTS}, int64[1] i = {{1}}, int64[1] n = {{4}}> {{
            x = Slice(a, i, n, i) y = MatMul(x, w) }}""",
        f"""(float[2,3,2] a) => (float[2,5,2] y) <float[2,2,2] w = {WEIGHTS}> {{
            x = Concat<axis=1>(w, a) y = MatMul(x, w) }}""",
    ],
)
def test_untie_matmul_is_idempotent(text):
    original = parse_graph(text)
    result = optimize_for_target(original, OLD)
    assert find_finding("batched-constant-matmul", result).state == "cured"
    assert count_constant_operands(result.model) == [0] * list_ops(original).count("MatMul")
    assert_same_results(original, result.model)
    assert optimize_for_target(result.model, OLD).model == result.model


def test_no_default_rule_ties_it_again():
    assert count_constant_operands(
        optimize_for_target(optimize_for_target(parse_graph(TIED), OLD).model, "portable").model
    ) == [0]


def test_a_varying_axis_is_not_sliced_at_opset_10():
    assert optimize_for_target(parse_graph(TIED, 10), OLD).model.opset_import[0].version == 11


@pytest.mark.parametrize("first", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("shape", [(2, 3, 2), (0, 3, 2), (2, 0, 2)])
def test_the_zero_is_zero_whatever_the_input(first, shape):
    x = np.ones(shape, np.float32)
    x.reshape(-1)[:1] = first
    original = parse_graph(TIED)
    np.testing.assert_array_equal(
        run_model(optimize_for_target(original, OLD).model, x=x)[0], run_model(original, x=x)[0], strict=True
    )


def test_the_untied_model_runs_on_openvino():
    require_backend(OPENVINO)
    x, original = np.arange(12, dtype=np.float32).reshape(2, 3, 2), parse_graph(TIED)
    session = open_session(OPENVINO, optimize_for_target(original, OLD).model.SerializeToString())
    np.testing.assert_array_equal(session.run({"x": x})[0], run_model(original, x=x)[0])


@pytest.mark.parametrize(
    ("target", "untied"),
    [("OpenVINO-GPU", True), ("openvino-gpu@2026.1.9", True), ("openvino-gpu@2026.2", False), ("ort-cpu", False)],
)
def test_only_old_or_unknown_versions_are_untied(target, untied):
    assert ("untie-matmul/untie" in optimize_for_target(parse_graph(TIED), target).fired) == untied


@pytest.mark.parametrize(
    "text",
    [
        f"(float[N,M,2] x) => (float[N,M,4] y) <float[2,4] w = {WEIGHTS}> {{ y = MatMul(x, w) }}",
        "(float[N,3,2] x, float[N,2,4] w) => (float[N,3,4] y) { y = MatMul(x, w) }",
        f"(float[2,2,2] x, float[2,2,2] w = {WEIGHTS}) => (float[2,2,2] y) {{ y = MatMul(x, w) }}",
        f"(float[2,2,2] x) => (float[2,2,2] y) <float[2,2,2] w = {WEIGHTS}> {{ p = MatMul(w, w) y = Add(x, p) }}",
    ],
    ids=["matrix", "varying", "overridable", "both"],
)
def test_other_matmuls_are_not_untied(text):
    assert find_finding("batched-constant-matmul", optimize_for_target(parse_graph(text), OLD)) is None


def sink_axes(text, **options):
    original = parse_graph(text)
    result = optimize_for_target(original, "openvino-gpu", **options).model
    assert_same_results(original, result)
    return result


def get_producer(model, name):
    return next(node for node in model.graph.node if name in node.output)


@pytest.mark.parametrize("step", ["Sub(r, u)", "Sub(u, r)", "Mul(u, r)"])
@pytest.mark.parametrize("view", ["Unsqueeze(p, k)", "Reshape(p, s)"])
@pytest.mark.parametrize(
    "matmul", ["p = MatMul(x, w)", "p = Gemm(x, w, b)", "p = Transpose(x)", "m = MatMul(x, w) p = Add(b, m)"]
)
def test_sinks_a_unit_axis(matmul, view, step):
    result = sink_axes(f"""(float[3,3] x, float[3,3] w, float[3,1,3] r) => (float[3,1,3] y)
        <int64[1] k = {{1}}, int64[3] s = {{3, 1, 3}}, float[3] b = {{1, 2, 3}}> {{
        {matmul} u = {view} y = {step} }}""")
    last = get_producer(result, "y")
    assert last.op_type == "Unsqueeze"
    assert get_producer(result, last.input[0]).op_type == step[:3]


@pytest.mark.parametrize(("dims", "r"), [("2, 2, 6", "2,2,6"), ("1, 24, 1", "1,24,1"), ("4, 1, 6", "4,5,6")])
def test_keeps_a_reshape_that_splits_merges_or_is_broadcast(dims, r):
    result = sink_axes(f"""(float[4,3] x, float[3,6] w, float[{r}] r) => (float[{r}] y) <int64[3] s = {{{dims}}}> {{
        p = MatMul(x, w) u = Reshape(p, s) y = Add(r, u) }}""")
    assert list_ops(result)[-1] == "Add"


def test_pairs_cancel_along_a_chain():
    blocks = " ".join(f"p{n} = MatMul(x, w{n}) u{n} = Unsqueeze(p{n}, k) r{n + 1} = Add(r{n}, u{n})" for n in range(3))
    result = sink_axes(f"""(float[N,3] x, float[3,2] w0, float[3,2] w1, float[3,2] w2, float[N,1,2] r0)
        => (float[N,1,2] r3)
        <int64[1] k = {{1}}> {{ {blocks} }}""")
    assert sorted(list_ops(result)) == [*["Add"] * 3, *["MatMul"] * 3, "Squeeze", "Unsqueeze"]


@pytest.mark.parametrize(
    ("constant", "moves"),
    [("float c = {3}", True), ("float[2,1] c = {3, 4}", True), ("float[3,1,1] c = {3, 4, 5}", False)],
)
def test_per_axis_operator_is_hoisted_to_the_matmul(constant, moves):
    result = sink_axes(
        f"""(float[6,2,5] a, float[5,4] w) => (float[2,3,2,4] y) <int64[4] s = {{2, 3, 2, 4}}, {constant}> {{
        p = MatMul(a, w) r = Reshape(p, s) y = Sub(c, r) }}"""
    )
    assert list_ops(result) == (["MatMul", "Sub", "Reshape"] if moves else ["MatMul", "Reshape", "Sub"])


def test_attention_is_left_to_openvinos_own_fusion():
    model = parse_graph("""(float[1,2,3,4] q, float[1,2,4,3] k, float[1,2,3,4] v) => (float[1,2,3,4] y) {
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }""")
    assert "MultiHeadAttention" in list_ops(optimize_for_target(model, "ort-cpu").model)
    assert list_ops(optimize_for_target(model, "openvino-cpu").model) == ["MatMul", "Softmax", "MatMul"]
