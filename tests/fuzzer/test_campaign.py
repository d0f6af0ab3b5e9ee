"""The failures of a campaign other than wrong results, shrinking, and the graphs that are generated without hints."""

import json
from pathlib import Path

import pytest

import onnxgraft

NEGATED = '"(float[2] x) => (float[2] y) { t = Neg(x)  y = Neg(t) }"'


@pytest.fixture
def fuzz(tmp_path):
    def fuzz_source(rules, examples=10):
        (tmp_path / "rules.graft").write_text(rules)
        return onnxgraft.fuzz_rules(tmp_path, examples=examples)

    return fuzz_source


@pytest.mark.parametrize(
    ("rules", "problem"),
    [
        ("rule r { y = Neg(Neg(x))  where rank(x) < 0  y => x }", "never fired; at best, `rank(x) < 0` fails"),
        ("pattern p(x) { case Neg(Neg(x))  case Not(Not(x: float)) }  rule r { y = p(x)  y => x }", "the case `Not("),
        (f"rule r {{ y = Neg(Neg(x))  y => x  misses {NEGATED} }}", "it fires on the example"),
        (f"rule r {{ y = Neg(Neg(x: int32))  y => x  matches {NEGATED} }}", "does not fire on the example"),
        ("rule r { y = Dropout(x, _, _)  y => x }", "differs"),
    ],
)
def test_failing_rule_reports_its_problem(fuzz, rules, problem):
    (result,) = fuzz(rules, examples=50)
    assert problem in " ".join(result.problems)


def test_shared_case_needs_to_fire_in_only_one_rule(fuzz):
    results = fuzz("""
        pattern double_negation(x) { case Neg(Neg(x))  case Not(Not(x)) }
        rule numbers { y = double_negation(x: float)  y => x }
        rule booleans { y = double_negation(x: bool)  y => x }
    """)
    assert [result.problems for result in results] == [[], []]


@pytest.mark.parametrize(
    "lines",
    [
        'where not supports("Neg", dtype(x)) and rank(x) > limit("rank")',
        'where leads_to(y, ["Softmax"], []) and comes_from(x, ["MatMul"], [])',
        "where opset < 13",
        "hint x: int16[N, 977]  hint N == 3  where size(x) == 2931",
    ],
)
def test_generator_satisfies_guards_on_target_and_neighbours(fuzz, lines):
    (result,) = fuzz(f"rule r {{ y = Neg(Neg(x))  {lines}  y => x }}")
    assert result.passed, str(result)


def test_generator_solves_equation_for_constant(fuzz):
    (result,) = fuzz(
        "rule r { y = Div(x: float, const c: scalar)  where abs(3 / item(c) - 0.7) < 1e-7  y => Mul(x, 0.7 / 3) }"
    )
    assert result.passed, str(result)


@pytest.mark.parametrize("seed", range(3))
def test_counterexample_is_shrunk_to_the_matched_node_at_the_lowest_rank(tmp_path, seed):
    (tmp_path / "rules.graft").write_text("rule r { y = Add(x, _)  where rank(x) > 2  y => x }")
    (result,) = onnxgraft.fuzz_rules(tmp_path, seed=seed)
    assert [node.op_type for node in result.counterexample.example.model.graph.node] == ["Add"]
    assert result.counterexample.feeds["x"].ndim == 3
    assert result.counterexample.feeds["x"].size <= 8


def test_softmax_in_a_rule_does_not_relax_the_oracle_for_graphs_without_it(fuzz):
    """The rule is wrong only for an infinite `c`, which the oracle skips in an attention graph."""
    (result,) = fuzz(
        """rule r {
          y = Min(x: float, const c: [])
          where supports("Softmax") and item(c) == inf
          y => Neg(x)
        }"""
    )
    assert result.counterexample, str(result)


def test_counterexample_saved_by_version_0_1_replays(tmp_path):
    saved = Path(__file__).with_name("saved_by_0_1")
    result = onnxgraft.replay(saved / "drop_zero.json", saved / "drop_zero.graft")
    assert result.problems == ["'y' has shape [], not [1]"]
    assert result.counterexample.to_json()["setup"] == json.loads((saved / "drop_zero.json").read_text())["setup"]

    fixed = tmp_path / "drop_zero.graft"
    fixed.write_text("rule drop_zero { y = Add(x, 0)  y => x }")
    assert onnxgraft.replay(saved / "drop_zero.json", fixed).passed


def test_common_operators_need_no_hints(fuzz):
    ops = """ArgMax AveragePool BatchNormalization Clip Concat ConvTranspose CumSum DepthToSpace DequantizeLinear Einsum
        GatherElements GatherND GlobalAveragePool GridSample GroupNormalization GRU InstanceNormalization LSTM
        MatMulInteger MaxPool NonMaxSuppression NonZero OneHot PRelu QLinearConv QuantizeLinear Range Resize RoiAlign
        ScatterND Tile TopK Trilu com.microsoft.MatMulNBits com.microsoft.SkipLayerNormalization"""
    rules = (f"rule r{n} {{ y = Identity(t @ {op}(*_, **_))  y => t }}" for n, op in enumerate(ops.split()))
    assert [str(result) for result in fuzz("\n".join(rules), examples=2) if not result.passed] == []
