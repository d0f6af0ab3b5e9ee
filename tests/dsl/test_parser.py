"""The syntax of modules, custom operators, blocks, folds and repetitions."""

import pytest

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.parser import parse_file
from onnxgraft.dsl.printer import to_text
from onnxgraft.dsl.source import RuleError, Source


def parse_text(text):
    return parse_file(Source("test.graft", text))


@pytest.mark.parametrize(
    "text",
    [
        'import attention import my-pack-2 import "4bit" export ops Unary = Neg | Abs export fn f(x) = x',
        "export pattern p(x) { case (Neg | Abs){1, 3}(q{0, 2}(Add{0, 1}{x, _}), **_) }",
        "operator acme.Gated(x, gate?, *others, alpha=1.0) { x: floating return Mul(x, gate) }",
        "export external operator Nms_TRT(boxes, count=9) { boxes: T[B, N, 4] returns int32[B, 1], T, [B] }",
        "fn f(x) { let a, b = x where a > 0 return a, b }",
        "fn f(xs) = fold a, b in xs, xs from (total = 0, last = none) { let t = total + a return t, b, t }[0]",
        "rule r { const w: floating[_, 4] const v y = _(w, v, **_) nonempty w, v w => Neg(w) }",
        "rule r { y = Neg(x) *ys = [Mul(x, c) for c in cs] ys => cs }",
        'examples r { matches "a" misses "b" }',
    ],
)
def test_printed_text_parses_to_the_same_tree(text):
    declarations = parse_text(text)
    assert parse_text("\n".join(map(to_text, declarations))) == declarations


def test_operator_fields():
    (operator,) = parse_text("export external operator Plugin(x, *others, k=1) { returns float[k] }")
    assert (operator.inputs, operator.required, operator.results) == (("x", "others"), 1, ())
    assert operator.is_variadic and operator.is_external and operator.is_exported
    assert operator.result_types == (s.Typed(s.Name("_"), s.Name("float"), s.ListOf((s.Name("k"),))),)


@pytest.mark.parametrize("word", ["import", "export", "external", "examples", "returns", "nonempty", "fold", "from"])
def test_contextual_keyword_is_a_valid_name(word):
    template = """
        fn f(WORD) = WORD
        fn WORD(x) = [WORD for WORD in x if WORD not in x]
        pattern p(WORD) { case WORD let a = WORD }
        operator Op(WORD) { WORD: float let a = WORD return WORD }
        rule WORD {
          WORD = Neg(WORD)  WORD, a = Split(x)  WORD: float  where WORD in x and WORD(x)  let b = WORD
          WORD => WORD
          a => WORD
        }"""
    printed = "\n".join(map(to_text, parse_text(template.replace("WORD", word))))
    expected = "\n".join(map(to_text, parse_text(template.replace("WORD", "plain_name"))))
    assert printed == expected.replace("plain_name", word)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fn f(x) = x import attention", "'import' lines come first"),
        ("export rule r { y = Neg(x) y => x }", "only definitions are exported"),
        ("fn f(x) = let a = x", "write 'fn name"),
        ("fn f(xs) = fold x in xs from t = 0 { return t }", "write 'fold x in xs from"),
        ("fn f(xs) = fold x in xs from (0) { return x }", "'from' takes initial values"),
        ("fn f(xs) = fold x in xs from (x = 0) { return x }", "a name is given twice"),
        ("pattern p(x) { case Neg{3, 1}(x) }", "the counts must be in order"),
        ("pattern p(x) { case Neg{0, 33}(x) }", "1 to 32"),
        ("pattern p(x) { case Neg{0, n}(x) }", "two integer counts"),
        ("pattern p(x) { case Neg{0, 2}(*xs) }", "needs a first argument"),
        ("operator Op(*xs, y) { return y }", "only the last input"),
    ],
)
def test_syntax_error(text, message):
    with pytest.raises(RuleError, match=message):
        parse_text(text)
