import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, defs

from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.ops.opsets import (
    NEWEST_OPSET,
    InexactError,
    convert_to_opset,
    find_max_opset,
    find_min_opset,
    get_attribute_defaults,
    upgrade_node,
)
from onnxgraft.ops.opsets.changes import get_changes_after
from tests.ops.single_node import make_array, make_floats, make_node, make_variable, run_node, to_value

X, IMAGE, CHANNELS = make_array(2, 4, 6), make_array(1, 2, 5, 4), make_floats(1, 2)
INDICES = np.array([[[1], [0]]])
REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
REFERENCE = AttributeProto(name="any", ref_attr_name="outer", type=AttributeProto.INTS)


def copy_node(node):
    return Node(node.op, list(node.inputs), dict(node.attrs), [Value(value.name) for value in node.outputs])


def describe_node(node):
    inputs = [value and (value.dtype, value.const and value.const.to_array().tolist()) for value in node.inputs]
    return node.op, inputs, node.attrs


def format_test_id(value):
    return value.op if isinstance(value, Node) else str(value)


def assert_same_outputs_at_opset(node, opset, expected):
    converted = copy_node(node)
    convert_to_opset(converted, opset)
    for left, right in zip(run_node(converted, opset), expected, strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-5, atol=1e-6, strict=True, err_msg=f"at opset {opset}")


IDENTICAL = [
    *[(7, make_node(f"Reduce{suffix}", np.abs(X), axes=(0, 2), keepdims=0)) for suffix in REDUCTIONS],
    *[(11, make_node(op, X, axis=2)) for op in ("Softmax", "LogSoftmax", "Hardmax")],
    (12, make_node("Softmax", X, axis=-1)),
    (9, make_node("Softmax", make_array(2, 5, 1, 1), axis=1)),
    (11, make_node("ReduceMean", X)),
    (7, make_node("Unsqueeze", X, axes=(0, 4))),
    (11, make_node("Unsqueeze", X, axes=(-1,))),
    (7, make_node("Squeeze", make_array(1, 3, 1), axes=(2,))),
    (7, make_node("Squeeze", make_array(1, 3, 1))),
    (7, make_node("Split", X, axis=2, split=(1, 5), outputs=2)),
    (7, make_node("Split", X, axis=2, outputs=3)),
    (13, make_node("Split", X, outputs=2)),
    (7, make_node("Slice", X, starts=(1, -3), ends=(9, -1), axes=(0, 2))),
    (9, make_node("Slice", X, starts=(1,), ends=(2**63 - 1,))),
    (10, make_node("Slice", X, [4], [0], [2], [-2])),
    (7, make_node("Pad", X, pads=(0, 1, 0, 0, 0, 2), value=1.5)),
    (7, make_node("Pad", X.astype(np.float64), pads=(0, 1, 0, 0, 0, 2), mode="edge")),
    (7, make_node("Clip", X, min=-1.0, max=2.5)),
    (10, make_node("Clip", make_floats(-np.inf, 0, 9), max=2.5)),
    (7, make_node("TopK", X, k=2, axis=1, outputs=2)),
    (7, make_node("Dropout", X, ratio=0.25)),
    (17, make_node("DFT", make_array(1, 4, 3, 1), axis=2)),
    (16, make_node("GridSample", IMAGE, make_array(1, 2, 2, 2) / 5, mode="bicubic")),
    (16, make_node("GridSample", IMAGE, make_array(1, 2, 2, 2) / 5, mode="bilinear")),
    (10, make_node("RoiAlign", IMAGE, make_floats(0, 1, 3, 3)[None], [0], output_height=2, output_width=2)),
    (9, make_node("BatchNormalization", IMAGE, *[CHANNELS] * 4)),
    (7, make_node("Upsample", IMAGE, scales=(1.0, 1.0, 1.5, 3.0))),
    (9, make_node("Upsample", IMAGE, make_floats(1, 1, 1.7, 2), mode="linear")),
    (10, make_node("Resize", IMAGE, make_floats(1, 1, 1.7, 2), mode="nearest")),
    (10, make_node("Resize", IMAGE, make_floats(1, 1, 0.6, 2), mode="linear")),
    (11, make_node("Resize", IMAGE, make_floats(), make_floats(1, 1, 0.6, 2), mode="cubic")),
    (11, make_node("Resize", IMAGE, make_floats(), make_floats(), [1, 2, 3, 9])),
    (9, make_node("Scatter", X, INDICES, make_array(1, 2, 1), axis=2)),
    (17, make_node("HammingWindow", 8)),
    (7, make_node("Gemm", make_array(2, 3), make_array(3, 2), CHANNELS, alpha=2.0)),
    (10, make_node("MaxPool", IMAGE, kernel_shape=(2, 2), strides=(2, 2), ceil_mode=1)),
]
EQUIVALENT = [
    (7, make_node("Softmax", make_array(2, 3))),
    (11, make_node("Softmax", make_array(2, 1, 3, 1))),
    (17, make_node("DFT", make_array(1, 4, 3, 1))),
    (7, make_node("BatchNormalization", IMAGE, *[CHANNELS] * 4, spatial=1)),
    (13, make_node("Resize", IMAGE, make_floats(), make_floats(1, 1, 2, 2))),
    (9, make_node("Concat", X, X, axis=-1)),
]


