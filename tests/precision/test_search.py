"""The search on small models. Only the size objective has a result that no timing decides."""

import json

import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import list_ops, optimize_for_target, run_model, write_pack


def search(model, samples, **options):
    return optimize_for_target(model, **{"target": "ort-cpu", "objective": "size", "inputs": samples, **options})


def measure_errors(path, result, scale=1):
    """The relative L2 error of each output, on inputs that the search has not seen."""
    x = scale * np.random.default_rng(2).normal(size=(256, 64)).astype(np.float32)
    pairs = zip(run_model(onnx.load(path), x=x), run_model(result.model, x=x), strict=True)
    return [np.linalg.norm(actual - expected) / np.linalg.norm(expected) for expected, actual in pairs]


def test_a_larger_budget_gives_a_smaller_file_and_each_holds(mlp, samples):
    sizes = [mlp.stat().st_size]
    for max_error in (0.002, 0.03, 0.3):
        result = search(mlp, samples, max_error=max_error)
        report = result.precision
        assert 0 < report.error <= max_error
        assert max(measure_errors(mlp, result)) == pytest.approx(report.error, rel=0.15)
        assert (report.calibration_count, report.held_out_count) == (6, 3)
        sizes.append(result.model.ByteSize())
    assert sizes == sorted(set(sizes), reverse=True) and sizes[2] < 0.35 * sizes[0]


@pytest.mark.parametrize("target", ["ort-cpu", "portable", "qnn-npu"])
def test_the_budget_holds_when_speed_is_the_objective(mlp, samples, target):
    result = search(
        mlp, samples, target=target, max_error=0.05, objective="speed", dims={"N": 48} if "npu" in target else {}
    )
    assert result.precision.error <= 0.05 and result.exit_code == 0
    assert target == "ort-cpu" or {node.domain for node in result.model.graph.node} == {""}


def test_a_budget_of_zero_changes_nothing(mlp, samples):
    result = search(mlp, samples, max_error=0)
    assert not result.precision.recipes and "budget" in result.precision.note
    assert list_ops(result.model) == list_ops(optimize_for_target(mlp, "ort-cpu").model)


def test_a_site_whose_error_is_amplified_keeps_its_precision(create_model, samples):
    generator = np.random.default_rng(0)
    model = create_model(
        """(float[N,64] x) => (float[N,64] y) {
            phase = MatMul(x, large)  wave = Sin(phase)  y = MatMul(wave, small) }""",
        large=generator.normal(size=(64, 64)) * 1000,
        small=generator.normal(size=(64, 64)),
    )
    sensitive, ordinary = search(model, samples, max_error=0.03).precision.sites
    assert (sensitive.name, sensitive.rule) == ("phase", None) and ordinary.rule
    assert sensitive.sensitivity > 10 * ordinary.sensitivity


def test_only_the_chosen_outputs_are_measured(mlp, samples):
    result = search(mlp, samples, max_error=0.001, metric_outputs="z")
    y_error, z_error = measure_errors(mlp, result)
    assert z_error <= 0.001 < y_error


def test_a_metric_function_gets_the_outputs_by_name(mlp, samples):
    def compute_largest_error(expected, actual):
        return np.abs(actual["y"] - expected["y"]).max()

    report = search(mlp, samples, max_error=5, metric=compute_largest_error).precision
    assert report.metric == "compute_largest_error" and 0.1 < report.error <= 5 and report.recipes


@pytest.mark.parametrize(("metric", "max_error"), [("cosine", 0.0005), ("top1", 0.1)])
def test_other_metrics_hold(mlp, samples, metric, max_error):
    report = search(mlp, samples, max_error=max_error, metric=metric).precision
    assert report.recipes and report.error <= max_error
    assert report.error == pytest.approx(1 - min(output[metric] for output in report.outputs.values()))


def test_a_config_replays_to_the_same_bytes_without_samples(mlp, samples, tmp_path):
    config, first, second = (tmp_path / name for name in ("config.json", "first.onnx", "second.onnx"))
    options = {"only": "quantize-dynamic", "max_error": 0.03, "save_config": config}
    search(mlp, samples, **options).save(first)
    assert json.loads(config.read_text())["precision"]["statistics"]
    assert onnxgraft.optimize(mlp, second, config=config).precision is None
    assert first.read_bytes() == second.read_bytes()


