"""Values that overflow on a device that computes in float16, and the rewrites that keep them in range."""

import json

import numpy as np
import onnx
import pytest

from onnxgraft.equivalence.metrics import compute_relative_l2
from onnxgraft.runtimes import open_session
from tests.support import (
    assert_same_results,
    list_ops,
    make_random_feeds,
    optimize_for_target,
    parse_graph,
    require_target_backend,
    run_model,
    write_pack,
)
from tests.validators.support import analyze_for_target, find_finding

LARGE_RMS_NORM = """(float[1,4,8] x) => (float[1,4,8] y) <float gain = {400}, float[8] scale = {1,1,1,1,1,1,1,1}> {
    large = Mul(x, gain)  y = RMSNormalization(large, scale) }"""


def build_residual_model(gain):
    """Two pre-norm blocks, the first of which adds values of about `gain` to the residual stream."""
    model = parse_graph("""(float[1,4,8] x) => (float[1,4,8] y) <float[8] gamma = {1,2,1,2,1,2,1,2}> {
        n1 = LayerNormalization(x, gamma)   h1 = MatMul(n1, w1)  r1 = Add(x, h1)
        n2 = LayerNormalization(r1, gamma)  h2 = MatMul(n2, w2)  r2 = Add(r1, h2)
        y = LayerNormalization(r2, gamma) }""")
    generator = np.random.default_rng(0)
    for name, scale in {"w1": gain, "w2": 1}.items():
        weights = generator.standard_normal((8, 8), np.float32) * np.float32(scale)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def measure_largest_value(model, feeds):
    traced = onnx.shape_inference.infer_shapes(model)
    traced.graph.output.extend(traced.graph.value_info)
    return max(np.abs(value).max() for value in run_model(traced, **feeds))


def measure_htp_error(model, original, feeds):
    session = open_session(require_target_backend("qnn-npu"), model.SerializeToString(), optimize=True)
    assert session.list_fallbacks() == []
    return compute_relative_l2(run_model(original, **feeds), session.run(feeds))


@pytest.mark.parametrize("target", ["qnn-npu", "openvino-gpu", "coreml"])
def test_residual_stream_is_rescaled_into_range(target):
    model = build_residual_model(gain=20_000)
    feeds = make_random_feeds(model)
    result = optimize_for_target(model, target, inputs=feeds)
    assert find_finding("value-overflows-float16", result).state == "cured"
    assert measure_largest_value(model, feeds) > 65504 > 4 * measure_largest_value(result.model, feeds)
    assert_same_results(model, result.model, tolerance=1e-5)


def test_rescaled_residual_stream_is_accurate_on_the_htp():
    model = build_residual_model(gain=20_000)
    feeds = make_random_feeds(model)
    assert not measure_htp_error(model, model, feeds) < 0.1
    assert measure_htp_error(optimize_for_target(model, "qnn-npu", inputs=feeds).model, model, feeds) < 0.01


@pytest.mark.parametrize(("gain", "target"), [(10, "qnn-npu"), (20_000, "ort-cpu")])
def test_model_is_not_rescaled_without_overflow(gain, target):
    model = build_residual_model(gain)
    result = optimize_for_target(model, target, inputs=make_random_feeds(model))
    assert find_finding("value-overflows-float16", result) is None and "Mul" not in list_ops(result.model)


def test_analyze_finds_overflow_on_generated_inputs():
    analysis = analyze_for_target(build_residual_model(gain=20_000), "qnn-npu")
    assert {location.name for location in find_finding("value-overflows-float16", analysis).found} == {"h1", "r1", "r2"}
    assert "rescale-activations" in analysis.capabilities


def test_output_beyond_float16_remains_a_finding():
    model = parse_graph("(float[2,2] x) => (float[2,2] y) <float[2,2] w = {1e5,2,3,1e5}> { y = MatMul(x, w) }")
    result = optimize_for_target(model, "qnn-npu", inputs={"x": np.ones((2, 2), np.float32)})
    assert find_finding("value-overflows-float16", result).state == "open"
    assert_same_results(model, result.model)


def test_config_replays_rescaling_without_samples(tmp_path):
    model, config = build_residual_model(gain=20_000), tmp_path / "config.json"
    result = optimize_for_target(model, "qnn-npu", inputs=make_random_feeds(model), save_config=config)
    assert json.loads(config.read_text())["magnitudes"]["r1"] > 65504
    assert optimize_for_target(model, None, config=config).model == result.model


@pytest.mark.parametrize("opset", [None, 21])
def test_rms_norm_of_large_values_is_accurate_on_the_htp(opset):
    """At opset 21 the norm is decomposed, and its squares would overflow."""
    model = parse_graph(LARGE_RMS_NORM, opset=23)
    result = optimize_for_target(model, "qnn-npu", opset=opset).model
    assert measure_htp_error(result, model, make_random_feeds(model)) < 0.01


def test_decomposed_norm_is_rescaled_unless_its_input_is_known_to_be_small():
    def is_rescaled(source, **options):
        model = parse_graph(f"""(float[2,8] x) => (float[2,8] y) <int64[1] axes = {{1}}, float e = {{1e-6}}> {{
            a = {source}  s = Mul(a, a)  m = ReduceMean(s, axes)  v = Add(m, e)  r = Sqrt(v)  y = Div(a, r) }}""")
        result = optimize_for_target(model, "qnn-npu", opset=18, **options).model
        assert_same_results(model, result, {"x": np.float32([[0] * 8, [900] * 8])})
        return "ReduceMax" in list_ops(result)

    assert is_rescaled("Relu(x)") and is_rescaled("Relu(x)", inputs={"x": np.full((2, 8), 900, np.float32)})
    assert not is_rescaled("Tanh(x)") and not is_rescaled("Relu(x)", inputs={"x": np.ones((2, 8), np.float32)})


