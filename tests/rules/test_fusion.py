"""Normalisations, activations and rotary embeddings become one operator each."""

import pytest

from tests.rules.weights import declare_weights
from tests.support import list_ops, optimize_and_check

CONSTANTS = """int64[1] last = {-1}, float e = {1e-5}, float half = {0.5}, float one = {1}, float two = {2},
    float three = {3},
    float zero = {0}, float six = {6}, float root = {1.4142135}, float c = {0.044715}, float k = {0.7978846}"""
CENTRED = "m = ReduceMean(x, last)  d = Sub(x, m)"
DECOMPOSITIONS = {
    "layer norm": (
        f"{CENTRED} s = Pow(d, two)  v = ReduceMean(s, last)  a = Add(v, e)  r = Sqrt(a)  n = Div(d, r)"
        "  p = Mul(n, g)  y = Add(p, b)",
        "LayerNormalization",
    ),
    "layer norm from the mean square": (
        f"{CENTRED} s = Mul(x, x)  q = ReduceMean(s, last)  mm = Mul(m, m)  v = Sub(q, mm)  a = Add(v, e)  r = Sqrt(a)"
        "  i = Reciprocal(r)  w = Mul(i, g)  p = Mul(d, w)  y = Add(p, b)",
        "LayerNormalization",
    ),
    "rms norm": (
        "s = Pow(x, two)  v = ReduceMean(s, last)  a = Add(v, e)  r = Sqrt(a)  i = Div(one, r)  n = Mul(x, i)"
        "  y = Mul(g, n)",
        "RMSNormalization",
    ),
    "gelu": ("d = Div(x, root)  f = Erf(d)  a = Add(f, one)  p = Mul(x, a)  y = Mul(p, half)", "Gelu"),
    "tanh gelu": (
        "p = Pow(x, three)  q = Mul(p, c)  s = Add(x, q)  u = Mul(s, k)  t = Tanh(u)  a = Add(t, one)  h = Mul(x, half)"
        "  y = Mul(h, a)",
        "Gelu",
    ),
    "silu": ("s = Sigmoid(x)  y = Mul(x, s)", "QuickGelu"),
    "hard swish": ("a = Add(x, three)  l = Clip(a, zero, six)  p = Mul(x, l)  y = Div(p, six)", "HardSwish"),
    "softmax": ("m = ReduceMax(x, last)  d = Sub(x, m)  p = Exp(d)  s = ReduceSum(p, last)  y = Div(p, s)", "Softmax"),
}


def build_decomposed_graph(name):
    constants = f"{CONSTANTS}, {declare_weights(g=[8], b=[8])}"
    return f"(float[N,S,8] x) => (float[N,S,8] y) <{constants}> {{ {DECOMPOSITIONS[name][0]} }}"


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_decomposed_form_fuses_to_one_operator(name):
    assert list_ops(optimize_and_check(build_decomposed_graph(name), target="ort-cpu")) == [DECOMPOSITIONS[name][1]]


@pytest.mark.parametrize("name", ["rms norm", "gelu", "silu"])
def test_portable_results_keep_their_opset_and_domain(name):
    result = optimize_and_check(build_decomposed_graph(name))
    assert {node.domain for node in result.graph.node} == {""}
    assert result.opset_import[0].version == 18


@pytest.mark.parametrize(("target", "last"), [("openvino-cpu", "GroupNormalization"), ("ort-cpu", "Add")])
def test_group_norm_is_fused_except_for_onnx_runtime(target, last):
    text = f"""(float[N,4,3] x) => (float[N,4,3] y) <int64[3] groups = {{0, 2, -1}}, float[2] one = {{1, 1}},
        float[2] zero = {{0, 0}}, {declare_weights(g=[4, 1], b=[4, 1])}> {{
        r = Reshape(x, groups)  n = InstanceNormalization(r, one, zero)  s = Shape(x)  u = Reshape(n, s)
        m = Mul(u, g)  y = Add(m, b) }}"""
    assert list_ops(optimize_and_check(text, target=target))[-1] == last


INDICES = ", ".join(f"int64[1] i{n} = {{{n}}}" for n in range(9))
HALVES = "lo = Slice(x, i0, i2, i3)  hi = Slice(x, i2, i4, i3)"
ROTATION = "n = Neg(hi)  t = Concat<axis=-1>(n, lo)  p = Mul(x, cos)  q = Mul(t, sin)  y = Add(p, q)"
ANGLES = "angles = Concat<axis=-1>(f, f)  cos = Cos(angles)  sin = Sin(angles)"
ROTARY = {
    "halves by Slice": f"""(float[B,2,S,4] x, float[S,2] f) => (float[B,2,S,4] y) <{INDICES}> {{
        {ANGLES} {HALVES} {ROTATION} }}""",
    "halves by Split": f"""(float[B,S,2,4] x, float[S,1,2] f) => (float[B,S,2,4] y) {{
        {ANGLES} lo, hi = Split<axis=-1, num_outputs=2>(x) {ROTATION} }}""",
    "part of a head": f"""(float[B,2,S,8] whole, float[S,2] f) => (float[B,2,S,8] z) <{INDICES}> {{
        x = Slice(whole, i0, i4, i3)  rest = Slice(whole, i4, i8, i3) {ANGLES} {HALVES} {ROTATION}
        z = Concat<axis=3>(y, rest) }}""",
    "each half by itself": f"""(float[B,2,S,4] x, float[S,2] cos, float[S,2] sin) => (float[B,2,S,4] y) <{INDICES}> {{
        {HALVES} p = Mul(lo, cos)  q = Mul(hi, sin)  u = Mul(hi, cos)  v = Mul(lo, sin)  l = Sub(p, q)  r = Add(u, v)
        y = Concat<axis=-1>(l, r) }}""",
    "interleaved": f"""(float[B,S,2,4] x, float[S,1,2,1] f, float[S,1,2,1] g) => (float[B,S,2,4] y)
        <{INDICES}, int64[3] table = {{0, 1, 4}}, int64[4] heads = {{0, 0, 2, 4}}> {{
        ff = Expand(f, i2)  cos = Reshape(ff, table)  gg = Expand(g, i2)  sin = Reshape(gg, table)
        even = Slice(x, i0, i4, i3, i2)  odd = Slice(x, i1, i4, i3, i2)  n = Neg(odd)  u = Unsqueeze(n, i4)
        v = Unsqueeze(even, i4)
        w = Concat<axis=4>(u, v)  t = Reshape(w, heads)  p = Mul(x, cos)  q = Mul(t, sin)  y = Add(p, q) }}""",
}


@pytest.mark.parametrize("name", ROTARY)
def test_rotation_fuses_to_rotary_embedding(name):
    op_types = list_ops(optimize_and_check(ROTARY[name], target="ort-cpu", trust_shapes=True))
    assert op_types.count("RotaryEmbedding") == 1
    assert not {"Mul", "Add", "Sub"} & set(op_types)
    assert op_types[-1] != "Concat"


def test_rotation_is_not_fused_if_table_halves_may_differ():
    text = f"""(float[B,2,S,4] x, float[S,4] cos, float[S,4] sin) => (float[B,2,S,4] y) <{INDICES}> {{
        {HALVES} {ROTATION} }}"""
    assert "RotaryEmbedding" not in list_ops(optimize_and_check(text, target="ort-cpu", trust_shapes=True))
