import pytest

from onnxgraft.dsl.vocabulary import FUNCTIONS
from onnxgraft.engine.compiler.functions import IMPLEMENTATIONS
from tests.support import apply_rules, list_ops


def make_graph_text(body, inputs="x", outputs="y", constants=""):
    def declare_values(names):
        return ", ".join(f"float[N,4] {name}" for name in names.split())

    initializers = f"<{constants}>" if constants else ""
    return f"({declare_values(inputs)}) => ({declare_values(outputs)}) {initializers} {{ {body} }}"


def is_matched(pattern, graph, opset=18):
    """Whether `y = pattern` matches. The replacement marks y, which is right whatever was matched."""
    rule = f'rule r {{ y = {pattern} where "Identity" not in consumers(y) y => Identity(y) }}'
    return "Identity" in list_ops(apply_rules(rule, graph, opset))


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        ("Add(Neg(a), b)", "n = Neg(x) y = Add(z, n)", True),
        ("Sub(Neg(a), b)", "n = Neg(x) y = Sub(z, n)", False),
        ("Sub{Neg(a), b}", "n = Neg(x) y = Sub(z, n)", True),
        ("Add(a, a)", "y = Add(x, z)", False),
        ("Add(a, a)", "y = Add(x, x)", True),
        (
            'Add(Neg(a), Neg(b)) where is_output(a) or op(a) == "Abs"',
            "s = Abs(z) m = Neg(x) n = Neg(s) y = Add(m, n)",
            True,
        ),
        ("(Relu | Tanh)(a)", "y = Tanh(x)", True),
        ("Tanh(n @ Neg?(a)) where has(n)", "y = Tanh(x)", False),
        ("Tanh(n @ Neg?(a)) where not has(n)", "y = Tanh(x)", True),
        ("Tanh(Neg?(Neg(a)))", "n = Neg(x) y = Tanh(n)", True),
        ("Tanh(Neg(a) | Abs(a))", "n = Abs(x) y = Tanh(n)", True),
        ("LeakyRelu(a)", "y = LeakyRelu<alpha = 0.5>(x)", False),
        ("LeakyRelu(a)", "y = LeakyRelu<alpha = 0.01>(x)", True),
        ("LeakyRelu(a, alpha=0.01)", "y = LeakyRelu(x)", True),
        ("LeakyRelu(a, **_)", "y = LeakyRelu<alpha = 0.5>(x)", True),
        ("Elu(Elu(a, **r), **r)", "e = Elu<alpha = 1.0>(x) y = Elu(e)", True),
        ("Elu(Elu(a, **r), **r)", "e = Elu<alpha = 2.0>(x) y = Elu(e)", False),
        ("Softmax(a, axis=-1)", "y = Softmax<axis = 1>(x)", True),
        ("Softmax(a, axis=k) where k == 1 and k == -1 and k > 0", "y = Softmax(x)", True),
        ("Softmax(a)", "y = Softmax<axis = 0>(x)", False),
        ("Sum(*_, Neg(a), *rest) where len(rest) == 1", "n = Neg(x) y = Sum(n, z, n, x)", True),
        ("Sum(*[Neg(a) for a in xs]) where len(xs) == 3", "m = Neg(x) n = Neg(z) y = Sum(m, n, m)", True),
        ("Sum(*[Neg(a) for a in xs])", "m = Neg(x) y = Sum(m, z, m)", False),
        ("Sum(*[Mul(a, s) for a in xs])", "m = Mul(z, x) n = Mul(z, z) y = Sum(m, n)", True),
        ("Sum(*[Sub(a, s) for a in xs])", "m = Sub(z, x) n = Sub(z, z) y = Sum(m, n)", False),
        ("Relu(a: float[n, 4])", "y = Relu(x)", True),
        ("Relu(a: integer)", "y = Relu(x)", False),
        ("Add(a: T[*lead, d], b: T[*lead, 2 * d - 4])", "y = Add(x, x)", True),
        ("Add(a: T[*lead, d], b: T[*lead, d])", "y = Add(x, z)", False),
        ("Relu(a: [n, n])", "y = Relu(x)", False),
        ("Relu(a: [n, _]) where n != 4", "y = Relu(x)", False),
        ("Relu(a: [n, _]) where not n == 4", "y = Relu(x)", False),
        ("Relu(a: [n, d]) where n == 4 or d == 4", "y = Relu(x)", True),
        ("Relu(a: [n, _]) where not provably(n == 4) and n + 1 > n", "y = Relu(x)", True),
        ("Relu(a) where not shape(a)[5] == 1", "y = Relu(x)", False),
    ],
)
def test_pattern_matches_only_the_expected_graphs(pattern, body, expected):
    assert is_matched(pattern, make_graph_text(body, "x z")) is expected


@pytest.mark.parametrize(
    ("pattern", "constant", "expected"),
    [
        ("Add(_, 0)", "float c = {0}", True),
        ("Add(_, 0)", "float c = {1e-30}", False),
        ("Add(_, 0.1)", "float[1,1] c = {0.1}", True),
        ("Add(_, 0)", "float[4] c = {0, 0, 0, 0}", False),
        ("Add(_, const c) where c == 0", "float[4] c = {0, 0, 0, 0}", True),
        ("Add(_, const c) where c != 0", "float[4] c = {1, 0, 1, 1}", False),
        ("Add(_, ~sqrt(2))", "float c = {1.4142137}", True),
        ("Add(_, ~sqrt(2))", "float c = {1.414}", False),
        ("Add(_: [_, d], 1 / d)", "float c = {0.25}", True),
        ("Add(_, [1, a, *_]) where a == 2", "float[4] c = {1, 2, 3, 4}", True),
    ],
)
def test_constant_pattern_matches_only_the_expected_values(pattern, constant, expected):
    assert is_matched(pattern, make_graph_text("y = Add(x, c)", constants=constant)) is expected


