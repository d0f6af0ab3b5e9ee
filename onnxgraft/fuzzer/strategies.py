"""Draws and shrinks the generator's choices with Hypothesis.

Every choice is encoded as booleans. Hypothesis mixes the literals of imported modules into the integers that it draws,
so with integers the result of a seed would depend on what else is imported.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import count
from random import Random

import hypothesis
from hypothesis import strategies as st
from hypothesis.lowlevel import weighted_booleans

from onnxgraft.fuzzer.generation.choices import Choices, Sampler

# In a longer run, Hypothesis spends most test cases on near-duplicates of earlier ones.
_MAX_BATCH_SIZE = 8
_MAX_SHRINK_EVALUATIONS = 300
_ALMOST_CERTAIN = 1 - 1e-9


@cache
def get_boolean_strategy(probability: float) -> st.SearchStrategy[bool]:
    return weighted_booleans(p=probability)


@cache
def _get_index_strategy(option_count: int, weights: tuple[float, ...]) -> st.SearchStrategy[int]:
    """Return a strategy that bisects the options with booleans, and so shrinks towards option 0.

    Empty `weights` mean a uniform distribution.
    """

    @st.composite
    def indices(draw: st.DrawFn) -> int:
        low, high = 0, option_count
        while high - low > 1:
            middle = (low + high) // 2
            lower = sum(weights[low:middle]) if weights else middle - low
            upper = sum(weights[middle:high]) if weights else high - middle
            is_upper = draw(get_boolean_strategy(upper / (lower + upper)))
            low, high = (middle, high) if is_upper else (low, middle)
        return low

    return indices()


def make_hypothesis_sampler(draw: st.DrawFn) -> Sampler:
    return lambda _, option_count, weights: draw(_get_index_strategy(option_count, tuple(weights or ())))


def _make_settings(max_examples: int, *phases: hypothesis.Phase) -> hypothesis.settings:
    """Return settings for `phases` that do not depend on the host's Hypothesis profile."""
    return hypothesis.settings(
        max_examples=max_examples,
        phases=phases,
        backend="hypothesis",
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )


def iter_generated[T](generate: Callable[[Sampler], T], seed: str) -> Iterator[T]:
    """Yield results of `generate` indefinitely, with its choices drawn by Hypothesis from `seed`.

    Batches start small, since many callers need only the first few results.
    """
    batch: list[T] = []

    @st.composite
    def extend_batch(draw: st.DrawFn) -> None:
        if draw(st.booleans()):  # skips the all-zero test case with which every run starts
            batch.append(generate(make_hypothesis_sampler(draw)))

    for index in count():
        settings = _make_settings(1 + min(index + 1, _MAX_BATCH_SIZE), hypothesis.Phase.generate)
        run_batch = settings(hypothesis.given(extend_batch())(_accept_example))
        hypothesis.seed(Random(f"{seed} {index}").getrandbits(64))(run_batch)()
        yield from batch
        batch.clear()


def _accept_example(example: None) -> None:
    pass


class _ShrinkBudgetExhausted(BaseException):
    """Ends a Hypothesis run, which would treat an `Exception` as a test failure."""


def shrink_choices(choices: Choices, is_failing: Callable[[Choices], bool]) -> Choices:
    """Return the simplest reduction of `choices` that Hypothesis finds for which `is_failing` still holds.

    A failing graph may be a mutant, which no Hypothesis run produced. The strategy therefore draws one flag for each
    scope and choice: generation sets all flags and reproduces `choices`, and shrinking clears them.
    """
    names = [name for name, index in choices.items() if index]
    scopes = list(dict.fromkeys(name.partition(":")[0] for name in names))
    flags, results = get_boolean_strategy(_ALMOST_CERTAIN), {tuple(choices[name] for name in names): True}

    @st.composite
    def reductions(draw: st.DrawFn) -> tuple[int, ...]:
        is_kept = {scope: draw(flags) for scope in scopes}
        indices = []
        for name in names:
            is_nonzero, is_unchanged = draw(flags), choices[name] == 1 or draw(flags)
            indices.append((choices[name] if is_unchanged else 1) * (is_nonzero and is_kept[name.partition(":")[0]]))
        return tuple(indices)

    def to_choices(indices: tuple[int, ...]) -> Choices:
        return choices | dict(zip(names, indices, strict=True))

    def check_reduction(indices: tuple[int, ...]) -> bool:
        if indices not in results:
            if len(results) > _MAX_SHRINK_EVALUATIONS:
                raise _ShrinkBudgetExhausted
            results[indices] = is_failing(to_choices(indices))
        return results[indices]

    settings = _make_settings(2, hypothesis.Phase.generate, hypothesis.Phase.shrink)
    with suppress(_ShrinkBudgetExhausted):
        hypothesis.find(reductions(), check_reduction, settings=settings, random=Random(0))
    failing = (indices for indices, has_failed in results.items() if has_failed)
    return to_choices(min(failing, key=lambda indices: (sum(map(bool, indices)), indices)))
