"""Random and ill-conditioned models: a correct rewrite is verified, and an injected defect fails."""

import numpy as np
import pytest

from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.segments import comparison
from onnxgraft.equivalence.tolerance import LossyBound
from onnxgraft.equivalence.verify import Baseline
from onnxgraft.runtimes import ORT_CPU, Worker

WIDTH = 64
NORM = """mean = ReduceMean(h, last)  centred = Sub(h, mean)  square = Mul(centred, centred)
    variance = ReduceMean(square, last)  guarded = Add(variance, eps)  deviation = Sqrt(guarded)
    unit = Div(centred, deviation)  scaled = Mul(unit, gamma)  n = Add(scaled, beta)"""
FUSED = "n = LayerNormalization<epsilon=1e-3>(h, gamma, beta)"
TAILS = {
    "random": "r = RandomNormalLike(n) s = RandomNormalLike(n) d = Sub(r, s) u = Dropout(d, half, yes) t = Add(n, u)",
    "quantised": """big = Mul(n, gain)  fine = Sin(big)  q, step, zero = DynamicQuantizeLinear(fine)
        i = MatMulInteger(q, w8, zero)  f = Cast<to=1>(i)  t = Mul(f, step)""",
    "chaotic": "a = Mul(n, gain) b = Sin(a) c = Mul(b, gain) t = Sin(c)",
    "discontinuous": "t = Hardmax(n)",
    "smooth": "t = Tanh(n)",
}


@pytest.fixture
def network(save_model):
    def save(norm, tail, dtype=np.float32, size=1.0, end="y = Mul(t, late)", **factors):
        rng = np.random.default_rng(0)
        floats = {name: rng.normal(size=WIDTH) for name in ("gamma", "beta", "late")}
        floats |= {"w": rng.normal(size=(WIDTH, WIDTH)) * size / 8, "eps": 1e-3, "half": 0.5, "gain": 1000.0}
        weights = {name: np.asarray(value * factors.get(name, 1), dtype) for name, value in floats.items()}
        weights |= {"w8": rng.integers(-99, 99, (WIDTH, WIDTH), np.int8), "last": [-1], "yes": True}
        tensor = f"{'float16' if dtype is np.float16 else 'float'}[B,S,{WIDTH}]"
        text = f"g ({tensor} x) => ({tensor} y) {{ h = MatMul(x, w) {norm} {tail} {end} }}"
        return save_model(text, **weights)

    return save


@pytest.mark.parametrize(
    ("kind", "method"),
    [("random", "outputs"), ("quantised", "pieces"), ("chaotic", "pieces"), ("discontinuous", "outputs and pieces")],
)
def test_fusion_is_verified_and_injected_defects_fail(network, kind, method):
    tail = TAILS[kind]
    with Baseline(network(NORM, tail)) as baseline:
        verification = baseline.check(network(FUSED, tail))
        assert (verification.status, verification.method) == ("verified", method)
        for factors in {"gamma": 1.002}, {"beta": 1.002}, {"late": 1.002}, {"w": -1}:
            assert baseline.check(network(FUSED, tail, **factors)).status == "failed", factors
        other_axis = "n0 = MeanVarianceNormalization<axes=[1]>(h) n1 = Mul(n0, gamma) n = Add(n1, beta)"
        assert baseline.check(network(other_axis, tail)).status == "failed"


def test_random_nodes_may_move_but_not_merge(network):
    tail = TAILS["random"]
    with Baseline(network(NORM, tail)) as baseline:
        for old, new, status in [
            ("r = RandomNormalLike(n) s =", "s = RandomNormalLike(n) r =", "verified"),
            ("u = Dropout(d, half, yes) t = Add(n, u)", "v = Dropout(d, half, yes) t = Add(n, v)", "verified"),
            ("Sub(r, s)", "Sub(r, r)", "failed"),
            ("Dropout(d, half, yes)", "Identity(d)", "failed"),
            ("s = RandomNormalLike", "s = RandomNormalLike<scale=1.1>", "failed"),
        ]:
            assert baseline.check(network(NORM, tail.replace(old, new))).status == status, new


@pytest.mark.parametrize(
    ("call", "dtype", "mean", "deviation"),
    [
        ("RandomNormalLike<mean=2.0, scale=3.0>", "float", 2, 3),
        ("RandomUniformLike<low=-1.0, dtype=11>", "double", 0, 3**-0.5),
    ],
)
def test_tabulated_random_node_keeps_its_distribution(save_model, call, dtype, mean, deviation):
    path = save_model(f"g (float[N,M] x) => ({dtype}[N,M] y) {{ y = {call}(x) }}")
    with Worker() as worker, ModelRunner(path, worker, ORT_CPU).load() as session:
        first, second, empty = (session.run({"x": np.zeros((300, m), np.float32)})[0] for m in (300, 300, 0))
    np.testing.assert_array_equal(first, second)
    assert (first.dtype == np.float64, empty.shape) == (dtype == "double", (300, 0))
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.05)


