"""Raises the recursion limit while library code runs, and restores it whenever the host's code does."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The matcher nests several calls for each part of a pattern. They are Python frames, which use no machine stack.
_RECURSION_LIMIT = 20_000

# The limit belongs to the interpreter, so it is restored only when no thread is in library code.
_lock = threading.Lock()
_active_threads: set[int] = set()
_host_limit = sys.getrecursionlimit()


def _set_active(is_active: bool) -> bool:
    """Record whether this thread needs the raised limit, apply the change, and return the previous state."""
    global _host_limit
    thread = threading.get_ident()
    with _lock:
        was_active = thread in _active_threads
        if is_active and not was_active:
            if not _active_threads:
                _host_limit = sys.getrecursionlimit()
                sys.setrecursionlimit(max(_host_limit, _RECURSION_LIMIT))
            _active_threads.add(thread)
        elif was_active and not is_active:
            _active_threads.remove(thread)
            if not _active_threads:
                sys.setrecursionlimit(_host_limit)
        return was_active


@contextmanager
def allow_deep_recursion() -> Iterator[None]:
    """Raise the recursion limit within a block or a decorated function. Calls may nest."""
    was_active = _set_active(True)
    try:
        yield
    finally:
        _set_active(was_active)


def wrap_host_callback[Argument](callback: Callable[[Argument], None] | None) -> Callable[[Argument], None]:
    """Return a function that calls `callback` under the host's recursion limit, or does nothing if it is None."""

    def call_host(argument: Argument) -> None:
        if callback is not None:
            was_active = _set_active(False)
            try:
                callback(argument)
            finally:
                _set_active(was_active)

    return call_host
