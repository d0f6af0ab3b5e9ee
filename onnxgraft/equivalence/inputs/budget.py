"""Estimates the work and memory of a run from the graph, so that generated inputs stay within a budget."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import canonicalize
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.errors import InputError
from onnxgraft.model.dims import Dim
from onnxgraft.model.graph import Model, Value
from onnxgraft.model.tensor import NUMPY_TYPES
from onnxgraft.ops.flops import FlopFormula, evaluate_dim, map_symbols_to_declared_names

BASE_FLOPS = 25e9  # for all input sets of one model
FLOPS_PER_WEIGHT = 200  # added to the budget, since loading a weight takes about as long
FLOPS_PER_INTERFACE_BYTE = 200  # generating, copying and comparing inputs and outputs
MAX_TENSOR_BYTES = 2**30
_NOMINAL_UNKNOWN_DIM = 64  # stands for a data-dependent dimension, such as a count of frames or detections
_MIN_ESTIMATED_ELEMENTS = 4096  # smaller inputs of a model without convolutions are not worth shape inference


class OverBudgetError(Exception):
    """Even the smallest inputs need a tensor of more than `MAX_TENSOR_BYTES`."""


class Cost(NamedTuple):
    flops: float
    largest_tensor_bytes: int


class WorkBudget:
    """The budget for `model`. `read_model` returns a copy of it, which is typed only if an estimate needs that."""

    def __init__(self, model: Model, read_model: Callable[[], Model], limits_memory: bool = True) -> None:
        self._read_model, self._limits_memory = read_model, limits_memory
        self._input_shapes = [spec.shape or () for spec in get_input_specs(model) if not spec.overridable]
        self._has_convolutions = any("Conv" in node.op for node in model.iter_nodes())
        self.total_flops = BASE_FLOPS + FLOPS_PER_WEIGHT * count_weights(model)

    def estimate_cost(self, dims: Mapping[str, int]) -> Cost:
        """Return the cost of one run at `dims`."""
        shapes = ([dims.get(dim, 1) if isinstance(dim, str) else dim for dim in shape] for shape in self._input_shapes)
        if not self._has_convolutions and sum(map(math.prod, shapes)) < _MIN_ESTIMATED_ELEMENTS:
            return Cost(0, 0)
        return self._formulas.evaluate(dims)

    def fits_memory(self, dims: Mapping[str, int]) -> bool:
        return not self._limits_memory or self.estimate_cost(dims).largest_tensor_bytes <= MAX_TENSOR_BYTES

    @cached_property
    def _formulas(self) -> _CostFormulas:
        model = self._read_model()
        with suppress(InputError):  # the inputs are typed first, and they still bound the cost
            canonicalize(model, Target("portable"))
        return _CostFormulas(model)


class _CostFormulas:
    def __init__(self, model: Model) -> None:
        graph = model.graph
        self._flops, self._declared_names = FlopFormula(model), map_symbols_to_declared_names(model)
        self._interface_bytes = [_count_bytes(value) for value in (*graph.inputs, *graph.outputs)]
        self._tensor_bytes = {
            _count_bytes(value) for node in graph.nodes for value in node.outputs if _is_activation(value)
        }
        self._tensor_bytes.update(_count_bytes(value) for value in graph.inputs if value not in graph.defaults)

    def evaluate(self, dims: Mapping[str, int]) -> Cost:
        symbol_values = {symbol: dims[name] for symbol, name in self._declared_names.items() if name in dims}
        interface_bytes = sum(evaluate_dim(count, symbol_values) or 0 for count in self._interface_bytes)
        return Cost(
            self._flops.evaluate(dims, _NOMINAL_UNKNOWN_DIM).flops + FLOPS_PER_INTERFACE_BYTE * interface_bytes,
            max((evaluate_dim(count, symbol_values) or 0 for count in self._tensor_bytes), default=0),
        )


def count_weights(model: Model) -> int:
    """Return the element count of the constants that the nodes of `model` consume."""
    weights = {value.const for node in model.iter_nodes() for value in node.inputs if value and value.const}
    return sum(tensor.size for tensor in weights)


def _is_activation(value: Value) -> bool:
    """A transposed or dequantised weight has its size whatever the inputs are."""
    assert value.producer
    return value.producer.op in ("Expand", "Tile") or not all(v is None or v.const for v in value.producer.inputs)


def _count_bytes(value: Value) -> Dim:
    return math.prod(value.shape) * NUMPY_TYPES[value.dtype].itemsize if value.dtype and value.shape is not None else 0
