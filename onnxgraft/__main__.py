"""The command line as a process of its own."""

import atexit
import gc
import os
import sys


def run() -> None:
    # Modules, rules and graphs live until the end. Collecting garbage would take a fifth of a short run.
    gc.set_threshold(1_000_000)
    # The thread that runs the original waits for this interval after each system call, while rewriting holds the GIL.
    sys.setswitchinterval(0.0002)
    exit_codes: list[int] = []
    atexit.register(_skip_teardown, exit_codes)  # the first to be registered runs last
    from onnxgraft.cli import main

    try:
        main(prog_name="onnxgraft")
    except SystemExit as request:
        exit_codes += [request.code] if isinstance(request.code, int) else []
        raise


def _skip_teardown(exit_codes: list[int]) -> None:
    """Exit with the code in `exit_codes`, if any, without freeing the modules and graphs one by one."""
    for code in exit_codes:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            if not stream.closed:  # the language server closes stdout
                stream.flush()
        os._exit(code)


if __name__ == "__main__":
    run()
