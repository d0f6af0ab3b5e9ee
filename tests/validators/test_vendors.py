"""What the profiles that are derived from vendors' tables say about single nodes."""

import pytest

from onnxgraft.model.dtypes import DTYPES
from tests.support import assert_same_results, load_builtin_rules, optimize_for_target, parse_graph
from tests.validators.support import analyze_for_target


def list_findings(text, target, opset=18):
    findings = analyze_for_target(parse_graph(text, opset), target, only="remove-dead-code").findings
    return [finding.validator for finding in findings if finding.severity != "info"]


@pytest.mark.parametrize(
    ("target", "ops", "first_missing_opset"),
    [
        ("ort-cuda@1.30", "MaxPool InstanceNormalization Elu Selu", 22),
        ("ort-cuda@1.24", "Resize Pad", 19),
        ("ort-cuda@1.23", "Conv", 22),
        ("ort-cuda@1.23", "Reshape Cast", 21),
        ("directml", "GridSample ConstantOfShape", 20),
        ("directml", "ScatterND ScatterElements", 18),
    ],
)
def test_kernel_ends_at_an_opset(target, ops, first_missing_opset):
    profile = load_builtin_rules().get_target(target)
    for op in ops.split():
        dtype = DTYPES["int64" if op == "ConstantOfShape" else "float"]
        assert profile.find_kernel_opsets(op, dtype, 16) == range(16, first_missing_opset), op


@pytest.mark.parametrize(
    ("target", "present_ops", "missing_ops"),
    [
        ("ort-cuda@1.24", "com.microsoft.MultiHeadAttention", "Attention"),
        ("ort-cuda@1.25", "Attention", "Det"),
        ("directml", "com.microsoft.Gelu", "Gelu NonMaxSuppression Compress Loop Scan"),
        ("coreml", "Gather Where Pad BatchNormalization", "Range"),
        ("coreml@1.25", "Gather BatchNormalization", "Where Pad"),
        ("tensorrt@8.5", "NonZero", "LayerNormalization"),
    ],
)
def test_operators_of_a_release(target, present_ops, missing_ops):
    profile = load_builtin_rules().get_target(target)
    ops = f"{present_ops} {missing_ops}".split()
    assert [op for op in ops if profile.can_run(op, DTYPES["float"])] == present_ops.split()


def test_older_cpu_release_lacks_the_dtypes_that_came_later():
    text = "(int32[2,2] x) => (int32[2,2] y) { y = Trilu(x) }"
    assert [list_findings(text, f"ort-cpu@{version}") for version in ("1.28", "1.29")] == [["unsupported-operator"], []]


@pytest.mark.parametrize(
    "text",
    [
        "(int64[3] x) => (int64[3] y) <int64 k = {1}> { y = Clip(x, k) }",
        "(int64[3] x) => (int64[3] y) <int64 k = {0}> { y = CumSum(x, k) }",
        "(bool[3] x) => (int64[1,N] y) { y = NonZero(x) }",
    ],
)
def test_tensorrt_accepts_dtypes_that_its_table_omits(text):
    assert list_findings(text, "tensorrt") == []


@pytest.mark.parametrize(("dilation", "expected"), [(1, []), (2, ["unsupported-operator"])])
def test_tensorrt_rejects_a_dilated_max_pool(dilation, expected):
    text = f"""(float[1,1,5,5] x) => (float[1,1,H,W] y) {{
        y = MaxPool<kernel_shape=[2, 2], dilations=[{dilation}, 1]>(x) }}"""
    assert list_findings(text, "tensorrt") == expected


@pytest.mark.parametrize(
    "body",
    [
        "k = Concat<axis=2>(past, q) v = Concat<axis=2>(past, u) y = Attention(q, k, v)",
        'y, k, v = Attention(q, q, u, "", past, past)',
    ],
    ids=["cache beside the node", "cache in the node"],
)
def test_tensorrt_gets_no_attention_with_a_past(body):
    original = parse_graph(
        f"""(float[1,2,3,8] q, float[1,2,3,8] u, float[1,2,5,8] past)
        => (float[1,2,3,8] y, float[1,2,8,8] k, float[1,2,8,8] v) {{ {body} }}""",
        23,
    )
    result = optimize_for_target(original, "tensorrt@10.15")
    assert result.exit_code == 0
    assert all(len(node.input) <= 4 and len(node.output) == 1 for node in result.model.graph.node)
    assert_same_results(original, result.model)


def test_core_ml_limits_only_the_dimensions_of_convolutions():
    relu = "(float[1,1,1,16385] x) => (float[1,1,1,16385] y) { y = Relu(x) }"
    assert list_findings(relu, "coreml") == []
    for op in ("Conv", "ConvTranspose"):
        text = relu.replace("{ y = Relu(x)", f"<float[1,1,1,1] w = {{2}}> {{ y = {op}(x, w)")
        assert list_findings(text, "coreml") == ["conv-dimension-too-large"]


def test_core_ml_runs_as_an_ml_program_and_cuda_is_verified_without_tf32():
    catalogue = load_builtin_rules()
    assert catalogue.get_target("coreml").get_backend().options == {"ModelFormat": "MLProgram"}
    assert catalogue.get_target("ort-cuda").get_backend(for_verification=True).options == {"use_tf32": "0"}


def test_partial_rotary_embedding_has_the_head_count_that_release_1_23_needs():
    original = parse_graph(
        """(float[B,2,S,6] x, float[B,S,2] c, float[B,S,2] s) => (float[B,2,S,6] y)
        <int64[1] zero = {0}, int64[1] four = {4}, int64[1] six = {6}, int64[1] last = {3}> {
        a = Slice(x, zero, four, last) b = Slice(x, four, six, last) r = RotaryEmbedding(a, c, s)
        y = Concat<axis=-1>(r, b) }""",
        23,
    )
    result = optimize_for_target(original, "ort-cpu@1.23").model
    attributes = {attribute.name: attribute.i for attribute in result.graph.node[-1].attribute}
    assert (attributes["rotary_embedding_dim"], attributes["num_heads"]) == (4, 2)
    assert_same_results(original, result)
