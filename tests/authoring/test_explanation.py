import pytest

import onnxgraft
from tests.support import parse_graph, write_pack

X = "(float[2,3] x) => (float[2,3] y)"
MISH = "y = Mul(x, Tanh(Softplus(x)))", "", "y => Mish(x)"
MISH_NODES = "s = Softplus(x)  t = Tanh(s)  y = Mul(t, x)"


def write_rule(directory, form, match, where, replace, **capability):
    """The rule `r` of the capability `mine`, in a rule file or inline in a pack."""
    entry = {"flag": "mine", "numerics": "rounding", "default": True, **capability}
    if form == "graft":
        guard = f"  where {where}\n" if where else ""
        (directory / "mine.graft").write_text(f"rule r {{\n  {match}\n{guard}  {replace}\n}}\n")
        entry["sources"] = ["mine.graft"]
    else:
        entry["rules"] = [{"name": "r", "match": match, "replace": replace, **({"where": where} if where else {})}]
    return write_pack(directory / "mine.json", capabilities=[entry])


@pytest.fixture(params=["graft", "json"])
def explain_rule(request, tmp_path):
    def run_explain(rule, graph, model_opset=18, capability=None, **options):
        pack = write_rule(tmp_path, request.param, *rule, **capability or {})
        (explanation,) = onnxgraft.explain(parse_graph(graph, model_opset), "r", rules=pack, **options)
        return explanation

    run_explain.file = tmp_path / f"mine.{request.param}"
    return run_explain


