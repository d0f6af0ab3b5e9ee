"""Backends, sessions and their error types. Runtimes are imported on first use."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from onnxgraft.errors import GraftError

Feeds = Mapping[str, Any]  # arrays; a list for a sequence, a dict for a map, None for an empty optional
ModelSource = str | os.PathLike[str] | bytes

PROCESS_LIBRARIES: list[str] = []  # of custom operators, for each ONNX Runtime session; only a worker has any

_ADAPTERS = {"onnxruntime": "ort", "openvino": "ov", "onnxruntime-web": "web"}
_OUT_OF_MEMORY = re.compile(r"bad[_ ]alloc|failed to allocate|cannot allocate|out of memory", re.IGNORECASE)


class RunError(GraftError):
    """The runtime cannot load or run a model. Subclasses identify the cause where it is known."""


class UnsupportedError(RunError):
    """The runtime lacks an operator, an opset or a kernel for some type."""


class UnavailableError(RunError):
    """The runtime is not installed, or has no such device."""


class StartError(UnavailableError):
    """The provider is installed but cannot start, as when a driver or a library is missing."""


class OutOfMemoryError(RunError):
    """An allocation failed, or the system killed the process."""


class CrashError(RunError):
    """The runtime's process terminated abnormally."""


class TimedOutError(RunError):
    """The runtime exceeded the timeout, and its process was killed."""


@dataclass(frozen=True)
class Backend:
    """A runtime and one of its devices, both case-insensitive. Equality ignores the provider options."""

    runtime: str = "onnxruntime"  # or "openvino" or "onnxruntime-web"
    device: str = "CPU"  # a provider's name without "ExecutionProvider" ("CUDA", "WebGpu"), or an OpenVINO device
    options: Mapping[str, str] = field(default_factory=dict, compare=False)  # ONNX Runtime's provider options
    emulator_options: Mapping[str, str] = field(default_factory=dict, compare=False)  # added without the hardware

    def __post_init__(self) -> None:
        object.__setattr__(self, "runtime", self.runtime.lower())
        object.__setattr__(self, "device", self.device.upper().removesuffix("EXECUTIONPROVIDER"))

    def __str__(self) -> str:
        return f"{self.runtime} {self.device}"

    @classmethod
    def parse(cls, text: str) -> Backend:
        runtime, *device = text.split(maxsplit=1)
        return cls(runtime, device[0] if device else "CPU")


ORT_CPU = Backend()


@dataclass(frozen=True)
class RuntimeInfo:
    """The runtime and device that a session runs on."""

    runtime: str
    version: str
    device: str
    precision: str = "model"  # or the type that float32 is computed in, where the runtime chooses ("f32", "f16")
    hardware: str = ""  # the device's own name, where the runtime gives it
    is_emulated: bool = False  # an accelerator's provider emulated on the CPU; timings are not representative
    plugin_version: str = ""  # of a provider that is installed apart from the runtime

    def get_version(self, runtime: str) -> str:
        """Return the version of `runtime`, a profile's name for this runtime or its plug-in; "" for any other."""
        return {self.device.lower(): self.plugin_version, self.runtime: self.version}.get(runtime, "")

    def __str__(self) -> str:
        notes = [note for note in (self.hardware, self.precision) if note not in ("", "model")]
        return f"{self.runtime} {self.version} {self.device} {self.plugin_version}".rstrip() + (
            f" ({', '.join(notes)})" if notes else ""
        )


class KernelTime(NamedTuple):
    node_name: str
    operator: str
    seconds: float  # in one run


class Partition(NamedTuple):
    """Nodes that the runtime assigns to one provider as a unit. A provider with kernels has one for each node."""

    is_on_device: bool
    nodes: list[tuple[str, str]]  # the operator and name of each


