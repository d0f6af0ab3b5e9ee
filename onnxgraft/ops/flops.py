"""Counts the floating-point operations of a typed model: two for each multiply-accumulate.

Only matrix multiplications, convolutions, attention and recurrent layers are counted, as is conventional.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from onnxgraft.model.declared import get_declared_dim
from onnxgraft.model.dims import Atom, Dim, Sym, map_atoms
from onnxgraft.model.graph import Graph, Model, Node
from onnxgraft.ops.shapes.operands import RuleRegistry, Shape, get_optional_input, get_shape, require_known
from onnxgraft.ops.traits import RECURRENT_OPS, parse_einsum_labels
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

NodeExpander = Callable[[Iterable[Node]], Iterable[Node]]

_mac_rules: RuleRegistry[Dim] = RuleRegistry()
_contrib_mac_rules = partial(_mac_rules, domain="com.microsoft")


class FlopCount(NamedTuple):
    flops: int
    uncounted_nodes: int  # those with an unknown shape or trip count; if there are any, `flops` is a lower bound


class FlopFormula:
    """The operation count of the typed `model` as it is now, as a function of its inputs' symbolic dimensions.

    `expand` replaces the nodes of custom operators by those of their bodies.
    """

    def __init__(self, model: Model, expand: NodeExpander = iter) -> None:
        self._terms = _collect_terms(model.graph, expand)
        self._declared_names = map_symbols_to_declared_names(model)

    def evaluate(self, dims: Mapping[str, int], unknown_dim: int | None = None) -> FlopCount:
        """Return the count for `dims`, by declared name, and with any `unknown_dim` for data-dependent dimensions."""
        symbol_values = {symbol: dims[name] for symbol, name in self._declared_names.items() if name in dims}
        return _evaluate_terms(self._terms, symbol_values, unknown_dim)


class _Terms(NamedTuple):
    mac_counts: Counter[Dim | None]  # the number of nodes with each count; None if it is unknown
    branches: list[list[_Terms]]  # of each If


def map_symbols_to_declared_names(model: Model) -> dict[str, str]:
    """Return the declared name of each symbol in the inferred input shapes of `model`."""
    return {
        dim.atom.name: name
        for value in reversed(model.graph.inputs)
        if value.declared
        for axis, (declared, dim) in enumerate(
            zip(value.declared.type.tensor_type.shape.dim, value.shape or (), strict=False)
        )
        if isinstance(dim, Sym) and dim.atom and isinstance(name := get_declared_dim(declared, value.name, axis), str)
    }


def _collect_terms(graph: Graph, expand: NodeExpander) -> _Terms:
    terms = _Terms(Counter(), [])
    for node in expand(graph.nodes):
        if rule := _mac_rules.get(node.base_op):
            try:
                terms.mac_counts[rule(node)] += 1
            except EVALUATION_ERRORS:
                terms.mac_counts[None] += 1
        elif node.attrs and (subgraphs := node.list_subgraphs()):
            inner_terms = [_collect_terms(subgraph, expand) for subgraph in subgraphs]
            terms.branches.append(inner_terms)
            if node.base_op != "If" and any(inner.mac_counts for inner in inner_terms):  # one iteration is counted
                terms.mac_counts[None] += 1
    return terms


def _evaluate_terms(terms: _Terms, symbol_values: Mapping[str, int], unknown_dim: int | None) -> FlopCount:
    counts = [
        max(_evaluate_terms(branch, symbol_values, unknown_dim) for branch in branches) for branches in terms.branches
    ]
    for formula, node_count in terms.mac_counts.items():
        mac_count = evaluate_dim(formula, symbol_values, unknown_dim)
        counts.append(FlopCount(0, node_count) if mac_count is None else FlopCount(2 * mac_count * node_count, 0))
    return FlopCount(sum(count.flops for count in counts), sum(count.uncounted_nodes for count in counts))


def evaluate_dim(dim: Dim | None, symbol_values: Mapping[str, int], unknown_dim: int | None = None) -> int | None:
    """Return `dim` at `symbol_values`, or None if it is unknown or invalid there."""

    def get_value(atom: Atom) -> int | None:
        return unknown_dim if atom.kind == "unknown" else symbol_values.get(atom.name)

    try:
        value = None if dim is None else map_atoms(dim, get_value)
    except EVALUATION_ERRORS:
        return None
    return value if isinstance(value, int) and value >= 0 else None


def _get_output_shape(node: Node) -> Shape:
    return require_known(node.outputs[0].shape)


@_mac_rules("MatMul MatMulInteger QLinearMatMul")
@_contrib_mac_rules("DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits MatMulBnb4")
def _count_matmul_macs(node: Node) -> Dim:
    return math.prod(_get_output_shape(node)) * get_shape(node)[-1]


@_mac_rules("Gemm")
@_contrib_mac_rules("FusedGemm FusedMatMul QGemm")
def _count_gemm_macs(node: Node) -> Dim:
    return math.prod(_get_output_shape(node)) * get_shape(node)[-2 if node.attrs.get("transA") else -1]


@_mac_rules("Conv ConvInteger QLinearConv DeformConv")
@_contrib_mac_rules("FusedConv")
def _count_conv_macs(node: Node) -> Dim:
    return math.prod(_get_output_shape(node)) * math.prod(get_shape(node, 3 if "QLinear" in node.op else 1)[1:])


@_mac_rules("ConvTranspose")
def _count_conv_transpose_macs(node: Node) -> Dim:
    return math.prod(get_shape(node)) * math.prod(get_shape(node, 1)[1:])


@_mac_rules("Einsum")
def _count_einsum_macs(node: Node) -> Dim:
    shapes = [get_shape(node, index) for index in range(len(node.inputs))]
    labels = parse_einsum_labels(node.attrs["equation"], list(map(len, shapes)))
    dims = {
        label: dim for pair in zip(labels, shapes, strict=False) for label, dim in zip(*pair, strict=True) if dim != 1
    }
    return math.prod(dims.values()) * (len(shapes) - 1)


@_mac_rules(RECURRENT_OPS)
@_contrib_mac_rules("DynamicQuantizeLSTM")
def _count_recurrent_macs(node: Node) -> Dim:
    return math.prod(get_shape(node)[:2]) * (math.prod(get_shape(node, 1)) + math.prod(get_shape(node, 2)))


def _get_sequence_length(node: Node, index: int) -> Dim:
    """Return the token count of the query, key or cache at `index`, or 0 if it is omitted."""
    return get_shape(node, index)[-2] if get_optional_input(node, index) else 0


def _count_attention_macs(node: Node, past_index: int) -> Dim:
    """Count both matrix multiplications, without a discount for causal masks."""
    has_keys = get_optional_input(node, 1) is not None
    output_count = math.prod(_get_output_shape(node))
    key_length = _get_sequence_length(node, int(has_keys)) + _get_sequence_length(node, past_index)
    return ((math.prod(get_shape(node)) if has_keys else output_count) + output_count) * key_length


_mac_rules("Attention")(partial(_count_attention_macs, past_index=4))
_contrib_mac_rules("GroupQueryAttention")(partial(_count_attention_macs, past_index=3))
_contrib_mac_rules("MultiHeadAttention")(partial(_count_attention_macs, past_index=6))


@_contrib_mac_rules("Attention QAttention")
def _count_packed_attention_macs(node: Node) -> Dim:
    batch, length, _ = get_shape(node)
    key_length = length + _get_sequence_length(node, 8 if node.op.endswith("QAttention") else 4)
    return batch * length * math.prod(get_shape(node, 1)) + 2 * math.prod(_get_output_shape(node)) * key_length
