"""Finds the attributes, ranks and kinds of operands for which a device rejects an operator that it supports."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import onnx

from onnxgraft.catalogue.forms import Features, Form, is_matching_form
from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import canonicalize, get_features
from onnxgraft.model.graph import Node
from onnxgraft.model.io.read import read_model
from onnxgraft.probing.induction import induce_forms
from onnxgraft.probing.mutations import iter_mutants
from onnxgraft.probing.runner import ProbeStatus, SampleRunner
from onnxgraft.probing.samples import BuiltSample, Sample, load_samples

_MAX_SAMPLE_COUNT = 40  # for each operator, before mutation
_MAX_MUTANT_COUNT = 70  # for each operator
_MAX_PARENT_COUNT = 4  # of the accepted samples, and of the rejected ones


@dataclass(frozen=True)
class _Observation:
    sample: Sample
    features: Features
    rank: int  # the highest of any input or output
    is_accepted: bool


def probe_forms(op: str, dtypes: frozenset[int], opset: int, runner: SampleRunner) -> tuple[list[Form], int | None]:
    """Return the unsupported forms of `op` at `opset`, and its maximum rank if a higher one was rejected."""
    samples = [sample for sample in load_samples()[op] if sample.dtype]
    if not samples or len(samples[0].model.graph.node) > 1:  # its placement depends on its neighbours
        return [], None
    experiment = _Experiment(op, dtypes, opset if onnx.defs.has(op) else None, runner)
    fallback_dtype = onnx.TensorProto.FLOAT if onnx.TensorProto.FLOAT in dtypes else min(dtypes)
    converted = (sample if sample.dtype in dtypes else sample.with_dtype(fallback_dtype) for sample in samples)
    parents = _choose_parents(experiment.run_samples(converted, _MAX_SAMPLE_COUNT))
    mutants = [iter_mutants(parent, samples) for parent in parents]
    experiment.run_samples(chain(*mutants[:1], _interleave_samples(mutants[1:])), _MAX_MUTANT_COUNT)
    forms, max_rank = experiment.induce_limits()
    # A conjunction or a rank may be a coincidence of few observations. Mutants of the nodes that it matches test that.
    if doubtful := [form for form in forms if len(form) > 1 or any(name.endswith(".rank") for name in form)]:
        parents = [
            next(entry.sample for entry in experiment.observations if is_matching_form(form, entry.features))
            for form in doubtful
        ]
        experiment.run_samples(
            _interleave_samples([iter_mutants(parent, samples) for parent in parents]), _MAX_MUTANT_COUNT
        )
        forms, max_rank = experiment.induce_limits()
    return forms, max_rank


class _Experiment:
    """The observations of one operator, each with other features."""

    def __init__(self, op: str, dtypes: frozenset[int], opset: int | None, runner: SampleRunner) -> None:
        self._op, self._dtypes, self._opset, self._runner = op, dtypes, opset, runner
        self._seen: set[tuple[object, ...]] = set()
        self.observations: list[_Observation] = []

    def run_samples(self, samples: Iterator[Sample], max_count: int) -> list[_Observation]:
        """Run up to `max_count` new `samples` on the device, and return all observations so far."""
        distinct = list(islice(self._iter_distinct(samples), max_count))
        self._runner.prefetch_statuses([built for _, built, _, _ in distinct])
        self.observations += (
            _Observation(sample, features, rank, self._runner.get_status(built) is ProbeStatus.SUPPORTED)
            for sample, built, features, rank in distinct
        )
        return self.observations

    def induce_limits(self) -> tuple[list[Form], int | None]:
        accepted = [entry for entry in self.observations if entry.is_accepted]
        rejected = [entry for entry in self.observations if not entry.is_accepted]
        if not accepted:
            return [], None
        max_rank = max(entry.rank for entry in accepted)
        forms = induce_forms(
            [entry.features for entry in accepted], [entry.features for entry in rejected if entry.rank <= max_rank]
        )
        unexplained = (entry for entry in rejected if not any(is_matching_form(form, entry.features) for form in forms))
        return forms, max_rank if any(entry.rank > max_rank for entry in unexplained) else None

    def _iter_distinct(self, samples: Iterator[Sample]) -> Iterator[tuple[Sample, BuiltSample, Features, int]]:
        """Yield the `samples` whose features are new, and that the CPU provider runs, which shows them valid."""
        for sample in samples:
            built = sample.build(self._opset) if sample.dtype in self._dtypes else None
            if built and (node := _find_node(self._op, built)):
                features = get_features(node)
                rank = max(len(value.shape or ()) for value in (*node.inputs, *node.outputs) if value)
                key = rank, *features.items()
                if key not in self._seen and self._runner.get_cpu_status(built) is ProbeStatus.SUPPORTED:
                    self._seen.add(key)
                    yield sample, built, features, rank


def _interleave_samples(sequences: list[Iterator[Sample]]) -> Iterator[Sample]:
    return filter(None, chain.from_iterable(zip_longest(*sequences)))


def _choose_parents(observations: list[_Observation]) -> list[Sample]:
    """Return samples to mutate, evenly spaced from the simplest on, the accepted ones first."""
    parents: list[Sample] = []
    for status in (True, False):
        samples = [observation.sample for observation in observations if observation.is_accepted is status]
        parents += samples[:: max(1, len(samples) // _MAX_PARENT_COUNT)][:_MAX_PARENT_COUNT]
    return parents


def _find_node(op: str, built: BuiltSample) -> Node | None:
    """Return the canonical `op` node of `built`; None if conversion replaced the operator."""
    model = read_model(onnx.ModelProto.FromString(built.model))
    canonicalize(model, Target(""))
    return next((node for node in model.iter_nodes() if node.base_op == op), None)
