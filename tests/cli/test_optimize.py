from pathlib import Path

import onnx
import onnx_ir
import pytest

import onnxgraft
from tests.support import ROOT, list_ops, parse_graph, write_pack

EXAMPLE = ROOT / "examples/tiny_transformer.onnxtxt"
GRAPH = "(float[N,4] x) => (float[N,4] y) { i = Identity(x) r = Relu(i) y = Exp(r) }"


@pytest.fixture
def model(tmp_path):
    onnx.save(parse_graph(GRAPH), tmp_path / "my model.onnx")
    return Path("my model.onnx")


def wrong_pack(default):
    rule = {"name": "drop_relu", "match": "y = Relu(x)", "replace": "y => x"}
    capability = {"flag": "wrong", "numerics": "exact", "default": default, "rules": [rule]}
    return "--rules", write_pack("wrong.json", capabilities=[capability])


def test_the_example_is_fused_and_verified(cli):
    run = cli("optimize", EXAMPLE, "--target", "ORT-CPU", "-o", "out.onnx")
    assert (run.exit_code, run.stderr) == (0, "")
    assert "verified on onnxruntime" in run.stdout
    assert {"Softmax", "ReduceMean", "Erf"}.isdisjoint(list_ops(onnx.load("out.onnx")))


def test_the_output_goes_beside_the_input(cli, model):
    assert cli("optimize", model).exit_code == 0
    assert list_ops(onnx.load("my model.opt.onnx")) == ["Relu", "Exp"]
    assert cli("verify", model, "my model.opt.onnx").exit_code == 0


def test_verify_detects_different_models(cli, model):
    onnx.save(parse_graph(GRAPH.replace("Relu", "Abs")), "other.onnx")
    run = cli("verify", model, "other.onnx")
    assert run.exit_code == 1
    assert "not equivalent" in run.stdout


def test_failing_default_capability_is_disabled(cli, model):
    run = cli("optimize", model, *wrong_pack(default=True))
    assert run.exit_code == 0
    assert "disabled 'wrong'" in run.stderr
    assert list_ops(onnx.load("my model.opt.onnx")) == ["Relu", "Exp"]


def test_a_capability_that_was_asked_for_fails_the_run_and_nothing_is_written(cli, model, tmp_path):
    before = model.read_bytes()
    run = cli("optimize", model, *wrong_pack(default=False), "--enable", "wrong", "-o", model)
    assert run.exit_code == 1
    assert "failing capability is 'wrong'" in run.stderr
    assert model.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["my model.onnx", "wrong.json"]


def test_a_model_that_cannot_run_here_is_written_as_unverified(cli):
    onnx.save(parse_graph(GRAPH.replace("Exp", "com.microsoft.NoSuchOperator")), "custom.onnx")
    run = cli("optimize", "custom.onnx")
    assert run.exit_code == 3
    assert "unverified" in run.stderr
    assert list_ops(onnx.load("custom.opt.onnx")) == ["Relu", "NoSuchOperator"]


@pytest.mark.parametrize("pin", [("--dim", "N=5"), ("--shape", "x=5,4")])
def test_static_dims_propagate_to_the_outputs(cli, model, pin):
    assert cli("optimize", model, *pin).exit_code == 0
    graph = onnx.load("my model.opt.onnx").graph
    assert [[dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in (*graph.input, *graph.output)] == [
        [5, 4]
    ] * 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--target", "ort-cpi"), "did you mean 'ort-cpu'?"),
        (("--target", "ort-cpu@new"), "not a version"),
        (("--disable", "fold-constant"), "did you mean 'fold-constants'?"),
        (("--dim", "M=1"), "my model.onnx: no input has the dimension 'M'"),
        (("--dim", "N"), "not of the form NAME=N"),
        (("--shape", "x=5,0"), "axis 1 of 'x' cannot change from 4 to 0"),
        (("--opset", "99"), "the opset must be from 7"),
        (("--rules", "absent.json"), "absent.json: No such file"),
        (("--inputs", "absent.npz"), "absent.npz"),
    ],
)
def test_bad_options_are_rejected(cli, model, args, message):
    run = cli("optimize", model, *args)
    assert run.exit_code == 2
    assert message in run.stderr
    assert not Path("my model.opt.onnx").exists()


@pytest.mark.parametrize("convert", [lambda proto: proto, onnx_ir.from_proto], ids=["proto", "onnx_ir"])
def test_the_callers_object_is_not_changed(convert):
    input_model = convert(parse_graph(GRAPH))
    before = str(input_model)
    result = onnxgraft.optimize(input_model, dims={"N": 2})
    assert (list_ops(result.model), result.verification.status) == (["Relu", "Exp"], "verified")
    assert str(input_model) == before