@pytest.mark.parametrize(("opset", "original"), IDENTICAL + EQUIVALENT, ids=format_test_id)
def test_upgraded_node_computes_the_same_at_every_later_opset(opset, original):
    node = copy_node(original)
    upgrade_node(node, opset)
    assert (find_min_opset(node, opset), find_max_opset(node, opset)) == (opset, NEWEST_OPSET)
    assert find_min_opset(node, NEWEST_OPSET) == NEWEST_OPSET
    expected = run_node(original, opset)
    for later in range(opset, 22 if node.op == "RoiAlign" else 29):  # as far as onnxruntime has kernels
        assert_same_outputs_at_opset(node, later, expected)


@pytest.mark.parametrize(("opset", "original"), IDENTICAL, ids=format_test_id)
def test_downgrade_undoes_upgrade(opset, original):
    node = copy_node(original)
    upgrade_node(node, opset)
    convert_to_opset(node, opset)
    assert describe_node(node) == describe_node(original)


def test_opset_conversion_updates_use_lists():
    node = Graph().add(make_node("Unsqueeze", make_variable(), axes=(1,)))
    upgrade_node(node, 11)
    assert describe_node(node) == ("Unsqueeze", [(TensorProto.FLOAT, None), (TensorProto.INT64, [1])], {})
    assert list(node.inputs[1].uses) == [node]
    axes = to_value([0, 2])
    node.graph.replace(node.inputs[1], axes)
    convert_to_opset(node, 11)
    assert (node.attrs, len(node.inputs), axes.used) == ({"axes": (0, 2)}, 1, False)


def with_used_outputs(node):
    Graph().set_outputs(node.outputs)
    return node


