"""Constant folding, within a budget for the growth of the model."""

import math
from collections.abc import Hashable, Mapping
from typing import cast

import numpy as np

from onnxgraft.catalogue.catalogue import Setting
from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.rewriting.editor import Editor
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES, FileTensor, Tensor
from onnxgraft.ops.evaluate import evaluate_node
from onnxgraft.ops.traits import DEQUANTIZE_OPS, has_constant_inputs

_DEFAULT_MAX_GROWTH = 16_384  # bytes that one fold may add, without the parameter `growth`
# All folds together may add this multiple of `growth`, plus this fraction of the weights.
_TOTAL_GROWTH_FACTOR, _TOTAL_GROWTH_FRACTION = 4, 0.05
_NEGLIGIBLE_BYTES = 256  # about the serialised size of the folded nodes
_MAX_SHARING_CONSUMERS = 64  # a constant with more consumers is not counted as freed
_MAX_REFOLDED_CONSUMERS = 8  # with more, what rules derive from a constant is kept for the other consumers
_MAX_KEY_ELEMENTS = 64

_MATMUL_OPS = ("MatMul", "Gemm")  # too expensive to repeat in each run, even if their operands stay in the model


class ConstantFolder(Pass):
    """Without its capability, it folds only the nodes that rules have built."""

    is_always_scheduled = True

    def __init__(self, editor: Editor, flag: str, parameters: Mapping[str, Setting]) -> None:
        super().__init__(editor, flag, parameters)
        self._max_growth = float(cast(float, parameters.get("growth", _DEFAULT_MAX_GROWTH)))
        self._failed_nodes: set[Node] = set()
        self._shared_results: dict[Hashable, list[Value]] = {}
        self._shared_values: set[Value] = set()  # those in `_shared_results`
        self._max_total_bytes = math.inf  # of all constants; set by the first fold that adds to them
        self._counted_bytes = self._added_bytes = 0  # the total at the last count, and what folds have added since

    def can_change(self, node: Node) -> bool:
        return bool(node.rule) or super().can_change(node)

    def visit(self, node: Node) -> int:
        if not self.flag and not node.rule:
            return 0
        if node in self.editor.budget_exempt_nodes and has_constant_inputs(node):
            return self._fold_budget_exempt(node)
        tensors = _materialize_content(node) or self._evaluate(node)
        if not tensors or not node.graph:
            return 0
        pairs = [(old, Value(const=tensor)) for old, tensor in zip(node.outputs, tensors, strict=True) if old.used]
        self.editor.substitute(node.graph, pairs)
        return bool(pairs)

    def _fold_budget_exempt(self, node: Node) -> int:
        """Fold `node` without a budget. Many sites with the same weights get the same constants, as CSE runs later."""
        self.editor.budget_exempt_nodes.discard(node)
        key = (node.op, repr(node.attrs), *map(_identify_constant, node.inputs))
        if (results := self._shared_results.get(key)) is None:
            tensors = evaluate_node(node, self.context.model.opsets) or ()
            results = [Value(const=_release_operands(node, tensor)) for tensor in tensors]
            if any(map(self._is_widely_shared, node.inputs)):
                self._shared_results[key] = results
                self._shared_values.update(results)
        if not results or not node.graph:
            return 0
        self.editor.substitute(node.graph, [pair for pair in zip(node.outputs, results, strict=True) if pair[0].used])
        return 1

    def _is_widely_shared(self, value: Value | None) -> bool:
        if value is None or value.const is None or value in self._shared_values:
            return value in self._shared_values
        return value.const.size > _MAX_KEY_ELEMENTS and len(value.uses) > _MAX_REFOLDED_CONSUMERS

    def is_nonlocal(self, node: Node) -> bool:
        return node.outputs[0].content is not None or has_constant_inputs(node)

    def _evaluate(self, node: Node) -> list[Tensor] | None:
        if not has_constant_inputs(node) or node.op in DEQUANTIZE_OPS or node in self._failed_nodes:
            return None
        if not self._is_within_budget(node, _estimate_result_bytes(node)):
            return None
        if node.op == "MatMul" and self.context.sensitivity.find_affected_node(node.outputs, [node], []):
            return None  # the only operator whose folded result rounds differently from the runtime's
        tensors = evaluate_node(node, self.context.model.opsets)
        byte_count = sum(tensor.nbytes for tensor in tensors or ())
        if tensors is None or not self._is_within_budget(node, byte_count):
            self._failed_nodes.add(node)
            return None
        if byte_count > _NEGLIGIBLE_BYTES:
            growth = max(0, _compute_growth(node, byte_count))
            self._added_bytes += growth
            self._max_total_bytes += growth if _is_small_matmul(node, byte_count) else 0
        return tensors

    def _is_within_budget(self, node: Node, byte_count: int) -> bool:
        if byte_count <= min(_NEGLIGIBLE_BYTES, self._max_growth) or _is_small_matmul(node, byte_count):
            return True
        growth = _compute_growth(node, byte_count)
        return growth <= self._max_growth and (growth <= _NEGLIGIBLE_BYTES or self._is_within_total_budget(growth))

    def _is_within_total_budget(self, growth: int) -> bool:
        """Recount the constants before rejecting `growth`, since many results are folded further or merged."""
        if self._max_total_bytes == math.inf:
            self._count_constant_bytes()
            allowance = _TOTAL_GROWTH_FACTOR * self._max_growth
            self._max_total_bytes = self._counted_bytes * (1 + _TOTAL_GROWTH_FRACTION) + allowance
        elif self._added_bytes and self._counted_bytes + self._added_bytes + growth > self._max_total_bytes:
            self._count_constant_bytes()
        return self._counted_bytes + self._added_bytes + growth <= self._max_total_bytes

    def _count_constant_bytes(self) -> None:
        model = self.context.model
        values = {value for node in model.iter_nodes() for value in node.inputs}
        values.update(value for graph in model.iter_graphs() for value in graph.outputs)
        self._counted_bytes = sum(value.const.nbytes for value in values if value and value.const)
        self._added_bytes = 0


