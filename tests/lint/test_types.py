"""Mismatched kinds and unknown names in rules and definitions."""

import pytest

from onnxgraft.dsl.vocabulary import FUNCTIONS
from onnxgraft.lint.function_types import FUNCTION_TYPES
from onnxgraft.lint.workspace import analyze_file

DEFINITIONS = """\
operator Scaled(x, factor=1.0) { return Mul(x, factor) }
operator acme.GatedUnit(x, gate, alpha=1.0) { return Mul(x, Tanh(gate)) }
external operator Plugin_TRT(x) { return Relu(x) }
fn has_kernel(name, x) = supports(name, dtype(x))
fn get_rank(x) = 0 if x == none else rank(x)
fn get_slope(y) = 0 if op(y) == "Relu" else attr(y, "transA")
pattern activation(x, name) { case Relu(x) let name = "relu"  case Elu(x) let name = "elu" }
"""


@pytest.fixture
def check_text(tmp_path):
    """Returns the (severity, source text, message) of each diagnostic of a rule file, but those of unused names."""

    def get_diagnostics(text):
        path = tmp_path / "mine.graft"
        diagnostics = analyze_file(path, {path: DEFINITIONS + text}).diagnostics
        return [(entry.severity, entry.span.text, entry.message) for entry in diagnostics if entry.kind != "unused"]

    return get_diagnostics


def format_guarded_rule(guard):
    return f"rule r {{ y = LeakyRelu(Add(x: T[N, *dims], const c), alpha=a)\n where {guard}\n y => Sin(x) }}"


@pytest.mark.parametrize(
    ("guard", "source_text", "advice"),
    [
        ('rank(x) + "a" > 1', '"a"', "a string as an operand of '+'"),
        ('supports("Atention")', '"Atention"', "did you mean 'Attention'?"),
        ('attr(y, "alhpa") > 0', '"alhpa"', "did you mean 'alpha'?"),
        ('rank(x) < limit("rnak")', '"rnak"', "did you mean 'rank'?"),
        ('op(x) == "Rleu"', '"Rleu"', "did you mean 'Relu'?"),
        ('"relu" != op(x)', '"relu"', "did you mean 'Relu'?"),
        ('op(x) in ["Add", *["Mull"]]', '"Mull"', "did you mean 'Mul'?"),
        ('consumers(y) == ["Sofmax"]', '"Sofmax"', "did you mean 'Softmax'?"),
        ('any([op(r) == "Covn" for r in readers(y)])', '"Covn"', "did you mean 'Conv'?"),
        ('all([supports(name) for name in ["Add", "Sigmiod"]])', '"Sigmiod"', "did you mean 'Sigmoid'?"),
        ('leads_to(x, ["Sofmax"], View)', '"Sofmax"', "did you mean 'Softmax'?"),
        ('comes_from(x, View, ["Csat"])', '"Csat"', "did you mean 'Cast'?"),
        ('leads_to(x, ["Scaled"], [])', '"Scaled"', "did you mean 'onnxgraft.Scaled'?"),
        ('op(x) == "onnxgraft.Scaled"', '"onnxgraft.Scaled"', "give it as 'Scaled'"),
        ('op(x) == "Scaeld"', '"Scaeld"', "did you mean 'Scaled'?"),
        ('supports("MultiHeadAttention")', '"MultiHeadAttention"', "'com.microsoft.MultiHeadAttention'?"),
        ('supports("Plugn_TRT")', '"Plugn_TRT"', "did you mean 'Plugin_TRT'?"),
        ('has_kernel("Gleu", x)', '"Gleu"', "did you mean 'Gelu'?"),
        ('limit("rank", "Trasnpose") > 4', '"Trasnpose"', "did you mean 'Transpose'?"),
        ('has_interface("shared-kv-cahce")', '"shared-kv-cahce"', "did you mean 'shared-kv-cache'?"),
        ('attr(y, "X") > 0', '"X"', "it is an input"),
        ('attr(Softmax(x), "axes") == 0', '"axes"', "did you mean 'axis'?"),
        ('attr(y, "alpha") == "high"', 'attr(y, "alpha") == "high"', "compares a number with a string"),
        ('dtype(x) == "float"', 'dtype(x) == "float"', "write float without quotes"),
        ('T in ["flaot16"]', 'T in ["flaot16"]', "write float16 without quotes"),
        ('x == "Relu"', 'x == "Relu"', "write op(x)"),
        ('op(x) in "Relu"', '"Relu"', 'write ["Relu"]'),
        ('leads_to(x, "Softmax", [])', '"Softmax"', 'write ["Softmax"]'),
        ("op(x) > 1", "op(x) > 1", "compares a string with a number"),
        ("N < none", "N < none", "compares a number with none"),
        ("shape(x)", "shape(x)", "a list of numbers as a condition"),
        ("[dim > 1 for dim in dims]", "[dim > 1 for dim in dims]", "write all(...) or any(...)"),
        ("not op(x)", "op(x)", "a string as a condition"),
        ("all(N > 1)", "N > 1", "must be a list of conditions"),
        ("len(N) > 1", "N", "a number as the argument 'list' of 'len'"),
        ("N[0] > 1", "N", "a number as the base"),
        ('dims["a"] > 1', '"a"', "a string as an index"),
        ("lowest(x) < 0", "x", "must be a dtype"),
        ("uses(dims) == 1", "dims", "must be a graph value"),
        ('len(consumers(x) + ["Add"]) > 1', "consumers(x)", "a list of strings as an operand of '+'"),
        ("broadcast(N, dims) == dims", "N", "must be a list of numbers"),
        ("any([dim > 1 for dim in rank(x)])", "rank(x)", "the source of a loop"),
        ("has_kernel(x, x)", "has_kernel(x, x)", "calls 'has_kernel', which then gives a graph value as the argument"),
        ('size(view_as(x, "flat")) > 1', 'view_as(x, "flat")', "calls 'view_as'"),
        ('(fold d in dims from (n = 1) { return n * d + "a" }) > 1', '"a"', "an operand of '+'"),
        ("(fold d in N from (n = 1) { return n * d }) == 1", "N", "the source of a loop"),
    ],
)
def test_wrong_guard_is_an_error_at_its_operand(check_text, guard, source_text, advice):
    (severity, text, message), *others = check_text(format_guarded_rule(guard))
    assert (severity, text) == ("error", source_text)
    assert advice in message
    assert all(other_text in guard for _, other_text, _ in others)


