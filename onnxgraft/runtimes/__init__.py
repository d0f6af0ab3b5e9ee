"""One small interface over ONNX Runtime's providers and OpenVINO's devices, in this process or in a child."""

from onnxgraft.runtimes.base import (
    ORT_CPU,
    Backend,
    CrashError,
    Feeds,
    OutOfMemoryError,
    Partition,
    RunError,
    RuntimeInfo,
    Session,
    StartError,
    TimedOutError,
    UnavailableError,
    UnsupportedError,
    available_backends,
    open_session,
)
from onnxgraft.runtimes.libraries import get_custom_op_libraries, use_custom_op_libraries
from onnxgraft.runtimes.worker import Worker, WorkerSession

__all__ = [
    "ORT_CPU",
    "Backend",
    "CrashError",
    "Feeds",
    "OutOfMemoryError",
    "Partition",
    "RunError",
    "RuntimeInfo",
    "Session",
    "StartError",
    "TimedOutError",
    "UnavailableError",
    "UnsupportedError",
    "Worker",
    "WorkerSession",
    "available_backends",
    "get_custom_op_libraries",
    "open_session",
    "use_custom_op_libraries",
]
