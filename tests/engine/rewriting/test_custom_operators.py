"""Operators that a pack declares and that stay in the saved model."""

from dataclasses import replace

import onnx
import pytest

import onnxgraft
from tests.support import (
    assert_same_results,
    list_ops,
    load_catalogue_with,
    make_random_feeds,
    parse_graph,
    parse_model,
)

RULES = """
operator acme.Leaky(x, bias?, alpha=0.5) {
  x: floating
  return LeakyRelu(Add(x, bias) if has(bias) else x, alpha=alpha)
}
rule use_leaky { y = LeakyRelu(x, alpha=a)  y => acme.Leaky(x, alpha=a) }
rule absorb_bias { y = acme.Leaky(Add(x, b), alpha=a)  y => acme.Leaky(x, b, alpha=a) }

operator acme.Rows(x) { x: [B, S, D]  return Reshape(x, [B * S, D]) }
rule use_rows { y = Flatten(x, axis=2)  y => acme.Rows(x) }

operator acme.Mean(x, axes) { return ReduceMean(x, axes) }
rule use_mean { y = ReduceMean(x, const axes)  y => acme.Mean(x, axes) }

operator acme.Both(x) { return acme.Leaky(Sin(x)), Cos(x) }
rule use_both { y = LeakyRelu(Sin(x), alpha=0.5)  y => acme.Both(x) }

operator acme.NeedsOpset20(x) { return Gelu(x) }
operator acme.Step(x) { return Floor(x) }
rule merge_exp { y = Mul(Exp(a), Exp(b))  y => Exp(Add(a, b)) }

external operator Square_TRT(x) { return Mul(x, x) }
rule use_square { y = Pow(x, 2)  y => Square_TRT(x) }

external operator Detect_TRT(x, count=2) { x: T[B, *_]  returns T[B, count], int32[_] }
"""
LEAKY = "(float[N,2] x) => (float[N,2] y) { y = LeakyRelu<alpha=0.25>(x) }"
THREE_CALLS = """(float[N,2] x, float[5] z) => (float[N,2] a, float[5] b, float[N,2] c) {
  a = LeakyRelu<alpha=0.25>(x)  b = LeakyRelu<alpha=0.25>(z)  c = LeakyRelu<alpha=0.75>(x) }"""


def optimize(model, listed=(), target="portable", verify=False, **options):
    """Optimise with `RULES`, for `target` with kernels for the float operators `listed`."""
    catalogue = load_catalogue_with(RULES)
    base = catalogue.get_target(target)
    kernels = base.operators | dict.fromkeys(listed, frozenset([onnx.TensorProto.FLOAT]))
    catalogue = replace(catalogue, targets=catalogue.targets | {"acme": replace(base, name="acme", operators=kernels)})
    return onnxgraft.optimize(model, rules=catalogue, target="acme", verify=verify, **options)


def optimize_and_compare(text, opset=18, **options):
    original = parse_graph(text, opset)
    assert_same_results(original, model := optimize(original, **options).model)
    return model


def parse_custom(text):
    return parse_model(f"g {text}", '"": 18, "acme": 1')


def test_each_distinct_body_is_one_function():
    model = optimize_and_compare(THREE_CALLS)
    assert list_ops(model) == ["Leaky", "Leaky", "Leaky_2"]
    assert [(function.domain, function.name) for function in model.functions] == [
        ("acme", "Leaky"),
        ("acme", "Leaky_2"),
    ]
    assert list_ops(optimize(model, ["acme.Leaky"]).model) == ["Leaky"] * 3


def test_target_without_functions_gets_the_body():
    model = optimize_and_compare(LEAKY, target="openvino-cpu")
    assert (list_ops(model), list(model.functions)) == (["LeakyRelu"], [])


def test_function_reads_dynamic_dimensions_from_its_own_inputs():
    text = "(float[B,S,2] x) => (float[M,2] y) { t = Abs(x)  y = Flatten<axis=2>(t) }"
    assert list_ops(optimize_and_compare(text, only="mine")) == ["Abs", "Rows"]


def test_constant_input_can_become_an_attribute_in_the_body():
    text = """(float[N,2] x) => (float[1,2] a, float[N,1] b) {
      a = ReduceMean<axes=[0]>(x)  b = ReduceMean<axes=[1]>(x) }"""
    model = optimize_and_compare(text, opset=13)
    assert (list_ops(model), len(model.functions)) == (["Mean", "Mean_2"], 2)


def test_rules_match_custom_nodes_and_bodies_may_use_them():
    text = "(float[N,2] x, float[2] b) => (float[N,2] y) { t = Add(x, b)  y = LeakyRelu(t) }"
    assert list_ops(optimize_and_compare(text)) == ["Leaky"]
    text = "(float[N,2] x) => (float[N,2] y) { t = Sin(x)  y = LeakyRelu<alpha=0.5>(t) }"
    model = optimize_and_compare(text, disable="mine/use_leaky")
    assert [len(node.output) for node in model.graph.node] == [2]
    assert [sorted(node.op_type for node in function.node) for function in model.functions] == [
        ["Cos", "LeakyRelu", "Sin"]
    ]


