"""`max_error` on a decoder whose samples hold only tokens."""

import numpy as np
import onnx

import onnxgraft
from tests.support import ROOT, list_ops, parse_graph, run_model

RANDOM = np.random.default_rng(0)


def test_error_is_that_of_the_logits_along_a_generation(tmp_path):
    source, flags = ROOT / "examples/tiny_decoder.onnxtxt", ["last-token-logits", "shared-kv-cache"]
    prompts = [{"input_ids": RANDOM.integers(32, size=(1, 70))} for _ in range(3)]
    result = onnxgraft.optimize(
        source,
        target="ort-cpu",
        enable=flags,
        disable=["quantize-dynamic", "quantize-static"],
        inputs=prompts,
        max_error=0.1,
        objective="size",
        verify=False,
    )
    assert list(result.precision.outputs) == ["logits"]
    assert 0 < result.precision.error <= 0.1
    assert result.after["com.microsoft.GroupQueryAttention"] == 2
    # One run over the held-out prompt gives the original's logits at each of the judged positions.
    tokens, expected, actual = prompts[2]["input_ids"], [], []
    original = onnx.parser.parse_model(source.read_text())
    for model, rows, lengths in (original, expected, [70]), (result.model, actual, range(46, 71)):
        for length in lengths:
            cache = np.zeros((1, 1, 0 if model is original else length, 8), "f")
            feeds = {info.name: cache for info in model.graph.input[3:]}
            feeds |= {"input_ids": tokens[:, :length], "attention_mask": np.ones((1, length), np.int64)}
            rows += list(run_model(model, position_ids=np.arange(length)[None], **feeds)[0][0, -25:])
    error = np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
    assert error / 2 < result.precision.error < 2 * error


def test_quantized_table_stays_tied():
    table = RANDOM.normal(size=(512, 32)).astype(np.float32)
    model = parse_graph(
        "(int64[B,S] i) => (float[B,S,512] y) { x = Gather(table, i) h = Tanh(x) y = MatMul(h, head) }", opset=21
    )
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, [table, table.T.copy()], ["table", "head"], strict=True)
    )
    batches = [{"i": RANDOM.integers(512, size=(2, 50))} for _ in range(3)]
    result = onnxgraft.optimize(model, target="ort-cpu", inputs=batches, max_error=0.2, objective="size")
    assert "MatMulNBits" in list_ops(result.model)
    assert result.model.ByteSize() < table.size  # two copies at 4 bits would exceed this
    (expected,), (actual,) = (run_model(candidate, **batches[0]) for candidate in (model, result.model))
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected)
