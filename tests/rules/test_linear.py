"""What is folded into convolutions and matrix multiplications, and what must not be."""

import numpy as np
import pytest

from tests.rules.weights import declare_weights
from tests.support import list_ops, optimize_and_check, optimize_for_target, parse_graph, run_model


@pytest.mark.parametrize(
    ("conv", "kernel"),
    [("Conv", [4, 4, 1, 1]), ("Conv<group=2>", [4, 2, 1, 1]), ("ConvTranspose<group=2>", [4, 2, 1, 1])],
)
def test_per_channel_operators_fold_into_conv(conv, kernel):
    result = optimize_and_check(f"""(float[N,4,3,3] x) => (float[N,4,3,3] y)
        <{declare_weights(w=kernel, g=[4], v=[4], s=[4, 1, 1])}> {{
        i = Div(x, s)  c = {conv}(i, w)  n = BatchNormalization(c, g, v, g, v)  m = Mul(s, n)  y = Sub(m, s) }}""")
    assert list_ops(result) == [conv.split("<")[0]]


def test_input_offset_is_not_folded_into_padded_conv():
    result = optimize_and_check(f"""(float[N,2,3] x) => (float[N,2,3] y) <{declare_weights(w=[2, 2, 3], b=[2, 1])}> {{
        a = Add(x, b)  y = Conv<pads=[1,1]>(a, w) }}""")
    assert list_ops(result) == ["Add", "Conv"]


def test_large_shared_weights_are_not_stored_twice():
    result = optimize_and_check(f"""(float[N,64] x, float[N,64] u) => (float[N,64] y, float[N,64] z)
        <{declare_weights(w=[64, 64], s=[64])}> {{
        m = MatMul(x, w)  y = Mul(m, s)  z = MatMul(u, w) }}""")
    assert sorted(list_ops(result)) == ["MatMul", "MatMul", "Mul"]


@pytest.mark.parametrize(
    ("before", "window", "expected_ops"),
    [
        ("Abs", "Conv<pads=[1,0]>(b, w)", ["Abs", "Conv"]),
        ("Relu", "MaxPool<kernel_shape=[3], pads=[1,0]>(b)", ["Relu", "MaxPool"]),
        ("Neg", "MaxPool<kernel_shape=[3], pads=[1,0]>(b)", ["Neg", "Pad", "MaxPool"]),
        ("Neg", "AveragePool<kernel_shape=[3], pads=[1,0], count_include_pad=1>(b)", ["Neg", "AveragePool"]),
        ("Neg", "AveragePool<kernel_shape=[3], pads=[1,0]>(b)", ["Neg", "Pad", "AveragePool"]),
    ],
)
def test_pad_folds_into_operator_with_equivalent_padding(before, window, expected_ops):
    result = optimize_and_check(f"""(float[N,1,4] x) => (float[N,1,5] y)
        <int64[6] p = {{0,0,1,0,0,1}}, {declare_weights(w=[1, 1, 3])}> {{
        a = {before}(x)  b = Pad(a, p)  y = {window} }}""")
    assert list_ops(result) == expected_ops


def test_dense_layer_fuses_to_one_gemm():
    result = optimize_and_check(f"""(float[N,3] x) => (float[N,2] y)
        <{declare_weights(w=[3, 2], b=[2], v=[2], s=[3])}> {{
        i = Mul(x, s)  m = MatMul(i, w)  a = Add(m, b)  y = BatchNormalization(a, b, v, b, v) }}""")
    assert list_ops(result) == ["Gemm"]


def test_layer_scale_folds_into_weights_and_bias():
    result = optimize_and_check(f"""(float[N,S,3] x) => (float[N,S,2] y) <{declare_weights(w=[3, 2], b=[2], s=[2])}> {{
        m = MatMul(x, w)  a = Add(b, m)  y = Mul(a, s) }}""")
    assert list_ops(result) == ["MatMul", "Add"]


def test_last_factor_of_decomposed_gelu_is_not_folded():
    result = optimize_and_check(f"""(float[N,S,3] x) => (float[N,S,2] y)
        <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}, {declare_weights(w=[3, 2])}> {{
        d = Div(x, root)  e = Erf(d)  g = Add(e, one)  p = Mul(x, g)  h = Mul(p, half)  y = MatMul(h, w) }}""")
    assert list_ops(result) == ["Div", "Erf", "Add", "Mul", "Mul", "MatMul"]


