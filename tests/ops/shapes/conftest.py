import numpy as np
import pytest
from onnx import helper

from onnxgraft.model.dims import get_dim_name, substitute_symbols
from onnxgraft.model.io.read import read_model
from onnxgraft.ops.opsets import upgrade_node
from onnxgraft.ops.shapes import infer_graph_inputs, infer_node
from onnxgraft.ops.shapes.declarations import apply_declared_input_types


def _infer_graph(graph, opsets):
    infer_graph_inputs(graph)
    for node in graph.sort():
        upgrade_node(node, opsets[""])
        for body in node.list_subgraphs():
            _infer_graph(body, opsets)
        infer_node(node, opsets)


@pytest.fixture(scope="session")
def infer_values():
    """Reads a ModelProto and infers all of it; gives the values by name."""

    def infer_model(proto):
        model = read_model(proto)
        apply_declared_input_types(model)
        _infer_graph(model.graph, model.opsets)
        inputs = [value for graph in model.iter_graphs() for value in graph.inputs]
        return {
            value.name: value for value in inputs + [value for node in model.iter_nodes() for value in node.outputs]
        }

    return infer_model


@pytest.fixture(scope="session")
def assert_inference_holds():
    """Asserts that what was inferred holds for real arrays, and that equal symbols have equal values."""

    def check_values(values, arrays):
        arrays = {name: array for name, array in arrays.items() if name in values and isinstance(array, np.ndarray)}
        pairs = []
        for name, array in arrays.items():
            value = values[name]
            assert value.dtype in (0, helper.np_dtype_to_tensor_dtype(array.dtype)), name
            for inferred, real in ((value.shape, array.shape), (value.content, array.ravel())):
                if inferred is not None:
                    assert len(inferred) == len(real), (name, inferred, real)
                    pairs += [(name, dim, int(number)) for dim, number in zip(inferred, real, strict=True)]
        sizes = {get_dim_name(dim): number for _, dim, number in pairs if get_dim_name(dim)}
        seen = {}
        for name, dim, number in pairs:
            assert substitute_symbols(dim, sizes) in (None, number), (name, dim, number, sizes)
            assert seen.setdefault(dim, number) == number, (name, dim, number)

    return check_values