@pytest.mark.parametrize(
    ("guard", "advice"),
    [
        ("dtype(x) == 1", "compares a dtype with a number"),
        ("len(floating + integer) > 1", "a list of dtypes as an operand"),
        ('attr(x, "alhpa") > 0', "did you mean 'alpha'?"),
        ('supports("acme.GatedUnt")', "did you mean 'acme.GatedUnit'?"),
        ('supports("com.microsft.Gelu")', "did you mean 'com.microsoft.Gelu'?"),
        ('supports("Xyzzy")', "declare it"),
        ('N < limit("lanes")', "no target sets"),
        ('N < limit("dimension", "Conv")', "a limit other than 'rank'"),
    ],
)
def test_doubtful_guard_is_a_warning(check_text, guard, advice):
    severity, _, message = check_text(format_guarded_rule(guard))[0]
    assert severity == "warning"
    assert advice in message


@pytest.mark.parametrize(
    "guard",
    [
        "c + 1 > 0 and c[0] == 1 and len(c) == 2 and c and all(c) and N in c and [*c] == dims",
        "sum([dim == 1 for dim in dims]) + true > 1 and N and rank(dims) == 1",
        'op(x) in [none, "Scaled", "acme.GatedUnit", "Plugin_TRT", "com.microsoft.Gelu", "other.Unrelated"]',
        'leads_to(x, ["onnxgraft.Scaled"], []) and supports("acme.GatedUnit", T) and op(x) in Elementwise',
        'attr(x, "vendor_tiling") == 2 and attr(x, "mode") == "fast" and attr(y, "alpha") == a',
        "get_rank(none) == 0 and get_slope(y) == 0",
        'limit("tensor_bytes") > limit("block_bits") and c == "text" and op(x)[:6] == "Reduce"',
        'dtype(x) in [float, *integer] and shape(x)[[0, 1]] == [1, 2] and (N if N > 1 else fail("small")) > 1',
        'all([supports(pair[0]) and limit(pair[1]) > 1 for pair in [["Add", "rank"], ["Mul", "dimension"]]])',
        "(fold d in dims from (found = none) { return d if found == none else found + d }) > 1",
    ],
)
def test_valid_guard_has_no_diagnostic(check_text, guard):
    assert check_text(format_guarded_rule(guard)) == []


