"""The bytes of tensors whose types NumPy lacks: bfloat16, 8-bit floats, and the packed 4-bit and 2-bit types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_extension_dtype(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes"


def pack_array(array: NDArray[Any]) -> tuple[int, bytes]:
    """Return the ONNX dtype and the raw bytes of `array`."""
    from onnx import numpy_helper

    tensor = numpy_helper.from_array(array)
    return tensor.data_type, tensor.raw_data


def unpack_array(element_type: int, shape: Sequence[int], data: bytes) -> NDArray[Any]:
    from onnx import TensorProto, numpy_helper

    return numpy_helper.to_array(TensorProto(data_type=element_type, dims=shape, raw_data=data))
