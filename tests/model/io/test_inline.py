import pytest

from onnxgraft.errors import InputError
from onnxgraft.model.io.inline import inline_functions
from onnxgraft.model.io.read import read_model
from tests.model.samples import X, encode_and_check, list_op_types, run_model
from tests.support import parse_model


def with_functions(calls, *functions, domain="f", opset=18):
    header = f'<domain: "{domain}", opset_import: ["": {opset}, "{domain}": 1]>'
    text = f"g (float[2] x) => (float[2] y) {{ {calls} }}" + "".join(f"{header} {text}" for text in functions)
    return parse_model(text, f'"": 18, "{domain}": 1')


SCALE = "scale <by: float = 2.0> (a) => (b) { k = Constant<value_float: float = @by>() b = Mul(a, k) }"
TWICE = "twice <n> (a) => (b) { t = f.scale<by: float = @n>(a) b = f.scale<by: float = @n>(t) }"
CLIP = "clip (a, low, high) => (b, c) { b = Clip(a, low, high) c = Neg(a) }"
BRANCH = """branch <slope> (a) => (b) { c = Constant<value = bool {1}>()
    b = If(c) <then_branch = t () => (float[2] p) { p = LeakyRelu<alpha: float = @slope>(a) },
               else_branch = e () => (float[2] q) { q = f.scale(a) }> }"""


@pytest.mark.parametrize(
    ("calls", "count", "expected"),
    [
        ("y = f.scale(x)", 1, [2, -4]),
        ("t = f.scale<by = 3.0>(x) y = f.scale(t)", 2, [6, -12]),
        ("y = f.twice<n = 3.0>(x)", 3, [9, -18]),
        ("y = f.twice(x)", 3, [4, -8]),
        ("y = f.clip(x)", 1, [1, -2]),
        ('z = Constant<value_float = 0.0>() y = f.clip(x, "", z)', 1, [0, -2]),
        ('"", y = f.clip(x)', 1, [-1, 2]),
        ("t = f.branch<slope = 0.5>(x) y = f.branch<slope = 4.0>(t)", 4, [1, -4]),
        ("y = f.same(x)", 1, [1, -2]),
    ],
)
def test_calls_are_inlined(calls, count, expected):
    model = read_model(with_functions(calls, SCALE, TWICE, CLIP, BRANCH, "same (a) => (a) {}"))
    assert inline_functions(model) == count
    proto = encode_and_check(model)
    assert (len(proto.functions), len(proto.opset_import)) == (0, 1)
    assert "Constant" not in list_op_types(proto.graph)
    assert run_model(proto, x=X) == [expected]


def test_functions_are_preserved_when_not_inlined():
    proto = encode_and_check(read_model(with_functions("y = f.branch<slope = 0.5>(x)", SCALE, BRANCH)))
    assert [list_op_types(function) for function in proto.functions] == [["Constant", "Mul"], ["Constant", "If"]]
    assert run_model(proto, x=X) == [[1, -1]]


def test_overloads_are_distinguished():
    source = with_functions(
        "t = f.op:one(x) y = f.op:two(t)", "op (a) => (b) { b = Neg(a) }", "op (a) => (b) { b = Relu(a) }"
    )
    source.functions[0].overload, source.functions[1].overload = "one", "two"
    model = read_model(source)
    inline_functions(model)
    assert list_op_types(encode_and_check(model).graph) == ["Neg", "Relu"]


def test_graph_attribute_is_copied_per_use():
    function = "pick <g> (c) => (b) { b = If(c) <then_branch: graph = @g, else_branch: graph = @g> }"
    calls = "c = Constant<value = bool {1}>() y = f.pick<g = h () => (float[2] p) { p = Neg(x) }>(c)"
    model = read_model(with_functions(calls, function))
    inline_functions(model)
    assert run_model(encode_and_check(model), x=X) == [[-1, 2]]


def test_the_opsets_of_functions_are_merged():
    source = with_functions("y = f.op(x)", "op (a) => (b) { b = com.microsoft.Gelu(a) }")
    source.functions[0].opset_import.add(domain="com.microsoft", version=1)
    model = read_model(source)
    inline_functions(model)
    assert model.opsets == {"": 18, "com.microsoft": 1}


@pytest.mark.parametrize(("node", "count"), [("Neg", 2), ("ReduceMean<axes = [0]>", 0)])
def test_function_of_another_opset_is_inlined_only_if_schemas_match(node, count):
    outer = f"outer (a) => (b) {{ t = f.inner(a) b = {node}(t) }}"
    source = with_functions("y = f.outer(x)", "inner (a) => (b) { b = Abs(a) }", outer, opset=13)
    model = read_model(source)
    assert inline_functions(model) == count
    functions = encode_and_check(model, check=False).functions
    assert [function.name for function in functions] == ([] if count else ["inner", "outer"])
    assert count or functions[1] == source.functions[1]


def test_function_in_runtime_domain_is_not_inlined():
    model = read_model(
        with_functions("y = com.microsoft.Gelu(x)", "Gelu (a) => (b) { b = Relu(a) }", domain="com.microsoft")
    )
    assert (inline_functions(model), len(encode_and_check(model).functions)) == (0, 1)


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        (["f0 (a) => (b) { b = f.f1(a) }", "f1 (a) => (b) { b = f.f0(a) }"], "recursive"),
        ([f"f{i} (a) => (b) {{ t = f.f{i + 1}(a) b = f.f{i + 1}(t) }}" for i in range(40)], "more than 1,000,000"),
        (["f0 () => (b) { b = Constant<value_int = 1>() }"], "more inputs"),
        (["f0 (a, b) => (b) {}"], "omits"),
    ],
)
def test_invalid_calls_are_rejected(functions, cause):
    with pytest.raises(InputError, match=cause):
        inline_functions(read_model(with_functions("y = f.f0(x)", *functions)))
