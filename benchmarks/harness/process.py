"""Time a whole process, and find the peak memory of it and its children.

A separate small process measures it, since a child's peak RSS starts from that of its parent.
"""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
MEGABYTE = 1e6


def measure_process(arguments, bytecode):
    """Run `python ARGUMENTS`. Bytecode is kept under `bytecode`, so a first run compiles it for the later ones."""
    env = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPYCACHEPREFIX": str(bytecode)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", __name__, sys.executable, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=env, cwd=ROOT))


def _sample_memory(process, totals):
    with suppress(psutil.NoSuchProcess):
        while True:
            time.sleep(0.05)
            children = process.children(recursive=True)
            with suppress(psutil.NoSuchProcess):
                totals.append(sum(member.memory_info().rss for member in [process, *children]))


def _run_and_measure(command):
    totals, start = [], time.perf_counter()
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, errors="replace")
    threading.Thread(target=_sample_memory, args=(process, totals), daemon=True).start()
    output, errors = process.communicate()
    seconds = time.perf_counter() - start
    # Samples can miss a short peak; the kernel's figure cannot, but it is that of the largest single process.
    largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    last_error_line = errors.strip().rpartition("\n")[2][:300]
    return {
        "seconds": seconds,
        "megabytes": max([largest, *totals]) / MEGABYTE,
        "failure": f"exit {process.returncode}: {last_error_line}" if process.returncode else "",
        "printed": output.strip().rpartition("\n")[2][:300],
    }


if __name__ == "__main__":
    print(json.dumps(_run_and_measure(sys.argv[1:])))
