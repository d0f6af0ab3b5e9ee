"""Types of tensors read from sequences. A sequence has no inferred type, so these rules inspect its producer."""

from onnx import TensorProto

from onnxgraft.model.dims import compute_min
from onnxgraft.model.graph import Node
from onnxgraft.ops.shapes.operands import (
    PartialShape,
    dtypes,
    get_dtype,
    get_elements,
    get_input,
    get_integers,
    get_optional_input,
    get_shape,
    normalize_axis,
    replace_dim,
    require_known,
    require_proven,
    shapes,
)
from onnxgraft.ops.shapes.operators.movement import concat_shapes

_TENSOR_INPUT = {"SplitToSequence": 0, "SequenceConstruct": 0, "SequenceInsert": 1}

dtypes("SequenceLength")(lambda node: TensorProto.INT64)
shapes("SequenceLength")(lambda node: ())


@dtypes("SequenceAt ConcatFromSequence")
def _infer_element_dtype(node: Node) -> int:
    sequence = get_input(node)
    for _ in range(16):
        producer = require_known(sequence.producer)
        if producer.op in _TENSOR_INPUT:
            return get_dtype(producer, _TENSOR_INPUT[producer.op])
        if producer.op == "SequenceEmpty":
            return int(producer.attrs.get("dtype", TensorProto.FLOAT))
        require_proven(producer.op in ("Identity", "SequenceErase", "Loop"))
        sequence = get_input(producer, sequence.index + 2 if producer.op == "Loop" else 0)
    return 0


@shapes("SequenceAt")
def _infer_sequence_at_shape(node: Node) -> PartialShape:
    producer = require_known(get_input(node).producer)
    if producer.op == "SequenceConstruct":
        return get_shape(producer, get_integers(node, 1)[0])
    require_proven(producer.op == "SplitToSequence" and all(type(attr) is int for attr in producer.attrs.values()))
    dims = get_shape(producer)
    axis = normalize_axis(producer.attrs.get("axis", 0), len(dims))
    keepdims = producer.attrs.get("keepdims", 1)
    if not get_optional_input(producer, 1):
        return replace_dim(dims, axis, 1) if keepdims else dims[:axis] + dims[axis + 1 :]
    require_proven(keepdims)  # runtimes disagree on whether it counts here
    sizes, (position,) = get_elements(producer, 1), get_elements(node, 1)
    if get_shape(producer, 1) and type(position) is int:
        return replace_dim(dims, axis, sizes[position])
    if get_shape(producer, 1) or sizes[0] is None or type(position) is not int or position < 0:
        return replace_dim(dims, axis, None)
    return replace_dim(dims, axis, compute_min(sizes[0], dims[axis] - sizes[0] * position))


@shapes("ConcatFromSequence")
def _infer_concat_from_sequence_shape(node: Node) -> PartialShape:
    producer = require_known(get_input(node).producer)
    require_proven(producer.op == "SequenceConstruct")
    parts = [get_shape(producer, index) for index in range(len(producer.inputs))]
    if not node.attrs.get("new_axis"):
        return concat_shapes(parts, node.attrs["axis"])
    axis = normalize_axis(node.attrs["axis"], len(parts[0]) + 1)
    return concat_shapes([(*part[:axis], 1, *part[axis:]) for part in parts], axis)
