"""The types and shapes that a written model declares for its intermediate values."""

import onnx
from onnx import helper

from onnxgraft.model.dims import Dim, get_dim_name
from onnxgraft.model.graph import Model, Value


class Annotator:
    """Writes the `value_info` of `model`.

    ONNX Runtime propagates the dimension names of inputs, and shares a buffer between values whose names agree. If one
    name stands for input axes that may differ, every other dynamic dimension is therefore given a name of its own.
    """

    def __init__(self, model: Model) -> None:
        self._describes_all = model.describes_all
        self._types: dict[tuple[int, tuple[Dim, ...] | None], onnx.TypeProto] = {}
        self._generated_names: dict[Dim, str] = {}
        self._input_dims: dict[str, Dim] = {}
        self._has_ambiguous_name = False
        for value in model.graph.inputs:
            declared_dims = value.declared.type.tensor_type.shape.dim if value.declared else ()
            for declared, dim in zip(declared_dims, value.shape or (), strict=False):
                if declared.dim_param and self._input_dims.setdefault(declared.dim_param, dim) != dim:
                    self._has_ambiguous_name = True

    def is_annotated(self, value: Value) -> bool:
        """Whether the node output `value` gets a `value_info`."""
        if value.declared or not value.dtype:
            return bool(value.declared)
        return self._describes_all or any(map(self._needs_own_name, value.shape or ()))

    def annotate(self, value: Value, name: str, out: onnx.ValueInfoProto) -> None:
        if value.declared is not None:
            out.CopyFrom(value.declared)
        out.name = name
        if not value.dtype:
            return
        if (key := (value.dtype, value.shape)) not in self._types:
            dims = None if value.shape is None else [*map(self._get_label, value.shape)]
            self._types[key] = helper.make_tensor_type_proto(value.dtype, dims)
        out.type.CopyFrom(self._types[key])
        if not self._describes_all and value.producer and value.shape is not None:
            self._clear_undeclared_dims(value.shape, value.declared, out.type.tensor_type)

    def _needs_own_name(self, dim: Dim) -> bool:
        if not self._has_ambiguous_name or isinstance(dim, int):
            return False
        return self._input_dims.get(get_dim_name(dim) or "") != dim

    def _get_label(self, dim: Dim) -> int | str | None:
        if not self._needs_own_name(dim):
            return dim if isinstance(dim, int) else get_dim_name(dim)
        if dim not in self._generated_names:
            name = f"dim_{len(self._generated_names)}"
            while name in self._input_dims:
                name += "_"
            self._generated_names[dim] = name
        return self._generated_names[dim]

    def _clear_undeclared_dims(
        self, shape: tuple[Dim, ...], declared: onnx.ValueInfoProto | None, out: onnx.TypeProto.Tensor
    ) -> None:
        """Keep in `out` only the generated names, and the dimensions that `declared` states too."""
        declared_type = (declared or onnx.ValueInfoProto()).type.tensor_type
        has_rank = declared_type.HasField("shape") and len(declared_type.shape.dim) == len(shape)
        if not has_rank and not any(map(self._needs_own_name, shape)):
            out.ClearField("shape")
        for axis, written in enumerate(out.shape.dim):
            if not self._needs_own_name(shape[axis]) and not (has_rank and written == declared_type.shape.dim[axis]):
                written.Clear()
