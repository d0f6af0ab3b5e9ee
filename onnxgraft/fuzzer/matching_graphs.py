"""A Hypothesis strategy for the graphs on which a rule fires."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
from hypothesis import strategies as st

from onnxgraft.catalogue.catalogue import Setting
from onnxgraft.catalogue.targets import Target
from onnxgraft.errors import InputError
from onnxgraft.fuzzer.campaign import FIRST_MATCH_ATTEMPTS, MEAN_ATTEMPTS_PER_EXAMPLE
from onnxgraft.fuzzer.generation.choices import Sampler, Weights, sample_simplest
from onnxgraft.fuzzer.oracle.exclusions import is_valid_onnx
from onnxgraft.fuzzer.rule_runner import RewriteAttempt
from onnxgraft.fuzzer.rule_under_test import RuleUnderTest
from onnxgraft.fuzzer.search import GraphSearch
from onnxgraft.fuzzer.search_space import Candidate, ModelSpec, SearchSpace
from onnxgraft.fuzzer.strategies import get_boolean_strategy, make_hypothesis_sampler
from onnxgraft.model.tensor import Array
from onnxgraft.runtimes import ORT_CPU, Worker

_CORPUS_SIZE = 32
_KEEP_PROBABILITY = 0.92  # of each choice in a corpus entry


@dataclass(frozen=True)
class MatchingGraph:
    """A model on which a rule fires when its capability has `parameters` and the profile is `target`."""

    model: onnx.ModelProto
    inputs: dict[str, Array]
    parameters: dict[str, Setting]
    target: Target

    def __repr__(self) -> str:
        return (
            f"MatchingGraph(\n{onnx.printer.to_text(self.model)}\ninputs={self.inputs}, parameters={self.parameters})"
        )

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """Make Hypothesis report `repr`, instead of every field of the protobuf message and the profile."""
        printer.text(repr(self))


def build_matching_strategy(tested_rule: RuleUnderTest) -> st.SearchStrategy[MatchingGraph]:
    """Return a strategy for graphs on which `tested_rule` fires. Raise `InputError` if the search finds none.

    Few new graphs satisfy all guards of a large pattern, so filtering would fail Hypothesis's health checks. A draw
    that does not fire falls back to a mutant of a graph that a prior search found, and then to that graph.
    """
    space = SearchSpace(
        tested_rule, partial(Worker().open, ORT_CPU, threads=1) if tested_rule.reads_statistics else None
    )
    corpus = _collect_corpus(space)

    def generate_graph(spec: ModelSpec, sampler: Sampler) -> MatchingGraph | None:
        candidate = space.generate(spec, sampler)
        return _to_matching_graph(space, candidate) if space.apply_rule(candidate).rewritten else None

    @st.composite
    def matching_graphs(draw: st.DrawFn) -> MatchingGraph:
        sampler = make_hypothesis_sampler(draw)
        if graph := generate_graph(ModelSpec(), sampler):
            return graph
        parent = draw(st.sampled_from(corpus))

        def sample_near_parent(name: str, count: int, weights: Weights) -> int:
            is_kept = name in parent.choices and draw(get_boolean_strategy(_KEEP_PROBABILITY))
            return parent.choices[name] if is_kept else sampler(name, count, weights)

        mutant = generate_graph(ModelSpec({}, parent.seed_index, parent.match_index), sample_near_parent)
        graph = mutant or generate_graph(parent, sample_simplest)
        assert graph
        return graph

    return matching_graphs()


def _collect_corpus(space: SearchSpace) -> list[ModelSpec]:
    """Return specs of valid models in `space` on which the rule fires, simplest first."""
    corpus: list[ModelSpec] = []

    def add_if_valid(candidate: Candidate, attempt: RewriteAttempt, data_seed: int) -> bool:
        is_valid = _to_matching_graph(space, candidate) is not None
        corpus.extend([candidate.spec] * is_valid)
        return is_valid

    search = GraphSearch(space, add_if_valid, space.tested_rule.rule.name)
    if not search.find_match(None, FIRST_MATCH_ATTEMPTS):
        reason = search.nearest_misses.get(None, RewriteAttempt()).describe_miss()
        raise InputError(f"the rule '{space.tested_rule.name}' never fired on a valid graph{reason}")
    for _ in range(_CORPUS_SIZE - 1):
        search.find_match(None, MEAN_ATTEMPTS_PER_EXAMPLE)
    return sorted(corpus, key=lambda spec: sum(map(bool, spec.choices.values())))


def _to_matching_graph(space: SearchSpace, candidate: Candidate) -> MatchingGraph | None:
    """Return the public form of `candidate`, or None if its model is not valid ONNX."""
    assert candidate.model
    model, settings = space.runner.expand_internal_operators(candidate.model), candidate.model.settings
    if not is_valid_onnx(model, candidate.model.feeds):
        return None
    inputs = {name: array.copy() for name, array in candidate.model.feeds.items()}
    return MatchingGraph(model, inputs, dict(settings.parameters), settings.make_target(space.tested_rule.runtime))