class Session(ABC):
    """A loaded model."""

    info: RuntimeInfo

    @abstractmethod
    def run(self, feeds: Feeds) -> list[Any]:
        """Run on `feeds` and return the outputs in graph order. Raises RunError."""

    def list_partitions(self) -> list[Partition]:
        """Return the runtime's assignment of nodes to the accelerator and the CPU; empty if it has no fallback."""
        return []

    def list_fallbacks(self) -> list[tuple[str, str]]:
        """Return the operator and name of each node that falls back from the accelerator to the CPU."""
        return [node for partition in self.list_partitions() if not partition.is_on_device for node in partition.nodes]

    def read_clock(self) -> float:
        """Return the time in seconds by which runs are measured."""
        return time.perf_counter()

    def time(self, feeds: Feeds, runs: int = 1) -> list[float]:
        """Run on `feeds` `runs` times, and return each duration in seconds."""
        seconds = []
        for _ in range(runs):
            start = self.read_clock()
            self.run(feeds)
            seconds.append(self.read_clock() - start)
        return seconds


def make_start_error(backend: Backend, reason: str) -> StartError:
    return StartError(f"{backend} is installed but cannot start: {reason or 'the runtime logs no reason'}")


def is_out_of_memory(message: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(message))


@contextmanager
def translate_errors(unsupported: re.Pattern[str]) -> Iterator[None]:
    """Convert a runtime's exceptions to RunError, or to UnsupportedError if the message matches `unsupported`."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        text = " ".join(str(error).split()) or type(error).__name__
        if isinstance(error, MemoryError) or is_out_of_memory(text):
            raise OutOfMemoryError(text) from None
        raise (UnsupportedError if unsupported.search(text) else RunError)(text) from None


def _import_adapter(runtime: str) -> ModuleType:
    if runtime not in _ADAPTERS:
        raise UnavailableError(f"unknown runtime '{runtime}'; choose {' or '.join(_ADAPTERS)}")
    try:
        return import_module(f"{__package__}.{_ADAPTERS[runtime]}")
    except ImportError as error:
        raise UnavailableError(f"{runtime} is not installed here ({error})") from None


def import_runtime(backend: Backend) -> None:
    """Import the runtime of `backend` now, so that the first load does not include it."""
    _import_adapter(backend.runtime)


def profile_nodes(backend: Backend, path: str, feeds: Feeds, run_count: int, threads: int) -> list[KernelTime]:
    """Return each node's typical time in `run_count` runs of the model at `path`, optimised as in production."""
    return list(_import_adapter(backend.runtime).profile_nodes(backend, path, feeds, run_count, threads))


def read_start_log(backend: Backend, model: bytes) -> str:
    """Return the errors that ONNX Runtime logs, rather than raises, while it loads `model` on `backend`."""
    return str(_import_adapter(backend.runtime).read_start_log(backend, model))


def available_backends() -> list[Backend]:
    """Every runtime and device that this machine offers. It loads their drivers into this process."""
    backends: list[Backend] = []
    for runtime in _ADAPTERS:
        with suppress(UnavailableError):
            backends += [Backend(runtime, device) for device in _import_adapter(runtime).list_devices()]
    return list(dict.fromkeys(backends))


def get_registered_kernels(backend: Backend) -> dict[str, frozenset[int]]:
    """Return the operators that a built-in ONNX Runtime `backend` registers, with their first data input's dtypes."""
    return (
        dict(_import_adapter(backend.runtime).list_kernels(backend.device)) if backend.runtime == "onnxruntime" else {}
    )


def open_session(backend: Backend, model: ModelSource, optimize: bool = False, threads: int = 0) -> Session:
    """Load `model`, a path or serialised bytes, on `backend` in this process.

    Without `optimize`, graph optimisations are disabled as far as the runtime allows. With it, the runtime has its
    production defaults. `threads=1` makes a session for a tiny model cheaper to open.
    """
    source = model if isinstance(model, bytes) else os.fspath(model)
    session: Session = _import_adapter(backend.runtime).Session(backend, source, optimize, threads)
    return session
