"""The profile of `qnn-npu` against Qualcomm's compiler, on its emulator."""

from itertools import islice

import pytest

from benchmarks.harness.one_operator_models import iter_models
from benchmarks.placement import find_disagreements
from onnxgraft import InputError
from onnxgraft.runtimes import open_session
from tests.support import list_ops, load_builtin_rules, optimize_for_target, parse_graph, require_target_backend
from tests.validators.support import analyze_for_target, find_finding

HEADS = "float[1,2,3,4]"
ATTENTION = f"({HEADS} q, {HEADS} k, {HEADS} v) => ({HEADS} y) {{ y = Attention(q, k, v) }}"
MASKED_ATTENTION = ATTENTION.replace("v) =>", "v, bool[3,3] m) =>").replace("k, v)", "k, v, m)")
NEGATIVE_GATHER = "(float[2,5] x) => (float[2,2] y) <int64[2] i = {-1, 2}> { y = Gather<axis=1>(x, i) }"
GEMM = "(float[2,3] a, float[3,2] b) => (float[2,2] y) { y = Gemm<alpha=0.5>(a, b) }"

SUPPORTED = {
    "Attention": ATTENTION,
    "Einsum": '(float[2,3] a, float[3,4] b) => (float[2,4] y) { y = Einsum<equation="ij,jk->ik">(a, b) }',
    "CumSum": "(float[2,3] x) => (float[2,3] y) <int64 k = {1}> { y = CumSum(x, k) }",
    "RotaryEmbedding": f"({HEADS} x, float[1,3,2] c, float[1,3,2] s) => ({HEADS} y) {{ y = RotaryEmbedding(x, c, s) }}",
    "RMSNormalization": "(float[2,3] x) => (float[2,3] y) <float[3] g = {1, 2, 3}> { y = RMSNormalization(x, g) }",
    "Gather": NEGATIVE_GATHER,
}
UNSUPPORTED = {
    "ReduceProd": "(float[2,3] x) => (float[2,1] y) <int64[1] k = {1}> { y = ReduceProd(x, k) }",
    "Asin": "(float[2,3] x) => (float[2,3] y) { y = Asin(x) }",
    "Gemm": GEMM,
    "Attention": MASKED_ATTENTION,
}


def list_fallbacks(model):
    backend = require_target_backend("qnn-npu")
    return open_session(backend, model.SerializeToString(), optimize=True, threads=1).list_fallbacks()


@pytest.mark.parametrize("op", SUPPORTED)
def test_supported_operator_is_kept_without_a_warning(op):
    model = parse_graph(SUPPORTED[op], 23)
    assert list_fallbacks(model) == []
    analysis = analyze_for_target(model, "qnn-npu")
    assert (analysis.findings, analysis.capabilities) == ([], {})


@pytest.mark.parametrize("op", UNSUPPORTED)
def test_operator_that_falls_back_is_reported(op):
    model = parse_graph(UNSUPPORTED[op], 23)
    assert list_fallbacks(model) != []
    assert [node.op for node in find_finding("unsupported-operator", analyze_for_target(model, "qnn-npu")).found] == [
        op
    ]


def test_finding_names_the_unsupported_attribute():
    (location,) = find_finding("unsupported-operator", analyze_for_target(parse_graph(GEMM), "qnn-npu")).found
    assert location.detail == "not with alpha = 0.5"


def test_rule_cannot_build_an_unsupported_form(tmp_path):
    (rule := tmp_path / "scale.graft").write_text(
        "rule fold_scale { y = Mul(MatMul(a: [_, _], b: [_, _]), const c: [])  y => Gemm(a, b, alpha=item(c)) }"
    )
    model = parse_graph("""(float[2,3] a, float[3,2] b) => (float[2,2] y) <float c = {0.5}> {
        m = MatMul(a, b) y = Mul(m, c) }""")
    for target, expected in [("ort-cpu", ["Gemm"]), ("qnn-npu", ["MatMul", "Mul"])]:
        assert list_ops(optimize_for_target(model, target, rules=[rule], only="scale").model) == expected


@pytest.mark.parametrize(
    "graph",
    [
        MASKED_ATTENTION,
        """(float[2,2,2,2,3] x) => (float[2,2,2,2,3] y) <float three = {3}, float six = {6}, float zero = {0}> {
        a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six) }""",
    ],
    ids=["boolean-mask", "hard-swish-of-rank-5"],
)
def test_result_runs_wholly_on_the_device(graph):
    assert list_fallbacks(optimize_for_target(parse_graph(graph, 23), "qnn-npu").model) == []


def test_release_without_attention_gets_it_decomposed():
    model = parse_graph(ATTENTION, 23)
    assert "Softmax" in list_ops(optimize_for_target(model, "qnn-npu@2.4").model)
    assert list_ops(optimize_for_target(model, "qnn-npu").model) == ["Attention"]


def test_tuning_rejects_the_emulator():
    model = parse_graph(GEMM)
    if not open_session(require_target_backend("qnn-npu"), model.SerializeToString()).info.is_emulated:
        pytest.skip("this is a real device")
    with pytest.raises(InputError, match="is an emulator"):
        optimize_for_target(model, "qnn-npu", tune=True)


def test_placement_of_held_out_models_is_predicted():
    require_target_backend("qnn-npu")
    assert len(list(find_disagreements("qnn-npu", islice(iter_models(seed=7), 20), load_builtin_rules()))) <= 1
