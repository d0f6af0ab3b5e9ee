import json

import numpy as np
import onnx
import pytest

from onnxgraft.equivalence import verify
from onnxgraft.equivalence.tolerance import LossyBound
from onnxgraft.equivalence.verify import Baseline, verify_files
from onnxgraft.errors import InputError
from onnxgraft.runtimes import Backend
from tests.support import OPENVINO, WEBGPU, require_backend

XY = "(float[N,8] x) => (float[N,8] y) <float k = {1.001}, float six = {6}, int64[2] huge = {1000000000000000, 8}>"


def test_report_lists_method_errors_tolerances_and_bindings(verify_bodies):
    messages = []
    result = verify_bodies(XY, "a = Exp(x) y = Mul(a, a)", "a = Add(x, x) y = Exp(a)", progress=messages.append)
    report = json.loads(json.dumps(result.to_json(), allow_nan=False))
    assert (report["status"], report["method"], report["reason"]) == ("verified", "outputs", "")
    assert 0 < report["errors"]["y"]["relative"] == result.max_relative < 1e-6
    assert report["tolerances"]["float32"]["rtol"] == 3e-5
    assert [binding["dims"]["N"] for binding in report["bindings"]] == [2, 3, 1, 5, 0]
    assert report["backend"].startswith("onnxruntime 1.")
    assert messages == ["running the original", "running the result"]


@pytest.mark.parametrize(
    ("original", "result", "options", "status", "reason"),
    [
        ("y = Relu(x)", "r = Relu(x) y = Mul(r, k)", {}, "failed", "the output 'y' differs"),
        ("y = Relu(x)", "r = Relu(x) y = Mul(r, k)", {"rtol": 0.01}, "verified", ""),
        ("y = Div(x, k)", "r = Reciprocal(k) y = Mul(x, r)", {"atol": 0}, "failed", "differs"),
        ('y = Clip(x, "", six)', "y = Identity(x)", {}, "failed", "wide values"),
        ("h = Cast<to=10>(x) y = Cast<to=1>(h)", "y = Identity(x)", {}, "failed", "differs"),
        ("y = acme.Thing(x)", "y = Neg(x)", {}, "unverified", "the original does not load here"),
        ("y = Neg(x)", "y = acme.Thing(x)", {}, "failed", "the result does not run here"),
        ("y = Neg(x)", "y = acme.Thing(x)", {"foreign_ok": True}, "unverified", "Thing"),
        ("y = Neg(x)", "y = Reshape(x, huge)", {"foreign_ok": True}, "failed", "Reshape"),
        ("y = Neg(x)", "s = ReduceSum(x) y = Expand(s, huge)", {}, "unverified", "out of memory"),
        ("y = Neg(x)", "y = Neg(x)", {"backend": Backend(device="Abacus")}, "unverified", "no ABACUS provider"),
        ("z = Sub(x, x) y = Div(z, z)", "z = Sub(x, x) y = Div(z, z)", {}, "unverified", "is vacuous"),
        ("z = Sub(x, x) y = Div(z, z)", "y = Neg(x)", {}, "failed", "not nan"),
        ("y = Abs(x)", "y = Relu(x)", {"inputs": {"x": np.ones((1, 8))}}, "verified", ""),
    ],
)
def test_status_and_reason_classify_the_result(verify_bodies, original, result, options, status, reason):
    verification = verify_bodies(XY, original, result, **options)
    assert verification.status == status
    assert reason in verification.reason


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"atol": float("nan")}, "atol"), ({"dims": {"n": 2}}, "did you mean 'N'"), ({"dims": {"N": -2}}, "negative")],
)
def test_invalid_options_are_rejected(verify_bodies, options, cause):
    with pytest.raises(InputError, match=cause):
        verify_bodies(XY, "y = Neg(x)", "y = Neg(x)", **options)


def test_one_baseline_checks_many_results(save_model, monkeypatch):
    recordings, record_outputs = [], verify.record_outputs
    monkeypatch.setattr(verify, "record_outputs", lambda *arguments: recordings.append(1) or record_outputs(*arguments))
    text = "g (float[N,2] a, float[N,2] b) => (float[N,2] y) { y = Sub(a, b) }"
    with Baseline(save_model(text)).start() as baseline:

        def check(old, new, **options):
            return baseline.check(save_model(text.replace(old, new)), **options)

        assert check("Sub", "Sub").status == "verified"
        assert check("Sub", "Add").status == "failed"
        assert check(" a, float[N,2] b", " b, float[N,2] a").reason == "the inputs are ['b', 'a'], not ['a', 'b']"
        assert check("y", "z").reason == "the outputs are ['z'], not ['y']"
        assert check("float", "double").reason == "the input 'a' has type double, not float"
        assert check("2] a", "3] a").reason == "the input 'a' has shape ['N', 3], not ['N', 2]"
        lossy = "y = Sub(a, b)", "d = Sub(a, b) h = Cast<to=10>(d) y = Cast<to=1>(h)"
        assert (check(*lossy).status, check(*lossy, bound=LossyBound(1e-3, 1e-3, frozenset("y"))).status) == (
            "failed",
            "verified",
        )
        assert len(recordings) == 1
        pinned = check("N", "6")
        assert (pinned.status, {binding.dims["N"] for binding in pinned.bindings}) == ("verified", {6})


def test_overrides_initializers(save_model):
    text = "g (float[N] x, float k) => (float[N] y) <float k = {1}> { y = %s }"
    verification = verify_files(save_model(text % "Mul(x, k)"), save_model(text % "Identity(x)"))
    assert verification.status == "failed"
    assert "initializers overridden" in verification.reason


@pytest.mark.parametrize("branch", ["Neg", "Abs"])
def test_both_if_branches_are_run(verify_bodies, branch):
    signature = "(float[N,3] x, bool[1] c) => (float[N,3] y)"
    body = "y = If(c) <then_branch = t () => (float[] a) {a = Neg(x)}, else_branch = e () => (float[] b) {b = Abs(x)}>"
    assert verify_bodies(signature, body, body.replace(branch, "Relu")).status == "failed"


def test_compares_sequences_of_maps(verify_bodies):
    signature = "(float[N,2] x) => (seq(map(int64, float)) y)"
    body = "p = Softmax(x) y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(p)"
    assert verify_bodies(signature, body, body).status == "verified"
    assert "item 0 differs" in verify_bodies(signature, body, body.replace("4, 7", "7, 4")).reason


def test_reads_text_and_linked_weights(save_model, tmp_path):
    weights = np.arange(2048, dtype=np.float32).reshape(8, 256)
    model = onnx.load(save_model("g (float[N,8] x) => (float[N,256] y) { y = MatMul(x, w) }", w=weights))
    onnx.save(model, tmp_path / "model.onnxtxt")
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "abc"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="model.data")
    for index, path in enumerate(list(snapshot.iterdir())):
        path.rename(blobs / str(index))
        path.symlink_to(f"../../blobs/{index}")
    assert verify_files(snapshot / "model.onnx", tmp_path / "model.onnxtxt").status == "verified"


@pytest.mark.parametrize("backend", [OPENVINO, WEBGPU], ids=str)
def test_other_backends_compare_outputs_and_segments(verify_bodies, backend):
    require_backend(backend)
    body = "a = Tanh(x) r = Floor(a) y = Add(r, x)"
    same = verify_bodies(XY, body, body.replace("r, x", "x, r"), backend=backend)
    assert (same.status, same.backend.split()[0]) == ("verified", backend.runtime)
    hidden = verify_bodies(XY, body, body.replace("Tanh", "Softsign"), backend=backend)
    assert "the value 'a' differs" in hidden.reason
