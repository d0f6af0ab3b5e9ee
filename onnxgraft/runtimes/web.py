"""onnxruntime-web's WebAssembly backend, in a Node.js process that runs `web.mjs` on the user's npm installation."""

import itertools
import json
import shutil
import subprocess
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from onnxgraft.model.io.wire import read_without_raw_data
from onnxgraft.model.protos import iter_nested
from onnxgraft.model.regions import SourceFile
from onnxgraft.runtimes import base, packed
from onnxgraft.runtimes.base import (
    Backend,
    CrashError,
    Feeds,
    KernelTime,
    RunError,
    RuntimeInfo,
    UnavailableError,
    make_start_error,
    translate_errors,
)
from onnxgraft.runtimes.ort_messages import UNSUPPORTED_PATTERN, parse_trace

_BACKEND = Backend("onnxruntime-web", "WASM")
_RESPONSE_MARKER = b"onnxgraft-response:"
_MAX_LOG_LENGTH = 300  # characters of the process's output in an error message
_JS_TYPE_NAMES = {
    dtype: {"float": "float32", "double": "float64"}.get(name.lower(), name.lower())
    for name, dtype in TensorProto.DataType.items()
}
_DTYPES_BY_JS_NAME = {name: dtype for dtype, name in _JS_TYPE_NAMES.items()}


class _Response(NamedTuple):
    fields: dict[str, Any]
    buffers: list[bytes]
    log: str  # what the runtime printed during the request


class _NodeProcess:
    """A Node.js process with one instance of the runtime, whose thread count is fixed when it starts."""

    def __init__(self, thread_count: int) -> None:
        if not (node_path := shutil.which("node")):
            raise UnavailableError("onnxruntime-web is not installed here: it needs Node.js, and PATH has no 'node'")
        command = [node_path, str(Path(__file__).with_suffix(".mjs")), str(thread_count), _RESPONSE_MARKER.decode()]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._requests, self._responses = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        self._lock = threading.Lock()
        self._stop = weakref.finalize(self, _stop_process, self._process)
        self.released_keys: list[int] = []  # of sessions to release with the next request
        try:
            versions = self.send_request("start").fields
        except CrashError as error:
            raise make_start_error(_BACKEND, f"it needs Node.js 26 or later; {error}") from None
        hardware = f"Node.js {versions['nodeVersion']}"
        self.info = RuntimeInfo("onnxruntime", versions["version"], _BACKEND.device, hardware=hardware)

    @property
    def is_alive(self) -> bool:
        return self._stop.alive and self._process.poll() is None

    def send_request(self, action: str, buffers: Sequence[bytes] = (), **fields: Any) -> _Response:
        with self._lock:
            released_keys = [self.released_keys.pop() for _ in range(len(self.released_keys))]
            fields |= {"action": action, "releasedKeys": released_keys, "byteCounts": list(map(len, buffers))}
            header = json.dumps(fields).encode()
            try:
                with suppress(OSError):  # the process has exited, and its output says why
                    self._requests.writelines([len(header).to_bytes(4), header, *buffers])
                    self._requests.flush()
                response = self._read_response()
            except BaseException:  # a partial message desynchronises the pipes
                self._stop()
                raise
        if (message := response.fields.get("error")) is None:
            return response
        if response.fields.get("code") == "MODULE_NOT_FOUND":
            raise UnavailableError(
                "onnxruntime-web is not installed here; run 'npm install onnxruntime-web' in the working directory or"
                " a parent, or add its node_modules directory to NODE_PATH"
            )
        if response.fields["isCrash"]:
            self._stop()
            raise CrashError(f"the runtime crashed ({message})")
        with translate_errors(UNSUPPORTED_PATTERN):
            raise RuntimeError(message)

    def _read_response(self) -> _Response:
        log_lines: list[str] = []
        for line in self._responses:
            if line.startswith(_RESPONSE_MARKER):
                fields = json.loads(line.removeprefix(_RESPONSE_MARKER))
                buffers = [self._responses.read(byte_count) for byte_count in fields["byteCounts"]]
                if list(map(len, buffers)) == fields["byteCounts"]:
                    return _Response(fields, buffers, "".join(log_lines))
            else:
                log_lines.append(line.decode(errors="replace"))
        log = " ".join("".join(log_lines).split())[-_MAX_LOG_LENGTH:]
        raise CrashError(f"Node.js exited with status {self._process.wait()}" + f": {log}" * bool(log))


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