def test_comparison_on_the_cpu_tolerates_inexact_integers_from_the_htp():
    model = parse_graph("""(float[4] x) => (bool[4,N] y) <float zero = {0}, float one = {1}, int64 k = {0},
        int64[2] s = {4, 1}> {
        c = Ceil(x)  t = CumSum(c, k)  u = Reshape(t, s)  total = ReduceSum<keepdims=0>(c)  length = Cast<to=7>(total)
        n = Cast<to=1>(length)  r = Range(zero, n, one)  y = Less(r, u) }""")
    feeds, result = {"x": np.float32([0.5, 1.5, 0.2, 2.5])}, optimize_for_target(model, "qnn-npu")
    assert find_finding("inexact-integer", result).state == "cured"
    session = open_session(require_target_backend("qnn-npu"), result.model.SerializeToString(), optimize=True)
    actual, expected = session.run(feeds)[0], run_model(model, **feeds)[0]
    np.testing.assert_array_equal(actual[:, : expected.shape[1]], expected)


def test_quantised_embedding_table_runs_on_the_htp():
    model = parse_graph("""(int64[1,3] i) => (float[1,3,2] y) <uint8[3,2] t = {1,2,3,4,5,200}, float s = {0.1},
        uint8 z = {3}> { rows = Gather(t, i)  d = DequantizeLinear(rows, s, z)  y = Relu(d) }""")
    assert measure_htp_error(optimize_for_target(model, "qnn-npu").model, model, {"i": np.int64([[2, 0, 1]])}) < 0.01


def test_contrib_skip_norms_run_on_the_htp():
    model = parse_graph("""(float[1,2,4] x, float[1,2,4] skip) => (float[1,2,4] y) <float[4] g = {1,2,3,4}> {
        a, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(x, skip, g)
        y = com.microsoft.SkipLayerNormalization(a, total, g, g) }""")
    assert measure_htp_error(optimize_for_target(model, "qnn-npu").model, model, make_random_feeds(model)) < 0.01


def test_group_query_attention_with_a_cache_runs_on_the_htp():
    model = parse_graph("""(float[1,1,16] q, float[1,1,8] k, float[1,1,3,8] past, int32[1] last) => (float[1,1,16] y)
        <int32 total = {4}> {
        y, a, b = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, k, past, past, last, total) }""")
    feeds = make_random_feeds(model) | {"last": np.int32([3])}
    assert measure_htp_error(optimize_for_target(model, "qnn-npu").model, model, feeds) < 0.01


def test_capability_that_fails_only_on_the_device_is_disabled(tmp_path):
    require_target_backend("qnn-npu")
    rule = {"name": "abs_to_root", "match": "y = Abs(x: float)", "replace": "y => Sqrt(Mul(x, x))"}
    capability = {"flag": "abs-to-root", "numerics": "rounding", "default": True, "phase": "device", "rules": [rule]}
    model = parse_graph("(float[1,8] x) => (float[1,8] y) { y = Abs(x) }")
    result = optimize_for_target(
        model,
        "qnn-npu",
        rules=write_pack(tmp_path / "acme.json", capabilities=[capability]),
        inputs={"x": np.full((1, 8), 1000, np.float32)},
        verify=True,
    )
    assert "and the original has a relative L2 error of" in result.left_out["abs-to-root"]
    assert (list_ops(result.model), result.on_device.status) == (["Abs"], "verified")


def test_device_error_that_the_original_has_too_is_reported():
    require_target_backend("qnn-npu")
    model = parse_graph("(float[1,8] x) => (float[1,8] y) { y = Sin(x) }")
    feeds = {"x": np.linspace(9000, 9100, 8, dtype=np.float32)[None]}
    result = optimize_for_target(model, "qnn-npu", inputs=feeds, verify=True)
    assert (result.exit_code, result.verification.status, result.on_device.status) == (0, "verified", "unverified")
    assert "and the original has a relative L2 error of" in result.on_device.reason


def test_device_timeout_leaves_the_result_verified_on_the_cpu():
    require_target_backend("qnn-npu")
    model = parse_graph("(float[1,8] x) => (float[1,8] y) { y = Relu(x) }")
    result = optimize_for_target(model, "qnn-npu", verify=True, device_timeout=0.001)
    assert (result.exit_code, result.verification.status, result.on_device.status) == (0, "verified", "unverified")
    assert "within 0.001 s" in result.on_device.reason and "--device-timeout" in result.on_device.advice


def test_quantisation_error_is_measured_on_the_htp():
    model, generator = build_residual_model(gain=1), np.random.default_rng(1)
    require_target_backend("qnn-npu")
    batches = [{"x": generator.standard_normal((1, 4, 8), np.float32)} for _ in range(9)]
    settings = {"quantize-static-16.min_elements": 1}
    result = optimize_for_target(
        model, "qnn-npu", inputs=batches, max_error=0.1, only="quantize-static-16", set=settings
    )
    assert "QuantizeLinear" in list_ops(result.model) and "QNN" in result.precision.backend
    assert result.precision.error <= 0.1 and measure_htp_error(result.model, model, batches[0]) <= 0.1
