"""Int8 weights cannot saturate the x86 kernels that add two adjacent uint8 * int8 products in 16 bits."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.engine import RuleSet, create_rewriter
from onnxgraft.model.io.decode import decode_model
from onnxgraft.model.io.encode import to_proto
from onnxgraft.precision.measurement.statistics import collect_statistics
from onnxgraft.precision.plan import StatisticKey
from onnxgraft.runtimes import ORT_CPU, open_session
from tests.support import load_builtin_rules, run_model

DYNAMIC_RULES = [f"int8_per_{unit}{form}" for unit in ("tensor", "row") for form in ("", "_smoothed", "_rotated")]
MATMUL_CASES = [
    (rule_name, depth)
    for rule_name in (*DYNAMIC_RULES, "matmul_weights_int8", "quantize-static-16/static_matmul")
    for depth in (64, 33)
    if depth == 64 or "rotated" not in rule_name
]
# The input channels of a group, the output channels of a group, the group count, and the kernel's shape.
CONV_CASES = [(16, 16, 1, (3, 3)), (3, 16, 1, (3, 3)), (6, 8, 2, (3, 1)), (5, 8, 4, (3, 3)), (1, 2, 16, (3, 3))]
DEPTHWISE_CASES = [(1, 1, 32, (3, 3)), (1, 1, 33, (3, 3))]


def make_weights(shape, channel_axis):
    """Return weights of one sign in each output channel, so that no pair cancels. Some pairs both round up."""
    random = np.random.default_rng(0)
    weights = np.moveaxis(random.uniform(0.6, 1, shape), channel_axis, 0)
    weights[:2] = 1
    weights[1::2] *= -1
    return np.moveaxis(weights, 0, channel_axis).astype(np.float32)


def make_model(op, input_shape, weights, **attributes):
    """Return the model, and inputs near their maximum, which are quantised to nearly 255."""
    x, y = (helper.make_tensor_value_info(name, 1, shape) for name, shape in (("x", input_shape), ("y", None)))
    node = helper.make_node(op, ["x", "w"], ["y"], **attributes)
    graph = helper.make_graph([node], "g", [x], [y], [numpy_helper.from_array(weights, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return model, np.random.default_rng(1).uniform(0.9, 1, input_shape).astype(np.float32)


def apply_recipe(rule_name, model, x):
    """Return `model` after `rule_name`, calibrated on `x`."""
    catalogue, values = load_builtin_rules(), {"x": x, "y": run_model(model, x=x)[0]}
    capability, rule = catalogue.get_rule(rule_name)

    def read_statistic(value, kind, axis):
        key = StatisticKey(value.name, kind, axis)
        return collect_statistics([key], [values])[key]

    graph, enabled = decode_model(model), [EnabledCapability(capability, capability.defaults)]
    rewriter = create_rewriter(graph, enabled, catalogue.get_target("ort-cpu"), RuleSet({}))
    rewriter.set_predicate(lambda _, match: match.rule is rule and not match.anchor.rule)
    rewriter.context.read_statistic = read_statistic
    rewriter.run_rules("precision")
    rewriter.finish()
    assert rewriter.fired[f"{capability.flag}/{rule.name}"] == 1
    return to_proto(graph)


def get_int8_weights(model, shape):
    (weights,) = (
        numpy_helper.to_array(tensor)
        for tensor in model.graph.initializer
        if tensor.data_type == onnx.TensorProto.INT8 and tuple(tensor.dims) == shape
    )
    return weights.astype(np.int32)


def assert_pairs_fit(columns):
    """Check that adjacent rows of `columns`, a matrix of K by N, cannot saturate for any two uint8 inputs."""
    pairs = np.pad(columns, ((0, len(columns) % 2), (0, 0))).reshape(-1, 2, columns.shape[1])
    extremes = 255 * np.stack([np.maximum(pairs, 0).sum(1), np.minimum(pairs, 0).sum(1)])
    assert -(2**15) <= extremes.min() <= extremes.max() < 2**15
    assert np.abs(extremes).max() >= 255 * 120  # and the range is used


def assert_fused_result_is_accurate(original, result, x):
    """Run `result` with the runtime's fusions, which select the integer kernels."""
    (expected,) = run_model(original, x=x)
    (actual,) = open_session(ORT_CPU, result.SerializeToString(), optimize=True).run({"x": x})
    assert np.linalg.norm(actual - expected) <= 0.015 * np.linalg.norm(expected)


@pytest.mark.parametrize("row_count", [1, 7])
@pytest.mark.parametrize(("rule_name", "depth"), MATMUL_CASES)
def test_matmul_weights_do_not_saturate(rule_name, depth, row_count):
    model, x = make_model("MatMul", (row_count, depth), make_weights((depth, 16), 1))
    result = apply_recipe(rule_name, model, x)
    assert_pairs_fit(get_int8_weights(result, (depth, 16)))
    assert_fused_result_is_accurate(model, result, x)


@pytest.mark.parametrize("rule_name", ["quantize-static/static_conv", "conv_weights_int8"])
@pytest.mark.parametrize(("input_count", "output_count", "group_count", "kernel"), CONV_CASES + DEPTHWISE_CASES)
def test_conv_weights_do_not_saturate(rule_name, input_count, output_count, group_count, kernel):
    shape = (output_count * group_count, input_count, *kernel)
    model, x = make_model("Conv", (1, input_count * group_count, 5, 5), make_weights(shape, 0), group=group_count)
    result = apply_recipe(rule_name, model, x)
    weights = get_int8_weights(result, shape)
    if input_count == output_count == 1:  # the depthwise kernels widen to 16 bits before they multiply
        assert np.abs(weights).max() == 127
    else:  # MLAS orders the weights of an output channel by kernel position, and then by input channel
        assert_pairs_fit(weights.transpose(2, 3, 1, 0).reshape(-1, shape[0]))
    assert_fused_result_is_accurate(model, result, x)


@pytest.mark.parametrize("row_count", [1, 7])
@pytest.mark.parametrize(("rule_name", "max_error"), [("weights_8_bit", 0.01), ("weights_4_bit", 0.04)])
def test_block_weights_need_no_pair_bound(rule_name, max_error, row_count):
    """MatMulNBits multiplies the even and odd 8-bit weights separately, and two 4-bit products always fit."""
    model, x = make_model("MatMul", (row_count, 128), make_weights((128, 16), 1))
    (expected,), (actual,) = run_model(model, x=x), run_model(apply_recipe(rule_name, model, x), x=x)
    assert np.linalg.norm(actual - expected) <= max_error * np.linalg.norm(expected)
