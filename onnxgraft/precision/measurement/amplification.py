"""Measures how much of each site's local error reaches the model's outputs."""

import heapq
import time
from collections.abc import Callable, Sequence
from itertools import batched

_MAX_DEFAULT_SECONDS = 90
_MIN_RUN_COUNT = 16

MeasureGroup = Callable[[Sequence[int]], float]  # the squared output error with noise at the sites of these indices


def measure_output_errors(
    local_errors: Sequence[float], measure: MeasureGroup, seconds_per_run: float, deadline: float | None
) -> list[float]:
    """Return the squared output error that each site causes alone, given its squared local error.

    Each call of `measure` runs the whole model. If there is no time for one for each site, adjacent sites are measured
    in groups, and those groups with the largest error are halved. A group's error is shared by `local_errors`.
    """
    seconds = _MAX_DEFAULT_SECONDS if deadline is None else deadline - time.monotonic()
    run_count = max(int(seconds / seconds_per_run), _MIN_RUN_COUNT if deadline is None else 1)
    site_count = len(local_errors)
    group_size = 1 if run_count >= site_count else -(-2 * site_count // run_count)
    groups = [(-measure(group), group) for group in batched(range(site_count), group_size, strict=False)]
    run_count -= len(groups)
    heapq.heapify(groups)
    errors = [0.0] * site_count
    while groups:
        negated_error, group = heapq.heappop(groups)
        if len(group) > 1 and run_count > 1:
            run_count -= 2
            for half in group[: len(group) // 2], group[len(group) // 2 :]:
                heapq.heappush(groups, (-measure(half), half))
            continue
        total = sum(local_errors[index] for index in group)
        for index in group:
            errors[index] = -negated_error * (local_errors[index] / total if total else 1)
    return errors
