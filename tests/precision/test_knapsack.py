import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxgraft.precision.error_model import ErrorModel
from onnxgraft.precision.knapsack import Knapsack, Option
from onnxgraft.precision.measurement.amplification import measure_output_errors

options = st.builds(Option, st.integers(0, 20), st.integers(1, 20))


@given(st.lists(st.lists(options, max_size=3), max_size=4), st.integers(0, 50))
def test_the_solution_fits_and_is_within_one_option_of_the_optimum(sites, limit):
    knapsack = Knapsack(sites)
    cost, gain = knapsack.sum_options(knapsack.solve(limit))
    combinations = itertools.product(*([Option(0, 0), *site] for site in sites))
    optimum = max(sum(o.gain for o in chosen) for chosen in combinations if sum(o.cost for o in chosen) <= limit)
    assert cost <= limit
    assert gain >= optimum - max((option.gain for site in sites for option in site), default=0)


def test_an_option_of_infinite_cost_is_never_chosen():
    assert Knapsack([[Option(math.inf, 9), Option(1, 1)]]).solve(math.inf) == {0: 1}


def test_an_unexpected_error_falls_on_the_choice_in_which_two_models_differ():
    model = ErrorModel([[Option(1, 2)], [Option(1, 9)], [Option(1, 2)], [Option(1, 1)]])
    model.observe({0: 0, 1: 0, 2: 0}, 50)
    model.observe({0: 0, 2: 0}, 2)
    assert model.create_knapsack().solve(4).keys() == {0, 2, 3}


def test_the_pessimistic_problem_scales_every_choice_by_the_worst_trial():
    model = ErrorModel([[Option(1, 2)], [Option(1, 9)], [Option(1, 1)]])
    model.observe({0: 0, 1: 0}, 8)
    model.observe({0: 0, 2: 0}, 2)
    assert model.create_pessimistic_knapsack().solve(7).keys() == {1}


def test_too_few_runs_still_isolate_the_sensitive_site():
    errors, groups = [1.0] * 64, []
    errors[37] = 1000.0

    def measure(group):
        groups.append(group)
        return sum(errors[index] for index in group)

    assert measure_output_errors([1.0] * 64, measure, seconds_per_run=1e9, deadline=None) == pytest.approx(errors)
    assert len(groups) <= 16
