"""Rounds a weight matrix to blocks of integers, and moves each rounding error onto the weights that remain.

This is the method of GPTQ: it minimises the error of `x @ w` for inputs `x` with a given Gram matrix.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial

import numpy as np
from onnx import TensorProto

from onnxgraft.model.tensor import Array, Tensor

_DAMPING = 0.01  # of each diagonal element of the Gram matrix, and of the median one
_PANEL_ROWS = 32  # whose errors reach the later rows in one matrix multiplication
_CHUNK_COLUMNS = 2048
_CLIP_FACTORS = (1.1, 1.05, 1.0, 0.96, 0.92, 0.88, 0.83)  # of the step that maps a block's extreme to the lowest level
_MAX_CACHED_BYTES = 2**29

# A precision search asks for the same matrices in each trial.
_results: OrderedDict[Hashable, tuple[Array, Array]] = OrderedDict()


def round_compensated(
    weights: Tensor, axis: int, gram: Array, bit_count: int, block_length: int
) -> tuple[Tensor, Tensor]:
    """Return lazy tensors of the levels and steps of the matrix `weights`, whose `axis` is multiplied by the inputs.

    Both have a row for each output. The levels are unsigned, around the middle of their range, and the first of two
    4-bit ones is in the low half of their byte. There is one float16 step for each `block_length` of them.
    """
    length, output_count = weights.shape[axis], weights.shape[1 - axis]
    if len(weights.shape) != 2 or gram.size != length**2 or bit_count not in (4, 8) or block_length % 2:
        raise ValueError("round_compensated needs a matrix, its inputs' Gram matrix, 4 or 8 bits and an even block")
    compute = partial(_get_cached, weights, axis, gram.reshape(length, length), bit_count, block_length)
    block_count = -(-length // block_length)
    return (
        Tensor(TensorProto.UINT8, (output_count, block_count * block_length * bit_count // 8), lambda: compute()[0]),
        Tensor(TensorProto.FLOAT16, (output_count, block_count), lambda: compute()[1]),
    )


def _get_cached(weights: Tensor, axis: int, gram: Array, bit_count: int, block_length: int) -> tuple[Array, Array]:
    matrix = np.ascontiguousarray(weights.to_array(), np.float32)
    key = (*map(_compute_digest, (matrix, gram)), matrix.shape, axis, bit_count, block_length)
    if key not in _results:
        _results[key] = _round_matrix(matrix.T if axis else matrix, gram, bit_count, block_length)
        while len(_results) > 1 and sum(levels.nbytes for levels, _ in _results.values()) > _MAX_CACHED_BYTES:
            _results.popitem(last=False)
    return _results[key]


def _compute_digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array)).digest()


def _round_matrix(matrix: Array, gram: Array, bit_count: int, block_length: int) -> tuple[Array, Array]:
    """`matrix` has a row for each input. The inputs with the most energy are rounded first, while most can adjust."""
    energies = np.diagonal(gram).astype(np.float64)
    order, middle = np.argsort(-energies, kind="stable"), 2 ** (bit_count - 1)
    feedback = _compute_feedback(gram[np.ix_(order, order)])
    padding = ((0, -len(matrix) % block_length), (0, 0))
    importance = np.pad(np.sqrt(energies / (energies.max() or 1))[:, None], padding).astype(np.float32)
    all_levels, all_steps = [], []
    for start in range(0, matrix.shape[1], _CHUNK_COLUMNS):
        chunk = np.pad(matrix[:, start : start + _CHUNK_COLUMNS], padding)
        steps = _choose_steps(chunk, importance, middle, block_length)
        levels = np.full(chunk.shape, middle, np.uint8)
        levels[order] = _round_rows(chunk[order], steps[order // block_length], feedback, middle) + middle
        all_levels.append((levels if bit_count == 8 else levels[0::2] | levels[1::2] << 4).T)
        all_steps.append(steps.T.astype(np.float16))
    return np.ascontiguousarray(np.concatenate(all_levels)), np.ascontiguousarray(np.concatenate(all_steps))


def _compute_feedback(gram: Array) -> Array:
    """Return the upper triangular matrix whose column j weighs the earlier rows' errors into row j."""
    gram = gram.astype(np.float64) / (gram.max() or 1)
    diagonal = np.diagonal(gram)
    gram += np.diag(_DAMPING * (diagonal + np.median(diagonal)) + 1e-12)
    factor = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]  # gram = factor @ factor.T
    return np.ascontiguousarray(factor / np.diagonal(factor), np.float32)


def _choose_steps(matrix: Array, importance: Array, middle: int, block_length: int) -> Array:
    """Return the step of each block of rows with the least weighted error. A negative one mirrors the levels."""
    blocks = matrix.reshape(-1, block_length, matrix.shape[1])
    importance = importance.reshape(-1, block_length, 1) + np.float32(1e-6)
    lowest, highest = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    extremes = np.where(highest > -lowest, highest, lowest)
    best_steps, best_errors = extremes, np.full_like(extremes, np.inf)
    for factor in _CLIP_FACTORS if middle < 128 else (middle / (middle - 1),):
        steps = (extremes * (-factor / middle)).astype(np.float16).astype(np.float32)
        steps[steps == 0] = np.finfo(np.float16).smallest_subnormal
        residuals = (np.clip(np.rint(blocks / steps), -middle, middle - 1) * steps - blocks) * importance
        errors = np.einsum("bij,bij->bj", residuals, residuals)[:, None]
        best_steps, best_errors = np.where(errors < best_errors, steps, best_steps), np.minimum(errors, best_errors)
    return best_steps[:, 0]


def _round_rows(rows: Array, steps: Array, feedback: Array, middle: int) -> Array:
    levels, errors = np.empty_like(rows), np.empty_like(rows)
    for start in range(0, len(rows), _PANEL_ROWS):
        panel = slice(start, start + _PANEL_ROWS)
        targets = rows[panel] + feedback[:start, panel].T @ errors[:start]
        for index, target in enumerate(targets, start):
            target += feedback[start:index, index] @ errors[start:index]
            levels[index] = np.clip(np.rint(target / steps[index]), -middle, middle - 1)
            errors[index] = rows[index] - levels[index] * steps[index]
    return levels
