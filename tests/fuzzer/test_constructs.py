"""Generation for each construct of the language, exact integers, empty tensors, and inputs with no defined result."""

import pytest

import onnxgraft
from tests.support import write_pack

# Each body has a `%s`, which is filled with a correct text and with a wrong one.
RULE_PAIRS = {
    "repetition": ("y = Abs(%s{1, 3}(x: float))  y => Abs(x)", "(Neg | Abs)", "(Neg | Relu)"),
    "long_repetition": ("y = Tanh(negated{%s}(e @ Exp(x)))  y => Tanh(Neg(e))", "3, 3", "3, 4"),
    "any_operator": (
        "y = _(a @ Neg(x: float))  where op(y) in %s  y => y with {a = x}",
        '["Abs", "Cos"]',
        '["Abs", "Sin"]',
    ),
    "unnamed_operator": ("y = _(a @ Neg(Neg(x)), *_, **_)  y => y with {a = %s}", "x", "Abs(x)"),
    "consumer_list": (
        "first = Mul(x: float, const _)  *ys = [Sub(x, c) for c in cs]  ys => [Add(x, Neg(%s)) for c in cs]",
        "c",
        "cs[0]",
    ),
    "constant_root": ("const w: float[_, _]  where max(abs(w)) > 50  w => Neg(%s)", "Neg(w)", "Clip(Neg(w), -50, 50)"),
    "block": ("y = Abs(x: float)  let n = halve(shape(x)[0])  y => Abs(Slice(x, [0], [%s]))", "2 * n", "n"),
    "fold": (
        "y = Sum(a: float, *xs)  y => fold x in %s from (total = a) { return Add(total, x) }",
        "xs",
        "xs[:1]",
    ),
    "variadic_operator": ("y = Total(a, b, *xs)  y => Sum(a, b, *%s)", "xs", "xs[1:]"),
    "unused_output": (
        "_, h = LSTM(Neg(x), w, r, hidden_size=H)  let _, last = LSTM(%s, w, r, hidden_size=H)  h => last",
        "Mul(x, -1)",
        "x",
    ),
    "narrow_integers": (
        "y = Mul(a: int64, b)  y => Cast(Neg(Mul(Neg(Cast(a, to=%s)), Cast(b, to=%s))), to=int64) ",
        "int64",
        "int32",
    ),
}
DEFINITIONS = """
pattern negated(x) { case Neg(x: float) }
fn halve(n) { let half = n // 2  where n % 14 == 0 and n > 0  return half }
operator Total(a, *others) { a: float  others: float  return fold x in others from (t = a) { return Add(t, x) } }
"""
# Correct rules, each with an example whose result is undefined or ill-conditioned.
UNDEFINED_RESULTS = {
    "pool": (
        "y = MaxPool(x, kernel_shape=[2, 2])  y => MaxPool(MaxPool(x, kernel_shape=[2, 1]), kernel_shape=[1, 2])",
        "(float[1,1,H,W] x) => (float[1,1,?,?] y) { y = MaxPool<kernel_shape=[2, 2]>(x) }",
    ),
    "weights": (
        """y = ConvTranspose(x: [_, _, _], const w: [_, _, 2])
        y => Conv(x, Transpose(Gather(w, [1, 0], axis=2), perm=[1, 0, 2]), pads=[1, 1])""",
        """(float[1,1,1] x) => (float[1,1,2] y) <float[1,1,2] w = {inf, 1}> { y = ConvTranspose(x, w) }""",
    ),
    "recurrence": (
        """_, h = RNN(x: T[3, _, _], const w, const r, hidden_size=_)
        h => fold t in range(3) from (state = none) {
          let term = MatMul(Gather(x, [t]), Transpose(w, perm=[0, 2, 1]))
          return Tanh(term if t == 0 else Add(term, MatMul(state, Transpose(r, perm=[0, 2, 1])))) }""",
        """(float[3,4,1] x) => (float[1,4,1] h) <float[1,1,1] w = {0.00001}, float[1,1,1] r = {30}> {
          y, h = RNN<hidden_size=1>(x, w, r) }""",
    ),
    "grid": (
        """y = GridSample(x: [_, _, 2, 2], g, padding_mode="reflection", align_corners=1)  where op(g) != "Neg"
        y => GridSample(Gather(Gather(x, [1, 0], axis=2), [1, 0], axis=3), Neg(g), padding_mode="reflection",
          align_corners=1)""",
        """(float[1,1,2,2] x) => (float[1,1,1,2] y) <float[1,1,2,2] g = {inf, 0.5, 0.5, -inf}> {
          y = GridSample<padding_mode="reflection", align_corners=1>(x, g) }""",
    ),
}
FLATTEN = "y = Flatten(x: [_, _, *_]%s)  %s  y => Reshape(x, [0, -1])"
EMPTY_EXAMPLE = 'matches "(float[0,2] x) => (float[0,2] y) { y = Flatten(x) }"'


def fuzz_bodies(directory, bodies, examples, **capability):
    """The result of each rule of `bodies`, by name."""
    rules = "".join(f"rule {name} {{ {body} }}\n" for name, body in bodies.items())
    (directory / "rules.graft").write_text(DEFINITIONS + rules)
    capability = {"flag": "mine", "numerics": "rounding", "sources": ["rules.graft"], **capability}
    pack = write_pack(directory / "pack.json", capabilities=[capability])
    return {result.rule.removeprefix("mine/"): result for result in onnxgraft.fuzz_rules(pack, examples=examples)}


@pytest.fixture(scope="module")
def right_results(tmp_path_factory):
    bodies = {name: template.replace("%s", right) for name, (template, right, _) in RULE_PAIRS.items()}
    bodies |= {name: f'{body}  matches """{example}"""' for name, (body, example) in UNDEFINED_RESULTS.items()}
    return fuzz_bodies(tmp_path_factory.mktemp("right"), bodies | {"nonempty": FLATTEN % ("", "nonempty x")}, 10)


@pytest.fixture(scope="module")
def wrong_results(tmp_path_factory):
    bodies = {name: template.replace("%s", wrong) for name, (template, _, wrong) in RULE_PAIRS.items()}
    bodies["when_empty"] = FLATTEN % ("", "")
    bodies["not_only_when_empty"] = f"{FLATTEN % (', axis=_', '')}  {EMPTY_EXAMPLE}"
    return fuzz_bodies(tmp_path_factory.mktemp("wrong"), bodies, 40)


@pytest.mark.parametrize("name", [*RULE_PAIRS, *UNDEFINED_RESULTS, "nonempty"])
def test_correct_rule_passes(right_results, name):
    result = right_results[name]
    assert result.passed and "own examples" not in str(result), str(result)


@pytest.mark.parametrize("name", [*RULE_PAIRS, "not_only_when_empty"])
def test_wrong_rule_has_a_counterexample_without_empty_tensors(wrong_results, name):
    result = wrong_results[name]
    assert result.counterexample and "empty tensors" not in str(result), str(result)


def test_rule_that_is_wrong_only_on_empty_tensors_is_told_so(wrong_results):
    result = wrong_results["when_empty"]
    assert result.counterexample and "only on empty tensors; add the line 'nonempty x'" in result.problems[-1]


def test_integers_are_exact_in_a_lossy_rule(tmp_path):
    bodies = {"r": "y = Abs(x: int32)  y => Max(x, Neg(x), 1)"}
    results = fuzz_bodies(tmp_path, bodies, 10, numerics="lossy", bound={"atol": 2})
    assert "integers are exact" in results["r"].problems[0]