def test_a_config_is_refused_for_a_model_without_its_sites(mlp, samples, tmp_path):
    search(mlp, samples, max_error=0.03, save_config=tmp_path / "config.json")
    with pytest.raises(onnxgraft.InputError, match=r"config\.json: its rule for '\w+' does not apply"):
        onnxgraft.optimize(onnx.compose.add_prefix(onnx.load(mlp), "other_"), config=tmp_path / "config.json")


@pytest.mark.parametrize(("max_error", "is_applied"), [(0.001, False), (0.2, True)])
def test_a_users_lossy_rule_is_a_candidate(create_model, samples, tmp_path, max_error, is_applied):
    rule = {"name": "drop_correction", "match": "y = Sub(x, MatMul(x, const w))", "replace": "y => x"}
    capability = {
        "flag": "drop",
        "description": "Drops it.",
        "numerics": "lossy",
        "bound": {"l2": 0.1},
        "rules": [rule],
    }
    pack = write_pack(tmp_path / "pack.json", capabilities=[capability])
    model = create_model(
        "(float[N,64] x) => (float[N,64] y) { a = Abs(x)  m = MatMul(a, w)  s = Sub(a, m)  y = Sin(s) }",
        w=np.random.default_rng(0).uniform(-0.009, 0.009, (64, 64)),
    )
    result = search(model, samples, rules=pack, max_error=max_error)
    assert ("drop/drop_correction" in result.precision.recipes) == is_applied
    assert (list_ops(result.model) == ["Abs", "Sin"]) == is_applied


def test_a_gemm_with_a_residual_is_quantised(create_model, samples):
    weights = np.random.default_rng(0).normal(size=(64, 64))
    model = create_model("(float[N,64] x) => (float[N,64] y) { y = Gemm<transB=1>(x, w, x) }", w=weights)
    report = search(model, samples, only="quantize-dynamic", max_error=0.03).precision
    assert sum(report.recipes.values()) == 1 and report.error < 0.03


def test_a_residual_block_after_a_pool_becomes_one_chain_of_groups(create_model):
    generator = np.random.default_rng(0)
    model = create_model(
        """(float[1,8,16,16] x) => (float[1,8,8,8] y) {
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  a = Conv<pads=[1,1,1,1]>(p, first)  r = Relu(a)
            b = Conv<pads=[1,1,1,1]>(r, second)  s = Add(b, p)  y = Relu(s) }""",
        first=generator.normal(size=(8, 8, 3, 3)) / 8,
        second=generator.normal(size=(8, 8, 3, 3)) / 8,
    )
    result = optimize_for_target(model, "ort-cpu", enable="quantize-static")
    assert {rule.split("/")[1] for rule in result.precision.recipes} == {"static_conv", "static_conv_with_residual"}
    assert list_ops(result.model)[:3] == ["MaxPool", "Min", "QuantizeLinear"] and result.after["QuantizeLinear"] == 4


def test_a_rare_large_error_in_a_calibration_batch_limits_the_choice(mlp, samples):
    options = {"only": "quantize-dynamic", "max_error": 0.03, "metric_outputs": "z"}
    assert search(mlp, samples, **options).precision.error > 0
    side = next(onnx.numpy_helper.to_array(w) for w in onnx.load(mlp).graph.initializer if w.name == "side")
    null_space = np.linalg.svd(side.T)[2][32:]  # inputs for which z is almost 0, unlike its error
    np.savez(samples / "1.npz", x=null_space + np.float32(0.001))
    assert search(mlp, samples, **options).precision.error < 1e-6


def test_nothing_is_lossy_unless_it_is_asked_for(mlp, samples):
    result = search(mlp, samples)
    assert result.precision is None and max(measure_errors(mlp, result)) < 1e-6


