"""Finds the empty tensors of a run, so that a defect that needs one can be reported as such."""

import numpy as np
import onnx

from onnxgraft.fuzzer.oracle.tracing import Values


def list_empty_tensors(graph: onnx.GraphProto, feeds: Values, traced: Values) -> list[str]:
    """Return the names of the empty data tensors in a run of `graph` on `feeds`, whose values are in `traced`.

    An empty list of axes or dimensions is no data, nor is an empty operand that stands for an omitted one in a Resize.
    """
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer} | feeds | traced
    first_inputs = {name for node in graph.node for name in node.input[:1]}
    placeholders = {name for node in graph.node if node.op_type == "Resize" for name in node.input[1:]}

    def is_empty_data(name: str, array: np.ndarray) -> bool:
        is_list = array.dtype == np.int64 and array.ndim == 1 and not (name in feeds and name in first_inputs)
        return not (array.size or is_list or name in placeholders)

    return [name for name, array in values.items() if isinstance(array, np.ndarray) and is_empty_data(name, array)]
