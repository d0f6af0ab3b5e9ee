"""Compiled rules and their matches."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import Step, has_constant_roots, plan_matching
from onnxgraft.engine.compiler.combinators import (
    MatcherFragment,
    chain_fragments,
    make_guard,
    make_if_bound,
    make_store,
)
from onnxgraft.engine.compiler.expressions import Evaluate, Frame, Scope, compile_expr
from onnxgraft.engine.compiler.matcher import Matcher, collect_let_names, get_operator_set
from onnxgraft.engine.compiler.search import (
    compile_consumer_search,
    get_search_depth,
    make_constant_search,
    make_node_search,
)
from onnxgraft.engine.evaluation.context import ACCEPT, ANCHOR, CHOICES, CONTEXT, MATCHED, UNSET, Context, Env
from onnxgraft.engine.evaluation.values import to_sequence
from onnxgraft.engine.rewriting.builder import Builder
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.undecidable import UndecidableError


class Match:
    """One match of a rule: a snapshot of the matcher's frame `env`, which stays valid after backtracking."""

    def __init__(self, compiled: CompiledRule, env: Env) -> None:
        self.compiled, self.rule = compiled, compiled.rule
        self.context: Context = env[CONTEXT]
        self.anchor: Node = env[ANCHOR]
        self.nodes: tuple[Node, ...] = tuple(dict.fromkeys(env[MATCHED]))  # the anchor first
        # The cases and alternatives taken; for an optional operator, its term or that of its first input.
        self.choices: tuple[s.Syntax, ...] = tuple(env[CHOICES])
        self._graph, self._step_count, self._env = self.context.graph, self.context.step_count, env.copy()
        self._env[MATCHED] = env[MATCHED].copy()

    @cached_property
    def bindings(self) -> dict[str, Any]:
        """The value of each bound variable, by name."""
        return self.compiled.get_bindings(self._env)

    @property
    def roots(self) -> list[Value]:
        """The used values that the rule replaces. Their names survive the replacement."""
        return self.compiled.list_roots(self._env)

    @property
    def nonempty_values(self) -> list[Value]:
        """The tensors that the rule's `nonempty` lines name."""
        lines = (line for line in self.rule.statements if isinstance(line, s.NonEmpty))
        operands = (self.bindings.get(name.id) for line in lines for name in line.names)
        values = (value for operand in operands for value in (operand if type(operand) is tuple else (operand,)))
        return [value for value in values if type(value) is Value]

    def build_replacements(self) -> list[tuple[Value, Value]]:
        """Return each root with its new value, built outside the graph. May raise `EVALUATION_ERRORS`."""
        self.context.graph, self.context.step_count = self._graph, self._step_count
        return self.compiled.build_replacements(self._env)


