"""The expected releases were found by loading such models in ONNX Runtime 1.7 to 1.32."""

import json
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

import onnxgraft
from onnxgraft.cli import main
from tests.support import parse_model

RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
LP_NORM = "g (float[2] x) => (float[2] y) { y = LpNormalization(x) }"
EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "tiny_transformer.onnxtxt"
CONTRIB_OPSETS = '"": 17, "com.microsoft": 1'


def make_attention_graph(bias_shape="3,2,5,5", attributes=""):
    return f"""g (float[3,5,8] x, float[{bias_shape}] b) => (float[3,5,8] y) {{
        y = com.microsoft.MultiHeadAttention<num_heads=2{attributes}>(x, x, x, , , b) }}"""


@pytest.mark.parametrize(
    ("graph", "opsets", "ir_version", "expected"),
    [
        (RELU, '"": 14', 7, "1.8"),
        (RELU, '"": 17', 8, "1.12"),
        (RELU, '"": 17', 10, "1.18"),
        (RELU, '"": 17, "ai.onnx.ml": 4', 8, "1.17"),
        (RELU, '"": 22', 10, "1.21"),
        (RELU, '"": 23', 10, "1.23"),
        (RELU, '"": 26', 13, "1.25"),
        (RELU, '"": 27', 13, "1.32"),
        (LP_NORM, '"": 21', 10, "1.18"),
        (LP_NORM, '"": 22', 10, "1.25"),
        (make_attention_graph(), CONTRIB_OPSETS, 8, "1.16"),
        (make_attention_graph(attributes=", unidirectional=1"), CONTRIB_OPSETS, 8, "1.17"),
        (make_attention_graph("3,1,5,5"), CONTRIB_OPSETS, 8, "1.21.1"),
        (RELU.replace("Relu", "acme.Relu"), '"": 17, "acme": 1', 8, None),
    ],
)
def test_oldest_release_follows_ir_version_opsets_and_operators(graph, opsets, ir_version, expected):
    result = onnxgraft.optimize(parse_model(graph, opsets, ir_version), only="fold-constants", verify=False)
    assert result.oldest_onnxruntime == expected


@pytest.mark.parametrize(
    ("release", "ir_version", "opset"),
    [("1.16", 9, 19), ("1.17", 9, 20), ("1.18", 10, 21), ("1.20", 10, 21), ("1.21.0", 10, 22)],
)
def test_result_for_an_old_release_has_versions_that_it_loads(release, ir_version, opset):
    result = onnxgraft.optimize(parse_model(RELU, '"": 23', 11), target=f"ort-cpu@{release}", verify=False)
    assert (result.model.ir_version, result.model.opset_import[0].version) == (ir_version, opset)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "ort-cpu"}, "1.29"),
        ({"target": "ort-cpu", "dims": {"batch": 2, "seq": 5}}, "1.21.1"),
        ({"target": "ort-cpu@1.28"}, "1.21.1"),
        ({"target": "ort-cpu@1.18"}, "1.17"),
    ],
)
def test_attention_that_may_be_empty_needs_a_release_that_accepts_it(options, expected):
    result = onnxgraft.optimize(EXAMPLE_PATH, verify=False, **options)
    assert result.after["com.microsoft.MultiHeadAttention"] == 1
    assert result.oldest_onnxruntime == expected


def test_command_prints_the_oldest_release(tmp_path):
    onnx.save(parse_model(RELU, '"": 22', 10), tmp_path / "m.onnx")
    arguments = ["optimize", str(tmp_path / "m.onnx"), "--no-verify"]
    assert "loads in ONNX Runtime 1.21 and later" in CliRunner().invoke(main, arguments).stdout
    assert json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["oldest_onnxruntime"] == "1.21"
