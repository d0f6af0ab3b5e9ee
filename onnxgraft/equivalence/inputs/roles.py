"""Infer the role of each input from its consumers and, failing that, from its name."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from onnx import TensorProto

from onnxgraft.equivalence.compare import is_float
from onnxgraft.equivalence.interface import Dim, TensorSpec, get_input_specs
from onnxgraft.model.graph import Model, Node, Value
from onnxgraft.ops.traits import DATA_MOVEMENT_OPS

RoleKind = Literal[
    "data", "index", "position", "mask", "bias", "length", "count", "shape", "positive", "setting", "fraction", "cache"
]


def _parse_operands(text: str) -> set[tuple[str, int]]:
    """Parse `text` into (op, input index) pairs: "Pad:1,2 Tile" is inputs 1 and 2 of Pad and input 0 of Tile."""
    entries = (entry.partition(":") for entry in text.split())
    return {(op, int(index)) for op, _, indices in entries for index in (indices or "0").split(",")}


# Operands whose elements reach the output unchanged.
_VALUE_PRESERVING = {(op, 0) for op in DATA_MOVEMENT_OPS} | _parse_operands("Cast CastLike Pad Where:1,2")
_ROLES: dict[RoleKind, set[tuple[str, int]]] = {  # in order of precedence
    "index": _parse_operands(
        "Gather:1 GatherElements:1 GatherND:1 ScatterElements:1 ScatterND:1 Scatter:1 OneHot RotaryEmbedding:3"
        " GatherBlockQuantized:1 EmbedLayerNormalization:0,1 SoftmaxCrossEntropyLoss:1 NegativeLogLikelihoodLoss:1"
    ),
    "length": _parse_operands("LSTM:4 GRU:4 RNN:4 ReverseSequence:1 Slice:2"),
    "shape": _parse_operands("Reshape:1"),
    "count": _parse_operands("Expand:1 ConstantOfShape Tile:1 TopK:1 Loop Range:1,2 Resize:3 Pad:1 Slice:4"),
    "fraction": _parse_operands("Dropout:1 Bernoulli Asin Acos Atanh"),
    "positive": _parse_operands("Div:1 Mod:1 Reciprocal Sqrt Log Resize:2 BatchNormalization:4 QuantizeLinear:1"),
    "cache": _parse_operands("Attention:4,5 GroupQueryAttention:3,4 MultiHeadAttention:6,7"),
    "mask": _parse_operands("Not And:0,1 Where Attention:3 MultiHeadAttention:4 EmbedLayerNormalization:7"),
}
_COMPARISONS = {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_SLIDING_WINDOW_OPS = {"Conv", "ConvInteger", "QLinearConv", "FusedConv", "MaxPool", "AveragePool"}
_NAME_PATTERNS: dict[RoleKind, re.Pattern[str]] = {
    "mask": re.compile("mask"),
    "position": re.compile("position|pos_id"),
    "length": re.compile(r"length|lens?(\b|_)"),
    "index": re.compile(r"ids?\b|token|ind(ex|ices)"),
}
_SEARCH_LIMIT = 2000  # values followed from one input


@dataclass
class InputRole:
    kind: RoleKind = "data"
    table_dims: list[tuple[Dim, int]] = field(default_factory=list)  # indexed dimensions, each with an offset
    reshaped_shape: tuple[Dim, ...] | None = None  # the shape of the input that it reshapes
    concat_axis: int | None = None  # the axis on which a cache is extended


@dataclass
class ModelRoles:
    inputs: dict[str, InputRole]
    has_convolutions: bool  # so spatial dimensions must be large
    has_image_convolutions: bool  # over two or more axes
    words: list[Any]  # the strings that its operators look up
    keys: list[Any]  # the keys that it reads from a map


def infer_input_roles(model: Model) -> ModelRoles:
    nodes = list(model.iter_nodes())
    specs = dict(zip(model.graph.inputs, get_input_specs(model), strict=True))
    has_attention = any(node.op == "Softmax" or node.op.endswith("Attention") for node in nodes)
    lists = [(k, v) for node in nodes for k, v in node.attrs.items() if isinstance(v, tuple) and k != "default_strings"]
    return ModelRoles(
        {spec.name: _infer_role(value, specs, has_attention) for value, spec in specs.items()},
        any(_get_op_type(node) in _SLIDING_WINDOW_OPS for node in nodes),
        any(_get_op_type(node) in _SLIDING_WINDOW_OPS and _count_window_axes(node) > 1 for node in nodes),
        [word for name, words in lists if name.endswith(("strings", "stopwords")) for word in words],
        [key for name, keys in lists if name.endswith("_vocabulary") for key in keys],
    )


def _get_op_type(node: Node) -> str:
    return node.op.rpartition(".")[2]


def _count_window_axes(node: Node) -> int:
    weights = node.inputs[1] if len(node.inputs) > 1 else None
    return len(node.attrs.get("kernel_shape", ())) or (len(weights.const.shape) - 2 if weights and weights.const else 0)


def _get_scalar(value: Value | None) -> float | None:
    const = value.const if value else None
    return float(const.to_array().item()) if const and const.size == 1 and const.dtype != TensorProto.STRING else None


def _find_consumers(start: Value, integral: bool) -> list[tuple[Node, int, int]]:
    """Return (node, input index, constant offset) for each consumer that the elements of `start` reach."""
    consumers, offsets, worklist = [], {start: 0}, [start]
    while worklist and len(offsets) < _SEARCH_LIMIT:
        value = worklist.pop()
        for node in value.uses:
            for index in (i for i, operand in enumerate(node.inputs) if operand is value):
                offset, successors = offsets[value], []
                consumers.append((node, index, offset))
                if (node.op, index) in _VALUE_PRESERVING or (integral and node.op == "Concat"):
                    successors = node.outputs
                elif integral and node.op == "Add" and len(node.inputs) == 2:
                    added = _get_scalar(node.inputs[1 - index])
                    if added is not None and abs(added) < 2**31:
                        offset, successors = offset + int(added), node.outputs
                worklist += [output for output in successors if output not in offsets]
                offsets.update({output: offset for output in successors if output not in offsets})
    return consumers


def _infer_role(value: Value, specs: dict[Value, TensorSpec], has_attention: bool) -> InputRole:
    spec = specs[value]
    floating, rank, name = is_float(spec.dtype), len(spec.shape or ()), spec.name.lower()
    consumers = _find_consumers(value, not floating)
    operand_slots = {(_get_op_type(node), index) for node, index, _ in consumers}
    roles = [role for role, operands in _ROLES.items() if operand_slots & operands]
    role_by_name = next((role for role, pattern in _NAME_PATTERNS.items() if pattern.search(name)), None)
    is_boolean_use = "mask" in roles or any(_is_boolean_use(node, index) for node, index, _ in consumers)

    if floating:
        if rank >= 2 and is_boolean_use and (role_by_name == "mask" or (has_attention and _is_mask_scaling(consumers))):
            return InputRole("bias" if operand_slots & {("Attention", 3)} else "mask")
        if role_by_name == "mask":
            return InputRole("bias" if any(op == "Add" for op, _ in operand_slots) else "mask")
        concat_axes = [node.attrs.get("axis") for node in value.uses if node.op == "Concat" and node.inputs[0] is value]
        axis = concat_axes[0] if concat_axes and isinstance(concat_axes[0], int) else -2 if "cache" in roles else None
        if rank >= 3 and axis is not None and axis % rank > 0 and isinstance((spec.shape or ())[axis % rank], str):
            return InputRole("cache", concat_axis=axis % rank)
        return InputRole(next((role for role in roles if role in ("fraction", "positive")), "data"))

    if "index" in roles:
        indexing = [entry for entry in consumers if (_get_op_type(entry[0]), entry[1]) in _ROLES["index"]]
        table_dims = [
            (size, offset) for node, index, offset in indexing for size in _get_table_dims(node, index, specs)
        ]
        return InputRole("position" if role_by_name == "position" else "index", table_dims)
    if rank >= 1 and (role_by_name == "mask" or (rank >= 2 and is_boolean_use and has_attention)):
        return InputRole("mask")
    if rank <= 1 and any(
        node.op in _COMPARISONS and _is_compared_with_range(node, index) for node, index, _ in consumers
    ):
        return InputRole("length")
    reshaped = [node.inputs[0] for node in value.uses if node.op == "Reshape" and node.inputs[0] is not value]
    role = next((role for role in roles if role in ("length", "shape", "count", "positive")), role_by_name)
    return InputRole(
        "data" if role in (None, "mask") else role or "data",
        reshaped_shape=next((specs[data].shape for data in reshaped if data in specs), None),
    )


def _is_boolean_use(node: Node, index: int) -> bool:
    """Whether `node` computes `1 - x`, `x == 0`, `x == 1` or a Cast to bool of its input `index`."""
    if node.op == "Cast":
        return node.attrs.get("to") == TensorProto.BOOL
    if node.op not in ("Sub", "Equal") or len(node.inputs) != 2:
        return False
    other = _get_scalar(node.inputs[1 - index])
    return other in (0, 1) if node.op == "Equal" else other == 1


def _is_mask_scaling(consumers: list[tuple[Node, int, int]]) -> bool:
    """Whether `consumers` turn the complement into a condition or a large bias, unlike those of a gate."""
    successors = [
        consumer for node, _, _ in consumers if node.op in ("Sub", "Equal") for consumer in node.outputs[0].uses
    ]
    return any(
        consumer.op in ("Cast", "Where") or any(abs(_get_scalar(operand) or 0) >= 1e3 for operand in consumer.inputs)
        for consumer in successors
    )


def _is_compared_with_range(node: Node, index: int) -> bool:
    other = node.inputs[index - 1]
    while other and other.producer and (other.producer.op, 0) in _VALUE_PRESERVING:
        other = other.producer.inputs[0]
    return bool(other and other.producer and other.producer.op == "Range")


def _get_table_dims(node: Node, index: int, specs: dict[Value, TensorSpec]) -> list[Dim]:
    """Return the dimensions that input `index` of `node` indexes, or [2] if they are unknown."""
    op = _get_op_type(node)
    if op == "OneHot":
        return [int(_get_scalar(node.inputs[1]) or 2)]
    position = {"EmbedLayerNormalization": 2 + 2 * index, "RotaryEmbedding": 1}.get(op, 0)
    table = node.inputs[position] if position < len(node.inputs) else None
    while table and table.producer and table.producer.op in ("Cast", "Identity", "DequantizeLinear"):
        table = table.producer.inputs[0]
    shape = table.const.shape if table and table.const else specs[table].shape if table in specs else None
    axis = node.attrs.get("axis", node.attrs.get("gather_axis", 1 if op.endswith("Loss") else 0))
    if not shape or not isinstance(axis, int):
        return [2]
    return list(shape) if op.endswith("ND") else [shape[axis % len(shape)]]
