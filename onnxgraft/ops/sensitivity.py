"""Finds the values whose rounding errors a later operator would turn into a different result.

The search runs from each such operator towards the inputs, and ends at a layer with trained weights: the order of its
sums is the kernel's choice, so the original model does not define the last bits of its result either.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Flag, auto

import numpy as np

from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Model, Node, Value
from onnxgraft.ops.traits import (
    DEQUANTIZE_OPS,
    DISCONTINUOUS_OPS,
    QUANTIZE_OPS,
    SATURATING_OPS,
    VIEW_OPS,
    WEIGHTED_LAYER_OPS,
)


class Hazard(Flag):
    NONE = 0
    DISCONTINUITY = auto()  # a discontinuous operator, which any rounding error can flip
    FINITENESS_TEST = auto()  # IsNaN or IsInf, which show where an overflow or 0 / 0 happened
    AMPLIFIER = auto()  # a Log or a division, which magnifies an absolute error near 0


_RANKING_OPS = ("ArgMax", "ArgMin", "Hardmax", "TopK")  # a kernel that saturates turns distinct values into ties
_SINGULAR_OPS = ("Log", "ReduceLogSum", "Reciprocal", "Sqrt", "Pow", "LpNormalization", "Acos", "Asin", "Atanh")
_AMPLIFIED_INPUTS = {"Div": 1} | dict.fromkeys((*_SINGULAR_OPS, *_RANKING_OPS), 0)
_QUANTIZER_OPS = (*QUANTIZE_OPS, "DynamicQuantizeLinear")
_CHECKED_OPS = DISCONTINUOUS_OPS | {*_AMPLIFIED_INPUTS, *_QUANTIZER_OPS, "IsNaN", "IsInf", "Cast", "CastLike"}
_INTEGER_LAYER_OPS = frozenset({
    *("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"),
    *(f"com.microsoft.{op}" for op in ("MatMulIntegerToFloat", "QGemm")),
})  # fmt: skip
# The sign of a zero in an input can reach the result.
_ZERO_SIGN_OPS = frozenset({
    *("Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Relu", "Sqrt", "Sin", "Tanh", "Cast", "Where"),
    *("Transpose", "Slice", "Split", "Concat", "Gather", "Expand", "Tile", "Pad"),
    *VIEW_OPS,
})  # fmt: skip
_MIN_DISTINCT_WEIGHTS = 32  # fewer, as in a matrix of ones, may give exact sums


class Sensitivity:
    """The hazards downstream of each value. `rebuild` finds them; `inherit` updates them after an edit."""

    def __init__(self) -> None:
        self._hazards: dict[Value, Hazard] = {}
        self._consumers: dict[Value, Node] = {}  # for each value in `_hazards`, a node that causes the hazard
        self._owners: dict[Value, Node] = {}  # for each input of a subgraph, the Loop or Scan that feeds it
        self._is_trained: dict[Value, bool] = {}

    def rebuild(self, model: Model) -> None:
        self._hazards, self._consumers = {}, {}
        self._owners = {value: graph.owner for graph in model.iter_graphs() if graph.owner for value in graph.inputs}
        self.mark_inputs(model.iter_nodes())

    def mark_inputs(self, nodes: Iterable[Node]) -> None:
        """Mark the values upstream of the sensitive operators among `nodes`."""
        for node in nodes:
            for value, hazard in self._iter_hazards(node):
                self._mark(value, hazard, node)

    def inherit(self, old: Value, new: Value) -> None:
        if hazard := self._hazards.get(old):
            self._mark(new, hazard, self._consumers[old])

    def find_affected_node(self, roots: Iterable[Value], matched: Collection[Node], added: list[Node]) -> Node | None:
        """An operator whose result could change if the `matched` nodes that compute `roots` round as `added` do."""
        matched_ops = {node.op for node in matched}
        hazards = Hazard.DISCONTINUITY | Hazard.FINITENESS_TEST
        if any(node.op in SATURATING_OPS and node.op not in matched_ops for node in added):
            hazards |= Hazard.AMPLIFIER
        for root in roots:
            if self._hazards.get(root, Hazard.NONE) & hazards:
                return self._consumers[root]
        for node in added:  # a discontinuous operator that is rebuilt on other arithmetic
            for value, hazard in self._iter_hazards(node) if node.op in matched_ops else ():
                if hazard is Hazard.DISCONTINUITY and value.producer in added:
                    return next(other for other in matched if other.op == node.op)
        return None

    def _iter_hazards(self, node: Node) -> Iterator[tuple[Value, Hazard]]:
        op = node.base_op
        if op not in _CHECKED_OPS or not node.outputs:
            return
        result, inputs, hazard = node.outputs[0], node.inputs, Hazard.DISCONTINUITY
        if op in ("IsNaN", "IsInf"):
            hazard = Hazard.FINITENESS_TEST
            inputs = [] if node.rule else inputs  # a guard that a rule has built holds for any rounding
        elif op in _AMPLIFIED_INPUTS:
            hazard = Hazard.AMPLIFIER
            is_exempt = (op == "Pow" and not _can_take_root(node)) or (op == "ArgMax" and not result.uses)
            inputs = [] if is_exempt else inputs[_AMPLIFIED_INPUTS[op] :][:1]
        elif op in ("Resize", "RoiAlign", "MaxRoiPool"):
            inputs = inputs[1:]
        elif op == "GridSample":
            inputs = inputs[1:] if node.attrs.get("mode") == "nearest" else []
        elif op in _QUANTIZER_OPS:  # before a layer, a flipped level is within the model's own quantisation noise
            inputs = inputs[:1] if result.exported or not _has_consumer(result, _is_layer, lambda _: True) else []
        elif op in ("Cast", "CastLike"):
            inputs = inputs[:1] if result.dtype and result.dtype not in DTYPE_CLASSES["floating"] else []
        yield from ((value, hazard) for value in inputs if value and _is_computed_float(value))

    def _mark(self, start: Value, hazard: Hazard, consumer: Node) -> None:
        worklist = [(start, hazard)]
        while worklist:
            value, hazard = worklist.pop()
            before = self._hazards.get(value, Hazard.NONE)
            if hazard in before or not _is_computed_float(value):
                continue
            self._hazards[value] = before | hazard
            if before in Hazard.AMPLIFIER:
                self._consumers[value] = consumer
            if node := value.producer or self._owners.get(value):
                if node.op == "Softmax":  # it is NaN only for scores that are not finite
                    hazard &= ~Hazard.FINITENESS_TEST
                worklist += ((source, hazard) for source in self._list_sources(node))

    def _list_sources(self, node: Node) -> list[Value]:
        """The values whose rounding errors reach the results of `node`, and are not hidden by those of a layer."""
        if self._is_trained_layer(node):
            return []
        sources = [value for value in node.inputs if value]
        if node.op in ("Add", "Sum") and (branches := [value for value in sources if self._is_layer_result(value)]):
            return branches  # a residual connection
        return (
            sources + [value for subgraph in node.list_subgraphs() for value in subgraph.outputs]
            if node.attrs
            else sources
        )

    def _is_layer_result(self, value: Value) -> bool:
        node = value.producer
        for _ in range(3):  # through a bias, a scale and a Reshape
            if node is None or node.op not in ("Add", "Mul", "Reshape"):
                break
            sources = [source for source in node.inputs if source and _is_computed_float(source)]
            node = sources[0].producer if len(sources) == 1 else None
        return node is not None and self._is_trained_layer(node)

    def _is_trained_layer(self, node: Node) -> bool:
        return node.op in WEIGHTED_LAYER_OPS and any(
            value and self._has_trained_weights(value) for value in node.inputs[:2]
        )

    def _has_trained_weights(self, value: Value) -> bool:
        if value.const is None:
            return value.producer is not None and value.producer.op in DEQUANTIZE_OPS
        if value not in self._is_trained:
            weights = value.const.to_array().ravel()
            self._is_trained[value] = len(np.unique(weights[:: len(weights) // 1024 + 1])) >= _MIN_DISTINCT_WEIGHTS
        return self._is_trained[value]


def may_be_divisor(value: Value) -> bool:
    """Return whether the sign of a zero in `value` may decide the sign of an infinite quotient."""

    def divides_by(node: Node, operand: Value) -> bool:
        if node.op == "Pow":
            return _can_take_root(node)
        return node.op == "Reciprocal" or (node.op == "Div" and node.inputs[-1] is operand)

    return _is_computed_float(value) and _has_consumer(value, divides_by, lambda node: node.op in _ZERO_SIGN_OPS)


def _has_consumer(start: Value, is_match: Callable[[Node, Value], bool], is_traversed: Callable[[Node], bool]) -> bool:
    """Return whether a node satisfies `is_match` with `start`, or with a value downstream of `is_traversed` nodes."""
    worklist, visited = [start], {start}
    for value in worklist:
        for node in value.uses:
            if is_match(node, value):
                return True
            if is_traversed(node):
                worklist += (output for output in node.outputs if output not in visited)
                visited.update(node.outputs)
    return False


def _is_layer(node: Node, operand: Value) -> bool:
    return node.op in WEIGHTED_LAYER_OPS or node.op in _INTEGER_LAYER_OPS


def _can_take_root(power: Node) -> bool:
    exponent = power.inputs[-1]
    return not exponent or not exponent.const or not (exponent.const.to_array() >= 1).all()


def _is_computed_float(value: Value) -> bool:
    return value.const is None and (not value.dtype or value.dtype in DTYPE_CLASSES["floating"])
