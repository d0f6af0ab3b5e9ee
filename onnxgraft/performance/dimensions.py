"""Applies the `dims` and `shapes` of one call to several models."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace

from onnxgraft.engine import make_inputs_static
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model


def distribute_dims(
    names: Sequence[str],
    models: Sequence[Model],
    dims: Mapping[str, int] | None,
    shapes: Mapping[str, Sequence[int]] | None,
) -> list[dict[str, int]]:
    """Return the values that `dims` and `shapes` give to the symbolic dimensions of each of `models`.

    A name in `dims` needs to occur in only one model, since another may be static. `names` are for error messages.
    """
    symbols = [{dim for spec in get_input_specs(model) for dim in spec.shape or ()} for model in models]
    known_names = set().union(*symbols)
    resolved = []
    for name, model, model_symbols in zip(names, models, symbols, strict=True):
        own_dims = {dim: value for dim, value in (dims or {}).items() if dim in model_symbols or dim not in known_names}
        graph = copy(model.graph)
        graph.inputs = list(map(copy, graph.inputs))
        try:
            resolved.append(make_inputs_static(replace(model, graph=graph), own_dims, shapes or {}))
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    return resolved
