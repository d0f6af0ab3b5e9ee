"""The time budget of a search, which its steps share."""

import time


class Clock:
    def __init__(self, budget_seconds: float | None) -> None:
        self._start_time, self._budget_seconds = time.monotonic(), budget_seconds

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def get_deadline(self, share: float) -> float | None:
        """Return the `time.monotonic` at which `share` of the budget is spent, or None without a budget."""
        return None if self._budget_seconds is None else self._start_time + share * self._budget_seconds

    def is_past(self, share: float, extra_seconds: float = 0) -> bool:
        """Whether `share` of the budget is spent after `extra_seconds` more."""
        deadline = self.get_deadline(share)
        return deadline is not None and time.monotonic() + extra_seconds > deadline
