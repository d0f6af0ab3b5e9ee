"""Measures each choice of a site on its own: its local error on captured inputs, and what it gains."""

import gc
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onnxgraft.catalogue.targets import Target
from onnxgraft.equivalence.metrics import compute_relative_l2
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import Array
from onnxgraft.precision.measurement.fragments import build_fragment
from onnxgraft.precision.measurement.gains import changes_only_constants, count_bytes_saved, estimate_cost_saved
from onnxgraft.precision.sites import Choice, Site
from onnxgraft.runtimes import Backend, RunError, Worker, WorkerSession

_MIN_RELATIVE_GAIN = 0.08  # of the site's time; a smaller difference is timing noise
_MIN_ROUNDS, _MAX_ROUNDS, _TIMING_SECONDS = 2, 12, 0.6  # for all the choices of one site

Values = Mapping[str, Any]  # captured from one run, by name


@dataclass(frozen=True)
class Profile:
    choice: Choice
    gain: float  # seconds, bytes or cost units, by the objective
    local_error: float  # relative L2, squared
    noise: dict[str, Array]  # the error of each root, by name


class Fragment(NamedTuple):
    session: WorkerSession
    feeds: dict[str, Array]


class Profiler:
    """`objective` is "speed", "size" or "conversion". Speed comes from the costs of `target` unless `is_timed`."""

    def __init__(
        self,
        worker: Worker,
        backend: Backend,
        target: Target,
        opsets: Mapping[str, int],
        objective: str,
        is_timed: bool,
    ) -> None:
        self._worker, self._backend, self._target, self._opsets = worker, backend, target, opsets
        self._objective, self._is_timed = objective, is_timed
        self._seconds_saved: dict[Hashable, float] = {}  # for each rule and kernel shape

    def profile_site(self, site: Site, values: Values) -> list[Profile]:
        """Run the choices of `site` on `values`. Those that gain nothing, or do not run, are omitted."""
        profiles: list[Profile] = []
        with ExitStack() as sessions:
            untimed: list[tuple[Choice, Fragment]] = []
            for choice in site.choices:
                gain = self._get_gain(choice, values)
                if gain is not None and gain <= 0:
                    continue
                with suppress(RunError), ExitStack() as session:
                    fragment = self._open(session, choice.added, [new for _, new in choice.pairs], values)
                    profiles.append(Profile(choice, 0, *_measure_local_error(choice, values, fragment)))
                    if gain is None:
                        untimed.append((choice, fragment))
                        sessions.push(session.pop_all())
            if untimed:
                with suppress(RunError):
                    self._time_choices(untimed, values, sessions)
        profiles = [replace(profile, gain=self._get_gain(profile.choice, values) or 0) for profile in profiles]
        return [profile for profile in profiles if profile.gain > 0 and profile.local_error < math.inf]

    def _open(self, stack: ExitStack, nodes: list[Node], results: Sequence[Value], values: Values) -> Fragment:
        """Sessions get one thread: a pool would compete with the next fragment, and makes short timings noisy."""
        model, feeds = build_fragment(nodes, results, values, self._opsets)
        gc.collect(0)  # a graph has cycles, and holds too few objects for its weights to trigger a collection
        return Fragment(stack.enter_context(self._worker.open(self._backend, model, optimize=True, threads=1)), feeds)

    def _get_gain(self, choice: Choice, values: Values) -> float | None:
        """Return the gain of `choice`, or None if it has yet to be timed."""
        if self._objective == "size":
            return count_bytes_saved(choice)
        if self._objective == "conversion":  # a higher priority converts more
            return max(count_bytes_saved(choice), 0) + 1024 * (1 + choice.rule.capability.priority)
        if self._is_timed:
            return 0 if changes_only_constants(choice) else self._seconds_saved.get(_get_kernel_key(choice, values))
        return estimate_cost_saved(choice, self._target) * int(np.size(values[choice.pairs[0][0].name]))

    def _time_choices(self, untimed: Sequence[tuple[Choice, Fragment]], values: Values, stack: ExitStack) -> None:
        for (choice, _), (before, after) in zip(untimed, self._measure_seconds(untimed, values, stack), strict=True):
            saved = before - after
            self._seconds_saved[_get_kernel_key(choice, values)] = saved if saved > _MIN_RELATIVE_GAIN * before else 0

    def _measure_seconds(
        self, untimed: Sequence[tuple[Choice, Fragment]], values: Values, stack: ExitStack
    ) -> list[tuple[float, float]]:
        """Time what each of `untimed` replaces and its own fragment, interleaved, as a machine's speed drifts."""
        originals = {tuple(choice.matched): [old for old, _ in choice.pairs] for choice, _ in untimed}
        fragments: dict[Hashable, Fragment] = {id(choice): fragment for choice, fragment in untimed}
        fragments |= {nodes: self._open(stack, list(nodes), roots, values) for nodes, roots in originals.items()}
        rounds: list[list[float]] = []
        while len(rounds) < _MAX_ROUNDS:
            rounds.append([min(session.time(feeds, 2)) for session, feeds in fragments.values()])
            if len(rounds) >= _MIN_ROUNDS and 2 * np.sum(rounds) > _TIMING_SECONDS:
                break
        # Each round is scaled to the fastest one, which cancels drift between rounds.
        totals = np.sum(rounds, 1, keepdims=True)
        seconds = dict(zip(fragments, np.median(rounds / totals, 0) * totals.min(), strict=True))
        return [(float(seconds[tuple(choice.matched)]), float(seconds[id(choice)])) for choice, _ in untimed]


def _measure_local_error(choice: Choice, values: Values, fragment: Fragment) -> tuple[float, dict[str, Array]]:
    """Return the squared relative error of `fragment`, and the error of each floating-point root of `choice`."""
    local_error, noise = 0.0, {}
    for (root, _), actual in zip(choice.pairs, fragment.session.run(fragment.feeds), strict=True):
        expected = values[root.name]
        if (error := compute_relative_l2(expected, actual)) == math.inf:
            return math.inf, {}
        if isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and error:
            with np.errstate(all="ignore"):
                noise[root.name] = actual - expected
            local_error += _compute_row_error(expected, noise[root.name]) or error**2
        else:
            local_error += error**2
    return local_error, noise


@np.errstate(all="ignore")
def _compute_row_error(expected: Array, noise: Array) -> float:
    """Return the mean squared error of the rows, each relative to its own norm or the median one, or 0 if undefined.

    Relative to the whole tensor, a few huge rows would hide that a recipe destroys all the others.
    """
    rows, errors = (array.reshape(-1, array.shape[-1] if array.ndim else 1) for array in (expected, noise))
    norms, error_norms = (np.einsum("ij,ij->i", array, array) for array in (rows, errors))
    result = float(np.mean(error_norms / np.maximum(norms, np.median(norms))))
    return result if math.isfinite(result) else 0


def _get_kernel_key(choice: Choice, values: Values) -> Hashable:
    """Return a key that is equal for choices that take the same time."""

    def get_shape(value: Value | None) -> Hashable:
        return value and (value.const.shape if value.const else np.shape(values.get(value.name, 0)))

    return choice.rule.name, *((node.op, repr(node.attrs), *map(get_shape, node.inputs)) for node in choice.matched)