def test_single_element_that_raises_the_rank_is_not_a_scalar():
    graph = "(float[4] x) => (float[1,4] y) <float[1,1] c = {0}> { y = Add(x, c) }"
    assert not is_matched("Add(_, 0)", graph)
    assert not is_matched("Add(_, _: scalar)", graph)


def test_overridable_initializer_is_not_a_constant():
    assert not is_matched("Add(_, const _)", "(float[2] x, float[2] c = {1, 2}) => (float[2] y) { y = Add(x, c) }")


def test_inputs_and_outputs_that_are_not_mentioned_must_be_absent():
    clip = make_graph_text('y = Clip(x, "", c)', constants="float c = {1}")
    assert not is_matched("Clip(a)", clip)
    assert is_matched("Clip(a, max=1)", clip)
    assert not is_matched(
        "Split(a, **_)", "(float[4] x) => (float[2] y, float[2] z) { y, z = Split<num_outputs = 2>(x) }"
    )


@pytest.mark.parametrize(
    ("opset", "body"),
    [(11, "y = ReduceSum<axes = [-1]>(x)"), (18, "a = Constant<value_ints = [1]>() y = ReduceSum(x, a)")],
)
def test_pattern_matches_across_opsets(opset, body):
    assert is_matched("ReduceSum(a, axes=[-1])", f"(float[N,4] x) => (float[N,1] y) {{ {body} }}", opset)


def test_defaults_that_depend_on_shapes_are_filled_in():
    assert is_matched("Transpose(a, perm=[1, 0])", "(float[N,4] x) => (float[4,N] y) { y = Transpose(x) }")
    graph = "(float[N,4] x) => (float[?,4] y) <int64[1] a = {0}, int64[1] b = {1}> { y = Slice(x, a, b) }"
    assert is_matched("Slice(x, _, _, [0], [1])", graph)


def test_sub_patterns_bind_their_parameters_case_by_case():
    rules = """
    pattern scaled(x, s) {
      case Mul(x, const c: scalar)  let s = item(c)
      case Div(x, const c: scalar)  let s = 1 / item(c)
    }
    fn product(a, b) = a * b
    rule r { y = scaled(scaled(x, a), b)  y => Mul(x, product(a, b)) }
    """
    result = apply_rules(
        rules, make_graph_text("m = Mul(c, x) y = Div(m, d)", constants="float c = {3}, float d = {4}")
    )
    assert list_ops(result) == ["Mul"]


def test_with_keeps_the_operator_and_the_operand_order():
    rules = "rule r { y = (Sub | Div){i @ Identity(a), b}  y => y with {i = a, b = Neg(Neg(b))} }"
    result = apply_rules(rules, make_graph_text("i = Identity(x) y = Sub(z, i)", "x z"))
    assert list_ops(result) == ["Neg", "Neg", "Sub"]


def test_a_replacement_can_be_built_for_each_input():
    rules = "rule r { y = Relu(c @ Concat(*xs, axis=_))  y => c with {xs = [Relu(x) for x in xs]} }"
    graph = "(float[N,4] x, float[N,4] z) => (float[N,8] y) { c = Concat<axis = -1>(x, z) y = Relu(c) }"
    assert list_ops(apply_rules(rules, graph)) == ["Relu", "Relu", "Concat"]


def test_all_outputs_of_a_node_can_be_matched():
    rules = "rule r { *parts = Split(x, *_, axis=k, **_)  y = Concat(*parts, axis=k)  y => x }"
    body = "a, b = Split<axis = 1, num_outputs = 2>(x) c = Concat<axis = -1>({}) y = Neg(c)"
    assert list_ops(apply_rules(rules, make_graph_text(body.format("a, b")))) == ["Neg"]
    assert list_ops(apply_rules(rules, make_graph_text(body.format("b, a")))) == ["Split", "Concat", "Neg"]


def test_call_with_an_output_count_returns_a_list():
    rules = """rule r { y = Relu(x: [_, 4])
      y => Concat(*[Relu(half) for half in Split(x, [2, 2], axis=1, outputs=2)], axis=1) }"""
    result = apply_rules(rules, "(float[N,4] x) => (float[N,4] y) { y = Relu(x) }")
    assert list_ops(result) == ["Split", "Relu", "Relu", "Concat"]


def test_has_reports_whether_an_output_is_present():
    rules = "rule r { y, mask = Dropout(x, **_)  where not has(mask)  y => Neg(Neg(x)) }"
    graph = "(float[N] x) => (float[N] y) {{ {} = Dropout(x) }}"
    assert list_ops(apply_rules(rules, graph.format("y"))) == ["Neg", "Neg"]
    assert list_ops(apply_rules(rules, graph.format("y, mask"))) == ["Dropout"]


def test_symbolic_dimensions_are_computed_at_run_time():
    rules = "rule r { y = Flatten(x: [a, b, c], axis=2)  y => Reshape(x, [a * b, c], allowzero=1) }"
    result = apply_rules(rules, "(float[N,M,4] x) => (float[?,4] y) { y = Flatten<axis = 2>(x) }")
    assert sorted(list_ops(result)) == ["Concat", "Mul", "Reshape", "Shape", "Shape"]


def test_every_declared_builtin_has_an_implementation():
    assert IMPLEMENTATIONS.keys() == {name for name, builtin in FUNCTIONS.items() if not builtin.is_special_form}
