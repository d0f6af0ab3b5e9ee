"""Choose values for the symbolic dimensions of a model's inputs."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from onnxgraft.equivalence.inputs.roles import ModelRoles
from onnxgraft.equivalence.interface import Dim, TensorSpec

DimValues = dict[str, int]

SPATIAL_STEPS = (32, 16, 8, 4)  # the total strides that image models have, the usual one first
_LENGTHS = (7, 13, 11, 5, 17, 19, 9, 23, 6, 10)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.floordiv,
}


class SymbolicDims:
    """The symbolic dimensions of `specs`, classified as batch, spatial, past or total length."""

    def __init__(self, specs: Sequence[TensorSpec], roles: ModelRoles, static_dims: Mapping[str, int]) -> None:
        self._static_dims = dict(static_dims)
        occurrences = [
            (dim, axis, len(spec.shape or ()), roles.inputs[spec.name])
            for spec in specs
            for axis, dim in enumerate(spec.shape or ())
            if isinstance(dim, str)
        ]
        self._axes = {name: (axis, rank) for name, axis, rank, _ in reversed(occurrences)}
        self._names = list(dict.fromkeys(name for name, *_ in occurrences))
        self._batches = {name for name, axis, rank, _ in occurrences if axis == 0 and rank > 1}
        self._batches -= {name for name, axis, *_ in occurrences if axis}
        self._spatial = {name for name, axis, rank, _ in occurrences if roles.has_convolutions and rank >= 4 and axis}
        images = [spec.shape for spec in specs if roles.has_image_convolutions and _is_unbatched_image(spec)]
        image_dims = {dim for shape in images for dim in shape or () if isinstance(dim, str)}
        self._spatial, self._batches = self._spatial | image_dims, self._batches - image_dims

        caches = [spec for spec in specs if roles.inputs[spec.name].kind == "cache"]
        masks = [spec for spec in specs if roles.inputs[spec.name].kind in ("mask", "bias") and spec.shape]
        others = [spec.shape or () for spec in specs if spec not in caches and spec not in masks]
        self._past_dims = [(spec.shape or ())[roles.inputs[spec.name].concat_axis or 0] for spec in caches]
        self.sequence: Dim = next((shape[1] for shape in others if len(shape) > 1), 1)
        # A mask beside a cache covers both the past and the new tokens, whatever its dimension is called.
        non_mask_dims = {dim for shape in (*others, *(spec.shape or () for spec in caches)) for dim in shape}
        self._total_dims = {(spec.shape or ())[-1] for spec in masks if caches} - non_mask_dims
        self._spatial -= {*self._past_dims, *self._total_dims} | (non_mask_dims if caches else set())

    def get_past_length(self, dims: DimValues) -> int:
        return resolve_dim(self._past_dims[0], dims) if self._past_dims else 0

    def iter_candidates(
        self, scenario_index: int, batch: int, has_unit_dims: bool = False, spatial_step: int = SPATIAL_STEPS[0]
    ) -> Iterator[DimValues]:
        """Yield dimension values for one scenario, the most general first. Later ones satisfy more constraints.

        Heights and widths start at two to four times `spatial_step`.
        """
        non_batch = [name for name in self._names if name not in self._batches]
        batches = dict.fromkeys(self._batches, batch)
        distinct = {name: _LENGTHS[(i + scenario_index) % len(_LENGTHS)] for i, name in enumerate(non_batch)}
        distinct |= {
            name: spatial_step * (2 + (i + scenario_index) % 3)
            for i, name in enumerate(non_batch)
            if name in self._spatial
        }
        distinct |= {
            name: 3
            for name in self._spatial
            if self._axes[name][0] == 1 < self._axes[name][1] - 2 and len(self._spatial) > 2
        }
        first = {self._axes[name]: dim for name, dim in reversed(distinct.items())}
        by_axis = {name: first[self._axes[name]] for name in non_batch}
        past_names = [name for name in self._past_dims if isinstance(name, str)]
        decode_step = {self.sequence: 1} if past_names and isinstance(self.sequence, str) else {}

        options = [dict.fromkeys(self._names, 1)] if has_unit_dims else []
        named = [name for name in self._names if name in self._batches and not name.endswith("]")]
        if batch > 1:
            options.append(distinct | batches | {name: batch + 2 * i for i, name in enumerate(named[:4])})
        options += [distinct | batches, by_axis | batches]
        options += [distinct | batches | change for change in (dict.fromkeys(past_names, 0), decode_step)]
        ones = dict.fromkeys(self._batches, 1)
        for leading in (batches, ones):
            options += [dict.fromkeys(non_batch, dim) | leading for dim in (batch, 8 * batch + 8, 32 * batch + 32)]
            options += [dict.fromkeys(non_batch, dim) | leading for dim in (224, 256)]
            options.append(by_axis | ones)
        options += [
            dict.fromkeys(non_batch, dim) | ones
            for dim in (512, 1024 + 512 * scenario_index, 16000 + 320 * scenario_index)
        ]
        options += [dict.fromkeys(self._names, dim) for dim in (batch, 4, 12, 60)]
        for option in options:
            yield self.complete(option)

    def complete(self, option: DimValues) -> DimValues:
        """Return `option` with the static dimensions applied and the dependent ones computed."""
        dims = {name: option[name] for name in self._names} | self._static_dims
        for name in self._names:
            if name in self._total_dims and name not in self._static_dims:
                dims[name] = self.get_past_length(dims) + resolve_dim(self.sequence, dims)
            elif name not in self._static_dims and not name.isidentifier():
                try:
                    formula = ast.parse(name[:200].strip(), mode="eval").body
                    dims[name] = max(_evaluate_formula(formula, dims, 2 * dims[name]), 1)
                except SyntaxError, ValueError, LookupError, ZeroDivisionError:
                    continue  # the name is not a formula
        return {name: dims[name] for name in self._names}


def _is_unbatched_image(spec: TensorSpec) -> bool:
    """Whether `spec` is [channels, height, width] or [height, width, channels], with both lengths dynamic."""
    shape = spec.shape or ()
    is_image = len(shape) == 3 and sum(isinstance(dim, str) for dim in shape) == 2
    return is_image and not {shape[0], shape[2]}.isdisjoint((1, 3, 4))


def resolve_dim(dim: Dim, dims: Mapping[str, int]) -> int:
    return dim if isinstance(dim, int) else dims.get(dim, 1)


def _evaluate_formula(tree: Any, dims: DimValues, default: int) -> int:
    """Evaluate a dimension name such as "past + seq". A symbol that is not in `dims` gets the value `default`."""
    match tree:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return dims.setdefault(name, default)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_evaluate_formula(left, dims, default), _evaluate_formula(right, dims, default))
    raise ValueError("not arithmetic")
