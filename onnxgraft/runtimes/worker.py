"""Run models in a child process, so that a crash, timeout or out-of-memory kill becomes an exception."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any, Self, cast

from onnxgraft.runtimes.base import (
    Backend,
    CrashError,
    Feeds,
    ModelSource,
    OutOfMemoryError,
    Partition,
    RunError,
    Session,
    TimedOutError,
    UnavailableError,
    is_out_of_memory,
)

CUSTOM_OP_LIBRARIES = ContextVar[tuple[str, ...]]("custom_op_libraries", default=())  # paths, for each new `Worker`


class _ChildProcess:
    """One child process and its pipes."""

    def __init__(self, libraries: tuple[str, ...]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed with the process)
        # Not multiprocessing, which imports the caller's script again and cannot start from a daemon process.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.child", *libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        self._requests = cast(IO[bytes], self.process.stdin)
        self._responses = cast(IO[bytes], self.process.stdout)
        self._timed_out = False
        self.stop = weakref.finalize(
            self, _stop_process, self.process, os.getpid(), self._requests, self._responses, self._log
        )

    @property
    def alive(self) -> bool:
        return self.stop.alive and self.process.poll() is None

    def send_request(self, request: tuple[str, int, tuple[Any, ...]], timeout: float) -> Any:
        timer = threading.Timer(timeout, self._kill_on_timeout)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            response = pickle.load(self._responses)
        except BaseException as error:  # a partial message desynchronises the pipes
            cause = self._classify_exit(error, timeout)
            self.stop()
            raise cause from None
        finally:
            timer.cancel()
        if isinstance(response, Exception):
            raise response
        return response

    def _kill_on_timeout(self) -> None:
        self._timed_out = True
        self.process.kill()

    def _classify_exit(self, error: BaseException, timeout: float) -> BaseException:
        if isinstance(error, MemoryError):
            return OutOfMemoryError("the outputs do not fit in memory")
        if not isinstance(error, (EOFError, OSError, ValueError, pickle.UnpicklingError)):
            return error
        status = self.process.wait()
        if self._timed_out:
            return TimedOutError(f"no response within {timeout:g} s")
        if not self.stop.alive:
            return UnavailableError("the worker is closed")
        if status == -9:
            return OutOfMemoryError("the system killed the runtime's process, most likely for lack of memory")
        self._log.seek(0)
        stderr_tail = " ".join(self._log.read().decode(errors="replace").split())[-300:]
        exit_reason = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        error_type = OutOfMemoryError if is_out_of_memory(stderr_tail) else CrashError
        return error_type(f"the runtime crashed ({exit_reason})" + (f": {stderr_tail}" if stderr_tail else ""))


def _stop_process(process: subprocess.Popen[bytes], owner_pid: int, *files: IO[bytes]) -> None:
    if os.getpid() != owner_pid:  # a forked process inherits the handle but does not own the child
        return
    process.kill()
    process.wait()
    for file in files:
        with suppress(OSError):
            file.close()


class Worker:
    """A child process that holds any number of sessions. The next request after a crash or timeout restarts it.

    Requests must come from one thread at a time, but any thread may call `close`.
    """

    def __init__(self, timeout: float = 600) -> None:
        self.timeout = timeout  # seconds for each load or run
        self._child: _ChildProcess | None = None
        self._closed = False
        self._libraries = CUSTOM_OP_LIBRARIES.get()
        self._keys = itertools.count()

    def start(self) -> Self:
        """Start the process now, so that its start-up overlaps other work."""
        self._ensure_child()
        return self

    def open(self, backend: Backend, model: ModelSource, optimize: bool = False, threads: int = 0) -> WorkerSession:
        """As `open_session`."""
        source = model if isinstance(model, bytes) else os.path.abspath(model)
        return WorkerSession(self, self._ensure_child(), next(self._keys), (backend, source, optimize, threads))

    @contextmanager
    def limit_timeout(self, seconds: float) -> Iterator[None]:
        """Lower `timeout` to `seconds` within the block."""
        previous, self.timeout = self.timeout, min(self.timeout, seconds)
        try:
            yield
        finally:
            self.timeout = previous

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the module-level `function` with `arguments` in the child, to avoid many round trips."""
        return self._ensure_child().send_request(("call", 0, (function, *arguments)), self.timeout)

    def close(self) -> None:
        """Terminate the process, even during a run. Later requests raise UnavailableError."""
        self._closed = True
        if self._child:
            self._child.stop()

    def _ensure_child(self) -> _ChildProcess:
        if self._closed:
            raise UnavailableError("the worker is closed")
        if self._child is None or not self._child.alive:
            if self._child:
                self._child.stop()
            self._child = _ChildProcess(self._libraries)
        return self._child

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WorkerSession(Session):
    """A model loaded in a worker. It is reloaded if the process has restarted."""

    def __init__(self, worker: Worker, child: _ChildProcess, key: int, arguments: tuple[Any, ...]) -> None:
        self._worker, self._child, self._key, self._arguments = worker, child, key, arguments
        self.info = child.send_request(("open", key, arguments), worker.timeout)

    def run(self, feeds: Feeds) -> list[Any]:
        return list(self._send_request("run", dict(feeds)))

    def time(self, feeds: Feeds, runs: int = 1) -> list[float]:
        """Time `runs` runs on `feeds` in the child, which excludes inter-process copying."""
        return list(self._send_request("time", dict(feeds), runs))

    def list_partitions(self) -> list[Partition]:
        return list(self._send_request("list_partitions"))

    def close(self) -> None:
        if self._child.alive:
            with suppress(RunError):
                self._child.send_request(("close", self._key, ()), self._worker.timeout)

    def _send_request(self, action: str, *arguments: Any) -> Any:
        if not self._child.alive:
            child = self._worker._ensure_child()
            child.send_request(("open", self._key, self._arguments), self._worker.timeout)
            self._child = child
        return self._child.send_request((action, self._key, arguments), self._worker.timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