@pytest.mark.parametrize(
    ("text", "source_text", "advice"),
    [
        ('rule r { y = Sin(x)  y => "x" }', '"x"', "a string as a replacement"),
        ("rule r { y = Sin(x)  y => x if rank(x) > 1 else dtype(x) }", "dtype(x)", "a dtype as a replacement"),
        ("rule r { y = Sin(x)  y => none }", "none", "none as a replacement"),
        ("rule r { y = Sin(x)  y => Add(x, op(x)) }", "op(x)", "an input of Add"),
        ("rule r { y = Sin(x)  y => Softmax(x, axis=op(x)) }", "op(x)", "the attribute 'axis'"),
        ("rule r { y = Sin(x)  y => Transpose(x, perm=rank(x)) }", "rank(x)", "must be a list of numbers"),
        ("rule r { y = Sin(x)  y => Elu(x, **x) }", "x", "the operand of '**'"),
        ('rule r { y = Softmax(x, axis=0)  y => y with {axis = "last"} }', '"last"', "the attribute 'axis'"),
        ('rule r { y = Sin(x)  y => Pad(x, [0, 0], mode="reflcet") }', '"reflcet"', "did you mean 'reflect'?"),
        ('rule r { y = Gelu(x, approximate="tahn")  y => Sin(x) }', '"tahn"', "did you mean 'tanh'?"),
        ('rule r { y = Pad(x, _, mode=m)  where m != "egde"  y => x }', '"egde"', "did you mean 'edge'?"),
        ("rule r { y = Softmax(x, axis=k)  where len(k) > 1  y => x }", "k", "must be a list"),
        ("rule r { y = Sin(x: Float16)  y => x }", "Float16", "did you mean 'float16'?"),
        ('rule r { y = Sin(x: ["N"])  y => x }', '"N"', "without quotes"),
        ("rule r { y = acme.GatedUnt(x, x)  y => x }", "acme.GatedUnt(x, x)", "did you mean 'acme.GatedUnit'?"),
        ("rule r { y = Sin(activation(x, name))  where name > 1  y => x }", "name > 1", "a string with a number"),
        ('rule r { y = Sin(r)  r = Elu(x)  where attr(r, "beta") > 1  y => x }', '"beta"', "Elu does not have"),
        ('rule r { y = acme.GatedUnit(x, _)  where attr(y, "alpah") > 1  y => x }', '"alpah"', "did you mean 'alpha'?"),
        ("rule r { y = Sum(*xs)  where uses(xs) == 1  y => xs[0] }", "xs", "a list of graph values"),
        ("rule r { y = Sum(*[Elu(_, alpha=a) for a in slopes])  y => operands(slopes[0]) }", "slopes[0]", "a number"),
        ("rule r { y = Sin(x)  let a, b = [1, 2, 3]  y => Add(a, b) }", "let a, b = [1, 2, 3]", "unpacks 3 item(s)"),
        ('rule r { y = Neg{1, 3}(Elu(x, alpha=a))  where a == "a"  y => x }', 'a == "a"', "a number with a string"),
        ('rule r { y = _(x, **_)  where op(y) == "Rleu"  y => x }', '"Rleu"', "did you mean 'Relu'?"),
        ('rule r { const w: T  where T == "int8"  w => Neg(w) }', 'T == "int8"', "write int8 without quotes"),
        ('fn f(x) { let name = "Rleu"  return op(x) == name }', '"Rleu"', "did you mean 'Relu'?"),
        ('fn f(x) = rank(x) + "a"\nrule r { y = Sin(x)  where f(x) > f(y)  y => x }', '"a"', "an operand of '+'"),
        ('pattern p(x) { case Sin(x) where supports("Cso") }\nrule r { y = Tan(p(x))  y => x }', '"Cso"', "'Cos'?"),
        ('operator Wrong(x) { where rank(x) == "2"  return x }', 'rank(x) == "2"', "a number with a string"),
        ("operator a.Sized(x) { returns float[op(x)] }", "[op(x)]", "must be a list of numbers"),
    ],
)
def test_defect_is_reported_once(check_text, text, source_text, advice):
    ((_, actual_text, message),) = check_text(text)
    assert actual_text == source_text
    assert advice in message


def test_every_builtin_function_has_a_type():
    assert FUNCTION_TYPES.keys() == FUNCTIONS.keys()
