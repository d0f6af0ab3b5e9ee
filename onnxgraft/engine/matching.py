"""Searches a graph for the matches of a rule, and plans their replacements, without editing the graph."""

from collections.abc import Callable, Iterable, Iterator

from onnxgraft.dsl.source import RuleError
from onnxgraft.engine.compiler.compiled import CompiledRule, Match
from onnxgraft.engine.compiler.layout import is_nonempty
from onnxgraft.engine.compiler.rule_set import BoundRule
from onnxgraft.engine.evaluation.context import Context, Env
from onnxgraft.engine.evaluation.values import LimitExceededError
from onnxgraft.engine.rewriting.editor import list_nodes_topologically
from onnxgraft.engine.rewriting.nonempty import GuardedRewritePlan
from onnxgraft.engine.rewriting.plan import ConstantRewritePlan, RewritePlan, RewriteRejectedError
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.undecidable import EVALUATION_ERRORS


def iter_matches(
    context: Context,
    rule: BoundRule,
    nodes: Iterable[Node] | None = None,
    *,
    accept: Callable[[Match], bool] = lambda match: True,
    strict: bool = False,
) -> Iterator[Match]:
    """Yield, for each of `nodes`, the first match of `rule` anchored there that `accept` returns true for.

    `nodes` defaults to the whole model in topological order. The matcher backtracks when `accept` returns false. A node
    at which matching exceeds a limit is skipped, or raises `RuleError` if `strict` is set.
    """
    matches: list[Match] = []

    def record_match(compiled: CompiledRule, env: Env) -> bool:
        if is_accepted := accept(match := Match(compiled, env)):
            matches.append(match)
        return is_accepted

    for node in list_nodes_topologically(context.model) if nodes is None else nodes:
        try:
            if rule.can_anchor_at(node) and rule.compiled.try_match(context, node, record_match):
                yield matches.pop()
        except LimitExceededError as limit:
            if strict:
                raise RuleError(rule.rule.span, f"the pattern {limit}") from None


def plan_rewrite(match: Match) -> RewritePlan:
    """Build and check the replacement of `match`. Raises `RewriteRejectedError` if a check fails."""
    context = match.context
    try:
        pairs = match.build_replacements()
    except EVALUATION_ERRORS as failure:
        raise RewriteRejectedError(f"the replacement cannot be built: {failure}") from None
    plan = _create_plan(match, pairs)
    if context.checks_types:
        plan.check_types()
    if match.rule in context.rounding_rules:
        plan.check_rounding(context.sensitivity)
    return plan


def _create_plan(match: Match, pairs: list[tuple[Value, Value]]) -> RewritePlan:
    context, compiled = match.context, match.compiled
    if compiled.needs_nonempty_inputs:
        unproven = [value for value in dict.fromkeys(match.nonempty_values) if not is_nonempty(context, value)]
        if unproven:
            return GuardedRewritePlan(context, match.nodes, pairs, compiled.has_sibling_roots, unproven)
    if compiled.has_constant_roots:
        return ConstantRewritePlan(context, match.nodes, pairs)
    return RewritePlan(context, match.nodes, pairs, compiled.has_sibling_roots)


def can_rewrite(match: Match) -> bool:
    """Whether the engine would accept the replacement of `match`. True for a query, which has no replacement."""
    try:
        return not match.rule.replacements or bool(plan_rewrite(match))
    except RewriteRejectedError:
        return False
