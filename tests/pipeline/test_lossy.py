"""A lossy capability's bound covers only its own error."""

import pytest

import onnxgraft
from onnxgraft.errors import NotEquivalentError
from tests.support import parse_graph, write_pack

MODEL = """(float[N,4] x) => (float[N,4] y, float[N,4] z) <float scale = {10000}, float offset = {%s}> {
    large = Mul(x, scale)  y = Add(large, offset)  z = Sub(x, offset)
}"""


def make_capability(flag, match, replace, **bound):
    numerics = {"numerics": "lossy", "bound": bound} if bound else {"numerics": "exact"}
    return {"flag": flag, **numerics, "rules": [{"name": "rule", "match": match, "replace": replace}]}


def make_drop_add(**bound):
    return make_capability("drop-add", "y = Add(x, k)", "y => x", **bound)


def make_drop_sub(**bound):
    return make_capability("drop-sub", "y = Sub(x, k)", "y => x", **bound)


@pytest.fixture
def optimize_with(tmp_path):
    def optimize(text, *capabilities):
        pack = write_pack(tmp_path / "pack.json", capabilities=capabilities)
        return onnxgraft.optimize(parse_graph(text), rules=pack, only=[entry["flag"] for entry in capabilities])

    return optimize


def test_atol_is_absolute(optimize_with):
    verification = optimize_with(MODEL % 0.4, make_drop_add(atol=0.5)).verification
    assert verification.status == "verified"
    assert verification.max_absolute == pytest.approx(0.4, abs=0.01)
    with pytest.raises(NotEquivalentError, match="'drop-add' against the result without it"):
        optimize_with(MODEL % 60, make_drop_add(atol=0.5))


def test_rtol_is_relative(optimize_with):
    text = "(float[N,4] x) => (float[N,4] y) <float k = {%s}> { y = Mul(x, k) }"
    capability = make_capability("drop-mul", "y = Mul(x, k: scalar)", "y => x", rtol=0.01)
    assert optimize_with(text % 1.005, capability).verification.status == "verified"
    with pytest.raises(NotEquivalentError):
        optimize_with(text % 1.015, capability)


def test_bound_does_not_hide_a_wrong_exact_rule(optimize_with):
    with pytest.raises(NotEquivalentError, match="failing capability is 'drop-sub'"):
        optimize_with(MODEL % 0.4, make_drop_add(atol=0.5), make_drop_sub())


def test_each_capability_has_its_own_bound(optimize_with):
    assert optimize_with(MODEL % 0.4, make_drop_add(atol=0.5), make_drop_sub(atol=0.5)).exit_code == 0
    with pytest.raises(NotEquivalentError, match="failing capability is 'drop-sub'"):
        optimize_with(MODEL % 0.4, make_drop_add(atol=0.5), make_drop_sub(atol=0.1))


def test_bound_does_not_apply_to_an_output_that_no_lossy_rewrite_reaches(optimize_with):
    """The wrong exact rule fires only once the lossy rule has removed the other consumer of `t`."""
    text = """(float[N,4] x) => (float[N,4] y, float[N,4] z) <float k = {0.01}> {
        s = Tanh(x)  t = Mul(s, k)  y = Add(x, t)  z = Sub(x, t)
    }"""
    lossy = make_capability("drop-add", "y = Add(x, Mul(s, k))", "y => x", atol=0.5)
    wrong = make_capability("drop-sub", "y = Sub(x, t)", "y => x")
    wrong["rules"][0]["where"] = "uses(t) == 1"
    with pytest.raises(NotEquivalentError, match="the output 'z' differs"):
        optimize_with(text, lossy, wrong)


def test_bound_applies_to_the_output_despite_an_unrelated_discontinuity(optimize_with):
    text = """(float[N,4] x) => (float[N,4] y, float[N,4] z) <float scale = {10000}, float offset = {0.4}> {
        shifted = Add(x, offset)  y = Mul(shifted, scale)  z = Round(x)
    }"""
    with pytest.raises(NotEquivalentError, match="the output 'y' differs"):
        optimize_with(text, make_drop_add(atol=0.5))


def test_l2_is_relative_to_the_norm(optimize_with):
    """The offset is small beside the norm of `y`, but not beside its elements near 0."""
    text = "(float[N,64] x) => (float[N,64] y) <float k = {%s}> { r = Sin(x)  y = Add(r, k) }"
    verification = optimize_with(text % 0.005, make_drop_add(l2=0.02)).verification
    assert (verification.status, verification.tolerances["float32"].l2) == ("verified", 0.02)
    for offset, bound in (0.005, {"rtol": 0.02}), (0.05, {"l2": 0.02}):
        with pytest.raises(NotEquivalentError):
            optimize_with(text % offset, make_drop_add(**bound))


def test_l2_does_not_cover_nan(optimize_with):
    capability = make_capability("drop-abs", "y = Sqrt(Abs(x))", "y => Sqrt(x)", l2=10)
    with pytest.raises(NotEquivalentError):
        optimize_with("(float[N,64] x) => (float[N,64] y) { a = Abs(x)  y = Sqrt(a) }", capability)
