"""Cuts, names and types of inputs and outputs."""

import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import list_ops, parse_graph, run_model

DETECTOR = """(float[1,N,5] x, int64[1] limit) => (int64[?,3] selected)
    <int64[2] parts = {4,1}, float[1] overlap = {0.5}> {
    features = Abs(x) boxes, logits = Split<axis=2>(features, parts) s = Sigmoid(logits)
    scores = Transpose<perm=[0,2,1]>(s) selected = NonMaxSuppression(boxes, scores, limit, overlap) }"""
EMBEDDING = """(int64[N] ids, float[N] scale) => (float[N] y, int64[N] z) <float[3] table = {1,2,3}> {
    e = Gather(table, ids) y = Mul(e, scale) z = Neg(ids) }"""


def format_ports(ports):
    return [f"{port.name}: {port}" for port in ports]


def test_a_detector_is_cut_before_its_nms():
    result = onnxgraft.edit(parse_graph(DETECTOR), keep_outputs=["boxes", "scores"])
    assert result.verification.status == "verified"
    assert format_ports([*result.inputs, *result.outputs]) == [
        "x: float[1, N, 5]",
        "boxes: float[1, N, 4]",
        "scores: float[1, 1, N]",
    ]
    assert list_ops(result.model) == ["Abs", "Split", "Sigmoid", "Transpose"]
    assert [tensor.name for tensor in result.model.graph.initializer] == ["parts"]
    onnx.checker.check_model(result.model, full_check=True)


def test_a_cut_input_replaces_its_producers_and_needed_inputs_remain():
    result = onnxgraft.edit(parse_graph(DETECTOR), keep_inputs=["boxes", "scores"])
    assert result.verification.status == "verified"
    assert [port.name for port in result.inputs] == ["boxes", "scores", "limit"]
    assert list_ops(result.model) == ["NonMaxSuppression"]


def test_a_value_that_inference_cannot_type_is_typed_by_a_run():
    model = parse_graph("(float[N,3] x) => (float y) { s = Squeeze(x) y = ReduceSum<keepdims=0>(s) }")
    assert format_ports(onnxgraft.edit(model, keep_outputs="s").outputs) == ["s: float[?, ?]"]


def test_a_cut_of_a_model_that_does_not_run_is_unverified():
    model = parse_graph("(float[2] x) => (float[2] y) <float[2] u> { u = com.microsoft.Unheard(x) y = Exp(u) }")
    assert onnxgraft.edit(model, keep_inputs="u").exit_code == 3


def test_types_and_names_change_together():
    result = onnxgraft.edit(
        parse_graph(EMBEDDING),
        input_types={"int64": "int32", "scale": "fp16"},
        output_types={"y": "float16"},
        rename={"y": "z", "z": "y", "ids": "e"},
    )
    assert result.verification.status == "verified"
    ports = format_ports([*result.inputs, *result.outputs])
    assert ports == ["e: int32[N]", "scale: float16[N]", "z: float16[N]", "y: int64[N]"]
    z, y = run_model(result.model, e=np.int32([2, 0]), scale=np.float16([2, 5]))
    assert (z.dtype, z.tolist(), y.tolist()) == (np.float16, [6, 5], [-2, 0])
    onnx.checker.check_model(result.model, full_check=True)


def test_an_output_type_that_overflows_fails():
    model = parse_graph("(float[4] x) => (float[4] y) <float c = {1e9}> { y = Mul(x, c) }")
    with pytest.raises(onnxgraft.NotEquivalentError, match="which float16 cannot represent"):
        onnxgraft.edit(model, output_types={"y": "float16"})


def test_given_inputs_follow_the_model_through_each_step():
    model = parse_graph("""(float[1,4] x, int64[2] shape) => (float[?,?] y) { e = Exp(x) y = Reshape(e, shape) }""")
    inputs = {"x": np.ones((1, 4)), "shape": np.array([2, 2])}
    result = onnxgraft.edit(model, keep_inputs="e", input_types={"shape": "int32"}, inputs=inputs)
    assert {binding.note for binding in result.verification.bindings} == {"given inputs"}


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"keep_outputs": "scal"}, "no value 'scal'; did you mean 'scale'"),
        ({"keep_inputs": "e", "keep_outputs": "z"}, "do not depend on 'e'"),
        ({"rename": {"y": "z"}}, "'z' and 'y' cannot both be named 'z'"),
        ({"input_types": {"ids": "int33"}}, "cannot convert 'ids' to 'int33'"),
        ({"output_types": {"double": "float"}}, r"any of y \(float\), z \(int64\)"),
        ({"float32": True}, "no float16 or bfloat16"),
    ],
)
def test_invalid_edits_are_rejected(edits, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        onnxgraft.edit(parse_graph(EMBEDDING), **edits)


def test_float32_may_differ_by_the_rounding_noise_of_float16():
    model = parse_graph("""(float16[64] x) => (float16[64] y) <int32 k = {100}> {
        c = Cast<to=10>(k) a = Add(x, c) m = Max(a, c) y = Sub(m, c) }""")
    result = onnxgraft.edit(model, float32=True)
    assert result.verification.status == "verified"
    np.testing.assert_allclose(run_model(result.model, x=np.full(64, 0.01, np.float32))[0], 0.01, rtol=1e-3)
