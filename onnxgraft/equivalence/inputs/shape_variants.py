"""Boundary shapes for a model's inputs: empty axes, and different lengths for axes that share a dimension name."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest

from onnxgraft.equivalence.inputs.dims import DimValues
from onnxgraft.equivalence.interface import TensorSpec

Axis = tuple[str, int]  # an input's name and an axis index

_MAX_LISTED_AXES = 2


@dataclass(frozen=True)
class ShapeVariant:
    """A change to the dimension values of an accepted input set."""

    dims: DimValues = field(default_factory=dict)  # by name, for every axis of that name
    axes: dict[Axis, int] = field(default_factory=dict)  # for single axes, whatever their name

    def __str__(self) -> str:
        terms = [f"{name}[{index}]={length}" for (name, index), length in self.axes.items()]
        omitted_count = len(terms) - _MAX_LISTED_AXES
        return ", ".join(terms[:_MAX_LISTED_AXES]) + (f" and {omitted_count} more axes" if omitted_count > 0 else "")


def iter_shape_variants(
    specs: Sequence[TensorSpec], dims: DimValues, static_names: Container[str], trust_shapes: bool
) -> Iterator[ShapeVariant]:
    """Yield variants of `dims` for the inputs `specs`, interleaved so that any prefix has some of each kind.

    Dimensions in `static_names` never vary. With `trust_shapes`, axes of one name keep equal lengths.
    """
    axes_by_name: defaultdict[str, dict[Axis, TensorSpec]] = defaultdict(dict)
    for spec in specs:
        for index, dim in enumerate(spec.shape or ()):
            if isinstance(dim, str) and dim not in static_names:
                axes_by_name[dim][spec.name, index] = spec
    sources = [iter([ShapeVariant(dims={name: 0}) for name in axes_by_name])]
    if not trust_shapes:
        sources += [_iter_unequal_axes(axes, dims[name]) for name, axes in axes_by_name.items() if len(axes) > 1]
    return filter(None, chain.from_iterable(zip_longest(*sources)))


def _iter_unequal_axes(axes: dict[Axis, TensorSpec], length: int) -> Iterator[ShapeVariant]:
    """Yield variants in which a subset of `axes`, which share a name and `length`, is longer, 1 or empty."""
    subsets = _list_axis_subsets(axes)
    assignments = [(subset, other) for subset in subsets for other in (max(2 * length, 2), 1) if other != length]
    for subset, other in assignments + [(subset, 0) for subset in subsets if length]:
        yield ShapeVariant(axes=dict.fromkeys(subset, other))


def _list_axis_subsets(axes: dict[Axis, TensorSpec]) -> list[tuple[Axis, ...]]:
    """Return the proper subsets of `axes` that are likely to vary together, then each axis and its complement."""
    groups: defaultdict[object, list[Axis]] = defaultdict(list)
    for axis, spec in axes.items():  # all layers of a cache, or keys and values
        groups[spec.shape, spec.dtype, axis[1]].append(axis)
    for axis in axes:  # all axes of one input
        groups[axis[0]].append(axis)
    subsets = [*map(tuple, groups.values()), *((axis,) for axis in axes)]
    subsets += [tuple(axis for axis in axes if axis not in subset) for subset in subsets]
    return [subset for subset in dict.fromkeys(subsets) if 0 < len(subset) < len(axes)]
