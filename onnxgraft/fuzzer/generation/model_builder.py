"""Embeds a generated graph in a model: draws the opset, inputs and constants, symbolic dimensions, names and enclosing
subgraph.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.catalogue.targets import Target
from onnxgraft.engine.semantics import expand_internal_nodes
from onnxgraft.fuzzer.generation.choices import ChoiceSource, InvalidChoicesError
from onnxgraft.fuzzer.generation.graph import GeneratedGraph
from onnxgraft.fuzzer.generation.settings import RuleSettings
from onnxgraft.fuzzer.operator_traits import MASKABLE_OPS, strip_domain
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.tensor import NUMPY_TYPES, Array, Tensor
from onnxgraft.ops.opsets import InexactError, convert_to_opset, find_max_opset, find_min_opset

_OPSETS = {18: 4, 13: 3, 17: 2, 21: 2, 24: 3, 23: 1, 20: 1, 14: 1, 12: 1, 11: 2, 10: 0.5, 9: 1, 7: 0.3}
# How input dimensions become symbolic, with weights.
SYMBOL_MODES = {"none": 9, "by value": 6, "independent": 2.5, "unranked": 0.7}


class InputSpec(NamedTuple):
    """An input of the model."""

    name: str
    array: Array  # one valid value
    dims: tuple[int | str, ...]  # equal strings denote dimensions that are equal in `array`
    is_free: bool  # whether other values are valid too
    domain: str = ""
    may_be_mask: bool = False


def get_symbolic_dims(inputs: list[InputSpec]) -> dict[str, int]:
    """Return the value of each symbolic dimension in the arrays of `inputs`."""
    pairs = (pair for spec in inputs for pair in zip(spec.dims, spec.array.shape, strict=False))
    return {name: dim for name, dim in pairs if isinstance(name, str)}


@dataclass
class GeneratedModel:
    model: onnx.ModelProto  # may hold internal operators
    inputs: list[InputSpec]
    settings: RuleSettings
    wrapper: str = ""  # If or Loop, if the whole graph is in its subgraph

    @property
    def feeds(self) -> dict[str, Array]:
        """One valid value for each input."""
        return {spec.name: spec.array for spec in self.inputs}


def encode_model(model: Model) -> onnx.ModelProto:
    """Encode `model` without its inferred shapes, which are under test and must not influence the original."""
    proto = to_proto(model)
    del proto.graph.value_info[:]
    return proto


def build_model(
    graph: GeneratedGraph, choices: ChoiceSource, runtime: Target, settings: RuleSettings
) -> GeneratedModel:
    builder = _ModelBuilder(graph, choices.with_scope("context"))
    proto = encode_model(builder.build(runtime))
    _vary_encoding(proto.graph, builder.choices)
    names = {info.name for info in proto.graph.input}
    inputs = [spec for spec in builder.inputs if spec.name in names]
    return GeneratedModel(proto, inputs, replace(settings, parameters=graph.parameters), builder.wrapper)


class _ModelBuilder:
    def __init__(self, graph: GeneratedGraph, choices: ChoiceSource) -> None:
        self.graph, self.choices = graph, choices
        self._main_graph = Graph()
        self.inputs: list[InputSpec] = []
        self._copies: dict[Value, Value] = {}
        self._nodes: list[Node] = []
        self._used_names: set[str] = set()
        self._symbol_mode = choices.choose_weighted("symbols", SYMBOL_MODES)
        self._is_symbolic: dict[int, bool] = {}
        self.wrapper = ""

    def build(self, runtime: Target) -> Model:
        graph, choices = self.graph, self.choices
        opset = self._draw_opset(runtime)
        for value in sorted(graph.leaves, key=lambda value: graph.leaves[value].role in ("setting", "computed")):
            if any(value in node.inputs for node in graph.nodes) or value in graph.outputs:
                self._copies[value] = self._add_source(value, opset)
        for node in graph.nodes:
            inputs = [value and self._copies[value] for value in node.inputs]
            outputs = [self._copy_value(value) for value in node.outputs]
            self._copies.update(zip(node.outputs, outputs, strict=True))
            self._nodes.append(Node(node.op, inputs, dict(node.attrs), outputs))
        results = list(graph.outputs)
        intermediates = [value for node in graph.nodes for value in node.outputs if value not in results]
        outputs = [self._copies[value] for value in results]
        if intermediates and choices.draw_boolean("shared", 0.15):
            results.append(choices.choose("shared", intermediates))
            outputs.append(self._copies[results[-1]])
        outputs = [self._add_consumer(value) if choices.draw_boolean("read", 0.25) else value for value in outputs]
        try:
            for node in self._nodes:
                convert_to_opset(node, opset)
        except InexactError:
            raise InvalidChoicesError from None
        if opset >= 11 and all(value.dtype for value in outputs):
            self.wrapper = choices.choose_weighted("body", {"": 14, "If": 1, "Loop": 0.7})
        ranks = [None if value.shape is None else len(value.shape) for value in results]
        if self.wrapper:
            outputs, ranks = self._wrap_in_subgraph(self.wrapper, outputs), [None] * len(outputs)
        else:
            for node in self._nodes:
                self._main_graph.add(node)
        _set_outputs(self._main_graph, outputs, ranks)
        domains = {node.op.rpartition(".")[0]: 1 for node in graph.nodes}
        return Model(self._main_graph, {**domains, "": opset}, ir_version=0, proto=onnx.ModelProto())

    def _draw_opset(self, runtime: Target) -> int:
        opset = self.choices.choose_weighted("opset", _OPSETS)
        for _ in range(2):
            for node in self.graph.nodes:
                opset = find_min_opset(node, opset) or find_min_opset(node, min(_OPSETS)) or opset
        limits = [min(find_max_opset(node, opset), runtime.last_opsets.get(node.op, 99)) for node in self.graph.nodes]
        return min([opset, runtime.opset or opset, *limits])

    def _copy_value(self, template: Value, const: Tensor | None = None) -> Value:
        """Copy `template` under a unique name, by which inputs can be fed."""
        name = stem = template.name or "t"
        while name in self._used_names:
            name = f"{stem}{len(self._used_names)}" if name == stem else f"{name}_"
        self._used_names.add(name)
        value = Value(name, const)
        value.dtype, value.shape = template.dtype, template.shape
        return value

    def _add_source(self, leaf: Value, opset: int) -> Value:
        assert leaf.const
        role, domain = self.graph.leaves[leaf]
        choices, array = self.choices.with_scope(f"leaf {leaf.name}"), leaf.const.to_array()
        if role == "data":
            form = choices.choose_weighted("form", {"input": 16, "const": 2 if self.inputs else 0.4, "default": 0.6})
        elif role == "computed":
            form = choices.choose_weighted("form", {"computed": 3, "input": 1})
        elif role == "setting" and opset >= 13:
            form = choices.choose_weighted("form", {"const": 12, "computed": 3, "input": 1.5, "default": 0.3})
        else:  # rarely non-constant, to test for a missing `const`
            form = choices.choose_weighted("form", {"const": 60, "default": opset >= 13, "input": opset >= 13})
        if form == "computed" and (computed := self._build_shape_computation(array)):
            return computed
        if form in ("const", "computed"):
            return self._copy_value(leaf, leaf.const)
        value, is_free = (
            self._copy_value(leaf),
            role == "data" or (role == "const" and array.dtype.kind == "f" and not array.ndim),
        )
        # An empty convolution kernel crashes onnxruntime.
        is_kernel = any("Conv" in node.op and leaf in node.inputs[1:2] for node in self.graph.nodes)
        may_be_symbolic = role == "data" and form == "input" and not is_kernel
        dims = self._draw_dims(value.name, array.shape, choices) if may_be_symbolic else array.shape
        is_unranked = self._symbol_mode == "unranked" and role == "data" and choices.draw_boolean("unranked", 0.7)
        declared = [None if isinstance(dim, str) and dim.startswith("?") else dim for dim in dims]
        value.declared = helper.make_tensor_value_info(value.name, leaf.dtype, None if is_unranked else declared)
        self._main_graph.inputs.append(value)
        if form == "default":
            self._main_graph.defaults[value] = leaf.const
        self.inputs.append(
            InputSpec(value.name, array, dims, is_free, domain, array.dtype.kind == "f" and self._may_be_mask(leaf))
        )
        return value

    def _draw_dims(self, name: str, shape: tuple[int, ...], choices: ChoiceSource) -> tuple[int | str, ...]:
        dims: list[int | str] = list(shape)
        for axis, dim in enumerate(shape):
            if self._symbol_mode == "by value" and dim not in self._is_symbolic:
                self._is_symbolic[dim] = not self.choices.draw_boolean(f"fixed {dim}", 0.75 if dim == 1 else 0.4)
            if self._is_symbolic.get(dim):
                dims[axis] = f"n{dim}"
            elif self._symbol_mode == "independent":
                variants: list[int | str] = [dim, f"n{dim}", f"{name}_{axis}", f"?{name}_{axis}"]
                dims[axis] = choices.choose("size", variants)
        return tuple(dims)

    def _may_be_mask(self, leaf: Value) -> bool:
        nodes = expand_internal_nodes(self.graph.nodes)
        has_softmax = any(strip_domain(node.op) in MASKABLE_OPS for node in nodes)

        def accepts_mask(node: Node, position: int) -> bool:
            formal = (signature := OPERATORS.get_published_signature(node.op)) and signature.get_input(position)
            if node.op == "Cast" and has_softmax:
                return self._may_be_mask(node.outputs[0])
            is_bias = node.op == "Add" or bool(formal and formal.name in ("attn_mask", "attention_bias"))
            return node.op == "Where" or (has_softmax and is_bias)

        return all(
            accepts_mask(node, index) for node in nodes for index, value in enumerate(node.inputs) if value is leaf
        )

    def _build_shape_computation(self, array: Array) -> Value | None:
        """Compute `array` from input shapes with Shape, Gather and Concat, as exporters do.

        Return None if no input has one of its dimensions.
        """
        if array.dtype != np.int64 or array.ndim != 1:
            return None
        dim_sources = {
            dim: (value, axis)
            for value, spec in zip(self._main_graph.inputs, self.inputs, strict=True)
            for axis, dim in enumerate(spec.array.shape)
            if spec.is_free
        }
        if not dim_sources.keys() & set(array.tolist()):
            return None
        parts = []
        for dim in array.tolist():
            source, axis = dim_sources.get(dim, (None, dim))
            parts.append(Value(const=Tensor.from_array(np.array([axis], np.int64))))
            if source:
                parts[-1] = self._add_node("Gather", self._add_node("Shape", source), parts[-1])
        return self._add_node("Concat", *parts, axis=0)

    def _add_node(self, op: str, *inputs: Value, dtype: int = TensorProto.INT64, **attrs: Any) -> Value:
        self._nodes.append(Node(op, list(inputs), attrs, [result := Value()]))
        result.dtype = dtype
        return result

    def _add_consumer(self, value: Value) -> Value:
        return self._add_node("Identity", value, dtype=value.dtype)

    def _wrap_in_subgraph(self, op: str, outputs: list[Value]) -> list[Value]:
        """Move the nodes into the subgraph of an `op` node (If or Loop), and return that node's outputs."""
        body, results = Graph(), [Value() for _ in outputs]
        for node in self._nodes:
            body.add(node)
        for result, output in zip(results, outputs, strict=True):
            result.dtype = output.dtype
        true = Value(const=Tensor.from_array(np.array(True)))
        if op == "If":
            other = Graph()
            _set_outputs(body, outputs)
            zeros = (np.zeros([1] * len(value.shape or ()), NUMPY_TYPES[value.dtype]) for value in outputs)
            _set_outputs(other, [Value(const=Tensor.from_array(array)) for array in zeros])
            node = Node(op, [true], {"then_branch": body, "else_branch": other}, results)
        else:
            body.inputs = [Value("iteration"), Value("condition")]
            for value, dtype in zip(body.inputs, (TensorProto.INT64, TensorProto.BOOL), strict=True):
                value.dtype, value.shape = dtype, ()
            _set_outputs(body, [body.inputs[1], *outputs])
            node = Node(op, [Value(const=Tensor.from_array(np.array(2, np.int64))), true], {"body": body}, results)
        for graph in node.list_subgraphs():
            graph.owner = node
        return self._main_graph.add(node).outputs


