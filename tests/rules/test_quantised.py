"""Quantised models lose their redundant steps, and keep their integers."""

import pytest

from tests.support import list_ops, optimize_and_check

SCALES = "float s = {0.05}, float t = {0.11}, uint8 z = {128}, uint8 zero = {0}"
WEIGHTS = """int8[2,2] w = {12, -9, 7, 5}, int8[2,2] v = {1, 2, -3, 4}, float[2] sw = {0.1, 0.2}, int8[2] zw = {0, 0},
    float[2] b = {1, -2}"""


@pytest.mark.parametrize(("scale", "pairs"), [("s", 1), ("t", 2)])
def test_requantisation_with_equal_parameters_is_removed(scale, pairs):
    result = optimize_and_check(f"""(float[N] x) => (float[N] y) <{SCALES}> {{
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
        r = QuantizeLinear(d, {scale}, z)  y = DequantizeLinear(r, {scale}, z) }}""")
    assert list_ops(result) == ["QuantizeLinear", "DequantizeLinear"] * pairs


@pytest.mark.parametrize(("zero_point", "relus"), [("zero", 0), ("z", 1)])
def test_relu_is_removed_if_quantiser_clips_at_zero(zero_point, relus):
    text = f"(float[N] x) => (uint8[N] y) <{SCALES}> {{ r = Relu(x)  y = QuantizeLinear(r, s, {zero_point}) }}"
    assert list_ops(optimize_and_check(text, target="ort-cpu")).count("Relu") == relus


def test_only_gathered_rows_are_dequantised():
    result = optimize_and_check(f"""(bool[N] which) => (float[N,2] y) <{SCALES}, {WEIGHTS}> {{
        i = Cast<to=7>(which)  table = DequantizeLinear(w, s)  y = Gather(table, i) }}""")
    assert list_ops(result) == ["Cast", "Gather", "DequantizeLinear"]


def build_layer(y, w):
    return f"""{y}q, {y}s, {y}z = DynamicQuantizeLinear(x)  {y}m = MatMulInteger({y}q, {w}, {y}z, zw)
        {y}c = Cast<to=1>({y}m)  {y}k = Mul({y}s, sw)  {y}p = Mul({y}c, {y}k)  {y} = Add(b, {y}p) """


def test_dynamically_quantised_layer_fuses_to_one_operator():
    text = f"(float[N,S,2] x) => (float[N,S,2] y) <{WEIGHTS}> {{ {build_layer('y', 'w')} }}"
    assert list_ops(optimize_and_check(text, target="ort-cpu")) == ["DynamicQuantizeMatMul"]


def test_tensor_with_two_consumers_is_quantised_once():
    layers = build_layer("y", "w") + build_layer("u", "v")
    text = f"(float[N,S,2] x) => (float[N,S,2] y, float[N,S,2] u) <{WEIGHTS}> {{ {layers} }}"
    assert list_ops(optimize_and_check(text)).count("DynamicQuantizeLinear") == 1
    assert list_ops(optimize_and_check(text, target="ort-cpu")) == [
        "DynamicQuantizeLinear",
        *["MatMulIntegerToFloat"] * 2,
    ]


def test_bias_is_not_folded_into_quantised_conv():
    text = """(float[N,1,4] x) => (float[N,2,4] y) <float s = {0.05}, int8[2,1,1] q = {3, -5}, float[2,1] b = {1, 2}> {
        w = DequantizeLinear(q, s) c = Conv(x, w) y = Add(c, b) }"""
    assert list_ops(optimize_and_check(text)) == ["DequantizeLinear", "Conv", "Add"]
