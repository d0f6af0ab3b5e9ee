"""Compare two models by segment, so that rounding errors cannot be amplified downstream.

Both are cut at the values whose names they share. Each segment of the result gets the original's values as inputs,
and must reproduce the original's value. A segment that is the same node in both models is not run.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import onnx
from onnx import helper

from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.rounding import add_jitter
from onnxgraft.equivalence.runner import ModelEdit, ModelRunner
from onnxgraft.equivalence.segments.cutting import (
    INPUT_PREFIX,
    cut_model,
    find_ancestors,
    find_cut_points,
    get_named_values,
    is_same_data,
)
from onnxgraft.equivalence.tolerance import TolerancePolicy
from onnxgraft.model.graph import Model, Node, Value
from onnxgraft.model.protos import find_schema, get_domain_and_type
from onnxgraft.runtimes import Feeds, RunError

_MAX_BATCH_ELEMENTS = 2**27  # of intermediate values held at once
_NOISE_DRAWS = 3
_MAX_RECUTS = 4
_SMALL_SEGMENT_NODES = 30  # nodes


def sample_noisy_outputs(runner: ModelRunner, feeds: Sequence[Feeds], *edits: ModelEdit) -> list[list[Any]]:
    """Sample each output for each of `feeds` with rounding noise injected, after `edits`. Empty if the run fails."""
    with suppress(RunError), runner.load(*edits, final_edit=add_jitter) as session:
        return [list(zip(*(session.run(feed_dict) for _ in range(_NOISE_DRAWS)), strict=True)) for feed_dict in feeds]
    return []


class SegmentComparison:
    def __init__(
        self, original: ModelRunner, result: ModelRunner, input_sets: Sequence[InputSet], policy: TolerancePolicy
    ) -> None:
        self._original, self._result, self._input_sets, self._policy = original, result, input_sets, policy
        self._old, self._new = get_named_values(original.model), get_named_values(result.model)
        self._outputs = [info.name for info in original.model.proto.graph.output]
        self._shared = (
            find_cut_points(original.model, self._old).keys() & find_cut_points(result.model, self._new).keys()
        )
        self._has_functions = any(s.model.functions or s.model.opaque_functions for s in (original, result))
        self.segment_count = 0  # segments that were run
        self.max_error = 0.0  # relative, among the segments that agree
        self.noisy_value = ""  # a value whose segment is noise-dominated

    def find_mismatch(self, before: Sequence[Node] | None = None) -> str:
        """Describe the first segment that differs, among all or only those upstream of the nodes `before`."""
        names = [name for name in self._old if name in self._shared or name in self._outputs]
        if before is not None:
            upstream = find_ancestors([value for node in before for value in node.outputs], ())[0]
            names = [name for name in names if self._old[name].producer in upstream]
        problems, lossy = self._compare_segments(names), self._policy.bound is not None
        # Other tools reuse a name for a different value. Its consumers' segments then differ too, whereas a defect
        # affects one segment. A lossy rewrite may also change a value, such as a mask, with no downstream effect.
        for _ in range(_MAX_RECUTS):
            misnamed = set(problems) if lossy else self._find_frontier(self._new, problems) & problems.keys()
            if not misnamed or misnamed.intersection(self._outputs):
                break
            consumers = [name for name in names if self._find_frontier(self._new, [name]) & misnamed]
            recheck = {*problems, *consumers} - misnamed
            self._shared -= misnamed
            try:
                remaining = self._compare_segments([name for name in names if name in recheck])
            except RunError:
                break
            problems = {name: remaining[name] for name in names if name in remaining}
        return next((f"the value '{name}' {problem}" for name, problem in problems.items()), "")

    def _compare_segments(self, names: Sequence[str]) -> dict[str, str]:
        changed = [name for name in names if not self._is_same_node(self._old[name], self._new[name])]
        self.segment_count = max(self.segment_count, len(changed))
        problems: dict[str, str] = {}
        for batch in self._iter_batches(changed) if changed else ():
            problems |= self._compare_batch(batch)
        return problems

    def _find_frontier(self, values: Mapping[str, Value], names: Iterable[str]) -> set[str]:
        return find_ancestors([values[name] for name in names], self._shared)[1]

    def _find_required_values(self, names: Sequence[str]) -> list[str]:
        return sorted({*names, *self._find_frontier(self._old, names), *self._find_frontier(self._new, names)})

    def _iter_batches(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Partition `names` into batches whose values fit in memory together."""
        measured = [name for name in self._find_required_values(names) if name in self._shared]
        element_counts: Counter[str] = Counter()
        if len(names) > 8 and measured:
            with self._original.load(
                partial(cut_model, output_names=measured, input_types={}), _replace_outputs_by_counts
            ) as session:
                for input_set in self._input_sets:
                    element_counts.update(dict(zip(measured, map(int, session.run(input_set.feeds)), strict=True)))
        batch: list[str] = []
        held: set[str] = set()
        total = 0
        for name in names:
            required = self._find_required_values([name]) if element_counts.total() > _MAX_BATCH_ELEMENTS else []
            if (
                batch
                and total
                + sum(element_counts[required_name] for required_name in required if required_name not in held)
                > _MAX_BATCH_ELEMENTS
            ):
                yield batch
                batch, held, total = [], set(), 0
            batch.append(name)
            total += sum(element_counts[required_name] for required_name in required if required_name not in held)
            held.update(required)
        yield batch

    def _compare_batch(self, names: list[str]) -> dict[str, str]:
        required = self._find_required_values(names)
        with self._original.load(partial(cut_model, output_names=required, input_types={})) as session:
            expected_values = [
                dict(zip(required, session.run(input_set.feeds), strict=True)) for input_set in self._input_sets
            ]

        edit, feeds = self._prepare_segments(self._new, names, expected_values)
        mismatches: list[tuple[int, str, Any]] = []
        with self._result.load(edit) as session:
            for index, (feed_dict, expected) in enumerate(zip(feeds, expected_values, strict=True)):
                for name, actual in zip(names, session.run(feed_dict), strict=True):
                    if (difference := self._policy.compare(name, expected[name], actual)).problem:
                        mismatches.append((index, name, actual))
                    else:
                        self.max_error = max(self.max_error, difference.relative)
        if not mismatches:
            return {}

        # A segment may itself be ill-conditioned or discontinuous.
        mismatched_names = list(dict.fromkeys(name for _, name, _ in mismatches))
        edit, feeds = self._prepare_segments(self._old, mismatched_names, expected_values)
        noisy = [
            dict(zip(mismatched_names, outputs, strict=True))
            for outputs in sample_noisy_outputs(self._original, feeds, edit)
        ]
        problems: dict[str, str] = {}
        for index, name, actual in mismatches:
            difference = self._policy.compare(
                name, expected_values[index][name], actual, noisy[index][name] if noisy else ()
            )
            if difference.problem:
                problems.setdefault(name, difference.problem)
            elif not difference.is_noise_dominated:
                self.max_error = max(self.max_error, difference.relative)
            elif self._can_mask_defect(name):
                self.noisy_value = name
        return {name: problems[name] for name in names if name in problems}

    def _can_mask_defect(self, name: str) -> bool:
        """Whether noise in `name` matters. It is expected of a small segment, such as the mean of centred data."""
        return name in self._outputs or len(find_ancestors([self._old[name]], self._shared)[0]) > _SMALL_SEGMENT_NODES

    def _prepare_segments(
        self, values: Mapping[str, Value], names: Sequence[str], expected_values: Sequence[Mapping[str, Any]]
    ) -> tuple[ModelEdit, list[Feeds]]:
        """Return the edit that reduces a model to the segments `names`, and its feeds for each input set."""
        input_types = {
            name: _infer_type_proto([expected[name] for expected in expected_values])
            for name in sorted(self._find_frontier(values, names))
        }
        feeds: list[Feeds] = [
            input_set.feeds | {INPUT_PREFIX + name: expected[name] for name in input_types}
            for input_set, expected in zip(self._input_sets, expected_values, strict=True)
        ]
        return partial(cut_model, output_names=names, input_types=input_types), feeds

    def _is_same_node(self, old: Value, new: Value) -> bool:
        one, other = old.producer, new.producer
        return (
            one is not None
            and other is not None
            and (one.op, old.index, len(one.inputs)) == (other.op, new.index, len(other.inputs))
            and len(one.outputs) == len(other.outputs)
            and not ("." in one.op and self._has_functions)
            and _get_op_version(one, self._original.model) == _get_op_version(other, self._result.model)
            and one.attrs.keys() == other.attrs.keys()
            and all(is_same_data(attr, other.attrs[name]) for name, attr in one.attrs.items())
            and all(map(self._is_same_operand, one.inputs, other.inputs, strict=True))
        )

    def _is_same_operand(self, old: Value | None, new: Value | None) -> bool:
        if old is None or new is None:
            return old is new
        if old.const or new.const:
            return is_same_data(old.const, new.const)
        if old.producer or new.producer:
            return old.name == new.name and old.name in self._shared
        defaults = self._original.model.graph.defaults.get(old), self._result.model.graph.defaults.get(new)
        return old.name == new.name and is_same_data(*defaults)


def _get_op_version(node: Node, model: Model) -> int:
    domain, op_type = get_domain_and_type(node)
    opset = model.opsets.get(domain, 0)
    return schema.since_version if (schema := find_schema(domain, op_type, opset)) else opset


def _infer_type_proto(arrays: Sequence[Any]) -> onnx.TypeProto:
    shapes = [array.shape for array in arrays]
    same_rank = len(set(map(len, shapes))) == 1
    shape = [dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)] if same_rank else None
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(arrays[0].dtype), shape)


def _replace_outputs_by_counts(model: Model) -> None:
    graph = model.graph
    graph.set_outputs([graph.add(Node("Size", [value], {}, [Value()])).outputs[0] for value in graph.outputs])
    model.opsets.setdefault("", 13)
