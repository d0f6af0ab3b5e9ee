"""Lays out the plot and the site table of a precision search."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

_WIDTH, _HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 544, 22, 276  # of the plot area
_TICK_COUNT = 5
_MAX_BUDGET_MULTIPLE = 4  # the predicted curve is cut at this multiple of the largest measured or allowed error


class Point(NamedTuple):
    x: float
    y: float
    error: float
    gain: float


@dataclass(frozen=True)
class _Axis:
    """A linear scale from the range of `ticks` to the coordinates `start` and `end`."""

    ticks: list[float]
    start: float
    end: float

    def locate(self, number: float) -> float:
        fraction = (number - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + fraction * (self.end - self.start), 1)


def _make_axis(low: float, high: float, start: float, end: float) -> _Axis:
    """Return an axis that covers `low` to `high` in steps of 1, 2 or 5 times a power of ten."""
    min_step = (high - low or 0.1) / _TICK_COUNT
    power = 10 ** math.floor(math.log10(min_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step)
    indices = range(math.floor(low / step), math.floor(high / step) + 2)
    return _Axis([index * step for index in indices], start, end)


def _list_finite_pairs(points: Iterable[dict[str, Any]]) -> list[tuple[float, float]]:
    pairs = ((point["error"], point["gain"]) for point in points)
    return [pair for pair in pairs if all(number is not None and math.isfinite(number) for number in pair)]


def build_plot(report: dict[str, Any]) -> dict[str, Any] | None:
    """Return the coordinates of the plot of `report`, the JSON of a `PrecisionReport`, or None if it has no points."""
    is_speed, budget = report["objective"] == "speed", report["max_error"]
    size_ratio = report["bytes_before"] / report["bytes_after"] if report["bytes_after"] else None
    results = _list_finite_pairs([{"error": report["error"], "gain": report["speedup"] if is_speed else size_ratio}])
    trials = _list_finite_pairs(report["trials"])
    max_error = max([budget or 0, *(error for error, _ in results + trials)])
    # The predicted errors are relative L2, so they do not belong on the axis of another metric.
    frontier = sorted(_list_finite_pairs(report["frontier"])) if report["metric"] == "l2" else []
    frontier = [pair for pair in frontier if not max_error or pair[0] <= _MAX_BUDGET_MULTIPLE * max_error]
    if not (pairs := results + trials + frontier):
        return None
    gains = [1, *(gain for _, gain in pairs)]
    x_axis = _make_axis(0, max(max_error, *(error for error, _ in pairs)), _LEFT, _RIGHT)
    y_axis = _make_axis(min(gains), max(gains), _BOTTOM, _TOP)
    series = {"frontier": frontier, "trials": trials, "results": results}
    return {
        "size": (_WIDTH, _HEIGHT),
        "area": {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM},
        "gain_label": "speed-up" if is_speed else "size reduction",
        "x_ticks": [(x_axis.locate(tick), tick) for tick in x_axis.ticks],
        "y_ticks": [(y_axis.locate(tick), tick) for tick in y_axis.ticks],
        "budget_x": None if budget is None else x_axis.locate(budget),
        **{
            name: [Point(x_axis.locate(error), y_axis.locate(gain), error, gain) for error, gain in members]
            for name, members in series.items()
        },
    }


def list_site_rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the sites of `report`, the most sensitive first, each with the `width` of its bar in percent."""
    sites = sorted(
        report["sites"], key=lambda site: -1 if site["sensitivity"] is None else site["sensitivity"], reverse=True
    )
    sensitivities = [site["sensitivity"] or 0 for site in sites]
    largest = max(filter(math.isfinite, sensitivities), default=0) or 1
    return [
        site | {"width": round(100 * min(1, sensitivity / largest), 1)}
        for site, sensitivity in zip(sites, sensitivities, strict=True)
    ]