def test_an_enabled_recipe_applies_everywhere_and_accepts_zero_and_empty_inputs(mlp):
    result = optimize_for_target(mlp, "ort-cpu", enable="quantize-dynamic")
    assert sum(result.precision.recipes.values()) == 3 and max(measure_errors(mlp, result, scale=1000)) < 0.05
    for row_count in (0, 2):
        y, z = run_model(result.model, x=np.zeros((row_count, 64), np.float32))
        assert y.shape == (row_count, 32) and np.isfinite(y).all() and not z.any()


def test_a_search_that_is_out_of_time_still_keeps_the_budget(mlp, samples):
    assert search(mlp, samples, max_error=0.03, tune_budget=1e-3).precision.error <= 0.03


@pytest.mark.parametrize(
    ("precision", "target"), [("float16", "ort-cuda"), ("float16", "portable"), ("bfloat16", "ort-cuda")]
)
def test_conversion_halves_the_file_and_keeps_the_interface(mlp, precision, target):
    model = optimize_for_target(mlp, target, precision=precision).model
    onnx.checker.check_model(model, full_check=True)
    assert model.ByteSize() < 0.55 * mlp.stat().st_size
    assert {info.type.tensor_type.elem_type for info in [*model.graph.input, *model.graph.output]} == {1}


def test_float16_leaves_values_that_would_overflow_in_float32(create_model, samples, tmp_path):
    generator = np.random.default_rng(0)
    model = create_model(
        """(float[N,64] x) => (float[N,64] y) {
            a = MatMul(x, first)  t = Tanh(a)  huge = MatMul(t, second)  r = Relu(huge)  y = MatMul(r, third) }""",
        first=generator.normal(size=(64, 64)) / 8,
        second=generator.uniform(-16000, 16000, (64, 64)),
        third=generator.normal(size=(64, 64)),
    )
    onnx.save(model, path := tmp_path / "model.onnx")
    result = optimize_for_target(path, "ort-cuda", precision="float16", inputs=samples)
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    dtypes = {info.name: info.type.tensor_type.elem_type for info in [*graph.value_info, *graph.output]}
    assert [dtypes[node.output[0]] for node in graph.node if node.op_type == "MatMul"] == [10, 1, 1]
    assert measure_errors(path, result)[0] < 0.005


def test_float16_without_samples_sees_the_large_values_of_a_frequent_token(create_model):
    generator = np.random.default_rng(0)
    table = generator.normal(size=(30000, 16))
    table[1] = 10000
    model = create_model(
        "(int64[N,S] ids) => (float[N,S,16] y) { rows = Gather(table, ids)  y = MatMul(rows, w) }",
        table=table,
        w=generator.uniform(0.5, 1, (16, 16)),
    )
    report = optimize_for_target(model, "ort-cuda", precision="float16").precision
    assert [site.rule for site in report.sites if site.op == "MatMul"] == ["store-float16/store_weights_in_half"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": None}, "--max-error needs --inputs"),
        ({"inputs": [{"x": np.ones((1, 64), np.float32)}] * 2}, "at least 3 batches"),
        ({"max_error": -1}, "non-negative"),
        ({"max_error": float("nan")}, "finite"),
        ({"metric": "l3"}, "unknown metric 'l3'"),
        ({"metric_outputs": "yy"}, "no output 'yy'"),
        ({"objective": "memory"}, "unknown objective"),
        ({"precision": "int3"}, "unknown precision"),
    ],
)
def test_bad_options_are_named(mlp, samples, options, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        search(mlp, samples, **{"max_error": 0.05, **options})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones((2, 63), np.float32)}, "63"),
        ({"input": np.ones((2, 64), np.float32)}, "input"),
        ({"x": np.full((2, 64), np.nan, np.float32)}, "NaN"),
    ],
)
def test_a_malformed_sample_is_named_and_nothing_is_written(mlp, samples, tmp_path, arrays, message):
    np.savez(samples / "5.npz", **arrays)
    with pytest.raises(onnxgraft.InputError, match=rf"5\.npz: .*{message}"):
        onnxgraft.optimize(mlp, tmp_path / "out.onnx", max_error=0.05, inputs=samples)
    assert not (tmp_path / "out.onnx").exists()
