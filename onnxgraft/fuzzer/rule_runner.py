"""Applies one rule with the real engine and, if it does not fire, measures the distance to a match."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import onnx

from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.dsl import syntax as s
from onnxgraft.engine import (
    Context,
    Match,
    RewritePlan,
    Rewriter,
    RewriteRejectedError,
    RuleSet,
    canonicalize,
    create_rewriter,
    finalize_model,
    iter_matches,
    plan_rewrite,
)
from onnxgraft.engine.diagnostics import LenientRule, list_failed_guards
from onnxgraft.fuzzer.calibration import Calibration
from onnxgraft.fuzzer.generation.model_builder import GeneratedModel, encode_model
from onnxgraft.fuzzer.oracle.tracing import SessionFactory
from onnxgraft.fuzzer.rule_under_test import BranchKey, RuleUnderTest
from onnxgraft.model.graph import Model
from onnxgraft.model.io.decode import decode_model
from onnxgraft.precision.recipes import is_new_site, is_recipe

_MAX_REWRITES = 24  # on one small graph; a rule that exceeds it is considered divergent
_MAX_PARTIAL_MATCHES = 12
NO_MATCH_DISTANCE = 20  # of a graph that lacks the pattern's structure


@dataclass
class RewriteAttempt:
    rewritten: Model | None = None  # set if the rule fired; `rewriter.finish` has not been called yet
    branches: frozenset[BranchKey] = frozenset()  # those that the matches took
    distance: float = 0  # from firing
    failed_guards: list[s.Syntax] = field(default_factory=list)
    rejection_reason: str = ""  # why the engine rejected a complete match
    is_divergent: bool = False
    bindings: dict[str, Any] = field(default_factory=dict)  # of the first match
    rewriter: Rewriter | None = None

    def describe_miss(self) -> str:
        """Return a message suffix that says why the rule did not fire, or "" if that is unknown."""
        if self.failed_guards:
            return f"; at best, `{' '.join(self.failed_guards[0].span.text.split())}` fails"
        if self.rejection_reason:
            return f"; at best, {self.rejection_reason}"
        return "; the pattern does not match" if self.distance >= NO_MATCH_DISTANCE else ""


class _RewriteLimitReached(Exception):
    pass


class RuleRunner:
    """With `session_factory`, a rule that reads statistics gets those of each model's own inputs."""

    def __init__(self, tested_rule: RuleUnderTest, session_factory: SessionFactory | None = None) -> None:
        self.tested_rule, self._session_factory = tested_rule, session_factory
        self.rule_set = RuleSet(tested_rule.operators)
        self._operator_branches = [branch for branch in tested_rule.branches if branch.op]
        self._compile_lenient = cache(lambda parameters: LenientRule(tested_rule.rule, dict(parameters)))

    def apply(self, example: GeneratedModel, target_key: BranchKey | None = None) -> RewriteAttempt:
        """Rewrite `example`. If the rule does not fire, return its nearest match, preferably through `target_key`."""
        capability, model, attempt = self.tested_rule.capability, decode_model(example.model), RewriteAttempt()
        parameters, target = example.settings.parameters, example.settings.make_target(self.tested_rule.runtime)
        matches: list[frozenset[BranchKey]] = []

        def record_match(match: Match, plan: RewritePlan) -> None:
            if len(matches) == _MAX_REWRITES:
                raise _RewriteLimitReached
            matches.append(self._get_branches(match))
            attempt.bindings = attempt.bindings or match.bindings

        enabled = [EnabledCapability(capability, parameters)]
        rewriter = create_rewriter(model, enabled, target, self.rule_set, observer=record_match, check_types=False)
        rewriter.context.inlines_custom_operators = True
        if is_recipe(capability):
            rewriter.set_predicate(is_new_site)
        if self._session_factory and self.tested_rule.reads_statistics:
            calibration = Calibration(example, partial(self.expand_internal_operators, example), self._session_factory)
            rewriter.context.read_statistic = calibration.read_statistic
        try:
            rewriter.run_rules(capability.phases[0])
        except _RewriteLimitReached:
            attempt.is_divergent = True
        if not matches:
            return self._find_nearest_match(
                rewriter.context, self._compile_lenient(tuple(parameters.items())), target_key
            )
        attempt.rewritten, attempt.rewriter, attempt.branches = model, rewriter, frozenset().union(*matches)
        return attempt

    def expand_internal_operators(self, example: GeneratedModel) -> onnx.ModelProto:
        """Return the model of `example` in a form that a runtime accepts."""
        has_custom_operators = any(operator.is_custom for operator in self.tested_rule.operators.values())
        if not has_custom_operators and all(opset.domain != s.INTERNAL_DOMAIN for opset in example.model.opset_import):
            return example.model
        context = canonicalize(decode_model(example.model), self.tested_rule.runtime, self.rule_set.internal_operators)
        context.inlines_custom_operators = True
        return encode_model(finalize_model(context))

    def _get_branches(self, match: Match) -> frozenset[BranchKey]:
        ops = {node.op for node in match.nodes}
        operator_keys = (branch.key for branch in self._operator_branches if branch.op in ops)
        return frozenset([*((id(choice), "") for choice in match.choices), *operator_keys])

    def _find_nearest_match(self, context: Context, rule: LenientRule, target_key: BranchKey | None) -> RewriteAttempt:
        misses: list[RewriteAttempt] = []

        def record_miss(match: Match) -> bool:
            failed_guards = list_failed_guards(match)
            miss = RewriteAttempt(None, self._get_branches(match), 0.5 + len(failed_guards), failed_guards)
            misses.append(miss)
            try:
                failed_guards or plan_rewrite(match)
            except RewriteRejectedError as error:
                miss.rejection_reason = str(error)
            return len(misses) >= _MAX_PARTIAL_MATCHES

        next(iter_matches(context, rule, reversed(list(context.model.iter_nodes())), accept=record_miss), None)
        nearest = min(misses, key=lambda miss: (target_key not in miss.branches, miss.distance), default=None)
        return nearest or RewriteAttempt(distance=NO_MATCH_DISTANCE)
