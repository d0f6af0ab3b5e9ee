"""The models that can be generated for one rule, as a function of choices."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from random import Random

import onnx

from onnxgraft.engine import Context, InvalidOperandsError
from onnxgraft.engine.semantics import UNSET
from onnxgraft.fuzzer.generation import seeds
from onnxgraft.fuzzer.generation.choices import Choices, ChoiceSource, InvalidChoicesError, Sampler, make_random_sampler
from onnxgraft.fuzzer.generation.families import populate_node
from onnxgraft.fuzzer.generation.generator import GraphGenerator
from onnxgraft.fuzzer.generation.graph import GeneratedGraph
from onnxgraft.fuzzer.generation.model_builder import SYMBOL_MODES, GeneratedModel, build_model
from onnxgraft.fuzzer.generation.mutation.mutants import mutate_graph
from onnxgraft.fuzzer.generation.pattern_instance import PatternInstance
from onnxgraft.fuzzer.generation.settings import RuleSettings, draw_settings
from onnxgraft.fuzzer.generation.variables import Evaluator, ExampleMatch
from onnxgraft.fuzzer.oracle.exclusions import is_valid_onnx
from onnxgraft.fuzzer.oracle.tracing import SessionFactory
from onnxgraft.fuzzer.rule_runner import NO_MATCH_DISTANCE, RewriteAttempt, RuleRunner
from onnxgraft.fuzzer.rule_under_test import Branch, RuleUnderTest
from onnxgraft.model.graph import Graph, Model
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

_MAX_PASSES = 3
_NO_GRAPH_DISTANCE = 2 * NO_MATCH_DISTANCE
_SETTINGS_COUNT = 40
_MUTATION_COUNT_CHOICE = "mutation:count1"
_SYMBOL_MODE_CHOICE = "context:symbols1"


@dataclass(frozen=True)
class ModelSpec:
    """Everything that determines a generated model. Choices that `choices` lacks are drawn."""

    choices: Choices = field(default_factory=dict)
    seed_index: int | None = None  # the example graph to mutate, instead of instantiating the pattern
    match_index: int | None = None  # the example match whose shapes guide the instantiation

    @property
    def is_mutant(self) -> bool:
        return self.seed_index is None and bool(self.choices.get(_MUTATION_COUNT_CHOICE))

    def with_new_mutation(self) -> ModelSpec:
        """Return this spec with exactly one graph mutation, whose choices are still to be drawn."""
        choices = {name: index for name, index in self.choices.items() if not name.startswith("mutation ")}
        return replace(self, choices=choices | {_MUTATION_COUNT_CHOICE: 1})

    def with_symbol_mode(self, mode: str) -> ModelSpec:
        """Return this spec with `mode` from `SYMBOL_MODES`, and with its inputs still to be drawn."""
        choices = {name: index for name, index in self.choices.items() if not name.startswith(("context:", "leaf "))}
        return replace(self, choices=choices | {_SYMBOL_MODE_CHOICE: list(SYMBOL_MODES).index(mode)})


@dataclass
class Candidate:
    spec: ModelSpec  # with all of its choices
    model: GeneratedModel | None = None  # None if the choices are invalid
    base_graph: GeneratedGraph | None = None  # before any mutation


class SearchSpace:
    def __init__(self, tested_rule: RuleUnderTest, session_factory: SessionFactory | None = None) -> None:
        self.tested_rule, self.runner = tested_rule, RuleRunner(tested_rule, session_factory)
        opsets = {"": tested_rule.runtime.opset or 18, "com.microsoft": 1}
        empty_model = Model(Graph(), opsets, 0, onnx.ModelProto())
        self.context = Context(empty_model, tested_rule.runtime, self.runner.rule_set.internal_operators)
        self._evaluate = Evaluator(self.context)
        self.examples = [seeds.parse_example(example, tested_rule) for example in tested_rule.rule.examples]
        self.seed_graphs = [graph for model in self.examples if (graph := seeds.extract_graph(model, self.context))]
        attempts = ((model, self.runner.apply(model)) for model in self.examples)
        self.example_matches = [
            seeds.get_example_match(model, attempt) for model, attempt in attempts if attempt.rewritten
        ]

    def generate(
        self,
        spec: ModelSpec,
        sampler: Sampler,
        target_branch: Branch | None = None,
        base_graph: GeneratedGraph | None = None,
    ) -> Candidate:
        """Generate the model of `spec`, with its missing choices from `sampler` and a bias towards `target_branch`.

        `base_graph` is the unmutated graph of `spec`, if the caller has it, and is then not generated again.
        """
        choices, runtime = ChoiceSource(sampler, spec.choices), self.tested_rule.runtime
        choices.recorded |= spec.choices if base_graph else {}
        spec = replace(spec, choices=choices.recorded)
        try:
            settings = draw_settings(self.tested_rule, choices.with_scope("target"))
            self.context.target = settings.make_target(runtime)
            if spec.seed_index is not None:
                base_graph = self.seed_graphs[spec.seed_index]
            base_graph = base_graph or self._generate_graph(choices, target_branch, spec.match_index)
            graph = self._mutate_graph(base_graph, spec.seed_index is not None, choices, target_branch)
            return Candidate(spec, build_model(graph, choices, runtime, settings), base_graph)
        except (InvalidChoicesError, *EVALUATION_ERRORS):  # an invalid node cannot be converted to an opset
            return Candidate(spec)

    def apply_rule(self, candidate: Candidate, target_branch: Branch | None = None) -> RewriteAttempt:
        """Apply the rule to `candidate`. If it does not fire, prefer the nearest match that takes `target_branch`."""
        if not candidate.model or not candidate.base_graph:
            return RewriteAttempt(distance=_NO_GRAPH_DISTANCE)
        try:
            attempt = self.runner.apply(candidate.model, target_branch and target_branch.key)
        except InvalidOperandsError:
            return RewriteAttempt(distance=_NO_GRAPH_DISTANCE)
        except EVALUATION_ERRORS:  # the engine may assume that a model is valid
            if is_valid_onnx(candidate.model.model, candidate.model.feeds):
                raise
            return RewriteAttempt(distance=_NO_GRAPH_DISTANCE)
        attempt.distance += 0 if attempt.rewritten else candidate.base_graph.mismatch_count
        return attempt

    def iter_settings(self, defaults: RuleSettings, random: Random) -> Iterator[RuleSettings]:
        """Yield settings with the parameters of `defaults` and target restrictions drawn from `random`."""
        for _ in range(_SETTINGS_COUNT):
            settings = draw_settings(self.tested_rule, ChoiceSource(make_random_sampler(random)))
            yield replace(settings, parameters=defaults.parameters)

    def _mutate_graph(
        self, graph: GeneratedGraph, is_seed: bool, choices: ChoiceSource, target_branch: Branch | None
    ) -> GeneratedGraph:
        weights = {0: 1, 1: 4, 2: 3, 3: 1} if is_seed else {0: 9, 1: 3, 2: 0.5}
        scoped, target_op = choices.with_scope("mutation"), target_branch and target_branch.op
        mutation_count = scoped.choose_weighted("count", weights)
        if not is_seed and not mutation_count:
            return graph
        replaces_operator = is_seed and scoped.draw_boolean("operator", 0.7 if target_op else 0.3)
        alternatives = self.tested_rule.operator_alternatives if replaces_operator else {}
        return mutate_graph(graph, choices, self.context, mutation_count, alternatives, target_op)

    def _generate_graph(
        self, choices: ChoiceSource, target_branch: Branch | None, match_index: int | None
    ) -> GeneratedGraph:
        """Instantiate the pattern and generate a graph for it.

        A guard may relate a value to one that is built later, so a further pass replays `choices` with both known.
        """
        evaluate, match = self._evaluate, ExampleMatch() if match_index is None else self.example_matches[match_index]
        instance = PatternInstance(self.tested_rule, choices, evaluate, target_branch, match)
        for remaining_passes in reversed(range(_MAX_PASSES)):
            evaluate.has_unbound_names = False
            generator = GraphGenerator(instance, choices.replay(), evaluate, populate_node)
            try:
                graph = generator.generate_graph()
                if not remaining_passes or not generator.needs_another_pass():
                    break
            except InvalidChoicesError:
                if not remaining_passes or not evaluate.has_unbound_names:
                    raise
            for var in instance.vars:
                var.previous_value, var.value = var.previous_value if var.value is UNSET else var.value, UNSET
        return graph
