"""Runs a decoder as a generation loop does: a prompt, and then steps that get each present back as the past."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.inputs.user_inputs import Batch, load_user_inputs
from onnxgraft.equivalence.interface import TensorSpec, get_input_specs
from onnxgraft.model.decoder.interface import LAST_TOKEN_LOGITS, SHARED_KV_CACHE, Decoder, find_decoder
from onnxgraft.model.graph import Model
from onnxgraft.model.tensor import Array

_WINDOW_LENGTH = 32

Feeds = dict[str, Any]
Outputs = Mapping[str, Any]  # by name


@dataclass(frozen=True)
class Prompt:
    """The `feeds` of a whole sequence, without a cache. Its tokens are fed in steps of `step_lengths`."""

    feeds: Feeds
    step_lengths: tuple[int, ...]
    note: str = ""


class Generation:
    """Derives the mask, the positions and the cache of each step from the tokens."""

    def __init__(self, model: Model, decoder: Decoder) -> None:
        self.decoder = decoder
        self._specs = {spec.name: spec for spec in get_input_specs(model)}
        self.is_last_only = LAST_TOKEN_LOGITS in model.interface_changes
        self._is_shared = SHARED_KV_CACHE in model.interface_changes
        self._past_names = [cache.past for cache in (*decoder.caches, *decoder.encoder_caches)]
        optional_names = (decoder.mask, decoder.positions, decoder.branch_flag)
        self._derived_names = {*self._past_names, *filter(None, optional_names)}

    @classmethod
    def from_model(cls, model: Model) -> Generation | None:
        return cls(model, decoder) if (decoder := find_decoder(model)) else None

    def load_prompt(self, batch: Batch, dims: Mapping[str, int], step_count: int) -> Prompt | None:
        """Return `batch` with its last `step_count` tokens as single steps; None if it has all inputs, or a past."""
        specs = [
            replace(spec, overridable=True) if name in self._derived_names else spec
            for name, spec in self._specs.items()
        ]
        feeds = load_user_inputs(batch, specs, dims).feeds
        if self._derived_names <= feeds.keys() or not feeds.keys().isdisjoint(self._past_names):
            return None
        length = feeds[self.decoder.tokens].shape[1]
        step_count = max(min(step_count, length - 1), 0) if self.can_continue(dims) else 0
        return Prompt(feeds, (length - step_count, *[1] * step_count), "given tokens")

    def create_prompts(self, sample: Feeds, dims: Mapping[str, int]) -> list[Prompt]:
        """Return an unpadded prompt and a left-padded batch. `sample` has valid values for every input."""
        tokens, random = sample[self.decoder.tokens], np.random.default_rng(0)
        prompts = []
        for default_batch, step_lengths, pad_count in (1, (9, 1, 1), 0), (2, (7, 1, 3, 1), 3):
            batch, length = self._get_static_dim(0, dims) or default_batch, sum(step_lengths)
            feeds = {
                name: _resize_batch(value, batch) for name, value in sample.items() if name not in self._derived_names
            }
            feeds[self.decoder.tokens] = random.choice(tokens.reshape(-1, *tokens.shape[2:]), (batch, length))
            if self.decoder.mask:
                feeds[self.decoder.mask] = np.arange(length) >= pad_count * (np.arange(batch)[:, None] == batch - 1)
            prompts.append(Prompt(feeds, step_lengths, "left padding" if pad_count and self.decoder.mask else ""))
        return prompts

    def iter_steps(self, prompt: Prompt, run: Callable[[Feeds], Outputs]) -> Iterator[tuple[InputSet, Outputs]]:
        """Yield the inputs of each step of `prompt`, and the outputs of `run` for them."""
        cache: Feeds = {}
        start = 0
        for length in prompt.step_lengths:
            feeds = self.make_step_feeds(prompt, start, start + length) | cache
            outputs = run(feeds)
            note = ", ".join(filter(None, (f"generating {length} after {start} tokens", prompt.note)))
            yield InputSet(feeds, {}, note), outputs
            updated = (*self.decoder.caches, *(() if start else self.decoder.encoder_caches))
            cache = cache | {entry.past: outputs[entry.present] for entry in updated}
            start += length

    def make_step_feeds(self, prompt: Prompt, start: int, stop: int) -> Feeds:
        """Return the feeds for the tokens of `prompt` from `start` to `stop`, with a cache of zeros."""
        decoder, tokens = self.decoder, prompt.feeds[self.decoder.tokens]
        mask = prompt.feeds.get(decoder.mask or "", np.ones(tokens.shape[:2], bool))
        positions = prompt.feeds.get(decoder.positions or "", np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0))
        derived = {decoder.mask: mask[:, :stop], decoder.positions: positions[:, start:stop]}
        if decoder.branch_flag:
            derived[decoder.branch_flag] = np.full((1,) * len(self._specs[decoder.branch_flag].shape or ()), start > 0)
        for cache in (*decoder.caches, *decoder.encoder_caches):
            length = tokens.shape[1] if self._is_shared else start
            derived[cache.past] = _make_cache(self._specs[cache.past], len(tokens), cache.axis, length)
        converted = {
            name: np.array(value, self._specs[name].dtype, order="C") for name, value in derived.items() if name
        }
        return prompt.feeds | converted | {decoder.tokens: np.ascontiguousarray(tokens[:, start:stop])}

    def make_calibration_feeds(self, prompt: Prompt, dims: Mapping[str, int]) -> Feeds:
        """Return the feeds of one run over `prompt`.

        If only last positions have logits, bare tokens are cut into a batch of windows, so that there are more of them.
        """
        tokens = prompt.feeds[self.decoder.tokens]
        length = tokens.shape[1]
        is_free = len(prompt.feeds) == 1 and self._get_static_dim(0, dims) is None is self._get_static_dim(1, dims)
        if self.is_last_only and is_free and length >= 2 * _WINDOW_LENGTH:
            windows = tokens[:, : length - length % _WINDOW_LENGTH].reshape(-1, _WINDOW_LENGTH, *tokens.shape[2:])
            prompt, length = replace(prompt, feeds={self.decoder.tokens: windows}), _WINDOW_LENGTH
        return self.make_step_feeds(prompt, 0, length)

    def adapt_feeds(self, feeds: Feeds) -> Feeds:
        """Return `feeds`, with room for the new tokens in each past that is a shared buffer and lacks it."""
        buffers = {}
        for cache in self.decoder.caches if self._is_shared and self.decoder.mask else ():
            past, padding = feeds[cache.past], [(0, 0)] * feeds[cache.past].ndim
            padding[cache.axis] = 0, max(feeds[self.decoder.mask or ""].shape[1] - past.shape[cache.axis], 0)
            buffers[cache.past] = np.pad(past, padding)
        return feeds | buffers

    def _get_static_dim(self, axis: int, dims: Mapping[str, int]) -> int | None:
        dim = (self._specs[self.decoder.tokens].shape or ())[axis]
        return dim if isinstance(dim, int) else dims.get(dim)

    def can_continue(self, dims: Mapping[str, int]) -> bool:
        """Whether the model has a cache, and the lengths of the tokens and of the cache can vary."""
        lengths = [(self._specs[cache.past].shape or ())[cache.axis] for cache in self.decoder.caches]
        is_dynamic = all(isinstance(length, str) and length not in dims for length in lengths)
        return bool(lengths) and is_dynamic and self._get_static_dim(1, dims) is None


def _resize_batch(value: Any, batch: int) -> Any:
    has_batch = isinstance(value, np.ndarray) and value.ndim > 1 and len(value) >= 1
    return np.resize(value, (batch, *value.shape[1:])) if has_batch else value


def _make_cache(spec: TensorSpec, batch: int, axis: int, length: int) -> Array:
    shape: Sequence[int] = [dim if isinstance(dim, int) else batch for dim in spec.shape or ()]
    return np.zeros((*shape[:axis], length, *shape[axis + 1 :]), spec.dtype)
