"""Detects runs that leave the numeric range in which `rounding` and `lossy` rules guarantee their accuracy."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from onnxgraft.equivalence.compare import HALF_MASK_MAGNITUDE, compute_rms, is_float
from onnxgraft.fuzzer.operator_traits import ATTENTION_KERNELS, MATMUL_OPS, RECURRENT_OPS
from onnxgraft.fuzzer.oracle.tracing import Values
from onnxgraft.model.protos import iter_nested
from onnxgraft.model.tensor import Array
from onnxgraft.ops.traits import ACCUMULATING_OPS

_MIN_INPUT_TERM = 1e-6  # a recurrent kernel's activations round a smaller argument to 0, or nearly


def is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.itemsize > 1 and (value.dtype.kind == "f" or is_float(value.dtype))


def estimate_input_term(node: onnx.NodeProto, values: Values) -> float:
    """Return the typical magnitude of an input times a weight in the recurrent `node`."""
    return compute_rms(values[node.input[0]]) * compute_rms(values[node.input[1]])


class OverflowAnalysis:
    """One run of the original `graph` on `feeds`, with its intermediate values in `traced`."""

    def __init__(self, graph: onnx.GraphProto, feeds: Values, traced: Values, has_attention: bool) -> None:
        self._nodes, self.has_attention = graph.node, has_attention
        self._values = (
            {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer} | feeds | traced
        )
        constants = map(onnx.numpy_helper.to_array, iter_nested(graph, onnx.TensorProto))
        self.sources = [array for array in (*feeds.values(), *constants) if is_float_array(array)]

    def _get_float_arrays(self, names: Iterable[str]) -> list[Array]:
        return [self._values[name] for name in names if is_float_array(self._values.get(name))]

    def has_overflow(self) -> bool:
        """Return whether a node overflows.

        A mask may reach -inf. Propagating an infinite operand counts only in a matrix multiplication. Attention scores
        may overflow where a Where masks them.
        """
        accepts_masks = self.has_attention or any(node.op_type == "Where" for node in self._nodes)
        is_masked = accepts_masks and any((array < -HALF_MASK_MAGNITUDE).any() for array in self.sources)
        if self._has_finite_selected_scores():
            return False
        for node in self._nodes:
            has_infinite_input = not node.input or any(
                np.isinf(array).any() for array in self._get_float_arrays(node.input)
            )
            is_exempt = self._find_propagated_infinities(node) if has_infinite_input else False
            may_be_masked = (
                is_masked
                and (has_infinite_input or node.op_type not in ACCUMULATING_OPS)
                and self._find_masked_elements(node)
            )
            results = self._get_float_arrays(node.output)
            if any((np.isinf(array) & ~(is_exempt | (may_be_masked & (array < 0)))).any() for array in results):
                return True
        operands = self._iter_matmul_operands() if self.has_attention else ()
        return any((np.isfinite(array) & (np.abs(array) > limit)).any() for array, limit in operands)

    def _find_propagated_infinities(self, node: onnx.NodeProto) -> Array | bool:
        """Return where an infinity in the output of `node` may come from one in its inputs."""
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            return reduce(np.logical_or, map(np.isinf, self._get_float_arrays(node.input)), np.array(False))
        return node.op_type not in ACCUMULATING_OPS

    def _has_finite_selected_scores(self) -> bool:
        """Return whether a Where feeds every Softmax, no NaN or +inf score passes it, and the result is finite."""
        selected = {node.output[0] for node in self._nodes if node.op_type == "Where"}
        scores = [node.input[0] for node in self._nodes if node.op_type == "Softmax"]
        results = self._get_float_arrays(name for node in self._nodes[-1:] for name in node.output)
        return (
            bool(scores)
            and selected.issuperset(scores)
            and all((array < np.inf).all() for array in self._get_float_arrays(scores))
            and all(np.isfinite(array).all() for array in results)
        )

    def _find_masked_elements(self, node: onnx.NodeProto) -> Array | bool:
        """Return where the output of `node` may come from a mask.

        A score that is scaled to -inf or divided by 0 has overflowed.
        """
        if node.op_type not in ("Mul", "Div"):
            return True
        operands = self._get_float_arrays(node.input)
        if node.op_type == "Div" and not all(divisor.all() for divisor in operands[1:]):
            return False
        return reduce(np.logical_or, (array < -HALF_MASK_MAGNITUDE for array in operands), np.array(False))

    def _iter_matmul_operands(self) -> Iterator[tuple[Array, float]]:
        """Yield the operands of attention kernels and MatMuls in float64.

        Each comes with the magnitude above which the scores or partial sums inside its node may overflow.
        """
        for node in self._nodes:
            is_kernel = node.op_type in ATTENTION_KERNELS
            for array in self._get_float_arrays(node.input[:3] if is_kernel or node.op_type in MATMUL_OPS else ()):
                max_value = float(ml_dtypes.finfo(array.dtype).max)
                yield array.astype(np.float64), max_value**0.5 if is_kernel else max_value / 2

    def has_underflow(self) -> bool:
        """Return whether a node consumes a multiplication result in which every element underflowed."""
        recurrent_nodes = (node for node in self._nodes if node.op_type in RECURRENT_OPS)
        if any(0 < estimate_input_term(node, self._values) < _MIN_INPUT_TERM for node in recurrent_nodes):
            return True
        consumed = {name for node in self._nodes for name in node.input}
        multiplications = (
            node for node in self._nodes if node.op_type in ("Mul", *ACCUMULATING_OPS) and node.output[0] in consumed
        )
        return any(
            np.abs(array.astype(np.float64)).max(initial=0) < float(ml_dtypes.finfo(array.dtype).tiny)
            for node in multiplications
            if all(operand.any() for operand in self._get_float_arrays(node.input))
            for array in self._get_float_arrays(node.output[:1])
        )

    def is_nan_unspecified(self) -> bool:
        """Return whether a NaN output is unspecified: it may come from a non-finite constant, a fully masked row, or a
        row whose exponentials all underflow.
        """
        exponentials = self._get_float_arrays(node.output[0] for node in self._nodes if node.op_type == "Exp")
        return (
            not all(np.isfinite(array).all() for array in self.sources)
            or any((array == -np.inf).any() for array in self._get_float_arrays(self._values))
            or not all(array.all() for array in exponentials)
        )
