"""Replace the segments that a runtime cannot run by the same stubs in two models, so that the rest can be compared."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxgraft.equivalence.compare import is_float
from onnxgraft.equivalence.segments.cutting import (
    find_ancestors,
    find_cut_points,
    get_named_values,
    is_same_data,
    remove_dead_nodes,
)
from onnxgraft.equivalence.segments.unsupported import Types, get_dtype
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.protos import get_domain_and_type
from onnxgraft.model.tensor import Tensor

_REWRITTEN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")  # rules may move operations across these operators
_SIN_OPSET = 7


class StubKind(Enum):
    """What replaces the output of an unsupported segment, in order of preference."""

    TYPED = auto()  # a generated input of its declared shape; without one, a function of the segment's input
    UNSHAPED = auto()  # likewise, but without a declared shape, a generated input of any rank
    NONE = auto()  # nothing: all downstream values are removed


@dataclass(frozen=True)
class PartialModel:
    model: Model
    types: Types
    unsupported_nodes: Sequence[Node]


def stub_unsupported_segments(original: PartialModel, result: PartialModel, kind: StubKind) -> list[str]:
    """Edit both models so that neither holds an unsupported node, and return the operators that were removed.

    The inputs of each removed segment become graph outputs, and its output is replaced as `kind` says.
    """
    _align_custom_nodes(original, result)
    models = original.model, result.model
    tables = [get_named_values(model) for model in models]
    shared = find_cut_points(models[0], tables[0]).keys() & find_cut_points(models[1], tables[1]).keys()
    output_names = [info.name for info in original.model.graph.output_infos]
    unsupported = {*original.unsupported_nodes, *result.unsupported_nodes}
    stubbed_names, observed_names, removed_nodes = [], set(output_names), set[Node]()
    for name in tables[0]:
        if name in shared or name in output_names:
            nodes, boundary = find_ancestors([table[name] for table in tables], shared)
            if not unsupported.isdisjoint(nodes):
                stubbed_names.append(name)
                observed_names |= boundary
                removed_nodes |= nodes
    observed_names -= {*stubbed_names}
    if kind is StubKind.NONE:
        observed_names = {
            name
            for name in observed_names
            if unsupported.isdisjoint(find_ancestors([table[name] for table in tables], ())[0])
        }
        stubbed_names = []
    stubs = [_plan_stub(tables[0][name], name, original, shared, kind) for name in stubbed_names if name in shared]
    for model, table in zip(models, tables, strict=True):
        graph = model.graph
        table |= {value.name: value for value in graph.inputs}
        names = [name for name in tables[0] if name in observed_names]
        graph.set_outputs([table[name] for name in names])
        graph.output_infos = [onnx.ValueInfoProto(name=name) for name in names]
        model.opsets.setdefault("", 13)
        for stub in stubs:
            replacement = stub.build(graph, table)
            graph.replace(table[stub.name], replacement)
            table[stub.name] = replacement
        remove_dead_nodes(model)
    return sorted({node.op for node in removed_nodes if node.op != "Identity"})


def _align_custom_nodes(original: PartialModel, result: PartialModel) -> None:
    """Give shared names to the operands and outputs of each custom node that is unchanged in `result`.

    The node is then a segment by itself, even if a rewrite next to it has renamed a value.
    """
    for pair_index, pair in enumerate(_match_custom_nodes(original.unsupported_nodes, result.unsupported_nodes)):
        label = f"{pair[0].op} #{pair_index}"
        changed_operands = [
            not (old and new and old.const and is_same_data(old.const, new.const))
            for old, new in zip(pair[0].inputs, pair[1].inputs, strict=True)
        ]
        for partial, node in zip((original, result), pair, strict=True):
            graph, operands = partial.model.graph, list(node.inputs)
            for index, operand in enumerate(operands):
                if operand and changed_operands[index]:
                    operands[index] = alias = Value(f"input {index} of {label}")
                    graph.add(Node("Identity", [operand], {}, [alias]))
                    if operand.name in partial.types:
                        partial.types[alias.name] = partial.types[operand.name]
            node.set_inputs(operands)
            for index, output in enumerate(node.outputs):
                node.outputs[index] = alias = Value(f"output {index} of {label}")
                alias.producer, alias.index, alias.declared = node, index, output.declared
                graph.add(Node("Identity", [alias], {}, [output]))
                if output.name in partial.types:
                    partial.types[alias.name] = partial.types[output.name]
    for partial in original, result:
        partial.model.graph.sort()


def _match_custom_nodes(original_nodes: Sequence[Node], result_nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Pair identical custom nodes by output name, and the others in order if both models have equally many."""
    groups: defaultdict[object, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for side, nodes in enumerate((original_nodes, result_nodes)):
        for node in nodes:
            if (
                node.proto
                and node.outputs
                and get_domain_and_type(node)[0] not in _REWRITTEN_DOMAINS
                and not node.list_subgraphs()
            ):
                # A node that a rule created records that rule in its metadata or doc string, so it stays unpaired.
                fields = [field for field in node.proto.ListFields() if field[0].name not in ("input", "output")]
                key = str([(field.name, value) for field, value in fields if field.name != "name"])
                groups[key, len(node.inputs), len(node.outputs)][side].append(node)
    for old_nodes, new_nodes in groups.values():
        by_output_name = {node.outputs[0].name: node for node in new_nodes}
        unpaired = []
        for node in old_nodes:
            if counterpart := by_output_name.pop(node.outputs[0].name, None):
                yield node, counterpart
            else:
                unpaired.append(node)
        if len(unpaired) == len(by_output_name):
            yield from zip(unpaired, by_output_name.values(), strict=True)


@dataclass(frozen=True)
class _Stub:
    name: str  # of the value that it replaces
    type: onnx.TypeProto
    source_name: str | None  # the value that it is computed from; None for a generated input

    def build(self, graph: Graph, table: dict[str, Value]) -> Value:
        """Add the stub to `graph`, whose values `table` holds by name, and return its output."""

        def add_node(op: str, *inputs: Value, **attrs: int) -> Value:
            return graph.add(Node(op, [*inputs], attrs, [Value()])).outputs[0]

        if self.source_name is None:
            graph.inputs.append(value := Value(f"stub for {self.name}"))
            value.declared = helper.make_value_info(value.name, self.type)
            return value
        # 3 * sin(x + 3) has both signs for any input range, and is neither idempotent nor odd nor even.
        three = Value(const=Tensor.from_array(np.array(3, np.float32)))
        source = add_node("Cast", table[self.source_name], to=TensorProto.FLOAT)
        value = add_node("Mul", add_node("Sin", add_node("Add", source, three)), three)
        dtype = self.type.tensor_type.elem_type
        is_signed = is_float(helper.tensor_dtype_to_np_dtype(dtype))  # integers may be indices
        return add_node("Cast", value if is_signed else add_node("Abs", value), to=dtype)


def _plan_stub(value: Value, name: str, original: PartialModel, shared: Container[str], kind: StubKind) -> _Stub:
    """Choose the stub of `kind` for `value`, whose shared name is `name`."""
    types, source = original.types, _find_source(value, shared)
    type_proto = types.get(name) or helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    source_type = types.get(source.name) if source else None
    if source is None or source_type is None or original.model.opsets.get("", _SIN_OPSET) < _SIN_OPSET:
        return _Stub(name, type_proto, None)
    if kind is StubKind.UNSHAPED and not (value.declared and value.declared.type.tensor_type.HasField("shape")):
        return _Stub(name, helper.make_tensor_type_proto(get_dtype(value, types), None), None)
    is_numeric = all(t.tensor_type.elem_type not in (0, TensorProto.STRING) for t in (type_proto, source_type))
    is_derived = kind is StubKind.TYPED and is_numeric and _can_have_same_shape(type_proto, source_type)
    return _Stub(name, type_proto, source.name if is_derived else None)


def _find_source(value: Value, shared: Container[str]) -> Value | None:
    """Follow first non-constant operands from `value` to a graph input or a name in `shared`."""
    source: Value | None = value
    while source and source.producer and (source is value or source.name not in shared):
        node = source.producer
        local = {
            value for subgraph in node.list_subgraphs() for graph in subgraph.walk() for value in _iter_defined(graph)
        }
        source = next(
            (operand for operand in node.list_consumed_values() if not operand.const and operand not in local), None
        )
    return source


def _iter_defined(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    for node in graph.nodes:
        yield from node.outputs


def _can_have_same_shape(first: onnx.TypeProto, second: onnx.TypeProto) -> bool:
    """Whether `first` has no shape, or has the rank of `second` and each static dimension of it."""
    dims, other_dims = first.tensor_type.shape.dim, second.tensor_type.shape.dim
    return not first.tensor_type.HasField("shape") or (
        len(dims) == len(other_dims) and all(a.dim_value == b.dim_value for a, b in zip(dims, other_dims, strict=True))
    )