def _set_outputs(graph: Graph, outputs: list[Value], ranks: list[int | None] | None = None) -> None:
    graph.set_outputs(outputs)
    for index, value in enumerate(outputs):
        rank = ranks[index] if ranks else None
        info = onnx.ValueInfoProto(
            name=value.name if ranks and value.name and value.producer else f"out{index}" if ranks else ""
        )
        if value.dtype:
            info.type.CopyFrom(helper.make_tensor_type_proto(value.dtype, None if rank is None else [None] * rank))
        graph.output_infos.append(info)


def _vary_encoding(graph: onnx.GraphProto, choices: ChoiceSource) -> None:
    """Add what the encoder never writes: Constant nodes, blank node names, and colliding value names."""
    if choices.draw_boolean("constant nodes", 0.25):
        input_names = {info.name for info in graph.input}
        moved, retained = (
            [entry for entry in graph.initializer if (entry.name in input_names) == is_input]
            for is_input in (False, True)
        )
        nodes = [*(helper.make_node("Constant", [], [entry.name], value=entry) for entry in moved), *graph.node]
        changed = onnx.GraphProto(node=nodes, initializer=retained)
        graph.ClearField("node")
        graph.ClearField("initializer")
        graph.MergeFrom(changed)
    naming = choices.choose_weighted("names", {"blank": 6, "original": 2, "colliding": 2})
    for node in graph.node if naming != "original" else ():
        node.ClearField("name")
    if naming == "colliding":
        used_names = {name for node in graph.node for name in node.output} | {entry.name for entry in graph.input}
        used_names |= {entry.name for entry in graph.initializer}
        colliding_names = [
            f"{stem}{suffix}" for stem in ("value", "const", graph.output[0].name) for suffix in ("", "_1", "_2")
        ]
        graph.initializer.extend(
            numpy_helper.from_array(np.array([7], np.float32), name)
            for name in colliding_names
            if name not in used_names
        )
