"""ONNX Runtime, with its built-in providers and every installed plug-in provider."""

import ctypes
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxgraft.runtimes import base, packed
from onnxgraft.runtimes.base import (
    Backend,
    Feeds,
    KernelTime,
    Partition,
    RuntimeInfo,
    make_start_error,
    translate_errors,
)
from onnxgraft.runtimes.ort_messages import UNSUPPORTED_PATTERN, parse_trace
from onnxgraft.runtimes.providers import CPU_PROVIDER, Provider, capture_log, find_provider, get_device_name
from onnxgraft.runtimes.providers import list_devices as list_devices

_EXTENSION_TYPE = re.compile(r"tensor\((bfloat16|float[468]\w+|u?int[24])\)")

ort.disable_telemetry_events()  # in case onnxruntime was imported before onnxgraft


def list_kernels(device: str) -> dict[str, frozenset[int]]:
    from onnx import TensorProto

    state = ort.capi._pybind_state
    dtypes = {f"tensor({name.lower()})": dtype for name, dtype in TensorProto.DataType.items()}
    inputs = {(schema.domain, schema.name): schema.inputs for schema in state.get_all_operator_schema()}
    kernels: dict[str, frozenset[int]] = {}
    for kernel in state.get_all_opkernel_def():
        if get_device_name(kernel.provider) == device:
            formals = inputs.get((kernel.domain, kernel.op_name), [])[kernel.op_name == "Where" :]
            names = kernel.type_constraints.get(formals[0].typeStr, formals[0].types) if formals else dtypes
            op = f"{kernel.domain}.{kernel.op_name}".lstrip(".")
            kernels[op] = kernels.get(op, frozenset()) | {dtypes[name] for name in names if dtypes.get(name)}
    return kernels


def _make_options(optimize: bool, threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    for path in base.PROCESS_LIBRARIES:
        with translate_errors(UNSUPPORTED_PATTERN):
            options.register_custom_ops_library(path)
    if optimize:
        options.add_session_config_entry("session.force_spinning_stop", "1")  # release the cores between runs
    else:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _create_session(provider: Provider, model: str | bytes, options: Any) -> Any:
    if provider.name != CPU_PROVIDER:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if provider.plugin_device:
        options.add_provider_for_devices([provider.plugin_device], provider.options)
    providers = None if provider.plugin_device else [(provider.name, provider.options)]
    return ort.InferenceSession(model, options, providers=providers, enable_fallback=False)


def read_start_log(backend: Backend, model: str | bytes) -> str:
    options = _make_options(optimize=False, threads=1)
    options.log_severity_level = 2
    return capture_log(lambda: _create_session(find_provider(backend), model, options))


def check_custom_op_library(path: str) -> None:
    with translate_errors(UNSUPPORTED_PATTERN):
        ort.SessionOptions().register_custom_ops_library(path)


class Session(base.Session):
    def __init__(
        self, backend: Backend, model: str | bytes, optimize: bool, threads: int, trace_prefix: str = ""
    ) -> None:
        options, device = _make_options(optimize, threads), backend.device
        if trace_prefix:
            options.enable_profiling, options.profile_file_prefix = True, trace_prefix
        with translate_errors(UNSUPPORTED_PATTERN):
            provider = find_provider(backend)
            self._session = _create_session(provider, model, options)
        if device not in map(get_device_name, self._session.get_providers()):
            raise make_start_error(backend, read_start_log(backend, model))
        self.info = RuntimeInfo(
            "onnxruntime",
            ort.__version__,
            device,
            hardware=provider.hardware,
            is_emulated=provider.is_emulated,
            plugin_version=provider.version,
        )
        outputs = self._session.get_outputs()
        self._names = [output.name for output in outputs]
        self._extension_outputs = [output.name for output in outputs if _EXTENSION_TYPE.fullmatch(output.type)]
        self._runs_in_calling_thread = device == "CPU" and threads == 1
        self._run_options = ort.RunOptions()
        self._run_options.log_severity_level = 4

    def read_clock(self) -> float:
        """Use CPU time where it covers the whole run and is precise, as other processes do not disturb it."""
        is_precise = self._runs_in_calling_thread and sys.platform != "win32"
        return time.thread_time() if is_precise else super().read_clock()

    def run(self, feeds: Feeds) -> list[Any]:
        with translate_errors(UNSUPPORTED_PATTERN):
            runtime_feeds = {name: _to_runtime(value) for name, value in feeds.items()}
            if not self._extension_outputs:
                return list(self._session.run(None, runtime_feeds, self._run_options))
            # Only this call returns types that NumPy lacks, and only the other returns sequences and maps.
            wrapped = {
                name: ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))
                if isinstance(value, np.ndarray)
                else value
                for name, value in runtime_feeds.items()
            }
            values = self._session.run_with_ort_values(self._extension_outputs, wrapped, self._run_options)
            outputs = dict(zip(self._extension_outputs, map(_from_runtime, values), strict=True))
            if numpy_outputs := [name for name in self._names if name not in outputs]:
                outputs.update(
                    zip(numpy_outputs, self._session.run(numpy_outputs, runtime_feeds, self._run_options), strict=True)
                )
            return [outputs[name] for name in self._names]

    def list_partitions(self) -> list[Partition]:
        if self.info.device == "CPU":
            return []
        return [
            Partition(partition.ep_name != CPU_PROVIDER, [(node.op_type, node.name) for node in partition.get_nodes()])
            for partition in self._session.get_provider_graph_assignment_info()
        ]


def profile_nodes(backend: Backend, path: str, feeds: Feeds, run_count: int, threads: int) -> list[KernelTime]:
    with TemporaryDirectory(prefix="onnxgraft-") as directory:
        session = Session(backend, path, True, threads, trace_prefix=str(Path(directory, "trace")))
        session.time(feeds, run_count + 1)
        return parse_trace(Path(session._session.end_profiling()).read_text(errors="replace"))


def _to_runtime(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = np.asarray(value)
    if not packed.is_extension_dtype(value):
        return value
    element_type, data = packed.pack_array(value)
    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), element_type)
    if data:
        ctypes.memmove(wrapped.data_ptr(), data, len(data))
    return wrapped


def _from_runtime(value: Any) -> Any:
    byte_count = value.tensor_size_in_bytes()
    return packed.unpack_array(
        value.element_type(), value.shape(), ctypes.string_at(value.data_ptr(), byte_count) if byte_count else b""
    )
