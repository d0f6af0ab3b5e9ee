"""Default values for the symbolic dimensions of a model."""

import shlex

from onnxgraft.model.declared import get_declared_dim, get_declared_name
from onnxgraft.model.graph import Model
from onnxgraft.validators.graph_summary import GraphSummary


def get_default_dim(axis: int, rank: int) -> int:
    """Guess dimension `axis` of an input of `rank`: 1 for the batch, 3x224x224 for an image, and 128 otherwise."""
    return 1 if axis == 0 else (3 if axis == 1 else 224) if rank == 4 else 128


def get_default_dims(model: Model) -> dict[str, int]:
    """Return the default value of each symbolic dimension of the inputs of `model`, by its first occurrence."""
    defaults: dict[str, int] = {}
    for value in model.graph.inputs:
        dims = value.declared.type.tensor_type.shape.dim if value.declared else ()
        for axis, dim in enumerate(dims):
            if isinstance(name := get_declared_dim(dim, value.name, axis), str):
                defaults.setdefault(name, get_default_dim(axis, len(dims)))
    return defaults


def suggest_shape_options(summary: GraphSummary) -> str:
    """Return the `--dim` and `--shape` options that make every input in `summary` static, at default values."""
    named_dims: dict[str, int] = {}
    shape_options = []
    for value in summary.dynamic_inputs:
        if value.shape is None or not value.declared:
            shape_options.append(f"--shape {shlex.quote(f'{value.name}=1,128')}")
            continue
        shape, names = [], [get_declared_name(dim) for dim in value.declared.type.tensor_type.shape.dim]
        for axis, (dim, name) in enumerate(zip(value.shape, names, strict=True)):
            default_dim = get_default_dim(axis, len(names))
            shape.append(dim if type(dim) is int else named_dims.setdefault(name, default_dim) if name else default_dim)
        if any(type(dim) is not int and not name for dim, name in zip(value.shape, names, strict=True)):
            shape_options.append(f"--shape {shlex.quote(value.name + '=' + ','.join(map(str, shape)))}")
    return " ".join([*(f"--dim {shlex.quote(f'{name}={dim}')}" for name, dim in named_dims.items()), *shape_options])
