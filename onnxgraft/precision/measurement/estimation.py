"""Estimates the output error and the gain of every choice, from one calibration batch."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import helper

from onnxgraft.equivalence.metrics import compute_relative_l2
from onnxgraft.model.tensor import Array
from onnxgraft.precision.clock import Clock
from onnxgraft.precision.knapsack import Option
from onnxgraft.precision.measurement.amplification import measure_output_errors
from onnxgraft.precision.measurement.instrumentation import format_noise_name, open_capturing, open_injecting
from onnxgraft.precision.measurement.profiling import Profile, Profiler
from onnxgraft.precision.sites import Choice, Site
from onnxgraft.runtimes import Feeds, RunError, Worker

_PROFILING_SHARE, _AMPLIFICATION_SHARE = 0.45, 0.65  # of the time budget, by which each step ends


@dataclass(frozen=True)
class SiteEstimate:
    site: Site
    choices: list[Choice]  # those that gain something
    options: list[Option]  # for each of `choices`
    sensitivity: float  # the squared output error with the choice of median local error


@dataclass(frozen=True)
class _SiteProfile:
    site: Site
    profiles: list[Profile]  # only `typical` keeps its noise
    typical: Profile


def estimate_sites(
    worker: Worker,
    path: Path,
    sites: Sequence[Site],
    profiler: Profiler,
    feeds: Feeds,
    outputs: Sequence[str],
    clock: Clock,
    report_progress: Callable[[str], None],
) -> list[SiteEstimate]:
    """Estimate the `sites` of the model at `path` on `feeds`. A site with nothing to gain is omitted.

    The error that one choice makes at a site is added to that value in the whole model, which shows how much of it
    reaches `outputs`. The site's other choices are taken to be amplified alike.
    """
    names = {name for site in sites for choice in site.choices for name in choice.list_boundary_names()}
    with open_capturing(worker, path, names) as session:
        values = {**feeds, **session.run(feeds)}
    site_profiles: list[_SiteProfile] = []
    for index, site in enumerate(sites):
        if clock.is_past(_PROFILING_SHARE) and site_profiles:
            break
        report_progress(f"measuring recipes ({index + 1} of {len(sites)} sites)")
        if profiles := profiler.profile_site(site, values):
            typical = sorted(profiles, key=lambda profile: profile.local_error)[(len(profiles) - 1) // 2]
            site_profiles.append(_SiteProfile(site, [replace(profile, noise={}) for profile in profiles], typical))
    del values
    typical_profiles = [site_profile.typical for site_profile in site_profiles]
    errors = _measure_amplified_errors(worker, path, typical_profiles, feeds, outputs, clock, report_progress)
    estimates = []
    for site_profile, error in zip(site_profiles, errors, strict=True):
        amplification = error / site_profile.typical.local_error if site_profile.typical.local_error else 1
        options = [Option(profile.local_error * amplification, profile.gain) for profile in site_profile.profiles]
        choices = [profile.choice for profile in site_profile.profiles]
        estimates.append(SiteEstimate(site_profile.site, choices, options, error))
    return estimates


def _measure_amplified_errors(
    worker: Worker,
    path: Path,
    profiles: Sequence[Profile],
    feeds: Feeds,
    outputs: Sequence[str],
    clock: Clock,
    report_progress: Callable[[str], None],
) -> list[float]:
    local_errors = [profile.local_error for profile in profiles]
    noise: dict[str, Array] = {
        name: np.nan_to_num(array, copy=False) for profile in profiles for name, array in profile.noise.items()
    }
    if not noise or not outputs:
        return local_errors
    dtypes = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in noise.items()}
    quiet_feeds = {**feeds, **{format_noise_name(name): np.zeros((), array.dtype) for name, array in noise.items()}}
    with open_injecting(worker, path, dtypes) as session:
        session.run(quiet_feeds)
        start_time = time.monotonic()
        expected = session.run(quiet_feeds)
        seconds_per_run = time.monotonic() - start_time

        def measure_group(indices: Sequence[int]) -> float:
            report_progress(f"measuring sensitivity (site {indices[0] + 1} of {len(profiles)})")
            injected = {format_noise_name(name): noise[name] for index in indices for name in profiles[index].noise}
            try:
                actual = session.run(quiet_feeds | injected)
            except RunError:  # the noise has changed a shape
                return math.inf
            return max(compute_relative_l2(expected[name], actual[name]) for name in outputs) ** 2

        deadline = clock.get_deadline(_AMPLIFICATION_SHARE)
        return measure_output_errors(local_errors, measure_group, seconds_per_run, deadline)
