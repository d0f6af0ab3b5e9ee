import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import (
    apply_rules,
    assert_same_results,
    list_ops,
    load_catalogue_with,
    optimize_and_check,
    parse_graph,
    run_model,
)

DOUBLE_NEGATION = "rule r { y = Neg(Neg(x))  y => x }"
SIBLINGS = """
rule r {
  a = MatMul(x, v: [K, M])
  b = MatMul(x, w: [K, N])
  let first, second = Split(MatMul(x, Concat(v, w, axis=1)), [M, N], axis=-1)
  a => first
  b => second
}
"""


def test_an_input_that_becomes_an_output_keeps_both_names():
    result = apply_rules(DOUBLE_NEGATION, "(float[2] x) => (float[2] y) { n = Neg(x) y = Neg(n) }")
    assert [(node.op_type, *node.input, *node.output) for node in result.graph.node] == [("Identity", "x", "y")]


def test_value_with_another_consumer_is_kept():
    graph = "(float[2] x) => (float[2] n, float[2] y) { n = Neg(x) m = Neg(n) y = Exp(m) }"
    assert list_ops(apply_rules(DOUBLE_NEGATION, graph)) == ["Neg", "Exp"]


def test_fusion_does_not_duplicate_a_matmul():
    rules = "rule r { y = Add(MatMul(a, b), c)  y => Gemm(a, b, c) }"
    graph = "(float[2,2] x) => (float[2,2] y{}) {{ m = MatMul(x, x) y = Add(m, x) }}"
    assert list_ops(apply_rules(rules, graph.format(""))) == ["Gemm"]
    assert list_ops(apply_rules(rules, graph.format(", float[2,2] m"))) == ["MatMul", "Add"]


def test_two_roots_are_replaced_together():
    graph = """(float[N,2] x, float[2,2] v, float[2,3] w) => (float[N,2] y, float[N,3] b) {
        a = MatMul(x, v) y = Relu(a) b = MatMul(x, w) }"""
    assert list_ops(apply_rules(SIBLINGS, graph)) == ["Concat", "MatMul", "Split", "Relu"]


def test_rewrite_that_creates_a_cycle_is_rejected():
    graph = "(float[2,2] x, float[2,2] v) => (float[2,2] b) { a = MatMul(x, v) w = Relu(a) b = MatMul(x, w) }"
    assert list_ops(apply_rules(SIBLINGS, graph)) == ["MatMul", "Relu", "MatMul"]


def test_rules_run_inside_subgraphs_and_keep_captured_values():
    graph = """(float[2] x, bool c) => (float[2] y) {
        n = Neg(x)
        y = If(c) <then_branch = a () => (float[2] p) { m = Neg(n) p = Neg(m) },
                   else_branch = b () => (float[2] q) { q = Exp(n) }> }"""
    result = apply_rules(DOUBLE_NEGATION, graph)
    branches = {attr.name: [node.op_type for node in attr.g.node] for attr in result.graph.node[1].attribute}
    assert (list_ops(result), branches) == (["Neg", "If"], {"then_branch": ["Identity"], "else_branch": ["Exp"]})
    assert run_model(result, x=np.ones(2, np.float32), c=np.array(True))[0].tolist() == [-1, -1]


