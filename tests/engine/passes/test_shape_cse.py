"""CSE of shape arithmetic, and the bounds that the engine derives for symbolic dimensions."""

import numpy as np
import pytest

from tests.support import list_ops, optimize_and_check


def list_shape_sources(model):
    return [node.input[0] for node in model.graph.node if node.op_type == "Shape"]


def make_ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize("opset", [13, 18])
def test_dimension_is_read_once_from_the_graph_input(opset):
    graph = """(float[N,3] x) => (float[N] y, float[N] z) <int64[1] first = {0}> {
    a = Tanh(x) s = Shape(a) n = Gather(s, first) y = ConstantOfShape<value=float[1] {1}>(n)
    b = Exp(a) t = Shape(b) m = Gather(t, first) z = ConstantOfShape<value=float[1] {2}>(m) }"""
    result = optimize_and_check(graph, opset, only="share-sizes")
    assert list_shape_sources(result) == ["x"]
    assert not {"Tanh", "Exp"} & set(list_ops(result))


def test_shape_arithmetic_is_rebuilt_from_its_symbolic_result():
    graph = """(float[N] x) => (int64[1] y) <int64[1] two = {2}, int64[1] four = {4}> {
    n = Shape(x) a = Mul(n, four) b = Add(a, two) c = Div(b, two) y = Sub(c, n) }"""
    assert list_ops(optimize_and_check(graph, only="share-sizes")) == ["Shape", "Add"]


def test_data_dependent_dimension_is_read_from_its_first_tensor():
    graph = """(float[N] x) => (int64[1] y, int64[1] z) <int64[1] two = {2}> {
    i = NonZero(x) t = Transpose(i) f = Cast<to=1>(t) y = Shape<end=1>(f) s = Shape<start=1>(i) z = Mul(s, two) }"""
    result = optimize_and_check(graph, feeds={"x": np.array([1, 0, 2], np.float32)}, only="share-sizes")
    assert list_ops(result) == ["NonZero", "Shape", "Mul"]


@pytest.mark.parametrize("length", [0, 1, 2, 4, 9])
def test_division_still_rounds_towards_zero(length):
    graph = """(float[N] x) => (int64[1] y) <int64[1] two = {2}, int64[1] five = {5}> {
    t = Tanh(x) n = Shape(t) d = Sub(n, five) y = Div(d, two) }"""
    assert list_shape_sources(optimize_and_check(graph, feeds={"x": make_ones(length)})) == ["x"]


def test_unnamed_dimensions_are_not_merged():
    graph = """(float[?] a, float[?] b) => (int64[2] y) { t = Tanh(a) u = Tanh(b) n = Shape(t) m = Shape(u)
    y = Concat<axis=0>(n, m) }"""
    assert list_shape_sources(optimize_and_check(graph, feeds={"a": make_ones(2), "b": make_ones(3)})) == ["a", "b"]


def test_subgraph_reads_dimensions_from_the_outer_graph():
    graph = """(float[N] x, bool c) => (int64[1] y) {
    y = If(c) <then_branch = yes () => (int64[1] p) { t = Tanh(x) p = Shape(t) },
               else_branch = no () => (int64[1] q) { s = Shape(x) q = Neg(s) }> }"""
    for choice in (True, False):
        (node,) = optimize_and_check(graph, feeds={"x": make_ones(3), "c": np.array(choice)}).graph.node
        assert all(inner.op_type != "Tanh" for branch in node.attribute for inner in branch.g.node)


# The exporter computes the convolution's length by itself, with a division that only agrees for N >= 5.
FRAMES = """(float[1,1,N] x) => (float[1,?] y) <float[1,1,5] w = {1, 2, 3, 4, 5}, int64[1] one = {1},
int64[1] two = {2}, int64[1] five = {5}> {
c = Conv<strides=[2]>(x, w) n = Shape<start=2>(x) room = Sub(n, five) steps = Div(room, two) length = Add(steps, one)
s = Concat<axis=0>(one, length) y = Reshape(c, s) }"""


@pytest.mark.parametrize("length", [5, 6, 12])
def test_convolution_gives_input_dimensions_a_lower_bound(length):
    result = optimize_and_check(FRAMES, feeds={"x": make_ones(1, 1, length)})
    assert list_ops(result) == ["Conv", "Reshape"]


def test_convolution_in_a_subgraph_gives_no_lower_bound():
    graph = """(float[1,1,N] x, bool c) => (float[1,1,?] y, bool[1] short) <float[1,1,5] w = {1, 2, 3, 4, 5},
    int64[1] five = {5}> {
    n = Shape<start=2>(x) short = Less(n, five)
    y = If(c) <then_branch = yes () => (float[1,1,?] p) { p = Conv(x, w) }, else_branch = no () => (float[1,1,?] q) {
    q = Neg(x) }> }"""
    assert "Less" in list_ops(optimize_and_check(graph, feeds={"x": make_ones(1, 1, 2), "c": np.array(False)}))


def test_reshape_wildcard_in_a_subgraph_does_not_constrain_outer_dimensions():
    graph = """(float[N,M] x, bool c) => (float[?,?] y, float[N,1,M] z) <int64[2] s = {0, -1}, int64[1] one = {1}> {
    n = Shape<end=1>(x) m = Shape<start=1>(x) t = Concat<axis=0>(n, one, m) z = Reshape<allowzero=1>(x, t)
    y = If(c) <then_branch = yes () => (float[?,?] p) { p = Reshape(z, s) }, else_branch = no () => (float[?,?] q) {
    q = Neg(x) }> }"""
    assert "Unsqueeze" in list_ops(optimize_and_check(graph, feeds={"x": make_ones(0, 2), "c": np.array(False)}))
