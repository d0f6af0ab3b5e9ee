"""The in-memory graph: values, nodes and use-def chains.

Names carry no meaning and nodes are unordered: the encoder assigns unique names and a topological order.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from onnxgraft.errors import InputError

if TYPE_CHECKING:
    from pathlib import Path

    import onnx

    from onnxgraft.model.dims import Dim
    from onnxgraft.model.tensor import Tensor

_MAX_REBUILT_INPUTS = 64  # a longer input list is updated in place, because rebuilding it per input is quadratic
_OPSET_SEPARATOR = "@"


def get_base_op(op: str) -> str:
    """`op` without its pinned opset: "Softmax" for "Softmax@11"."""
    return op.partition(_OPSET_SEPARATOR)[0]


class Value:
    """An edge: a node's output, a graph input or a constant."""

    __slots__ = ("const", "content", "declared", "dtype", "exported", "index", "name", "producer", "shape", "uses")

    def __init__(self, name: str = "", const: Tensor | None = None) -> None:
        self.name = name  # a hint: the encoder keeps it unless it is already in use
        self.const = const  # set for Constant nodes and initializers that no caller can override
        self.producer: Node | None = None
        self.index = 0  # among the producer's outputs
        # Its consumers, including those in subgraphs, each with its input index (None if it has several).
        self.uses: dict[Node, int | None] = {}
        self.exported = 0  # the number of graph outputs that refer to it
        self.dtype: int = const.dtype if const else 0  # a TensorProto.DataType; 0 if unknown or not a tensor
        self.shape: tuple[Dim, ...] | None = const.shape if const else None  # proven, never copied from a hint
        self.content: tuple[Dim, ...] | None = None  # the flat elements of a small computed integer or bool tensor
        self.declared: onnx.ValueInfoProto | None = None  # its `value_info` in the file

    @property
    def used(self) -> bool:
        return bool(self.uses or self.exported)

    def __repr__(self) -> str:
        return f"Value({self.name!r})"


class Node:
    """An operator call. It belongs to no graph, and is not in its inputs' `uses`, until `Graph.add`."""

    __slots__ = ("attrs", "graph", "inputs", "op", "order", "outputs", "proto", "rule")

    def __init__(self, op: str, inputs: list[Value | None], attrs: dict[str, Any], outputs: list[Value]) -> None:
        self.op = op  # "Add" in the standard domain, "com.microsoft.Gelu" elsewhere; see also `pin_opset`
        self.inputs = inputs  # None for an omitted optional input
        # An int, float, str, Tensor or Graph, or a tuple of one of these; anything else stays an AttributeProto.
        self.attrs = attrs
        self.outputs = outputs  # an omitted optional output is an unused value with no name
        self.graph: Graph | None = None
        self.order = 0  # never below that of a node it depends on
        self.proto: onnx.NodeProto | None = None  # the source of its name, doc string and metadata
        self.rule = ""  # the rule that created it
        for index, value in enumerate(outputs):
            value.producer, value.index = self, index

    @property
    def base_op(self) -> str:
        """`op` without its pinned opset."""
        return get_base_op(self.op)

    @property
    def is_pinned(self) -> bool:
        return _OPSET_SEPARATOR in self.op

    @property
    def pinned_opset(self) -> int | None:
        """The opset that defines a version-pinned node, or None for a canonical node."""
        opset = self.op.partition(_OPSET_SEPARATOR)[2]
        return int(opset) if opset.isdecimal() else None

    def pin_opset(self, opset: int) -> None:
        """Mark the node as having the semantics of `opset`. `op` becomes, say, "Softmax@11", which no rule matches."""
        self.op = f"{self.base_op}{_OPSET_SEPARATOR}{opset}"

    def list_subgraphs(self) -> list[Graph]:
        """The graphs among its attributes."""
        subgraphs: list[Graph] = []
        for attr in self.attrs.values():
            if type(attr) is Graph:
                subgraphs.append(attr)
            elif type(attr) is tuple and attr and type(attr[0]) is Graph:
                subgraphs.extend(attr)
        return subgraphs

    def list_consumed_values(self) -> list[Value]:
        """Its inputs, and every value that its subgraphs consume or return."""
        values = [value for value in self.inputs if value is not None]
        for subgraph in self.list_subgraphs() if self.attrs else ():
            values += subgraph.outputs
            for node in subgraph.nodes:
                values += node.list_consumed_values()
        return values

    def is_used(self) -> bool:
        for value in self.outputs:  # noqa: SIM110  (twice as fast, and it runs for every edit)
            if value.uses or value.exported:
                return True
        return False

    def set_inputs(self, inputs: list[Value | None]) -> None:
        if self.graph is not None:
            _remove_uses(self)
        self.inputs = inputs
        if self.graph is not None:
            _add_uses(self)

    def __repr__(self) -> str:
        return f"Node({self.op}, {self.inputs} -> {self.outputs})"


