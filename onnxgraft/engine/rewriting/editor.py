"""Edits the graph, and maintains the worklist and the cache of match failures."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice

from onnxgraft.engine.evaluation.context import LOCALITY_RADIUS, Context
from onnxgraft.engine.rewriting.builder import CustomNode, InternalNode, collect_new_nodes, update_custom_body
from onnxgraft.engine.rewriting.node_filter import NodeFilter
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.ops.opsets import convert_to_opset, upgrade_node
from onnxgraft.ops.shapes import infer_node
from onnxgraft.ops.shapes.refine import refine_type

_MAX_INVALIDATED_NODES = 256  # with more changed nodes, clearing the whole failure cache is cheaper


class Editor:
    def __init__(self, context: Context, node_filter: NodeFilter | None = None) -> None:
        self.context, self.model, self.node_filter = context, context.model, node_filter
        self.edit_count = 0
        self._worklist: dict[Node, None] = {}  # a stack without duplicates
        self.budget_exempt_nodes: set[Node] = set()  # new nodes that are folded as a unit, whatever each one adds
        self._stale: set[Node] = set()  # nodes whose input types have been refined since inference
        self.failure_bits: dict[Node, int] = {}  # by node, one bit for each rule or pass whose failure is still valid

    def iter_worklist(self, sweep_bit: int = 0) -> Iterator[Node]:
        """Yield every node in topological order, subgraphs first, and each new or affected node after an edit.

        Nodes whose `failure_bits` include `sweep_bit` are skipped.
        """
        self._worklist = dict.fromkeys(reversed(list_nodes_topologically(self.model)))
        while self._worklist:
            node, _ = self._worklist.popitem()
            if node.graph is not None:
                if node in self._stale:
                    self._infer_again(node)
                if not self.failure_bits.get(node, 0) & sweep_bit:
                    yield node

    def _infer_again(self, node: Node) -> None:
        self._stale.discard(node)
        before = [_get_inferred_type(value) for value in node.outputs]
        self._invalidate_failures([node])
        if node.is_pinned:  # a version-pinned node may now have a canonical form
            convert_to_opset(node, self.model.opsets[""])
            upgrade_node(node, self.model.opsets[""])
        if isinstance(node, CustomNode):
            update_custom_body(self.context, node)
        infer_node(node, self.model.opsets)
        for value, old_type in zip(node.outputs, before, strict=True):
            if _get_inferred_type(value) != old_type:
                self._enqueue_consumers(value, stale=True)

    def _enqueue_consumers(self, value: Value, stale: bool) -> None:
        for consumer in value.uses:
            self._worklist.setdefault(consumer)
        if stale:
            self._stale.update(value.uses)
        self._invalidate_failures(value.uses)

    def _invalidate_failures(self, changed: Collection[Node]) -> None:
        """Clear the cached failures of the `changed` nodes, and of their consumers within `LOCALITY_RADIUS`."""
        for _ in range(LOCALITY_RADIUS):
            if len(changed) > _MAX_INVALIDATED_NODES:
                self.failure_bits = {}
            if not self.failure_bits:
                return
            for node in changed:
                self.failure_bits.pop(node, None)
            changed = [
                consumer
                for node in changed
                for value in node.outputs
                for consumer in islice(value.uses, _MAX_INVALIDATED_NODES + 1)
            ]

    def substitute(
        self, graph: Graph, pairs: list[tuple[Value, Value]], added: Collection[Node] = (), order: int = 0
    ) -> None:
        """Replace each old value in `pairs` by its new one, insert `added` at `order`, and remove dead nodes."""
        self.edit_count += 1
        if self.node_filter:
            self.node_filter.inherit(added, (old.producer for old, _ in pairs))
        for old, new in pairs:
            is_fresh = not new.used and (new.const or (new.producer and not new.producer.graph))
            if is_fresh:
                # A replacement inherits the name, by which verification pairs the values of the two models.
                new.name, new.declared, old.name = old.name or new.name, old.declared, ""
                _propagate_type(new, old)
            elif new.shape is None and new.producer and new.producer.graph is graph:
                _propagate_type(new, old)
                self._invalidate_failures([new.producer, *new.uses])
            self._enqueue_consumers(
                old, stale=new.const is not None or _get_inferred_type(old) != _get_inferred_type(new)
            )
            self.context.sensitivity.inherit(old, new)
            graph.replace(old, new)
        for node in reversed(list(added)):
            node.order = order
            self._worklist[graph.add(node)] = None
        if graph.owner:
            self._make_outputs_local(graph)
        self.remove_unused(old.producer for old, _ in pairs)

    def _make_outputs_local(self, subgraph: Graph) -> None:
        """Wrap each outer value that `subgraph` returns in an Identity, so that `Value.uses` records every capture."""
        outputs = list(subgraph.outputs)
        for index, value in enumerate(outputs):
            if not value.const and (
                value.producer.graph is not subgraph if value.producer else value not in subgraph.inputs
            ):
                copy = subgraph.add(Node("Identity", [value], {}, [Value()]))
                infer_node(copy, self.model.opsets)
                outputs[index] = copy.outputs[0]
        subgraph.set_outputs(outputs)

    def remove_unused(self, nodes: Iterable[Node | None], flag: str = "") -> int:
        """Remove the unused `nodes`, and transitively their unused producers, unless they are excluded from `flag`.

        Return the number removed.
        """
        worklist, count = list(nodes), 0
        while worklist:
            node = worklist.pop()
            if node and node.graph and node.outputs and not node.is_used():
                if self.node_filter and self.node_filter.is_excluded(node, flag):
                    continue
                worklist += [value.producer for value in node.list_consumed_values()]
                node.graph.remove(node)
                count += 1
        return count

    def expand(self, node: InternalNode) -> None:
        """Replace the internal `node` by its expansion."""
        assert node.graph
        current = dict(zip(node.operands, node.inputs, strict=True))
        pairs = [(old, new) for old, new in zip(node.outputs, node.results, strict=False) if old.used]
        added = collect_new_nodes((new for _, new in pairs), node.operands)
        for inner in added:
            inner.rule = node.rule or node.op
            inner.inputs = [current.get(value, value) for value in inner.inputs]
        self._stale.update(added)
        self.substitute(node.graph, [(old, current.get(new) or new) for old, new in pairs], added, node.order)
        self.remove_unused([node])


def list_nodes_topologically(model: Model) -> list[Node]:
    """Return the nodes of the main graph and then of each local function of `model`, each in topological order."""
    return [node for graph in (model.graph, *model.functions) for node in sort_with_subgraphs(graph)]


def sort_with_subgraphs(graph: Graph) -> list[Node]:
    """Return the nodes of `graph` in topological order, each after the nodes of its subgraphs."""
    nodes = []
    for node in graph.sort():
        for subgraph in node.list_subgraphs() if node.attrs else ():
            nodes += sort_with_subgraphs(subgraph)
        nodes.append(node)
    return nodes


def _get_inferred_type(value: Value) -> object:
    return value.dtype, value.shape, value.content


def _propagate_type(new: Value, old: Value) -> None:
    """Refine the type of `new` with that of `old`, in whose symbolic dimensions the consumers were typed."""
    if new.const is None and (old.shape is None or new.shape is None or len(old.shape) == len(new.shape)):
        inferred_shape, new.shape = new.shape, old.shape
        refine_type(new, new.dtype or old.dtype, inferred_shape)
