"""Types from what a model file declares."""

from collections.abc import Iterable

from onnxgraft.model.declared import get_declared_dim
from onnxgraft.model.decoder.interface import GENERATION_INPUTS, SHARED_KV_CACHE, find_decoder, get_input
from onnxgraft.model.dims import Dim, create_symbol, list_leaves
from onnxgraft.model.graph import Model, Value
from onnxgraft.ops.shapes.operands import has_unknowns
from onnxgraft.ops.shapes.refine import refine_type


def apply_declared_input_types(model: Model) -> None:
    """Type the inputs of the main graph. Unless `model.trusts_shapes`, each dynamic axis gets a symbol of its own.

    Runtimes do not check that axes of one name are equal, and exporters reuse a name for different lengths.
    """
    declared = {value: _read_dims(value) for value in model.graph.inputs if value.declared and value.const is None}
    names = {dim for dims in declared.values() for dim in dims or ()}
    step_dims = _get_generation_dims(model) if GENERATION_INPUTS in model.interface_changes else {}
    used_names = {atom.name for dim in step_dims.values() for atom in list_leaves(dim)}

    def create_dim(dim: int | str, value: Value, axis: int) -> Dim:
        if isinstance(dim, int):
            return dim
        if (value.name, axis) in step_dims:
            return step_dims[value.name, axis]
        if dim in used_names and not model.trusts_shapes:
            dim = f"{dim}_of_{value.name}"
            while dim in used_names or dim in names:
                dim += "_"
        used_names.add(dim)
        return create_symbol(dim)

    for value, dims in declared.items():
        assert value.declared
        shape = None if dims is None else tuple(create_dim(dim, value, axis) for axis, dim in enumerate(dims))
        refine_type(value, value.declared.type.tensor_type.elem_type, shape)


def _get_generation_dims(model: Model) -> dict[tuple[str, int], Dim]:
    """Return the dimensions that the inputs of a generation step have, by input name and axis."""
    if not (decoder := find_decoder(model)):
        return {}

    def read_dim(name: str, axis: int, min_value: int) -> Dim:
        dim = (_read_dims(get_input(model, name)) or ())[axis]
        return dim if isinstance(dim, int) else create_symbol(dim, min_value)

    batch, length = read_dim(decoder.tokens, 0, 1), read_dim(decoder.tokens, 1, 1)
    if batch == length and not isinstance(batch, int):
        length = create_symbol(f"{decoder.tokens}[1]", 1)
    past: Dim = create_symbol("past[0]") if decoder.caches else 0
    if SHARED_KV_CACHE in model.interface_changes:
        total = read_dim(decoder.mask, 1, 0) if decoder.mask else None
        past = total - length if isinstance(total, int) and isinstance(length, int) else past
        cache_length = past + length + create_symbol("spare[0]")
    else:
        declared_past = read_dim(decoder.caches[0].past, decoder.caches[0].axis, 0) if decoder.caches else 0
        cache_length = past = declared_past if isinstance(declared_past, int) else past
    dims = {(name, 0): batch for name in (decoder.tokens, decoder.mask, decoder.positions) if name}
    dims |= {(name, 1): length for name in (decoder.tokens, decoder.positions) if name}
    if decoder.mask and not decoder.branch_flag:  # the first step of a merged decoder may get a dummy past
        dims[decoder.mask, 1] = past + length
    dims |= {(cache.past, cache.axis): cache_length for cache in decoder.caches}
    for cache in (*decoder.caches, *decoder.encoder_caches):
        if len(_read_dims(get_input(model, cache.past)) or ()) == 4:  # at rank 3, the batch may include the heads
            dims[cache.past, 0] = batch
    return dims


def apply_declared_shapes(model: Model, values: Iterable[Value]) -> None:
    """Take from `value_info` each dimension of `values` that inference has left unknown."""
    for value in values:
        dims = _read_dims(value)
        if dims is None or (value.shape is not None and len(dims) != len(value.shape)):
            continue
        if value.shape is None or any(map(has_unknowns, value.shape)):
            input_dims = {
                name: dim
                for source in model.graph.inputs
                for name, dim in zip(_read_dims(source) or (), source.shape or (), strict=False)
            }
            shape = [dim if isinstance(dim, int) else input_dims.get(dim) for dim in dims]
            for axis, dim in enumerate(value.shape or ()):
                shape[axis] = shape[axis] if has_unknowns(dim) else dim
            refine_type(value, 0, tuple(shape))


def _read_dims(value: Value) -> list[int | str] | None:
    if value.declared is None or not (tensor := value.declared.type.tensor_type).HasField("shape"):
        return None
    return [get_declared_dim(dim, value.name, axis) for axis, dim in enumerate(tensor.shape.dim)]
