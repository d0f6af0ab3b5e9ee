"""Blocks, folds, repetitions, consumer lists, any-operator patterns, constant roots and list parameters."""

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

import onnxgraft
from onnxgraft.dsl.source import RuleError
from onnxgraft.errors import InputError
from tests.support import apply_rules, list_ops, load_catalogue_with, parse_graph, parse_model, run_model, write_pack

NEG = "(float[N,4] x) => (float[N,4] y) { y = Neg(x) }"

UNROLL_LSTM = """
rule unroll_lstm {
  y, last = LSTM(x: T[S, B, _], const w, const r, hidden_size=H)
  where is_fixed(S) and S > 0
  let zeros = Expand(tensor(0, T), [1, B, H])
  let h, c, steps = fold t in range(S) from (h = zeros, c = zeros) {
    let gates = Add(MatMul(Gather(x, [t]), Transpose(w, perm=[0, 2, 1])), MatMul(h, Transpose(r, perm=[0, 2, 1])))
    let i, o, f, g = Split(gates, [H, H, H, H], axis=2)
    let next_c = Add(Mul(Sigmoid(f), c), Mul(Sigmoid(i), Tanh(g)))
    let next_h = Mul(Sigmoid(o), Tanh(next_c))
    return next_h, next_c, next_h
  }
  y => Unsqueeze(Concat(*steps, axis=0), [1])
  last => h
}"""

SLICES_TO_SPLIT = """
rule slices_to_split {
  first = Slice(x, [0], _, [k])
  *parts = [Slice(x, [start], [stop], [k]) for start, stop in starts, stops]
  let order = argsort(starts)
  where len(parts) > 1 and starts < stops and [*starts[order], shape(x)[k]] == [0, *stops[order]]
  parts => Split(x, (stops - starts)[order], axis=k, outputs=len(parts))[argsort(order)]
}"""

CLAMP = "rule clamp { const w: floating  where max(abs(w)) > 2  w => Clip(w, -2, 2) }"


def optimize_with(rules, model, **options):
    return onnxgraft.optimize(model, rules=load_catalogue_with(rules), verify=False, **options).model


def explain_miss(rules, text):
    (explanation,) = onnxgraft.explain(parse_graph(text), "mine/r", rules=load_catalogue_with(rules))
    return str(explanation.to_json())


def make_guard_rule(condition, definitions=""):
    return f"{definitions} rule r {{ y = Neg(x) where {condition} y => Mul(x, -1) }}"


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("halve(6) == 3", True),
        ("halve(7) == 3", False),
        ("not halve(7) == 3", False),
        ("halve(7) == 3 or true", True),
        ("swap([1, 2, 3]) == [[2, 3], 1]", True),
        ("len(swap([])) >= 0", False),
        ('fail("no") == 1', False),
        ('not provably(fail("no"))', True),
        ("fold a in [1, 2, 3] from (total = 0) { return total + a } == 6", True),
        ("fold a in [] from (total = 5) { return total + a, a } == [5, []]", True),
        ("fold a, b in [1, 2], [3, 4] from (p = 0, q = 1) { return q, p + a * b, p } == [3, 9, [0, 1]]", True),
        ("fold a, b in [1, 2], [3] from (p = 0) { return p } == 0", False),
        ("fold a in [1, 2] from (x = 0) { return fold b in range(a) from (x = x) { return x + 1 } } == 3", True),
        ("fold a in [1, -1] from (p = 0) { where a > 0 return p } == 0", False),
    ],
)
def test_expression(condition, expected):
    definitions = """
        fn halve(n) { let half = n // 2  where half * 2 == n  return half }
        fn swap(xs) { let head, *tail = xs  return tail, head }"""
    assert (list_ops(apply_rules(make_guard_rule(condition, definitions), NEG)) == ["Mul"]) is expected


def test_pack_can_keep_its_own_fail():
    assert list_ops(apply_rules(make_guard_rule("fail(1, 2) == 3", "fn fail(a, b) = a + b"), NEG)) == ["Mul"]


def test_fold_unrolls_lstm():
    weights = ", ".join(map(str, np.random.default_rng(0).normal(size=16).round(2)))
    text = f"""(float[5,N,2] x) => (float[5,1,N,2] y, float[1,N,2] h)
        <float[1,8,2] w = {{{weights}}}, float[1,8,2] r = {{{weights}}}> {{ y, h = LSTM<hidden_size=2>(x, w, r) }}"""
    ops = list_ops(apply_rules(UNROLL_LSTM, text))
    assert "LSTM" not in ops and ops.count("Split") == 5


