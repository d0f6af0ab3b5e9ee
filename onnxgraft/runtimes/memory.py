"""The memory use of this process."""

import re
import sys
from pathlib import Path


def get_peak_memory() -> int | None:
    """Return the peak resident set of this process in bytes, or None on a system that does not report it."""
    if sys.platform == "linux":  # here `ru_maxrss` includes the parent's peak from before the exec
        match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
        return int(match[1]) * 1024 if match else None
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return None
