"""The family registry, and the defaults for operators, inputs and attributes that no family handles."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from onnx import TensorProto

from onnxgraft.engine.semantics import UNSET
from onnxgraft.fuzzer.generation.node_builder import NodeBuilder
from onnxgraft.fuzzer.generation.solver import Shape
from onnxgraft.fuzzer.generation.variables import Term

Family = Callable[[NodeBuilder], None]

_FAMILIES: dict[str, Family] = {}
_FLOATS = (0.5, 1.0, 2.0, 0.25, -1.0, 0.0, 0.1, 1.702)
_EPSILONS = (1e-5, 1e-3, 0.1, 1e-6, 1e-12)
_ATTRIBUTE_VALUES: dict[str, Sequence[Any]] = {
    "approximate": ("none", "tanh"),
    "direction": ("LEFT", "RIGHT"),
    "reduction": ("none", "add", "mul", "max"),
    "epsilon": _EPSILONS,
    "stash_type": (1,),
    "p": (2, 1),
    "k": (0, 1, -1),
    "size": (3, 1, 5),
    "num_heads": (2, 1, 3),
}
_BOOLEAN_ATTRIBUTE = re.compile(
    "trans|is_|keep|exclusive|reverse|fmod|detect_|upper|largest|select_last|interleaved|allowzero|noop_|ceil_mode"
    "|count_include|saturate|unidirectional|align_corners|antialias"
)


def register_family(ops: str) -> Callable[[Family], Family]:
    def register(build: Family) -> Family:
        _FAMILIES.update(dict.fromkeys(ops.split(), build))
        return build

    return register


def populate_node(builder: NodeBuilder) -> None:
    op_type = builder.op if builder.call.definition else builder.op.rpartition(".")[2]
    _FAMILIES.get(builder.op, _FAMILIES.get(op_type, _build_unary))(builder)
    first = builder.inputs[0].shape if builder.inputs and builder.inputs[0] else None
    for position in range(len(builder.inputs)):
        if position not in builder.assigned:
            shape = tuple(size for size in first or () if isinstance(size, int))
            builder.add_input(
                position,
                builder.choices.choose("like", (shape, shape[-1:], (), builder.draw_broadcastable_shape(shape))),
            )
    for name in dict.fromkeys((*builder.call.attrs, *(builder.call.signature.attributes if builder.call.rest else ()))):
        if name not in builder.assigned:
            builder.add_setting(name, _draw_attribute(builder, name, len(first or ())))


def _build_unary(builder: NodeBuilder) -> None:
    if builder.inputs:
        builder.add_input(0, builder.request.shape, builder.request.domain, builder.request.content)


def _draw_attribute(builder: NodeBuilder, name: str, rank: int) -> Any:
    choices, formal = builder.choices, builder.call.signature.attributes.get(name)
    kind, default = (formal.kind, formal.default) if formal else ("int", None)
    if builder.call.definition:
        default_expr = next(
            attribute.value for attribute in builder.call.definition.attributes if attribute.name == name
        )
        default = builder.solver.evaluate(Term(default_expr, builder.names))
        default = None if default is UNSET else default
        kind = {float: "float", int: "any", bool: "any"}.get(type(default), "")
    if name in _ATTRIBUTE_VALUES:
        return choices.choose(name, _ATTRIBUTE_VALUES[name])
    if name == "axis":
        return draw_axis(builder, max(rank, 1))
    if kind == "float":
        return choices.choose(name, _FLOATS)
    if kind == "any" or (kind == "int" and _BOOLEAN_ATTRIBUTE.match(name)):
        return choices.choose(
            name, (default or 0, 0, 1) if _BOOLEAN_ATTRIBUTE.match(name) else (default, 0, 1, default, 1, 2)
        )
    if name in ("to", "dtype"):
        return TensorProto.FLOAT
    return choices.draw_integer(name, 1, 2) if kind == "int" and formal and formal.required else default


def draw_axis_sign(builder: NodeBuilder, axis: int, rank: int) -> int:
    return axis - rank if builder.choices.draw_boolean("negative", 0.4) else axis


def draw_axis(builder: NodeBuilder, rank: int) -> int:
    return draw_axis_sign(builder, rank - 1 - builder.choices.draw_index("axis", rank), rank)


def draw_axes(
    builder: NodeBuilder, rank: int, count: int | None = None, candidates: Sequence[int] | None = None
) -> tuple[int, ...]:
    """Draw `count` distinct axes from `candidates`, or from all `rank` axes. Sorted trailing axes are likeliest."""
    choices, pool = builder.choices, list(range(rank) if candidates is None else candidates)
    count = min(len(pool), choices.choose_weighted("axes", {1: 5, 2: 3, 3: 1, 5: 1}) if count is None else count)
    axes = (
        choices.shuffle("axis", pool)[:count]
        if choices.draw_boolean("arbitrary axes", 0.6)
        else pool[len(pool) - count :]
    )
    return tuple(
        draw_axis_sign(builder, axis, rank)
        for axis in (axes if choices.draw_boolean("unsorted", 0.2) else sorted(axes))
    )


def get_min_rank(axes: Any) -> int:
    """Return the lowest rank at which `axes` are valid."""
    axis_list = axes if type(axes) is tuple else () if axes is None else (axes,)
    return max([len(axis_list), *(axis + 1 if axis >= 0 else -axis for axis in axis_list)])


def get_requested_shape(builder: NodeBuilder, min_rank: int = 0, rank: int | None = None) -> Shape | None:
    """Return the requested shape if it satisfies `min_rank` and `rank`, otherwise draw one that does.

    None means unconstrained.
    """
    request = builder.request.shape
    if request is not None and len(request) >= min_rank and rank in (None, len(request)):
        return request
    if request is None and rank is None and not min_rank:
        return None
    return builder.solver.draw_shape(builder.choices, rank, min_rank)