@pytest.mark.parametrize(
    ("opset", "highest", "node"),
    [
        (9, 12, make_node("Softmax", X)),
        (11, 12, make_node("LogSoftmax", make_variable(), axis=1)),
        (9, 17, make_node("ReduceMean", X, axes=REFERENCE)),
        (11, 12, make_node("Unsqueeze", X, axes="malformed")),
        (9, 10, make_node("Pad", make_variable(dtype=0), pads=(1, 1), value=2.0)),
        (9, 10, make_node("Clip", make_variable(dtype=0))),
        (10, 10, make_node("Resize", IMAGE, make_floats(1, 1, 0.5, 0.5))),
        (
            11,
            12,
            make_node("Resize", IMAGE, make_floats(), CHANNELS, coordinate_transformation_mode="tf_half_pixel_for_nn"),
        ),
        (7, 8, make_node("BatchNormalization", IMAGE, *[CHANNELS] * 4, spatial=0)),
        (9, 13, make_node("BatchNormalization", IMAGE, *[CHANNELS] * 4, outputs=5)),
        (7, 9, with_used_outputs(make_node("Dropout", X, outputs=2))),
        (10, 11, with_used_outputs(make_node("Dropout", X, outputs=2))),
        (18, 20, make_node("GroupNormalization", IMAGE, make_floats(1), make_floats(0), num_groups=1)),
        (9, 10, make_node("OneHot", [-1], 3, CHANNELS)),
        (8, 8, make_node("Scan", None, X)),
        (8, 8, make_node("MeanVarianceNormalization", IMAGE)),
        (6, 6, make_node("Add", X, CHANNELS, broadcast=1, axis=0)),
        (NEWEST_OPSET + 1, NEWEST_OPSET + 1, make_node("Relu", X)),
    ],
    ids=format_test_id,
)
def test_a_node_without_an_exact_canonical_form_is_version_pinned(opset, highest, node):
    op, *parts = describe_node(node)
    upgrade_node(node, opset)
    assert describe_node(node) == (f"{op}@{opset}", *parts)
    assert (node.base_op, node.is_pinned, node.pinned_opset) == (op, True, opset)
    assert find_max_opset(node, opset) == highest
    convert_to_opset(node, highest)
    assert describe_node(node) == (op, *parts)


@pytest.mark.parametrize("op", ["SimplifiedLayerNormalization", "LayerNormalization", "com.microsoft.Gelu"])
def test_operators_outside_the_standard_pass_through(op):
    node = make_node(op, X, make_array(6), axis=-1, stash_type=1)
    before = describe_node(copy_node(node))
    upgrade_node(node, 12)
    assert (describe_node(node), find_max_opset(node, 12)) == (before, NEWEST_OPSET)
    convert_to_opset(node, 12)
    assert describe_node(node) == before


def test_a_reference_that_need_not_move_is_kept():
    node = make_node("ReduceMean", X, axes=(1,), keepdims=REFERENCE)
    upgrade_node(node, 9)
    assert node.op == "ReduceMean"
    convert_to_opset(node, 9)
    assert node.attrs == {"axes": (1,), "keepdims": REFERENCE}


def test_clip_keeps_the_bounds_of_float_for_other_types():
    node = make_node("Clip", make_variable(dtype=TensorProto.DOUBLE), min=0.0)
    upgrade_node(node, 9)
    assert [value.const.to_array() for value in node.inputs[1:]] == [0, float(np.finfo(np.float32).max)]


@pytest.mark.parametrize(
    ("op", "dtype", "highest"),
    [("Erf", TensorProto.INT32, 12), ("ReduceLogSum", TensorProto.INT64, 27), ("ImageScaler", TensorProto.FLOAT, 9)],
)
def test_dropped_operator_or_dtype_limits_the_max_opset(op, dtype, highest):
    assert find_max_opset(make_node(op, make_variable(dtype=dtype)), 9) == highest


