"""Builds one node on constants, and runs it in onnxruntime without conversion."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import Tensor
from onnxgraft.runtimes import ORT_CPU, open_session


def to_value(data):
    return data if data is None or isinstance(data, Value) else Value(const=Tensor.from_array(np.asarray(data)))


def make_variable(shape=None, dtype=onnx.TensorProto.FLOAT):
    value = Value()
    value.dtype, value.shape = dtype, shape
    return value


def make_node(op, *inputs, outputs=1, **attrs):
    return Node(op, [to_value(data) for data in inputs], attrs, [Value(f"y{index}") for index in range(outputs)])


def make_array(*shape, dtype=np.float32):
    return (np.sin(np.arange(np.prod(shape)) * 7.0) * 5).reshape(shape).astype(dtype)


def make_floats(*values):
    return np.array(values, np.float32)


def run_node(node, opset):
    """The node's outputs. onnxruntime validates it against the schema of `opset` when it loads it."""
    names = [f"x{index}" if value else "" for index, value in enumerate(node.inputs)]
    attrs = {k: numpy_helper.from_array(v.to_array()) if isinstance(v, Tensor) else v for k, v in node.attrs.items()}
    call = helper.make_node(node.op, names, [f"y{index}" for index in range(len(node.outputs))], **attrs)
    constants = [numpy_helper.from_array(v.const.to_array(), n) for n, v in zip(names, node.inputs, strict=True) if v]
    graph = helper.make_graph([call], "test", [], [onnx.ValueInfoProto(name=name) for name in call.output], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return open_session(ORT_CPU, model.SerializeToString(), threads=1).run({})


def assert_same(actual, expected):
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(left, right, strict=True)