def test_listed_operator_is_bare_and_verified_by_its_body():
    result = optimize(parse_graph(LEAKY), ["acme.Leaky"], "ort-cpu", verify=True)
    assert (list_ops(result.model), list(result.model.functions), result.findings) == (["Leaky"], [], [])
    assert result.verification.status == "verified"
    assert "acme.Leaky ran as the declared body" in result.verification.reason


def test_unlisted_dtype_calls_a_function_that_bare_nodes_do_not():
    text = "(float[2] x, float16[2] z) => (float[2] a, float16[2] b) { a = LeakyRelu(x)  b = LeakyRelu(z) }"
    model = optimize(parse_graph(text), ["acme.Leaky"], "ort-cuda").model
    assert list_ops(model) == ["Leaky", "Leaky_2"]


def test_external_operator_is_bare_in_the_default_domain_or_else_a_function():
    text = "(float[N] x) => (float[N] y) <float two = {2}> { y = Pow(x, two) }"
    portable = optimize_and_compare(text)
    assert [(node.domain, node.op_type) for node in portable.graph.node] == [("local", "Square_TRT")]
    for source in parse_graph(text), portable:
        result = optimize(source, ["Square_TRT"], "tensorrt")
        assert [(node.domain, node.op_type) for node in result.model.graph.node] == [("", "Square_TRT")]
        assert (list(result.model.functions), result.findings) == ([], [])


@pytest.mark.parametrize("has_declaration", [True, False])
def test_optimising_again_keeps_the_calls_and_their_shapes(has_declaration):
    first = optimize_and_compare(THREE_CALLS)
    first.graph.node.append(onnx.helper.make_node("Shape", ["b"], ["dims"]))
    first.graph.output.append(onnx.helper.make_tensor_value_info("dims", onnx.TensorProto.INT64, [1]))
    second = (optimize(first) if has_declaration else onnxgraft.optimize(first, verify=False)).model
    assert (list_ops(second), len(second.functions)) == (["Leaky", "Leaky", "Leaky_2"], 2)
    assert_same_results(first, second, make_random_feeds(first))


@pytest.mark.parametrize("options", [{}, {"only": "mine"}])
def test_function_of_the_model_keeps_its_meaning_beside_a_declaration(options):
    model = parse_custom("""(float[2] x) => (float[M] y, float[2] z, int64[1] dims) {
      t = Add(x, x)  y = acme.Leaky(t)  z = LeakyRelu(x)  dims = Shape(y) }
      <domain: "acme", opset_import: ["": 18]> Leaky (a) => (b) { b = Concat<axis=0>(a, a) }""")
    result = optimize(model, **options)
    assert (result.fired["mine/use_leaky"], result.fired["mine/absorb_bias"]) == (1, 0)
    assert_same_results(model, result.model)


@pytest.mark.parametrize(("body", "fired_count"), [("Sin( x )  # reformatted", 1), ("Cos(x)", 0)])
def test_saved_function_is_the_operator_only_while_its_declaration_is_unchanged(body, fired_count):
    declaration = "operator acme.Wave(x) {{ return {}\n}}".format
    rules = load_catalogue_with(declaration("Sin(x)") + "rule use_wave { y = Sin(x)  y => acme.Wave(x) }")
    original = parse_graph("(float[2] x) => (float[2] y) { t = Neg(x)  y = Sin(t) }")
    saved = onnxgraft.optimize(original, rules=rules, verify=False).model
    rules = load_catalogue_with(declaration(body) + "rule hoist_neg { y = acme.Wave(Neg(x))  y => Neg(acme.Wave(x)) }")
    result = onnxgraft.optimize(saved, rules=rules, verify=False)
    assert result.fired["mine/hoist_neg"] == fired_count
    assert_same_results(original, result.model)


def test_declared_node_of_the_input_gets_its_shape_and_is_verified():
    model = parse_custom("(float[3,2] x) => (float[3,2] y, int64[2] dims) { y = acme.Leaky(x)  dims = Shape(y) }")
    result = optimize(model, ["acme.Leaky"], verify=True)
    assert (list_ops(result.model), result.verification.status) == (["Leaky"], "verified")


@pytest.mark.parametrize(("op", "count"), [("Step", 0), ("Leaky", 1)])
def test_rounding_rule_does_not_fire_before_a_discontinuous_body(op, count):
    model = parse_custom(f"(float[2] x) => (float[2] y) {{ e = Exp(x)  t = Mul(e, e)  y = acme.{op}(t) }}")
    assert optimize(model).fired["mine/merge_exp"] == count


