"""Finds models on which a rule fires.

Hypothesis draws the new models. It cannot resume from a chosen model, so hill climbing on the nearest miss and mutation
of the models that fired are implemented here, by redrawing some of their named choices.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from random import Random

from onnxgraft.fuzzer.generation.choices import Sampler, make_random_sampler
from onnxgraft.fuzzer.rule_runner import NO_MATCH_DISTANCE, RewriteAttempt
from onnxgraft.fuzzer.rule_under_test import Branch, BranchKey
from onnxgraft.fuzzer.search_space import Candidate, ModelSpec, SearchSpace
from onnxgraft.fuzzer.strategies import iter_generated

_UNRUNNABLE_DISTANCE = 3  # a model that fires but does not run counts as 3 failed guards
_DISTANCE_DECAY = 0.04  # added to the best distance after each worse attempt, to escape a local minimum
_MAX_BASE_GRAPHS = 64  # per branch
_MAX_MUTANT_MULTIPLIER = 8
_SYMBOLIC_MUTANT_PROBABILITY = 0.15  # many guards matter only if a dimension is unknown

# Checks a candidate on which the rule fired, with a seed for its input data. Returns whether it could be checked.
Checker = Callable[[Candidate, RewriteAttempt, int], bool]


class _Source(Enum):
    PATTERN = auto()  # a new instance of the pattern
    GUIDED_PATTERN = auto()  # the same, with the shapes of a `matches` example
    EXAMPLE = auto()  # a mutant of a `matches` or `misses` example
    CORPUS = auto()  # a model that fired, with many choices redrawn
    CORPUS_NEIGHBOUR = auto()  # the same, with few choices redrawn
    NEAREST_MISS = auto()


def _drop_choices(spec: ModelSpec, random: Random, fraction: float) -> ModelSpec:
    """Return `spec` without a `fraction` of its choices, and at least one, so that they are drawn again."""
    names = list(spec.choices)
    count = max(random.choice((1, 2, 3, 5)), round(fraction * len(names)))
    dropped = set(random.sample(names, min(count, len(names))))
    if names and random.random() < 0.4:  # also drop all choices of one node or value
        scope = random.choice(names).partition(":")[0]
        dropped.update(name for name in names if scope and name.startswith(scope))
    return replace(spec, choices={name: index for name, index in spec.choices.items() if name not in dropped})


class GraphSearch:
    """Passes diverse candidates on which the rule fires to `check`. The sequence depends only on `seed`."""

    def __init__(self, space: SearchSpace, check: Checker, seed: str) -> None:
        self.space, self._check, self._seed = space, check, seed
        self.attempt_count = 0
        self.nearest_misses: dict[BranchKey | None, RewriteAttempt] = {}  # by target branch
        self._random = Random(seed)
        self._sampler = make_random_sampler(self._random)
        self._streams: dict[tuple[_Source, BranchKey | None], Iterator[Candidate]] = {}
        self._corpus: list[ModelSpec] = []  # of the valid models on which the rule fired
        self._corpus_by_branch: dict[BranchKey, list[ModelSpec]] = {}
        self._unmutated: dict[BranchKey | None, deque[Candidate]] = {}  # the latest that fired, by branch
        self._climb_states: dict[BranchKey | None, tuple[float, ModelSpec]] = {}  # the best distance and its spec
        self._attempts_by_source: Counter[_Source] = Counter()
        self._successes_by_source: Counter[_Source] = Counter()

    def find_match(self, target_branch: Branch | None, max_attempts: int) -> bool:
        """Return whether one of `max_attempts` candidates fired, took `target_branch` if set, and could be checked."""
        key = target_branch and target_branch.key
        for _ in range(max_attempts):
            source = self._choose_source(target_branch)
            candidate = self._generate_candidate(source, target_branch)
            attempt = self._apply_rule(candidate, target_branch)
            is_off_target, has_fired = bool(key and key not in attempt.branches), attempt.rewritten is not None
            self._attempts_by_source[source] += not key
            if not is_off_target and self._check_and_record(candidate, attempt):
                self._successes_by_source[source] += not key
                self._climb_states.pop(key, None)
                return True
            distance = attempt.distance + is_off_target * NO_MATCH_DISTANCE / 2 + has_fired * _UNRUNNABLE_DISTANCE
            best_distance, best_spec = self._climb_states.get(key, (distance, candidate.spec))
            self._climb_states[key] = (
                (distance, candidate.spec)
                if distance <= best_distance
                else (best_distance + _DISTANCE_DECAY, best_spec)
            )
            is_nearest = key not in self.nearest_misses or distance < self.nearest_misses[key].distance
            if is_nearest and not is_off_target and not has_fired:
                self.nearest_misses[key] = attempt
        return False

    def find_rare_match(self, max_attempts: int) -> bool:
        """Like `find_match`, but mutate a model of a branch that has fired rarely."""
        corpus, random = self._corpus_by_branch, self._random
        branches = [branch for branch in self.space.tested_rule.branches if branch.key in corpus]
        if not branches:
            return self.find_match(None, max_attempts)
        weights = [(0.2 if branch.op else 1) / len(corpus[branch.key]) for branch in branches]
        branch = random.choices(branches, weights)[0]
        for _ in range(max_attempts):
            spec = _drop_choices(random.choice(corpus[branch.key]), random, random.choice((0.05, 0.15)))
            spec = spec.with_new_mutation() if random.random() < 0.3 else spec
            candidate = self.space.generate(spec, self._sampler, branch)
            if self._check_and_record(candidate, self._apply_rule(candidate, branch)):
                return True
        return False

    def check_mutants(self, mutants_per_node: int) -> None:
        """Check single-mutation variants of the graphs that fired, spread evenly over the branches.

        The guards reject most mutants, which is cheap. A missing guard lets an invalid rewrite reach the oracle.
        """
        groups, random = [list(group) for group in self._unmutated.values()], self._random
        weights = [0.2 if key and key[1] else 1 for key in self._unmutated]
        node_counts = [len(parent.base_graph.nodes) for group in groups for parent in group if parent.base_graph]
        for _ in range(mutants_per_node * min(max(node_counts, default=-1) + 1, _MAX_MUTANT_MULTIPLIER)):
            parent = random.choice(random.choices(groups, weights)[0])
            if random.random() < _SYMBOLIC_MUTANT_PROBABILITY:
                spec = parent.spec.with_symbol_mode(random.choice(("by value", "independent")))
            else:
                spec = parent.spec.with_new_mutation()
            mutant = self.space.generate(spec, self._sampler, base_graph=parent.base_graph)
            if (attempt := self._apply_rule(mutant, None)).rewritten:
                self._check(mutant, attempt, random.getrandbits(32))

    def _apply_rule(self, candidate: Candidate, target_branch: Branch | None) -> RewriteAttempt:
        self.attempt_count += 1
        return self.space.apply_rule(candidate, target_branch)

    def _check_and_record(self, candidate: Candidate, attempt: RewriteAttempt) -> bool:
        """Add `candidate` to the corpus if the rule fired and the result could be checked. Return whether it was."""
        if not attempt.rewritten or not self._check(candidate, attempt, self._random.getrandbits(32)):
            return False
        keys = [branch.key for branch in self.space.tested_rule.branches if branch.key in attempt.branches]
        self._corpus.append(candidate.spec)
        for key in dict.fromkeys(keys):
            self._corpus_by_branch.setdefault(key, []).append(candidate.spec)
        for group_key in () if candidate.spec.is_mutant else (None, *keys):
            self._unmutated.setdefault(group_key, deque(maxlen=_MAX_BASE_GRAPHS)).append(replace(candidate, model=None))
        return True

    def _choose_source(self, target_branch: Branch | None) -> _Source:
        """Prefer the sources of more diverse models, in proportion to how often the rule fires on them."""
        weights = {
            _Source.PATTERN: 6.0,
            _Source.GUIDED_PATTERN: 1.5 * bool(self.space.example_matches),
            _Source.EXAMPLE: 1.5 * bool(self.space.seed_graphs),
            _Source.CORPUS: 3.0 * bool(self._corpus),
            _Source.CORPUS_NEIGHBOUR: 0.5 * bool(self._corpus),
        }
        for source in weights if self._corpus else ():
            weights[source] *= (self._successes_by_source[source] + 1) / (self._attempts_by_source[source] + 2)
        if target_branch and not target_branch.op:  # mutation can replace an operator, but not reach another case
            weights[_Source.EXAMPLE] = 0
        if (target_branch and target_branch.key) in self._climb_states:
            weights[_Source.NEAREST_MISS] = sum(weights.values()) * (1 if target_branch or not self._corpus else 0.1)
        return self._random.choices(list(weights), list(weights.values()))[0]

    def _generate_candidate(self, source: _Source, target_branch: Branch | None) -> Candidate:
        key, random = target_branch and target_branch.key, self._random
        if source is _Source.NEAREST_MISS:
            spec = _drop_choices(self._climb_states[key][1], random, random.choice((0, 0, 0.1)))
        elif source in (_Source.CORPUS, _Source.CORPUS_NEIGHBOUR):
            recent = self._corpus[-1 - int(len(self._corpus) * random.random() ** 2)]
            if key and recent.seed_index is not None and random.random() < 0.7:
                source = _Source.GUIDED_PATTERN if self.space.example_matches else _Source.PATTERN
                return self._generate_candidate(source, target_branch)
            spec = _drop_choices(recent, random, random.choice((0.15, 0.3)) if source is _Source.CORPUS else 0.05)
        else:
            if (source, key) not in self._streams:
                generate = partial(self._generate_new_candidate, source, target_branch)
                self._streams[source, key] = iter_generated(generate, f"{self._seed} {len(self._streams)}")
            return next(self._streams[source, key])
        return self.space.generate(spec, self._sampler, target_branch)

    def _generate_new_candidate(self, source: _Source, target_branch: Branch | None, sampler: Sampler) -> Candidate:
        spec = ModelSpec()
        if source is _Source.EXAMPLE:
            spec = ModelSpec(seed_index=sampler("example", len(self.space.seed_graphs), None))
        elif source is _Source.GUIDED_PATTERN:
            spec = ModelSpec(match_index=sampler("example", len(self.space.example_matches), None))
        return self.space.generate(spec, sampler, target_branch)