def test_discontinuity_inside_a_segment_is_tolerated(network):
    tail = TAILS["quantised"]
    with Baseline(network(NORM, tail)) as baseline:
        for name in "big", "fine", "step", "zero":
            tail = tail.replace(name, f"{name}2")
        tail = tail.replace("(n,", "(m,").replace("q,", "q2,")
        fused = FUSED.replace("n = ", "m = ")
        assert baseline.check(network(fused, tail)).status == "verified"
        assert baseline.check(network(fused, tail, gamma=1.002)).status == "failed"


def test_noise_dominated_model_without_shared_values_is_unverified(network):
    with Baseline(network(NORM, TAILS["chaotic"], gain=10)) as baseline:
        tail = "a2 = Mul(n2, gain) b2 = Sin(a2) c2 = Mul(b2, gain) t2 = Sin(c2) y = Mul(t2, late)"
        renamed = network(FUSED.replace("n = ", "n2 = "), tail, end="", gain=10)
        assert baseline.check(renamed).status == "unverified"


def test_name_reused_for_another_value_is_not_a_mismatch(network):
    tail = TAILS["chaotic"]
    with Baseline(network(NORM, tail)) as baseline:
        renamed = "centred = LayerNormalization<epsilon=1e-3>(h, gamma) n = Add(centred, beta)"
        assert baseline.check(network(renamed, tail)).status == "verified"
        assert baseline.check(network(renamed, tail, gamma=1.002)).status == "failed"


def test_mismatching_value_is_named_when_segments_are_batched(network, monkeypatch):
    batches, compare_batch = [], comparison.SegmentComparison._compare_batch
    monkeypatch.setattr(comparison, "_MAX_BATCH_ELEMENTS", 30_000)
    monkeypatch.setattr(
        comparison.SegmentComparison, "_compare_batch", lambda *args: batches.append(1) or compare_batch(*args)
    )
    chain = " ".join(f"c{i + 1} = Add(c{i}, late)" for i in range(9))
    tail = f"c0 = Neg(n) {chain} " + TAILS["quantised"].replace("(n,", "(c9,")
    with Baseline(network(NORM, tail)) as baseline:
        tail = tail.replace("Add", "Sum")
        assert baseline.check(network(FUSED, tail)).status == "verified"
        assert len(batches) > 1
        assert "the value 'c8' differs" in baseline.check(network(FUSED, tail.replace("c7, late", "c7, beta"))).reason


@pytest.mark.parametrize(("dtype", "size", "defect_factor"), [(np.float32, 1e4, 1.0005), (np.float16, 20, 1.03)])
def test_tolerance_scales_with_large_activations(network, dtype, size, defect_factor):
    with Baseline(network(NORM, TAILS["smooth"], dtype, size)) as baseline:
        assert baseline.check(network(FUSED, TAILS["smooth"], dtype, size)).status == "verified"
        assert baseline.check(network(FUSED, TAILS["smooth"], dtype, size, gamma=defect_factor)).status == "failed"


def test_a_fully_masked_row_is_not_noise(save_model):
    text = """g (float[B,4] x) => (float[B,4] y) <float low = {%s}> { s = Add(x, low) y = Softmax(s) }"""
    with Baseline(save_model(text % -1e9)) as baseline:
        assert baseline.check(save_model(text % -1e30)).status == "verified"
        assert baseline.check(save_model(text % -1e2)).status == "failed"


def test_a_lossy_clamp_may_change_a_mask_in_a_sensitive_model(network):
    tail = """c = Less(n, half) off = Cast<to=1>(c) low = Constant<value_float=%s>() mask = Mul(off, low)
        s = Add(n, mask) p = Softmax(s) a = Mul(p, gain) b = Sin(a) e = Mul(b, gain) t = Round(e)"""
    with Baseline(network(NORM, tail % -1e30)) as baseline:
        clamped = network(FUSED, tail % -100.0)
        assert baseline.check(clamped, bound=LossyBound(1e-3, 1e-3, frozenset("y"))).status == "verified"
        assert (
            baseline.check(network(FUSED, tail % -1.0), bound=LossyBound(1e-3, 1e-3, frozenset("y"))).status == "failed"
        )
