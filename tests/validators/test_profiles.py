"""What profiles prevent rules from building, and the workarounds for their limits."""

from collections import Counter
from itertools import permutations

import onnx
import pytest

from tests.support import assert_same_results, list_ops, load_builtin_rules, optimize_for_target, parse_graph
from tests.validators.support import analyze_for_target, find_finding

SILU = "(float[2,3] x) => (float[2,3] y) { s = Sigmoid(x) y = Mul(x, s) }"


def optimize_for_device(text, target, opset=18, **options):
    """The result, which runs like the original and has nothing left that the device lacks."""
    original = parse_graph(text, opset)
    result = optimize_for_target(original, target, **options)
    assert_same_results(original, result.model)
    assert [entry.validator for entry in result.findings if entry.remaining and entry.severity != "info"] == []
    return result.model


@pytest.mark.parametrize(("target", "is_fused"), [("ort-cpu", True), ("ort-webgpu", False)])
def test_instance_norm_is_not_built_where_its_kernel_cancels(target, is_fused):
    graph = """(float[N,4,3,5] x) => (float[N,4,3,5] y) <int64[2] a = {2, 3}, float e = {1e-5}> {
        m = ReduceMean(x, a) c = Sub(x, m) s = Mul(c, c) v = ReduceMean(s, a) g = Add(v, e) r = Sqrt(g)
        y = Div(c, r) }"""
    assert ("InstanceNormalization" in list_ops(optimize_for_device(graph, target))) == is_fused


@pytest.mark.parametrize("target", ["portable", "ort-webgpu"])
def test_no_split_has_more_outputs_than_a_shader_has_buffers(target):
    parts = [f"p{index}" for index in range(64)]
    matmuls = " ".join(f"m{index} = Mul(p{index}, p{index - 1})" for index in range(1, 64, 2))
    graph = f"""(float[N,64] x) => (float[N,32] y) {{ {", ".join(parts)} = Split<axis=1, num_outputs=64>(x) {matmuls}
        y = Concat<axis=1>({", ".join(f"m{index}" for index in range(1, 64, 2))}) }}"""
    assert max(len(node.output) for node in optimize_for_device(graph, target).graph.node) == 7


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
@pytest.mark.parametrize("opset", [24, 25, 27])
def test_nothing_is_built_at_an_opset_without_its_kernel(target, opset):
    optimize_for_device(SILU, target, opset)


def test_an_operator_past_its_last_opset_is_expanded():
    result = optimize_for_target(parse_graph("(float[2] x) => (float[2] y) { y = Swish(x) }", 27), "ort-cpu").model
    assert_same_results(parse_graph(SILU.replace(",3", "")), result)


@pytest.mark.parametrize("op", ["Elu", "LeakyRelu", "Selu", "ThresholdedRelu"])
def test_an_activation_without_a_kernel_for_doubles_is_expanded(op):
    assert op not in list_ops(optimize_for_device(f"(double[N,8] x) => (double[N,8] y) {{ y = {op}(x) }}", "ort-cpu"))


def test_a_kernel_that_ends_keeps_the_opset_from_rising():
    text = """(float[1,2,4] x, float[4] g) => (float[1,2,1] y) <int64[1] k = {-1}, float two = {2}, float e = {1e-5}> {
        p = Pow(x, two) m = ReduceMean(p, k) a = Add(m, e) r = Sqrt(a) d = Div(x, r)
        n = Mul(d, g) y = GlobalLpPool(n) }"""
    result = optimize_for_target(parse_graph(text), "ort-cpu").model
    assert result.opset_import[0].version <= 21


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("com.microsoft.Gelu", {"ort-cpu", "ort-cuda", "ort-wasm", "ort-webgpu", "directml"}),
        ("SimplifiedLayerNormalization", {"ort-cpu", "ort-cuda", "ort-wasm", "ort-webgpu"}),
        ("com.microsoft.FusedGemm", {"ort-cpu", "ort-wasm"}),
    ],
)
def test_contrib_operators_are_built_only_for_onnx_runtime(op, expected):
    assert {name for name, target in load_builtin_rules().targets.items() if target.supports(op)} == expected


def test_a_contrib_operator_that_the_target_loads_is_no_finding():
    text = "(float[2,3] x) => (float[2,3] y) { y = com.microsoft.Gelu(x) }"
    assert analyze_for_target(parse_graph(text), "openvino-cpu").findings == []
    assert list_ops(optimize_for_device(text, "tensorrt")) == ["Gelu"]


@pytest.mark.parametrize("options", [{"target": "tensorrt@8.6"}, {"target": "portable", "opset": 17}], ids=str)
def test_a_newer_model_is_lowered(options):
    original = parse_graph(
        "(float[2,3] x, float[3] g) => (float[2,3] y) { n = RMSNormalization(x, g) y = Gelu(n) }", 23
    )
    result = optimize_for_target(original, **options)
    assert result.exit_code == 0
    assert result.model.opset_import[0].version == 17
    assert_same_results(original, result.model)


