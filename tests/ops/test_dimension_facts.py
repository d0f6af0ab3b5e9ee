"""Input axes are related only by what the original needs in order to run, unless `trust_shapes` says otherwise."""

import itertools

import numpy as np
import pytest

import onnxgraft
from onnxgraft.runtimes import RunError
from tests.support import assert_same_results, list_ops, optimize_for_target, parse_graph, parse_model, run_model

SECOND_LENGTH = "shape = Shape<start=1, end=2>(b)  y = Expand(r, shape)"
# For each graph over `a` and `b`, whether `r` provably has the length of `b`, which makes the Expand unnecessary.
GRAPHS = {
    "same name": ("float[N] a, float[1,N] b", "r = Relu(a)", False),
    "broadcast": ("float[N] a, float[1,N] b", "r = Relu(a)  z = Add(a, b)", False),
    "MatMul": ("float[M] a, float[1,N] b", "r = Relu(a)  z = MatMul(b, a)", True),
    "Concat of possibly empty rows": (
        "float[M] a, float[1,N] b",
        "r = Relu(a)  u = Unsqueeze(a, zero)  c = Concat<axis=0>(u, b)  n = Size(c)  z = Cast<to=1>(n)",
        False,
    ),
    "Reshape": ("float[M] a, float[1,N] b", "r = Relu(a)  s = Shape(b)  z = Reshape<allowzero=1>(a, s)", True),
}


def build_model(inputs, body):
    outputs = "float[?] y" + (", float[] z" if "z =" in body else "")
    return parse_graph(f"({inputs}) => ({outputs}) <int64[1] zero = {{0}}> {{ {body}  {SECOND_LENGTH} }}")


def assert_same_where_original_runs(original, result, feeds):
    try:
        expected = run_model(original, **feeds)
    except RunError:
        return False
    for before, after in zip(expected, run_model(result, **feeds), strict=True):
        np.testing.assert_allclose(after, before, rtol=1e-5, strict=True)
    return True


@pytest.mark.parametrize("name", GRAPHS)
def test_axes_are_equal_only_where_the_original_requires_it(name):
    inputs, body, is_proven = GRAPHS[name]
    original = build_model(inputs, body)
    result = optimize_for_target(original, "portable").model
    assert ("Expand" not in list_ops(result)) == is_proven
    lengths = itertools.product((0, 1, 3), repeat=2)
    feeds = ({"a": np.ones(m, np.float32), "b": np.ones((1, n), np.float32)} for m, n in lengths)
    assert sum(assert_same_where_original_runs(original, result, case) for case in feeds) >= 3


@pytest.mark.parametrize(
    ("node", "is_proven"),
    [
        ("z = MatMul(mask, keys)", True),
        ("s = Shape(keys)  t = Concat<axis=0>(two, s)  z = Reshape<allowzero=1>(mask, t)", True),
        ("z = Add(mask, keys)", False),
    ],
)
def test_total_length_is_past_plus_sequence_where_the_original_requires_it(node, is_proven):
    original = parse_graph(
        f"""(float[P] past, float[S] new, float[2,T] mask) => (float[?] y, float[] z) <int64[1] two = {{2}}> {{
        keys = Concat<axis=0>(past, new)  {node}  r = Relu(keys)  shape = Shape<start=1>(mask)  y = Expand(r, shape)
        }}"""
    )
    result = optimize_for_target(original, "portable").model
    assert ("Expand" not in list_ops(result)) == is_proven
    feeds = (
        {"past": np.ones(p, np.float32), "new": np.ones(s, np.float32), "mask": np.ones((2, t), np.float32)}
        for p, s, t in itertools.product((0, 1, 2), (0, 1), (1, 2, 3))
    )
    assert sum(assert_same_where_original_runs(original, result, case) for case in feeds) >= 3


def test_trust_shapes_equates_dimensions_of_one_name():
    original = build_model(*GRAPHS["same name"][:2])
    assert list_ops(optimize_for_target(original, "portable", trust_shapes=True).model) == ["Relu"]


def test_dim_fixes_every_axis_of_that_name():
    original = build_model(*GRAPHS["same name"][:2])
    assert list_ops(optimize_for_target(original, "portable", dims={"N": 3}).model) == ["Relu"]


def test_trust_shapes_reads_value_info_after_a_custom_operator(tmp_path):
    original = parse_model(
        """g (float[1,2,4,4] x) => (float[1,32] y) <int64[1] rest = {-1}, float[1,2,4,4] c> {
        c = acme.Deform(x)  batch = Shape<end=1>(c)  target = Concat<axis=0>(batch, rest)  y = Reshape(c, target) }""",
        '"": 18, "acme": 1',
    )
    assert "Shape" in list_ops(optimize_for_target(original, "portable").model)
    config = tmp_path / "config.json"
    trusted = optimize_for_target(original, "portable", trust_shapes=True, save_config=config).model
    assert list_ops(trusted) == ["Deform", "Reshape"]
    assert onnxgraft.optimize(original, config=config, verify=False).model == trusted


@pytest.mark.parametrize("shape", [(2, 3, 4), (0, 3, 4), (2, 0, 4), (0, 0, 4)])
@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize("target", ["b, s, four", "s, b, four", "b, rest", "product, rest", "before, rest"])
def test_reshape_of_an_empty_tensor_keeps_its_shape(target, allowzero, shape):
    original = parse_graph(f"""(float[B,S,4] x) => (int64[?] y) <int64[1] four = {{4}}, int64[1] rest = {{-1}}> {{
        b = Shape<end=1>(x)  s = Shape<start=1, end=2>(x)  product = Mul(b, s)  before = Add(s, rest)
        dims = Concat<axis=0>({target})  r = Reshape<allowzero={allowzero}>(x, dims)  y = Shape(r) }}""")
    result = optimize_for_target(original, "portable").model
    has_run = assert_same_where_original_runs(original, result, {"x": np.ones(shape, np.float32)})
    assert has_run or 0 in shape


def test_int32_reshape_target_is_still_folded():
    original = parse_graph("""(float[B,S,4] x) => (float[?,?] y) <int32[1] rest = {-1}, int64[1] zero = {0}> {
        shape = Shape(x)  narrow = Cast<to=6>(shape)  b = Gather(narrow, zero)  dims = Concat<axis=0>(b, rest)
        wide = Cast<to=7>(dims)  y = Reshape(x, wide) }""")
    result = optimize_for_target(original, "portable").model
    assert list_ops(result) == ["Reshape"]
    assert_same_results(original, result)


def test_dimension_past_int32_wraps_as_in_the_original():
    original = parse_graph("""(float[N,0] x) => (int64[2] y) { shape = Shape(x)  narrow = Cast<to=6>(shape)
        y = Cast<to=7>(narrow) }""")
    assert_same_results(
        original, optimize_for_target(original, "portable").model, {"x": np.ones((2**31 + 5, 0), np.float32)}
    )


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
def test_runtime_does_not_share_buffers_between_axes_of_one_name(target):
    original = parse_graph("""(float[N,4] a, float[N,4] b) => (float[1,1] y) <int64[2] rows = {-1, 4}> {
        hidden = Reshape(a, rows)  p = Exp(hidden)  r = ReduceSum(p)  q = Mul(b, r)  t = Cos(q)  y = ReduceSum(t) }""")
    result = optimize_for_target(original, target).model
    assert "Reshape" not in list_ops(result)
    assert_same_results(original, result, {"a": np.ones((2, 4), np.float32), "b": np.ones((5, 4), np.float32)})
