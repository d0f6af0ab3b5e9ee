import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from onnxgraft.runtimes import ORT_CPU, CrashError, OutOfMemoryError, RunError, TimedOutError, Worker
from tests.support import parse_graph

LOOP_MODEL = parse_graph("""(int64 n, float x) => (float y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float v) => (bool d, float w) { d = Identity(c) w = Neg(v) }>
}""").SerializeToString()
ONE_ITERATION = {"n": np.int64(1), "x": np.float32(2)}
ENDLESS_ITERATIONS = {"n": np.int64(2**60), "x": np.float32(2)}


def test_one_process_serves_many_jobs_and_survives_errors():
    with Worker() as worker:
        pid = worker.call(os.getpid)
        with pytest.raises(RunError, match=r"(?i)protobuf"):
            worker.open(ORT_CPU, b"not a model")
        first, second = worker.open(ORT_CPU, LOOP_MODEL), worker.open(ORT_CPU, LOOP_MODEL, optimize=True)
        assert first.run(ONE_ITERATION) == second.run(ONE_ITERATION) == [-2]
        assert len(first.time(ONE_ITERATION, runs=3)) == 3
        assert worker.call(os.getpid) == pid != os.getpid()


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("name", "error_type"), [("SIGSEGV", CrashError), ("SIGKILL", OutOfMemoryError)])
def test_restarts_after_a_crash(name, error_type):
    with Worker() as worker:
        session = worker.open(ORT_CPU, LOOP_MODEL)
        threading.Timer(0.2, os.kill, (worker.call(os.getpid), getattr(signal, name))).start()
        with pytest.raises(error_type):
            session.run(ENDLESS_ITERATIONS)
        assert session.run(ONE_ITERATION) == [-2]


def test_timeout_kills_the_run():
    with Worker() as worker:
        session = worker.open(ORT_CPU, LOOP_MODEL)
        worker.timeout = 0.2
        with pytest.raises(TimedOutError):
            session.run(ENDLESS_ITERATIONS)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_worker_needs_no_main_guard_and_exits_with_its_parent(tmp_path):
    (tmp_path / "spin.onnx").write_bytes(LOOP_MODEL)
    (tmp_path / "script.py").write_text("""
import os, threading, numpy as np
from onnxgraft.runtimes import ORT_CPU, Worker
worker = Worker()
session = worker.open(ORT_CPU, "spin.onnx")
print(worker.call(os.getpid), flush=True)
threading.Timer(0.2, os._exit, (0,)).start()
session.run({"n": np.int64(2**60), "x": np.float32(2)})
""")
    stat = Path(
        "/proc", subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True).strip(), "stat"
    )

    def is_running():
        try:
            return ") Z" not in stat.read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 20
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running()


def test_a_worker_survives_a_call_that_crashes_or_raises():
    with Worker() as worker:
        with pytest.raises(CrashError):
            worker.call(os.kill, worker.call(os.getpid), signal.SIGTERM)
        with pytest.raises(ValueError, match="invalid literal"):
            worker.call(int, "x")
        assert worker.call(int, "7") == 7
