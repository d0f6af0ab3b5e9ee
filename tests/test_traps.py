"""Each model in traps/ is one that an unsound rewrite would break; its first line says how.

NAME.json, where present, gives the inputs that show it. An input without `values` takes any positive ones.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgraft
from onnxgraft.runtimes import ORT_CPU, open_session
from tests.support import assert_same_results, make_random_feeds

TRAPS = sorted(Path(__file__).with_name("traps").glob("*.onnxtxt"))


def load_feeds(path, model):
    specs, generator, feeds = json.loads(path.read_text()), np.random.default_rng(0), {}
    for info in model.graph.input:
        spec, dtype = specs[info.name], onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        values = [*map(float, spec["values"])] if "values" in spec else generator.uniform(1, 2, spec["shape"])
        feeds[info.name] = np.array(values, dtype).reshape(spec["shape"])
    return feeds


def run_optimized(model, feeds):
    return open_session(ORT_CPU, model.SerializeToString(), optimize=True).run(feeds)


@pytest.mark.parametrize("target", ["portable", "ort-cpu"])
@pytest.mark.parametrize("path", TRAPS, ids=lambda path: path.stem)
def test_trap_keeps_its_results_and_interface(path, target):
    original = onnx.parser.parse_model(path.read_text())
    result = onnxgraft.optimize(path, target=target, verify=False).model
    if path.with_suffix(".json").exists():
        feeds = load_feeds(path.with_suffix(".json"), original)
        assert_same_results(original, result, feeds, tolerance=1e-5)
        for expected, actual in zip(run_optimized(original, feeds), run_optimized(result, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
    else:
        for size in (1, 5):
            assert_same_results(original, result, make_random_feeds(original, size), tolerance=1e-5)
    for part in ("input", "output"):
        assert list(getattr(result.graph, part)) == list(getattr(original.graph, part))
    for field in ("metadata_props", "doc_string", "domain", "model_version"):
        assert getattr(result, field) == getattr(original, field)
    assert result.ByteSize() - original.ByteSize() < 100_000
    assert onnxgraft.optimize(result, target=target, verify=False).model == result
