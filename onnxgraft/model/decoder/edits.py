"""Changes a decoder's interface by adding nodes at its inputs and outputs. Rules then move or fuse those nodes.

The edits apply to a model as it was read, and use only forms that every opset from 11 has.
"""

from copy import copy
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from onnxgraft.errors import InputError
from onnxgraft.model.decoder.interface import Decoder, get_input, get_output, get_output_index
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor

MIN_OPSET = 11
_OPEN_END = 2**63 - 1


def slice_last_logits(model: Model, decoder: Decoder) -> None:
    """Return the logits of the last position only."""
    _slice_last_position(model.graph, get_output_index(model, decoder.logits))


def share_cache_buffers(model: Model, decoder: Decoder) -> None:
    """Make each past a buffer of any capacity, and each present the same buffer with the new tokens written."""
    if decoder.branch_flag or not decoder.mask or not decoder.caches:
        raise InputError("'shared-kv-cache' needs a cache, an input 'attention_mask', and no input 'use_cache_branch'")
    graph, first_cache = model.graph, decoder.caches[0]
    original_nodes = {node for subgraph in graph.walk() for node in subgraph.nodes}
    total_length = _add_dim(graph, get_input(model, decoder.mask), 1)
    past_length = _add_node(graph, "Sub", total_length, _add_dim(graph, get_input(model, decoder.tokens), 1))
    capacity = _add_dim(graph, get_input(model, first_cache.past), first_cache.axis)
    spare_length = _add_node(graph, "Sub", capacity, total_length)
    for cache in decoder.caches:
        buffer, present = get_input(model, cache.past), get_output(model, cache.present)
        index = get_output_index(model, cache.present)
        if not (present.producer and present.producer.op == "com.microsoft.GroupQueryAttention"):  # it shares already
            past = _add_node(graph, "Slice", buffer, [0], past_length, [cache.axis])
            _redirect_consumers(buffer, past, original_nodes)
            _set_output(graph, index, _add_padding(graph, present, _get_rank(buffer), cache.axis, spare_length))
        assert buffer.declared
        buffer.declared = _with_dim(buffer.declared, cache.axis, "cache_capacity")
        graph.output_infos[index] = _with_dim(graph.output_infos[index], cache.axis, "cache_capacity")
    graph.sort()


def unshare_cache_buffers(model: Model, decoder: Decoder, spare_length: int, fill: float) -> None:
    """Give a model with shared buffers its former interface. The rows that it must ignore hold `fill`."""
    assert decoder.mask
    graph = model.graph
    total_length = _add_dim(graph, get_input(model, decoder.mask), 1)
    padding = _add_node(graph, "Add", _add_dim(graph, get_input(model, decoder.tokens), 1), [spare_length])
    for cache in decoder.caches:
        past, index = get_input(model, cache.past), get_output_index(model, cache.present)
        consumers = set(past.uses)
        buffer = _add_padding(graph, past, _get_rank(past), cache.axis, padding, _make_scalar(fill, past))
        _redirect_consumers(past, buffer, consumers)
        _set_output(graph, index, _add_node(graph, "Slice", graph.outputs[index], [0], total_length, [cache.axis]))
        assert past.declared
        past.declared = _with_dim(past.declared, cache.axis, "past_length")
        graph.output_infos[index] = _with_dim(graph.output_infos[index], cache.axis, "total_length")
    graph.sort()


def zero_padded_positions(model: Model, decoder: Decoder) -> None:
    """Set the logits and the cache to 0 at the positions where the mask is 0."""
    assert decoder.mask
    graph = model.graph
    mask = _add_node(graph, "Cast", get_input(model, decoder.mask), to=TensorProto.BOOL)
    for name, axis in (decoder.logits, 1), *((cache.present, cache.axis) for cache in decoder.caches):
        index = get_output_index(model, name)
        value, tensor_type = graph.outputs[index], graph.output_infos[index].type.tensor_type
        recent = _add_node(
            graph, "Slice", mask, _add_node(graph, "Neg", _add_dim(graph, value, axis)), [_OPEN_END], [1]
        )
        rank = max(len(tensor_type.shape.dim), axis + 2)
        aligned = _add_node(graph, "Reshape", recent, [0, *(-1 if other == axis else 1 for other in range(1, rank))])
        zero = np.zeros((), NUMPY_TYPES[tensor_type.elem_type])
        _set_output(graph, index, _add_node(graph, "Where", aligned, value, zero))
    graph.sort()


def _slice_last_position(graph: Graph, index: int) -> None:
    """Slice output `index` of `graph`, or of both branches if it comes from an If, since no rule moves nodes there."""
    value = graph.outputs[index]
    if (node := value.producer) and node.op == "If" and not value.uses and value.exported == 1:
        value.declared = None
        for branch in node.list_subgraphs():
            _slice_last_position(branch, value.index)
    else:
        _set_output(graph, index, _add_node(graph, "Slice", value, [-1], [_OPEN_END], [1]))
    graph.output_infos[index] = _with_dim(graph.output_infos[index], 1, 1)


def _add_node(graph: Graph, op: str, *operands: Any, **attrs: Any) -> Value:
    """Add a node to `graph`. An operand that is not a `Value` becomes a constant."""
    inputs: list[Value | None] = [
        operand if isinstance(operand, Value) else Value(const=Tensor.from_array(np.asarray(operand)))
        for operand in operands
    ]
    return graph.add(Node(op, inputs, attrs, [Value()])).outputs[0]


def _add_dim(graph: Graph, value: Value, axis: int) -> Value:
    return _add_node(graph, "Gather", _add_node(graph, "Shape", value), [axis])


def _add_padding(graph: Graph, value: Value, rank: int, axis: int, length: Value, *fill: Any) -> Value:
    trailing = [[0] * (rank - axis - 1)] if axis + 1 < rank else []
    pads = _add_node(graph, "Concat", [0] * (rank + axis), length, *trailing, axis=0)
    return _add_node(graph, "Pad", value, pads, *fill)


def _redirect_consumers(old: Value, new: Value, consumers: set[Node]) -> None:
    for node in [node for node in old.uses if node in consumers]:
        node.set_inputs([new if value is old else value for value in node.inputs])


def _set_output(graph: Graph, index: int, value: Value) -> None:
    """Make `value` output `index`. The former output gives up its name, by which verification pairs values."""
    old = graph.outputs[index]
    if old.producer and old.name == graph.output_infos[index].name:
        value.name, old.name, old.declared = old.name, "", None
    graph.set_outputs([*graph.outputs[:index], value, *graph.outputs[index + 1 :]])


def _get_rank(graph_input: Value) -> int:
    assert graph_input.declared
    return len(graph_input.declared.type.tensor_type.shape.dim)


def _make_scalar(number: float, graph_input: Value) -> Any:
    assert graph_input.declared
    return np.array(number, NUMPY_TYPES[graph_input.declared.type.tensor_type.elem_type])


def _with_dim(info: ValueInfoProto, axis: int, dim: int | str) -> ValueInfoProto:
    """Return a copy of `info`, which may belong to the caller, with `dim` on `axis` if it declares a shape."""
    info = copy(info)
    if axis < len(dims := info.type.tensor_type.shape.dim):
        setattr(dims[axis], "dim_value" if isinstance(dim, int) else "dim_param", dim)
    return info
