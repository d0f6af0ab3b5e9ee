"""The contents of constants and inputs."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from onnxgraft.equivalence.compare import is_float
from onnxgraft.fuzzer.generation.choices import ChoiceSource, InvalidChoicesError
from onnxgraft.model.tensor import NUMPY_TYPES, Array

MAX_ELEMENTS = 2**18
SPECIAL_VALUES = (
    1.0,
    2.0,
    0.5,
    0.0,
    -1.0,
    3.0,
    1e-5,
    -0.5,
    4.0,
    6.0,
    0.125,
    0.1,
    1e-3,
    -2.0,
    1.001,
    1e-8,
    100.0,
    1e-12,
)
_STYLES = {"normal": 8, "uniform": 5, "positive": 3, "halves": 2, "small": 0.5, "large": 1, "extreme": 0.7}


def draw_constant(
    choices: ChoiceSource,
    dtype: int,
    shape: tuple[int, ...],
    numbers: Sequence[float],
    extreme_style: str,
    domain: str = "",
) -> Array:
    """Draw the contents of a constant.

    `numbers` are the rule's literals, and `extreme_style` replaces the style `extreme`.
    """
    numpy_dtype = NUMPY_TYPES[dtype]
    style = choices.choose_weighted(
        "style", {"uniform": 12, **_STYLES} if math.prod(shape) != 1 else _STYLES | {"uniform": 20}
    )
    if style != "uniform":
        style = extreme_style if style == "extreme" else style
        return generate_array(
            np.random.default_rng(choices.draw_index("seed", 2**16)), numpy_dtype, shape, style, domain
        )
    number = choices.choose(
        "number", numbers if numbers and choices.draw_boolean("from literal", 0.25) else SPECIAL_VALUES
    )
    return _restrict_to_domain(
        cast_array(np.full(shape, number if is_float(numpy_dtype) else round(number)), numpy_dtype), domain
    )


def generate_array(
    random: np.random.Generator, numpy_dtype: np.dtype[Any], shape: Sequence[int], style: str, domain: str = ""
) -> Array:
    normal = np.asarray(random.standard_normal(shape))
    if numpy_dtype == np.bool_:
        return np.asarray(normal > 0)
    if numpy_dtype.kind in "iu" or (numpy_dtype.kind != "f" and not is_float(numpy_dtype)):
        return _restrict_to_domain(_generate_integers(random, numpy_dtype, normal, style), domain)
    match style:
        case "positive":
            normal = np.abs(normal) + 0.1
        case "halves":
            normal = np.round(normal * 3) / 2  # with ties, zeros and halves
        case "small":
            normal = normal * 10.0 ** -random.integers(2, 4 if numpy_dtype.itemsize <= 2 else 8)
        case "large":
            normal = normal * 10.0 ** random.uniform(0.7, 2.5)
        case "rows":  # of very different magnitudes, some of them all 0
            normal = normal * random.choice((0, 0.01, 1, 1, 30), (*shape[:-1], 1)[: len(shape)])
        case "zeros":
            normal = np.zeros(shape)
        case "tiny":  # so that large constants do not overflow float16
            normal = normal * 10.0 ** -random.uniform(2.8, 4)
        case "extreme":
            limits = ml_dtypes.finfo(numpy_dtype)
            extremes = np.array([np.nan, np.inf, -np.inf, 0, limits.max, limits.min, limits.tiny, 3e4, -1e9], float)
            normal = np.where(random.random(shape) < 0.5, random.choice(extremes, shape), normal)
        case "infinite":
            normal = np.where(random.random(shape) < 0.5, random.choice((np.inf, -np.inf, 0), shape), normal)
        case "mask":
            fill = random.choice(np.array([-np.inf, ml_dtypes.finfo(numpy_dtype).min, -1e4], float))
            normal = np.where(normal > -0.3, 0, fill)
    return _restrict_to_domain(cast_array(normal, numpy_dtype), domain)


def _generate_integers(random: np.random.Generator, numpy_dtype: np.dtype[Any], normal: Array, style: str) -> Array:
    limits = ml_dtypes.iinfo(numpy_dtype)
    if limits.bits <= 8 and style in ("normal", "large"):
        return np.asarray(random.integers(limits.min, limits.max + 1, normal.shape)).astype(numpy_dtype)
    style = "extreme" if style in ("integer limits", "infinite") else style
    if limits.bits <= 16 and style == "extreme":  # in wider types, min / -1 raises SIGFPE
        return np.asarray(random.choice((limits.min, limits.max, 0, 1), normal.shape)).astype(numpy_dtype)
    max_magnitude = min(limits.max, 2**40)  # `wide` values overflow a narrower type, but their sums fit
    scale = {"large": 100, "extreme": max_magnitude / 2, "wide": max_magnitude / 32, "small": 1}.get(style, 4)
    integers = np.round(
        np.abs(normal * scale) + (style == "positive") if style == "positive" or not limits.min else normal * scale
    )
    return np.asarray(np.clip(integers, limits.min + (limits.min < 0), limits.max).astype(np.int64)).astype(numpy_dtype)


def _restrict_to_domain(array: Array, domain: str) -> Array:
    """Map `array` into `domain`: `positive`, `nonzero`, `index` (0 or 1), `bounded` (-2 to 4), or "" for any value."""
    if not domain or array.dtype == np.bool_ or (domain == "nonzero" and is_float(array.dtype)):
        return array
    wide = np.nan_to_num(array.astype(np.float64), nan=1, posinf=1, neginf=1)
    if domain == "index":
        return cast_array(wide % 2, array.dtype)
    if domain == "bounded":
        return cast_array(np.clip(wide, -2 * is_float(array.dtype), 4), array.dtype)
    wide = np.clip(np.abs(wide), 1e-3, 1e3) if domain == "positive" and is_float(array.dtype) else wide
    return cast_array(np.where(wide == 0, 1, np.abs(wide) if domain == "positive" else wide), array.dtype)


def resize_array(array: Array, shape: Sequence[int]) -> Array:
    """Truncate or repeat the elements of `array` to fill `shape`."""
    if math.prod(shape) > MAX_ELEMENTS:
        raise InvalidChoicesError
    return np.resize(array, shape) if array.size else np.ones(shape, array.dtype)


def cast_array(array: Any, numpy_dtype: np.dtype[Any]) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(np.asarray(array).astype(numpy_dtype))
