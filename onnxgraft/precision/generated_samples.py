"""Samples for a conversion without `--inputs`. Their ranges decide what may overflow, so they imitate real inputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from onnxgraft.equivalence.inputs.generator import InputGenerator
from onnxgraft.equivalence.inputs.user_inputs import Batch
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.model.graph import Model
from onnxgraft.precision.samples import Samples
from onnxgraft.runtimes import Feeds, RunError

_MAX_INPUT_ATTEMPTS = 20
_MIN_VOCABULARY = 256  # an integer input with a larger value is taken to hold tokens
_TOKEN_COUNT, _MAX_TOKEN_BATCHES = 256, 12


def generate_samples(model: Model, dims: Mapping[str, int], run: Callable[[Feeds], object]) -> Samples:
    """Take from each scenario of verification the first inputs that `run` accepts, and add some of frequent tokens."""
    specs, batches = get_input_specs(model), list[dict[str, Any]]()
    for input_sets in InputGenerator(model, specs, dims).generate_scenarios():
        for input_set in islice(input_sets, _MAX_INPUT_ATTEMPTS):
            with suppress(RunError):
                run(input_set.feeds)
                batches.append(input_set.feeds)
                break
    if not batches:
        raise RunError("it accepts no generated inputs; give some with --inputs")
    largest = max(batches, key=lambda batch: sum(map(np.size, _select_tokens(batch).values())))
    accepted: list[Batch] = [*batches]
    for feeds in _iter_frequent_tokens(largest):
        with suppress(RunError):
            run(feeds)
            accepted.append(feeds)
    return Samples(accepted, accepted, specs, dims, "generated")


def _select_tokens(feeds: Feeds) -> dict[str, Any]:
    arrays = {name: array for name, array in feeds.items() if isinstance(array, np.ndarray) and array.dtype.kind == "i"}
    return {name: array for name, array in arrays.items() if array.max(initial=0) > _MIN_VOCABULARY}


def _iter_frequent_tokens(feeds: Feeds) -> Iterator[dict[str, Any]]:
    """Yield `feeds` with log-uniform tokens.

    Vocabularies begin with separators and punctuation, for which a transformer has by far its largest activations.
    """
    tokens, generator = _select_tokens(feeds), np.random.default_rng(0)
    batch_count = -(-_TOKEN_COUNT // min(map(np.size, tokens.values()))) if tokens else 0
    for _ in range(min(batch_count, _MAX_TOKEN_BATCHES)):
        drawn = {name: float(array.max()) ** generator.random(array.shape) - 1 for name, array in tokens.items()}
        yield {**feeds, **{name: np.asarray(array, tokens[name].dtype) for name, array in drawn.items()}}
