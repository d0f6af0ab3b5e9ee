import ml_dtypes
import numpy as np
import pytest

from onnxgraft.equivalence.compare import EXACT, Tolerance, compare, is_vacuous

f32 = np.float32
NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (f32([NAN, INF, -INF, 0]), f32([NAN, INF, -INF, -0.0])),
        (f32([1000, 2000, 1e-4]), f32([1000.001, 2000, 2e-4])),
        (np.float16([3000, 1000]), np.float16([3002, 1000.5])),
        (np.array([1, 2], ml_dtypes.bfloat16), np.array([1.008, 2], ml_dtypes.bfloat16)),
        (np.zeros((0, 3)), np.zeros((0, 3))),
        (np.array(["a"], object), np.array(["a"])),
        ([{1: 0.5, 2: 0.25}], [{2: 0.25, 1: 0.50000006}]),
        (None, None),
    ],
)
def test_equivalent_values_have_no_mismatch(expected, actual):
    assert compare(expected, actual).problem == ""


@pytest.mark.parametrize(
    ("expected", "actual", "problem"),
    [
        (f32([1]), np.float64([1]), "has type float64, not float32"),
        (f32([1]), f32([[1]]), "has shape [1, 1], not [1]"),
        (f32([1, NAN]), f32([1, 1]), "at [1] it is 1.0, not nan"),
        (f32([1, 1]), f32([1, NAN]), "at [1] it is nan, not 1.0"),
        (f32([INF]), f32([-INF]), "it is -inf, not inf"),
        (f32([-INF]), f32([-3e38]), "not -inf"),
        (f32(0), f32(1e-20), "1 of 1"),
        (f32([1e-9, 2e-9]), f32([1e-9, 2.01e-9]), "1 of 2"),
        (f32([-1e9, -1e9, -1e9, 1]), f32([-1e9, -1e9, -1e9, 1.001]), "at [3]"),
        (f32([600, 500, 0.5, 0.25]), f32([600, 500, 0.501, 0.25]), "at [2]"),
        (np.int64([2**62]), np.int64([2**62 + 1]), "1 of 1"),
        (np.array([True]), np.array([False]), "it is False, not True"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "it is c, not b"),
        (np.complex64([1j]), np.complex64([-1j]), "1 of 1"),
        ([f32([1])], [f32([1]), f32([1])], "is a sequence of 2, not a sequence of 1"),
        ([f32([1]), f32([1])], [f32([1]), f32([2])], "item 1 differs"),
        ({1: 0.5}, {2: 0.5}, "has the keys [2], not [1]"),
        ({1: 0.5}, {1: 0.6}, "it is 0.6, not 0.5"),
        (None, f32([1]), "is a tensor, not absent"),
    ],
)
def test_mismatch_is_described(expected, actual, problem):
    assert problem in compare(expected, actual).problem


def test_reports_the_largest_errors():
    difference = compare(f32([2, 2, NAN]), f32([2, 2.5, NAN]), Tolerance(atol=0.5))
    assert (difference.problem, difference.absolute, difference.relative) == ("", 0.5, 0.125)
    assert compare(f32([1]), f32([1.0000001]), EXACT).problem


def test_noise_justifies_only_as_many_errors_as_it_has():
    expected, noisy = f32([1, 1, 1, 1]), [f32([1, 2, 1, 1])]
    assert not compare(expected, f32([1, 1, 2, 1]), noisy=noisy).problem
    assert compare(expected, f32([1, 1.1, 1.1, 1]), noisy=noisy).problem
    assert compare(expected, f32([1, NAN, 1, 1]), noisy=[f32([1, NAN, 1, 1])]).problem


def test_value_without_finite_elements_is_vacuous():
    assert is_vacuous([f32([NAN, INF]), np.int64([]), None])
    assert not is_vacuous([f32([NAN, 0])])
