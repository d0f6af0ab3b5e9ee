"""User errors in rules and packs that still load, and must be reported."""

from pathlib import Path

import pytest

from tests.support import parse_graph, write_pack

GRAPH = "(float[2] x) => (float[2] y, float[2] z) { y = Sin(x)  z = Cos(x) }"


@pytest.fixture(autouse=True)
def model(cli):
    Path("m.onnx").write_bytes(parse_graph(GRAPH).SerializeToString())


def write_device(gate, op="Sin"):
    rule = {"name": "r", "match": f"y = {op}(x)", "replace": "y => Cos(x)"}
    pack = {
        "targets": [{"name": "zed-dsp", "runtime": "zed"}],
        "validators": [{"name": "bad", "when": gate, "severity": "error", "message": "Bad.", "cures": ["workaround"]}],
        "capabilities": [{"flag": "workaround", "numerics": "exact", "rules": [rule]}],
    }
    write_pack("zed.json", **pack)


def test_optimize_names_the_rules_that_changed_nothing(cli):
    Path("idle.graft").write_text("rule r { y = Tan(x)  y => x }")
    Path("busy.graft").write_text("rule r { y = Sin(x)  y => Neg(x) }")
    run = cli("optimize", "m.onnx", "--no-verify", "--rules", "idle.graft", "--rules", "busy.graft")
    assert "nothing was changed by idle; 'onnxgraft explain MODEL idle'" in run.stdout
    assert "nothing was changed" not in cli("optimize", "m.onnx", "--no-verify", "--rules", "busy.graft").stdout


@pytest.mark.parametrize(("key", "wrong", "right"), [("target", "zed_dsp", "zed-dsp"), ("runtime", "zedd", "zed")])
def test_misspelt_gate_is_reported(cli, key, wrong, right):
    write_device({key: wrong})
    assert f"'{wrong}', which no target has; did you mean '{right}'? [gate]" in cli("rules", "check", "zed.json").stdout
    run = cli("explain", "m.onnx", "workaround", "--rules", "zed.json", "--target", "zed-dsp")
    assert "a workaround for 'bad', whose gate excludes the target zed-dsp" in run.stdout
    write_device({key: right.upper()})
    assert cli("rules", "check", "zed.json", "--strict").exit_code == 0


def test_explain_reports_an_unneeded_workaround(cli):
    write_device({"runtime": "zed"}, "Tan")
    run = cli("explain", "m.onnx", "workaround", "--rules", "zed.json", "--target", "zed-dsp")
    assert "a workaround for 'bad', which does not need it" in run.stdout


def test_missing_let_is_reported(cli):
    Path("two.graft").write_text("rule r { a = Sin(x)  b = Cos(x)  n = Cos(x)  a => Neg(n)  b => n }")
    assert "start the line with 'let'" in cli("explain", "m.onnx", "two", "--rules", "two.graft").stdout


def test_file_path_as_target_is_reported(cli):
    assert "give the file with --rules" in cli("optimize", "m.onnx", "--target", "zed.json").stderr


def test_lowercase_operator_gets_a_suggestion(cli):
    assert "did you mean the operator 'LogSoftmax'?" in cli("find", "m.onnx", "logsoftmax").stderr
