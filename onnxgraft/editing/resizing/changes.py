"""Works out which static input dimensions the requested shapes change."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxgraft.equivalence.interface import Dim, get_input_specs
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.graph import Model

type RequestedShapes = Mapping[str, Sequence[Dim]]  # a name or -1 makes an axis dynamic

_BATCH_NAME = re.compile(r"batch|^(b|bs)$", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"seq|len|time|frame|sample|token|height|width|^[sthw]$", re.IGNORECASE)


@dataclass
class DimChange:
    """Static input axes that take the symbolic dimension `name`."""

    name: str
    old_value: int
    new_value: int | None  # None if the axes stay dynamic
    is_batch: bool  # whether the model computes each index along the axes independently
    axes: list[tuple[str, int]] = field(default_factory=list)  # by input name and axis

    def __str__(self) -> str:
        (input_name, axis), target = self.axes[0], self.name if self.new_value is None else self.new_value
        return f"axis {axis} of '{input_name}' from {self.old_value} to {target}"


def find_dim_changes(model: Model, shapes: RequestedShapes) -> list[DimChange]:
    """Return the changes that `shapes` make to the static input dimensions of `model`."""
    specs = {spec.name: spec for spec in get_input_specs(model)}
    changes: dict[str, DimChange] = {}
    for input_name, shape in shapes.items():
        if input_name not in specs:
            hint = format_suggestion(input_name, specs) or f"; there are {', '.join(specs) or 'none'}"
            raise InputError(f"the model has no input '{input_name}'{hint}")
        declared = specs[input_name].shape
        if declared is not None and len(declared) != len(shape):
            raise InputError(f"the input '{input_name}' has {len(declared)} dimensions, not {len(shape)}")
        for axis, (old, new) in enumerate(zip(declared or (), shape, strict=False)):
            if isinstance(old, int) and old != new:
                if specs[input_name].overridable or not specs[input_name].is_tensor:
                    raise InputError(
                        f"the input '{input_name}' has a default or is not a tensor, so its shape is fixed"
                    )
                change = _create_change(input_name, axis, len(shape), old, new)
                change = changes.setdefault(change.name, change)
                if change.old_value != old:
                    raise InputError(f"'{change.name}' cannot replace both {change.old_value} and {old}")
                change.axes.append((input_name, axis))
    batch_changes = [change for change in changes.values() if change.is_batch]
    if len(batch_changes) > 1:
        raise InputError(f"there can be one batch dimension, but this changes {' and '.join(map(str, batch_changes))}")
    for change in batch_changes:
        if len(dict(change.axes)) < len(change.axes):
            raise InputError(f"the batch dimension must be one axis of each input, but is {change.axes}")
    return list(changes.values())


def _create_change(input_name: str, axis: int, rank: int, old: int, new: Dim) -> DimChange:
    """An axis of length 1 is always a batch: only a row-by-row comparison can show what was specialised to 1."""
    if old == 0 or (not isinstance(new, str) and new != -1 and not 0 < new < 2**40):
        raise InputError(f"axis {axis} of '{input_name}' cannot change from {old} to {new}")
    label = new if isinstance(new, str) else ""
    is_leading = axis == 0 and rank > 1 and not _LENGTH_NAME.search(label)
    is_batch = old == 1 or is_leading or bool(_BATCH_NAME.search(label))
    if isinstance(new, str):
        return DimChange(new, old, None, is_batch)
    if new == -1:
        return DimChange("batch" if is_batch else f"{input_name}_dim{axis}", old, None, is_batch)
    return DimChange(f"{'batch' if is_batch else 'length'}_{old}_to_{new}", old, int(new), is_batch)
