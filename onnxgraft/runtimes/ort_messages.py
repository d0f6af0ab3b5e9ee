"""The error messages and profiling traces that ONNX Runtime's native and WebAssembly builds share."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from statistics import median

from onnxgraft.runtimes.base import KernelTime

UNSUPPORTED_PATTERN = re.compile(
    r"NOT_IMPLEMENTED|is not a registered function/op|No Op registered for|Unsupported model IR version"
    r"|only \*guarantees\* support|No opset (is )?registered|Kernel not found|Failed to find kernel"
    r"|Could not find an implementation"
)


def parse_trace(trace: str) -> list[KernelTime]:
    """Return each node's median time in `trace`, without the first run if there are others."""
    events = json.loads(trace, strict=False)
    start_times = sorted(event["ts"] for event in events if event["name"] == "model_run")
    microseconds: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0] * len(start_times))
    for event in events:
        if event["name"].endswith("_kernel_time"):
            node = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]
            microseconds[node][bisect_right(start_times, event["ts"]) - 1] += event["dur"]
    return [KernelTime(*node, median(by_run[1:] or by_run) / 1e6) for node, by_run in microseconds.items()]
