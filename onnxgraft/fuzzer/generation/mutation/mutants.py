"""Builds mutants of a generated graph. Operands downstream of a mutation are repaired to keep the graph valid."""

import math
from typing import Any

import numpy as np

from onnxgraft.engine import Context
from onnxgraft.engine.semantics import Builder
from onnxgraft.fuzzer.generation import tensors
from onnxgraft.fuzzer.generation.choices import ChoiceSource, InvalidChoicesError
from onnxgraft.fuzzer.generation.graph import GeneratedGraph
from onnxgraft.fuzzer.generation.mutation.mutator import GraphMutator
from onnxgraft.fuzzer.generation.node_builder import get_static_shape
from onnxgraft.fuzzer.generation.solver import Shape, replace_dim
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import Array, Tensor
from onnxgraft.ops.traits import BROADCASTING_OPS


def mutate_graph(
    graph: GeneratedGraph,
    choices: ChoiceSource,
    context: Context,
    mutation_count: int,
    alternatives: dict[str, list[str]],
    target_op: str | None,
) -> GeneratedGraph:
    """Return `graph` after `mutation_count` mutations. The mutant may no longer match or be valid.

    One operator is also replaced by one of its `alternatives`, which is `target_op` if that is set.
    """
    mutator = GraphMutator(graph, context)
    ops = mutator.ops
    if indices := [
        index for index, op in enumerate(ops) if op in alternatives and (not target_op or target_op in alternatives[op])
    ]:
        index = choices.with_scope("alternative").choose("node", indices)
        drawn_op = choices.with_scope("alternative").choose("op", alternatives[ops[index]])
        ops[index] = alternatives[ops[index]][
            choices.with_scope("alternative").override("op", alternatives[ops[index]].index(target_op or drawn_op))
        ]
    for step in range(mutation_count):
        mutator.mutate(choices.with_scope(f"mutation {step}"))
    return _rebuild_graph(graph, mutator, choices.with_scope("mutation repair"), context)


def _rebuild_graph(
    graph: GeneratedGraph, mutator: GraphMutator, choices: ChoiceSource, context: Context
) -> GeneratedGraph:
    result = GeneratedGraph(parameters=graph.parameters, mismatch_count=graph.mismatch_count)
    copies = {value: Value(value.name, Tensor.from_array(array)) for value, array in mutator.arrays.items()}
    result.leaves = {copies[value]: leaf for value, leaf in graph.leaves.items()}
    for index, node in enumerate(graph.nodes):
        inputs, attrs = [value and copies[value] for value in node.inputs], mutator.attrs[index]
        try:
            for position, array in _repair_operands(node, inputs, attrs, choices).items():
                invalid = inputs[position]
                assert invalid
                inputs[position] = repaired = Value(invalid.name, Tensor.from_array(array))
                result.leaves[repaired] = result.leaves[invalid]
            inputs[:2] = inputs[1::-1] if index in mutator.swapped else inputs[:2]
            context.step_count = 0
            result.nodes.append(Builder(context, []).build_node(mutator.ops[index], inputs, attrs, len(node.outputs)))
        except Exception:  # repair and inference may raise anything for an invalid node
            raise InvalidChoicesError from None
        for old, new in zip(node.outputs, result.nodes[-1].outputs, strict=True):
            copies[old], new.name = new, old.name
            if math.prod(get_static_shape(new)) > 4 * tensors.MAX_ELEMENTS:
                raise InvalidChoicesError
    result.outputs = [copies[value] for value in graph.outputs]
    return result


def _repair_operands(
    old: Node, inputs: list[Value | None], attrs: dict[str, Any], choices: ChoiceSource
) -> dict[int, Array]:
    """Return new contents, by position, for the sources in `inputs` that are incompatible with the other operands."""
    ranked_inputs = [value for value in inputs if value and value.shape is not None]
    if len(ranked_inputs) < max(2, len(inputs)):
        return {}
    shapes = [get_static_shape(value) for value in ranked_inputs]
    sources = {
        index: value.const.to_array() for index, value in enumerate(ranked_inputs) if value.const and not value.producer
    }
    if old.op == "Reshape" and 1 in sources:
        return _repair_reshape_target(shapes[0], tuple(sources[1].tolist()), choices)
    if old.op == "Split" and 1 in sources:
        total, count = shapes[0][attrs.get("axis", 0)], len(old.outputs)
        even = [total // count + (part < total % count) for part in range(count)]
        return {} if sources[1].sum() == total and len(sources[1]) == count else {1: np.array(even, np.int64)}
    if old.op not in BROADCASTING_OPS and old.op != "Concat":
        return {}
    # The reference shape is that of a computed operand, or else of the mutated one.
    old_shapes = [value and value.shape for value in old.inputs]
    reference = shapes[
        min(range(len(shapes)), key=lambda index: (index in sources, shapes[index] == old_shapes[index]))
    ]
    axis = attrs.get("axis") if old.op == "Concat" else None
    compatible_shapes = {index: _make_compatible_shape(shapes[index], reference, axis) for index in sources}
    return {
        index: tensors.resize_array(sources[index], shape)
        for index, shape in compatible_shapes.items()
        if shape != shapes[index]
    }


def _repair_reshape_target(shape: Shape, target: Shape, choices: ChoiceSource) -> dict[int, Array]:
    """Adjust one dimension of `target` so that its element count equals that of `shape`."""
    dims = tuple(shape[index] if dim == 0 and index < len(shape) else dim for index, dim in enumerate(target))
    count, product = math.prod(shape), math.prod(dims)
    if not count or product == count or (product < 0 and count % product == 0):
        return {}
    dims = tuple(map(abs, dims))
    others = [math.prod(replace_dim(dims, index, 1)) for index in range(len(dims))]
    index = choices.choose("size", [index for index, rest in enumerate(others) if rest and count % rest == 0])
    return {1: np.array(replace_dim(dims, index, count // others[index]), np.int64)}


def _make_compatible_shape(shape: Shape, reference: Shape, axis: int | None) -> Shape:
    """Return the shape nearest to `shape` that concatenates with `reference` along `axis`, or broadcasts with it if
    `axis` is None.
    """
    if axis is not None:
        return replace_dim(reference, axis, shape[axis] if -len(shape) <= axis < len(shape) else 1)
    aligned = (1,) * len(shape) + reference
    pairs = zip(shape, aligned[len(reference) :], strict=True)
    return tuple(dim if 1 in (dim, other) else other for dim, other in pairs)
