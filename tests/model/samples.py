"""Small models, and ways to run and round-trip them."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.read import read_model

X = np.array([1.0, -2.0], np.float32)


def run_model(model, **inputs):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    outputs = ort.InferenceSession(source, options).run(None, {name: np.asarray(x) for name, x in inputs.items()})
    return [np.asarray(output).tolist() for output in outputs]


def encode_and_check(model, check=True):
    """The model's proto, which must be valid, repeatable and a fixpoint."""
    proto = to_proto(model)
    if check:
        onnx.checker.check_model(proto, full_check=True)
    assert to_proto(model).SerializeToString() == proto.SerializeToString()
    assert to_proto(read_model(proto)).SerializeToString() == proto.SerializeToString()
    return proto


def find_value(model, name):
    nodes = list(model.iter_nodes())
    return next(v for node in nodes for v in (*node.inputs, *node.outputs) if v is not None and v.name == name)


def list_op_types(graph):
    return [node.op_type for node in graph.node]


def make_ramp(start=0, size=2048):
    return np.arange(start, start + size, dtype=np.float32)


def make_weighted_model(weight=None):
    """y = x + w, with a w that is large enough to stay on disk."""
    weight = make_ramp() if weight is None else weight
    graph = helper.make_graph(
        [helper.make_node("Add", ["x", "w"], ["y"])],
        "g",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, weight.shape)],
        [numpy_helper.from_array(weight, "w")],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def read_weight(path):
    """The w of a `make_weighted_model` model, as the runtime sees it."""
    return run_model(path, x=np.float32(0))[0]


def save_external(proto, path, location="weights.bin"):
    onnx.save(proto, path, save_as_external_data=True, location=location, size_threshold=0)
    return path