# rule, graph, opset of the model; then the kind, the underlined text, the node, what was expected and what was found
MISSES = {
    "operator": (
        (MISH, X + "{ s = Relu(x)  t = Tanh(s)  y = Mul(t, x) }", 18),
        ("operator", "Softplus(x)", "Tanh 't'", "Softplus", "Relu 's': float[2, 3]"),
    ),
    "one of several operators": (
        (("y = Neg(Abs(x) | Relu?(Sign(x)))", "", "y => x"), X + "{ e = Exp(x)  y = Neg(e) }", 18),
        ("operator", "Abs(x) | Relu?(Sign(x))", "Neg 'y'", "Abs or Relu or Sign", "Exp 'e': float[2, 3]"),
    ),
    "attribute": (
        (("y = Softmax(x, axis=1)", "", "y => x"), X + "{ y = Softmax<axis=0>(x) }", 18),
        ("attribute", "1", "Softmax 'y'", "axis=1", "axis=0"),
    ),
    "list attribute": (
        (("y = Transpose(x, perm=[0, 1])", "", "y => x"), "(float[2,2] x) => (float[2,2] y) { y = Transpose(x) }", 18),
        ("attribute", "[0, 1]", "Transpose 'y'", "perm=[0, 1]", "perm=[1, 0]"),
    ),
    "unmentioned attribute": (
        (("y = Neg(Elu(x))", "", "y => x"), X + "{ e = Elu<alpha=0.3>(x)  y = Neg(e) }", 18),
        ("attribute", "Elu(x)", "Elu 'e'", "the default alpha", "alpha=0.3"),
    ),
    "unmentioned input": (
        (("y = Sum(a, b)", "", "y => Add(a, b)"), X + "{ y = Sum(x, x, x) }", 18),
        ("inputs", "Sum(a, b)", "Sum 'y'", "2 input(s) of Sum", "also input 'x': float[2, 3]"),
    ),
    "unmentioned output": (
        (("y = Neg(Dropout(x))", "", "y => x"), X[:-1] + ", bool[2,3] m) { d, m = Dropout(x)  y = Neg(d) }", 18),
        (
            "outputs",
            "Dropout(x)",
            "Neg 'y'",
            "only the first output in use",
            "a use of output 1 of Dropout 'd': bool[2, 3]",
        ),
    ),
    "number": (
        (("y = Mul(0.5, Tanh(x))", "", "y => x"), X + "<float c = {0.25}> { t = Tanh(x)  y = Mul(t, c) }", 18),
        ("value", "0.5", "Mul 'y'", "0.5", "constant 0.25: float[]"),
    ),
    "computed number": (
        (("y = Div(x: [_, D], sqrt(D))", "", "y => x"), X + "<float c = {2}> { y = Div(x, c) }", 18),
        ("value", "sqrt(D)", "Div 'y'", "sqrt(D), where D = 3", "constant 2.0: float[]"),
    ),
    "repeated name": (
        (MISH, X + "{ n = Neg(x)  s = Softplus(n)  t = Tanh(s)  y = Mul(t, x) }", 18),
        ("value", "x", "Softplus 's'", "x, where x = input 'x': float[2, 3]", "Neg 'n': float[2, 3]"),
    ),
    "constant": (
        (("y = Sub(a, const w)", "", "y => a"), X + "{ r = Relu(x)  y = Sub(x, r) }", 18),
        ("constant", "const w", "Sub 'y'", "a constant", "Relu 'r': float[2, 3]"),
    ),
    "type": (
        (("y = Relu(x: float[N, N])", "", "y => x"), X + "{ y = Relu(x) }", 18),
        ("type", "float[N, N]", "Relu 'y'", "float[N, N]", "input 'x': float[2, 3]"),
    ),
    "guard": (
        (("y = Relu(x: T)", "T == float and shape(x)[1] > 2 * rank(x)", "y => x"), X + "{ y = Relu(x) }", 18),
        ("guard", "shape(x)[1] > 2 * rank(x)", "Relu 'y'", None, "shape(x)[1] = 3, 2 * rank(x) = 4"),
    ),
    "guard on a type": (
        (("y = Relu(x)", "dtype(x) == float16", "y => x"), X + "{ y = Relu(x) }", 18),
        ("guard", "dtype(x) == float16", "Relu 'y'", None, "dtype(x) = float"),
    ),
    "symbolic size": (
        (("y = Relu(x: [N])", "N > 1", "y => x"), "(float[n] x) => (float[n] y) { y = Relu(x) }", 18),
        ("unknown", "N > 1", "Relu 'y'", None, "N = n"),
    ),
    "unknown shape in a guard": (
        (("y = Relu(x)", "rank(x) == 2", "y => x"), "(float[] x) => (float[] y) { y = Relu(x) }", 18),
        ("unknown", "rank(x) == 2", "Relu 'y'", None, "x = input 'x': float of unknown shape"),
    ),
    "unknown shape in a type": (
        (("y = Relu(x: [_, _])", "", "y => x"), "(float[] x) => (float[] y) { y = Relu(x) }", 18),
        ("unknown", "[_, _]", "Relu 'y'", "[_, _]", "input 'x': float of unknown shape"),
    ),
    "second root": (
        (("y = Sin(x)  z = Cos(x)", "", "y => x  z => x"), X + "{ c = Cos(x)  y = Add(c, x) }", 18),
        (
            "operator",
            "Sin(x)",
            "Cos 'c'",
            "a further Sin after input 'x': float[2, 3]",
            "its consumers Cos 'c', Add 'y'",
        ),
    ),
    "one of a variadic": (
        (
            ("y = Sum(*[Neg(x) for x in xs])", "", "y => Neg(Sum(*xs))"),
            X + "{ a = Neg(x)  b = Abs(x)  y = Sum(a, b, a) }",
            18,
        ),
        ("operator", "Neg(x)", "Sum 'y'", "Neg", "Abs 'b': float[2, 3]"),
    ),
    "outside consumer": (
        (MISH, X[:-1] + ", float[2,3] z) { " + MISH_NODES + "  z = Neg(t) }", 18),
        (
            "consumer",
            "Tanh(Softplus(x))",
            "Tanh 't'",
            "no use outside the match",
            "Tanh 't' has a use outside the match, so its work would be done twice: it is read by Neg 'z'",
        ),
    ),
    "opset of the result": (
        (MISH, X + "{ " + MISH_NODES + " }", 17),
        ("opset", "Mish(x)", "Mul 'y'", None, "Mish needs opset 18, and this model and target allow 17"),
    ),
    "opset of the node": (
        (("y = Softmax(x, **_)", "", "y => x"), "(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax(x) }", 11),
        ("opset", "Softmax(x, **_)", "Softmax 'y'", "Softmax", "Softmax 'y' of opset 11"),
    ),
    "target": (
        (("y = Relu(x)", "", "y => com.microsoft.Gelu(x)"), X + "{ y = Relu(x) }", 18),
        ("target", "com.microsoft.Gelu(x)", "Relu 'y'", None, "the target portable has no com.microsoft.Gelu"),
    ),
    "replacement": (
        (("y = Relu(x)", "", "y => Transpose(x)"), X + "{ y = Relu(x) }", 18),
        ("replacement", "Transpose(x)", "Relu 'y'", None, "it would turn the shape [2, 3] into [3, 2]"),
    ),
}


