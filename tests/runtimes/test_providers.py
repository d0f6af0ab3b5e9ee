"""Providers start with the options of their profile, and one that cannot start says why."""

import json
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import onnxruntime as ort
import pytest

import onnxgraft
from onnxgraft.dsl.source import RuleError
from onnxgraft.probing.prober import get_runtime_info
from onnxgraft.runtimes import Backend, StartError, Worker, open_session, providers
from tests.support import load_builtin_rules, optimize_for_target, parse_graph, require_target_backend, write_pack

RELU = parse_graph("(float[2] x) => (float[2] y) { y = Relu(x) }")


def get_backend(name, **options):
    return load_builtin_rules().get_target(name).get_backend(**options)


@pytest.fixture
def session_calls(monkeypatch):
    """Pretend that CUDA and Core ML are built in, but fail as ONNX Runtime's do: with a log line and a CPU session."""
    calls, create_session = [], ort.InferenceSession

    def create_cpu_session(model, options, providers, **_):
        calls.append(providers)
        os.write(2, b"\x1b[1;31m2027-01-07 13:22:53.42 [E:onnxruntime:Default, a.cc:1 Get] libcublas.so: not found\n")
        return create_session(model, options, providers=["CPUExecutionProvider"])

    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", "CoreMLExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", create_cpu_session)
    monkeypatch.setattr(ort, "preload_dlls", lambda: calls.append("preload_dlls"))
    providers._preload_cuda_libraries.cache_clear()
    yield calls
    providers._preload_cuda_libraries.cache_clear()


def test_cuda_preloads_its_libraries_and_is_verified_without_tf32(session_calls):
    with pytest.raises(StartError, match=r"CUDA is installed but cannot start: libcublas\.so: not found$"):
        open_session(get_backend("ort-cuda", for_verification=True), RELU.SerializeToString())
    assert session_calls[:2] == ["preload_dlls", [("CUDAExecutionProvider", {"use_tf32": "0"})]]
    assert get_backend("ort-cuda").options == {}


def test_core_ml_runs_as_an_ml_program(session_calls):
    with pytest.raises(StartError):
        open_session(get_backend("coreml"), RELU.SerializeToString())
    assert session_calls[0] == [("CoreMLExecutionProvider", {"ModelFormat": "MLProgram"})]


def test_qnn_plugin_is_found_and_runs_on_its_emulator():
    with Worker() as worker:
        info = get_runtime_info(worker, require_target_backend("qnn-npu"))
    assert info.device == "QNN" and info.get_version("qnn") == info.plugin_version != ""


@pytest.mark.parametrize(
    ("kinds", "expected_kind", "expected_options"),
    [
        (["CPU", "GPU", "NPU"], "NPU", {"backend_type": "htp"}),
        (["CPU"], "CPU", {"backend_type": "htp", "soc_model": "60"}),
    ],
)
def test_npu_is_preferred_and_only_the_emulator_gets_a_chip_model(monkeypatch, kinds, expected_kind, expected_options):
    devices = [SimpleNamespace(vendor="Qualcomm", type=SimpleNamespace(name=kind)) for kind in kinds]
    entries = [SimpleNamespace(ep_name="QNNExecutionProvider", device=device) for device in devices]
    monkeypatch.setattr(providers, "_list_plugin_devices", lambda: entries)
    provider = providers.find_provider(get_backend("qnn-npu"))
    assert (provider.plugin_device.device.type.name, provider.options) == (expected_kind, expected_options)
    assert provider.is_emulated == (expected_kind == "CPU")


def test_provider_that_accepts_no_node_has_not_started(tmp_path):
    backend = replace(require_target_backend("qnn-npu"), options={"backend_path": str(tmp_path / "libQnnHtp.so")})
    with Worker() as worker, pytest.raises(StartError, match=r"cannot start: .*libQnnHtp\.so"):
        get_runtime_info(worker, backend)


@pytest.fixture
def broken_plugin_pack(tmp_path, monkeypatch):
    """Install a plug-in whose import fails, and return a pack with a target for it that `auto` prefers."""
    (tmp_path / "onnxruntime_ep_abacus.py").write_text("raise OSError('libabacus.so is missing')")
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])  # which workers inherit
    target = {"name": "abacus", "extends": "ort-cpu", "backend": "onnxruntime Abacus", "preference": 1000}
    (pack := tmp_path / "abacus.json").write_text(json.dumps({"format": 1, "name": "abacus", "targets": [target]}))
    return pack


def test_optimize_and_auto_say_why_an_installed_provider_cannot_start(broken_plugin_pack):
    rules = onnxgraft.load_rules(broken_plugin_pack)
    reason = "onnxruntime ABACUS is installed but cannot start: onnxruntime_ep_abacus: libabacus.so is missing"
    result = optimize_for_target(RELU, "abacus", rules=rules, verify=True)
    assert (result.verification.status, result.on_device.status) == ("verified", "unverified")
    assert result.on_device.reason == reason
    target = onnxgraft.analyze(RELU, target="auto", rules=rules).target
    assert target.name != "abacus" and f"auto skipped abacus: {reason}" in target.summarize()["notes"]


def test_backend_equality_ignores_options():
    assert get_backend("qnn-npu") == Backend(device="QNN") != get_backend("ort-cuda")


@pytest.mark.parametrize("stage", ["always", "verification", "emulator"])
@pytest.mark.parametrize(
    "options",
    [
        {"backend_path": "backend"},
        {"op_packages": "Op:package:Provider"},
        {"trt_extra_plugin_lib_paths": "plugin"},
        {"user_compute_stream": "4096"},
        {"ModelCacheDirectory": "models"},
        {"unknown": "plugins/backend"},
        {"unknown": "backend.dll"},
    ],
)
def test_pack_cannot_name_a_library_in_provider_options(tmp_path, stage, options):
    target = {"name": "abacus", "extends": "qnn-npu", "provider_options": {stage: options}}
    with pytest.raises(RuleError, match=r"pack\.json.*cannot name a file"):
        onnxgraft.load_rules(write_pack(tmp_path / "pack.json", targets=[target]))


def test_pack_can_set_words_and_numbers_as_provider_options(tmp_path):
    options = {"device_type": "AUTO:GPU.1,CPU", "htp_performance_mode": "burst", "soc_model": "60"}
    target = {"name": "abacus", "extends": "qnn-npu", "provider_options": {"always": options}}
    rules = onnxgraft.load_rules(write_pack(tmp_path / "pack.json", targets=[target]))
    assert rules.get_target("abacus").get_backend().options == options