class CompiledRule:
    def __init__(self, rule: s.Rule, parameters: Mapping[str, Any], matcher: Matcher | None = None) -> None:
        self.rule = rule
        self._matcher = matcher or Matcher()
        self._scope = scope = Scope(Frame(), parameters, let_names=collect_let_names(rule.statements))
        anchor, *steps = plan_matching(rule)
        assert isinstance(anchor.line, s.Bind)
        self.has_sibling_roots = any(
            step.search_root or self._has_multiple_outputs(step.line) for step in (anchor, *steps)
        )
        self.has_constant_roots = has_constant_roots(rule)
        self.needs_nonempty_inputs = any(isinstance(line, s.NonEmpty) for line in rule.statements)
        fragments = [
            self._matcher.wrap_line(anchor, self._compile_anchor(anchor.line), scope),
            *(self._matcher.wrap_line(step, self._compile_step(step), scope) for step in steps),
            self._matcher.compile_guards(rule.statements, scope),
        ]
        self._match = chain_fragments(fragments)(lambda env: env[ACCEPT](self, env))
        self._unset_slots = [UNSET] * (scope.frame.slot_count - ANCHOR - 1)

    @cached_property
    def _results(self) -> list[tuple[int, Evaluate]]:
        """The slot and compiled replacement of each root. Lazy, because most rules never match."""
        scope = self._scope
        results = [(scope.get_slot(line.root.id), compile_expr(line.value, scope)) for line in self.rule.replacements]
        self._unset_slots = [UNSET] * (scope.frame.slot_count - ANCHOR - 1)
        return results

    def try_match(self, context: Context, node: Node, accept: Callable[[CompiledRule, Env], bool]) -> bool:
        """Call `accept` with each match anchored at `node`, until it returns true. Return whether it did."""
        assert node.graph
        context.graph, context.step_count, context.is_nonlocal = node.graph, 0, self.has_sibling_roots
        return self._match([context, [], [], accept, node, *self._unset_slots])

    def get_bindings(self, env: Env) -> dict[str, Any]:
        slots = ((name, slot) for name, slot in self._scope.slots.items() if slot < len(env) and name != "_")
        return {name: env[slot] for name, slot in slots if env[slot] is not UNSET}

    def list_roots(self, env: Env) -> list[Value]:
        """Return the used values that the rule replaces, for the complete match in `env`."""
        bound = (env[self._scope.get_slot(line.root.id)] for line in self.rule.replacements)
        roots = (value for root in bound for value in (root if type(root) is tuple else (root,)))
        return [value for value in roots if type(value) is Value and value.used]

    def build_replacements(self, env: Env) -> list[tuple[Value, Value]]:
        """Return each used root with its new value. Raises one of `EVALUATION_ERRORS` if a value cannot be built."""
        builder, results = Builder(env[CONTEXT], env[MATCHED]), self._results
        pairs: list[tuple[Value, Any]] = []
        env += [UNSET] * (self._scope.frame.slot_count - len(env))
        for slot, evaluate in results:
            root = env[slot]
            if type(root) is tuple:
                pairs += zip(root, to_sequence(evaluate(env)), strict=True)
            elif type(root) is Value and root.used:
                pairs.append((root, evaluate(env)))
        return [(old, builder.build_value(new, old.dtype)) for old, new in pairs if old.used]

    @staticmethod
    def _has_multiple_outputs(line: s.Bind | s.Declare) -> bool:
        return isinstance(line, s.Bind) and (len(line.targets) > 1 or isinstance(line.targets[0], s.Splat))

    def _compile_anchor(self, line: s.Bind) -> MatcherFragment:
        if not s.is_constant_line(line):
            return self._compile_line_at_node(line, ANCHOR)
        slot = self._scope.frame.allocate_slot()
        patterns = (self._matcher.compile_pattern(term, slot, self._scope) for term in (line.targets[0], line.term))
        return chain_fragments([make_constant_search(self.rule.name, slot), *patterns])

    def _compile_step(self, step: Step) -> MatcherFragment:
        scope, line = self._scope, step.line
        if isinstance(line, s.Declare):
            return make_if_bound(
                scope.get_slot(s.get_subject_names(line.typed)[0]),
                lambda slot: self._matcher.compile_type(line.typed, slot, scope),
            )
        names = [s.get_target_name(target).id for target in line.targets]
        if step.search_root and s.is_consumer_line(line):
            return compile_consumer_search(line, scope.get_slot(step.search_root), scope)
        if step.search_root is None and (s.is_consumer_line(line) or not self._has_multiple_outputs(line)):
            return make_if_bound(
                scope.get_slot(names[0]), lambda slot: self._matcher.compile_named(names, line.term, slot, scope)
            )
        node_slot = scope.frame.allocate_slot()
        starts = [scope.get_slot(name) for name in ([step.search_root] if step.search_root else names) if name != "_"]
        depth = get_search_depth(line.term) if step.search_root else 0
        return chain_fragments(
            [make_node_search(starts, depth, node_slot), self._compile_line_at_node(line, node_slot)]
        )

    def _compile_line_at_node(self, line: s.Bind, node_slot: int) -> MatcherFragment:
        scope, matcher = self._scope, self._matcher
        names = [s.get_target_name(target).id for target in line.targets]
        if not self._has_multiple_outputs(line):
            value_slot = scope.frame.allocate_slot()
            return chain_fragments(
                [
                    make_store(value_slot, lambda env: env[node_slot].outputs[0]),
                    matcher.compile_pattern(line.targets[0], value_slot, scope),
                    matcher.compile_named(names, line.term, value_slot, scope),
                ]
            )
        assert isinstance(line.term, s.Op)
        call, ops = matcher.allocate_call_slots(names, line.term, scope), get_operator_set(line.term)
        count = None if isinstance(line.targets[-1], s.Splat) else len(names)

        def get_outputs(env: Env) -> tuple[Value | None, ...]:
            node_outputs = env[node_slot].outputs
            if count is None:
                return tuple(node_outputs)
            if any(value_slot.used for value_slot in node_outputs[count:]):
                raise UndecidableError("an output that the pattern does not mention is used")
            return (*node_outputs[:count], *[None] * (count - len(node_outputs)))

        start = [make_guard(lambda env: env[node_slot].op in ops), make_store(call.node, lambda env: env[node_slot])]
        return chain_fragments(
            [*start, matcher.compile_list(line.targets, get_outputs, scope), *matcher.compile_call(call, scope)]
        )
