"""Hypothesis draws choices with the requested weights, reproducibly, and shrinks them."""

from collections import Counter
from itertools import islice

import pytest

from onnxgraft.fuzzer.strategies import iter_generated, shrink_choices


def draw_samples(weights, seed, count):
    def generate_sample(sampler):
        return [sampler("choice", 4, weights) for _ in range(20)]

    return list(islice(iter_generated(generate_sample, seed), count))


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(None, [0.25] * 4), ([6, 0, 3, 1], [0.6, 0, 0.3, 0.1]), ([1, 3, 0, 0], [0.25, 0.75, 0, 0])],
)
def test_choices_follow_their_weights(weights, expected):
    counts = Counter(index for sample in draw_samples(weights, "seed", 100) for index in sample)
    assert [counts[index] / counts.total() for index in range(4)] == pytest.approx(expected, abs=0.04)


def test_choices_depend_only_on_the_seed():
    assert draw_samples(None, "a", 20) == draw_samples(None, "a", 20) != draw_samples(None, "b", 20)


def test_shrinking_keeps_only_the_choices_that_cause_the_failure():
    choices = {f"node {node}:dim{axis}": 5 for node in range(10) for axis in range(4)}
    simplest = shrink_choices(choices, lambda choices: choices["node 3:dim1"] == 5 and choices["node 8:dim0"] > 0)
    assert simplest == dict.fromkeys(choices, 0) | {"node 3:dim1": 5, "node 8:dim0": 1}


@pytest.mark.parametrize("choices", [{}, {"node:dim": 0}, {"node:dim": 3, "node:rank": 1}])
def test_shrinking_returns_choices_that_cannot_be_reduced(choices):
    assert shrink_choices(choices, lambda reduced: reduced == choices) == choices
