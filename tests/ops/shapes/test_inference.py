import random

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto

from onnxgraft.model.dims import (
    broadcast_dims,
    compute_min,
    create_symbol,
    create_unknown_dim,
    get_dim_name,
    substitute_symbols,
)
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.shapes import get_content, infer_node
from onnxgraft.ops.shapes.operands import shapes
from tests.ops.single_node import make_variable, to_value
from tests.support import parse_model

B, S, P = map(create_symbol, "BSP")
OPSETS = {"": 21}


@pytest.fixture
def values(infer_values):
    def infer_text(inputs, body, outputs="y"):
        constants = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus = {-1}>"
        return infer_values(parse_model(f"g ({inputs}) => ({outputs}) {constants} {{ {body} }}", '"": 21, "acme": 1'))

    return infer_text


def make_const(data, dtype=np.int64):
    return to_value(np.array(data, dtype))


def infer_output(op, *inputs, **attrs):
    node = Node(op, list(inputs), attrs, [Value()])
    infer_node(node, OPSETS)
    return node.outputs[0]


def test_each_dynamic_input_axis_has_its_own_symbol(values):
    dims = values('float[B, B, 3, ?, "?", "?", "-1", -1, "P + 1"] x', "y = Relu(x)")["y"].shape
    assert dims[:3] == (B, create_symbol("B_of_x"), 3)
    assert len(set(dims[3:8])) == 5
    assert [get_dim_name(dim) for dim in dims[3:]] == [None] * 5 + ["P + 1"]


def test_declarations_of_other_values_are_only_hints(values):
    inferred = values("float[B] x", "y = Relu(x) z = acme.Op(x)", "double[7] y, int32[7] z")
    assert (inferred["y"].dtype, inferred["y"].shape) == (TensorProto.FLOAT, (B,))
    assert (inferred["z"].dtype, inferred["z"].shape) == (TensorProto.INT32, None)


def test_head_split_and_kv_cache_keep_symbolic_dims(values):
    body = """lead = Shape<end = 2>(x)  size = Constant<value = int64[1] {64}>()
        target = Concat<axis = 0>(lead, minus, size)  heads = Reshape(x, target)
        k = Transpose<perm = [0, 2, 1, 3]>(heads)  y = Concat<axis = -2>(past, k)"""
    assert values("float[B, S, 768] x, float[B, 12, P, 64] past", body)["y"].shape[1:] == (12, P + S, 64)


def test_expand_idiom_resolves_a_dim_of_unproven_sign(values):
    body = """c = Conv(x, w)  length = Shape<start = 2>(c)  s = Concat<axis = 0>(minus, length)
        test = Equal(s, minus)  target = Where(test, one, s)  y = Expand(m, target)"""
    assert values("float[1, 1, S] x, float[1, 1, 5] w, float[B, 1] m", body)["y"].shape == (B, S - 4)


def test_sliced_table_broadcasts_to_the_length(values):
    body = "length = Shape<start = 1>(x)  part = Slice(table, zero, length, one)  y = Add(part, x)"
    inferred = values("float[B, S] x, float[1, 512] table", body)
    assert (inferred["part"].shape, inferred["y"].shape) == ((1, compute_min(S, 512)), (B, S))


def test_existing_dim_proves_a_slice_index_nonnegative(values):
    body = """length = Shape(x)  last = Sub(length, one)  pads = Concat<axis = 0>(zero, last)  wide = Pad(x, pads)
        end = Constant<value = int64[1] {9223372036854775807}>()  y = Slice(wide, last, end)"""
    assert values("float[S] x", body)["y"].shape == (S,)


def test_an_attribute_of_the_enclosing_function_is_not_guessed():
    reference = AttributeProto(name="keepdims", ref_attr_name="keep", type=AttributeProto.INT)
    assert infer_output("ReduceSum", make_variable((2, 3)), keepdims=reference).shape is None


