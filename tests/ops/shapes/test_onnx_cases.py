"""Inference against the expected outputs of the onnx package's own operator tests."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.onnx_cases import as_data, load_operator_cases


def with_symbolic_inputs(case, arrays):
    """Short vectors, which are mostly parameters, become constants; every other input size gets a name."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info in list(model.graph.input):
        array = arrays.get(info.name)
        if isinstance(array, np.ndarray) and array.ndim <= 1 and array.size <= 8:
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
            model.graph.input.remove(info)
        elif isinstance(array, np.ndarray):
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                dim.dim_param = f"{info.name}_{axis}"
    return model


@pytest.mark.filterwarnings("ignore")
def test_inference_agrees_with_onnx_operator_cases(infer_values, assert_inference_holds):
    ranked = []
    for case in load_operator_cases():
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        if "_expanded" in case.name or all(opset.domain for opset in case.model.opset_import):
            continue
        pairs = [*zip(graph.input, inputs, strict=False), *zip(graph.output, outputs, strict=False)]
        arrays = {info.name: as_data(data) for info, data in pairs}
        values = infer_values(with_symbolic_inputs(case, arrays))
        assert_inference_holds(values, arrays)
        ranked += [values[info.name].shape is not None for info in graph.output if info.name in values]
    assert sum(ranked) > 0.9 * len(ranked) > 1000
