"""The constant nodes of a replacement fold as a unit, if their results are no larger than what they replace."""

import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import assert_same_results, list_ops, parse_graph, write_pack

WIDTH = 128  # the weights exceed the growth that one fold may cause
ONE_CONSUMER = f"(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{ y = MatMul(x, w) }}"
TWO_CONSUMERS = f"""(float[N,{WIDTH}] x, float[{WIDTH},{WIDTH}] a) => (float[N,{WIDTH}] y, float[{WIDTH},{WIDTH}] z) {{
    y = MatMul(x, w)  z = Add(a, w) }}"""
DOUBLED = "Concat(w, w, axis=0)"
LOSSY = {"numerics": "lossy", "bound": {"l2": 0.01}}


@pytest.fixture
def rewrite(tmp_path):
    """Returns the result of replacing a MatMul by `replacement`, which is checked on weights that are integers."""

    def rewrite_matmul(replacement, text=ONE_CONSUMER, **capability):
        model = parse_graph(text)
        weights = np.random.default_rng(0).integers(-9, 10, (WIDTH, WIDTH)).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        rule = {"name": "rule", "match": "y = MatMul(x, const w)", "replace": f"y => {replacement}"}
        entry = {"flag": "mine", "numerics": "rounding", "rules": [rule], **capability}
        pack = write_pack(tmp_path / "pack.json", capabilities=[entry])
        result = onnxgraft.optimize(model, rules=pack, only="mine", verify=False).model
        assert_same_results(model, result, tolerance=1e-3)
        return result

    return rewrite_matmul


def list_weight_dtypes(model):
    return [tensor.data_type for tensor in model.graph.initializer if np.prod(tensor.dims) >= WIDTH**2]


def test_large_intermediate_values_are_folded(rewrite):
    result = rewrite(f"Gemm(x, Slice({DOUBLED}, [0], [{WIDTH}], [0]))")
    assert (list_ops(result), list_weight_dtypes(result)) == (["Gemm"], [onnx.TensorProto.FLOAT])


def test_result_that_is_larger_than_its_operands_is_not_folded(rewrite):
    result = rewrite(f"Gemm(Concat(x, x, axis=1), {DOUBLED}, alpha=0.5)")
    assert sorted(list_ops(result)) == ["Concat", "Concat", "Gemm"]


def test_folding_stops_before_dequantize_linear(rewrite):
    result = rewrite("Gemm(x, DequantizeLinear(Cast(Round(Mul(w, 2)), to=int8), tensor(0.5, float)))")
    assert (list_ops(result), list_weight_dtypes(result)) == (["DequantizeLinear", "Gemm"], [onnx.TensorProto.INT8])


def test_folding_stops_before_a_widening_cast(rewrite):
    result = rewrite("Gemm(x, Cast(Cast(w, to=float16), to=float))")
    assert (list_ops(result), list_weight_dtypes(result)) == (["Cast", "Gemm"], [onnx.TensorProto.FLOAT16])


@pytest.mark.parametrize(("capability", "is_folded"), [({}, False), (LOSSY, True)])
def test_weights_with_another_consumer_are_copied_only_by_a_lossy_rule(rewrite, capability, is_folded):
    result = rewrite("Gemm(x, Neg(w), alpha=-1.0)", TWO_CONSUMERS, **capability)
    assert ("Neg" not in list_ops(result)) == is_folded
