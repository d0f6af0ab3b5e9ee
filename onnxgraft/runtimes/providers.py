"""Finds ONNX Runtime's built-in and plug-in providers, and the reason why one does not start."""

import io
import os
import pkgutil
import re
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import onnxruntime as ort

from onnxgraft.runtimes.base import Backend, UnavailableError, make_start_error

CPU_PROVIDER = "CPUExecutionProvider"

_REMOTE_PROVIDER = "AzureExecutionProvider"  # calls a web service, and is no device
_CUDA_DEVICES = ("CUDA", "TENSORRT")  # the providers that link CUDA's libraries
_HARDWARE_PREFERENCE = ("NPU", "GPU", "CPU")  # a plug-in may offer a CPU device beside its accelerator
_LOG_DECORATION = re.compile(r"\x1b\[[\d;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[\w:onnxruntime.*?\] ")
_MAX_LOG_LENGTH = 600


@dataclass(frozen=True)
class Provider:
    name: str
    options: dict[str, str]
    plugin_device: Any = None  # an OrtEpDevice; None for a built-in provider
    hardware: str = ""
    is_emulated: bool = False
    version: str = ""  # of a plug-in


class _Plugin(NamedTuple):
    version: str = ""
    error: str = ""  # from importing or registering it


def get_device_name(provider_name: str) -> str:
    return Backend(device=provider_name).device


def _is_plugin(module_name: str) -> bool:
    """Whether `module_name` is a plug-in provider, by its name or its library. The module is not imported."""
    if module_name.startswith("onnxruntime_ep_"):
        return True
    spec = find_spec(module_name) if module_name.startswith("onnxruntime_") else None
    directories = (spec and spec.submodule_search_locations) or ()
    return any(any(Path(directory).rglob("*onnxruntime_providers_*")) for directory in directories)


@cache
def _register_plugins() -> dict[str, _Plugin]:
    """Register the installed plug-ins, and return them by device name."""
    plugins = {}
    for module_name in filter(_is_plugin, (module.name for module in pkgutil.iter_modules())):
        device = get_device_name(module_name.removeprefix("onnxruntime_").removeprefix("ep_"))
        try:
            plugin = import_module(module_name)
            device = get_device_name(plugin.get_ep_name())
            # QNN looks its provider options up by the registration name.
            if device not in (get_device_name(entry.ep_name) for entry in ort.get_ep_devices()):
                ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
            plugins[device] = _Plugin(getattr(plugin, "__version__", ""))
        except Exception as error:
            plugins[device] = _Plugin(error=f"{module_name}: {' '.join(str(error).split())}")
    return plugins


@cache
def _preload_cuda_libraries() -> None:
    """Load CUDA and cuDNN from NVIDIA's pip packages, which are not on the library search path."""
    with redirect_stdout(io.StringIO()):  # it prints each missing library; starting the provider reports that too
        ort.preload_dlls()


def _list_provider_names() -> list[str]:
    return [name for name in (CPU_PROVIDER, *ort.get_available_providers()) if name != _REMOTE_PROVIDER]


def _list_plugin_devices() -> list[Any]:
    plugins = _register_plugins()
    return [entry for entry in ort.get_ep_devices() if get_device_name(entry.ep_name) in plugins]


def list_devices() -> list[str]:
    names = [*_list_provider_names(), *(entry.ep_name for entry in _list_plugin_devices())]
    return list(dict.fromkeys(map(get_device_name, names)))


def find_provider(backend: Backend) -> Provider:
    """Return the provider of `backend`, on its best hardware. Raises UnavailableError or StartError."""
    options = dict(backend.options)
    if backend.device == "CPU":
        return Provider(CPU_PROVIDER, options)
    if backend.device in _CUDA_DEVICES:
        _preload_cuda_libraries()
    plugin = _register_plugins().get(backend.device)
    if entries := [entry for entry in _list_plugin_devices() if get_device_name(entry.ep_name) == backend.device]:
        entry = min(entries, key=lambda entry: _HARDWARE_PREFERENCE.index(entry.device.type.name))
        is_emulated = entry.device.type.name == "CPU"
        if is_emulated:
            options |= backend.emulator_options
        hardware = "emulator" if is_emulated else f"{entry.device.vendor} {entry.device.type.name}".strip()
        return Provider(entry.ep_name, options, entry, hardware, is_emulated, plugin.version if plugin else "")
    if plugin:
        raise make_start_error(backend, plugin.error or "its plug-in finds no device; check the driver")
    for name in _list_provider_names():
        if get_device_name(name) == backend.device:
            return Provider(name, options)
    raise UnavailableError(f"onnxruntime has no {backend.device} provider here, only {', '.join(list_devices())}")


def capture_log(function: Callable[[], object]) -> str:
    """Call `function`, ignoring its exception, and return the start of what native code wrote to stderr."""
    with TemporaryFile() as log:
        stderr_copy = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with suppress(Exception):
                function()
        finally:
            os.dup2(stderr_copy, 2)
            os.close(stderr_copy)
        log.seek(0)
        text = log.read().decode(errors="replace").replace("\x00", "")  # UTF-16 on Windows
    return " ".join(_LOG_DECORATION.sub("", text).split())[:_MAX_LOG_LENGTH]
