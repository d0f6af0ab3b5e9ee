"""Runs campaigns in a child process, since unusual graphs can crash a runtime."""

import gc
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from onnxgraft.fuzzer.campaign import Campaign, CampaignResult
from onnxgraft.fuzzer.generation.model_builder import GeneratedModel
from onnxgraft.fuzzer.rule_under_test import RuleUnderTest
from onnxgraft.recursion import allow_deep_recursion
from onnxgraft.runtimes import ORT_CPU, CrashError, OutOfMemoryError, Session, TimedOutError, Worker, open_session

_GC_THRESHOLD = 20_000
_RUN_TIMEOUT_SECONDS = 20
_BASE_TIMEOUT_SECONDS, _TIMEOUT_SECONDS_PER_EXAMPLE = 300, 1

_local = threading.local()  # one worker per thread


class FuzzTask(NamedTuple):
    """A task contains the parsed rule, so a remote worker needs none of the user's files."""

    tested_rule: RuleUnderTest
    seed: int
    example_count: int
    saved_model: GeneratedModel | None = None  # replayed instead of generated models
    is_verdict_only: bool = False  # skip shrinking and the long search for unreached branches


def run_task(task: FuzzTask) -> CampaignResult:
    """Run `task` in a child process together with the runtime.

    If that process dies, isolate only the runtime, which is slower.
    """
    if not hasattr(_local, "worker"):
        _local.worker = Worker()
    _local.worker.timeout = _BASE_TIMEOUT_SECONDS + _TIMEOUT_SECONDS_PER_EXAMPLE * task.example_count
    with suppress(CrashError, OutOfMemoryError, TimedOutError):
        result: CampaignResult = _local.worker.call(_run_task_in_child, task)
        return result
    with Worker(_RUN_TIMEOUT_SECONDS) as worker:
        return run_task_in_process(task, worker.open)


def _run_task_in_child(task: FuzzTask) -> CampaignResult:
    """Run `task` with less frequent garbage collection, which is safe to set in the fuzzer's own process."""
    if not gc.get_freeze_count():
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
    return run_task_in_process(task)


@allow_deep_recursion()
def run_task_in_process(task: FuzzTask, open_: Callable[..., Session] = open_session) -> CampaignResult:
    campaign = Campaign(task.tested_rule, partial(open_, ORT_CPU, threads=1), task.seed)
    return (
        campaign.replay(task.saved_model)
        if task.saved_model
        else campaign.run(task.example_count, task.is_verdict_only)
    )
