"""Makes static input axes symbolic, and repairs the nodes into whose operands an export baked the old dimensions.

The graph is typed at the old dimensions, and then again, node by node, at the new ones. A repair for a batch is a
hypothesis that `rows.py` tests. For another dimension there is no reference, so only unambiguous repairs are made.
"""

import math
from collections.abc import Callable, Sequence
from copy import copy
from typing import Any

import numpy as np
import onnx

from onnxgraft.catalogue.targets import Target
from onnxgraft.editing.resizing.changes import DimChange
from onnxgraft.editing.resizing.reshapes import ReshapeTracker
from onnxgraft.engine import Builder, canonicalize, collect_new_nodes, finalize_model
from onnxgraft.equivalence.segments.cutting import find_ancestors
from onnxgraft.errors import NotEquivalentError
from onnxgraft.model.dims import Dim, create_symbol, list_leaves
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.inline import inline_functions
from onnxgraft.ops.shapes import get_content, infer_graph_inputs, infer_node
from onnxgraft.ops.shapes.operands import (
    INTEGER_RANGES,
    Shape,
    get_integers,
    get_optional_input,
    has_unknowns,
    require_known,
    require_proven,
    require_static,
)
from onnxgraft.ops.shapes.operators.movement import OPEN_ENDS, get_slice_ranges
from onnxgraft.ops.traits import BROADCASTING_OPS, MATMUL_OPS, RECURRENT_OPS
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

REPAIR_RULE = "edit/shape"  # recorded on the new nodes
_BATCH_MAJOR_OPS = [  # their activations, masks and caches all start with the batch
    *("Attention", "RotaryEmbedding", "GatherElements", "GridSample"),
    *(f"com.microsoft.{op}" for op in ("Attention", "MultiHeadAttention", "GroupQueryAttention", "RotaryEmbedding")),
]
_UNIFORMITY_PRESERVING_OPS = BROADCASTING_OPS | {"Cast", "Not", "Neg", "Identity"}


class RepairError(NotEquivalentError):
    """`node` prevents a change of dimensions."""

    def __init__(self, node: Node, cause: str) -> None:
        name = (node.proto and node.proto.name) or next((value.name for value in node.outputs), "")
        super().__init__(f"{node.base_op} '{name}' {cause}")


def make_axes_symbolic(model: Model, changes: Sequence[DimChange], can_transpose: bool = False) -> int:
    """Apply `changes`, which are one batch or all not batches, to `model`. Return the number of repaired nodes.

    With `can_transpose`, a Reshape may stand for a Transpose of a batch of 1, as optimisers write it.
    """
    inline_functions(model)
    repairer = _Repairer(model, changes, can_transpose)
    repairer.run()
    return len(repairer.repaired_nodes)


