"""Converts the 16-bit floats of a model to float32."""

from collections.abc import Container
from copy import copy

import numpy as np
import onnx
from onnx import TensorProto

from onnxgraft.model.graph import Model, Value
from onnxgraft.model.protos import iter_nested
from onnxgraft.model.tensor import Tensor

HALF_DTYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision", "precision", "stash_type")


def widen_floats(model: Model, dtypes: Container[int]) -> bool:
    """Convert every tensor, type and attribute of `model` from `dtypes` to float32. Return whether there was one."""
    widener = _Widener(dtypes)
    for graph in model.iter_graphs():
        graph.output_infos = list(map(widener.widen_info, graph.output_infos))
        graph.defaults = {value: widener.widen_tensor(tensor) for value, tensor in graph.defaults.items()}
        for value in (*graph.inputs, *graph.defaults, *graph.outputs):
            widener.widen_value(value)
        for node in graph.nodes:
            for operand in filter(None, (*node.inputs, *node.outputs)):
                widener.widen_value(operand)
            for name, attr in node.attrs.items():
                if isinstance(attr, Tensor):
                    node.attrs[name] = widener.widen_tensor(attr)
                elif name in _DTYPE_ATTRIBUTES and isinstance(attr, int):
                    node.attrs[name] = widener.widen_dtype(attr)
    return widener.is_changed


class _Widener:
    def __init__(self, dtypes: Container[int]) -> None:
        self._dtypes, self.is_changed = dtypes, False

    def widen_dtype(self, dtype: int) -> int:
        self.is_changed |= dtype in self._dtypes
        return TensorProto.FLOAT if dtype in self._dtypes else dtype

    def widen_tensor(self, tensor: Tensor) -> Tensor:
        if self.widen_dtype(tensor.dtype) == tensor.dtype:
            return tensor
        return Tensor(TensorProto.FLOAT, tensor.shape, lambda: tensor.to_array().astype(np.float32))

    def widen_info(self, info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
        info = copy(info)
        for tensor_type in iter_nested(info, onnx.TypeProto.Tensor):
            tensor_type.elem_type = self.widen_dtype(tensor_type.elem_type)
        return info

    def widen_value(self, value: Value) -> None:
        value.const = value.const and self.widen_tensor(value.const)
        value.declared = value.declared and self.widen_info(value.declared)
        value.dtype = self.widen_dtype(value.dtype)