def test_what_cannot_be_lowered_is_listed_by_node():
    original = parse_graph("(string[2] x) => (string[2] y) { [twice] y = StringConcat(x, x) }", 20)
    result = optimize_for_target(original, "ort-cpu@1.16")
    assert result.exit_code == 1
    assert ("StringConcat", "twice") in [
        (location.op, location.name) for location in find_finding("opset-too-new", result).remaining
    ]
    assert result.model.opset_import[0].version == 20


def test_missing_kernel_is_an_error_without_cpu_fallback():
    model = parse_graph("(float[2,2] x) => (float y) { y = Det(x) }")
    for target, severity, dtype in [("qnn-npu", "warning", 0), ("tensorrt", "error", 1)]:
        result = optimize_for_target(model, target)
        assert (find_finding("unsupported-operator", result).severity, result.exit_code) == (severity, dtype)


@pytest.mark.parametrize("perm", list(permutations(range(6)))[7::59], ids=str)
def test_any_transpose_is_reduced_to_the_rank_limit(perm):
    text = f"""(float[216] x) => (float[216] y) <int64[6] s = {{2, 3, 2, 3, 2, 3}}, int64[1] flat = {{216}}> {{
        r = Reshape(x, s) t = Transpose<perm={list(perm)}>(r) y = Reshape(t, flat) }}"""
    inferred = onnx.shape_inference.infer_shapes(optimize_for_device(text, "coreml"))
    assert max(len(info.type.tensor_type.shape.dim) for info in inferred.graph.value_info) <= 5


@pytest.mark.parametrize("step", ["Tanh(r)", "LayerNormalization(r, g)"])
def test_per_operator_rank_limit_applies(step):
    optimize_for_device(f"(float[2,3,2,3,4] r, float[4] g) => (float[2,3,2,3,4] y) {{ y = {step} }}", "qnn-npu")


def test_the_printed_options_fix_every_input():
    text = """(float[batch,3,?,?] image, int64[batch,seq] ids) => (float[batch,3,?,?] y, int64[batch,seq] z) {
        y = Relu(image) z = Neg(ids) }"""
    advice = find_finding("dynamic-input", analyze_for_target(parse_graph(text), "qnn-npu")).advice
    assert advice.endswith(": --dim batch=1 --dim seq=128 --shape image=1,3,224,224")
    result_model = optimize_for_target(
        parse_graph(text), "qnn-npu", dims={"batch": 1, "seq": 128}, shapes={"image": (1, 3, 9, 9)}
    )
    assert result_model.exit_code == 0


def test_consecutive_linear_layers_keep_the_conv_layout():
    text = """(float[2,3,2] x) => (float[2,3,2] y) <float[2,2] v = {1, 2, 3, 4}, float[2,2] w = {4, -3, 2, 1}> {
        a = MatMul(x, v) b = Relu(a) c = MatMul(b, w) y = Add(c, x) }"""
    assert Counter(list_ops(optimize_for_device(text, "qnn-npu"))) == {
        "Reshape": 2,
        "Transpose": 2,
        "Conv": 2,
        "Relu": 1,
        "Add": 1,
    }


ATTENTION = "(float[1,2,3,4] q, float[1,2,3,4] k, float[1,2,3,4] v) => (float[1,2,3,4] y) { y = Attention(q, k, v) }"


@pytest.mark.parametrize("target", ["coreml", "tensorrt@10.0", "ort-cpu@1.20"])
def test_attention_is_decomposed_for_a_target_without_it(target):
    assert "Softmax" in list_ops(optimize_for_device(ATTENTION, target, 23))


def test_another_missing_operator_leaves_attention_alone():
    text = ATTENTION.replace("y) {", "y, float[1,2,3,4] z) { z = Swish(q)")
    assert sorted(list_ops(optimize_for_target(parse_graph(text, 25), "ort-cpu").model)) == [
        "Attention",
        "Mul",
        "Sigmoid",
    ]


@pytest.mark.parametrize(("version", "kept"), [("", False), ("@2026.3", False), ("@2026.4", True)])
def test_an_unknown_version_may_be_the_oldest(version, kept):
    text = "(float[2] x) => (float[2] y) { y = Swish<alpha=1.702>(x) }"
    assert (list_ops(optimize_for_device(text, f"openvino-gpu{version}", 24)) == ["Swish"]) == kept


def test_every_profile_gives_its_sources():
    assert {name for name, target in load_builtin_rules().targets.items() if target.evidence == "probed"} == {
        "portable",
        "qnn-npu",
        "ort-cpu",
        "ort-wasm",
        "ort-webgpu",
        "openvino-cpu",
    }
    assert all({"operators", "opset"} & target.sources.keys() for target in load_builtin_rules().targets.values())
