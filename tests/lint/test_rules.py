import pytest

from onnxgraft import check_rules
from tests.support import write_pack


@pytest.fixture
def remarks(tmp_path):
    """Takes capabilities as (rule text, other keys)."""

    def check_capabilities(*capabilities):
        entries = []
        for number, spec in enumerate(capabilities):
            text, keys = spec if isinstance(spec, tuple) else (spec, {})
            (tmp_path / f"{number}.graft").write_text(text)
            entry = {"flag": f"c{number}", "numerics": "rounding", "default": True, "sources": [f"{number}.graft"]}
            entries.append(entry | keys)
        path = write_pack(tmp_path / "p.json", capabilities=entries)
        return [(r.kind, r.severity, r.rule.partition("/")[2]) for r in check_rules(path).remarks]

    return check_capabilities


def format_rule(name, body):
    return f"rule {name} {{ {body} }}\n"


def test_builtin_packs_have_no_diagnostics():
    checked = check_rules()
    assert [f"{remark.span.location}: {remark.message}" for remark in checked.remarks] == []
    assert checked.rules > 50


GENERAL = format_rule("a", "y = Sin(Cos(x))  y => Tan(x)")


@pytest.mark.parametrize(
    "later",
    [
        "y = Sin(Cos(Atan(x)))  y => Tan(x)",
        "y = Sin(c)  c = Cos(x: float[N])  where N > 2  y => Tan(Tan(x))",
        "y = Sin(Cos(const w))  y => Tan(w)",
        "y = Atan(Sin(Cos(x)))  y => Tan(x)",
    ],
)
def test_special_case_after_general_rule_is_shadowed(remarks, later):
    assert remarks(GENERAL + format_rule("b", later)) == [("hidden", "error", "b")]


def test_shadowing_considers_operator_sets_operand_order_and_rest_attributes(remarks):
    general = format_rule("a", "y = (Add | Mul)((Elu | Celu)(x, **_), Sin?(_))  y => x")
    assert remarks(general + format_rule("b", "y = Mul(z, Elu(x, alpha=2))  y => Mul(x, z)")) == [
        ("hidden", "error", "b")
    ]


def test_reachable_rules_are_not_reported_as_shadowed(remarks):
    special = format_rule("b", "y = Sin(Cos(Atan(x)))  y => Tan(x)")
    declared = {"precedes": ["c1"]}
    assert remarks(special + GENERAL) == []
    assert remarks(GENERAL, (special, {"priority": 1})) == []
    assert remarks((GENERAL, {"phase": "fuse"}), special) == []
    assert remarks((GENERAL, {"default": False} | declared), special) == []
    assert remarks((format_rule("a", "y = Sin(Cos(x))  where rank(x) == 1  y => Tan(x)"), declared), special) == []
    # The second rule is the fallback for old opsets.
    assert remarks((format_rule("a", "y = Sin(Cos(x))  y => Mish(x)"), declared), special) == []
    assert remarks(format_rule("a", "y = Mod(x, x)  y => x") + format_rule("b", "y = Mod(_, _)  y => 0")) == []
    assert remarks(format_rule("a", "y = Elu(x)  y => x"), format_rule("b", "y = Elu(x, alpha=2)  y => x")) == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("y = Add(Sin(a), Cos(b))  y => Add(a, b)", "s = Sin(q)  out = Add(Cos(p), s)  out => Add(p, q)"),
        ("s = Sin(x)  c = Cos(x)  s => x  c => x", "p = Sin(v)  q = Cos(v)  p => v  q => v"),
    ],
)
def test_duplicates_are_detected_regardless_of_variable_names(remarks, first, second):
    assert remarks(format_rule("a", first), format_rule("b", second)) == [("duplicate", "error", "b")]


def test_duplicate_of_builtin_rule_only_warns(remarks):
    assert remarks(format_rule("a", "out = Identity(v)  out => v")) == [("duplicate", "warning", "a")]


FORTH, BACK = (
    format_rule("a", "y = Mul(x, Tanh(Softplus(x)))  y => Mish(x)"),
    format_rule("b", "y = Mish(v)  y => Mul(Tanh(Softplus(v)), v)"),
)


def test_inverse_rules_are_reported_once(remarks):
    assert remarks(FORTH, BACK) == [("cycle", "error", "a")]
    ring = [
        format_rule(name, f"y = {old}(x)  y => {new}(x)")
        for name, old, new in zip("abc", ["Sin", "Cos", "Tan"], ["Cos", "Tan", "Sin"], strict=True)
    ]
    assert remarks("".join(ring)) == [("cycle", "error", "a")]


@pytest.mark.parametrize("body", ["y = Max(a, Sin(b))  y => Max(Sin(b), a)", "y = Sin(x)  y => Cos(Sin(x))"])
def test_rule_matching_its_own_result_is_a_cycle(remarks, body):
    assert remarks(format_rule("a", body)) == [("cycle", "error", "a")]


def test_inverse_rules_that_never_run_together_are_accepted(remarks):
    assert remarks(FORTH, (BACK, {"phase": "lower"})) == []
    assert remarks(FORTH, (BACK, {"conflicts": ["c0"]})) == []
    low, high = "y = Sin(x)  where rank(x) < 2  y => Cos(x)", "y = Cos(x)  where rank(x) >= 2  y => Sin(x)"
    assert remarks(format_rule("a", low), format_rule("b", high)) == []
    assert remarks(format_rule("a", "y = Sin(Sin(x))  y => Sin(x)")) == []


def test_unused_names_are_reported(remarks, tmp_path):
    body = "y = Mod(Elu(x: [B, D], alpha=alpha), _ignored)  let k = 2  y => x"
    assert remarks(format_rule("a", body)) == [("unused", "warning", "a")] * 2
    assert [remark.span.text for remark in check_rules(tmp_path / "p.json").remarks] == ["alpha", "k"]
    assert remarks(format_rule("a", "y = Mod(a @ Sin(x), b)  y => y with {a = x}")) == []


def test_no_op_rule_is_reported(remarks):
    assert remarks(format_rule("a", "y = Sin(x)  y => y")) == [("idle", "warning", "a")]


@pytest.mark.parametrize(
    ("kind", "keys", "expected"),
    [
        ("max", {"numerics": "lossy", "default": False, "bound": {"l2": 0.1}}, []),
        ("maximum", {"numerics": "lossy", "default": False, "bound": {"l2": 0.1}}, [("name", "error", "a")]),
        ("max", {}, [("statistic", "error", "a")]),
    ],
)
def test_statistic_must_be_collectable(remarks, kind, keys, expected):
    assert remarks((format_rule("a", f'y = Sinh(x)  where stat(x, "{kind}") < 0.1  y => x'), keys)) == expected