def _release_operands(node: Node, result: Tensor) -> Tensor:
    """Compute `result` now if `node` narrows a derived tensor, which a lazy result would keep in memory."""
    source = node.inputs[0].const if node.op == "Cast" and node.inputs[0] else None
    is_narrowing = source is not None and not isinstance(source, FileTensor) and result.nbytes < source.nbytes
    return Tensor.from_array(result.to_array()) if is_narrowing else result


def _identify_constant(value: Value | None) -> Hashable:
    """Identify a small constant by its contents, and a large one by identity."""
    tensor = value.const if value else None
    return (
        (tensor.dtype, tensor.shape, bytes(tensor.to_raw_bytes()))
        if tensor and tensor.size <= _MAX_KEY_ELEMENTS
        else tensor
    )


def _materialize_content(node: Node) -> list[Tensor] | None:
    """Return the result of shape arithmetic that is constant although the inputs of `node` are not."""
    value = node.outputs[0]
    if value.content is None or len(node.outputs) > 1 or not all(type(element) is int for element in value.content):
        return None
    return [Tensor.from_array(np.array(value.content, NUMPY_TYPES[value.dtype]).reshape(value.shape))]  # type: ignore[arg-type]


def _is_small_matmul(node: Node, byte_count: int) -> bool:
    """Whether `node` is a matrix multiplication whose result, of `byte_count`, is no larger than an operand."""
    return node.op in _MATMUL_OPS and any(
        value and value.const and byte_count <= value.const.nbytes for value in node.inputs
    )


def _compute_growth(node: Node, byte_count: int) -> int:
    return byte_count - sum(_estimate_freed_bytes(value, node) for value in set(node.inputs))


def _estimate_result_bytes(node: Node) -> int:
    """Count the outputs of `node` whose dtype and rank are known, with symbolic dimensions as 1."""
    types = ((value.dtype, value.shape) for value in node.outputs if value.dtype and value.shape is not None)
    return sum(
        NUMPY_TYPES[dtype].itemsize * math.prod(dim for dim in shape if isinstance(dim, int)) for dtype, shape in types
    )


def _estimate_freed_bytes(value: Value | None, node: Node) -> int:
    """Return the bytes of `value` that folding `node` frees, net of the results of its other foldable consumers."""
    if not value or not value.const or value.exported or len(value.uses) > _MAX_SHARING_CONSUMERS:
        return 0
    other_consumers = [consumer for consumer in value.uses if consumer is not node]
    if not all(has_constant_inputs(consumer) and consumer.op not in DEQUANTIZE_OPS for consumer in other_consumers):
        return 0
    return max(0, value.const.nbytes - sum(map(_estimate_result_bytes, other_consumers)))