def test_a_pool_whose_window_may_not_fit_has_no_formula():
    x, window = make_variable((B, 3, S)), {"kernel_shape": (3,), "strides": (2,)}
    assert infer_output("MaxPool", x, pads=(1, 1), **window).shape == (B, 3, (S + 1) // 2)
    assert substitute_symbols(infer_output("MaxPool", x, **window).shape[2], {"S": 2}) is None


def test_an_overridable_initializer_has_its_declared_shape(values):
    assert values("int64[B] one", "y = Abs(one)")["y"].shape == (B,)


def test_computed_pads_are_resolved(values):
    body = """length = Shape<start = 1>(x)  fill = ConstantOfShape<value = int64[1] {0}>(two)
        flat = Concat<axis = 0>(one, length, fill)  by_two = Concat<axis = 0>(minus, two)  pairs = Reshape(flat, by_two)
        front = Constant<value = int64[1] {-9223372036854775807}>()  flipped = Slice(pairs, minus, front, zero, minus)
        columns = Transpose(flipped)  pads = Reshape(columns, minus)  y = Pad(x, pads)"""
    assert values("float[B, S] x", body)["y"].shape == (B, 2 * S + 1)


def test_layers_do_not_accumulate_symbols(values):
    inferred = values("float[B] x, float[S] m", "a = Add(x, m) b = Mul(a, x) y = Sub(m, b)")
    assert inferred["y"].shape == (broadcast_dims(B, S),)


def test_unknown_element_does_not_invalidate_known_elements(values):
    inferred = values("float[B, S] x, int64[1] n", "s = Concat<axis = 0>(two, n) y = Reshape(x, s)")
    assert inferred["y"].shape[0] == inferred["s"].content[0] == 2
    assert inferred["y"].shape[1] != inferred["s"].content[1]  # n may be -1


def test_content_follows_onnx_integer_semantics():
    assert infer_output("Div", make_const([-7, 7]), make_const([2, -2])).content == (-3, -3)
    assert infer_output("Mod", make_const([-7, 7]), make_const([2, -2])).content == (1, -1)
    assert infer_output("Mod", make_const([-7, 7]), make_const([2, -2]), fmod=1).content == (-1, 1)
    assert infer_output("Div", make_const([1]), make_const([0])).content is None
    assert infer_output("Cast", make_const([300, 200]), to=TensorProto.INT8).content == (44, -56)
    assert infer_output("Cast", infer_output("Shape", make_variable((S,))), to=TensorProto.INT32).content == (S,)
    assert infer_output("Cast", infer_output("Shape", make_variable((S,))), to=TensorProto.INT16).content is None
    assert [type(item) for item in get_content(make_const([True], bool))] == [int]
    assert get_content(make_const(range(65))) is get_content(make_const([1], np.float32)) is None


def test_inferring_again_keeps_unknowns_and_proofs():
    x = make_variable(None)
    node = Node("NonZero", [x], {}, [Value()])
    infer_node(node, OPSETS)
    count = node.outputs[0].shape[1]
    for x.shape in ((B, S), None, (B, S)):
        infer_node(node, OPSETS)
        assert node.outputs[0].shape == (2, count)
    node = Node("Relu", [x], {}, [Value()])
    for x.shape, expected in (((create_unknown_dim(), S), S), ((B, create_unknown_dim()), S), ((B, 3), 3)):
        infer_node(node, OPSETS)
        assert node.outputs[0].shape[1] == expected
    assert node.outputs[0].shape[0] == B


def test_other_operators_pass_symbols_through_onnx():
    assert infer_output("GridSample", make_variable((B, 3, 9, 9)), make_variable((B, S + 1, 4, 2))).shape == (
        B,
        3,
        S + 1,
        4,
    )
    assert infer_output("HannWindow", infer_output("Size", make_variable((2, 4)))).shape == (8,)
    assert infer_output("Squeeze@11", make_variable((1, S)), axes=(0,)).shape == (S,)


def test_if_keeps_what_both_branches_share(values):
    body = """y = If(c) <then_branch = t () => (a) { a = Relu(x) },
                         else_branch = e () => (b) { b = Concat<axis = 1>(x, x) }>"""
    batch, length = values("bool c, float[B, S] x", body)["y"].shape
    assert batch == B
    assert length not in (S, 2 * S)


def test_loop_carried_shapes_may_change_and_unknowns_stay_inside(values):
    body = """y, rows, found = Loop(two, , x) <body = b (int64 i, bool go, float[B, S] v) => (go, grown, row, hits) {
        grown = Concat<axis = 0>(v, v)  row = Relu(x)  hits = NonZero(x) }>"""
    inferred = values("float[B, S] x", body)
    assert (inferred["i"].shape, inferred["v"].dtype, inferred["v"].shape) == ((), TensorProto.FLOAT, None)
    assert (inferred["y"].dtype, inferred["y"].shape) == (TensorProto.FLOAT, None)
    assert inferred["rows"].shape[1:] == (B, S)
    assert inferred["found"].shape[2] != inferred["hits"].shape[1]


def test_scan_outputs_stack_the_body_shapes(values):
    body = """last, y = Scan(state, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
        body = b (sum, column) => (next, copy) { next = Add(sum, column)  copy = Relu(next) }>"""
    inferred = values("float[3] state, float[3, S] x", body)
    assert (inferred["column"].shape, inferred["last"].shape, inferred["y"].shape) == ((3,), (3,), (3, S))


def test_invalid_nodes_give_well_formed_shapes():
    rng = random.Random(0)
    operands = [
        None,
        Value(),
        make_variable(()),
        make_variable((B, 0, 3)),
        make_variable((S, 2)),
        make_variable((2,), TensorProto.INT64),
    ]
    operands += [
        make_const(0),
        make_const([]),
        make_const([-5, 2**62]),
        make_const([1]),
        make_const([[1, 0]]),
        make_const([np.nan], np.float32),
    ]
    names = ["axis", "axes", "perm", "to", "value", "kernel_shape", "strides", "body", "equation", "num_heads", "N"]
    names += ["blocksize", "hidden_size", "output_dtype", "group", "dtype", "stash_type"]
    for op in [*shapes, "DFT", "EyeLike", "Squeeze@11", "Nope@x", "ai.onnx.ml.Scaler"] * 25:
        attrs = {name: rng.choice([0, 1, -9, 1.5, "x", (), (1, 0)]) for name in rng.sample(names, rng.choice([0, 9]))}
        node = Node(op, rng.choices(operands, k=rng.randrange(5)), attrs, [Value() for _ in range(rng.randrange(3))])
        infer_node(node, OPSETS)
        for value in node.outputs:
            assert type(value.dtype) is int
            assert all(type(dim) in (int, type(B)) for dim in (value.shape or ()) + (value.content or ()))


def test_slicing_a_scalar_on_no_axis_does_not_raise():
    assert infer_output("Slice", make_const(3), make_const([]), make_const([])).shape == ()
