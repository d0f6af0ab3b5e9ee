"""The inputs to which a bound for `masked` inputs applies."""

import numpy as np
import onnx

from onnxgraft.fuzzer.oracle.overflow import is_float_array
from onnxgraft.fuzzer.oracle.tracing import Values
from onnxgraft.model.tensor import Array

_MIN_MASK_MAGNITUDE = 1e3
_MIN_MASK_FACTOR = 0.5


def are_large_values_masks(graph: onnx.GraphProto, feeds: Values, traced: Values) -> bool:
    """Return whether each Softmax row has a maximum of ordinary size, and no Mul scales a large value down."""
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer} | feeds | traced
    for node in graph.node:
        operands = [np.asarray(values[name], np.float64) for name in node.input if is_float_array(values.get(name))]
        if node.op_type == "Softmax" and operands[0].size:
            axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), -1)
            if not (np.abs(operands[0].max(axis)) < _MIN_MASK_MAGNITUDE / 2).all():
                return False
        for mask, factor in (operands, operands[::-1]) if node.op_type == "Mul" and operands else ():
            if ((np.abs(mask) >= _MIN_MASK_MAGNITUDE) & (factor != 0) & (np.abs(factor) < _MIN_MASK_FACTOR)).any():
                return False
    return True


def restore_masks(expected: Array, actual: Array) -> Array:
    """Return `actual` with the elements of `expected` where both are large and have the same sign."""
    are_large = np.minimum(np.abs(expected), np.abs(actual)) >= _MIN_MASK_MAGNITUDE
    return np.where(are_large & (np.sign(expected) == np.sign(actual)), expected, actual)
