import math

import numpy as np
import pytest

from onnxgraft.precision.budget import Budget
from onnxgraft.precision.measurement.statistics import collect_statistics
from onnxgraft.precision.plan import StatisticKey


def measure(metric, *runs):
    return Budget(0.1, metric, ("y",)).measure(({"y": np.array(a)}, {"y": np.array(b)}) for a, b in runs)


@pytest.mark.parametrize(
    ("metric", "expected"), [("l2", math.sqrt(2 / 50)), ("cosine", 1 - 49 / 50), ("top1", 0.5)], ids=str
)
def test_a_metric_pools_all_runs(metric, expected):
    assert measure(metric, ([3.0, 4.0], [4.0, 3.0]), ([3.0, 4.0], [3.0, 4.0])).error == pytest.approx(expected)


@pytest.mark.parametrize("actual", [[np.nan, 1.0], [np.inf, 1.0], [1.0]], ids=str)
def test_a_new_non_finite_value_or_shape_exceeds_every_budget(actual):
    assert measure("l2", ([1.0, 1.0], actual)).upper_bound == math.inf


def test_infinities_that_both_models_give_are_no_error():
    assert measure("l2", ([-np.inf, 2.0], [-np.inf, 2.2])).error == pytest.approx(0.1)


def test_the_margin_grows_with_the_spread_between_batches():
    steady = measure("l2", ([1.0], [1.05]), ([1.0], [1.05]))
    varying = measure("l2", ([1.0], [1.01]), ([1.0], [1.07]))
    assert steady.upper_bound == pytest.approx(steady.error) == pytest.approx(varying.error)
    assert varying.upper_bound > 0.07


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("absmax", [3, 6]), ("min", [-3, 0]), ("max", [1, 6]), ("mean", [0, 3]), ("mean_square", [3, 14])],
)
def test_statistics_accumulate_over_batches_and_skip_empty_ones(kind, expected):
    batches = [[[1, 2], [-3, 4]], np.zeros((0, 2)), [[1, 0], [1, 6]]]
    key = StatisticKey("x", kind, 1)
    assert collect_statistics([key], ({"x": np.float32(batch)} for batch in batches))[key].tolist() == expected


def test_clipping_ignores_a_rare_outlier():
    values = np.random.default_rng(0).uniform(0, 1, 2**22).astype(np.float32)
    values[0] = 4
    key = StatisticKey("x", "clip_high", None)
    assert 1 <= collect_statistics([key], [{"x": values}])[key] < 4
