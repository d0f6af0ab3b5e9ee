"""The input shapes at which the oracle runs a model, besides those that it was generated for."""

from collections.abc import Iterator, Mapping

import numpy as np

from onnxgraft.fuzzer.generation.model_builder import InputSpec, get_symbolic_dims

_MAX_RESIZED_RUNS = 4
_MAX_BOUNDARY_DIMS = 4
_MAX_INDEPENDENT_AXES = 3

Shapes = dict[str, list[int]]  # by input name


def bind_dims(inputs: list[InputSpec], dims: Mapping[str, int]) -> Shapes:
    """Return the shapes of `inputs` with each symbolic dimension at its value in `dims`."""
    return {spec.name: [dims[dim] if isinstance(dim, str) else dim for dim in spec.dims] for spec in inputs}


def iter_shape_variants(inputs: list[InputSpec], random: np.random.Generator) -> Iterator[Shapes]:
    """Yield random and boundary values for the symbolic dimensions of `inputs`, then different ones for one name."""
    base_dims = get_symbolic_dims(inputs)
    for _ in range(min(_MAX_RESIZED_RUNS, 2 * len(base_dims))):
        drawn = {name: (1, 1, 0, 2, 3, 5, dim + 1)[random.integers(7)] for name, dim in base_dims.items()}
        dims = {name: drawn[name] if random.random() < 0.6 else dim for name, dim in base_dims.items()}
        if dims != base_dims:
            yield bind_dims(inputs, dims)
    for name in random.permutation(list(base_dims))[:_MAX_BOUNDARY_DIMS].tolist():
        # A dimension of 1 broadcasts, and an empty tensor passes shape checks that any other would fail.
        if base_dims[name] != 1:
            yield bind_dims(inputs, base_dims | {name: 1})
        yield bind_dims(inputs, dict.fromkeys(base_dims, 1) | {name: 0})
    axes = [(spec.name, axis, dim) for spec in inputs for axis, dim in enumerate(spec.dims) if isinstance(dim, str)]
    names = [name for *_, name in axes]
    shared_axes = [entry for entry in axes if names.count(entry[2]) > 1]
    for index in random.permutation(len(shared_axes))[:_MAX_INDEPENDENT_AXES]:
        input_name, axis, name = shared_axes[index]
        dim = max(base_dims[name], 2)
        for axis_dim, other_dim in (1, dim), (dim, 1), (0, dim), (dim + 1, dim):
            shapes = bind_dims(inputs, base_dims | {name: other_dim})
            shapes[input_name][axis] = axis_dim
            yield shapes