RUNNABLE = [
    (7, make_node("Unsqueeze", X, [-1, 0])),
    (7, make_node("ReduceSum", X, [-1], noop_with_empty_axes=1)),
    (7, make_node("ReduceMax", X, np.zeros(0, np.int64))),
    (18, make_node("ReduceMax", X, np.zeros(0, np.int64), noop_with_empty_axes=1)),
    (7, make_node("Gather", X, [-1, 0], axis=1)),
    (7, make_node("Slice", X, [1], [3], [-1], [1])),
    (10, make_node("Slice", X, [1], [5], [-1], [2])),
    (7, make_node("Pad", X, [1, 2], None, [-2])),
    (11, make_node("Pad", X.astype(np.float64), [0, 0, 1, 0, 0, 0], 0.1)),
    (19, make_node("Pad", X, [0, 0, 1, 0, 0, 0], mode="wrap")),
    (7, make_node("Softmax", X)),
    (13, make_node("Softmax", X, axis=1)),
    (7, make_node("Split", X, axis=2, outputs=3)),
    (18, make_node("Split", make_array(5), outputs=2)),
    (7, make_node("Reshape", X, [8, -1], allowzero=1)),
    (14, make_node("Reshape", make_array(2, 0), [0, 5], allowzero=1)),
    (7, make_node("Shape", X, start=0)),
    (15, make_node("Shape", X, start=1)),
    (7, make_node("AveragePool", IMAGE, kernel_shape=(2, 2), dilations=(1, 1), ceil_mode=0)),
    (11, make_node("Gemm", make_array(2, 3), make_array(3, 2))),
    (8, make_node("Max", X, make_floats(0))),
    (14, make_node("Add", np.int8(1), np.int8(2))),
    (12, make_node("Pow", X, 2)),
    (12, make_node("Clip", np.array([5]), 0, 3)),
    (9, make_node("ScatterElements", X, -INDICES, make_array(1, 2, 1), axis=-1)),
    (16, make_node("ScatterElements", X, INDICES, make_array(1, 2, 1), reduction="add")),
    (18, make_node("ScatterElements", X, INDICES, make_array(1, 2, 1), reduction="max")),
    (10, make_node("QuantizeLinear", X, np.float32(0.1), axis=0)),
    (13, make_node("QuantizeLinear", X, CHANNELS, np.zeros(2, np.uint8), axis=0)),
    (11, make_node("Resize", IMAGE, None, make_floats(1, 1, 2, 2))),
    (16, make_node("RoiAlign", IMAGE, make_floats(0, 1, 3, 3)[None], [0])),
    (17, make_node("DFT", make_array(1, 4, 3, 1))),
    (17, make_node("LayerNormalization", X, make_array(6))),
    (20, make_node("Gelu", X)),
]


@pytest.mark.parametrize(("lowest", "node"), RUNNABLE, ids=format_test_id)
def test_a_new_node_computes_the_same_from_its_lowest_opset_on(lowest, node):
    assert find_min_opset(node, 7) == lowest
    newest = copy_node(node)
    convert_to_opset(newest, 21)
    expected = run_node(newest, 21)
    for opset in range(lowest, 21):
        assert find_min_opset(node, opset) == opset
        assert_same_outputs_at_opset(node, opset, expected)


@pytest.mark.parametrize(
    ("lowest", "node"),
    [
        (13, make_node("Unsqueeze", X, make_variable((1,), TensorProto.INT64))),
        (11, make_node("Concat", make_variable(), make_variable(), axis=-1)),
        (11, make_node("Gather", X, make_variable((), TensorProto.INT64))),
        (13, make_node("Cast", X, to=TensorProto.BFLOAT16)),
        (28, make_node("Mod", X, X)),
        (29, make_node("Gemm", X, make_array(6, 2))),
        (29, make_node("HammingWindow", 8)),
        (21, make_node("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=1)),
        (7, make_node("com.microsoft.Gelu", X)),
        (None, make_node("Sqrt", 4)),
        (None, make_node("Add", X, 1)),
        (None, make_node("Relu", X, alpha=1.0)),
        (None, make_node("Concat", X, X)),
    ],
    ids=format_test_id,
)
def test_min_opset_is_the_first_that_provably_accepts_the_node(lowest, node):
    assert find_min_opset(node, 7) == lowest


def test_downgrade_below_the_min_opset_raises():
    with pytest.raises(InexactError, match="Unsqueeze 'y0' has no form at opset 12"):
        convert_to_opset(make_node("Unsqueeze", X, make_variable((1,), TensorProto.INT64)), 12)


def test_the_table_has_every_attribute_that_was_removed_or_changed_its_default():
    """Fails when a new release of onnx changes a signature in a way that needs an entry."""
    changed = set()
    for new in defs.get_all_schemas_with_history():
        op, opset = new.name, new.since_version
        relevant = not new.domain and opset > 7 and op != "Constant"
        if relevant and not get_attribute_defaults(op, opset - 1).items() <= get_attribute_defaults(op, opset).items():
            changed.add((op, opset))
    assert ("Softmax", 13) in changed
    assert {
        (op, version)
        for op, version in changed
        if not any(c.upgrade and c.opset == version for c in get_changes_after(op, 7))
    } == set()
