import math
import signal

import pytest

from onnxgraft import GraftError, InputError
from onnxgraft.runtimes.executor import run_all


@pytest.mark.parametrize("jobs", [1, 2])
def test_exception_fails_only_its_task(jobs):
    outputs = dict(run_all(math.sqrt, [4, -1, 9], jobs=jobs))
    assert isinstance(outputs.pop(-1), ValueError)
    assert outputs == {4: 2.0, 9: 3.0}


def test_crashed_process_fails_only_its_task():
    successful_tasks = [signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH]
    outputs = dict(run_all(signal.raise_signal, [signal.SIGKILL, *successful_tasks], jobs=2))
    assert isinstance(outputs.pop(signal.SIGKILL), GraftError)
    assert outputs == dict.fromkeys(successful_tasks)


def test_zero_jobs_is_rejected():
    with pytest.raises(InputError, match="at least 1"):
        run_all(math.sqrt, [4], jobs=0)
