"""Formats quantities with their units."""

from collections.abc import Mapping

_PREFIXES = ("", "k", "M", "G", "T", "P")


def format_quantity(value: float, unit: str = "") -> str:
    """Return `value` with three significant digits and an SI prefix, as in "1.23 MB"."""
    for prefix in _PREFIXES:
        if value < 999.5 or prefix == _PREFIXES[-1]:
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".rstrip()


def format_milliseconds(milliseconds: float) -> str:
    return f"{milliseconds:.0f}" if milliseconds >= 999.5 else f"{milliseconds:.3g}"


def format_flops(flops: int, uncounted_nodes: int) -> str:
    return "at least " * bool(uncounted_nodes) + format_quantity(flops)


def format_dims(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={dim}" for name, dim in dims.items())
