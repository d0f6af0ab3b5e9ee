"""Replaces calls of local functions by their nodes."""

from collections.abc import Callable, Iterable
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

from onnxgraft.errors import InputError
from onnxgraft.model import protos
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.decode import MAX_NESTING, Decoder, get_constant_tensor
from onnxgraft.model.io.tensor_loader import TensorLoader

MAX_INLINED_NODES = 1_000_000

# A runtime prefers its own kernel to a function of the same name, whose nodes are only a fallback.
RUNTIME_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.internal", "org.openvinotoolkit")

FunctionKey = tuple[str, str]  # operator and overload
CallPredicate = Callable[[Node, Graph], bool]
CallObserver = Callable[[list[Node], Node], None]
ValueCopies = dict[Value | None, Value | None]


def inline_functions(
    model: Model, can_inline: CallPredicate = lambda call, function: True, on_inline: CallObserver | None = None
) -> int:
    """Inline the calls reachable from `model.graph`, remove uncalled functions, and return the number of calls.

    `can_inline(call, function)` can keep a call. `on_inline(nodes, call)` is told the nodes that replace one.
    """
    if not model.functions:
        return 0
    functions = {get_function_key(graph): graph for graph in model.functions}
    inlinable = {
        key: graph for key, graph in functions.items() if not _is_runtime_domain(get_function_proto(graph).domain)
    }
    inliner = _Inliner(model, inlinable, can_inline, on_inline)
    with protos.pause_gc():
        inliner.check_growth()
        inliner.inline_graph(model.graph)
    _drop_uncalled(model, functions)
    return inliner.calls


def get_function_proto(function: Graph) -> onnx.FunctionProto:
    assert isinstance(function.proto, onnx.FunctionProto)
    return function.proto


def get_function_key(function: Graph | onnx.FunctionProto) -> FunctionKey:
    proto = get_function_proto(function) if isinstance(function, Graph) else function
    return protos.format_op_name(proto.domain, proto.name), proto.overload


def get_call_key(node: Node) -> FunctionKey:
    return node.op, node.proto.overload if node.proto else ""


def _list_calls(graph: Graph) -> list[FunctionKey]:
    keys = [get_call_key(node) for subgraph in graph.walk() for node in subgraph.nodes]
    return keys + _list_proto_calls(graph.proto.attribute_proto if isinstance(graph.proto, onnx.FunctionProto) else ())


def _list_proto_calls(messages: Iterable[Any]) -> list[FunctionKey]:
    nodes = (node for message in messages for node in protos.iter_nested(message, onnx.NodeProto))
    return [(protos.format_op_name(node.domain, node.op_type), node.overload) for node in nodes]


def _is_runtime_domain(domain: str) -> bool:
    return not domain or any(f"{domain}.".startswith(f"{prefix}.") for prefix in RUNTIME_DOMAINS)


def _drop_uncalled(model: Model, functions: dict[FunctionKey, Graph]) -> None:
    worklist = _list_calls(model.graph) + _list_proto_calls((*model.opaque_functions, *model.proto.training_info))
    called: set[FunctionKey] = set()
    while worklist:
        if (key := worklist.pop()) not in called:
            called.add(key)
            worklist += _list_calls(functions[key]) if key in functions else ()
    dropped = [graph for key, graph in functions.items() if key not in called]
    model.functions = [graph for key, graph in functions.items() if key in called]
    for graph in dropped:  # their constants may be shared with the inlined nodes
        graph.set_outputs([])
        for node in list(graph.nodes):
            graph.remove(node)
    for domain in {get_function_proto(graph).domain for graph in dropped} - {""}:
        if not any(op.startswith(f"{domain}.") for op, _ in called):
            model.opsets.pop(domain, None)