def test_fold_builds_chain_longer_than_recursion_limit():
    rule = "rule r { y = Neg(x) y => fold _ in range(21000) from (v = Mul(x, -1)) { return Identity(v) } }"
    assert len(optimize_with(rule, parse_graph(NEG), only="mine").graph.node) == 21001


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("fold a in range(60000) from (p = 0) { return fold b in range(9) from (q = p) { return q } }", "steps"),
        ("fold a in range(60000) from (p = []) { return [p] }", "nests lists"),
        ("fold a in range(99) from (p = [1]) { return [*p, *p] }", "list of over"),
        ("fold a in range(99) from (p = 3) { return p * p }", "256 bits"),
    ],
)
def test_fold_is_limited(expression, message):
    with pytest.raises(RuleError, match=message):
        apply_rules(make_guard_rule(f"{expression} == 0"), NEG)


def make_chain(ops):
    lines = "".join(f"v{index + 1} = {op}(v{index}) " for index, op in enumerate(ops.split()))
    return parse_graph(f"(float[N,4] x) => (float[N,4] y) {{ v0 = Exp(x) {lines} y = Tanh(v{len(ops.split())}) }}")


@pytest.mark.parametrize(
    ("pattern", "ops", "expected"),
    [
        ("Neg{0, 2}(Exp(x))", "", 2),
        ("Neg{0, 2}(Exp(x))", "Neg Neg", 4),
        ("Neg{0, 2}(Exp(x))", "Neg Neg Neg", 0),
        ("Neg{2, 3}(Exp(x))", "Neg", 0),
        ("Neg{1, 3}(x)", "Neg Neg Neg", 2),
        ("(Neg | Abs){1, 9}(Exp(x))", "Neg Abs Neg Abs Abs Neg", 8),
        ("_{0, 4}(Exp(x))", "Sin Cos", 4),
        ("_(_(Exp(x)))", "Sin Cos", 4),
        ("_(Exp(x))", "Sin Cos", 0),
    ],
)
def test_matched_node_count(pattern, ops, expected):
    matches = onnxgraft.find(make_chain(ops), f"y = Tanh({pattern})")
    assert sum(len(match.to_json()["nodes"]) for match in matches) == expected


@pytest.mark.parametrize(("second", "expected"), [("c", ["Identity"]), ("d", ["Mul", "Mul", "Neg"])])
def test_repeated_sub_pattern_shares_its_other_arguments(second, expected):
    rule = """pattern scaled(x, s) { case Mul(x, const s) }
        rule r { y = Neg(scaled{2, 2}(x, s)) where s == -1 y => Identity(Neg(x)) }"""
    text = f"""(float[N,4] x) => (float[N,4] y) <float c = {{-1}}, float d = {{2}}> {{
        a = Mul(x, c) b = Mul(a, {second}) y = Neg(b) }}"""
    assert list_ops(apply_rules(rule, text))[-len(expected) :] == expected


def make_slices(bounds, length):
    outputs = ", ".join(f"float[{stop - start},N] y{index}" for index, (start, stop) in enumerate(bounds))
    constants = ", ".join(f"int64[1] c{bound} = {{{bound}}}" for bound in range(length + 1))
    lines = " ".join(f"y{index} = Slice(x, c{start}, c{stop})" for index, (start, stop) in enumerate(bounds))
    return f"(float[{length},N] x) => ({outputs}, float[{length},N] n) <{constants}> {{ n = Neg(x) {lines} }}"


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ([(0, 2), (2, 7)], ["Split"]),
        ([(6, 7), (1, 3), (0, 1), (4, 6), (3, 4)], ["Split"]),
        ([(0, 2), (3, 7)], ["Slice", "Slice"]),
    ],
)
def test_consumer_list(bounds, expected):
    assert sorted(list_ops(apply_rules(SLICES_TO_SPLIT, make_slices(bounds, 7)))) == ["Neg", *expected]


def test_consumer_list_element_can_stay():
    rule = """rule r {
        first = Slice(x, [0], [2])  *parts = [Slice(x, [start], _) for start in starts]
        let a, b = Split(x, [2, 5])
        parts => [[a, part, b][start] for part, start in parts, starts] }"""
    assert sorted(list_ops(apply_rules(rule, make_slices([(0, 2), (1, 3), (2, 7)], 7)))) == ["Neg", "Slice", "Split"]


