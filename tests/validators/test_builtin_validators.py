"""Each built-in validator fires, is skipped by its gate, and is satisfied by its workaround."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from tests.support import assert_same_results, load_builtin_rules, make_random_feeds, optimize_for_target, parse_graph
from tests.validators.support import analyze_for_target, find_finding


@dataclass
class Case:
    text: str
    target: str
    silent: str = ""  # a target that its gate or profile excludes; without one, it applies to every target
    fixed: str = ""  # for a defect that only the model's author can fix, the model without it
    options: dict = field(default_factory=dict)  # what the user must add for the workaround
    opset: int = 18
    samples: dict | None = None  # for a validator that reads value ranges


def make_requantize_graph(scale="0.5", other="0.5", zero="uint8 z = {128}"):
    return f"""(float[2,3] x) => (float[2,3] y) <float s = {{{scale}}}, float t = {{{other}}}, {zero}> {{
        q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, t, z) }}"""


def make_per_axis_graph(axis):
    return f"""(int8[2,3] x) => (float[2,3] y) <float[3] s = {{1, 2, 3}}> {{
        y = DequantizeLinear<axis={axis}>(x, s) }}"""


RELU = "(float[N,3] x) => (float[N,3] y) { y = Relu(x) }"
FIXED_RELU = RELU.replace("N", "2")
LONG_CONV = "(float[N,1,16385] x) => (float[N,1,16385] y) <float[1,1,1] w = {2}> { y = Conv(x, w) }"

DECODER = """(int64[B,S] input_ids, int64[B,T] attention_mask, float[B,1,P,2] past_key)
    => (float[B,S,2] logits, float[B,1,T,2] present_key) <int64[1] one = {1}, float[2,2] table = {1, 2, 3, 4}> {
    logits = Gather(table, input_ids) k = Unsqueeze(logits, one) present_key = Concat<axis=2>(past_key, k) }"""

CASES = {
    # Their workarounds change the interface, and are tested in tests/rules/decoder.
    "decoder-computes-all-logits": Case(DECODER, "portable", fixed=FIXED_RELU),
    "decoder-copies-cache": Case(DECODER, "ort-cpu", "portable", fixed=FIXED_RELU),
    "unsupported-operator": Case("(float[2,3] x) => (float[2,3] y) { y = Mish(x) }", "coreml", "ort-cpu"),
    "unknown-operator": Case(
        "(float[2] x) => (float[2] y) { y = acme.Magic(x) }", "ort-cpu", "portable", fixed=FIXED_RELU
    ),
    "opset-too-new": Case(
        "(float[2,3] x, float[3] g) => (float[2,3] y) { y = RMSNormalization(x, g) }",
        "tensorrt@10.0",
        "tensorrt@10.15",
        opset=23,
    ),
    "value-overflows-float16": Case(
        """(float[2,2] x) => (float[2,2] y) <float[2,2] w = {1e6, 2, 3, 1e6}, float[2] g = {1, 2}> {
        m = MatMul(x, w) y = LayerNormalization(m, g) }""",
        "openvino-gpu",
        "openvino-cpu",
        samples={"x": np.full((2, 2), 20, np.float32)},
    ),
    "norm-overflows-float16": Case(
        """(float[2,4] x) => (float[2,4] y) <int64[1] a = {1}, float e = {1e-6}, float gain = {400}> {
        l = Mul(x, gain) s = Mul(l, l) m = ReduceMean(s, a) v = Add(m, e) r = Sqrt(v) y = Div(l, r) }""",
        "qnn-npu@1.22",
        "openvino-npu",
    ),
    "inexact-integer": Case(
        "(float[4] x, float[4] z) => (bool[4] y) { a = Ceil(x) b = Floor(z) y = Less(a, b) }", "qnn-npu", "openvino-npu"
    ),
    "integer-table": Case(
        """(bool[3] b) => (float[3,2] y) <uint8[2,2] t = {1, 2, 3, 200}, float s = {0.1}, uint8 z = {3}> {
        i = Cast<to=6>(b) r = Gather(t, i) y = DequantizeLinear(r, s, z) }""",
        "qnn-npu",
        "openvino-npu",
    ),
    "rank-too-high": Case(
        """(float[2,4,4,3] x) => (float[8,4,3] y) <int64[6] s = {2, 2, 2, 2, 2, 3}, int64[3] z = {8, 4, 3}> {
        r = Reshape(x, s) t = Transpose<perm=[0, 1, 3, 2, 4, 5]>(r) y = Reshape(t, z) }""",
        "qnn-npu",
        "openvino-npu",
    ),
    "dimension-too-large": Case(
        RELU.replace("3", "16385"), "coreml@1.22", "coreml@1.23", fixed=RELU.replace("3", "16384")
    ),
    "dynamic-input": Case(RELU, "openvino-npu", "openvino-cpu", options={"dims": {"N": 3}}),
    "data-dependent-shape": Case(
        "(float[4] x) => (int64[1,M] y) { y = NonZero(x) }", "openvino-npu", "openvino-gpu", fixed=FIXED_RELU
    ),
    "sizes-on-cpu": Case(
        """(float[N,3] x) => (float[M,3] y) <int64[2] k = {2, 1}> {
        n = Shape(x) m = Mul(n, k) z = ConstantOfShape(m) y = Concat<axis=0>(x, z) }""",
        "ort-cuda",
        "ort-cpu",
        options={"dims": {"N": 3}},
    ),
    "scores-too-large": Case(
        """(float[1,5,2048,2] q, float[1,5,2,2048] k, float[1,5,2048,2] v) => (float[1,5,2048,2] y) {
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }""",
        "openvino-npu",
        "openvino-cpu",
    ),
    "wide-concat": Case(
        "(float[2] a, float[2] b) => (float[18] y) { y = Concat<axis=0>(a, b, a, b, a, b, a, b, b) }",
        "ort-webgpu@1.22",
        "ort-webgpu@1.23",
    ),
    "missing-shape": Case(
        "(float[] x) => (float[A,B] y) { y = Relu(x) }", "portable", options={"shapes": {"x": (2, 3)}}
    ),
    "foldable-constant": Case(
        "(float[2] x) => (float[2] y) <float[2] c = {1, 2}> { e = Exp(c) y = Add(x, e) }", "portable"
    ),
    "bad-quantisation-scale": Case(make_requantize_graph("0", "0"), "portable", fixed=make_requantize_graph()),
    "bad-quantisation-shape": Case(make_per_axis_graph(0), "portable", fixed=make_per_axis_graph(1)),
    "mismatched-quantisation": Case(make_requantize_graph(other="0.25"), "portable", fixed=make_requantize_graph()),
    "quantised-mask": Case(make_requantize_graph("1e36", "1e36"), "portable", fixed=make_requantize_graph()),
    "unquantised-island": Case(
        """(float[2,3] x) => (uint8[3,2] y) <float s = {0.5}, float t = {0.01}, uint8 z = {100}> {
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) m = Transpose(d) c = Softmax(m)
        y = QuantizeLinear(c, t, z) }""",
        "qnn-npu",
        "ort-cpu",
    ),
    "batched-constant-matmul": Case(
        "(float[N,2,3] x) => (float[N,2,1] y) <float[1,3,1] w = {1, 2, 3}> { y = MatMul(x, w) }",
        "openvino-gpu@2026.1",
        "openvino-gpu@2026.2",
    ),
    "unit-axis-blocks-fusion": Case(
        """(float[N,3] x, float[3,2] w, float[N,1,2] r) => (float[N,1,2] y) <int64[1] k = {1}> {
        p = MatMul(x, w) u = Unsqueeze(p, k) y = Add(r, u) }""",
        "openvino-gpu",
        "openvino-cpu",
    ),
    "movement-blocks-fusion": Case(
        """(float[N,3] x, float[3,2] w) => (float[2,N] y) <float[2,1] c = {3, 4}> {
        p = MatMul(x, w) t = Transpose(p) y = Mul(t, c) }""",
        "openvino-gpu",
        "ort-cuda",
    ),
    "mask-overflows-float16": Case(
        """(float[3,3] s, bool[3,3] k) => (float[3,3] y) <float low = {-3e38}, bool[3] first = {1, 0, 0}> {
        keep = Or(k, first) t = Where(keep, s, low) y = Softmax(t) }""",
        "openvino-npu",
        "openvino-cpu",
        options={"enable": "clamp-masks"},
    ),
    "nan-guard": Case(
        """(float[2,3] s) => (float[2,3] y) <float zero = {0}> { p = Softmax(s) n = IsNaN(p) y = Where(n, zero, p) }""",
        "qnn-npu",
        "ort-cpu",
        options={"enable": "drop-nan-guard"},
    ),
    "negative-index": Case(
        "(float[2,5] x) => (float[2,3] y) <int64[3] i = {-1, 2, -5}> { y = Gather<axis=1>(x, i) }",
        "qnn-npu@1.19",
        "qnn-npu",
    ),
    "linear-layer": Case(
        """(float[2,4,3] x) => (float[2,4,2] y) <float[3,2] w = {1, 2, 3, 4, 5, 6}, float[2] b = {7, 8}> {
        p = MatMul(x, w) y = Add(p, b) }""",
        "qnn-npu",
        "coreml",
    ),
    "varying-gemm-operand": Case(
        "(float[2,3] a, float[4,3] b, float[4] c) => (float[2,4] y) { y = Gemm<transB=1, alpha=2.0>(a, b, c) }",
        "coreml",
        "qnn-npu",
    ),
    "varying-slice-bounds": Case(
        """(float[N] x, float[9] table) => (float[N] y) <int64[1] zero = {0}> {
        n = Shape(x) part = Slice(table, zero, n) y = Add(x, part) }""",
        "coreml",
        "tensorrt",
        options={"dims": {"N": 3}},
    ),
    "varying-reshape": Case(
        "(float[N,4] x) => (float[M,2] y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }",
        "coreml",
        "tensorrt",
        options={"dims": {"N": 3}},
    ),
    "conv-dimension-too-large": Case(LONG_CONV, "coreml", "ort-cpu", fixed=LONG_CONV.replace("16385", "16384")),
    "grouped-attention": Case(
        "(float[1,4,3,8] q, float[1,2,3,8] k) => (float[1,4,3,8] y) { y = Attention(q, k, k) }",
        "ort-cuda@1.25.1",
        "ort-cuda@1.26",
        opset=23,
    ),
    "nonzero-zero-point": Case(make_requantize_graph(), "tensorrt", "ort-cuda"),
    "slow-dynamic-input": Case(RELU, "directml", "ort-cuda", options={"dims": {"N": 3}}),
}


def build_model(text, opset):
    model = parse_graph(text, opset)
    model.opset_import.add(domain="acme", version=1)
    return model


def analyze_case(name, model, target):
    return find_finding(name, analyze_for_target(model, target))


def test_every_validator_has_a_case():
    assert CASES.keys() == load_builtin_rules().validators.keys()


@pytest.mark.parametrize("name", CASES)
def test_validator_reports_its_case(name):
    case = CASES[name]
    assert analyze_case(name, build_model(case.text, case.opset), case.target).found


@pytest.mark.parametrize("name", CASES)
def test_validator_skips_other_targets(name):
    case = CASES[name]
    model = build_model(case.text, case.opset) if case.silent else parse_graph(case.fixed or RELU)
    assert analyze_case(name, model, case.silent or case.target) is None


@pytest.mark.parametrize("name", CASES)
def test_workaround_removes_the_finding(name):
    case = CASES[name]
    original = build_model(case.text, case.opset)
    if case.fixed or case.options:
        assert find_finding(name, optimize_for_target(original, case.target)).remaining
    if case.fixed:
        assert analyze_case(name, parse_graph(case.fixed), case.target) is None
        return
    result = optimize_for_target(original, case.target, inputs=case.samples, **case.options).model
    assert find_finding(name, analyze_for_target(result, case.target, only="remove-dead-code")) is None
    assert_same_results(original, result, make_random_feeds(result))
