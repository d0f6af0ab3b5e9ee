"""Stores an embedding table once if the model also holds its transpose, as exporters write tied weights."""

import numpy as np

from onnxgraft.engine.passes.base import Pass
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import PACKED_BITS, Tensor

_MIN_BYTES = 16_384  # constant folding would undo the change to a table up to this size
_PROBED_ELEMENTS = 8


class WeightTier(Pass):
    """The matrix of the MatMul is the one that stays, since kernels and quantisers need it to be a constant."""

    def prepare(self) -> int:
        main_graph = self.context.model.graph
        nodes = [node for graph in main_graph.walk() for node in graph.nodes]
        matrices = list(dict.fromkeys(value for node in nodes for value in node.inputs if _is_large_matrix(value)))
        tables = [matrix for matrix in matrices if matrix and all(node.op == "Gather" for node in matrix.uses)]
        change_count = 0
        for table in tables:
            others = (matrix for matrix in matrices if matrix and matrix not in tables)
            is_replaceable = not table.exported and all(map(self.can_change, table.uses))
            if is_replaceable and (source := next((m for m in others if _is_transpose(table, m)), None)):
                node = main_graph.add(Node("Transpose", [source], {"perm": (1, 0)}, [Value(table.name)]))
                main_graph.replace(table, node.outputs[0])
                change_count += 1
        if change_count:
            main_graph.sort()
        return change_count


def _is_large_matrix(value: Value | None) -> bool:
    tensor = value.const if value else None
    if tensor is None or len(tensor.shape) != 2 or tensor.dtype in PACKED_BITS:
        return False
    return tensor.nbytes > _MIN_BYTES and tensor.nbytes // tensor.size <= 4


def _is_transpose(table: Value, matrix: Value) -> bool:
    """Whether the constant `table` is the transpose of `matrix`, bit for bit. Most pairs fail on a few elements."""
    left, right = table.const, matrix.const
    if not left or not right or (left.dtype, left.shape) != (right.dtype, right.shape[::-1]):
        return False
    item_size, read_left, read_right = left.nbytes // left.size, left.make_reader(), right.make_reader()
    for column in range(min(_PROBED_ELEMENTS, left.shape[1])):
        if read_left(column * item_size, item_size) != read_right(column * right.shape[1] * item_size, item_size):
            return False
    return np.array_equal(_view_bits(left), _view_bits(right).T)


def _view_bits(tensor: Tensor) -> np.ndarray:
    array = tensor.to_array()
    return array.view(f"u{array.itemsize}")
