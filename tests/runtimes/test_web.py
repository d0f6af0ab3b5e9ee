"""onnxruntime-web under Node.js, and the target `ort-wasm`."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgraft
from onnxgraft.runtimes import Backend, RunError, TimedOutError, UnsupportedError, Worker, open_session
from onnxgraft.runtimes.base import profile_nodes
from tests.support import ROOT, list_ops, parse_graph, require_backend

WASM = Backend("onnxruntime-web", "WASM")
RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"
FEEDS = {"x": np.float32([-1, 2])}


@pytest.fixture(autouse=True)
def require_wasm():
    require_backend(WASM)


def open_graph(text):
    return open_session(WASM, parse_graph(text).SerializeToString())


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float16", np.float16([[1.5, np.inf]])),
        ("double", np.arange(6.0).reshape(2, 3).T),
        ("int64", np.int64([[2**62 + 1]])),
        ("bool", np.array([[True, False]])),
        ("string", np.array([["", "é\n"]], object)),
        ("float", np.zeros((0, 3), np.float32)),
    ],
)
def test_tensor_survives_a_round_trip(dtype, value):
    (actual,) = open_graph(f"({dtype}[A,B] x) => ({dtype}[B,A] y) {{ y = Transpose(x) }}").run({"x": value})
    np.testing.assert_array_equal(actual, value.T, strict=True)


def test_errors_are_classified_and_leave_the_session_usable():
    session = open_graph(RELU)
    with pytest.raises(UnsupportedError, match="Acos"):
        open_graph("(double[2,2] x) => (double[2,2] y) { y = Acos(x) }")
    with pytest.raises(RunError, match="invalid dimensions"):
        session.run({"x": np.float32([1, 2, 3])})
    with pytest.raises(RunError, match="the input 'x' is not one"):
        session.run({"x": [FEEDS["x"]]})
    assert session.run(FEEDS)[0].tolist() == [0, 2]


def test_model_with_external_data_runs_and_is_profiled(tmp_path):
    model = parse_graph("(float[2] x) => (float[2] y) { [add] y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([10, 20]), "w"))
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    assert open_session(WASM, path).run(FEEDS)[0].tolist() == [9, 22]
    assert [entry[:2] for entry in profile_nodes(WASM, str(path), FEEDS, 2, 0)] == [("add", "Add")]
    (tmp_path / "w.bin").unlink()
    with pytest.raises(RunError, match=r"w\.bin"):
        open_session(WASM, path)


def is_running(process_id):
    try:
        return "(zombie)" not in Path(f"/proc/{process_id}/status").read_text()
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_timeout_ends_the_node_process():
    endless = """(bool c) => (bool y) { y = Loop("", c, c) <body = b (int64 i, bool k, bool v) => (bool l, bool w) {
        l = Identity(k) w = Identity(v) }> }"""
    with Worker() as worker:
        session = worker.open(WASM, parse_graph(endless).SerializeToString())
        worker_id = worker.call(os.getpid)
        (process_id,) = Path(f"/proc/{worker_id}/task/{worker_id}/children").read_text().split()
        with worker.limit_timeout(0.5), pytest.raises(TimedOutError):
            session.run({"c": np.array(True)})
    deadline = time.monotonic() + 60
    while is_running(process_id) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running(process_id)


def test_missing_package_says_how_to_install_it(tmp_path):
    command = [sys.executable, "-m", "onnxgraft", "targets", "probe", "ort-wasm", "--op", "Relu"]
    environment = os.environ | {"NODE_PATH": "", "PYTHONPATH": str(ROOT)}
    completed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert completed.returncode and "npm install onnxruntime-web" in completed.stderr


def test_transformer_is_fused_and_verified_under_node():
    result = onnxgraft.optimize(ROOT / "examples/tiny_transformer.onnxtxt", target="ort-wasm")
    assert "LayerNormalization" in list_ops(result.model)
    assert (result.on_device.status, "WASM" in result.on_device.backend) == ("verified", True)