@pytest.mark.parametrize("call", ["Leaky<beta=1.0>", "NeedsOpset20"])
def test_node_whose_body_cannot_be_saved_is_left_alone(call):
    model = optimize(parse_custom(f"(float[2] x) => (float[2] y) {{ y = acme.{call}(x) }}")).model
    assert (list_ops(model), list(model.functions)) == ([call.partition("<")[0]], [])


@pytest.mark.parametrize(
    ("declaration", "op"), [("external operator", "Noise"), ("operator", "acme.Noise"), ("operator", "Noise")]
)
def test_calls_of_a_random_body_are_not_merged(declaration, op):
    rules = load_catalogue_with(f"""{declaration} {op}(x) {{ return Add(x, RandomUniformLike(x)) }}
      rule use_noise {{ y = Add(x, RandomUniformLike(x))  y => {op}(x) }}""")
    model = parse_graph("""(float[64] x) => (float[64] y) {
      r = RandomUniformLike(x)  a = Add(x, r)  s = RandomUniformLike(x)  b = Add(x, s)  y = Sub(a, b) }""")
    result = onnxgraft.optimize(model, rules=rules, verify=False)
    left, right = result.model.graph.node[-1].input
    assert left != right


def test_body_follows_a_constant_input_that_a_rule_replaces():
    rules = load_catalogue_with("""operator acme.Repeat(x, count) { return Expand(x, [item(count)]) }
      rule use_repeat { y = Expand(x, const count)  y => acme.Repeat(x, count) }
      rule clamp { const w: int64  where max(w) > 3  w => Min(w, 3) }""")
    text = "(float[1] x) => (float[M] y, int64[1] dims) <int64[1] n = {{{}}}> {{ y = Expand(x, n)  dims = Shape(y) }}"
    result = onnxgraft.optimize(parse_graph(text.format(5)), rules=rules, verify=False).model
    assert list_ops(result) == ["Repeat"]
    assert_same_results(parse_graph(text.format(3)), result)


@pytest.mark.parametrize(("step_count", "function_count"), [(40_000, 1), (60_000, 0)])
def test_step_limit_applies_to_each_declared_node(step_count, function_count):
    loop = f"fold i in range({step_count}) from (n = 0) {{ return n + 1 }}"
    rules = load_catalogue_with(f"operator acme.Long(x) {{ let a = {loop}  let b = {loop}  return Add(x, a + b) }}")
    model = parse_custom("(float[2] x) => (float[2] y) { t = acme.Long(x)  y = acme.Long(t) }")
    assert len(onnxgraft.optimize(model, rules=rules, verify=False).model.functions) == function_count


def test_undeclared_plugins_are_not_merged():
    model = parse_graph("(float[2] x) => (float[2] y) { a = Counter_TRT(x)  b = Counter_TRT(x)  y = Sub(a, b) }")
    assert list_ops(onnxgraft.optimize(model, verify=False).model) == ["Counter_TRT", "Counter_TRT", "Sub"]


def test_call_in_a_subgraph_has_a_function():
    text = """(float[2] x, bool c) => (float[2] y) { y = If(c) <
      then_branch = t () => (float[2] a) { a = LeakyRelu(x) }, else_branch = e () => (float[2] b) { b = Cos(x) }> }"""
    assert [function.name for function in optimize_and_compare(text).functions] == ["Leaky"]


def test_result_types_give_shapes_without_a_body():
    model = parse_custom("(float[3,5] x) => (int64[2] dims) { y, n = Detect_TRT<count=4>(x)  dims = Shape(y) }")
    assert [onnx.numpy_helper.to_array(t).tolist() for t in optimize(model).model.graph.initializer] == [[3, 4]]


def test_verify_takes_the_declarations(tmp_path):
    (path := tmp_path / "mine.graft").write_text(RULES)
    custom = parse_custom("(float[N,2] x) => (float[N,2] y) { y = acme.Leaky<alpha=0.3>(x) }")
    assert onnxgraft.verify(parse_graph(LEAKY), custom, rules=path).status == "failed"


def test_rule_on_a_custom_operator_is_fuzzed_through_its_body(tmp_path):
    (path := tmp_path / "mine.graft").write_text(RULES)
    (test,) = onnxgraft.fuzz_rules(path, only="absorb_bias", examples=3, jobs=1, save=None)
    assert test.passed and test.examples


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("operator Plain(x) { returns float[1] }", "has only result types"),
        ("external operator Relu(x) { return x }", "is built in"),
        ("operator onnxgraft.Op(x) { return x }", "is reserved"),
        ("operator acme.Op(x) { returns floating[1] }", "one element type"),
        ("operator acme.Op(x) { returns float[B] }", "'B'"),
    ],
)
def test_invalid_declaration_is_rejected(text, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        load_catalogue_with(text)