def test_reshapes_around_gemm_are_removed():
    result = optimize_and_check(f"""(float[N,4,3] x) => (float[N,4,2] y)
        <int64[2] flat = {{-1, 3}}, int64[3] back = {{-1, 4, 2}}, {declare_weights(w=[3, 2], b=[2])}> {{
        f = Reshape(x, flat)  g = Gemm(f, w, b)  y = Reshape(g, back) }}""")
    assert list_ops(result) == ["MatMul", "Add"]


def test_adaptive_norms_with_shared_input_use_one_gemm():
    layers = " ".join(
        f"""g{i} = Gemm<transB=1>(style, w{i}, b)  u{i} = Unsqueeze(g{i}, last)
        s{i}, t{i} = Split<axis=1>(u{i}, halves)
        n{i} = InstanceNormalization(x{i}, ones, zeros)  a{i} = Add(s{i}, one)  m{i} = Mul(a{i}, n{i})
        r{i} = Add(m{i}, t{i})  x{i + 1} = Tanh(r{i})"""
        for i in range(3)
    )
    result = optimize_and_check(f"""(float[1,2,5] x0, float[1,3] style) => (float[1,2,5] x3)
        <int64[1] last = {{2}}, int64[2] halves = {{2, 2}}, float one = {{1}}, float[2] ones = {{1, 1}},
        float[2] zeros = {{0, 0}},
         {declare_weights(w0=[4, 3], w1=[4, 3], w2=[4, 3], b=[4])}> {{ {layers} }}""")
    assert list_ops(result) == ["Gemm", "Reshape", "Split", *["InstanceNormalization", "Tanh"] * 3]


def test_sibling_gemms_of_many_rows_are_not_packed():
    result = optimize_and_check(f"""(float[64,2] x) => (float[64,2] p, float[64,2] q, float[64,2] r)
        <{declare_weights(u=[2, 2], v=[2, 2], w=[2, 2], b=[2])}> {{ p = Gemm(x, u, b)  q = Gemm(x, v, b)
        r = Gemm(x, w, b) }}""")
    assert list_ops(result) == ["Gemm"] * 3


def test_pad_on_computed_negative_axis_keeps_its_width():
    text = f"""(float[N,1,3] x) => (float[N,1,4] y)
        <int64[1] one = {{1}}, int64[2] p = {{1, 0}}, {declare_weights(w=[1, 1, 1])}> {{
        channels = Shape<start=1, end=2>(x)  zero = Sub(channels, one)  last = Sub(zero, one)
        b = Pad(x, p, , last)  y = Conv(b, w) }}"""
    assert list_ops(optimize_and_check(text, only="fold-pads")) == ["Conv"]


@pytest.mark.parametrize(("inverse", "mul_count"), [("0.5, 4", 2), ("0.5, 3", 3)])
def test_snake_division_folds_into_next_conv(inverse, mul_count):
    result = optimize_and_check(f"""(float[N,2,3] x) => (float[N,1,3] y)
        <float[2,1] a = {{2, 0.25}}, float[2,1] c = {{{inverse}}}, {declare_weights(w=[1, 2, 1])}> {{
        u = Mul(a, x)  s = Sin(u)  q = Mul(s, s)  m = Mul(c, q)  h = Add(x, m)  y = Conv(h, w) }}""")
    assert list_ops(result).count("Mul") == mul_count


def test_large_integer_biases_stay_exact():
    text = """(int64[1,2] x) => (int64[1,2] y) <int64[2,2] w = {1, 0, 0, 1}, int64[2] b = {9007199254740993, 1},
        int64[2] c = {2, 4}> {
        m = MatMul(x, w) a = Add(m, b) y = Add(a, c) }"""
    original = parse_graph(text)
    result = optimize_for_target(original, "portable").model
    assert (result.graph.input, result.graph.output) == (original.graph.input, original.graph.output)
    (y,) = run_model(result, x=np.int64([[0, 0]]))
    assert y.tolist() == [[9007199254740995, 5]]
