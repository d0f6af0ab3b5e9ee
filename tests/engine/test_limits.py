"""Rewriting terminates for any set of rules."""

from dataclasses import replace

import pytest

import onnxgraft
from tests.support import apply_rules, list_ops, load_catalogue_with, parse_graph


def test_builtin_default_that_cycles_is_disabled():
    catalogue = onnxgraft.load_rules()
    cycle = load_catalogue_with(
        "rule r { y = Sin(Cos(x))  y => Cos(Sin(x)) }  rule s { y = Cos(Sin(x))  y => Sin(Cos(x)) }"
    )
    catalogue.capabilities["mine"] = replace(cycle.capabilities["mine"], is_builtin=True)
    model = parse_graph("(float[2] x) => (float[2] y) { i = Identity(x) c = Cos(i) y = Sin(c) }")
    result = onnxgraft.optimize(model, rules=catalogue, verify=False)
    assert (list(result.left_out), list_ops(result.model)) == (["mine"], ["Cos", "Sin"])


def test_non_convergence_error_names_the_rules():
    rules = "rule there { y = Neg(x)  y => Mul(x, -1) }\nrule back { y = Mul(x, -1)  y => Neg(x) }"
    with pytest.raises(onnxgraft.InputError, match="does not converge") as raised:
        apply_rules(rules, "(float[2] x) => (float[2] y) { y = Neg(x) }")
    assert "mine/there at" in str(raised.value)
    assert "mine/back at" in str(raised.value)


DOUBLINGS = " ".join(f"let a{n + 1} = [a{n}, a{n}]" for n in range(60))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Sum(*a, *b, *c, *d, *e, *f, *g, *h)  where len(a) > 99  y => a[0]", "over 100,000 steps"),
        ("y = Sum(x, *_)  y => Add(x, tensor(0, float, [99999, 99999]))", "constant of over"),
        ("y = Sum(x, *_)  where len(range(1000000000000)) > 0  y => x", "list of over"),
        ("y = Sum(x, *_)  where len([[0 for i in range(60000)] for j in range(60000)]) > 0  y => x", "steps"),
        ("y = Sum(x, *_)  where prod([99 for i in range(60000)]) > 0  y => x", "integer of over"),
        (f"y = Sum(x, *_)  let a0 = [1]  {DOUBLINGS}  where a60 == a60  y => x", "list of over"),
        ("y = Sum(x, *_)  where len([range(60000)][[0 for i in range(60000)]]) > 0  y => x", "list of over"),
        ("y = Sum(x, *_)  where len([len(range(60000)) for i in range(60000)]) > 0  y => x", "steps"),
        ("y = Sum(x, *_)  let big = range(60000)  where len([len(big) for i in big]) > 0  y => x", "steps"),
        (
            "y = Sum(x, *_)  let t = tensor(1, float, [1000000])  where len([len(t) for i in range(9999)]) > 0  y => x",
            "steps",
        ),
        (
            "y = Sum(x, *_)  let t = take(tensor(1, float, [2, 99999]), [0 for i in range(9999)], 0)  y => x",
            "constant of",
        ),
        ("y = Sum(x, *_)  y => Sum(Neg(x), *[Add(x, i) for i in range(500)])", "does not converge"),
    ],
)
def test_unbounded_rule_exceeds_a_limit(body, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        apply_rules(f"rule r {{ {body} }}", f"(float[2] x) => (float[2] y) {{ y = Sum({', '.join('x' * 40)}) }}")
