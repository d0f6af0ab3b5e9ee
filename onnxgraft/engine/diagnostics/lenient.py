"""Matches a rule's pattern whether or not its guards hold, and records the guards that fail."""

from functools import cached_property

from onnxgraft.dsl import syntax as s
from onnxgraft.engine.compiler.combinators import Continuation, MatcherFragment, chain_fragments
from onnxgraft.engine.compiler.compiled import CompiledRule, Match
from onnxgraft.engine.compiler.expressions import Scope
from onnxgraft.engine.compiler.matcher import Matcher
from onnxgraft.engine.compiler.rule_set import BoundRule
from onnxgraft.engine.evaluation.context import CHOICES, Env


class LenientRule(BoundRule):
    """A rule whose `let` and `where` lines do not end a match when they fail."""

    @cached_property
    def compiled(self) -> CompiledRule:
        return CompiledRule(self.rule, self._parameters, _LenientMatcher())


def list_failed_guards(match: Match) -> list[s.Syntax]:
    """Return the `let` lines and guard conjuncts that failed in `match`, which is a match of a `LenientRule`."""
    return [choice.guard for choice in match.choices if isinstance(choice, _FailedGuard)]


class _LenientMatcher(Matcher):
    """Records each failing guard conjunct among the match's choices, and continues matching."""

    def compile_statement(self, line: s.Let | s.Where, scope: Scope) -> MatcherFragment:
        if isinstance(line, s.Let):
            return _make_lenient(line, super().compile_statement(line, scope))
        guards = s.split_conjunction(line.condition)
        return chain_fragments(
            [_make_lenient(guard, Matcher.compile_statement(self, s.Where(guard), scope)) for guard in guards]
        )


class _FailedGuard(s.Syntax):
    def __init__(self, guard: s.Syntax) -> None:
        self.guard = guard


def _make_lenient(guard: s.Syntax, fragment: MatcherFragment) -> MatcherFragment:
    """Wrap the matcher `fragment` of `guard`, so that a failure is recorded and does not end the match."""
    is_satisfied, failure = fragment(lambda env: True), _FailedGuard(guard)

    def link_fragment(continuation: Continuation) -> Continuation:
        def match_guard(env: Env) -> bool:
            if is_satisfied(env):
                return continuation(env)
            env[CHOICES].append(failure)
            is_done = continuation(env)
            env[CHOICES].pop()
            return is_done

        return match_guard

    return link_fragment
