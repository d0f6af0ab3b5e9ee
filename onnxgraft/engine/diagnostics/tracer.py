"""A matcher that records the closest partial match.

It skips the first pattern element that fails, and continues up to the second failure. A node where only one early
element fails therefore ranks above one where only a prefix matches.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import Step, is_variable
from onnxgraft.engine.compiler.combinators import Continuation, MatcherFragment, chain_fragments, make_store
from onnxgraft.engine.compiler.compiled import CompiledRule, Match
from onnxgraft.engine.compiler.expressions import CallSlots, Evaluate, Scope, compile_expr
from onnxgraft.engine.compiler.matcher import Matcher
from onnxgraft.engine.diagnostics import reasons
from onnxgraft.engine.diagnostics.formatting import collect_type_variables, format_binding, format_node, format_operand
from onnxgraft.engine.diagnostics.reasons import Diagnose, Reason
from onnxgraft.engine.evaluation.context import ANCHOR, CONTEXT, UNSET, Context, Env
from onnxgraft.engine.evaluation.values import LimitExceededError
from onnxgraft.engine.matching import plan_rewrite
from onnxgraft.engine.rewriting.plan import RewriteRejectedError
from onnxgraft.model.graph import Node
from onnxgraft.ops.undecidable import EVALUATION_ERRORS


@dataclass(frozen=True)
class Trace:
    """The closest partial match of a rule at `anchor`."""

    anchor: Node
    nodes: tuple[Node, ...]  # those that the pattern's operators matched
    reason: Reason
    at: Node  # the node being matched at the failure
    is_only_fault: bool  # whether the rest of the pattern matched
    nearness: tuple[int, ...]


class Tracer(Matcher):
    def __init__(self, rule: s.Rule, parameters: Mapping[str, Any], context: Context) -> None:
        self._rule, self._context = rule, context
        terms = s.walk_tree(rule, into_definitions=True)
        self._attribute_names = {id(term.value): term.name for term in terms if isinstance(term, s.Keyword)}
        self._type_variables = collect_type_variables(rule)
        self._compiled = CompiledRule(rule, parameters, self)

    def trace(self, node: Node) -> Trace | None:
        """Return the closest partial match at `node`, or None if the rule would fire there."""
        self._anchor = self._current = node
        self._entered: list[tuple[Node, s.Op]] = []
        self._passed_count = self._failure_count = 0
        self._suppressed_depth = -1  # at this many entered nodes, the enclosing group reports failures
        self._skipped_failure: tuple[Reason, Node] | None = None
        self._best: Trace | None = None
        try:
            if self._compiled.try_match(self._context, node, self._accept):
                return None
        except LimitExceededError as limit:
            self._best = self._best or Trace(node, (), self._make_rule_reason(f"it {limit}"), node, False, ())
        return self._best or Trace(node, (), self._make_rule_reason(format_node(node)), node, False, ())

    def _make_rule_reason(self, actual: str) -> Reason:
        return Reason("operator", self._rule.statements[0].span, "a match", actual)

    def _accept(self, compiled: CompiledRule, env: Env) -> bool:
        if self._skipped_failure:
            return self._record(*self._skipped_failure, is_only_fault=True)
        try:
            return not self._rule.replacements or bool(plan_rewrite(Match(compiled, env)))
        except RewriteRejectedError as rejection:
            at = rejection.node if rejection.node and rejection.node.graph else self._anchor
            self._passed_count += 1  # no failure was skipped
            self._record(reasons.explain_rejection(rejection, self._rule, self._entered), at, is_only_fault=True)
            self._passed_count -= 1
            return False

    def _record(self, reason: Reason, at: Node, is_only_fault: bool = False) -> bool:
        self._failure_count += 1
        nodes = tuple(dict.fromkeys(node for node, _ in self._entered))
        # For a commutative operator, prefer the operand order that compares a constant with a literal.
        is_detail = reason.kind != "operator" and (reason.kind != "value" or reason.found.startswith("constant"))
        nearness = len(nodes), is_only_fault, self._passed_count, is_detail
        if self._best is None or nearness > self._best.nearness:
            self._best = Trace(self._anchor, nodes, reason, at, is_only_fault, nearness)
        return False

    def _handle_failure(
        self, env: Env, diagnose_failure: Diagnose, continuation: Continuation, at: Node | None, is_guard: bool
    ) -> bool:
        if self._skipped_failure:  # guards may read variables that the skipped element binds
            return continuation(env) if is_guard else self._record(*self._skipped_failure)
        failure = diagnose_failure(env), at or self._current
        self._record(*failure)
        if self._entered:
            self._skipped_failure = failure
            continuation(env)
            self._skipped_failure = None
        return False

    def _with_diagnosis(
        self,
        fragment: MatcherFragment,
        diagnose_failure: Diagnose,
        *,
        group: bool = False,
        guard: bool = False,
        at: int | None = None,
    ) -> MatcherFragment:
        """Report `diagnose` if `fragment` fails and neither a nested nor a later element has reported a failure.

        A `group` reports for its members while none of them has matched a node, as in "expected Add or Sub".
        """

        def link_fragment(continuation: Continuation) -> Continuation:
            outer: list[int] = []

            def run_continuation(env: Env) -> bool:
                inner, self._suppressed_depth = self._suppressed_depth, outer[-1]
                self._passed_count += 1
                matched = continuation(env)
                self._passed_count, self._suppressed_depth = self._passed_count - 1, inner
                return matched

            match = fragment(run_continuation)

            def match_traced(env: Env) -> bool:
                events = self._failure_count
                outer.append(self._suppressed_depth)
                if group:
                    self._suppressed_depth = len(self._entered)
                matched = match(env)
                self._suppressed_depth = outer.pop()
                if (
                    matched
                    or self._failure_count != events
                    or (self._suppressed_depth == len(self._entered) and not guard)
                ):
                    return matched
                return self._handle_failure(env, diagnose_failure, continuation, None if at is None else env[at], guard)

            return match_traced

        return link_fragment

    def _compile_binding_listing(self, terms: Iterable[s.Expr | None], scope: Scope) -> Callable[[Env], str]:
        """Return a function that lists the current bindings of the variables in `terms`."""
        subterms = (subterm for term in terms if term for subterm in s.walk_tree(term))
        names = {subterm.id: compile_expr(subterm, scope) for subterm in subterms if is_variable(subterm)}

        def list_bindings(env: Env) -> str:
            known = ((name, operand) for name, evaluate in names.items() if (operand := evaluate(env)) is not None)
            texts = [f"{name} = {format_binding(operand, name in self._type_variables)}" for name, operand in known]
            return f", where {', '.join(texts)}" if texts else ""

        return list_bindings

    def _compile_mismatch_diagnosis(self, term: s.Expr, subject: int, scope: Scope) -> Diagnose:
        has_nodes = any(isinstance(subterm, s.Op) for subterm in s.walk_tree(term, into_definitions=True))
        bound = self._compile_binding_listing([] if has_nodes else [term], scope)
        return lambda env: reasons.explain_mismatch(term, env[subject], self._attribute_names.get(id(term)), bound(env))

    def wrap_line(self, step: Step, fragment: MatcherFragment, scope: Scope) -> MatcherFragment:
        if not isinstance(line := step.line, s.Bind):
            return fragment
        names = [step.search_root] if step.search_root else [s.get_target_name(target).id for target in line.targets]
        slots = [scope.get_slot(name) for name in names if name != "_"]

        def diagnose_failure(env: Env) -> Reason:
            start = next((env[slot] for slot in slots if env[slot] is not UNSET), env[ANCHOR].outputs[0])
            return reasons.explain_missing_line(line, start, step.search_root is not None)

        return self._with_diagnosis(fragment, diagnose_failure, group=step.search_root is not None)

    def compile_pattern(self, term: s.Expr, subject: int, scope: Scope) -> MatcherFragment:
        fragment = super().compile_pattern(term, subject, scope)
        if isinstance(term, s.Op | s.Label | s.Typed):  # their elements are diagnosed separately
            return fragment
        group = isinstance(term, s.Alternatives | s.ListOf | s.Call | s.Repeat)
        return self._with_diagnosis(fragment, self._compile_mismatch_diagnosis(term, subject, scope), group=group)

    def compile_first_output(self, names: list[str], term: s.Op, subject: int, scope: Scope) -> MatcherFragment:
        fragment = super().compile_first_output(names, term, subject, scope)
        if term.optional:
            return self._with_diagnosis(fragment, self._compile_mismatch_diagnosis(term, subject, scope), group=True)
        return self._with_diagnosis(fragment, lambda env: reasons.explain_operator(term, env[subject]))

    def compile_type(self, typed: s.Typed, subject: int, scope: Scope) -> MatcherFragment:
        fragment, bound = (
            super().compile_type(typed, subject, scope),
            self._compile_binding_listing([typed.dtype, typed.dims], scope),
        )
        return self._with_diagnosis(
            fragment, lambda env: reasons.explain_type(typed, env[subject], bound(env)), group=True
        )

    def compile_list(self, items: Sequence[s.Expr], elements: Evaluate, scope: Scope) -> MatcherFragment:
        def diagnose_failure(env: Env) -> Reason:
            span, expected = items[0].span._replace(end=items[-1].span.end), f"{len(items)} output(s)"
            try:
                return Reason("outputs", span, expected, format_operand(elements(env)))
            except EVALUATION_ERRORS as failure:
                return Reason("outputs", span, expected, str(failure), "Add '*_' for the others.")

        # Any list other than a line's outputs is inside a group, which reports the failure.
        return self._with_diagnosis(super().compile_list(items, elements, scope), diagnose_failure)

    def compile_call(self, call: CallSlots, scope: Scope) -> tuple[MatcherFragment, MatcherFragment]:
        outer = scope.frame.allocate_slot()

        def enter_node(continuation: Continuation) -> Continuation:
            def match_fragment(env: Env) -> bool:
                self._entered.append((env[call.node], call.term))
                env[outer], self._current = self._current, env[call.node]
                matched = continuation(env)
                self._entered.pop()
                self._current = env[outer]
                return matched

            return match_fragment

        def restore_node(continuation: Continuation) -> Continuation:
            def match_fragment(env: Env) -> bool:
                inner, self._current = self._current, env[outer]
                matched = continuation(env)
                self._current = inner
                return matched

            return match_fragment

        head, bypass = super().compile_call(call, scope)
        return chain_fragments([enter_node, head, restore_node]), bypass

    def compile_default_checks(self, call: CallSlots, mentioned: frozenset[str]) -> MatcherFragment:
        fragment = super().compile_default_checks(call, mentioned)
        return self._with_diagnosis(
            fragment, lambda env: reasons.explain_non_default(call.term, env[call.node], env[CONTEXT])
        )

    def compile_value_test(self, term: s.Expr, subject: int, scope: Scope) -> MatcherFragment:
        deferred_count = len(scope.deferred_checks)
        fragment = super().compile_value_test(term, subject, scope)
        if len(scope.deferred_checks) == deferred_count:
            return fragment
        saved_slot = scope.frame.allocate_slot()
        scope.deferred_checks[-1] = partial(
            self._run_deferred_check,
            scope.deferred_checks[-1],
            self._compile_mismatch_diagnosis(term, saved_slot, scope),
        )
        return chain_fragments([make_store(saved_slot, lambda env: env[subject]), fragment])

    def _run_deferred_check(self, predicate: Continuation, diagnose_failure: Diagnose, env: Env) -> bool:
        with suppress(*EVALUATION_ERRORS):
            if predicate(env):
                return True
        return bool(self._skipped_failure) or self._record(diagnose_failure(env), self._anchor, is_only_fault=True)

    def compile_statement(self, line: s.Let | s.Where, scope: Scope) -> MatcherFragment:
        if isinstance(line, s.Where):
            diagnose_failure = reasons.compile_guard_diagnosis(line.condition, scope, self._type_variables)
        else:
            diagnose_failure = reasons.compile_let_diagnosis(line, scope, self._type_variables)
        return self._with_diagnosis(super().compile_statement(line, scope), diagnose_failure, guard=True, at=ANCHOR)
