"""Each exclusion narrows what the oracle checks, so it must not exclude a similar valid node."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxgraft.fuzzer.oracle.undefined_results import has_undefined_result

ROWS, HEADS = np.ones((2, 2), np.float32), np.ones((1, 2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("op", "attrs", "valid", "undefined"),
    [
        ("Cast", {"to": TensorProto.UINT8}, [np.float32([-0.5, 255.5])], [np.float32([256])]),
        ("Cast", {"to": TensorProto.INT8}, [np.int64([1000])], [np.float32([np.nan])]),
        ("ReduceProd", {"axes": [1]}, [np.float32([[1e30, 0], [1e30, 1]])], [np.float32([[1e30, 1e30, 1e-30]])]),
        ("Pad", {}, [ROWS, np.int64([0] * 4), np.int64([0, -1])], [ROWS, np.int64([0] * 4), np.int64([1, -1])]),
        ("MaxPool", {"kernel_shape": [3, 5], "pads": [0, 1, 0, 0]}, [HEADS], [HEADS[..., :3]]),
        ("AveragePool", {"kernel_shape": [3, 5], "strides": [1, 2], "ceil_mode": 1}, [HEADS], [HEADS[..., :3]]),
        ("LpPool", {"kernel_shape": [9, 9], "auto_pad": "SAME_UPPER"}, [HEADS], [HEADS[..., :0]]),
        ("Conv", {}, [HEADS * np.inf, HEADS, ROWS[0] * np.inf], [HEADS, HEADS * np.inf]),
        ("LSTM", {}, [HEADS[0], HEADS[0]], [HEADS[0, :0], HEADS[0]]),
        ("GridSample", {}, [HEADS * np.inf, HEADS * 1e6], [HEADS, HEADS * np.inf]),
        ("RotaryEmbedding", {}, [HEADS], [HEADS[..., :3]]),
        ("LayerNormalization", {}, [ROWS[:0], ROWS[0]], [ROWS, ROWS[0], ROWS[0, :0]]),
        ("Attention", {"q_num_heads": 2}, [HEADS] * 3, [HEADS.astype(np.float64)] * 3),
        ("Attention", {}, [*[HEADS] * 3, np.ones((2, 1, 3))], [*[HEADS] * 3, np.ones((5, 1, 3))]),
    ],
)
def test_only_undefined_results_are_excluded(op, attrs, valid, undefined):
    def is_excluded(operands):
        values = {f"x{index}": np.asarray(array) for index, array in enumerate(operands)}
        return has_undefined_result(helper.make_node(op, values, ["y"], **attrs), values)

    assert not is_excluded(valid)
    assert is_excluded(undefined)