def test_any_operator_is_rebuilt():
    rule = "rule r { y = _(operand @ Neg(Neg(x)), *_, **_) y => y with {operand = x} }"
    text = """(float[N,4] x) => (float[N,4] y, float[N,1] z) <int64[1] k = {1}> {
        a = Neg(x) b = Neg(a) y = LeakyRelu<alpha=0.3>(b) c = Neg(y) d = Neg(c) z = ReduceSum(d, k) }"""
    assert sorted(list_ops(apply_rules(rule, text))) == ["LeakyRelu", "ReduceSum"]


def test_rebuilt_node_keeps_its_overload_and_the_type_of_an_empty_list():
    function = '<domain: "my", opset_import: ["": 18]> F <scales> (a) => (b) {{ b = {}(a) }}'.format
    text = f"g (float[2] x) => (float[2] y) {{ n = Neg(x)  y = my.F(n) }} {function('Sin')} {function('Cos')}"
    model = parse_model(text, '"": 18, "my": 1')
    model.functions[1].overload = model.graph.node[1].overload = "cosine"
    model.graph.node[1].attribute.append(helper.make_attribute("scales", [], attr_type=AttributeProto.FLOATS))
    result = optimize_with("rule r { y = _(n @ Neg(x), **_)  y => y with {n = Mul(x, -1)} }", model, only="mine")
    call = result.graph.node[1]
    assert (list_ops(result), call.overload, call.attribute[0].type) == (["Mul", "F"], "cosine", AttributeProto.FLOATS)


def test_any_operator_skips_version_pinned_node():
    model = parse_graph("(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis=1>(x) }", opset=11)
    assert not onnxgraft.find(model, "y = _(x, **_)")


@pytest.mark.parametrize("options", [{}, {"only": "mine"}])
def test_constant_root_is_replaced_for_all_consumers(options):
    model = parse_graph("""(float[2] x, bool c) => (float[2] y, float[2] z, float[2] w)
        <float[2] w = {1, 9}, float[2] v = {-5, 0}> {
        y = Add(x, w)
        z = If(c) <then_branch = a () => (float[2] p) { p = Mul(x, v) },
                   else_branch = b () => (float[2] q) { t = Mul(x, w) q = Add(t, v) }> }""")
    result = optimize_with(CLAMP, model, **options)
    for condition, expected in (True, [-2, 0]), (False, [-1, 2]):
        outputs = run_model(result, x=np.ones(2, np.float32), c=np.array(condition))
        assert [output.tolist() for output in outputs] == [[2, 3], expected, [1, 2]]


def test_large_constant_root_is_folded():
    model = parse_graph("(float[N,200] x) => (float[N,200] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.full((200, 200), 3, np.float32), "w"))
    result = optimize_with(CLAMP, model)
    assert list_ops(result) == ["MatMul"] and np.all(numpy_helper.to_array(result.graph.initializer[0]) == 2)


def test_constant_root_cannot_depend_on_an_input():
    rule = "rule r { y = Add(x, w)  const w  w => Max(w, Min(x, w)) }"
    text = "(float[2] x) => (float[2] y) <float[2] w = {1, 9}> { y = Add(x, w) }"
    assert list_ops(apply_rules(rule, text)) == ["Add"]


@pytest.mark.parametrize(("dtype", "expected"), [("float", ["Neg", "Add", "Add"]), ("int32", ["Max"])])
def test_variadic_operator(dtype, expected):
    rule = """operator Total(first, *others) {
          others: floating
          return fold x in others from (total = Neg(first)) { return Add(total, x) } }
        rule r { y = Max(a, *others) y => Total(a, *others) }"""
    model = parse_graph(f"({dtype}[2] a, {dtype}[2] b) => ({dtype}[2] y) {{ y = Max(a, b, a) }}")
    assert list_ops(optimize_with(rule, model, only="mine")) == expected


@pytest.fixture(scope="module")
def list_pack(tmp_path_factory):
    rule = {"name": "r", "match": "y = _(x)", "where": "op(y) in ops and rank(x) in ranks", "replace": "y => x"}
    parameters = {"ops": ["Neg"], "ranks": {"default": [2]}, "extra": []}
    capability = {"flag": "drop", "numerics": "exact", "parameters": parameters, "rules": [rule]}
    return onnxgraft.load_rules(write_pack(tmp_path_factory.mktemp("pack") / "pack.json", capabilities=[capability]))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ["Exp", "Abs", "Tanh"]),
        ({"drop.ops": "Abs, Exp", "drop.extra": "1,a"}, ["Neg", "Tanh"]),
        ({"drop.ops": ["Abs"], "drop.ranks": "[1, 2]"}, ["Exp", "Neg", "Tanh"]),
        ({"drop.ranks": ""}, ["Exp", "Neg", "Abs", "Tanh"]),
    ],
)
def test_list_parameter(list_pack, settings, expected, tmp_path):
    model, options = make_chain("Neg Abs"), {"rules": list_pack, "verify": False}
    result = onnxgraft.optimize(model, only="drop", set=settings, save_config=tmp_path / "c.json", **options)
    replayed = onnxgraft.optimize(model, config=tmp_path / "c.json", **options)
    assert list_ops(result.model) == list_ops(replayed.model) == expected


