import json
from pathlib import Path

import onnx
import pytest

from tests.support import list_ops, make_random_feeds, parse_graph, run_model, write_pack

GRAPH = """(float[N,4] x) => (float[N,4] y) {
    s = Sin(x)  first = Tanh(s)  c = Cos(first)  second = Tanh(c)  y = Add(first, second) }"""
RULE = "rule swap {\n  y = Tanh(Sin(x))\n  y => Sin(Tanh(x))\n}\n"


@pytest.fixture(autouse=True)
def files(tmp_path):
    onnx.save(parse_graph(GRAPH), tmp_path / "m.onnx")
    (tmp_path / "mine.graft").write_text(RULE)


def test_find_lists_counts_and_saves(cli):
    assert cli("find", "m.onnx", "Tanh(Cos(a))").stdout == "1. Tanh 'second'\n  a  Tanh 'first': float[N, 4]\n"
    assert cli("find", "m.onnx", "Tanh", "-c").stdout == "2\n"
    assert cli("find", "m.onnx", "Tanh((Sin | Cos)(a))", "--match", 2, "--save", "part.onnx").exit_code == 0
    part = onnx.load("part.onnx")
    assert list_ops(part) == ["Cos", "Tanh"]
    assert run_model(part, **make_random_feeds(part))[0].shape == (3, 4)


def test_find_prints_json(cli):
    (found,) = json.loads(cli("find", "m.onnx", "Cos(a)", "--json").stdout)
    assert (found["bindings"]["a"]["name"], found["bindings"]["a"]["shape"]) == ("first", ["N", 4])


def test_finding_nothing_exits_with_1_and_keeps_stdout_empty(cli):
    search = cli("find", "m.onnx", "Tanh(Exp(a))", "--save", "part.onnx")
    assert (search.exit_code, search.stdout, Path("part.onnx").exists()) == (1, "", False)
    assert "expected  Exp" in search.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["find", "m.onnx", "Tanh(Sin(x"], "<pattern>:1:11: the text ends too early"),
        (["find", "m.onnx", "Tahn"], "did you mean 'Tanh'"),
        (["find", "m.onnx", "Tanh", "--match", 3], "there is no match 3, only 2"),
        (["find", "nope.onnx", "Tanh"], "nope.onnx"),
        (["explain", "m.onnx", "swop", "--rules", "mine.graft"], "did you mean 'swap'"),
        (["explain", "m.onnx", "fold-constants"], "has no rules to explain"),
        (["rules", "new", "x", "--model", "m.onnx"], "needs all three"),
        (["rules", "check", "nope.graft"], "nope.graft"),
    ],
)
def test_bad_input_exits_with_2(cli, args, message):
    rejected = cli(*args)
    assert (rejected.exit_code, rejected.stdout) == (2, "")
    assert message in rejected.stderr


def test_explain_shows_where_it_fired_and_underlines_the_miss(cli):
    assert (
        cli("explain", "m.onnx", "swap", "--rules", "mine.graft", "--at", "second").stdout
        == """\
mine/swap did not fire
  rule      mine.graft:1:1, in the simplify phase

mine.graft:2:12: missed at Tanh 'second', with 1 node(s) matched [operator]
    y = Tanh(Sin(x))
             ^^^^^^
  node      Tanh 'second'
  expected  Sin
  found     Cos 'c': float[N, 4]
"""
    )
    (explanation,) = json.loads(cli("explain", "m.onnx", "mine", "--rules", "mine.graft", "--json").stdout)
    assert (explanation["fired"], explanation["misses"][0]["kind"]) == (["Tanh 'first'"], "operator")


def test_explain_says_that_a_capability_is_off(cli):
    output_text = cli("explain", "m.onnx", "swap", "--rules", "mine.graft", "--disable", "mine").stdout
    assert "the capability 'mine' is off: it is disabled" in output_text
    assert "with --enable mine it would fire 1 time(s)" in output_text


def test_rules_can_be_listed_shown_and_checked(cli):
    rule = {"name": "drop_relu", "match": "y = Relu(x)", "replace": "y => x"}
    pack = write_pack("wrong.json", capabilities=[{"flag": "wrong", "numerics": "exact", "rules": [rule]}])
    listed = {entry["flag"]: entry for entry in json.loads(cli("rules", "list", "--rules", pack, "--json").stdout)}
    assert (listed["wrong"]["on"], listed["fold-constants"]["on"]) == (False, True)
    assert "rule drop_relu {\n  y = Relu(x)\n  y => x\n}" in cli("rules", "show", "drop_relu", "--rules", pack).stdout
    assert cli("rules", "check", pack).exit_code == 0


def test_a_new_pack_checks_and_passes_its_test(cli):
    assert cli("rules", "new", "my pack").stdout.endswith("onnxgraft rules test 'my pack'\n")
    assert cli("rules", "check", "my pack", "--strict").stdout == "ok: 1 rule(s) in 1 capability(s)\n"
    assert cli("rules", "test", "my pack", "--examples", 20).exit_code == 0


def test_check_fails_on_errors_and_only_if_strict_on_warnings(cli):
    Path("unused.graft").write_text("rule r { y = Tanh(inner @ Sin(x))  y => Sin(Tanh(x)) }")
    assert [cli("rules", "check", "unused.graft", *strict).exit_code for strict in ([], ["--strict"])] == [0, 1]
    Path("mine.graft").write_text(RULE + "rule back { y = Sin(Tanh(x))  y => Tanh(Sin(x)) }")
    checked = cli("rules", "check", "mine.graft", "--json")
    assert (checked.exit_code, [entry["kind"] for entry in json.loads(checked.stdout)["remarks"]]) == (1, ["cycle"])


def test_control_characters_in_names_are_escaped(cli):
    model = parse_graph("(float[2] x) => (float[2] y) { y = Tanh(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b[2Jx"
    onnx.save(model, "m.onnx")
    assert r"input '\x1b[2Jx'" in cli("find", "m.onnx", "Tanh(a)").stdout