class _Repairer:
    def __init__(self, model: Model, changes: Sequence[DimChange], can_transpose: bool) -> None:
        self._model, self._changes, self._can_transpose = model, changes, can_transpose
        self._context = canonicalize(model, Target("portable"))
        values = [value for graph in model.graph.walk() for value in graph.inputs]
        values += [value for node in model.iter_nodes() for value in node.outputs]
        self._old_shapes = {value: value.shape for value in values}
        self._symbols = {change.name: create_symbol(change.name, 1) for change in changes}
        self._batch = (changes[0].old_value, self._symbols[changes[0].name]) if changes[0].is_batch else None
        self._reshapes = ReshapeTracker(self._is_changed, self._batch)
        self._new_dims: dict[tuple[int, Dim], Dim] = {}  # the first one, by axis and old dimension
        self._changed_leaves = {leaf for symbol in self._symbols.values() for leaf in list_leaves(symbol)}
        self._dim_sources = Node("", [], {}, [])  # its inputs are the tensors from which the builder can read those
        self.repaired_nodes: set[Node] = set()
        self._repairs: dict[str, Callable[[Node], Shape | None]] = {
            **dict.fromkeys((*BROADCASTING_OPS, *MATMUL_OPS, "Concat"), self._repair_operands),
            **dict.fromkeys(RECURRENT_OPS, self._repair_initial_states),
            **dict.fromkeys(("Gather", "GatherND", "ScatterND"), self._repair_row_indices),
            **dict.fromkeys(("AveragePool", "MaxPool"), self._repair_pool),
            **dict.fromkeys(_BATCH_MAJOR_OPS, self._repair_batch_major_operands),
            "Reshape": self._repair_reshape,
            "Squeeze": self._repair_squeeze,
            "Expand": self._repair_expand,
            "Slice": self._repair_slice,
            "Resize": self._repair_resize,
            "ReduceSum": self._reject_baked_mean,
        }

    def run(self) -> None:
        graph = self._model.graph
        inputs = {value.name: value for value in graph.inputs}
        for change in self._changes:
            for name, axis in change.axes:
                value, shape = inputs[name], require_known(inputs[name].shape)
                value.shape = (*shape[:axis], self._symbols[change.name], *shape[axis + 1 :])
                value.declared = copy(require_known(value.declared))
                value.declared.type.tensor_type.shape.dim[axis].dim_param = change.name
        self._record_dims(graph.inputs)
        self._repair_graph(graph)
        finalize_model(self._context)

    def _repair_graph(self, graph: Graph) -> None:
        for node in graph.sort():
            for subgraph in node.list_subgraphs():
                for value in subgraph.inputs:
                    value.shape = None
                    value.declared = value.declared and self._declare_shape(value.declared, None)
                infer_graph_inputs(subgraph)
                self._repair_graph(subgraph)
            self._context.graph = graph
            self._repair_node(node)
        graph.output_infos = [
            self._declare_shape(info, value.shape)
            for info, value in zip(graph.output_infos, graph.outputs, strict=True)
        ]
        live_nodes = find_ancestors(graph.outputs, ())[0]
        for node in [node for node in graph.nodes if node not in live_nodes]:
            graph.remove(node)

    def _repair_node(self, node: Node) -> None:
        self._infer(node)
        is_affected = any(self._is_changed(dim) for value in node.inputs if value for dim in value.shape or ())
        if is_affected and (repair := self._repairs.get(node.op)):
            try:
                shape = repair(node)
            except EVALUATION_ERRORS:  # a shape is unknown, so verification decides
                shape = None
            if node in self.repaired_nodes:
                self._infer(node)
                node.outputs[0].shape = shape or node.outputs[0].shape
        self._record_dims(node.outputs)

    def _record_dims(self, values: Sequence[Value]) -> None:
        for value in values:
            for axis, (old, new) in enumerate(zip(self._old_shapes[value] or (), value.shape or (), strict=False)):
                if isinstance(old, int) and not self._batch:  # what inference no longer knows has changed too
                    self._changed_leaves.update(leaf for leaf in list_leaves(new) if leaf.kind == "unknown")
                if self._is_changed(new) and (axis, old) not in self._new_dims and not self._context.graph.owner:
                    self._new_dims[axis, old] = new
                    self._dim_sources.inputs.append(value)

    def _infer(self, node: Node) -> None:
        for value in node.outputs:
            value.shape = value.content = value.declared = None
        infer_node(node, self._model.opsets)

    def _is_changed(self, dim: Dim) -> bool:
        return not self._changed_leaves.isdisjoint(list_leaves(dim))

    def _get_shapes(self, value: Value | None) -> tuple[Shape, Shape]:
        """Return the old and the new shape of `value`."""
        value = require_known(value)
        return require_known(self._old_shapes.get(value, value.shape)), require_known(value.shape)

    def _declare_shape(self, info: onnx.ValueInfoProto, shape: Shape | None) -> onnx.ValueInfoProto:
        """Return a copy of `info` without the static dimensions that the new `shape` does not prove."""
        info = copy(info)
        dims = info.type.tensor_type.shape.dim
        for axis, declared in enumerate(dims):
            dim = shape[axis] if shape is not None and len(shape) == len(dims) else None
            if dim is not None and self._is_changed(dim) and not has_unknowns(dim):
                declared.dim_param = str(dim)
            elif declared.HasField("dim_value") and declared.dim_value != dim:
                declared.ClearField("dim_value")
        return info

    def _build(self, node: Node, op: str, *operands: Any, **attrs: Any) -> Value:
        return Builder(self._context, [node]).build_node(op, operands, attrs).outputs[0]

    def _set_input(self, node: Node, index: int, operand: Any) -> None:
        """Replace input `index` of `node` by `operand`, a new value or a tuple of dimensions."""
        old_value = get_optional_input(node, index)
        value = Builder(self._context, [node, self._dim_sources]).build_value(
            operand, old_value.dtype if old_value else 0
        )
        if old_value and not value.const:
            old_shape = self._old_shapes.get(old_value, old_value.shape)
            self._old_shapes[value] = old_shape and (1,) * (len(value.shape or ()) - len(old_shape)) + old_shape
        for new_node in collect_new_nodes([value]):
            new_node.rule, new_node.order = REPAIR_RULE, node.order
            self._context.graph.add(new_node)
        node.set_inputs([*node.inputs[:index], value, *node.inputs[index + 1 :]])
        self.repaired_nodes.add(node)

    def _repair_reshape(self, node: Node) -> Shape | None:
        target = require_known(get_content(require_known(node.inputs[1])))
        source, result = self._get_shapes(node.inputs[0])[1], require_known(node.outputs[0].shape)
        if any(map(self._is_changed, target)) and (-1 in target or math.prod(result) == math.prod(source)):
            return None
        return self._retarget(node, is_flexible=-1 in target or 0 in target)

    def _repair_squeeze(self, node: Node) -> Shape | None:
        """Turn a Squeeze of the batch axis into a Reshape that merges it with a neighbour."""
        source, axes = self._get_shapes(node.inputs[0])[1], get_optional_input(node, 1)
        squeezed = [source[axis] for axis in get_integers(node, 1)] if axes else source
        if not self._batch or self._batch[0] > 1 or self._batch[1] not in squeezed:
            return None
        node.outputs[0].shape = None
        shape = self._retarget(node, is_flexible=False)
        node.op = node.op.replace("Squeeze", "Reshape")
        return shape

    def _retarget(self, node: Node, is_flexible: bool) -> Shape | None:
        """Give `node` the Reshape target that keeps each changed dimension on its axis."""
        old_source, source = self._get_shapes(node.inputs[0])
        old_result = require_known(self._old_shapes[node.outputs[0]])
        try:
            shape = self._reshapes.compute_shape(old_source, source, old_result)
        except EVALUATION_ERRORS:
            if is_flexible:
                return None
            raise RepairError(node, f"splits the changed dimension: {list(old_source)} to {list(old_result)}") from None
        if self._can_transpose and self._find_batch_axis(source) is not None and 1 in old_result:
            shape = shape if self._find_batch_axis(shape) is not None else self._transpose_batch(node, old_result)
        if shape != node.outputs[0].shape and node.op != "Transpose":
            target = [
                0 if not isinstance(dim, int) and source[i : i + 1] == (dim,) else dim for i, dim in enumerate(shape)
            ]
            if symbolic_axes := [axis for axis, dim in enumerate(target) if not isinstance(dim, int)]:
                target[symbolic_axes[-1]] = -1
            self._set_input(node, 1, tuple(target))
            node.attrs.pop("allowzero", None)
        return shape

    def _transpose_batch(self, node: Node, old_result: Shape) -> Shape:
        """Turn the Reshape `node` into a Transpose that puts the batch on the first axis of length 1 of its result."""
        value, axis = require_known(node.inputs[0]), old_result.index(1)
        source = require_known(value.shape)
        source_axis = require_known(self._find_batch_axis(source))
        others = (*old_result[:axis], *old_result[axis + 1 :])
        if source_axis:
            value = self._build(node, "Transpose", value, perm=_move_axis(len(source), source_axis, 0))
        self._set_input(node, 0, self._build(node, "Reshape", value, (0, *others)))
        node.op, node.attrs = "Transpose", {"perm": _move_axis(len(old_result), 0, axis)}
        node.set_inputs(node.inputs[:1])
        return (*others[:axis], source[source_axis], *others[axis:])

    def _find_batch_axis(self, shape: Shape) -> int | None:
        """Return the axis of `shape` that is the batch alone, if the batch was 1."""
        return shape.index(self._batch[1]) if self._batch and self._batch[0] == 1 and self._batch[1] in shape else None

    def _align_batch_axes(self, node: Node) -> None:
        """Move each operand's batch to one axis. At a batch of 1, broadcasting made the axis irrelevant."""
        old_result = require_known(self._old_shapes[node.outputs[0]])
        rank, shapes = len(old_result), [self._get_shapes(value)[1] for value in node.inputs]
        axes = {index: axis for index, shape in enumerate(shapes) if (axis := self._find_batch_axis(shape)) is not None}
        target_axis = min((axis for index, axis in axes.items() if len(shapes[index]) == rank), default=0)
        for index, axis in axes.items() if old_result[target_axis] == 1 else ():
            value, missing_count = node.inputs[index], rank - len(shapes[index])
            batch_axis = axis + missing_count
            if batch_axis == target_axis:
                continue
            if axis == target_axis == 0:
                value = self._build(node, "Unsqueeze", value, tuple(range(1, missing_count + 1)))
            else:
                value = self._build(node, "Unsqueeze", value, tuple(range(missing_count))) if missing_count else value
                swap = {batch_axis: target_axis, target_axis: batch_axis}
                value = self._build(node, "Transpose", value, perm=tuple(swap.get(i, i) for i in range(rank)))
            self._set_input(node, index, value)

    def _repair_batch_major_operands(self, node: Node) -> None:
        old_shape, shape = self._get_shapes(node.inputs[0])
        for index, value in enumerate(node.inputs if self._batch and self._is_changed(shape[0]) else ()):
            if value and value.shape and value.shape[0] == old_shape[0]:
                self._fit_operand(node, index, -len(value.shape), shape[0], can_broadcast=False)

    def _repair_expand(self, node: Node) -> None:
        old_shape, shape = self._get_shapes(node.inputs[0])
        target = list(old_target := require_known(get_content(require_known(node.inputs[1]))))
        for axis in range(-min(len(shape), len(target)), 0):
            if self._is_changed(shape[axis]) and target[axis] == old_shape[axis]:
                target[axis] = 1
        if tuple(target) != old_target:
            self._set_input(node, 1, tuple(target))

    def _repair_slice(self, node: Node) -> None:
        old_shape, shape = self._get_shapes(node.inputs[0])
        ends, is_repaired = [], False
        for axis, start, end, step in get_slice_ranges(node):
            if self._is_changed(shape[axis]) and isinstance(end, int) and 0 <= end < OPEN_ENDS[0]:
                old_length = old_shape[axis]
                reaches_end = isinstance(old_length, int) and end >= old_length
                if reaches_end and (start, step) == (0, 1):
                    end, is_repaired = INTEGER_RANGES[require_known(node.inputs[2]).dtype][1], True
                elif reaches_end or self._batch:
                    raise RepairError(node, f"takes the fixed range {start}:{end} of the changed dimension")
            ends.append(end)
        if is_repaired:
            self._set_input(node, 2, tuple(map(require_known, ends)))

    def _repair_resize(self, node: Node) -> None:
        """A constant in `sizes` follows the input's own dimension, or that of an earlier tensor, if it was equal."""
        old_shape, shape = self._get_shapes(node.inputs[0])
        old_sizes = require_known(get_content(require_known(get_optional_input(node, 3))))
        sizes = list(old_sizes)
        for index, axis in enumerate(node.attrs.get("axes") or range(len(shape))):
            if self._is_changed(shape[axis]) and sizes[index] == old_shape[axis]:
                sizes[index] = shape[axis]
            elif self._is_changed(shape[axis]):
                sizes[index] = self._new_dims.get((axis % len(shape), sizes[index]), sizes[index])
                if isinstance(sizes[index], int) and sizes[index] % old_shape[axis] == 0:
                    raise RepairError(node, f"has the size {sizes[index]}, which may be fixed or a multiple")
        if tuple(sizes) != old_sizes:
            self._set_input(node, 3, tuple(sizes))

    def _repair_pool(self, node: Node) -> None:
        """A window over the whole image is how a global pool is exported at a static shape."""
        is_global = node.attrs.get("kernel_shape") == self._get_shapes(node.inputs[0])[0][2:]
        is_global &= set(require_known(self._old_shapes[node.outputs[0]])[2:]) == {1} and len(node.outputs) == 1
        if is_global and not self._batch and not any(node.attrs.get("pads", ())):
            node.op, node.attrs = f"Global{node.op}", {}
            self.repaired_nodes.add(node)

    def _reject_baked_mean(self, node: Node) -> None:
        old_shape, shape = self._get_shapes(node.inputs[0])
        old_result, result = self._get_shapes(node.outputs[0])
        count = math.prod(old_shape) // math.prod(old_result)
        if self._batch or not isinstance(count, int) or not self._is_changed(math.prod(shape) // math.prod(result)):
            return
        for consumer in node.outputs[0].uses:
            scalars = [v.const.to_array().item() for v in consumer.inputs if v and v.const and v.const.size == 1]
            if consumer.op in ("Div", "Mul") and np.isclose([[count], [1 / count]], scalars, 1e-3, 0).any():
                raise RepairError(consumer, f"divides a sum over the changed dimension by the constant {count}")

    def _repair_operands(self, node: Node) -> None:
        """Fit each operand that has the old dimension on an axis where another has the new one."""
        if node.op in BROADCASTING_OPS and self._batch:
            self._align_batch_axes(node)
        shapes = [self._get_shapes(value) for value in node.inputs]
        rank, is_concat = max(len(shape) for _, shape in shapes), node.op == "Concat"
        for axis in range(-rank, -2 if node.op in MATMUL_OPS else 0):
            dims = {index: (old[axis], new[axis]) for index, (old, new) in enumerate(shapes) if len(new) >= -axis}
            changed = next((pair for pair in dims.values() if self._is_changed(pair[1])), None)
            if changed is None or (is_concat and (node.attrs["axis"] - axis) % rank == 0):
                continue
            for index, (_, dim) in dims.items():
                if dim == changed[0] and (is_concat or dim != 1):
                    self._fit_operand(node, index, axis, changed[1], can_broadcast=not is_concat)

    def _repair_initial_states(self, node: Node) -> None:
        batch_axis = 0 if node.attrs.get("layout") else 1
        batch_dim = self._get_shapes(node.inputs[0])[1][batch_axis]
        for index, axis in (4, 0), (5, batch_axis), (6, batch_axis):
            if (value := get_optional_input(node, index)) and self._is_changed(batch_dim):
                shape = self._get_shapes(value)[1]
                if not self._is_changed(shape[axis]):
                    self._fit_operand(node, index, axis - len(shape), batch_dim, can_broadcast=False)
        if not self._batch and (lengths := get_optional_input(node, 4)) and lengths.const:
            raise RepairError(node, "has constant sequence lengths")

    def _fit_operand(self, node: Node, index: int, axis: int, dim: Dim, can_broadcast: bool) -> None:
        """Repeat the first row of input `index` of `node` along the negative `axis`, to the length `dim`."""
        value = require_known(node.inputs[index])
        shape = require_known(value.shape)
        if not self._batch and not _is_uniform(value, axis):
            raise RepairError(node, f"needs '{value.name}' of shape {list(shape)}, which holds data for the old length")
        row_length = shape[axis] // self._batch[0] if self._batch else 1
        if row_length != shape[axis]:
            value = self._build(node, "Slice", value, (0,), (row_length,), (len(shape) + axis,))
        repeats: list[Dim] = [1] * len(shape)
        repeats[axis] = dim // row_length
        if row_length != 1 or not can_broadcast:
            value = self._build(node, "Expand" if row_length == 1 else "Tile", value, tuple(repeats))
        self._set_input(node, index, value)

    def _repair_row_indices(self, node: Node) -> None:
        """Add each row's offset to indices that select along the batch, in place of a folded `arange(batch)`."""
        if not self._batch or node.attrs.get("batch_dims"):
            return
        (old_size, batch), indices = self._batch, require_known(node.inputs[1])
        data_dim = self._get_shapes(node.inputs[0])[1][node.attrs.get("axis", 0)]
        old_shape, shape = self._get_shapes(indices)
        has_rows = len(shape) > (node.op != "Gather") and old_shape[0] == old_size
        if not (has_rows and self._is_changed(data_dim)) or self._is_computed_from_batch(indices):
            return
        if old_size > 1:
            require_proven(shape[0] == old_size)
            indices = self._build(node, "Slice", indices, (0,), (1,), (0,))
        coordinate_count = 1 if node.op == "Gather" else require_static(shape[-1:])[0]
        strides = (data_dim // batch,) + (0,) * (coordinate_count - 1)
        rows = self._build(node, "Reshape", self._build(node, "Range", 0, batch, 1), (-1,) + (1,) * (len(shape) - 1))
        offsets = self._build(node, "Mul", rows, strides)
        if indices.dtype != offsets.dtype:
            offsets = self._build(node, "Cast", offsets, to=indices.dtype)
        self._set_input(node, 1, self._build(node, "Add", indices, offsets))

    def _is_computed_from_batch(self, indices: Value) -> bool:
        """Whether the integer arithmetic that computes `indices` includes a Range over the batch."""
        worklist = [indices]
        for value in worklist:
            if (node := value.producer) and node.op == "Range" and any(map(self._is_changed, value.shape or ())):
                return True
            operands = node.inputs if node and node.op != "Shape" else ()
            worklist += (v for v in operands if v and v.dtype in INTEGER_RANGES and v not in worklist)
        return False


def _move_axis(rank: int, source: int, destination: int) -> tuple[int, ...]:
    """Return the permutation of `rank` axes that moves the axis `source` to `destination`."""
    others = [axis for axis in range(rank) if axis != source]
    return (*others[:destination], source, *others[destination:])


def _is_uniform(value: Value, axis: int) -> bool:
    """Whether `value` is proven not to vary along the negative `axis`."""
    if value.shape is not None and (len(value.shape) < -axis or value.shape[axis] == 1):
        return True
    if value.const:
        array = value.const.to_array()
        return bool((array == np.take(array, [0], axis)).all())
    if (node := value.producer) is None:
        return False
    operands = node.inputs if node.op in _UNIFORMITY_PRESERVING_OPS else node.inputs[: node.op in ("Expand", "Slice")]
    return node.op == "ConstantOfShape" or (bool(operands) and all(v and _is_uniform(v, axis) for v in operands))