def _add_uses(node: Node) -> None:
    for position, value in enumerate(node.inputs):
        if value is not None:
            value.uses[node] = None if node in value.uses else position


def _remove_uses(node: Node) -> None:
    for value in node.inputs:
        if value is not None:
            value.uses.pop(node, None)


class Graph:
    """The main graph, the body of an If, Loop or Scan, or a local function.

    Constants belong to no graph: the encoder writes each one that is still used where its users can see it.
    """

    def __init__(self) -> None:
        self.nodes: dict[Node, None] = {}  # an ordered set
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []  # any visible value; the encoder adds an Identity where one cannot take the name
        self.output_infos: list[onnx.ValueInfoProto] = []  # their names and declared types
        self.defaults: dict[Value, Tensor] = {}  # initializers that are overridable, trained or sparse
        self.owner: Node | None = None  # the node whose attribute it is
        self.proto: onnx.GraphProto | onnx.FunctionProto | None = None  # the source of everything not modelled here

    def add(self, node: Node) -> Node:
        node.graph = self
        self.nodes[node] = None
        _add_uses(node)
        return node

    def remove(self, node: Node) -> None:
        """Remove `node`, and the nodes of its subgraphs."""
        del self.nodes[node]
        node.graph = None
        _remove_uses(node)
        for subgraph in node.list_subgraphs() if node.attrs else ():
            subgraph.set_outputs([])
            for inner in list(subgraph.nodes):
                subgraph.remove(inner)

    def set_outputs(self, values: list[Value]) -> None:
        for value in self.outputs:
            value.exported -= 1
        self.outputs = values
        for value in values:
            value.exported += 1

    def replace(self, old: Value, new: Value) -> None:
        """Replace all uses of `old`, a value of this graph, with `new`."""
        for node, position in old.uses.items():
            if position is not None and len(node.inputs) > _MAX_REBUILT_INPUTS and node.inputs[position] is old:
                node.inputs[position] = new
            else:
                node.inputs = [new if value is old else value for value in node.inputs]
            new.uses[node] = None if node in new.uses else position
        old.uses = {}
        for graph in self.walk() if old.exported else ():
            graph.set_outputs([new if value is old else value for value in graph.outputs])
            if not old.exported:
                break

    def walk(self) -> Iterator[Graph]:
        """This graph, then every nested subgraph."""
        yield self
        for node in [node for node in self.nodes if node.attrs]:
            for subgraph in node.list_subgraphs():
                yield from subgraph.walk()

    def sort(self) -> list[Node]:
        """Sort the nodes topologically, staying as close as possible to their `order`, and return them."""
        done: dict[Node, None] = {}
        entered: set[Node] = set()
        stack = sorted(self.nodes, key=attrgetter("order"))[::-1]
        while stack:
            node, height = stack[-1], len(stack)
            if node not in done:
                for value in reversed(node.list_consumed_values() if node.attrs else node.inputs):
                    if value and (producer := value.producer) and producer not in done and producer.graph is self:
                        stack.append(producer)
                if len(stack) > height:
                    if node in entered:
                        raise InputError(f"the graph has a cycle through {node.op} '{node.outputs[0].name}'")
                    entered.add(node)
                    continue
                node.order = len(done)
                done[node] = None
            stack.pop()
        self.nodes = done
        return list(done)


@dataclass
class Model:
    """A main graph and local functions, with the rest of the file kept as it was read."""

    graph: Graph
    opsets: dict[str, int]  # by domain; "" is the standard one
    ir_version: int
    proto: onnx.ModelProto  # the source of everything not modelled here; holds no large tensor data
    functions: list[Graph] = field(default_factory=list)
    opaque_functions: list[onnx.FunctionProto] = field(default_factory=list)  # written for other opsets; kept as read
    source: Path | None = None  # the file it was read from
    weights_files: list[Path] = field(default_factory=list)  # the external data that it was read with
    weights_name: str | None = None  # the external data file to write, beside the model
    trusts_shapes: bool = False  # whether dimensions of one name are equal, and `value_info` is correct
    interface_changes: tuple[str, ...] = ()  # the flags of the capabilities that have changed its interface
    describes_all: bool = True  # whether `value_info` may say more than it did when it was read
    original: Model | None = None  # written instead, if the rewritten graph is isomorphic to the original

    def iter_graphs(self) -> Iterable[Graph]:
        return (graph for top in (self.graph, *self.functions) for graph in top.walk())

    def iter_nodes(self) -> Iterable[Node]:
        return (node for graph in self.iter_graphs() for node in graph.nodes)
