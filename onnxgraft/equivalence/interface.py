"""A model's input and output specifications, and whether two models' interfaces are compatible."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxgraft.model.declared import get_declared_dim
from onnxgraft.model.graph import Model

Dim = int | str  # a number, or the name of a symbolic dimension


@dataclass(frozen=True)
class PortSummary:
    """A graph input or output as plain data."""

    name: str
    type: str  # such as "float" or "sequence(int64)"
    shape: list[Dim | None] | None  # None for an unknown rank, or an unnamed dynamic dimension

    def __str__(self) -> str:
        dims = ", ".join("?" if dim is None else str(dim) for dim in self.shape or ())
        return (self.type or "unknown") + f"[{dims}]" * (self.shape is not None)


@dataclass(frozen=True)
class TensorSpec:
    """The name and type of a graph input or output."""

    name: str
    type: onnx.TypeProto
    overridable: bool = False  # it has an initializer, so a caller may leave it out

    @property
    def is_tensor(self) -> bool:
        return self.type.HasField("tensor_type")

    @property
    def _tensor_type(self) -> onnx.TypeProto.Tensor:
        """The tensor type, or that of the container's elements."""
        type_proto = self.type
        while (kind := type_proto.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
            type_proto = type_proto.map_type.value_type if kind == "map_type" else getattr(type_proto, kind).elem_type
        return type_proto.tensor_type

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(helper.tensor_dtype_to_np_dtype(self._tensor_type.elem_type or onnx.TensorProto.FLOAT))

    @property
    def shape(self) -> tuple[Dim, ...] | None:
        if not self._tensor_type.HasField("shape"):
            return None
        return tuple(get_declared_dim(dim, self.name, axis) for axis, dim in enumerate(self._tensor_type.shape.dim))

    def summarize(self) -> PortSummary:
        dims = [None if dim == f"{self.name}[{axis}]" else dim for axis, dim in enumerate(self.shape or ())]
        return PortSummary(self.name, _format_type(self.type), None if self.shape is None else dims)


def get_input_specs(model: Model) -> list[TensorSpec]:
    graph = model.graph
    return [
        TensorSpec(value.name, value.declared.type if value.declared else onnx.TypeProto(), value in graph.defaults)
        for value in graph.inputs
    ]


def get_output_specs(model: Model) -> list[TensorSpec]:
    return [TensorSpec(info.name, info.type) for info in model.proto.graph.output]


def find_interface_mismatch(original: Model, result: Model) -> str:
    """Describe why callers of `original` cannot call `result`; empty if they can. Dimensions may become static."""
    for side, get_specs in (("input", get_input_specs), ("output", get_output_specs)):
        original_specs, result_specs = get_specs(original), get_specs(result)
        if _get_names(original_specs) != _get_names(result_specs):
            return f"the {side}s are {_get_names(result_specs)}, not {_get_names(original_specs)}"
        for old, new in zip(original_specs, result_specs, strict=True):
            old_value, new_value = _format_type(old.type), _format_type(new.type)
            if old_value and new_value != old_value:
                return f"the {side} '{old.name}' has type {new_value or 'unknown'}, not {old_value}"
            if old.overridable and not new.overridable:
                return f"the input '{old.name}' has lost its default"
            if side == "input" and not is_compatible_shape(new.shape, old.shape):
                return f"the input '{old.name}' has shape {list(new.shape or ())}, not {list(old.shape or ())}"
    return ""


def is_compatible_shape(shape: Sequence[Dim] | None, declared: Sequence[Dim] | None) -> bool:
    if shape is None or declared is None:
        return True
    return len(shape) == len(declared) and all(
        a == b or isinstance(a, str) or isinstance(b, str) for a, b in zip(shape, declared, strict=True)
    )


def _get_names(specs: Sequence[TensorSpec]) -> list[str]:
    return [spec.name for spec in specs]


def _format_type(type_: onnx.TypeProto) -> str:
    kind = type_.WhichOneof("value")
    if kind is None:
        return ""
    inner = getattr(type_, kind)
    if kind == "map_type":
        return f"map({_format_dtype(inner.key_type)}, {_format_type(inner.value_type)})"
    if kind in ("sequence_type", "optional_type"):
        return f"{kind.removesuffix('_type')}({_format_type(inner.elem_type)})"
    return _format_dtype(getattr(inner, "elem_type", 0))


def _format_dtype(dtype: int) -> str:
    return str(onnx.TensorProto.DataType.Name(dtype)).lower() if dtype else ""


def constrain_input_specs(
    original: Sequence[TensorSpec], result: Sequence[TensorSpec], dims: Mapping[str, int]
) -> tuple[list[TensorSpec], dict[str, int]]:
    """Return the `original` specs, and `dims` extended by the dimensions that are static in `result`."""
    specs, static_dims = [], dict(dims)
    for old, new in zip(original, result, strict=True):
        specs.append(new if old.shape is None else old)
        for old_value, new_value in zip(old.shape or (), new.shape or (), strict=False):
            if isinstance(old_value, str) and isinstance(new_value, int):
                static_dims[old_value] = new_value
    return specs, static_dims
