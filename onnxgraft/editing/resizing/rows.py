"""Verifies a model with a dynamic batch against its original, row by row, and finds the node at fault."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np

from onnxgraft.editing.comparison import OutputComparison, record_inputs
from onnxgraft.editing.resizing.changes import DimChange
from onnxgraft.editing.resizing.repair import RepairError
from onnxgraft.equivalence.compare import is_vacuous
from onnxgraft.equivalence.inputs.generator import InputGenerator, InputSet
from onnxgraft.equivalence.interface import get_input_specs, get_output_specs
from onnxgraft.equivalence.recording import describe_error, record_outputs
from onnxgraft.equivalence.rounding import trace_rounding
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.segments.cutting import cut_model, find_ancestors, find_cut_points, get_named_values
from onnxgraft.equivalence.verification import Binding, Verification
from onnxgraft.errors import NotEquivalentError
from onnxgraft.model.graph import Model, Node
from onnxgraft.runtimes import Feeds, RunError

_CHUNK_COUNT = 3  # runs of the original that one batch combines
_VALUES_PER_RUN = 64  # intermediate values that are in memory at one time


class RowComparison:
    """Compares `resized`, to which `change` was applied, with several runs of `original`."""

    def __init__(self, original: ModelRunner, resized: ModelRunner, change: DimChange) -> None:
        self._original, self._resized, self._change = original, resized, change
        self._comparison = OutputComparison(original.model)
        self._axes = {
            spec.name: spec.shape.index(change.name)
            for spec in get_input_specs(resized.model)
            if spec.shape and change.name in spec.shape
        }
        old_values, new_values = get_named_values(original.model), get_named_values(resized.model)
        data_nodes = _find_data_nodes(original.model)
        self._shared_values = {
            name: value
            for name, value in find_cut_points(original.model, old_values).items()
            if name in new_values and value.producer in data_nodes
        }
        self._chunks: list[Feeds] = []

    def run(self, user_inputs: Sequence[InputSet]) -> Verification:
        """Return the verification, or raise `NotEquivalentError`. `user_inputs` are for the original."""
        first, backend = self._record_chunks(user_inputs), ""
        chunk_size, names = self._change.old_value, [spec.name for spec in get_output_specs(self._original.model)]
        row_counts = sorted({1, _CHUNK_COUNT * chunk_size - (chunk_size > 1), _CHUNK_COUNT * chunk_size})
        expected = self._run_chunks()
        if all(map(is_vacuous, expected)):
            raise NotEquivalentError("every output of the original is empty, NaN or infinite; give --inputs")
        for row_count in row_counts:
            feeds = self._join_feeds(row_count)
            try:
                with self._resized.load() as session:
                    actual, backend = session.run(feeds), str(session.info)
            except RunError as error:
                raise explain_run_error(self._resized, feeds, f"at batch {row_count}", error) from None
            for index, name in enumerate(names):
                rows = self._join_outputs([outputs[index] for outputs in expected], actual[index], row_count)
                if problem := next(filter(None, (self._comparison.add(name, row, actual[index]) for row in rows)), ""):
                    raise self._explain_mismatch(name, f"at batch {row_count}, the output '{name}' {problem}")
        self._check_masked_values()
        bindings = [Binding(first.dims | {self._change.name: count}, "row by row") for count in row_counts]
        return self._comparison.summarize(bindings, backend)

    def _record_chunks(self, user_inputs: Sequence[InputSet]) -> InputSet:
        """Find inputs for `_CHUNK_COUNT` runs of the original that differ only in the batched inputs."""
        model, dims = self._original.model, {self._change.name: self._change.old_value}
        recording = record_inputs(self._original, user_inputs[:1], dims, scenario_count=1)
        if not recording.runs:
            raise explain_run_error(self._original, None, "in the original", RunError(recording.failure))
        first = recording.runs[0][0]

        def merge_inputs(input_set: InputSet) -> InputSet:
            feeds = first.feeds | {name: input_set.feeds[name] for name in self._axes}
            return replace(first, feeds=feeds, scalable_inputs=tuple({*input_set.scalable_inputs} & self._axes.keys()))

        scenarios = [[input_set] for input_set in user_inputs[1:] if input_set.dims == first.dims]
        generated = InputGenerator(model, get_input_specs(model), first.dims | dims).generate_scenarios()
        self._chunks = [first.feeds]
        for scenario in (*scenarios, *generated[not user_inputs :]):
            if len(self._chunks) < _CHUNK_COUNT:
                runs = record_outputs(self._original, [map(merge_inputs, scenario)]).runs
                self._chunks += [input_set.feeds for input_set, _ in runs]
        if len(self._chunks) < _CHUNK_COUNT:
            raise NotEquivalentError(
                f"the original accepts too few generated inputs; give {_CHUNK_COUNT} with --inputs"
            )
        return first

    def _run_chunks(self, *edits: Any) -> list[list[Any]]:
        with self._original.load(*edits) as session:
            return list(map(session.run, self._chunks))

    def _join_feeds(self, row_count: int) -> Feeds:
        joined = {
            name: np.take(np.concatenate([chunk[name] for chunk in self._chunks], axis), range(row_count), axis)
            for name, axis in self._axes.items()
        }
        return {**self._chunks[0], **joined}

    def _join_outputs(self, chunks: list[Any], actual: Any, row_count: int) -> list[Any]:
        """Return the values that `actual` must equal: `chunks` concatenated, or each one if it has no batch axis."""
        chunk_size = self._change.old_value
        chunks = chunks[: -(-row_count // chunk_size)]
        if (axis := _find_batch_axis(chunks, actual)) is None:
            return chunks
        joined = np.concatenate(chunks, axis)
        return [np.take(joined, range(joined.shape[axis] * row_count // (len(chunks) * chunk_size)), axis)]

    def _check_masked_values(self) -> None:
        """Compare the inputs of ArgMax and the like, since different rows can give such a node equal results."""
        operands = {value for node in trace_rounding(self._original.model).discontinuities for value in node.inputs}
        names = [name for name, value in self._shared_values.items() if value in operands]
        if name := next(self._iter_mismatches(names), None):
            raise self._explain_mismatch(name, f"the value '{name}' differs")

    def _explain_mismatch(self, name: str, problem: str) -> NotEquivalentError:
        value = get_named_values(self._original.model)[name]
        ancestors = find_ancestors([value], ())[0]
        candidates = [name for name, shared in self._shared_values.items() if shared.producer in ancestors]
        first_name = next(self._iter_mismatches(candidates), None)
        if node := (self._shared_values[first_name] if first_name else value).producer:
            return RepairError(node, f"does not compute each row of a batch as the original does: {problem}")
        return NotEquivalentError(problem)

    def _iter_mismatches(self, names: Sequence[str]) -> Iterator[str]:
        """Yield those of the intermediate values `names` that differ, wherever in an axis their batch lies."""
        feeds = self._join_feeds(_CHUNK_COUNT * self._change.old_value)
        for group in batched(names, _VALUES_PER_RUN, strict=False):
            edit = partial(cut_model, output_names=group, input_types={})
            with self._resized.load(edit) as session:
                actual_values = session.run(feeds)
            for name, actual, *chunks in zip(group, actual_values, *self._run_chunks(edit), strict=True):
                if not any(
                    all(not self._comparison.policy.compare(name, expected, actual).problem for expected in layout)
                    for layout in _iter_layouts(chunks, actual)
                ):
                    yield name


def _find_batch_axis(chunks: Sequence[Any], actual: Any) -> int | None:
    """Return the only axis on which the shapes of `actual` and `chunks` differ."""
    if not all(isinstance(array, np.ndarray) and array.ndim == np.ndim(chunks[0]) for array in (actual, *chunks)):
        return None
    axes = [axis for axis, dim in enumerate(actual.shape) if any(chunk.shape[axis] != dim for chunk in chunks)]
    return axes[0] if len(axes) == 1 else None


def _iter_layouts(chunks: Sequence[Any], actual: Any) -> Iterator[Sequence[Any]]:
    """Yield the values that `actual` must equal, for each position that the batch may have within its axis."""
    if (axis := _find_batch_axis(chunks, actual)) is None:
        yield chunks
        return
    yield [np.concatenate(chunks, axis)]
    shape = chunks[0].shape
    if all(chunk.shape == shape for chunk in chunks) and actual.size == len(chunks) * chunks[0].size > 0:
        for outer in (count for count in range(2, shape[axis] + 1) if shape[axis] % count == 0):
            groups = [chunk.reshape(*shape[:axis], outer, -1) for chunk in chunks]
            yield [np.concatenate(groups, -1).reshape(actual.shape)]


def _find_data_nodes(model: Model) -> set[Node]:
    """Return the nodes that depend on the elements of an input, and not only on its shape."""
    inputs, nodes = set(model.graph.inputs), set[Node]()
    for node in model.graph.nodes:
        operands = () if node.op in ("Shape", "Size") else node.list_consumed_values()
        if any(value in inputs or value.producer in nodes for value in operands):
            nodes.add(node)
    return nodes


def explain_run_error(
    runner: ModelRunner, feeds: Mapping[str, Any] | None, condition: str, error: RunError
) -> NotEquivalentError:
    """Return an error that names the first node of `runner` that fails to load, or to run on any `feeds`."""
    values = list(find_cut_points(runner.model, get_named_values(runner.model)).values())

    def is_prefix_failing(last_index: int) -> bool:
        nodes = {value.producer for value in values[: last_index + 1]}
        names = [value.name for value in values[: last_index + 1] if nodes.isdisjoint(value.uses)]
        try:
            with runner.load(partial(cut_model, output_names=names, input_types={})) as session:
                if feeds is not None:
                    session.run(feeds)
        except RunError:
            return True
        return False

    index, cause = bisect_left(range(len(values)), True, key=is_prefix_failing), describe_error(error)
    if index < len(values) and (node := values[index].producer):
        return RepairError(node, f"does not run {condition}: {cause}")
    return NotEquivalentError(f"{cause}; valid inputs can be given with --inputs")