class _Inliner:
    def __init__(
        self,
        model: Model,
        functions: dict[FunctionKey, Graph],
        can_inline: CallPredicate,
        on_inline: CallObserver | None,
    ) -> None:
        self.model, self._can_inline, self._on_inline = model, can_inline, on_inline
        self.functions = functions
        self.calls = self.nodes = 0

    def check_growth(self) -> None:
        """Reject recursion, and expansion beyond `MAX_INLINED_NODES`, before any node is copied."""
        calls = {key: _list_calls(graph) for key, graph in self.functions.items()}
        node_counts: dict[FunctionKey, int] = {}
        try:
            for key in TopologicalSorter(calls).static_order():
                if key in calls:
                    node_counts[key] = sum(1 + node_counts.get(callee, 0) for callee in calls[key])
        except CycleError as error:
            raise self._make_error(
                f"its functions are recursive: {' <- '.join(op for op, _ in error.args[1])}"
            ) from None
        self._check_size(sum(node_counts.get(key, 0) for key in _list_calls(self.model.graph)))

    def inline_graph(self, graph: Graph, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise self._make_error(f"with its functions inlined, its graphs are nested more than {MAX_NESTING} deep")
        worklist = list(graph.nodes)[::-1]
        calls = self.calls
        while worklist:
            node = worklist.pop()
            if (function := self.functions.get(get_call_key(node))) and self._can_inline(node, function):
                worklist += self._inline_call(node, function, graph)[::-1]
            else:
                for subgraph in node.list_subgraphs():
                    self.inline_graph(subgraph, depth + 1)
        if self.calls > calls:
            graph.sort()

    def _inline_call(self, call: Node, function: Graph, graph: Graph) -> list[Node]:
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise self._make_error(f"a call of {call.op} has more inputs or outputs than the function")
        copier = _FunctionCopier(call, function)
        try:
            nodes = copier.copy_nodes(function, graph)
            results = [
                (old, copier.get_copy(new))
                for old, new in zip(call.outputs, function.outputs, strict=False)
                if old.used
            ]
        except InputError as error:
            raise self._make_error(f"a call of {call.op}: {error}") from None
        graph.remove(call)
        new_nodes = set(nodes)
        for old, new in results:
            if new.producer in new_nodes:
                new.name, new.declared = old.name, old.declared
            graph.replace(old, new)
        for node in nodes:
            node.order = call.order
        if self._on_inline:
            self._on_inline(nodes, call)
        self.calls += 1
        self.nodes += copier.count
        self._check_size(self.nodes)  # the estimate omits graphs passed as attributes
        return nodes

    def _check_size(self, node_count: int) -> None:
        if node_count > MAX_INLINED_NODES:
            raise self._make_error(f"its functions expand to more than {MAX_INLINED_NODES:,} nodes")

    def _make_error(self, cause: str) -> InputError:
        return InputError(f"{self.model.source or 'the model'}: {cause}")


class _FunctionCopier:
    """Copies a function's nodes for one call. Constants and the caller's values are shared, not copied."""

    def __init__(self, call: Node, function: Graph) -> None:
        self.prefix = (call.proto.name if call.proto else "") or get_function_proto(function).name
        self.copies: ValueCopies = dict.fromkeys(function.inputs)  # an omitted input is None
        self.copies.update(zip(function.inputs, call.inputs, strict=False))
        decoder = Decoder(TensorLoader(), onnx.IR_VERSION)
        defaults = (attr for attr in get_function_proto(function).attribute_proto if attr.name not in call.attrs)
        self.arguments = {attr.name: decoder.decode_attribute(attr, {}) for attr in defaults} | call.attrs
        self.count = 0

    def get_copy(self, value: Value) -> Value:
        copy = self.copies.get(value, value)
        if copy is None:
            raise InputError(f"it returns '{value.name}', which the call omits")
        return copy

    def copy_nodes(self, source: Graph, target: Graph) -> list[Node]:
        nodes = []
        for node in source.nodes:
            attrs = self._copy_attributes(node)
            names = [value.name and f"{self.prefix}/{value.name}" for value in node.outputs]
            if node.op == "Constant" and len(names) == 1 and (tensor := get_constant_tensor(attrs)):
                self.copies[node.outputs[0]] = Value(names[0], tensor)
                continue
            copy = Node(node.op, [self.copies.get(value, value) for value in node.inputs], attrs, [*map(Value, names)])
            copy.proto, copy.rule, copy.order = node.proto, node.rule, node.order
            for subgraph in copy.list_subgraphs():
                subgraph.owner = copy
            self.copies.update(zip(node.outputs, copy.outputs, strict=True))
            nodes.append(target.add(copy))
        self.count += len(nodes)
        return nodes

    def _copy_attributes(self, node: Node) -> dict[str, Any]:
        attrs: dict[str, Any] = {}
        for name, value in node.attrs.items():
            if isinstance(value, onnx.AttributeProto) and value.ref_attr_name:
                value = self.arguments.get(value.ref_attr_name)
            if isinstance(value, Graph):
                attrs[name] = self._copy_subgraph(value)
            elif isinstance(value, tuple) and value and isinstance(value[0], Graph):
                attrs[name] = tuple(map(self._copy_subgraph, value))
            elif value is not None:
                attrs[name] = value
        return attrs

    def _copy_subgraph(self, source: Graph) -> Graph:
        subgraph = Graph()
        subgraph.proto, subgraph.output_infos = source.proto, list(source.output_infos)
        for value in (*source.inputs, *source.defaults):
            self.copies[value] = copy = Value(value.name)
            copy.declared = value.declared
        subgraph.inputs = [self.get_copy(value) for value in source.inputs]
        subgraph.defaults = {self.get_copy(value): tensor for value, tensor in source.defaults.items()}
        self.copy_nodes(source, subgraph)
        subgraph.set_outputs([self.get_copy(value) for value in source.outputs])
        return subgraph
