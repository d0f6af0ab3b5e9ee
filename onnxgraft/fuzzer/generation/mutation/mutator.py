"""The mutation operators for generated graphs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from onnxgraft.engine import Context
from onnxgraft.engine.semantics import FLOATING
from onnxgraft.fuzzer.generation import tensors
from onnxgraft.fuzzer.generation.choices import ChoiceSource, InvalidChoicesError
from onnxgraft.fuzzer.generation.graph import GeneratedGraph
from onnxgraft.fuzzer.generation.node_builder import get_static_shape
from onnxgraft.fuzzer.generation.solver import Shape, replace_dim
from onnxgraft.model.graph import Value
from onnxgraft.model.tensor import NUMPY_TYPES, Array, Tensor
from onnxgraft.ops.traits import BROADCASTING_OPS

T = onnx.TensorProto
_DTYPES = (T.FLOAT16, T.DOUBLE, T.FLOAT, T.FLOAT16, T.INT32, T.INT64, T.INT8)
_NON_DIM_INPUTS = ("axes", "axis", "steps")  # integer operands that hold no dimensions


class GraphMutator:
    """Mutates the source contents, operators and attributes of a graph.

    Half of the mutations also apply to every equal constant, shape or attribute, since a pattern may require equality.
    """

    def __init__(self, graph: GeneratedGraph, context: Context) -> None:
        self._graph, self._context = graph, context
        self.arrays = {value: value.const.to_array() for value in graph.leaves if value.const}
        self.ops = [node.op for node in graph.nodes]
        self.attrs = [dict(node.attrs) for node in graph.nodes]
        self.swapped: set[int] = set()  # nodes whose first two operands are swapped
        self._constants = [value for value in self.arrays if graph.leaves[value].role != "data"]
        # not shape tensors
        self._operands = [value for value, array in self.arrays.items() if array.dtype != np.int64]
        self._reshapes = [node for node in graph.nodes if node.op == "Reshape" and node.inputs[1] in self.arrays]
        self._broadcast_operands = [
            (value, node.outputs[0])
            for node in graph.nodes
            if node.op in BROADCASTING_OPS and node.outputs[0].shape
            for value in node.inputs
            if value and value in self.arrays
        ]

    def mutate(self, choices: ChoiceSource) -> None:
        weights: dict[Callable[[ChoiceSource], None], float] = {
            self._mutate_constant: 2.5 * len(self._constants),
            self._mutate_dim: 4,
            self._mutate_dtype: 1.5,
            self._mutate_shape: 3 * len(self._operands),
            self._mutate_attribute: 1 + 1.5 * sum(map(bool, self.attrs)),
            self._mutate_magnitudes: 2,
            self._swap_operands: 0.7,
            self._mutate_reshape: 3 * len(self._reshapes),
            self._mutate_broadcast: 1.5 * min(len(self._broadcast_operands), 3),
        }
        choices.choose_weighted("kind", weights)(choices)

    def _mutate_constant(self, choices: ChoiceSource) -> None:
        leaf = choices.choose("constant", self._constants)
        old = self.arrays[leaf]
        new = _perturb_array(old, choices, self._graph.leaves[leaf].domain)
        for value in self._constants if choices.draw_boolean("all equal", 0.5) else [leaf]:
            is_equal = self.arrays[value].dtype == old.dtype and np.array_equal(self.arrays[value], old)
            if value is leaf or (is_equal and self._get_formal_names(value) & self._get_formal_names(leaf)):
                self.arrays[value] = new

    def _get_formal_names(self, leaf: Value) -> set[str]:
        """Return the formal input names under which nodes consume `leaf`."""
        uses = (
            (node.op, index) for node in self._graph.nodes for index, value in enumerate(node.inputs) if value is leaf
        )
        formals = ((signature := self._context.get_signature(op)) and signature.get_input(index) for op, index in uses)
        return {formal.name for formal in formals if formal}

    def _mutate_shape(self, choices: ChoiceSource) -> None:
        leaf = choices.choose_weighted(
            "operand", {value: 1 if value in self._constants else 3 for value in self._operands}
        )
        old = self.arrays[leaf].shape
        new = _perturb_shape(old, choices)
        for value in self._operands if choices.draw_boolean("all equal", 0.5) else [leaf]:
            if self.arrays[value].shape == old:
                self.arrays[value] = tensors.resize_array(self.arrays[value], new)

    def _mutate_broadcast(self, choices: ChoiceSource) -> None:
        """Make an operand of an elementwise node vary along one more axis of the result, or along one fewer."""
        leaf, result = choices.choose("operand", self._broadcast_operands)
        old, result_shape = self.arrays[leaf].shape, get_static_shape(result)
        axis = choices.choose("axis", [axis for axis in range(-len(result_shape), 0) if result_shape[axis] != 1])
        padded = (1,) * (-axis - len(old)) + old
        new = replace_dim(padded, len(padded) + axis, result_shape[axis] if padded[axis] == 1 else 1)
        self.arrays[leaf] = tensors.resize_array(self.arrays[leaf], new)

    def _mutate_dim(self, choices: ChoiceSource) -> None:
        """Change every occurrence of one dimension and, half of the time, its multiples."""
        old = choices.choose("size", sorted({dim for array in self.arrays.values() for dim in array.shape if dim > 1}))
        new, multiples = (
            choices.choose("new", (1, 2, 3, 4, 5, 6, 0, 0, 2 * old)),
            choices.draw_boolean("multiples", 0.5),
        )

        def map_dim(dim: int) -> int:
            return dim // old * new if dim == old or (multiples and 0 < dim < 2**20 and dim % old == 0) else dim

        for value, array in self.arrays.items():
            if array.dtype != np.int64 or array.ndim > 1 or array.size > 8:
                self.arrays[value] = tensors.resize_array(array, tuple(map(map_dim, array.shape)))
            elif self._get_formal_names(value).isdisjoint(_NON_DIM_INPUTS):
                self.arrays[value] = np.array([*map(map_dim, array.ravel().tolist())], np.int64).reshape(array.shape)
        for attrs in self.attrs:
            attrs.update({name: map_dim(value) for name, value in attrs.items() if "heads" in name or "group" in name})

    def _mutate_reshape(self, choices: ChoiceSource) -> None:
        """Change the target shape of a Reshape, keeping the element count."""
        node = choices.choose("reshape", self._reshapes)
        old = get_static_shape(node.outputs[0])
        new = np.array(_regroup_dims(old, choices), np.int64)
        for other in self._reshapes if choices.draw_boolean("all equal", 0.5) else [node]:
            if (target := other.inputs[1]) and get_static_shape(other.outputs[0]) == old:
                self.arrays[target] = new

    def _mutate_dtype(self, choices: ChoiceSource, new: int = 0) -> None:
        new = new or choices.choose("new", _DTYPES)
        old = choices.choose(
            "old", sorted({Tensor.from_array(array).dtype for array in self.arrays.values()} & FLOATING)
        )
        for value, array in self.arrays.items():
            if array.dtype == NUMPY_TYPES[old]:
                self.arrays[value] = tensors.cast_array(array, NUMPY_TYPES[new])
        for attrs in self.attrs:
            attrs.update({"to": new} if attrs.get("to") == old else {})

    def _mutate_magnitudes(self, choices: ChoiceSource) -> None:
        """Convert to float16 and scale the constants, so that multiplying or dividing two of them leaves the range."""
        self._mutate_dtype(choices, T.FLOAT16)
        for value in (value for value in self._constants if self.arrays[value].dtype == np.float16):
            wide = self.arrays[value].astype(np.float64)
            peak = choices.choose_weighted("peak", {0.0: 2, 2e3: 3, 500.0: 2, 1e-3: 1.5, 1e-4: 1})
            if peak and 0 < (largest := np.abs(wide).max(initial=0)) < np.inf:
                self.arrays[value] = tensors.cast_array(wide * (peak / largest), self.arrays[value].dtype)

    def _swap_operands(self, choices: ChoiceSource) -> None:
        self.swapped.add(choices.draw_index("node", len(self.ops)))

    def _mutate_attribute(self, choices: ChoiceSource) -> None:
        index = choices.choose("node", [index for index in range(len(self.ops)) if self._get_numeric_attributes(index)])
        name, old = choices.choose("name", list(self._get_numeric_attributes(index).items()))
        new = _perturb_attribute(name, old, choices)
        for other in range(len(self.ops)) if choices.draw_boolean("all equal", 0.5) else [index]:
            if self._get_numeric_attributes(other).get(name) == old:
                self.attrs[other][name] = new

    def _get_numeric_attributes(self, index: int) -> dict[str, Any]:
        """Return the numeric attributes of the node at `index`, including defaults."""
        signature = self._context.get_signature(self.ops[index])
        defaults = {name: formal.default for name, formal in signature.attributes.items()} if signature else {}
        numeric = ((k, v) for k, v in (defaults | self.attrs[index]).items() if isinstance(v, int | float | tuple))
        return {name: value for name, value in numeric if name not in ("to", "stash_type", "training_mode")}


def _perturb_shape(shape: Shape, choices: ChoiceSource) -> Shape:
    index = choices.draw_integer("index", 0, len(shape))
    options = [
        (1, *shape),
        (choices.draw_integer("leading", 2, 3), *shape),
        (*shape, 1),
        shape[1:],
        (*shape[:index], *shape[index + 1 : index + 2], *shape[index : index + 1], *shape[index + 2 :]),
        (),
        (1,) * choices.draw_integer("rank", 1, 5),
        shape[::-1],
    ]
    options += [(*shape[:index], dim, *shape[index + 1 :]) for dim in (1, 0, choices.draw_integer("size", 2, 4))]
    return choices.choose("shape", options)


def _regroup_dims(shape: Shape, choices: ChoiceSource) -> Shape:
    source, destination = choices.draw_index("from", len(shape)), choices.draw_index("to", len(shape))
    dim = shape[source]
    factor = choices.choose("factor", [dim, *(divisor for divisor in (2, 3) if dim % divisor == 0)])
    rest = replace_dim(shape, source, dim // (factor or 1))
    options = [
        replace_dim(rest, destination, rest[destination] * factor),
        replace_dim(replace_dim(shape, source, shape[destination]), destination, dim),
        (*rest[:destination], factor, *rest[destination:]),
        (*shape[:source], math.prod(shape[source : source + 2]), *shape[source + 2 :]),
    ]
    if (new := options[choices.draw_index("method", len(options), (3, 3, 1, 1))]) == shape:
        raise InvalidChoicesError
    return new


def _perturb_array(array: Array, choices: ChoiceSource, domain: str) -> Array:
    if not array.size or array.dtype.kind in "OU":
        return array
    if array.dtype.kind != "i" and choices.draw_boolean("redraw", 0.5):
        return tensors.draw_constant(choices, Tensor.from_array(array).dtype, array.shape, (), "infinite", domain)
    if (
        array.dtype == np.int64
        and array.ndim == 1
        and choices.draw_boolean("edit list", 0.4 if array.size > 1 else 0.15)
    ):
        lists = [array[:0], array[::-1], np.roll(array, 1), array[:-1], np.append(array, array[-1] + 1)]
        return choices.choose("list", lists)
    flat, index = array.ravel().tolist(), choices.draw_index("index", array.size)
    steps: list[Callable[[Any], Any]] = [
        lambda x: x + 1,
        lambda x: x - 1,
        lambda x: -x,
        lambda x: 0,
        lambda x: -1,
        (lambda x: x + 2) if array.dtype.kind == "i" else (lambda x: x * 1.01),
    ]
    steps += [lambda x: np.inf, lambda x: -np.inf] * (array.dtype.kind == "f")
    step = choices.choose("step", steps)
    for position in range(array.size) if choices.draw_boolean("all", 0.3) else (index,):
        flat[position] = step(flat[position]) if abs(flat[position]) < 2**31 else 1
    wide = np.array(flat, array.dtype if array.dtype == np.int64 else float)
    return tensors.cast_array(wide, array.dtype).reshape(array.shape)


def _perturb_attribute(name: str, value: Any, choices: ChoiceSource) -> Any:
    if name == "perm":
        a, b = choices.draw_index("one", len(value)), choices.draw_index("other", len(value))
        is_swap = a != b and choices.draw_boolean("swap", 0.7)
        return (
            replace_dim(replace_dim(value, a, value[b]), b, value[a])
            if is_swap
            else tuple(choices.shuffle("perm", value))
        )
    if type(value) is tuple:
        index = choices.draw_index("index", len(value))
        return value if isinstance(value[index], str) else replace_dim(value, index, value[index] + 1)
    if isinstance(value, float):
        return value * choices.choose("factor", (2, 0.5, 100)) or 0.5
    if name == "axis":
        return choices.choose("axis", (value + 1, value - 1, -1, 0, value + 2))
    return 1 - value if value in (0, 1) else value + choices.choose("step", (1, -1))
