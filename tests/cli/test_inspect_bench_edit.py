"""`inspect`, `bench` and `edit` on the command line."""

import json

import onnx
import pytest

from tests.support import parse_graph

GRAPH = "(float[1,2,3] x) => (float[1,6] y) <int64[2] s = {1, 6}> { r = Reshape(x, s) y = Exp(r) }"


@pytest.fixture(autouse=True)
def model(tmp_path):
    onnx.save(parse_graph(GRAPH), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("text", "shape"),
    [("4x2x3", [4, 2, 3]), ("[max_batch, 2, 3]", ["max_batch", 2, 3]), ("?,2,3", ["batch", 2, 3])],
)
def test_edit_reads_each_form_of_a_shape(cli, text, shape):
    run = cli("edit", "m.onnx", "-o", "m.onnx", "--shape", f"x={text}", "--json")
    assert json.loads(run.stdout)["verification"]["status"] == "verified"
    (summary,) = json.loads(cli("inspect", "m.onnx", "--json").stdout)
    assert (summary["inputs"][0]["shape"], summary["outputs"][0]["shape"]) == (shape, [shape[0], 6])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["edit", "m.onnx", "-o", "o.onnx", "--shape", "x=1,,3"], "not of the form"),
        (["edit", "m.onnx", "-o", "o.onnx", "--keep-outputs", "rr"], "m.onnx: the main graph has no value 'rr'"),
        (["edit", "m.onnx", "-o", "no/o.onnx"], "no such directory"),
        (["inspect", "m.onnx", "no.onnx"], "no.onnx: no such file"),
        (["inspect", "m.onnx", "--dim", "n=1"], "m.onnx: no input has the dimension 'n'"),
        (["bench", "m.onnx", "--seconds", "nan"], "seconds must be positive"),
        (["bench", "m.onnx", "--target", "directml"], "cannot be timed on"),
    ],
)
def test_bad_input_is_explained(cli, arguments, message):
    run = cli(*arguments)
    assert run.exit_code == 2 and message in run.stderr


def test_bench_prints_json(cli):
    (timing,) = json.loads(cli("bench", "m.onnx", "--seconds", "0.01", "--json").stdout)["models"]
    assert (timing["model"], timing["inputs"], timing["verdict"]) == ("m.onnx", {"x": [1, 2, 3]}, None)
    assert timing["latency_ms"]["median"] > 0 and timing["load_ms"] > 0
