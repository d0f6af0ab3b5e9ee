"""Runs one function over many tasks: in this process, in child processes, or on a Dask cluster."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from multiprocessing import get_context

from onnxgraft.errors import GraftError, InputError

_CONNECT_TIMEOUT_SECONDS = 10


def run_all[Task, Output](
    function: Callable[[Task], Output], tasks: Iterable[Task], jobs: int | None = None, scheduler: str | None = None
) -> Iterator[tuple[Task, Output | Exception]]:
    """Yield each of `tasks` with the result or exception of `function`, in completion order.

    A task that fails or crashes its process does not affect the others. `jobs` defaults to the number of cores.
    `scheduler` is the address of a running Dask scheduler.
    """
    pending = list(tasks)
    if jobs is not None and jobs < 1:
        raise InputError(f"the number of jobs must be at least 1, not {jobs}")
    if scheduler:
        return _run_on_cluster(function, pending, scheduler)
    worker_count = min(jobs or os.cpu_count() or 1, len(pending))
    return _run_in_children(function, pending, worker_count) if worker_count > 1 else _run_in_process(function, pending)


def _run_in_process[Task, Output](
    function: Callable[[Task], Output], tasks: list[Task]
) -> Iterator[tuple[Task, Output | Exception]]:
    for task in tasks:
        try:
            output: Output | Exception = function(task)
        except Exception as error:
            output = error
        yield task, output


def _run_in_children[Task, Output](
    function: Callable[[Task], Output], tasks: list[Task], worker_count: int
) -> Iterator[tuple[Task, Output | Exception]]:
    """Give each of `worker_count` processes its own pool, since a pool that loses a process fails all its tasks."""
    pending = deque(tasks)
    running: dict[Future[Output], tuple[Task, ProcessPoolExecutor]] = {}
    idle_pools: list[ProcessPoolExecutor] = []
    try:
        while pending or running:
            while pending and len(running) < worker_count:
                pool = idle_pools.pop() if idle_pools else ProcessPoolExecutor(1, get_context("spawn"))
                task = pending.popleft()
                running[pool.submit(function, task)] = task, pool
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                task, pool = running.pop(future)
                if isinstance(future.exception(), BrokenExecutor):
                    yield task, GraftError("its process died, perhaps for lack of memory")
                    continue
                idle_pools.append(pool)
                yield task, _get_output(future)
    finally:
        for pool in (*idle_pools, *(pool for _, pool in running.values())):
            pool.shutdown(cancel_futures=True)


def _run_on_cluster[Task, Output](
    function: Callable[[Task], Output], tasks: list[Task], scheduler: str
) -> Iterator[tuple[Task, Output | Exception]]:
    try:
        from distributed import Client, as_completed
    except ImportError:
        raise InputError("--scheduler needs Dask; install onnxgraft with its 'dask' extra") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
    with client:
        submitted = {client.submit(function, task, pure=False): task for task in tasks}
        for future in as_completed(submitted):
            yield submitted[future], _get_output(future)


def _get_output[Output](future: Future[Output]) -> Output | Exception:
    try:
        return future.result()
    except Exception as error:
        return error
