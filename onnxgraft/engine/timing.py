"""Measures the time that the driver spends in each rule and pass. A run without it has no clock in its loops."""

from collections import Counter, defaultdict
from collections.abc import Callable
from time import perf_counter


class RuleTimer:
    """The `seconds` and `attempts` by FLAG/RULE, or by FLAG for a pass."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.attempts: Counter[str] = Counter()

    def add(self, other: RuleTimer) -> None:
        self.attempts += other.attempts
        for name, seconds in other.seconds.items():
            self.seconds[name] += seconds

    def measure[*Arguments, T](self, name: str, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call `function` with `arguments`, and charge it to `name`."""
        start = perf_counter()
        try:
            return function(*arguments)
        finally:
            self.seconds[name] += perf_counter() - start
            self.attempts[name] += 1
