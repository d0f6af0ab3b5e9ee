"""The worker process: reads pickled requests from stdin and writes pickled responses to stdout."""

import os
import pickle
import queue
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxgraft.runtimes.base import (
    PROCESS_LIBRARIES,
    OutOfMemoryError,
    RunError,
    Session,
    open_session,
)

Request = tuple[str, int, tuple[Any, ...]]  # action, session key, arguments


def _read_requests(requests: queue.SimpleQueue[Request]) -> None:
    """Fill `requests` from stdin. At EOF, which any exit of the parent causes, exit even during a run."""
    status = 1
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    except MemoryError:
        print("out of memory", file=sys.stderr, flush=True)
    except EOFError:
        status = 0
    finally:
        os._exit(status)


def _handle_request(sessions: dict[int, Session], action: str, key: int, arguments: tuple[Any, ...]) -> Any:
    if action == "call":
        try:
            return arguments[0](*arguments[1:])
        except Exception as error:  # the parent raises it
            return error
    if action == "open":
        sessions[key] = open_session(*arguments)
        return sessions[key].info
    if action == "close":
        sessions.pop(key, None)
        return None
    return getattr(sessions[key], action)(*arguments)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # make this the OOM killer's first choice
    PROCESS_LIBRARIES.extend(sys.argv[1:])
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # keep a runtime's output out of the response stream
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    sessions: dict[int, Session] = {}
    while True:
        try:
            response = _handle_request(sessions, *requests.get())
        except RunError as error:
            response = error
        except MemoryError:
            response = OutOfMemoryError("out of memory")
        pickle.dump(response, responses, pickle.HIGHEST_PROTOCOL)
        responses.flush()
        del response


if __name__ == "__main__":
    main()
