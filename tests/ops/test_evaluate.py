import subprocess
import sys
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, numpy_helper

from onnxgraft.model.graph import Graph, Value
from onnxgraft.model.protos import get_attribute_value
from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.evaluate import evaluate_node
from onnxgraft.ops.opsets import upgrade_node
from onnxgraft.runtimes import RunError
from tests.onnx_cases import as_data, load_operator_cases
from tests.ops.single_node import assert_same, make_array, make_floats, make_node, make_variable, run_node

X = make_array(2, 3, 4)
LOWEST = np.iinfo(np.int64).min


def evaluate_to_arrays(node, opset=21):
    results = evaluate_node(node, {"": opset})
    return results and [tensor.to_array() for tensor in results]


def evaluate_op(op, *inputs, **attrs):
    return Value(const=evaluate_node(make_node(op, *inputs, **attrs), {"": 21})[0])


class Weight(Value):
    """A large constant that counts how often it is read."""

    def __init__(self, array):
        super().__init__(const=Tensor(Tensor.from_array(array).dtype, array.shape, lambda: self.read(array)))
        self.reads = 0

    def read(self, array):
        self.reads += 1
        return array


def test_integer_division_truncates():
    assert_same(
        evaluate_to_arrays(make_node("Div", [7, -7, 7, LOWEST], [2, 2, -2, 2])), [np.array([3, -3, -3, LOWEST // 2])]
    )


def test_version_pinned_node_keeps_its_old_semantics():
    node = make_node("Softmax", X, axis=1)
    upgrade_node(node, 11)
    np.testing.assert_allclose(evaluate_to_arrays(node, 11)[0].sum(axis=(1, 2)), [1, 1], rtol=1e-6)


def test_canonical_node_is_converted_for_the_runtime_without_being_modified():
    node = make_node("ReduceMax", X, [1], keepdims=0)
    for opset in (9, 18, 29):
        assert_same(evaluate_to_arrays(node, opset), [X.max(axis=1)])
    assert (len(node.inputs), node.attrs) == (2, {"keepdims": 0})


def test_strings_and_narrow_dtypes_are_evaluated():
    words = np.array(["a", "b"], object)
    assert evaluate_to_arrays(make_node("Concat", words, words, axis=0))[0].tolist() == ["a", "b", "a", "b"]
    assert evaluate_to_arrays(make_node("StringConcat", words, words))[0].tolist() == ["aa", "bb"]
    (narrow,) = evaluate_to_arrays(make_node("Cast", make_floats(1.5, 1e9), to=TensorProto.FLOAT8E4M3FN))
    assert (narrow.dtype, narrow.tolist()) == (ml_dtypes.float8_e4m3fn, [1.5, 448])
    nibbles = np.array([-8, 7, 1], ml_dtypes.int4)
    assert_same(evaluate_to_arrays(make_node("DequantizeLinear", nibbles, np.float32(2))), [make_floats(-16, 14, 2)])
    assert_same(evaluate_to_arrays(make_node("CastLike", [1, 2], X)), [make_floats(1, 2)])


@pytest.mark.parametrize(
    "node",
    [
        make_node("Div", [1], [0]),
        make_node("Div", [LOWEST], [-1]),
        make_node("Mod", [1], [0]),
        make_node("Mod", [LOWEST], [-1], fmod=1),
        make_node("ReduceMean", np.zeros(0, np.int32)),
        make_node("STFT", make_array(1, 8, 1), 0, None, 4),
        make_node("GRU", make_array(0, 1, 2), make_array(1, 3, 2), make_array(1, 3, 1), hidden_size=1),
        make_node("RandomUniform", shape=(2,), seed=1.0),
        make_node("Dropout", X, np.float32(0.5), True),
        make_node("If", True, then_branch=Graph(), else_branch=Graph()),
        make_node("SequenceConstruct", X),
        make_node("Optional", X),
        make_node("com.microsoft.Gelu", X),
        make_node("Unheard", X),
        make_node("Add", X, make_variable()),
        make_node("Add", X, 1),
        make_node("LeakyRelu", X, alpha=AttributeProto(name="alpha", ref_attr_name="outer", type=AttributeProto.FLOAT)),
        make_node("Gather", make_array(5000, 2), np.arange(5001)),
        make_node("Reshape", make_array(5000), [7, -1]),
        make_node("Concat", make_array(5000, 2), make_array(5000, 3), axis=0),
        make_node("Mul", make_array(5000), make_array(2)),
    ],
    ids=lambda node: node.op,
)
def test_unsafe_or_invalid_node_is_not_evaluated(node):
    assert evaluate_node(node, {"": 21}) is None


def test_result_that_contradicts_inference_is_rejected():
    node = make_node("Neg", X)
    node.outputs[0].shape = (2, 3, 5)
    assert evaluate_node(node, {"": 21}) is None


def test_weights_are_not_read_until_the_result_is():
    data = make_array(100, 200)
    weight = Weight(data)
    scaled = evaluate_op("Mul", evaluate_op("Transpose", weight), np.float32(0.5))
    halves = evaluate_node(make_node("Split", evaluate_op("Concat", scaled, scaled, axis=1), outputs=2), {"": 21})
    result = evaluate_op("Cast", evaluate_op("Reshape", Value(const=halves[1]), [-1]), to=TensorProto.FLOAT16)
    assert evaluate_op("Shape", result).const.to_array().tolist() == [20000]
    assert (weight.reads, result.dtype) == (0, TensorProto.FLOAT16)
    assert_same([result.const.to_array()], [np.hstack([data.T / 2] * 2)[100:].ravel().astype(np.float16)])


def test_a_large_cast_out_of_range_is_left_to_the_runtime():
    node = make_node("Cast", np.full(5000, 1e20, np.float32), to=TensorProto.INT32)
    assert_same(evaluate_to_arrays(node), run_node(node, 21))


def test_small_slice_does_not_retain_its_base_array():
    data = make_array(100, 200)
    assert not np.shares_memory(evaluate_op("Slice", data, [3], [4]).const.to_array(), data)


def test_long_and_branching_chains_stay_cheap():
    line = doubled = weight = Weight(np.ones(5000, np.int64))
    for _ in range(3000):
        line = evaluate_op("Add", line, 1)
    for _ in range(60):
        doubled = evaluate_op("Add", doubled, doubled)
    assert (line.const.to_array()[0], doubled.const.to_array()[0]) == (3001, 2**60)
    assert weight.reads < 50


def test_chain_of_concats_reads_each_operand_once():
    arrays = [np.full((50, 100), index, np.float32) for index in range(100)]
    weights = list(map(Weight, arrays))
    packed = reduce(lambda left, right: evaluate_op("Concat", left, right, axis=1), weights)
    stacked = evaluate_op("Concat", packed, np.zeros((1, 10_000), np.float32), axis=0)
    assert not any(weight.reads for weight in weights)
    np.testing.assert_array_equal(stacked.const.to_array(), np.pad(np.hstack(arrays), ((0, 1), (0, 0))), strict=True)
    assert {weight.reads for weight in weights} == {1}


def test_shape_arithmetic_does_not_import_the_runtime():
    script = """
import sys
import numpy as np
from onnxgraft.ops.evaluate import Node, Tensor, Value, evaluate_node
node = Node("Gather", [Value(const=Tensor.from_array(np.array(data))) for data in ([4, 5], 1)], {}, [Value()])
print(evaluate_node(node, {"": 17})[0].to_array(), "onnxruntime" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["5", "False"]


def test_the_standard_test_cases_give_what_the_runtime_gives():
    compared = 0
    for case in load_operator_cases():
        graph, opset = case.model.graph, case.model.opset_import[0].version
        call, case_inputs = graph.node[0], case.data_sets[0][0]
        tensors_only = all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))
        if len(graph.node) > 1 or call.domain or not tensors_only or any(attr.HasField("g") for attr in call.attribute):
            continue
        data = [np.asarray(as_data(x)) for x in case_inputs]
        feeds = {v.name: x.astype(object) if x.dtype.kind == "U" else x for v, x in zip(graph.input, data, strict=True)}
        attrs = {
            a.name: Tensor.from_array(numpy_helper.to_array(a.t)) if a.HasField("t") else get_attribute_value(a)
            for a in call.attribute
        }
        node = make_node(call.op_type, *map(feeds.get, call.input), outputs=len(call.output), **attrs)
        try:
            expected_outputs = run_node(node, opset)
        except RunError:
            continue
        upgrade_node(node, opset)
        for actual, expected in zip(evaluate_to_arrays(node, opset) or (), expected_outputs, strict=False):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
            if actual.tolist() != expected.tolist():  # constant weights are summed in another order, and NaN != NaN
                np.testing.assert_allclose(actual.astype(float), expected.astype(float), 1e-5, 1e-6, err_msg=case.name)
            compared += 1
    assert compared > 1000
