"""Interleaved timing of sessions, its inputs, and the significance of a difference."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import median

from onnxgraft.equivalence.generation import Generation
from onnxgraft.equivalence.inputs.generator import InputGenerator, InputSet
from onnxgraft.equivalence.inputs.user_inputs import Batch, load_user_inputs
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.model.graph import Model
from onnxgraft.runtimes import Feeds, RunError, Session
from onnxgraft.validators.default_dims import get_default_dims

MIN_SPEEDUP = 1.02  # two sessions of one model can differ by this much
_SIGNIFICANCE_LEVEL = 0.02  # of the sign test
_BURST_SECONDS = 0.02  # for which one session runs in each round
_MAX_INPUT_ATTEMPTS = 60  # for one choice of static dimensions


def choose_inputs(model: Model, session: Session, batch: Batch | None, dims: Mapping[str, int]) -> InputSet:
    """Return `batch`, or else the first generated inputs with `dims` that `session` of `model` accepts."""
    failure, generation = None, Generation.from_model(model)
    if generation and batch is not None and (prompt := generation.load_prompt(batch, {}, 0)):
        batch = generation.make_step_feeds(prompt, 0, sum(prompt.step_lengths))
    candidates = (
        _iter_generated(model, dims) if batch is None else [load_user_inputs(batch, get_input_specs(model), {})]
    )
    for candidate in candidates:
        input_set = replace(candidate, feeds=generation.adapt_feeds(candidate.feeds)) if generation else candidate
        try:
            session.run(input_set.feeds)
        except RunError as error:
            failure = failure or error
        else:
            return input_set
    raise RunError(f"{failure}" + "; give valid inputs with --inputs, or dimensions with --dim" * (batch is None))


def _iter_generated(model: Model, dims: Mapping[str, int]) -> Iterator[InputSet]:
    """Yield input sets at the default dimensions, then at those of the first input only, then at any."""
    specs, default_dims = get_input_specs(model), get_default_dims(model)
    leading_dims = {dim: default_dims[dim] for spec in specs[:1] for dim in spec.shape or () if dim in default_dims}
    for choice in dict.fromkeys(tuple({**defaults, **dims}.items()) for defaults in (default_dims, leading_dims, {})):
        yield from islice(InputGenerator(model, specs, dict(choice)).generate_scenarios()[0], _MAX_INPUT_ATTEMPTS)


def time_interleaved(
    sessions: Sequence[Session], feeds: Sequence[Feeds], round_counts: range, deadline: float
) -> list[list[float]]:
    """Return, for each of `sessions`, its median seconds on its `feeds` in each round. The order rotates.

    The number of rounds is the first in `round_counts` that ends after the `time.monotonic` value `deadline`.
    """
    pairs = list(zip(sessions, feeds, strict=True))
    run_counts = [math.ceil(_BURST_SECONDS / max(session.time(feed, 2)[-1], 1e-5)) for session, feed in pairs]
    seconds: list[list[float]] = [[] for _ in pairs]
    for round_index in range(round_counts[-1]):
        if round_index >= round_counts[0] and time.monotonic() > deadline:
            break
        for offset in range(len(pairs)):
            index = (round_index + offset) % len(pairs)
            seconds[index].append(median(sessions[index].time(feeds[index], run_counts[index])))
    return seconds


def is_significant_speedup(ratios: Sequence[float]) -> bool:
    """Whether `ratios` pass a sign test, and their median reaches `MIN_SPEEDUP`."""
    win_count, round_count = sum(ratio > 1 for ratio in ratios), len(ratios)
    p_value = sum(math.comb(round_count, count) for count in range(win_count, round_count + 1)) / (1 << round_count)
    return p_value < _SIGNIFICANCE_LEVEL and median(ratios) >= MIN_SPEEDUP