@pytest.mark.parametrize(("arguments", "expected_values"), MISSES.values(), ids=MISSES)
def test_miss_reports_its_kind_span_and_values(explain_rule, arguments, expected_values):
    kind, text, node, expected, found = expected_values
    explanation = explain_rule(*arguments, only="mine")
    miss = explanation.misses[0].to_json()
    assert (explanation.fired, miss["kind"], miss["node"], miss["found"]) == ([], kind, node, found)
    assert miss["expected"] == expected or expected is None

    path, line, column = miss["location"].rsplit(":", 2)
    shown, carets = miss["excerpt"].split("\n")
    assert path == str(explain_rule.file)
    assert explain_rule.file.read_text().splitlines()[int(line) - 1][int(column) - 1 :].startswith(text)
    assert shown[carets.index("^") : len(carets)] == text


def test_disabled_capability_is_traced_as_if_enabled(explain_rule):
    graph = X + "{ " + MISH_NODES + " }"
    cases = [
        ({"default": False}, {}, "it is off by default"),
        ({}, {"disable": "mine"}, "it is disabled"),
        ({}, {"only": "fold-constants"}, "--only leaves it out"),
        ({"when": {"device": "npu"}}, {}, "it is not on by default for the target portable"),
        ({"conflicts": ["fold-constants"]}, {"enable": "fold-constants"}, "it conflicts with 'fold-constants'"),
    ]
    for capability, options, reason in cases:
        explanation = explain_rule(MISH, graph, capability=capability, **options)
        assert (explanation.off, explanation.fired) == (reason, ["Mul 'y'"])


def test_nearest_miss_has_the_fewest_mismatches(explain_rule):
    rule = "y = Add(Elu(a, alpha=2), Tanh(Sigmoid(Abs(b))))", "", "y => a"
    graph = """{ e = Elu<alpha=2.0>(x)  t = Tanh(x)  far = Add(e, t)
        f = Elu<alpha=3.0>(far)  a = Abs(x)  s = Sigmoid(a)  u = Tanh(s)  y = Add(u, f) }"""
    nearest, other = explain_rule(rule, X + graph, only="mine").misses
    assert (nearest.anchors, nearest.reason.found, nearest.is_only_fault) == (["Add 'y'"], "alpha=3.0", True)
    assert (other.anchors, other.reason.expected) == (["Add 'far'"], "Sigmoid")


def test_rule_is_matched_after_the_earlier_phases(explain_rule):
    graph = X + "{ s = Softplus(x)  i = Identity(s)  t = Tanh(i)  y = Mul(t, x) }"
    assert explain_rule(MISH, graph, capability={"phase": "fuse"}).fired == ["Mul 'y'"]


