"""Generate seeded input sets that are valid for a model."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxgraft.equivalence.compare import is_float
from onnxgraft.equivalence.inputs.budget import MAX_TENSOR_BYTES, OverBudgetError, WorkBudget, count_weights
from onnxgraft.equivalence.inputs.dims import SPATIAL_STEPS, DimValues, SymbolicDims, resolve_dim
from onnxgraft.equivalence.inputs.roles import InputRole, infer_input_roles
from onnxgraft.equivalence.inputs.shape_variants import ShapeVariant, iter_shape_variants
from onnxgraft.equivalence.interface import TensorSpec
from onnxgraft.model.graph import Model
from onnxgraft.model.tensor import Array

_MAX_ELEMENTS = 2**24  # per input set, unless the model's static shapes need more
_LARGE_INPUT_ELEMENTS = 200_000  # above this, fewer scenarios run, at batch 1
_MAX_SETTING_ELEMENTS = 4  # a float input this small, beside a larger one, is a setting such as a speed or a scale
_MAX_VARIANTS = 96  # shape variants for a small model
_MIN_VARIANTS = 4
_VARIANT_WEIGHT_BUDGET = 2**29  # weight elements, times the number of variants
_VARIANT_INPUT_BUDGET = 2**20  # input elements, times the number of variants
_FIRST_SCENARIO_SHARES = 0.25, 4  # of the budget: above these, its images shrink, and its batch becomes 1
_MAX_TOKEN = 2**15


@dataclass(frozen=True)
class InputSet:
    """The feeds of one run, with the dimension values that they were generated for."""

    feeds: dict[str, Any]
    dims: DimValues
    note: str = ""
    scalable_inputs: tuple[str, ...] = ()  # the float inputs whose magnitude is arbitrary

    def scale_down(self) -> InputSet:
        scaled = {
            name: np.asarray(self.feeds[name] / 16).astype(self.feeds[name].dtype) for name in self.scalable_inputs
        }
        return InputSet(self.feeds | scaled, self.dims, ", ".join(filter(None, (self.note, "scaled down"))))


@dataclass(frozen=True)
class InputScenario:
    """The conditions that one input set tests."""

    index: int
    batch: int
    padding: str  # of masks: "right", "left", "none" or "scattered"
    flags: tuple[bool, ...]  # assigned cyclically to single-element boolean inputs
    has_unit_dims: bool = False  # every symbolic dimension is 1, if the model accepts that
    has_wide_range: bool = False  # large values of both signs, which reach clamps and the tails of activations
    overrides: bool = False
    spatial_step: int = SPATIAL_STEPS[0]


_SCENARIOS = (
    InputScenario(0, 2, "right", (True,)),
    InputScenario(1, 3, "left", (False,)),
    InputScenario(2, 1, "none", (True, False), has_unit_dims=True),
    InputScenario(3, 5, "scattered", (False, True), has_wide_range=True),
)
_OVERRIDE_SCENARIO = InputScenario(4, 2, "right", (True,), overrides=True)


class InputGenerator:
    """Generates values for the inputs `specs` of `model`. The dimensions in `dims` are static.

    With a `budget`, the images shrink and the scenarios and shape variants become fewer until they fit it.
    """

    def __init__(
        self, model: Model, specs: Sequence[TensorSpec], dims: Mapping[str, int], budget: WorkBudget | None = None
    ) -> None:
        self._model, self._static_dims, self._budget = model, dims, budget
        self._roles = infer_input_roles(model)
        self._required = [spec for spec in specs if not spec.overridable]
        self._defaults = {
            value.name: tensor for value in model.graph.inputs if (tensor := model.graph.defaults.get(value))
        }
        self._symbols = SymbolicDims(self._required, self._roles, dims)

    def generate_scenarios(self) -> list[Iterator[InputSet]]:
        """Return, for each scenario, input sets to try in order until the model accepts one.

        Raise `OverBudgetError` if the smallest ones exceed the memory budget.
        """
        return list(map(self._iter_candidates, self._scenarios))

    @cached_property
    def _scenarios(self) -> list[InputScenario]:
        first, *others = _SCENARIOS if self._required else _SCENARIOS[:1]
        if self._count_elements(next(self._iter_dims(first))) > _LARGE_INPUT_ELEMENTS:
            others = [replace(scenario, batch=1) for scenario in others if not scenario.has_unit_dims]
        others += [_OVERRIDE_SCENARIO] * bool(self._defaults)
        return self._fit_scenarios(first, others, self._budget) if self._budget else [first, *others]

    def _fit_scenarios(
        self, first: InputScenario, others: list[InputScenario], budget: WorkBudget
    ) -> list[InputScenario]:
        """Return `first`, those of `others` that test flags or defaults, and as many more as `budget` allows."""
        shrunk = [replace(first, spatial_step=step) for step in SPATIAL_STEPS]
        choices = [*zip(shrunk, itertools.repeat(_FIRST_SCENARIO_SHARES[0]))]
        choices += [(shrunk[-1], _FIRST_SCENARIO_SHARES[1]), (replace(shrunk[-1], batch=1), math.inf)]
        for first, share in choices:
            dims = next(self._iter_dims(first))
            if budget.fits_memory(dims) and self._estimate_flops(first) <= share * budget.total_flops:
                break
        else:
            byte_count = budget.estimate_cost(dims).largest_tensor_bytes
            raise OverBudgetError(
                f"the smallest generated inputs need a tensor of {byte_count / 2**30:.1f} GiB, "
                f"and the memory budget is {MAX_TENSOR_BYTES / 2**30:g} GiB"
            )
        has_flags = any(spec.dtype.kind == "b" and len(spec.shape or ()) <= 1 for spec in self._required)
        scenarios, remaining_flops = [first], budget.total_flops - self._estimate_flops(first)
        for scenario in sorted(others, key=lambda scenario: not scenario.has_wide_range):
            scenario = replace(scenario, spatial_step=first.spatial_step)
            if self._estimate_flops(scenario) > remaining_flops / 2:
                scenario = replace(scenario, batch=1)
            is_required = scenario.overrides or (has_flags and scenario.flags == (False,))
            if is_required or self._estimate_flops(scenario) <= remaining_flops:
                scenarios.append(scenario)
                remaining_flops -= self._estimate_flops(scenario)
        return sorted(scenarios, key=lambda scenario: scenario.index)

    def _estimate_flops(self, scenario: InputScenario) -> float:
        return self._budget.estimate_cost(next(self._iter_dims(scenario))).flops if self._budget else 0

    def _iter_dims(self, scenario: InputScenario) -> Iterator[DimValues]:
        """Yield the candidates of `scenario`. If the model rejects its shrunk images, the larger ones come next."""
        arguments = scenario.index, scenario.batch, scenario.has_unit_dims
        for step in (step for step in reversed(SPATIAL_STEPS[1:]) if step >= scenario.spatial_step):
            yield from itertools.islice(self._symbols.iter_candidates(*arguments, step), 2)
        yield from self._symbols.iter_candidates(*arguments)

    def generate_shape_variants(self, dims: DimValues, trust_shapes: bool) -> Iterator[InputSet]:
        """Yield input sets with boundary shapes near the accepted `dims`, fewer for a larger model.

        With `trust_shapes`, axes that share a name keep equal lengths.
        """
        weight_limit = _VARIANT_WEIGHT_BUDGET // max(count_weights(self._model), 1)
        input_limit = _VARIANT_INPUT_BUDGET // max(self._count_elements(dims), 1)
        count = max(min(_MAX_VARIANTS, weight_limit, input_limit), _MIN_VARIANTS)
        remaining_flops = (
            self._budget.total_flops - sum(map(self._estimate_flops, self._scenarios)) if self._budget else 0
        )
        for variant in itertools.islice(
            iter_shape_variants(self._required, dims, self._static_dims, trust_shapes), count
        ):
            variant_dims = self._symbols.complete(dims | variant.dims) | variant.dims
            if self._budget and 0 not in (*variant.dims.values(), *variant.axes.values()):
                remaining_flops -= 2 * self._budget.estimate_cost(dims).flops  # an axis is at most doubled
                if remaining_flops < 0:
                    continue
            yield self._make_input_set(_ValueSampler(_SCENARIOS[0], 0, variant_dims, None, self._symbols), 2, variant)

    def _iter_candidates(self, scenario: InputScenario) -> Iterator[InputSet]:
        candidates = self._iter_dims(scenario)
        choices = list({tuple(dims.items()): dims for dims in candidates}.values())
        limit = max(_MAX_ELEMENTS, self._count_elements(choices[0]))
        choices = [dims for dims in choices if self._count_elements(dims) <= limit]
        choices = [dims for dims in choices if not self._budget or self._budget.fits_memory(dims)]
        # Fall back on constant values only after the likely dimensions have failed with random ones.
        attempts = [(dims, None) for dims in choices[:5]] + [(dims, fill) for dims in choices[:3] for fill in (1, 0)]
        attempts += [(dims, None) for dims in choices[5:]] + [(dims, 1) for dims in choices[3:]]
        ranks = (2, 1, 3, 4) if any(spec.shape is None for spec in self._required) else (2,)
        for attempt, (dims, fill) in enumerate(attempts):
            for rank in ranks:
                yield self._make_input_set(_ValueSampler(scenario, attempt, dims, fill, self._symbols), rank)

    def _count_elements(self, dims: DimValues) -> int:
        return sum(math.prod(resolve_dim(dim, dims) for dim in spec.shape or ()) for spec in self._required)

    def _make_input_set(
        self, sampler: _ValueSampler, unknown_rank: int, variant: ShapeVariant | None = None
    ) -> InputSet:
        axes = variant.axes if variant else {}
        feeds: dict[str, Any] = {}
        scalable_inputs = []
        has_data = self._count_elements(sampler.dims) > _MAX_SETTING_ELEMENTS * len(self._required)
        for spec in self._required:
            declared = (2, 3, 4, 4)[:unknown_rank] if spec.shape is None else spec.shape
            shape = tuple(
                axes.get((spec.name, index), resolve_dim(dim, sampler.dims)) for index, dim in enumerate(declared)
            )
            role = self._roles.inputs[spec.name]
            is_setting = len(shape) <= 1 and math.prod(shape) <= _MAX_SETTING_ELEMENTS and has_data
            is_setting &= all(isinstance(dim, int) for dim in declared)
            if role.kind == "data" and is_float(spec.dtype) and is_setting:
                role = InputRole("setting")
            if role.kind in ("data", "cache") and is_float(spec.dtype) and spec.is_tensor:
                scalable_inputs.append(spec.name)
            feeds[spec.name] = self._make_value(spec.type, spec.dtype, shape, role, sampler)
        notes = [str(variant)] if axes else []
        notes += [f"{name}={bool(value)}" for name, value in feeds.items() if _is_boolean_flag(value)]
        if any(role.kind in ("mask", "bias") for role in self._roles.inputs.values()):
            notes.append(f"padding: {sampler.scenario.padding}")
        if sampler.scenario.overrides:
            feeds |= self._make_overrides(sampler)
            notes.append("initializers overridden")
        if sampler.scenario.has_wide_range:
            notes.append("wide values")
        return InputSet(feeds, sampler.dims, ", ".join(notes), tuple(scalable_inputs))

    def _make_value(
        self, type_: onnx.TypeProto, dtype: Any, shape: tuple[int, ...], role: InputRole, sampler: _ValueSampler
    ) -> Any:
        if type_.HasField("optional_type"):
            present = sampler.scenario.index != 1 or sampler.fill is not None
            return self._make_value(type_.optional_type.elem_type, dtype, shape, role, sampler) if present else None
        if type_.HasField("sequence_type"):
            return [self._make_value(type_.sequence_type.elem_type, dtype, shape, role, sampler) for _ in range(3)]
        words = [*self._roles.words[:50], "one", "two words"]
        if type_.HasField("map_type"):
            keys = self._roles.keys or (words if type_.map_type.key_type == onnx.TensorProto.STRING else [0, 1, 2])
            values = self._make_value(type_.map_type.value_type, dtype, (len(keys),), role, sampler)
            return dict(zip(keys, values.tolist(), strict=True))
        if dtype.kind == "O":
            return np.array(words, object)[sampler.rng.integers(len(words), size=math.prod(shape))].reshape(shape)
        values = (
            sampler.draw_floats(role, shape, dtype) if is_float(dtype) else sampler.draw_integers(role, shape, dtype)
        )
        return np.asarray(values).astype(dtype)

    def _make_overrides(self, sampler: _ValueSampler) -> dict[str, Array]:
        """Return values near the defaults and of the same sign, for the smallest initializers up to _MAX_ELEMENTS."""
        feeds, remaining_elements = {}, _MAX_ELEMENTS
        for name, tensor in sorted(self._defaults.items(), key=lambda entry: entry[1].size):
            if (remaining_elements := remaining_elements - tensor.size) < 0:
                break
            default = tensor.to_array()
            if is_float(default.dtype):
                factor = sampler.rng.uniform(0.5, 0.9, default.shape)
                changed = np.where(default == 0, factor / 2, default.astype(np.float64) * factor)
            elif default.dtype.kind == "O" or sampler.fill == 0:  # the final fallback keeps shapes and axes
                continue
            elif default.dtype.kind == "b":
                changed = ~default
            else:
                changed = default + 1 if sampler.fill is None else np.flip(default)
            feeds[name] = np.array(changed, default.dtype)
        return feeds


def _is_boolean_flag(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "b" and value.size == 1 and value.ndim <= 1


class _ValueSampler:
    """Draws the values of one attempt. With `fill`, integers are constant and floats lie between 0 and 1."""

    def __init__(
        self, scenario: InputScenario, attempt: int, dims: DimValues, fill: int | None, symbols: SymbolicDims
    ) -> None:
        self.scenario, self.dims, self.fill = scenario, dims, fill
        self.rng = np.random.default_rng([scenario.index, attempt])
        self._past, self._sequence = symbols.get_past_length(dims), resolve_dim(symbols.sequence, dims)
        self._flag_count = 0

    def draw_floats(self, role: InputRole, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if role.kind == "mask":
            return self._draw_mask(shape)
        if role.kind == "bias":
            return np.where(
                self._draw_mask(shape), 0, float(ml_dtypes.finfo(dtype).min) if self.scenario.index else -1e4
            )
        if role.kind == "fraction" or self.fill is not None:
            return self.rng.uniform(0.1, 0.9, shape)
        if role.kind in ("positive", "setting"):  # a large value can request minutes of speech
            signed = role.kind == "setting" and self.scenario.has_wide_range
            return self.rng.uniform(0.6, 1.4, shape) * (-1 if signed else 1)
        spread = (5 if dtype.itemsize > 2 else 2) if self.scenario.has_wide_range else 1
        return self.rng.standard_normal(shape, np.float32) * spread

    def draw_integers(self, role: InputRole, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if role.kind == "mask" and shape:
            return self._draw_mask(shape)
        if dtype.kind == "b":
            if len(shape) > 1 or math.prod(shape) != 1:
                return self.rng.random(shape) < 0.5
            self._flag_count += 1
            return np.full(shape, self.scenario.flags[(self._flag_count - 1) % len(self.scenario.flags)])
        info = ml_dtypes.iinfo(dtype)
        if role.table_dims or (role.kind in ("index", "position") and self.fill is None):
            rows = [resolve_dim(dim, self.dims) - offset for dim, offset in role.table_dims] or [100]
            limit = max(min(*rows, _MAX_TOKEN, int(info.max)), 1) if self.fill != 0 else 1
            if role.kind == "position" and shape:
                return np.broadcast_to((np.arange(shape[-1]) + self._past) % limit, shape)
            return self.rng.integers(limit, size=shape)
        if self.fill is not None:
            return np.full(shape, self.fill)
        if role.kind == "length":  # the maximum equals the sequence length, as padding assumes
            lengths = self.rng.integers((self._sequence + 1) // 2, self._sequence + 1, shape)
            return np.where(np.arange(math.prod(shape)).reshape(shape) == 0, self._sequence, lengths)
        if role.kind == "shape" and len(shape) == 1:
            dims = [resolve_dim(dim, self.dims) for dim in reversed(role.reshaped_shape or ())] + [1] * shape[0]
            return np.array([*dims[: shape[0] - 1], -1])[: shape[0]]
        if role.kind != "data":
            return self.rng.integers(1, 4, shape)
        if dtype.itemsize == 1:  # quantised data, or pixels
            return self.rng.integers(info.min, int(info.max) + 1, shape)
        signs = self.rng.choice([-1, 1], shape) if info.min < 0 and self.scenario.index % 2 else 1
        return self.rng.integers(1, 100 if self.scenario.has_wide_range else 10, shape) * signs  # no zero to divide by

    def _draw_mask(self, shape: tuple[int, ...]) -> Array:
        """Return a mask of `shape` with ones for tokens. The first of several rows is full, and no row is empty."""
        length, rows = shape[-1] if shape else 1, shape[0] if len(shape) > 1 else 1
        if self.scenario.padding == "none" or length < 2 or self.fill is not None:
            return np.ones(shape, bool)
        token_counts = self.rng.integers(max(length // 2, 1), length, rows)
        token_counts[: rows > 1] = length
        mask = np.arange(length) < token_counts[:, None]
        if self.scenario.padding == "left":
            mask = mask[:, ::-1]
        elif self.scenario.padding == "scattered":
            mask = self.rng.permuted(mask, axis=1)
        mask = np.broadcast_to(mask.reshape(shape[:-1][:1] + (1,) * (len(shape) - 2) + (length,)), shape)
        return (
            mask & np.tri(shape[-2], length, length - shape[-2], bool)
            if len(shape) > 2 and shape[-2] <= length
            else mask
        )
