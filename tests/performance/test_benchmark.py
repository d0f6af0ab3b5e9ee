import numpy as np
import pytest

import onnxgraft
from onnxgraft.performance.benchmark import classify_ratios
from onnxgraft.performance.timing import time_interleaved
from tests.support import OPENVINO, ROOT, parse_graph, require_backend

EXAMPLE = ROOT / "examples/tiny_transformer.onnxtxt"


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([[1.1] * 4] * 3, "faster"),
        ([[0.9] * 4] * 3, "slower"),
        ([[1.01] * 50] * 3, "no difference"),
        ([[1.1] * 50, [1.1] * 50, [1.0] * 50], "no difference"),  # one pair of sessions can differ by chance
        ([[2, 2, 0.9]] * 3, "no difference"),
    ],
)
def test_a_difference_must_be_significant_and_recur(ratios, verdict):
    assert classify_ratios(ratios) == verdict


def test_sessions_take_turns_in_a_rotating_order():
    calls = []

    class RecordingSession(str):
        def time(self, feeds, runs):
            calls.append(self)
            return [float(feeds)] * runs

    seconds = time_interleaved([*map(RecordingSession, "ab")], [1, 2], range(3, 9), deadline=0)
    assert ("".join(calls), seconds) == ("ab" + "abbaab", [[1] * 3, [2] * 3])


def test_models_share_their_inputs_and_the_profile_names_rules():
    fused = onnxgraft.optimize(EXAMPLE, target="ort-cpu", verify=False).model
    benchmark = onnxgraft.bench(EXAMPLE, fused, dims={"seq": 6}, seconds=0.01, threads=1, profile=True)
    first, second = benchmark.models
    assert first.inputs == second.inputs == {"input_ids": [1, 6], "attention_mask": [1, 6]}
    assert first.verdict is None and second.verdict in ("faster", "slower", "no difference")
    assert first.latency_ms.lower <= first.latency_ms.median <= first.latency_ms.upper
    (attention,) = (node for node in second.profile.nodes if node.operator == "MultiHeadAttention")
    assert attention.rule == "prefer-multi-head-attention/prefer_multi_head_attention"
    assert sum(entry.share for entry in second.profile.operators) == pytest.approx(1)


def test_peak_memory_includes_an_intermediate_tensor():
    model = parse_graph("(float[1] x, int64[1] n) => (float[1] y) { e = Expand(x, n) y = ReduceMax(e) }")
    (timing,) = onnxgraft.bench(model, inputs={"x": np.ones(1), "n": [10**7]}, seconds=0.01, threads=1).models
    assert 4e7 < timing.peak_memory_bytes < 2e8


def test_openvino_is_profiled():
    require_backend(OPENVINO)
    benchmark = onnxgraft.bench(EXAMPLE, target="openvino-cpu", seconds=0.01, threads=1, profile=True)
    assert benchmark.backend.startswith("openvino") and benchmark.models[0].profile.nodes


def test_a_model_that_does_not_run_is_named():
    with pytest.raises(onnxgraft.InputError, match=r"the model: cannot be timed on onnxruntime CPU: .*Unheard"):
        onnxgraft.bench(parse_graph("(float[1] x) => (float[1] y) { y = com.microsoft.Unheard(x) }"))
