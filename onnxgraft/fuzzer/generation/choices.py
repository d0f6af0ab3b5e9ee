"""The choices that determine a generated model.

They are recorded by name, so a mutation can redraw some of them and keep the meaning of the others.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from random import Random

Choices = dict[str, int]  # by `scope:label`; 0 is always the simplest option
Weights = Sequence[float] | None  # None means uniform
Sampler = Callable[[str, int, Weights], int]  # from a choice's name, option count and weights to an option index


class InvalidChoicesError(Exception):
    """The choices do not lead to a valid graph."""


def sample_simplest(name: str, count: int, weights: Weights) -> int:
    return 0


def make_random_sampler(random: Random) -> Sampler:
    return lambda _, count, weights: random.choices(range(count), weights)[0] if weights else random.randrange(count)


class ChoiceSource:
    """Replays the choices in `fixed`, and takes every other choice from `sampler`."""

    def __init__(self, sampler: Sampler, fixed: Mapping[str, int] | None = None) -> None:
        self._sampler, self._fixed, self._scope = sampler, dict(fixed or {}), ""
        self._counts: Counter[str] = Counter()
        self.recorded: Choices = {}

    def with_scope(self, scope: str) -> ChoiceSource:
        """Return a view of this source whose choice names start with `scope`."""
        view = ChoiceSource.__new__(ChoiceSource)
        view.__dict__.update(self.__dict__, _scope=scope)
        return view

    def replay(self) -> ChoiceSource:
        """Return a view of this source that repeats its choices from the first one."""
        view = self.with_scope(self._scope)
        view._counts = Counter()
        return view

    def draw_index(self, label: str, count: int, weights: Weights = None) -> int:
        """Draw an index below `count`. Raise `InvalidChoicesError` if there is none."""
        if count < 1:
            raise InvalidChoicesError
        stem = f"{self._scope}:{label}"
        self._counts[stem] += 1
        name = f"{stem}{self._counts[stem]}"
        if (index := self._fixed.get(name)) is None:
            index = self._fixed[name] = self._sampler(name, count, weights)
        self.recorded[name] = index
        return index % count

    def override(self, label: str, index: int) -> int:
        """Replace the latest choice that has `label` with `index`."""
        stem = f"{self._scope}:{label}"
        name = f"{stem}{self._counts[stem]}"
        self._fixed[name] = self.recorded[name] = index
        return index

    def choose[T](self, label: str, options: Sequence[T]) -> T:
        return options[self.draw_index(label, len(options))]

    def choose_weighted[T](self, label: str, options: Mapping[T, float]) -> T:
        return list(options)[self.draw_index(label, len(options), list(options.values()))]

    def draw_integer(self, label: str, low: int, high: int) -> int:
        """Draw an integer from `low` to `high`, inclusive."""
        return low + self.draw_index(label, high - low + 1)

    def draw_boolean(self, label: str, probability: float) -> bool:
        return self.draw_index(label, 2, (1 - probability, probability)) == 1

    def shuffle[T](self, label: str, items: Sequence[T]) -> list[T]:
        remaining = list(items)
        return [remaining.pop(self.draw_index(label, len(remaining))) for _ in items]
