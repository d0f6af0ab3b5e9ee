"""ONNX Runtime's quantiser handles an `ort-cpu` result as it handles the original model."""

import math

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.rules.weights import declare_weights
from tests.support import make_random_feeds, optimize_and_check, parse_graph, run_model

GRAPHS = {
    "residual convolutions": f"""(float[N,16,3,3] x) => (float[N,16,3,3] y)
        <{declare_weights(u=[16, 16, 1, 1], w=[16, 16, 1, 1])}> {{
        a = Conv(x, u)  r = Relu(a)  c = Conv(r, w)  s = Add(c, r)  y = Relu(s) }}""",
    "dense layer": f"""(float[N,8] x) => (float[N,8] y) <{declare_weights(w=[8, 8], b=[8])}> {{
        m = MatMul(x, w)  a = Add(m, b)  y = Relu(a) }}""",
    "transposed operand": f"""(float[N,8,3] x) => (float[N,3,8] y) <{declare_weights(w=[8, 8])}> {{
        t = Transpose<perm=[0,2,1]>(x)  y = MatMul(t, w) }}""",
    "transposed matrix": f"""(float[8,N] x) => (float[N,8] y) <{declare_weights(w=[8, 8], b=[8])}> {{
        t = Transpose(x)  m = MatMul(t, w)  y = Add(m, b) }}""",
    "attention": f"""(float[N,S,8] x) => (float[N,S,8] y) <{declare_weights(u=[8, 8], v=[8, 8], w=[8, 8])}> {{
        q = MatMul(x, u)  k = MatMul(x, v)  t = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, t)  p = Softmax(s)
        o = MatMul(p, x)  y = MatMul(o, w) }}""",
    "scaled dense layer": f"""(float[N,8] x) => (float[N,8] y)
        <{declare_weights(w=[8, 8], b=[8])}, float k = {{0.5}}> {{
        m = MatMul(x, w)  s = Mul(m, k)  y = Add(s, b) }}""",
    "encoder block": f"""(float[N,S,8] x) => (float[N,S,8] y)
        <{declare_weights(w=[8, 16], b=[16], v=[16, 8], c=[8], g=[8])}> {{
        m = MatMul(x, w)  a = Add(m, b)  h = Gelu(a)  n = MatMul(h, v)  o = Add(n, c)  s = Add(o, x)
        y = LayerNormalization(s, g, c) }}""",
}


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.batches = iter([feeds])

    def get_next(self):
        return next(self.batches, None)


def quantize_model(model, mode, feeds, directory):
    source, output = directory / "float.onnx", directory / "int8.onnx"
    onnx.save(model, source)
    if mode == "preprocessed":
        quantization.quant_pre_process(source, source)
    if mode == "dynamic":
        quantization.quantize_dynamic(source, output)
    else:
        quantization.quantize_static(source, output, FeedReader(feeds))
    return onnx.load(output)


def count_float_weights(model):
    """The elements of float matrices and kernels. Biases and scales are vectors."""
    tensors = (tensor for tensor in model.graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT)
    return sum(math.prod(tensor.dims) for tensor in tensors if sum(dim > 1 for dim in tensor.dims) > 1)


@pytest.mark.parametrize("mode", ["dynamic", "static", "preprocessed"])
@pytest.mark.parametrize("name", GRAPHS)
def test_result_is_quantized_like_the_original(name, mode, tmp_path):
    original = parse_graph(GRAPHS[name], 20)
    feeds = make_random_feeds(original)
    models = original, optimize_and_check(GRAPHS[name], 20, target="ort-cpu")
    quantized_original, quantized_result = (quantize_model(model, mode, feeds, tmp_path) for model in models)
    assert count_float_weights(quantized_result) == count_float_weights(quantized_original) == 0
    expected = np.asarray(run_model(original, **feeds)[0])
    original_error, result_error = (
        np.linalg.norm(run_model(model, **feeds)[0] - expected) for model in (quantized_original, quantized_result)
    )
    assert result_error <= 2 * original_error


def test_new_node_names_do_not_collide_with_calibration_nodes(tmp_path):
    text = f"""(float[N,2,3,8] x) => (float[N,8] y) <{declare_weights(w=[8, 8])}, int64[1] axis = {{1}}> {{
        a = ReduceMax<keepdims=0>(x, axis)  b = ReduceMax<keepdims=0>(a, axis)  y = MatMul(b, w) }}"""
    result = optimize_and_check(text, target="ort-cpu")
    assert [node.name for node in result.graph.node if node.op_type == "ReduceMax"] == ["b/ReduceMax"]
    assert count_float_weights(quantize_model(result, "static", make_random_feeds(result), tmp_path)) == 0
