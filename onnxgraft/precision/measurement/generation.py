"""Measures a decoder along a generation: its logits after a prompt and after each step, and the time of both."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from time import thread_time
from typing import Any

import numpy as np

from onnxgraft.equivalence.generation import Feeds, Generation, Outputs, Prompt
from onnxgraft.precision.measurement.gains import count_weight_bytes
from onnxgraft.precision.measurement.profiling import Fragment, Profiler, Values
from onnxgraft.precision.sites import Choice

TIMED_STEP_COUNT = 64  # the steps that are taken to follow each prompt
_BANDWIDTH_PROBE_BYTES = 2**28


def run_prompt(generation: Generation, prompt: Prompt, run: Callable[[Feeds], Outputs], is_last_only: bool) -> Outputs:
    """Return the outputs of the last step of `prompt`, but the logits of all steps, or of their last positions."""
    name, rows, outputs = generation.decoder.logits, [], dict[str, Any]()
    for _, step_outputs in generation.iter_steps(prompt, run):
        outputs = dict(step_outputs)
        rows.append(outputs[name][:, -1:].copy() if is_last_only else outputs[name])
    return outputs | {name: np.concatenate(rows, axis=1)}


class GenerationProfiler(Profiler):
    """The time of a choice is that of the prompt and of `TIMED_STEP_COUNT` steps of one token."""

    def _measure_seconds(
        self, untimed: Sequence[tuple[Choice, Fragment]], values: Values, stack: ExitStack
    ) -> list[tuple[float, float]]:
        choices = [choice for choice, _ in untimed]
        step_values = {
            name: _slice_one_token(values[name]) for choice in choices for name in choice.list_boundary_names()
        }
        fragments = [
            self._open(stack, choice.added, [new for _, new in choice.pairs], step_values) for choice in choices
        ]
        prompt_times = super()._measure_seconds(untimed, values, stack)
        step_times = super()._measure_seconds([*zip(choices, fragments, strict=True)], step_values, stack)
        return [
            (
                prompt[0] + TIMED_STEP_COUNT * _apply_memory_bound(step[0], count_weight_bytes(choice.matched)),
                prompt[1] + TIMED_STEP_COUNT * _apply_memory_bound(step[1], count_weight_bytes(choice.added)),
            )
            for choice, prompt, step in zip(choices, prompt_times, step_times, strict=True)
        ]


def _slice_one_token(value: Any) -> Any:
    """Keep one position of a tensor of rank 2 or 3. One of rank 2 is flattened activations, or token indices."""
    if not isinstance(value, np.ndarray) or value.ndim not in (2, 3):
        return value
    return (value[:1] if value.ndim == 2 and value.dtype.kind == "f" else value[:1, :1]).copy()


def _apply_memory_bound(seconds: float, byte_count: float) -> float:
    """A fragment finds its weights in the processor's cache, but a whole model reads them from memory."""
    return max(seconds, byte_count / _measure_bandwidth())


@cache
def _measure_bandwidth() -> float:
    """Return the bytes a second that one thread reads from memory."""
    data, times = np.ones(_BANDWIDTH_PROBE_BYTES, np.uint8), []
    for _ in range(3):
        start = thread_time()
        data.max()
        times.append(thread_time() - start)
    return data.nbytes / max(min(times), 1e-3)
