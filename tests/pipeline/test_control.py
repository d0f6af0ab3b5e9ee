"""Node globs, disabled rules, strict mode, rule hashes and rule statistics."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import onnxgraft
from onnxgraft.cli import main
from tests.support import (
    ROOT,
    list_ops,
    load_builtin_rules,
    load_catalogue_with,
    optimize_and_check,
    parse_graph,
    parse_model,
)

RULES = """
rule merge_exp { y = Mul(Exp(a), Exp(b))  y => Exp(Add(a, b)) }
rule double { y = Add(x, x)  y => Mul(x, 2) }
"""
TWO_LAYERS = """(float[N] x, float[N] z) => (float[N] y1, float[N] y2) {
  ["/l1/Exp"] e1 = Exp(x)  ["/l1/Mul"] y1 = Mul(e1, e1)  ["/l2/Exp"] e2 = Exp(z)  ["/l2/Mul"] y2 = Mul(e2, e2) }"""
PASSES = """(float[3] x) => (float[3] y, int64[1] dims) <float[3] w = {1, 2, 3}> {
  folded = Neg(w)  first = Sin(x)  second = Sin(x)  dead = Cos(x)  measured = Tan(x)  dims = Shape(measured)
  y = Sum(folded, first, second) }"""


def optimize(text=TWO_LAYERS, rules=RULES, **options):
    return onnxgraft.optimize(parse_graph(text), **{"rules": load_catalogue_with(rules), "verify": False, **options})


def get_producers(model):
    return {node.output[0]: node.op_type for node in model.graph.node}


@pytest.mark.parametrize(
    "options",
    [
        {"exclude_nodes": "/l2/Exp"},
        {"exclude_nodes": "mine=?2"},
        {"include_nodes": "/l1/*"},
        {"include_nodes": "mine=/l1/*"},
        {"include_nodes": "/l*", "exclude_nodes": ["y2"]},
    ],
)
def test_globs_restrict_rules_and_new_nodes_stay_included(options):
    result = optimize(**options)
    assert (result.fired["mine/merge_exp"], result.fired["mine/double"], result.warnings) == (1, 1, [])
    assert (get_producers(result.model)["y1"], get_producers(result.model)["y2"]) == ("Exp", "Mul")


def test_glob_for_another_flag_does_not_restrict_a_rule():
    assert optimize(exclude_nodes="fold-constants=*").fired["mine/merge_exp"] == 2


@pytest.mark.parametrize("name", ["folded", "second", "dead", "measured", "dims"])
def test_excluded_node_survives_the_passes(name):
    operator = get_producers(parse_graph(PASSES))[name]
    assert name not in get_producers(optimize_and_check(PASSES, rules=load_builtin_rules()))
    assert get_producers(optimize_and_check(PASSES, rules=load_builtin_rules(), exclude_nodes=name))[name] == operator


def test_excluded_node_keeps_its_branch():
    text = """(float[2] x) => (float[2] y) <bool c = {1}> { y = If(c) <
      then_branch = t () => (float[2] a) { a = Sin(x) }, else_branch = e () => (float[2] b) { b = Cos(x) }> }"""
    assert (list_ops(optimize(text).model), list_ops(optimize(text, exclude_nodes="b").model)) == (["Sin"], ["If"])


def test_globs_apply_to_function_calls():
    model = parse_model(
        """g (float[2] x) => (float[2] a, float[2] b) { ["one"] a = lib.F(x)  ["two"] b = lib.F(a) }
        <domain: "lib", opset_import: ["": 18]> F (x) => (y) { y = Add(x, x) }""",
        '"": 18, "lib": 1',
    )
    result = onnxgraft.optimize(model, rules=load_catalogue_with(RULES), verify=False, include_nodes="one")
    assert list_ops(result.model) == ["Mul", "F"]


def test_constant_of_an_excluded_node_is_not_replaced():
    rules = "rule clamp { const w: float  where max(w) > 2  w => Min(w, 2) }"
    results = (optimize(PASSES, rules, only="mine", exclude_nodes=name) for name in ("y", "folded"))
    assert [result.fired["mine/clamp"] for result in results] == [1, 0]


def test_node_built_from_an_included_one_stays_included_in_the_lossy_step():
    weights = ", ".join(map(str, np.random.default_rng(0).normal(size=64).round(2)))
    text = f"""(float[N,8] x) => (float[N,8] a, float[N,8] b) <float[8,8] w = {{{weights}}}> {{
      ["chosen"] a = Gemm(x, w)  t = Sin(x)  ["other"] b = Gemm(t, w) }}"""
    rules = "rule to_matmul { y = Gemm(x, w)  y => MatMul(x, w) }"
    result = optimize(text, rules, precision="float16", include_nodes="chosen", target="ort-cuda")
    assert (get_producers(result.model)["a"], get_producers(result.model)["b"], result.warnings) == ("Cast", "Gemm", [])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude_nodes": "mien=x"}, "unknown capability 'mien'.*mine"),
        ({"include_nodes": ""}, "the glob is empty"),
        ({"disable": "mine/doubel"}, "unknown rule 'mine/doubel'; did you mean 'mine/double'"),
    ],
)
def test_bad_name_is_rejected(options, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        optimize(**options)


def test_one_rule_can_be_disabled():
    result = optimize(disable="mine/double", strict=True)
    assert (result.fired["mine/merge_exp"], result.fired["mine/double"], result.exit_code) == (2, 0, 0)


def test_explain_names_the_option_that_stops_a_rule():
    arguments = parse_graph(TWO_LAYERS), "mine/merge_exp"
    for options, cause in ({"exclude_nodes": "*"}, "--exclude-node"), ({"disable": "mine/merge_exp"}, "--disable"):
        (explanation,) = onnxgraft.explain(*arguments, rules=load_catalogue_with(RULES), **options)
        assert cause in explanation.notes[0]


def test_strict_fails_for_an_idle_rule_and_an_unmatched_glob():
    text = "(float[N] x) => (float[N] y) { y = Add(x, x) }"
    assert optimize(text, exclude_nodes="typo").warnings == ["--exclude-node 'typo' matches no node"]
    result = optimize(text, exclude_nodes="typo", strict=True)
    assert result.exit_code == 1
    assert result.strict_failures == ["the rule 'mine/merge_exp' fired nowhere", *result.warnings]


def test_strict_fails_for_a_dropped_rule():
    result = optimize(rules="rule wrong { y = Exp(x)  y => Sin(x) }", strict=True, verify=True)
    assert (result.exit_code, result.strict_failures) == (1, ["the capability 'mine' was disabled after a failure"])


def test_strict_fails_for_an_unverified_result():
    model = parse_model("g (float[2] x) => (float[2] y) { y = acme.Unknown(x) }", '"": 18, "acme": 1')
    result = onnxgraft.optimize(model, rules=load_builtin_rules(), strict=True)
    assert (result.exit_code, result.strict_failures) == (1, ["the result is unverified"])


def test_config_stores_the_options_and_reports_changed_rules(tmp_path):
    (path := tmp_path / "mine.graft").write_text(RULES)
    model, config = parse_graph(TWO_LAYERS), tmp_path / "saved.json"
    options = {"disable": "mine/double", "include_nodes": "/l*", "exclude_nodes": "y2", "strict": True}
    saved = onnxgraft.optimize(model, rules=path, save_config=config, verify=False, **options)
    path.write_text(f"# A comment changes no rule.\n{RULES}")
    replayed = onnxgraft.optimize(model, config=config, verify=False)
    assert (replayed.model, replayed.warnings) == (saved.model, [])
    path.write_text(RULES.replace("Exp(a)", "Sin(a)"))
    changed = onnxgraft.optimize(model, config=config, verify=False)
    assert changed.warnings == [
        f"{config}: the rules of mine have changed since it was saved, so the result may differ"
    ]
    assert changed.exit_code == 1


def test_rules_are_timed_only_on_request(tmp_path):
    assert optimize().rule_statistics == {}
    statistics = optimize(time_rules=True).rule_statistics
    assert statistics["mine/merge_exp"]["fired"] == 2 and statistics["mine/merge_exp"]["attempts"] >= 2
    optimize(report=tmp_path / "report.html")
    assert "<td>mine/merge_exp</td><td>2</td>" in (tmp_path / "report.html").read_text("utf-8")


def test_command_line_prints_statistics_warnings_and_strict_failures(tmp_path):
    arguments = ["optimize", ROOT / "examples/classifier.onnxtxt", "-o", tmp_path / "out.onnx", "--no-verify"]
    run = CliRunner().invoke(main, [*map(str, arguments), "--json", "--strict", "--exclude-node", "typo"])
    assert run.exit_code == 1
    assert "warning: --exclude-node 'typo' matches no node" in run.stderr and "--strict: " in run.stderr
    assert json.loads(run.stdout)["rule_statistics"]["fold-constants"].keys() == {"fired", "attempts", "seconds"}
