"""The onnx package's own operator tests."""

import os
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

RUN_ALL = bool(os.environ.get("ONNXGRAFT_ALL_CASES"))  # also in the tests that otherwise take a sample


def load_operator_cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_data(data):
    """An input or output of a case, with a tensor as an array."""
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data