def test_list_parameter_checks_its_elements(list_pack):
    with pytest.raises(InputError, match=r"each element of drop\.ranks must be a number"):
        onnxgraft.optimize(make_chain(""), rules=list_pack, set={"drop.ranks": "1,two"})


@pytest.mark.parametrize(
    ("rules", "body", "expected"),
    [
        (make_guard_rule("f(x) == 1", 'fn f(x) = fail("no such layout")'), "y = Neg(x)", "It fails: no such layout"),
        (make_guard_rule("f(x)", "fn f(x) { where rank(x) == 3 return true }"), "y = Neg(x)", "rank(x) == 3"),
        (make_guard_rule("fold a in shape(x)[1:] from (p = 1) { return p * a } == 3"), "y = Neg(x)", "= 4"),
        ("rule r { y = Tanh(Neg{1, 2}(Exp(x))) y => x }", "a = Sin(x) b = Neg(a) y = Tanh(b)", "Sin 'a'"),
        ("rule r { y = Tanh(_(x)) y => x }", "y = Tanh(x)", "any operator"),
        ("rule r { y = Neg(x) *ys = [Mul(x, c) for c in cs] ys => cs }", "y = Neg(x)", "a further Mul"),
        ("rule r { const w  w => Neg(w) }", "y = Neg(x)", "a constant input"),
        ("rule r { y = Neg(x) nonempty y  y => Mul(x, -1) }", "y = Neg(x)", "may be empty"),
    ],
)
def test_explanation(rules, body, expected):
    assert expected in explain_miss(rules, f"(float[N,4] x) => (float[N,4] y) {{ {body} }}")


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("fn f(x) { let x = 1 return x }", "'x' already has a meaning"),
        ("fn f(x) { let a = b let b = 1 return a }", "'b' is used before its 'let'"),
        ("fn f(x) = fold a in x from (p = 0, q = 0) { return p }", "the next value of each of: p, q"),
        ("fn f(x) = fold a, b in x from (p = 0) { return p }", "one list for each name"),
        ("fn f(x) = fold a in x from (pi = 0) { return a }", "'pi' already has a meaning"),
        ("fn f(x) { let p, q = fold a in x from (p = 0) { return p, a, a } return p }", "3 results, not 2"),
        ("fn f(x) = [fold a in x from (p = 0) { return p }, a]", "'a' is not bound"),
        ("fn f(x) = Neg{1, 2}(x)", "a 'fold' builds a chain"),
        ("fn f(x) = _(x)", "name an operator here"),
        ("pattern p(x) { case abs{1, 2}(x) }", "'abs' is not a pattern"),
        (
            "pattern p(x) { case Neg{0, 32}(x) } pattern q(x) { case p{0, 32}(x) } pattern r(x) { case q{0, 9}(x) }",
            "5000",
        ),
        ("rule r { *ys = [Neg(x) for x in xs] ys => xs }", "needs another line"),
        ("rule r { y = Neg(x) *ys = [x for c in cs] ys => cs }", "a list of consumers is written"),
        ("rule r { y = Add(x, const w) w => Neg(w) }", "add the line 'const w'"),
        ("rule r { y = Add(x, w) const w  w => Neg(w) y => x }", "either constants or the results"),
        ("rule r { y = Neg(x) nonempty z  y => x }", "'z' is not bound"),
        ("operator Op(x) { nonempty x return x }", "belongs in a rule"),
    ],
)
def test_error(rules, message):
    with pytest.raises(RuleError, match=message):
        load_catalogue_with(rules)
