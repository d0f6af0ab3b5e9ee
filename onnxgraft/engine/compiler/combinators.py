"""Matcher combinators in continuation-passing style.

Each fragment tests one element of a pattern and then calls its continuation, so a later failure backtracks into the
earlier choices, and alternatives are never expanded combinatorially. A fragment that fails restores the frame.
"""

from collections.abc import Callable, Sequence

from onnxgraft.dsl import syntax as s
from onnxgraft.engine.compiler.expressions import Evaluate
from onnxgraft.engine.evaluation.context import CHOICES, CONTEXT, UNSET, Env
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

Continuation = Callable[[Env], bool]
MatcherFragment = Callable[[Continuation], Continuation]  # a compiled subpattern, not yet linked


def chain_fragments(fragments: Sequence[MatcherFragment]) -> MatcherFragment:
    def link_fragment(continuation: Continuation) -> Continuation:
        for fragment in reversed(fragments):
            continuation = fragment(continuation)
        return continuation

    return link_fragment


def make_guard(predicate: Callable[[Env], bool]) -> MatcherFragment:
    def link_fragment(continuation: Continuation) -> Continuation:
        def match_fragment(env: Env) -> bool:
            try:
                if not predicate(env):
                    return False
            except EVALUATION_ERRORS:
                return False
            return continuation(env)

        return match_fragment

    return link_fragment


def make_store(slot: int, evaluate: Evaluate) -> MatcherFragment:
    def link_fragment(continuation: Continuation) -> Continuation:
        def match_fragment(env: Env) -> bool:
            try:
                env[slot] = evaluate(env)
            except EVALUATION_ERRORS:
                return False
            if continuation(env):
                return True
            env[slot] = UNSET
            return False

        return match_fragment

    return link_fragment


def make_alternatives(options: Sequence[tuple[s.Syntax, MatcherFragment]]) -> MatcherFragment:
    def link_fragment(continuation: Continuation) -> Continuation:
        linked = [(choice, fragment(continuation)) for choice, fragment in options]

        def match_fragment(env: Env) -> bool:
            env[CONTEXT].count_steps()
            for choice, option in linked:
                env[CHOICES].append(choice)
                if option(env):
                    return True
                env[CHOICES].pop()
            return False

        return match_fragment

    return link_fragment


def make_if_bound(slot: int, compile_fragment: Callable[[int], MatcherFragment]) -> MatcherFragment:
    """Skip the fragment if `slot` is unbound, as in an absent optional node or another alternative."""
    fragment = compile_fragment(slot)

    def link_fragment(continuation: Continuation) -> Continuation:
        bound_matcher = fragment(continuation)
        return lambda env: continuation(env) if env[slot] is UNSET else bound_matcher(env)

    return link_fragment
