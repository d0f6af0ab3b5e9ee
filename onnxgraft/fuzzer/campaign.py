"""The complete test of one rule: its examples, generated models, branch coverage, mutants and shrinking."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from random import Random

from onnxgraft.dsl import syntax as s
from onnxgraft.fuzzer.counterexample import Counterexample
from onnxgraft.fuzzer.generation.choices import Choices, sample_simplest
from onnxgraft.fuzzer.generation.model_builder import GeneratedModel
from onnxgraft.fuzzer.oracle.differential import Oracle, Verdict
from onnxgraft.fuzzer.oracle.tracing import SessionFactory
from onnxgraft.fuzzer.rule_runner import RewriteAttempt
from onnxgraft.fuzzer.rule_under_test import Branch, BranchKey, RuleUnderTest
from onnxgraft.fuzzer.search import GraphSearch
from onnxgraft.fuzzer.search_space import Candidate, ModelSpec, SearchSpace
from onnxgraft.fuzzer.strategies import shrink_choices
from onnxgraft.model.graph import Value

DEFAULT_EXAMPLE_COUNT = 200
FIRST_MATCH_ATTEMPTS = 1500
MEAN_ATTEMPTS_PER_EXAMPLE = 8
_MIN_INITIAL_EXAMPLES = 16  # before the search for uncovered branches
_REQUIRED_BRANCH_ATTEMPTS = 1200
_QUICK_BRANCH_ATTEMPTS = 25
_RARE_BRANCH_PROBABILITY = 0.6
_NON_CONVERGENCE_NOTE = "applied alone, it keeps firing on its own result"


@dataclass
class CampaignResult:
    example_count: int = 0  # the models on which the rule fired and was checked
    counterexample: Counterexample | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class _CounterexampleFound(Exception):
    pass


class Campaign:
    def __init__(self, tested_rule: RuleUnderTest, session_factory: SessionFactory, seed: int) -> None:
        self.tested_rule, self.seed = tested_rule, seed
        self.space = SearchSpace(tested_rule, session_factory)
        self.search = GraphSearch(self.space, self._check_candidate, f"{seed} {tested_rule.rule.name}")
        self.oracle = Oracle(self.space.runner, session_factory)
        self.result = CampaignResult()
        self._random = Random(seed)
        self._covered: set[BranchKey] = set()
        self._skip_reasons: Counter[str] = Counter()
        self._failure: tuple[ModelSpec, int] | None = None  # with the seed of its input data
        self._empty_failure: tuple[Counterexample, tuple[ModelSpec, int] | None] | None = None  # the first
        self._nonempty_names: list[str] = []  # variables, of which one is empty in each such failure
        self._stops_at_empty_failure = False
        self._attempt_budget = 0
        self._peer_campaigns: dict[RuleUnderTest, Campaign] = {}  # of rules that share a sub-pattern with this one

    def run(self, example_count: int, is_verdict_only: bool = False) -> CampaignResult:
        """Test the rule on `example_count` models. `is_verdict_only` skips shrinking and the long searches."""
        result, capability = self.result, self.tested_rule.capability
        if capability.numerics == "lossy" and not capability.bound:
            result.problems.append(f"the lossy capability '{capability.flag}' has no bound to compare results with")
            return result
        self._stops_at_empty_failure = is_verdict_only
        if ops := self.tested_rule.bodiless_operators:
            self._check_examples()
            result.notes.append(f"its results were not compared, since {', '.join(ops)} has no body")
            return result
        with suppress(_CounterexampleFound):
            self._check_examples()
            if self.search.find_match(None, FIRST_MATCH_ATTEMPTS // (5 if is_verdict_only else 1)):
                initial_count = min(example_count, max(_MIN_INITIAL_EXAMPLES, example_count // 2))
                self._explore(initial_count, rare_probability=0)
                self._cover_branches(example_count, is_verdict_only)
                self._explore(example_count - initial_count, _RARE_BRANCH_PROBABILITY)
                self.search.check_mutants(min(example_count, DEFAULT_EXAMPLE_COUNT))
            elif not result.example_count:
                result.problems.append(f"it never fired{self._explain_miss(None)}")
            else:
                result.notes.append(f"it fired only on its own examples{self._explain_miss(None)}")
                self._cover_branches(example_count, is_verdict_only)
        is_empty_only = not result.counterexample and self._empty_failure is not None
        if is_empty_only and self._empty_failure:
            result.counterexample, self._failure = self._empty_failure
        if self._failure and not is_verdict_only:
            self._shrink_failure(*self._failure, is_empty_only)
        if result.counterexample:
            result.problems.append(result.counterexample.problem)
        if is_empty_only:
            names = ", ".join(self._nonempty_names) or "INPUT"
            result.problems.append(f"it was wrong only on empty tensors; add the line 'nonempty {names}', or a guard")
        return result

    def replay(self, model: GeneratedModel) -> CampaignResult:
        """Test the rule on `model` only."""
        attempt = self.space.runner.apply(model)
        if not attempt.rewritten:
            return CampaignResult(notes=["it does not fire on this graph"])
        verdict = self.oracle.check(model, attempt, 0)
        if verdict.counterexample:
            return CampaignResult(1, verdict.counterexample, [verdict.counterexample.problem])
        if not verdict.is_checked:
            return CampaignResult(problems=[f"the graph cannot be checked: {verdict.skip_reason}"])
        return CampaignResult(1)

    def _check_examples(self) -> None:
        """Check the rule's `matches` and `misses` lines."""
        for line, model in zip(self.tested_rule.rule.examples, self.space.examples, strict=True):
            attempt, example = self.space.runner.apply(model), f"the example at {line.span.location}"
            if line.matches and not attempt.rewritten:
                model, attempt = self._find_matching_target(model) or (model, attempt)
            if line.matches and not attempt.rewritten:
                self.result.problems.append(f"it does not fire on {example}{attempt.describe_miss()}")
            elif attempt.rewritten and not line.matches:
                self.result.problems.append(f"it fires on {example}")
            if attempt.rewritten and not self.tested_rule.bodiless_operators:
                verdict = self.oracle.check(model, attempt, 0)
                self._record_verdict(verdict, attempt)
                if not verdict.is_checked:
                    self.result.notes.append(
                        f"{example} cannot be checked: {verdict.skip_reason or 'no result is finite'}"
                    )

    def _find_matching_target(self, model: GeneratedModel) -> tuple[GeneratedModel, RewriteAttempt] | None:
        """Find target restrictions under which the rule fires on `model`, as a workaround's example needs."""
        for settings in self.space.iter_settings(model.settings, Random(self.seed)):
            if (attempt := self.space.runner.apply(restricted := replace(model, settings=settings))).rewritten:
                return restricted, attempt
        return None

    def _record_verdict(self, verdict: Verdict, attempt: RewriteAttempt) -> None:
        """Add `verdict` to the result. Raise `_CounterexampleFound` if it has a counterexample.

        One with an empty tensor is only recorded, and the search goes on for one without.
        """
        if verdict.is_checked:
            self.result.example_count += 1
            self._covered |= attempt.branches
            if attempt.is_divergent and _NON_CONVERGENCE_NOTE not in self.result.notes:
                self.result.notes.append(_NON_CONVERGENCE_NOTE)
        elif verdict.skip_reason:
            self._skip_reasons[verdict.skip_reason] += 1
        if verdict.counterexample and verdict.empty_tensors and not self._stops_at_empty_failure:
            self._empty_failure = self._empty_failure or (verdict.counterexample, self._failure)
            self._record_empty_variables(verdict.empty_tensors, attempt)
        elif verdict.counterexample:
            self.result.counterexample = verdict.counterexample
            raise _CounterexampleFound

    def _record_empty_variables(self, empty_tensors: tuple[str, ...], attempt: RewriteAttempt) -> None:
        """Extend `_nonempty_names` so that it has a variable of `attempt` that is one of `empty_tensors`."""
        values = ((name, value) for name, value in attempt.bindings.items() if type(value) is Value)
        names = [name for name, value in values if value.name in empty_tensors and not value.producer]
        if not set(names) & set(self._nonempty_names):
            self._nonempty_names += names[:1]

    def _check_candidate(self, candidate: Candidate, attempt: RewriteAttempt, data_seed: int) -> bool:
        assert candidate.model
        verdict = self.oracle.check(candidate.model, attempt, data_seed)
        self._failure = (candidate.spec, data_seed) if verdict.counterexample else None
        self._record_verdict(verdict, attempt)
        return verdict.is_checked

    def _explore(self, example_count: int, rare_probability: float) -> None:
        """Search for `example_count` matches, each in a rarely covered branch with `rare_probability`.

        The attempts are budgeted, so a rule that seldom fires gets fewer examples and not a longer test.
        """
        for _ in range(example_count):
            self._attempt_budget += MEAN_ATTEMPTS_PER_EXAMPLE
            attempts_before = self.search.attempt_count
            if self._random.random() < rare_probability:
                self.search.find_rare_match(self._attempt_budget)
            else:
                self.search.find_match(None, self._attempt_budget)
            self._attempt_budget -= self.search.attempt_count - attempts_before

    def _cover_branches(self, optional_budget: int, is_verdict_only: bool) -> None:
        """Search for each uncovered branch. The branches that are not required share `optional_budget` attempts."""
        branches, uncovered = self.tested_rule.branches, []
        for branch in self._random.sample(branches, len(branches)):
            if branch.key in self._covered:
                continue
            if branch.op and not self.tested_rule.runtime.supports(branch.op):
                self.result.notes.append(f"{branch} is untested, since onnxruntime cannot run it here")
                continue
            attempts_before, max_attempts = self.search.attempt_count, _QUICK_BRANCH_ATTEMPTS
            if not self._is_required(branch):
                max_attempts = min(max_attempts, optional_budget)
            if not self.search.find_match(branch, max_attempts):
                if is_verdict_only or not self._is_required(branch):
                    uncovered.append(branch)
                elif not self._cover_required_branch(branch):
                    self.result.problems.append(f"{branch} never fired{self._explain_miss(branch)}")
            optional_budget -= 0 if self._is_required(branch) else self.search.attempt_count - attempts_before
        if ops := sorted({branch.op for branch in uncovered if branch.op and branch.key not in self._covered}):
            self.result.notes.append(f"it did not fire with {', '.join(ops)}")

    def _is_required(self, branch: Branch) -> bool:
        """Return whether the test fails if `branch` never fires.

        A member of a named operator set is optional, and so is an operator that a guard excludes by name. The branches
        of a shared sub-pattern are required only in the first rule that uses it.
        """
        if branch.owner and branch.owner not in self.tested_rule.owned_patterns:
            return False
        if not branch.op:
            return True
        miss = self.search.nearest_misses.get(branch.key, RewriteAttempt())
        terms = (term for guard in miss.failed_guards for term in s.walk_tree(guard, into_definitions=True))
        is_excluded = any(isinstance(term, s.Call) and term.name in ("op", "supports") for term in terms)
        return branch.is_named_inline and not is_excluded

    def _cover_required_branch(self, branch: Branch) -> bool:
        """Search longer for `branch`, in every rule that shares it, and return whether it fired in one of them."""
        targets = [(self, branch)]
        for rule in self.tested_rule.owned_patterns.get(branch.owner, ()):
            peer = self._peer_campaigns.get(rule) or Campaign(rule, self.oracle.session_factory, self.seed)
            self._peer_campaigns[rule] = peer
            targets += [(peer, shared) for shared in rule.branches if shared.source_key == branch.source_key][:1]
        budgets = [2 * _QUICK_BRANCH_ATTEMPTS]
        if not self.result.problems:  # a rule that has already failed does not need the long search
            budgets.append(max(_REQUIRED_BRANCH_ATTEMPTS // len(targets), 4 * _QUICK_BRANCH_ATTEMPTS))
        for max_attempts in budgets:
            for campaign, target_branch in targets:
                try:
                    if campaign.search.find_match(target_branch, max_attempts):
                        return True
                except _CounterexampleFound:
                    if campaign is self:
                        raise
                    return True  # the other rule's own test reports its defects
        return False

    def _explain_miss(self, branch: Branch | None) -> str:
        """Return a message suffix that says why `branch`, or the whole rule if it is None, never fired."""
        miss = self.search.nearest_misses.get(branch and branch.key)
        if self._skip_reasons and (miss is None or not self.result.example_count):
            return f" on a graph that runs: {self._skip_reasons.most_common(1)[0][0]}"
        return miss.describe_miss() if miss else "; an earlier case may shadow it"

    def _shrink_failure(self, spec: ModelSpec, data_seed: int, allows_empty: bool) -> None:
        """Replace the counterexample with that of the simplest reduction of `spec` that fails on `data_seed`."""

        def find_counterexample(choices: Choices) -> Counterexample | None:
            candidate = self.space.generate(replace(spec, choices=choices), sample_simplest)
            attempt = self.space.apply_rule(candidate)
            if not candidate.model or not attempt.rewritten:
                return None
            verdict = self.oracle.check(candidate.model, attempt, data_seed)
            return verdict.counterexample if allows_empty or not verdict.empty_tensors else None

        simplest = shrink_choices(spec.choices, lambda choices: find_counterexample(choices) is not None)
        self.result.counterexample = find_counterexample(simplest) or self.result.counterexample