_processes: dict[int, _NodeProcess] = {}  # by thread count
_session_keys = itertools.count()


def _ensure_process(thread_count: int) -> _NodeProcess:
    if thread_count not in _processes or not _processes[thread_count].is_alive:
        _processes[thread_count] = _NodeProcess(thread_count)
    return _processes[thread_count]


def list_devices() -> list[str]:
    return [_ensure_process(1).info.device]


class Session(base.Session):
    """`threads=0` means one thread, which is all that a page without cross-origin isolation gets."""

    def __init__(
        self, backend: Backend, model: str | bytes, optimize: bool, threads: int, is_profiled: bool = False
    ) -> None:
        if backend != _BACKEND:
            raise UnavailableError(f"{backend.runtime} has no {backend.device} device here, only {_BACKEND.device}")
        self._model, self._thread_count = model, threads or 1
        self._options = {"graphOptimizationLevel": "all" if optimize else "disabled", "enableProfiling": is_profiled}
        self._load_model()
        self.info = self._process.info

    def _load_model(self) -> None:
        self._process, self._key = _ensure_process(self._thread_count), next(_session_keys)
        weakref.finalize(self, self._process.released_keys.append, self._key)
        fields: dict[str, Any] = {"key": self._key, "options": self._options}
        if isinstance(self._model, bytes):
            self._process.send_request("open", [self._model], weightsPaths={}, **fields)
        else:
            path = Path(self._model).absolute()
            self._process.send_request("open", path=str(path), weightsPaths=_find_weights_paths(path), **fields)

    def _send_request(self, action: str, feeds: Feeds, **fields: Any) -> _Response:
        if not self._process.is_alive:  # after a crash in any of its sessions
            self._load_model()
        tensors = [_encode_tensor(name, value) for name, value in feeds.items()]
        specs, buffers = [spec for spec, _ in tensors], [data for _, data in tensors]
        return self._process.send_request(action, buffers, key=self._key, specs=specs, **fields)

    def run(self, feeds: Feeds) -> list[Any]:
        response = self._send_request("run", feeds)
        return list(map(_decode_tensor, response.fields["specs"], response.buffers, strict=True))

    def time(self, feeds: Feeds, runs: int = 1) -> list[float]:
        """Time `runs` runs on `feeds` inside Node.js: by CPU time on one thread, and by the wall clock on more."""
        return list(self._send_request("time", feeds, runCount=runs).fields["seconds"])


def profile_nodes(backend: Backend, path: str, feeds: Feeds, run_count: int, threads: int) -> list[KernelTime]:
    session = Session(backend, path, True, threads, is_profiled=True)
    session.time(feeds, run_count + 1)
    return parse_trace(session._send_request("endProfiling", {}).log)  # this build prints its trace


def _find_weights_paths(model_path: Path) -> dict[str, str]:
    """Return the path of each weights file of `model_path` by its location. The runtime has no file system."""
    with translate_errors(UNSUPPORTED_PATTERN):
        tensors = iter_nested(ModelProto.FromString(read_without_raw_data(SourceFile(model_path))), TensorProto)
        locations = {ExternalDataInfo(tensor).location for tensor in tensors if uses_external_data(tensor)}
    directory = model_path.parent
    for location in locations:
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise RunError(f"{model_path}: the weights file '{location}' is outside the model's directory")
    return {location: str(directory / location) for location in locations}


def _encode_tensor(name: str, value: Any) -> tuple[dict[str, Any], bytes]:
    if not isinstance(value, np.ndarray | np.generic):
        raise RunError(f"onnxruntime-web takes only tensors, and the input '{name}' is not one")
    array = np.asarray(value)
    spec = {"name": name, "dims": array.shape}
    if array.dtype.kind in "OUS":
        strings = [text.decode() if isinstance(text, bytes) else str(text) for text in array.flat]
        return spec | {"type": "string", "strings": strings}, b""
    dtype, data = packed.pack_array(array)
    return spec | {"type": _JS_TYPE_NAMES[dtype]}, data


def _decode_tensor(spec: dict[str, Any], data: bytes) -> Any:
    if spec["type"] == "string":
        return np.array(spec["strings"], object).reshape(spec["dims"])
    return packed.unpack_array(_DTYPES_BY_JS_NAME[spec["type"]], spec["dims"], data).copy()
