"""OpenVINO, on any of its devices."""

import re
import sys
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from onnxgraft.runtimes import base, packed
from onnxgraft.runtimes.base import (
    Backend,
    Feeds,
    KernelTime,
    RunError,
    RuntimeInfo,
    UnavailableError,
    translate_errors,
)

_UNSUPPORTED = re.compile(
    r"No conversion rule found|does not support the following ONNX op|unsupported|not supported|doesn't support"
    r"|not implemented",
    re.IGNORECASE,
)
# OpenVINO's names for the types that NumPy lacks, with their numbers in ONNX.
_EXTENSION_TYPES = {"bf16": 16, "f8e4m3": 17, "f8e5m2": 19, "u4": 21, "i4": 22, "f4e2m1": 23, "f8e8m0": 24}


def _import_without_telemetry() -> Any:
    """Import openvino without its model converter, whose import sends telemetry.

    No environment variable disables that, but openvino tolerates an ImportError from the converter.
    """
    converter = "openvino.tools.ovc"
    if converter in sys.modules:
        return import_module("openvino")
    sys.modules[converter] = None  # type: ignore[assignment]
    try:
        return import_module("openvino")
    finally:
        del sys.modules[converter]


ov = _import_without_telemetry()


@cache
def _get_core() -> Any:
    return ov.Core()


@cache
def list_devices() -> list[str]:
    return list(_get_core().available_devices)


class Session(base.Session):
    """OpenVINO always optimises a graph, so `optimize=False` only selects its accuracy mode."""

    def __init__(
        self, backend: Backend, model: str | bytes, optimize: bool, threads: int, is_profiled: bool = False
    ) -> None:
        device = backend.device
        if device != "CPU" and not any(device in (name, name.split(".")[0]) for name in list_devices()):
            raise UnavailableError(f"openvino has no {device} device here, only {', '.join(list_devices())}")
        config: dict[str, Any] = {} if optimize else {"EXECUTION_MODE_HINT": "ACCURACY"}
        if is_profiled:
            config["PERF_COUNT"] = "YES"
        if device == "CPU":
            config["INFERENCE_NUM_THREADS"] = threads
        with translate_errors(_UNSUPPORTED):
            compiled = _get_core().compile_model(_get_core().read_model(model), device, config)
            self._request = compiled.create_infer_request()
            precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            self.info = RuntimeInfo(
                "openvino",
                ov.get_version().split("-")[0],
                device,
                "model" if precision == "dynamic" else precision,
                _get_core().get_property(device, "FULL_DEVICE_NAME").strip(),
            )
        self._inputs = compiled.inputs

    def run(self, feeds: Feeds) -> list[Any]:
        with translate_errors(_UNSUPPORTED):
            names = [next((name for name in port.get_names() if name in feeds), None) for port in self._inputs]
            unmatched = [name for name in feeds if name not in names]
            if len(unmatched) == names.count(None) == 1:  # an input that is also an output takes the output's name
                names[names.index(None)] = unmatched[0]
            for port, name in zip(self._inputs, names, strict=True):  # OpenVINO drops the inputs that nothing reads
                if name is None:
                    raise RunError(f"the input '{port.get_any_name()}' is missing")
                self._request.set_tensor(port, _to_runtime(np.asarray(feeds[name]), port.get_element_type()))
            self._request.infer(share_outputs=True)
            return [_from_runtime(tensor) for tensor in self._request.output_tensors]


def profile_nodes(backend: Backend, path: str, feeds: Feeds, run_count: int, threads: int) -> list[KernelTime]:
    session = Session(backend, path, True, threads, is_profiled=True)
    session.time(feeds, run_count)  # the counters are means over all runs
    return [
        KernelTime(info.node_name, info.node_type, info.real_time.total_seconds())
        for info in session._request.profiling_info
        if info.status == info.Status.EXECUTED
    ]


def _to_runtime(array: Any, element_type: Any) -> Any:
    if not packed.is_extension_dtype(array):
        return ov.Tensor(np.array(array, dtype=str if array.dtype == object else None, order="C"))
    tensor = ov.Tensor(element_type, array.shape)
    tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(packed.pack_array(array)[1], np.uint8)
    return tensor


def _from_runtime(tensor: Any) -> Any:
    name = tensor.element_type.get_type_name()
    if name in _EXTENSION_TYPES:
        return packed.unpack_array(_EXTENSION_TYPES[name], list(tensor.shape), tensor.data.tobytes())
    return tensor.str_data.astype(object) if name == "string" else np.array(tensor.data)
