"""Follows changed dimensions through a Reshape, to the axes of its result that hold them."""

import math
from collections.abc import Callable
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from onnxgraft.model.dims import Atom, Dim, Sym, map_atoms
from onnxgraft.ops.shapes.operands import Shape, require_proven

_SAMPLE_STEP = 64  # dimensions that were dynamic already are evaluated at odd multiples of this


class _Factor(NamedTuple):
    """A changed dimension within an axis, or within a flattened tensor."""

    offset: int  # the product of the more significant dimensions
    old: Dim
    new: Dim


class ReshapeTracker:
    """`is_changed` tests a new dimension. `batch` is the old and new batch size, if that is what changes."""

    def __init__(self, is_changed: Callable[[Dim], bool], batch: tuple[int, Sym] | None) -> None:
        self._is_changed, self._batch = is_changed, batch
        self._layouts: dict[Dim, list[_Factor]] = {}  # of each merged dimension, by the latest Reshape that formed it
        self._samples: dict[Atom, int] = {}

    def compute_shape(self, old_source: Shape, new_source: Shape, old_result: Shape) -> Shape:
        """Return the shape that replaces `old_result`. Raises `UndecidableError` if a changed dimension is split."""
        source_offsets, result_offsets = self._list_offsets(old_source), self._list_offsets(old_result)
        require_proven(source_offsets[-1] == result_offsets[-1] > 0)
        layouts: dict[int, list[_Factor]] = {}
        for source_axis, (old, new) in enumerate(zip(old_source, new_source, strict=True)):
            for factor in self._get_layout(old, new):
                offset = source_offsets[source_axis] * factor.offset
                unit_count = source_offsets[:source_axis].count(offset)
                axis = _find_result_axis(offset, self._sample(factor.old), unit_count, result_offsets)
                layouts.setdefault(axis, []).append(factor._replace(offset=offset // result_offsets[axis]))
        result = list(old_result)
        for axis, factors in layouts.items():
            result[axis] //= math.prod(factor.old for factor in factors)
            result[axis] *= math.prod(factor.new for factor in factors)
            self._layouts[result[axis]] = factors
        return tuple(result)

    def _get_layout(self, old: Dim, new: Dim) -> list[_Factor]:
        if not self._is_changed(new):
            return []
        if self._batch and new not in self._layouts and new // self._batch[1] * self._batch[1] == new:
            return [_Factor(1, *self._batch)]
        return self._layouts.get(new) or [_Factor(1, old, new)]

    def _list_offsets(self, shape: Shape) -> list[int]:
        return list(accumulate(map(self._sample, shape), mul, initial=1))

    def _sample(self, dim: Dim) -> int:
        def get_sample(atom: Atom) -> int | None:
            return None if atom.args else self._samples.setdefault(atom, _SAMPLE_STEP * (2 * len(self._samples) + 3))

        value = map_atoms(dim, get_sample)
        assert isinstance(value, int)
        return value


def _find_result_axis(offset: int, length: int, unit_count: int, result_offsets: list[int]) -> int:
    """Return the result axis that holds a factor of `length` at `offset`, which follows `unit_count` axes of length 1.

    A factor of length 1 fits in several. It takes an axis of length 1 if there is one, and otherwise merges with the
    next axis, or with the previous one if the next holds the features.
    """
    last_axis = len(result_offsets) - 2
    axes = [
        axis
        for axis in range(last_axis + 1)
        if offset % result_offsets[axis] == 0 and result_offsets[axis + 1] % (offset * length) == 0
    ]
    require_proven(axes)
    if unit_axes := [axis for axis in axes if result_offsets[axis] == result_offsets[axis + 1]]:
        return unit_axes[min(unit_count, len(unit_axes) - 1)]
    return axes[0] if axes[-1] == last_axis else axes[-1]
