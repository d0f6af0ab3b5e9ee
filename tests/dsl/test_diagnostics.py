import pytest

from onnxgraft import InputError, load_rules


def get_load_error(tmp_path, text):
    (tmp_path / "mine.graft").write_text(text)
    with pytest.raises(InputError) as raised:
        load_rules(tmp_path / "mine.graft")
    return str(raised.value).replace(f"{tmp_path}/", "")


def test_error_has_location_caret_and_suggestion(tmp_path):
    assert get_load_error(tmp_path, "rule r {\n  y = Relu(Transpos(x))\n  y => x\n}") == (
        "mine.graft:2:12: unknown operator 'Transpos'; did you mean 'Transpose'?\n"
        "    y = Relu(Transpos(x))\n"
        "             ^^^^^^^^"
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(x y => x", "1:21: unexpected 'y'; expected ')'"),
        ("y = Relu(x) $ y => x", "unexpected character '$'"),
        ("y = Relu(x) wher rank(x) y => x", "did you mean 'where'?"),
        ("y = Relu(x)", "unexpected '}'"),
        ("y = Relu(x) y -> x", "a replacement is written 'y => ...'"),
        ("Relu(Relu(x)) => Relu(x)", "a line starts with a name"),
        ("a = Neg(x) b = Abs(x) a, b => x, x", "each root on a line of its own"),
        ("y = Max(*xs) y => Max(Neg(x) for x in xs)", "write *[... for x in xs]"),
        ("y = Max(*xs) y => Max([Neg(x) for x in xs])", "write '*' before this list"),
        ("y = Max(xs...) y => y", "write *xs"),
        ("y = Relu(x) where x.shape[0] > 1 y => x", "write shape(x)"),
        ("y = Relu(x) where rank(x) > 1 && true y => x", "write 'and', 'or' and 'not'"),
        ("y = Relu(x) where rank(x) > 1 || true y => x", "write 'and', 'or' and 'not'"),
        ("y = Relu(x) where rank(x) = 1 y => x", "write '==' to compare"),
        ("y = Relu(x) where rank(x) ** 2 > 1 y => x", "write pow(a, b)"),
        ("y = Relu(x) if rank(x) > 1 y => x", "a guard starts with 'where'"),
        ("y = Relu(x); y => x", "lines need no separator"),
        ("y = Pad(x, p, mode='edge') y => x", "double quotes"),
        ("y = x * Tanh(x) y => x", "Mul(a, b) matches a node"),
        ("y = Mul(x, Log(1 + Exp(x))) y => x", "Add(a, b) matches a node"),
        ("y = Relu(a - b) y => a", "Sub(a, b) matches a node"),
        ("y = relu(x) y => x", "unknown function or pattern 'relu'; did you mean 'Relu'?"),
        ("y = com.microsoft.Gelo(x) y => x", "did you mean 'com.microsoft.Gelu'?"),
        ("y = Transpose(x, prem=p) y => x", "Transpose has no attribute 'prem'; did you mean 'perm'?"),
        ("y = Relu(x, z) y => x", "Relu takes the inputs (X), but is given 2"),
        ("y = Relu(x) y => Add(x)", "Add takes the inputs (A, B), but is given 1"),
        ("y = Concat(*xs) y => xs[0]", "Concat needs its attribute 'axis'"),
        ("y = Softmax(x, axis=[1]) y => x", "'axis' of Softmax is one int, not a list"),
        ("y = Transpose(x, perm=1) y => x", "'perm' of Transpose is of type ints"),
        ("y = Relu(value) y => valeu", "'valeu' is not bound by the pattern; did you mean 'value'?"),
        ("y = Relu(x) where n > 1 let n = rank(x) y => x", "'n' is used before its 'let'"),
        ("y = Relu(x) where rnk(x) > 1 y => x", "did you mean 'rank'?"),
        ("y = Relu(x) where rank(x, 1) y => x", "'rank' takes (x), not 2"),
        ("y = Relu(x: flaot) y => x", "did you mean 'float'?"),
        ("y = Relu(x) z => x", "no line says 'z = ...'"),
        ("y = Relu(x) x => y", "no line says 'x = ...'"),
        ("y = Relu(x) y => x y => x", "'y' is replaced twice"),
        ("y = Relu(x) z = Neg(w) y => x", "shares no value with the rest"),
        ("a, b = Relu(x) a => x", "Relu has at most 1 output"),
        ("y = Relu(_) y => _", "'_' has no value"),
        ("y = Relu(x) y => Neg?(x)", "only has a meaning in a pattern"),
        ("y = Relu(x) y => (Neg | Abs)(x)", "name one operator here"),
        ("y = Add(a, b) y => y with {c = a}", "'c' is neither an input nor an attribute"),
        ("y = Relu(x) y => x with {x = x}", "'with' needs a name bound to an operator call"),
        ("y = Unsqueeze(x, a, axes=a) y => x", "already given by position"),
        ("y = " + "Neg(" * 5000 + "x" + ")" * 5000 + " y => x", "nested more than 100 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_rule_is_reported(tmp_path, body, message):
    assert message in get_load_error(tmp_path, f"rule r {{ {body} }}")


DOUBLING = "pattern p0(x) { case Neg(x) }\n" + "".join(
    f"pattern p{n + 1}(x) {{ case Add(p{n}(x), p{n}(x)) }}\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pattern p(x) { case Neg(p(x)) }", "'p' is defined in terms of itself"),
        ("pattern p(x, s) { case Mul(x, s) case x }", "this case gives 's' no value"),
        ("pattern Big(x) { case x }", "must start with a small letter"),
        ("ops Relu = Add | Sub", "'Relu' is built in"),
        ("ops E = Add | Sbu", "did you mean 'Sub'?"),
        ("fn f(a) = a\nfn f(b) = b", "'f' is already defined at mine.graft:1:1"),
        ("rule r { y = Neg(x) y => x }\nrule r { y = Abs(x) y => x }", "'r' is already defined"),
        ("rule r { y = Neg(x)", "the text ends too early"),
        (DOUBLING, "over 5000 parts"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_definition_is_reported(tmp_path, text, message):
    assert message in get_load_error(tmp_path, text)
