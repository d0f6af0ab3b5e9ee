"""The batches that a precision search calibrates on, and those that it holds out to measure the error."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxgraft.equivalence.compare import is_float
from onnxgraft.equivalence.generation import Generation, Prompt
from onnxgraft.equivalence.inputs.user_inputs import Batch, load_user_inputs, select_evenly
from onnxgraft.equivalence.interface import TensorSpec
from onnxgraft.errors import InputError

MIN_BATCH_COUNT = 3
_HELD_OUT_STRIDE = 3  # every third batch is held out
_JUDGED_STEP_COUNT = 24  # the last tokens of a prompt, which are fed one at a time
_MAX_BATCH_COUNT = 48  # more would only slow the search


@dataclass(frozen=True)
class Samples:
    """Each batch is read when it is needed, so memory does not grow with their number."""

    calibration: Sequence[Batch]
    held_out: Sequence[Batch]
    specs: Sequence[TensorSpec]
    dims: Mapping[str, int]
    origin: str = "held-out"  # of the batches in `held_out`; "given" and "generated" ones calibrate too
    generation: Generation | None = None  # if the model is a decoder

    @property
    def has_steps(self) -> bool:
        """Whether the samples are prompts for a decoder with a cache."""
        return bool((prompt := self.load_prompt(self.held_out[0])) and len(prompt.step_lengths) > 1)

    def load_prompt(self, batch: Batch) -> Prompt | None:
        return self.generation.load_prompt(batch, self.dims, _JUDGED_STEP_COUNT) if self.generation else None

    def load(self, batch: Batch) -> dict[str, Any]:
        """Return the feeds of one run. A prompt is fed whole, with an empty past."""
        if self.generation and (prompt := self.load_prompt(batch)):
            return self.generation.make_calibration_feeds(prompt, self.dims)
        feeds = load_user_inputs(batch, self.specs, self.dims).feeds
        return self.generation.adapt_feeds(feeds) if self.generation else feeds

    def iter_feeds(self, batches: Sequence[Batch]) -> Iterator[dict[str, Any]]:
        return map(self.load, batches)


def split_samples(
    batches: Sequence[Batch],
    specs: Sequence[TensorSpec],
    dims: Mapping[str, int],
    needs_held_out: bool,
    generation: Generation | None = None,
) -> Samples:
    """Validate `batches` against `specs` and `dims`, and split them. Too few may serve as both parts."""
    given = Samples(batches, batches, specs, dims, "given", generation)
    for batch in batches:
        for name, array in given.load(batch).items():
            if isinstance(array, np.ndarray) and is_float(array.dtype) and np.isnan(array).any():
                source = "inputs" if isinstance(batch, Mapping) else batch
                raise InputError(f"{source}: '{name}' holds NaN, from which no range or error can be measured")
    if len(batches) < MIN_BATCH_COUNT:
        if needs_held_out:
            raise InputError(
                f"--max-error needs at least {MIN_BATCH_COUNT} batches in --inputs, one in each .npz file, so that some"
                f" can be held out to measure the error; there {'is' if len(batches) == 1 else 'are'} {len(batches)}"
            )
        return given
    batches = select_evenly(batches, _MAX_BATCH_COUNT)
    calibration = [batch for index, batch in enumerate(batches, 1) if index % _HELD_OUT_STRIDE]
    return Samples(calibration, batches[_HELD_OUT_STRIDE - 1 :: _HELD_OUT_STRIDE], specs, dims, generation=generation)