def test_rule_that_rewrote_the_node_first_is_named(explain_rule):
    explanation = explain_rule(("y = Tanh(Identity(x))", "", "y => Tanh(x)"), X + "{ i = Identity(x)  y = Tanh(i) }")
    assert list(explanation.taken) == ["Tanh 'y'"]
    assert explanation.taken["Tanh 'y'"].endswith("/remove_identity")
    assert explanation.misses[0].reason.found == "input 'x': float[2, 3]"


def test_later_phase_with_a_match_is_suggested(explain_rule):
    graph = "<float r = {1.4142135}, float one = {1}, float half = {0.5}> "
    graph += "{ d = Div(x, r)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half) }"
    notes = explain_rule(("y = Gelu(x)", "", "y => Relu(x)"), X + graph, 20).notes
    assert notes[0] == "The graph has no Gelu in the simplify phase."
    assert notes[1].startswith("It would fire at Gelu 'y' in the later fuse phase")


@pytest.mark.parametrize(("at", "found"), [("m", "Relu 'r'"), ("first", "Relu 'r'"), ("u", "Relu 'r'"), ("y", None)])
def test_at_takes_a_node_an_output_or_an_inner_node(explain_rule, at, found):
    graph = "{ r = Relu(x)  u = Tanh(r)  [first] m = Mul(x, u)  s = Softplus(m)  t = Tanh(s)  y = Mul(t, m) }"
    explanation = explain_rule(MISH, X + graph, at=at)
    assert [miss.reason.found.partition(":")[0] for miss in explanation.misses] == [found] * bool(found)
    assert explanation.fired == ["Mul 'y'"] * (not found)


def test_unknown_names_are_bad_input(explain_rule):
    with pytest.raises(onnxgraft.InputError, match="no node or value 'tanhh'; did you mean 'tanh'"):
        explain_rule(MISH, X + "{ tanh = Tanh(x)  y = Neg(tanh) }", at="tanhh")
    with pytest.raises(onnxgraft.InputError, match="unknown rule 'remove_identty'; did you mean 'remove_identity'"):
        onnxgraft.explain(parse_graph(X + "{ y = Neg(x) }"), "remove_identty")


def test_earlier_rewrite_that_keeps_the_match_is_not_reported(tmp_path):
    (path := tmp_path / "mine.graft").write_text(
        """rule first { y = Tanh(Sin(x))  y => Tanh(Cos(x)) }
        rule second { y = Tanh(x)  y => Erf(x) }
        rule third { y = Cos(Cos(x))  y => x }
        rule fourth { y = Cos(x)  y => Cosh(x) }"""
    )
    model = parse_graph(X + "{ s = Sin(x)  y = Tanh(s) }")
    _, second, third, _ = onnxgraft.explain(model, "mine", rules=path, only="mine")
    assert (second.fired, second.taken) == (["Tanh 'y'"], {})
    assert third.notes == ["No Cos is left in the simplify phase, after mine/fourth."]


def test_a_later_phase_is_suggested_for_a_miss_even_if_the_rule_fired_elsewhere(explain_rule):
    graph = """<float one = {1}> { s = Softplus(x)  t = Tanh(s)  m = Mul(t, x)
        n = Sin(x)  e = Exp(n)  p = Add(e, one)  l = Log(p)  u = Tanh(l)  z = Mul(u, n)  y = Max(m, z) }"""
    explanation = explain_rule(MISH, X + graph)
    assert explanation.fired == ["Mul 'm'"]
    assert explanation.notes[0].startswith("It would fire at Mul 'z' in the later fuse phase")


def test_nodes_added_by_the_rule_are_not_misses(explain_rule):
    rule = "y = Max(*[Tanh(x) for x in xs])", "", "y => Tanh(Max(*xs))"
    explanation = explain_rule(rule, X + "{ n = Sin(x)  a = Tanh(x)  b = Tanh(n)  y = Max(a, b) }", only="mine")
    assert (explanation.fired, explanation.misses) == (["Max 'y'"], [])
