import json
from pathlib import Path

import onnx
import pytest

from tests.support import parse_graph

TIED = """(float[N,2,3] x) => (float[N,2,1] y) <float[1,3,1] w = {1, 2, 3}> { m = MatMul(x, w) [last] y = Erf(m) }"""


@pytest.fixture(autouse=True)
def model(cli):
    onnx.save(parse_graph(TIED), "m.onnx")


def test_analyze_explains_and_writes_nothing(cli):
    result = cli("analyze", "m.onnx", "--target", "OpenVINO-GPU@2025.4")
    assert result.exit_code == 1
    for text in ("error batched-constant-matmul (1 found, none left", "untie-matmul", "only read from documentation"):
        assert text in result.output
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]
    assert cli("analyze", "m.onnx", "--target", "openvino-gpu@2026.2").exit_code == 0


def test_a_model_that_cannot_compile_is_written_with_status_1(cli):
    result = cli("optimize", "m.onnx", "--target", "qnn-npu", "--no-verify")
    assert (result.exit_code, Path("m.opt.onnx").exists()) == (1, True)
    assert "--dim N=1" in result.output


def test_a_fallback_only_warns(cli):
    result = cli("optimize", "m.onnx", "--target", "qnn-npu", "--dim", "N=1", "--no-verify", "--json")
    data = json.loads(result.output)
    (finding,) = (entry for entry in data["findings"] if entry["state"] == "open")
    assert (result.exit_code, finding["severity"], finding["remaining"][0]["name"]) == (0, "warning", "last")
    assert data["profile"]["evidence"] == "probed"
    analysis = cli("analyze", "m.onnx", "--target", "qnn-npu", "--dim", "N=1").output
    assert "after optimize: 1 partition(s) on the device, 1 host transfer(s), 1 node(s) on the CPU" in analysis


def test_a_config_replays_to_the_same_bytes(cli):
    Path("mine.graft").write_text("rule erf_is_odd { y = Erf(x @ MatMul(_, _))  y => Neg(Erf(Neg(x))) }")
    Path("saved").mkdir()
    options = ["--target", "openvino-gpu@2025.4", "--dim", "N=2", "--rules", "mine.graft", "--opset", "19"]
    options += ["--set", "fold-constants.growth=0", "--disable", "simplify-algebra"]
    assert cli("optimize", "m.onnx", "-o", "a.onnx", "--no-verify", *options, "--save-config", "saved/c.json").output
    assert cli("optimize", "m.onnx", "-o", "b.onnx", "--no-verify", "--config", "saved/c.json").exit_code == 0
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()
    saved = json.loads(Path("saved/c.json").read_text())["capabilities"]
    assert saved["untie-matmul"].startswith("cures batched-constant-matmul") and "simplify-algebra" not in saved
    assert (
        cli("optimize", "m.onnx", "--no-verify", "--config", "saved/c.json", "--disable", "untie-matmul").exit_code == 1
    )


def test_config_never_overwrites_the_model(cli):
    before = Path("m.onnx").read_bytes()
    assert cli("optimize", "m.onnx", "--save-config", "m.onnx").exit_code == 2
    assert Path("m.onnx").read_bytes() == before


@pytest.mark.parametrize(("target", "cause"), [("qnn", "qnn-npu"), ("ort-cpu@new", "not a version")])
def test_bad_target_is_rejected(cli, target, cause):
    result = cli("analyze", "m.onnx", "--target", target)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_list_and_show_state_profile_provenance(cli):
    listed = {entry["name"]: entry["evidence"] for entry in json.loads(cli("targets", "list", "--json").output)}
    assert (len(listed), listed["ort-webgpu"], listed["coreml"]) == (12, "probed", "read")
    shown = cli("targets", "show", "QNN-NPU").output
    assert "probed on the real runtime" in shown and "Gemm: alpha not in [1.0]" in shown and "nan-guard" in shown
    assert "only read from documentation" in cli("targets", "show", "coreml").output


def test_probe_writes_a_pack(cli):
    assert "--rules ort-cpu.probe.json" in cli("targets", "probe", "ort-cpu", "--op", "Erf").output
    assert cli("analyze", "m.onnx", "--rules", "ort-cpu.probe.json", "--target", "ort-cpu").exit_code == 0
