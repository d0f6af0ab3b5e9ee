"""Finds pairs of rules between which only their written order decides.

A pair is reported only with a witness: a graph on which both rules fire at one node, and whose final form depends on
which of them does. The fuzzer's generator builds the candidates from both patterns at once. No model is run.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from random import Random

from onnxgraft.catalogue.catalogue import Capability, Catalogue
from onnxgraft.catalogue.phases import PHASES, PRECISION_PHASE
from onnxgraft.catalogue.selection import EnabledCapability, select_capabilities
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.terms import iter_matches as iter_term_matches
from onnxgraft.engine import (
    EnabledRule,
    Match,
    RewritePlan,
    RuleSet,
    can_rewrite,
    canonicalize,
    create_rewriter,
    iter_matches,
)
from onnxgraft.engine.diagnostics import format_op
from onnxgraft.errors import InputError
from onnxgraft.fuzzer.counterexample import format_model
from onnxgraft.fuzzer.generation.choices import Sampler, Weights, make_random_sampler, sample_simplest
from onnxgraft.fuzzer.generation.model_builder import GeneratedModel
from onnxgraft.fuzzer.rule_under_test import RUNTIME_TARGET, RuleUnderTest
from onnxgraft.fuzzer.search_space import Candidate, ModelSpec, SearchSpace
from onnxgraft.lint.diagnostic import LintDiagnostic
from onnxgraft.lint.outlines import build_outline, can_unify, get_anchor_line
from onnxgraft.lint.rules import RuleEntry, can_run_together, list_entries
from onnxgraft.model.graph import Model
from onnxgraft.model.io.decode import decode_model
from onnxgraft.model.isomorphism import are_isomorphic
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

MAX_GRAPHS_PER_PAIR = 24
_MAX_DRAWS_PER_GRAPH = 8  # a draw fails, cheaply, if the two patterns choose different operators for one node
_MAX_SHRINK_STEPS = 60
_SIMPLE_SCOPES = ("context", "mutation", "leaf ")  # choices that only surround or disguise the match


def check_overlaps(catalogue: Catalogue, checked: Sequence[Capability], skipped: Set[str]) -> Iterator[LintDiagnostic]:
    """Report each rule of `checked` that loses a node to another by order alone, once, unless it is in `skipped`."""
    search, reported = _WitnessSearch(catalogue), set(skipped)
    for first, second in iter_undeclared_pairs(catalogue, checked):
        if second.name not in reported and (witness := search.find_witness(first, second)):
            reported.add(second.name)
            yield _describe_overlap(first, second, *witness)


def iter_undeclared_pairs(catalogue: Catalogue, checked: Sequence[Capability]) -> Iterator[tuple[RuleEntry, RuleEntry]]:
    """Yield the pairs, in the order in which they are tried, whose patterns may match one node."""
    entries = [entry for entry in list_entries(catalogue) if entry.capability in checked]
    outlines = {entry: build_outline(entry.rule) for entry in entries}

    @cache
    def is_order_undeclared(a: Capability, b: Capability) -> bool:
        is_declared = a.is_ordered if a is b else a.sort_key != b.sort_key or b.flag in a.precedes
        return not is_declared and bool(_get_shared_phase(a, b)) and can_run_together(catalogue, a, b)

    for first, second in combinations(entries, 2):
        if (
            is_order_undeclared(first.capability, second.capability)
            and can_unify(outlines[first], outlines[second])
            and not _is_special_case(first, second)
        ):
            yield first, second


def _get_shared_phase(a: Capability, b: Capability) -> str | None:
    """The search chooses among the rules of the precision phase, whatever their order."""
    return next(
        (phase for phase in PHASES if phase != PRECISION_PHASE and phase in a.phases and phase in b.phases), None
    )


def _is_special_case(first: RuleEntry, second: RuleEntry) -> bool:
    """Within a capability, a special case must come before its general rule: the other order is reported as hidden."""
    if first.capability is not second.capability or not first.equation or not second.equation:
        return False
    return any(True for _ in iter_term_matches(second.equation, first.equation.pattern, first.equation.conditions))


def _describe_overlap(first: RuleEntry, second: RuleEntry, witness: GeneratedModel, node: str) -> LintDiagnostic:
    if first.capability is second.capability:
        declaration = f"set \"ordered\": true on the capability '{first.capability.flag}' in a pack"
    else:
        declaration = f"""add "precedes": ["{second.capability.flag}"] to '{first.capability.flag}' in a pack"""
    message = (
        f"and {first.reference} both rewrite {node} of the witness, with different results, and only their order"
        f" decides; make their guards disjoint, or {declaration}"
    )
    text = "\n".join(filter(None, (format_model(witness.model), str(witness.settings))))
    return LintDiagnostic("overlap", "warning", second.name, second.rule.span, message, text)


def _merge_rules(first: RuleEntry, second: RuleEntry) -> Capability:
    """A capability whose one rule has the patterns and guards of both rules at one node. It only guides generation."""
    anchors = [get_anchor_line(entry.rule) for entry in (first, second)]
    first_name, second_name = (
        next((name for name in anchor.targets if isinstance(name, s.Name) and name.id != "_"), None)
        for anchor in anchors
    )
    lines = [entry.rule.statements for entry in (first, second)]
    if all(isinstance(anchor.term, s.Op) and anchor.term.names != s.ANY_OPERATOR for anchor in anchors):
        lines = list(map(partial(_restrict_anchor, anchors), lines))
    statements, parameters = lines[0], second.capability.parameters
    if first_name and second_name:  # the sub-pattern keeps the second rule's variables apart
        pattern = s.Pattern(second.rule.name, tuple(parameters), (s.Case(second_name, lines[1]),))
        statements += (s.Bind((first_name,), s.Call(pattern.name, tuple(map(s.Name, parameters)), pattern)),)
    rule = replace(first.rule, statements=statements, examples=())
    return replace(first.capability, rules=(rule,), parameters=parameters | first.capability.parameters)


def _restrict_anchor(anchors: Sequence[s.Bind], lines: tuple[s.Statement, ...]) -> tuple[s.Statement, ...]:
    """`lines` with their one of `anchors` restricted to the operators that both have."""
    first, second = (anchor.term for anchor in anchors)
    assert isinstance(first, s.Op) and isinstance(second, s.Op)
    names = tuple(name for name in first.names if name in second.names)
    restricted = {id(anchors[0]): first, id(anchors[1]): second} if names else {}
    return tuple(
        replace(line, term=replace(restricted[id(line)], names=names))
        if id(line) in restricted and isinstance(line, s.Bind)
        else line
        for line in lines
    )


class _WitnessSearch:
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue, self._runtime = catalogue, catalogue.get_target(RUNTIME_TARGET)
        self._rule_set = RuleSet(catalogue.operators)

    def find_witness(self, first: RuleEntry, second: RuleEntry) -> tuple[GeneratedModel, str] | None:
        """A small witness and its contested node. The draws depend only on the names of the rules."""
        space = SearchSpace(RuleUnderTest(_merge_rules(first, second), self._runtime))
        sampler, graph_count = _make_sampler(Random(f"{first.name} {second.name}")), 0
        for _ in range(MAX_GRAPHS_PER_PAIR * _MAX_DRAWS_PER_GRAPH):
            candidate = space.generate(ModelSpec(), sampler)
            if node := self._find_contested_node(candidate, first, second):
                return self._shrink_witness(space, candidate, node, first, second)
            if (graph_count := graph_count + bool(candidate.model)) == MAX_GRAPHS_PER_PAIR:
                break
        return None

    def _shrink_witness(
        self, space: SearchSpace, candidate: Candidate, node: str, first: RuleEntry, second: RuleEntry
    ) -> tuple[GeneratedModel, str]:
        for name in [name for name, index in candidate.spec.choices.items() if index][:_MAX_SHRINK_STEPS]:
            simpler = space.generate(ModelSpec(candidate.spec.choices | {name: 0}), sample_simplest)
            if simpler_node := self._find_contested_node(simpler, first, second):
                candidate, node = simpler, simpler_node
        assert candidate.model
        return candidate.model, node

    def _find_contested_node(self, candidate: Candidate, first: RuleEntry, second: RuleEntry) -> str | None:
        if not (example := candidate.model):
            return None
        with suppress(InputError, *EVALUATION_ERRORS):  # the generated graph may be invalid
            for output_name, description in self._list_shared_anchors(example, first, second):
                results = [
                    self._rewrite_with(example, output_name, first, second, winner) for winner in (first, second)
                ]
                if results[0] and results[1] and not are_isomorphic(results[0], results[1]):
                    return description
        return None

    def _list_shared_anchors(
        self, example: GeneratedModel, first: RuleEntry, second: RuleEntry
    ) -> list[tuple[str, str]]:
        """The first output and the description of each node of `example` at which both rules are applicable."""
        target = example.settings.make_target(self._runtime)
        context = canonicalize(decode_model(example.model), target, self._rule_set.internal_operators)
        nodes = list(context.model.iter_nodes())
        for entry in (first, second):
            (enabled,) = _apply_parameters(example, [EnabledCapability(entry.capability, entry.capability.defaults)])
            rule = next(rule for rule in self._rule_set.list_rules([enabled]) if rule.rule is entry.rule)
            nodes = [match.anchor for match in iter_matches(context, rule, nodes, accept=can_rewrite)]
        return [(node.outputs[0].name, f"the {format_op(node.op)} '{node.outputs[0].name}'") for node in nodes]

    def _rewrite_with(
        self, example: GeneratedModel, output_name: str, first: RuleEntry, second: RuleEntry, winner: RuleEntry
    ) -> Model | None:
        """The final model if `winner` takes the node of `output_name`, or None if another rule preempts it."""
        loser, has_fired = second if winner is first else first, False

        def can_apply(rule: EnabledRule, match: Match) -> bool:
            return has_fired or rule.rule is not loser.rule or match.anchor.outputs[0].name != output_name

        def record_rewrite(match: Match, plan: RewritePlan) -> None:
            nonlocal has_fired
            has_fired |= match.rule is winner.rule and match.anchor.outputs[0].name == output_name

        model, target = decode_model(example.model), example.settings.make_target(self._runtime)
        flags = [first.capability.flag, second.capability.flag]
        enabled = _apply_parameters(example, select_capabilities(self._catalogue, target, enable=flags))
        rewriter = create_rewriter(model, enabled, target, self._rule_set, observer=record_rewrite, can_apply=can_apply)
        shared_phase = _get_shared_phase(first.capability, second.capability)
        assert shared_phase
        for phase in PHASES[PHASES.index(shared_phase) :]:
            rewriter.run_phase(phase)
            if not has_fired:
                return None
        return model


def _apply_parameters(example: GeneratedModel, enabled: Sequence[EnabledCapability]) -> list[EnabledCapability]:
    """The generator may lower a size threshold, so that a small graph matches."""
    drawn = example.settings.parameters
    return [
        replace(selection, parameters={name: drawn.get(name, value) for name, value in selection.parameters.items()})
        for selection in enabled
    ]


def _make_sampler(random: Random) -> Sampler:
    sample_randomly = make_random_sampler(random)

    def sample_choice(name: str, count: int, weights: Weights) -> int:
        return 0 if name.startswith(_SIMPLE_SCOPES) else sample_randomly(name, count, weights)

    return sample_choice
