"""A real model, as its publisher exported it."""

import json

import onnx
import pytest
from click.testing import CliRunner
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from onnxgraft.cli import main
from tests.support import list_ops


@pytest.fixture(scope="module")
def minilm():
    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except LocalEntryNotFoundError:
        pytest.skip("offline: the model hub cannot be reached, and the model is not in its cache")


def test_all_attention_fuses_and_the_result_verifies(minilm, tmp_path):
    output = tmp_path / "model.onnx"
    run = CliRunner().invoke(main, ["optimize", minilm, "--target", "ort-cpu", "-o", str(output), "--json"])
    assert run.exit_code == 0, run.output
    report = json.loads(run.stdout)
    assert (report["verification"]["status"], report["left_out"]) == ("verified", {})
    assert len({tuple(binding["dims"].values()) for binding in report["verification"]["bindings"]}) >= 2

    original, result = onnx.load(minilm), onnx.load(output)
    assert len(list_ops(original)) == 491
    assert len(list_ops(result)) <= 245
    assert sum(op.endswith("Attention") for op in list_ops(result)) == 6
    assert "Softmax" not in list_ops(result)
    assert (result.graph.input, result.graph.output) == (original.graph.input, original.graph.output)
