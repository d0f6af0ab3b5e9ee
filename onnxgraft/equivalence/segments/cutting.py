"""Find the values at which a model can be cut, and cut it there."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from onnxgraft.model.graph import Model, Node, Value
from onnxgraft.model.tensor import Tensor

INPUT_PREFIX = "onnxgraft.input/"
_CONTAINER_TO_TENSOR_OPS = (
    "SequenceAt",
    "SequenceLength",
    "ConcatFromSequence",
    "ReverseSequence",
    "OptionalHasElement",
)


def is_same_data(one: Any, other: Any) -> bool:
    return one.is_identical(other) if isinstance(one, Tensor) and isinstance(other, Tensor) else bool(one == other)


def get_named_values(model: Model) -> dict[str, Value]:
    """Return the uniquely named node outputs in the main graph of `model`, in order, and its graph outputs."""
    graph = model.graph
    values = [value for node in graph.nodes for value in node.outputs if value.used]
    counts = Counter(value.name for value in values)
    named = {value.name: value for value in values if value.name and counts[value.name] == 1}
    return named | {info.name: value for info, value in zip(graph.output_infos, graph.outputs, strict=True)}


def find_cut_points(model: Model, named: Mapping[str, Value]) -> dict[str, Value]:
    """Return the values in `named` that are live in `model` and are certain to be tensors."""

    def is_container(op: str) -> bool:
        return any(word in op for word in ("Sequence", "Optional", "ZipMap")) and op not in _CONTAINER_TO_TENSOR_OPS

    live = find_ancestors(model.graph.outputs, ())[0]
    has_containers = any(is_container(node.op) for node in model.iter_nodes()) or any(
        value.declared and not value.declared.type.HasField("tensor_type") for value in model.graph.inputs
    )
    return {
        name: value
        for name, value in named.items()
        if (node := value.producer) in live and node and value.name == name
        if not (has_containers and (is_container(node.op) or node.op in ("Identity", "If", "Loop")))
    }


def find_ancestors(values: Sequence[Value], boundary: Container[str]) -> tuple[set[Node], set[str]]:
    """Return the nodes that compute `values` from the names in `boundary`, and the names that they consume."""
    nodes = {value.producer for value in values if value.producer}
    reached, worklist = set(), list(nodes)
    while worklist:
        node = worklist.pop()
        for value in node.list_consumed_values():
            if (producer := value.producer) and producer.graph is node.graph:
                if value.name in boundary:
                    reached.add(value.name)
                elif producer not in nodes:
                    nodes.add(producer)
                    worklist.append(producer)
    return nodes, reached


def cut_model(model: Model, output_names: Sequence[str], input_types: Mapping[str, onnx.TypeProto]) -> None:
    """Make `output_names` the outputs of `model`, and replace each value in `input_types` by a new input."""
    graph, named = model.graph, get_named_values(model)
    graph.set_outputs([])
    for name, type_ in input_types.items():
        new_input = Value(INPUT_PREFIX + name)
        new_input.declared = helper.make_value_info(new_input.name, type_)
        graph.inputs.append(new_input)
        graph.replace(named[name], new_input)
    graph.set_outputs([named[name] for name in output_names])
    graph.output_infos = [onnx.ValueInfoProto(name=f"onnxgraft.output/{name}") for name in output_names]
    remove_dead_nodes(model)


def remove_dead_nodes(model: Model) -> None:
    graph = model.graph
    live = find_ancestors(graph.outputs, ())[0]
    for node in [node for node in graph.nodes if node not in live]:
        graph.remove(node)
