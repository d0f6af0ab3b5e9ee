"""Profiles against the runtimes that need no accelerator."""

from collections import Counter

import pytest

import onnxgraft
from onnxgraft.runtimes import Backend, CrashError, Worker, open_session
from tests.support import load_builtin_rules, make_random_feeds, optimize_for_target, parse_graph, require_backend
from tests.validators.support import analyze_for_target, find_finding

PROBED = ["ort-cpu", "openvino-cpu", "ort-webgpu"]
OPERATORS = ["Det", "Erf", "Swish", "com.microsoft.FusedGemm"]

MIXED = """(float[N,4,4] x, int64[N] ids) => (float[N,16] y, float[N] d, int64[N] z)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {16}, float half = {0.5}> {
    s = Shape(x) n = Slice(s, zero, one) t = Concat<axis=0>(n, rest)
    a = Mul(x, half) b = Tanh(a) y = Reshape(b, t) r = Hardmax(b) m = ReduceMax<keepdims=0>(r)
    f = Cast<to=1>(ids) d = Add(f, m) z = Add(ids, ids) }"""


def get_backend(name):
    require_backend(backend := Backend.parse(load_builtin_rules().get_target(name).backend))
    return backend


@pytest.mark.parametrize("name", PROBED)
def test_probe_agrees_with_the_builtin_profile_and_loads_as_a_pack(name, tmp_path):
    backend, before = get_backend(name), load_builtin_rules().get_target(name)
    found = onnxgraft.probe(name, tmp_path / "probe.json", operators=OPERATORS)
    assert (found.info.runtime, found.info.device) == (backend.runtime, backend.device)
    after = onnxgraft.load_rules(tmp_path / "probe.json").get_target(name)
    assert (after.version, after.domains, after.evidence) == (found.info.version, before.domains, "probed")
    assert after.supports("Erf", 1) and str(found.info) in after.sources["operators"]
    if after.version == before.version:
        assert (found.changes, after.last_opsets) == ({}, before.last_opsets)


def test_probe_of_the_htp_finds_the_forms_and_ranks_of_the_builtin_profile(tmp_path):
    get_backend("qnn-npu")
    before, operators = load_builtin_rules().get_target("qnn-npu"), ["Asin", "Gemm", "HardSwish"]
    found = onnxgraft.probe("qnn-npu", tmp_path / "probe.json", operators=operators)
    after = onnxgraft.load_rules(tmp_path / "probe.json").get_target("qnn-npu")
    assert {"alpha": {"not": [1.0]}} in after.unsupported_forms["Gemm"]
    assert after.version == found.info.plugin_version
    if after.version == before.version:
        assert (found.changes, after.unsupported_forms, after.ranks) == ({}, before.unsupported_forms, before.ranks)


def test_crash_counts_as_unsupported_and_probing_continues(monkeypatch):
    real = Worker.open

    def open_and_crash(worker, backend, model, *args, **options):
        if b"Erf" in model:
            raise CrashError("the runtime crashed (Segmentation fault)")
        return real(worker, backend, model, *args, **options)

    monkeypatch.setattr(Worker, "open", open_and_crash)
    found = onnxgraft.probe("mine", backend="onnxruntime cpu", operators=["Erf", "Tanh"])
    assert list(found.crashes) == list(found.changes) == ["Erf"]
    assert found.target.name == "mine" and found.target.supports("Tanh")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("portable", {}, "names no runtime"),
        ("mine", {"backend": "onnxruntime NoSuch"}, "cannot probe mine here"),
        ("mine", {"backend": "cuda"}, "not a backend"),
        ("ort-cpu", {"operators": ["Reluu"]}, "did you mean 'Relu'"),
    ],
)
def test_bad_probe_arguments_are_rejected(target, options, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        onnxgraft.probe(target, **options)


@pytest.mark.parametrize("name", PROBED[1:])
def test_a_result_is_verified_on_the_device_too(name):
    backend = get_backend(name)
    result = optimize_for_target(parse_graph(MIXED), name, verify=True)
    assert (result.verification.status, result.on_device.status) == ("verified", "verified")
    assert backend.device in result.on_device.backend


def test_predicted_fallbacks_are_the_real_ones():
    backend, model = get_backend("ort-webgpu"), parse_graph(MIXED)
    finding = find_finding("unsupported-operator", analyze_for_target(model, "ort-webgpu"))
    for model_variant, key in [(model, "found"), (optimize_for_target(model, "ort-webgpu").model, "remaining")]:
        predicted = Counter(location.op for location in getattr(finding, key))
        assert predicted == Counter(
            op for op, _ in open_session(backend, model_variant.SerializeToString()).list_fallbacks()
        )
        assert predicted["Hardmax"] == 1


def test_auto_never_takes_an_emulated_device():
    target = optimize_for_target(parse_graph("(float[2] x) => (float[2] y) { y = Relu(x) }"), "AUTO").target
    with (
        Worker() as worker,
        worker.open(Backend.parse(target.backend), parse_graph(MIXED).SerializeToString()) as session,
    ):
        assert not session.info.is_emulated
        assert target.version == session.info.version


def test_long_attention_is_right_on_webgpu():
    """Its MultiHeadAttention is not, on a software adapter."""
    get_backend("ort-webgpu")
    model = parse_graph("""(float[1,2,40,32] q, float[1,2,32,40] k, float[1,2,40,32] v) => (float[1,2,40,32] y) {
        s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v) }""")
    result = optimize_for_target(model, "ort-webgpu", verify=True, inputs=make_random_feeds(model))
    assert (result.on_device.status, result.left_out) == ("verified", {})
