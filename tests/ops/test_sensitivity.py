"""A `rounding` rule does not fire where a later operator could turn its rounding error into another result."""

import numpy as np
import pytest

import onnxgraft
from tests.support import list_ops, optimize_for_target, parse_graph

WEIGHTS = ", ".join(map(str, np.random.default_rng(0).normal(size=64).round(4)))
CONSTANTS = f"""<float a = {{44100}}, float b = {{16000}}, float one = {{1}}, float[8,8] trained = {{{WEIGHTS}}},
    float[8,8] ones = {{{", ".join(["1"] * 64)}}}, int64 twice = {{2}},
    int64[4] image_shape = {{1, 1, -1, 8}}, int64[4] grid_shape = {{1, -1, 4, 2}}, int64[1] flat = {{-1}},
    int64[2] box_shape = {{-1, 4}}, int64[2] batch_indices = {{0, 0}}>"""
RESCALE = "d = Div(x, a)  r = Mul(d, b)"
SIGMOID = "n = Neg(x)  e = Exp(n)  d = Add(e, one)  r = Div(one, d)"


def build_model(body):
    return parse_graph(f"(float[N,8] x, bool c) => (y) {CONSTANTS} {{ {body} }}")


def count_firings(body, rule):
    return optimize_for_target(build_model(body), "portable").fired[rule]


@pytest.mark.parametrize(
    "consumer",
    [
        "y = Ceil(r)",
        "y = Cast<to=7>(r)",
        "y = Cast<to=9>(r)",
        "y = IsInf(r)",
        """image = Reshape(x, image_shape)  grid = Reshape(r, grid_shape)
        y = GridSample<mode="nearest">(image, grid)""",
        """image = Reshape(x, image_shape)  scales = Reshape(r, flat)  y = Resize(image, "", scales)""",
        """image = Reshape(x, image_shape)  boxes = Reshape(r, box_shape)  y = RoiAlign(image, boxes, batch_indices)""",
        """image = Reshape(x, image_shape)  boxes = Flatten(r)  y = MaxRoiPool<pooled_shape=[1,1]>(image, boxes)""",
        "t = Transpose(r)  s = Add(t, one)  y = Round(s)",
        "m = MatMul(r, ones)  y = Equal(m, one)",
        """y = If(c) <then_branch = t () => (float[] p) { p = Floor(r) },
            else_branch = f () => (float[] q) { q = Neg(r) }>""",
        """last, y = Loop(twice, c, r) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w, float[] s) {
            on = Identity(go)  w = Neg(v)  s = Floor(v) }>""",
    ],
)
def test_factors_are_not_merged_before_a_discontinuous_operator(consumer):
    assert count_firings(f"{RESCALE}  {consumer}", "merge-scalars/merge_factors") == 0


@pytest.mark.parametrize(
    "consumer",
    [
        "y = ArgMax<axis=1>(r)",
        "y = Log(r)",
        "s = Shape(r)  y = Cast<to=6>(s)",
        "t = Tanh(r)  m = MatMul(t, trained)  y = Greater(m, one)",
    ],
)
def test_factors_merge_where_no_discontinuous_operator_depends_on_them(consumer):
    assert count_firings(f"{RESCALE}  {consumer}", "merge-scalars/merge_factors") == 1


@pytest.mark.parametrize(
    ("consumer", "is_fused"),
    [
        ("y = Log(r)", False),
        ("y = Div(x, r)", False),
        ("s = Sub(one, r)  y = Reciprocal(s)", False),
        ("y = Div(r, x)", True),
    ],
)
def test_sigmoid_is_not_fused_where_its_tail_is_amplified(consumer, is_fused):
    assert (
        "Sigmoid" in list_ops(optimize_for_target(build_model(f"{SIGMOID}  {consumer}"), "portable").model)
    ) == is_fused


def test_explain_names_the_discontinuous_operator():
    explanation = onnxgraft.explain(build_model(f"{RESCALE}  y = Ceil(r)"), "merge_factors")
    assert "different rounding could change the result of Ceil" in str(explanation)