def test_rules_run_inside_local_functions():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18, "local": 1]>
        g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 18]> F (v) => (r) { a = Neg(v) b = Neg(a) r = Exp(b) }""")
    result = onnxgraft.optimize(model, rules=load_catalogue_with(DOUBLE_NEGATION), only="mine", verify=False).model
    assert [node.op_type for node in result.functions[0].node] == ["Exp"]
    assert_same_results(model, result)


def test_if_with_a_known_condition_is_inlined():
    graph = """(float[N,2] x) => (float[N,2] y) <int64[1] two = {2}> {
        s = Shape<start = 1>(x) c = Equal(s, two)
        y = If(c) <then_branch = a () => (float[N,2] p) { p = Tanh(x) },
                   else_branch = b () => (float[N,2] q) { q = Exp(x) }> }"""
    assert list_ops(optimize_and_check(graph)) == ["Tanh"]


@pytest.mark.parametrize("replacement", ["Cast(x, to=double)", "Unsqueeze(x, [0])", "Mul(x, 1e6)", "Mul(x, 1e-12)"])
def test_changed_dtype_or_shape_or_out_of_range_constant_is_rejected(replacement):
    rules = f"rule r {{ y = Neg(x)  y => {replacement} }}"
    assert list_ops(apply_rules(rules, "(float16[2] x) => (float16[2] y) { y = Neg(x) }")) == ["Neg"]


def test_qdq_group_is_not_broken():
    rules = "rule r { y = Relu(x)  y => Max(x, 0) }"
    graph = (
        "(int8[4] x) => ({} y) <float s = {{0.5}}, int8 z = {{0}}> {{ d = DequantizeLinear(x, s, z) r = Relu(d) {} }}"
    )
    assert "Relu" in list_ops(apply_rules(rules, graph.format("int8[4]", "y = QuantizeLinear(r, s, z)")))
    assert "Relu" not in list_ops(apply_rules(rules, graph.format("float[4]", "y = Neg(r)")))


GELU = "rule r { y = Mul(Mul(x, Add(Erf(Div(x, ~sqrt(2))), 1)), 0.5)  y => Gelu(x) }"
OLD_GELU = """(float[N,2,2] x) => (float[N,2,2,1] y)
    <float r = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}> {{
    d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) g = Mul(m, half)
    s = Softmax<axis = {}>(g) y = Unsqueeze<axes = [3]>(s) }}"""


@pytest.mark.parametrize(
    ("target", "axis", "opset", "fused"),
    [("portable", 2, 11, False), ("ort-cpu", 2, 20, True), ("ort-cpu", 1, 11, False)],
)
def test_the_opset_rises_only_as_far_as_needed_allowed_and_possible(target, axis, opset, fused):
    result = apply_rules(GELU, OLD_GELU.format(axis), 11, target=target)
    assert (result.opset_import[0].version, "Gelu" in list_ops(result)) == (opset, fused)


def test_requested_opset_is_used_or_rejected():
    original = parse_graph(OLD_GELU.format(2), 11)
    result = onnxgraft.optimize(original, opset=13, verify=False).model
    assert result.opset_import[0].version == 13
    assert_same_results(original, result)
    with pytest.raises(onnxgraft.InputError, match="cannot convert to opset 13: Softmax 's'"):
        onnxgraft.optimize(parse_graph(OLD_GELU.format(1), 11), opset=13, verify=False)


def test_an_operator_that_the_target_lacks_is_not_built():
    rules = "rule r { y = Mul(x, Sigmoid(x))  y => com.microsoft.QuickGelu(x, alpha=1.0) }"
    graph = "(float[2] x) => (float[2] y) { s = Sigmoid(x) y = Mul(x, s) }"
    assert list_ops(apply_rules(rules, graph, target="ort-cpu")) == ["QuickGelu"]
    assert list_ops(apply_rules(rules, graph)) == ["Sigmoid", "Mul"]


def test_an_internal_operator_absorbs_its_neighbours_and_is_then_expanded():
    rules = """
    operator Scaled(x, bias?, factor=1.0) {
      let product = Mul(x, factor)
      return Add(product, bias) if has(bias) else product
    }
    rule start { y = Neg(x)  y => Scaled(x, factor=-1.0) }
    rule again { y = Scaled(Scaled(x, factor=a), factor=b)  y => Scaled(x, factor=a * b) }
    rule bias { y = Add(s @ Scaled(_, **_), b)  y => s with {bias = b} }
    """
    result = apply_rules(rules, "(float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) c = Neg(b) y = Add(x, c) }")
    assert list_ops(result) == ["Mul", "Add"]
    assert "onnxgraft" not in [entry.domain for entry in result.opset_import]


@pytest.mark.parametrize("distance", range(1, 8))
def test_failed_rule_is_retried_after_an_upstream_change(distance):
    """The Abs loses its other consumer, and so becomes a Neg, only after the last Relu has been looked index."""
    rules = f"""
    rule chain {{ y = {"Relu(" * distance}Neg(x){")" * distance}  y => Exp(x) }}
    rule drop {{ y = Sub(a, a)  y => tensor(0, float, [2]) }}
    rule late {{ y = Abs(x)  where uses(y) == 1  y => Neg(x) }}
    """
    relus = " ".join(f"r{index + 1} = Relu(r{index})" for index in range(distance))
    model = parse_graph(f"(float[2] x) => (float[2] r{distance}, float[2] z) {{ r0 = Abs(x) {relus} z = Sub(r0, r0) }}")
    result = onnxgraft.optimize(model, rules=load_catalogue_with(rules), only="mine", verify=False)
    assert list_ops(result.model) == ["Exp"]


def test_value_is_replaced_at_every_input_position_of_a_variadic_node():
    pairs = " ".join(
        f"e{index} = Elu<alpha = {index}.5>(x) n{index} = Neg(e{index}) m{index} = Neg(n{index})" for index in range(70)
    )
    operands = ["m0", "e1", *(f"m{index}" for index in range(70))]
    graph = f"(float[2] x) => (float[144] y) {{ {pairs} y = Concat<axis = 0>({', '.join(operands)}) }}"
    assert set(list_ops(apply_rules(DOUBLE_NEGATION, graph))) == {"Elu", "Concat"}


@pytest.mark.parametrize(("enable", "described"), [((), []), ("annotate-shapes", ["e"])])
def test_portable_adds_shapes_only_on_request(enable, described):
    result = optimize_and_check("(float[N] x) => (float[N] y) { i = Identity(x) e = Exp(i) y = Sin(e) }", enable=enable)
    assert [info.name for info in result.graph.value_info] == described


def test_portable_keeps_only_proven_declared_dimensions():
    graph = "(float[N,2] x) => (float[N,2] y) <float[M,2] e> { i = Identity(x) e = Exp(i) y = Sin(e) }"
    assert onnx.helper.printable_value_info(optimize_and_check(graph).graph.value_info[0]) == "%e[FLOAT, ?x2]"


def test_unfoldable_constant_node_requires_a_target_kernel():
    rules = "rule r { y = Mul(const a, const b)  y => Conv(a, b) }"
    graph = "() => (double[1,1,1] y) <double[1,1,1] a = {2}, double[1,1,1] b = {3}> { y = Mul(a, b) }"
    assert list_ops(apply_rules(rules, graph, target="ort-cpu")) == ["Mul"]


def test_only_option_disables_other_capabilities():
    graph = """(float[2] x) => (float[2] y) <float c = {2}> {
        dead = Exp(x) k = Sqrt(c) i = Identity(x) n = Neg(i) m = Neg(n) y = Add(m, k) }"""
    assert list_ops(apply_rules(DOUBLE_NEGATION, graph)) == ["Exp", "Sqrt", "Identity", "Add"]


def test_a_deep_chain_needs_no_recursion():
    body = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(30_001))
    model = parse_graph(f"(float[2] v0) => (float[2] v30001) {{ {body} }}")
    result = onnxgraft.optimize(model, rules=load_catalogue_with(DOUBLE_NEGATION), only="mine", verify=False)
    assert result.after == {"Neg": 1}
