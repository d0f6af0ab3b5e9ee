"""Error-compensating rounding, against rounding to the nearest level."""

import numpy as np
import pytest

from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.compensated_rounding import round_compensated

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(72, 24)).astype(np.float32)
MIXING = RANDOM.normal(size=(72, 72)) * np.geomspace(1, 0.01, 72)[:, None]


def dequantize_weights(weights, axis, gram, bit_count):
    levels, steps = (
        part.to_array() for part in round_compensated(Tensor.from_array(weights), axis, gram, bit_count, 16)
    )
    levels = np.stack([levels & 15, levels >> 4], -1) if bit_count == 4 else levels
    blocks = (levels.reshape(*steps.shape, 16) - 2.0 ** (bit_count - 1)) * steps[..., None]
    return blocks.reshape(len(steps), -1)[:, :72].T


@pytest.mark.parametrize(("axis", "bit_count"), [(0, 4), (1, 4), (0, 8)])
def test_compensation_lowers_the_error_on_unseen_inputs(axis, bit_count):
    calibration, unseen = RANDOM.normal(size=(2, 1000, 72)) @ MIXING
    compensated, nearest = (
        np.linalg.norm(unseen @ (dequantize_weights(WEIGHTS.T if axis else WEIGHTS, axis, gram, bit_count) - WEIGHTS))
        for gram in (calibration.T @ calibration, np.eye(72))
    )
    assert compensated < 0.6 * nearest
    assert nearest < 2 * 2.0**-bit_count * np.linalg.norm(unseen @ WEIGHTS)


def test_zero_inputs_and_zero_blocks_are_rounded():
    weights = WEIGHTS * (np.arange(72) >= 16)[:, None]
    result = dequantize_weights(weights, 0, np.zeros((72, 72)), 4)
    assert not result[:16].any()
    assert np.linalg.norm(result - weights) < 0.12 * np.linalg.norm(weights)
