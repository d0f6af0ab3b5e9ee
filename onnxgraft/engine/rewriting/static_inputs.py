"""Makes the symbolic dimensions of a model's inputs static."""

from collections.abc import Mapping, Sequence
from copy import copy

from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.declared import Dimension, get_declared_dim
from onnxgraft.model.graph import Model


def make_inputs_static(model: Model, dims: Mapping[str, int], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Set input dimensions of `model` from `dims` and `shapes`, and return the value of each by name.

    An unnamed dimension is named by its input and axis, as in "x[0]".
    """
    for value in model.graph.inputs:
        value.declared = copy(value.declared)  # the proto may belong to the caller
    declared = {value.name: value.declared.type.tensor_type for value in model.graph.inputs if value.declared}
    dim_values = dict(dims)
    for name, shape in shapes.items():
        if name not in declared:
            raise InputError(
                f"the model has no input '{name}'{format_suggestion(name, declared) or _format_known_names(declared)}"
            )
        if not declared[name].HasField("shape"):
            declared[name].shape.dim.extend(Dimension() for _ in shape)
        if len(declared[name].shape.dim) != len(shape):
            raise InputError(f"the input '{name}' has {len(declared[name].shape.dim)} dimensions, not {len(shape)}")
        for axis, (dim, dim_value) in enumerate(zip(declared[name].shape.dim, shape, strict=True)):
            declared_dim = get_declared_dim(dim, name, axis)
            expected = declared_dim if isinstance(declared_dim, int) else dim_values.setdefault(declared_dim, dim_value)
            if expected != dim_value:
                raise InputError(f"'{dim.dim_param or f'{name}[{axis}]'}' cannot be both {expected} and {dim_value}")
    symbolic_dims: dict[str, list[Dimension]] = {}
    for name, tensor in declared.items():
        for axis, dim in enumerate(tensor.shape.dim):
            if isinstance(declared_dim := get_declared_dim(dim, name, axis), str):
                symbolic_dims.setdefault(declared_dim, []).append(dim)
    for label, dim_value in dim_values.items():
        if label not in symbolic_dims:
            hint = format_suggestion(label, symbolic_dims) or _format_known_names(symbolic_dims)
            raise InputError(f"no input has the dimension '{label}'{hint}")
        if not 0 <= dim_value < 2**40:
            raise InputError(f"{dim_value} is not a valid value for the dimension '{label}'")
        for dim in symbolic_dims[label]:
            dim.dim_value = dim_value
    return dim_values


def make_outputs_static(model: Model) -> None:
    """Declare the output dimensions of `model` that inference has found to be static."""
    model.graph.output_infos = list(map(copy, model.graph.output_infos))
    for value, info in zip(model.graph.outputs, model.graph.output_infos, strict=True):
        dims = info.type.tensor_type.shape.dim
        if value.shape is not None and len(value.shape) == len(dims):
            for dim, dim_value in zip(dims, value.shape, strict=True):
                if isinstance(dim_value, int):
                    dim.dim_value = dim_value


def _format_known_names(names: Mapping[str, object]) -> str:
    return f"; there are {', '.join(names) or 'none'}"
