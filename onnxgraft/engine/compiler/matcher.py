"""Compiles patterns to the fragments of `combinators`."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import Step
from onnxgraft.dsl.vocabulary import COMMUTATIVE, RESERVED
from onnxgraft.engine.compiler import functions
from onnxgraft.engine.compiler.combinators import (
    Continuation,
    MatcherFragment,
    chain_fragments,
    make_alternatives,
    make_guard,
    make_store,
)
from onnxgraft.engine.compiler.expressions import CallSlots, Evaluate, Scope, compile_expr, compile_let
from onnxgraft.engine.evaluation import view
from onnxgraft.engine.evaluation.context import CONTEXT, LOCALITY_RADIUS, MATCHED, UNSET, Env
from onnxgraft.engine.evaluation.values import (
    FLOATING,
    RawAxes,
    are_identical,
    compare_operands,
    evaluate_condition,
    iter_partitions,
    to_sequence,
)
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPES
from onnxgraft.model.graph import Node, Value, get_base_op
from onnxgraft.model.tensor import Tensor

MAX_REPETITIONS = 256  # elements that one `[pattern for ...]` matches
_CHAIN_START = s.Name("...")  # stands for the first argument of a repetition
_APPROXIMATE_EPSILONS = 4  # matches within this many epsilons of relative error


class Matcher:
    """Compiles the elements of a rule. `subject` is the frame slot that will hold the operand to match."""

    def wrap_line(self, step: Step, fragment: MatcherFragment, scope: Scope) -> MatcherFragment:
        """A hook that lets subclasses wrap the `fragment` of each pattern line."""
        return fragment

    def compile_pattern(self, term: s.Expr, subject: int, scope: Scope) -> MatcherFragment:
        match term:
            case s.Name("_"):
                return chain_fragments(())
            case s.Name(name) if name not in RESERVED and name not in scope.let_names and name not in scope.parameters:
                return self.compile_variable(scope.get_slot(name), subject)
            case s.Const(name):
                return chain_fragments(
                    [
                        make_guard(lambda env: functions.is_const(env[subject])),
                        self.compile_pattern(name, subject, scope),
                    ]
                )
            case s.Label(name, inner):
                return chain_fragments(
                    [self.compile_pattern(name, subject, scope), self.compile_named([name.id], inner, subject, scope)]
                )
            case s.Op():
                return self.compile_named([], term, subject, scope)
            case s.Typed(inner):
                return chain_fragments(
                    [self.compile_pattern(inner, subject, scope), self.compile_type(term, subject, scope)]
                )
            case s.Alternatives(options):
                return make_alternatives([(option, self.compile_pattern(option, subject, scope)) for option in options])
            case s.Call(definition=s.Pattern() as definition):
                return self.compile_sub_pattern(term, definition, subject, scope)
            case s.Repeat():
                return self.compile_chain(term, subject, scope)
            case s.ListOf(items):
                return self.compile_list(items, lambda env: _get_elements(env[subject], items), scope)
            case s.Comprehension(_, names, sources, None) if [type(x) for x in sources] == [s.Name] * len(names):
                return self.compile_repetition(term, subject, scope)
        return self.compile_value_test(term, subject, scope)

    def compile_variable(self, slot: int, subject: int) -> MatcherFragment:
        def link_fragment(continuation: Continuation) -> Continuation:
            def match_fragment(env: Env) -> bool:
                operand, bound = env[subject], env[slot]
                if bound is not UNSET:
                    return (bound is operand or are_identical(bound, operand)) and continuation(env)
                if type(operand) is RawAxes or operand is view.UNKNOWN:
                    return False
                env[slot] = operand
                if continuation(env):
                    return True
                env[slot] = UNSET
                return False

            return match_fragment

        return link_fragment

    def compile_value_test(self, term: s.Expr, subject: int, scope: Scope) -> MatcherFragment:
        """Compile a test that `subject` equals the expression `term`; deferred if `term` reads variables."""
        expected, test = (
            compile_expr(term, scope),
            _is_close if isinstance(term, s.Unary) and term.operator == "~" else _is_equal,
        )
        if all(
            subterm.id in RESERVED or subterm.id in scope.parameters
            for subterm in s.walk_tree(term)
            if isinstance(subterm, s.Name)
        ):
            return make_guard(lambda env: test(env[subject], expected(env), env[MATCHED]))
        saved_slot = scope.frame.allocate_slot()
        scope.deferred_checks.append(
            lambda env: env[saved_slot] is UNSET or test(env[saved_slot], expected(env), env[MATCHED])
        )
        return make_store(saved_slot, lambda env: env[subject])

    def compile_type(self, typed: s.Typed, subject: int, scope: Scope) -> MatcherFragment:
        fragments = []
        match typed.dtype:
            case s.Name("scalar"):
                fragments.append(make_guard(lambda env: view.is_scalar(env[subject], env[MATCHED])))
            case s.Name(name) if name in DTYPES or name in DTYPE_CLASSES:
                allowed = DTYPE_CLASSES.get(name) or {DTYPES[name]}
                fragments.append(make_guard(lambda env: functions.get_dtype(env[subject]) in allowed))
            case s.Name() as variable:
                slot = scope.frame.allocate_slot()
                fragments += [
                    make_store(slot, lambda env: functions.get_dtype(env[subject])),
                    self.compile_pattern(variable, slot, scope),
                ]
        if typed.dims:
            fragments.append(self.compile_list(typed.dims.items, lambda env: functions.get_shape(env[subject]), scope))
        return chain_fragments(fragments)

    def compile_list(self, items: Sequence[s.Expr], elements: Evaluate, scope: Scope) -> MatcherFragment:
        sequence_slot, slots = scope.frame.allocate_slot(), [scope.frame.allocate_slot() for _ in items]
        return chain_fragments(
            [make_store(sequence_slot, elements), self.compile_elements(items, sequence_slot, slots, scope)]
        )

    def compile_elements(
        self, items: Sequence[s.Expr], sequence_slot: int, slots: list[int], scope: Scope
    ) -> MatcherFragment:
        """Match the tuple in `sequence_slot` against `items`, with each partition that their splats allow."""
        splat_flags = [isinstance(pattern, s.Splat) for pattern in items]
        inner = [pattern.items if isinstance(pattern, s.Splat) else pattern for pattern in items]
        fragments = chain_fragments(
            [self.compile_pattern(pattern, slot, scope) for pattern, slot in zip(inner, slots, strict=True)]
        )
        count, start, stop = len(items), min(slots, default=0), max(slots, default=-1) + 1

        def link_fragment(continuation: Continuation) -> Continuation:
            continuation = fragments(continuation)

            def match_exactly(env: Env) -> bool:
                if len(env[sequence_slot]) != count:
                    return False
                env[start:stop] = env[sequence_slot]
                return continuation(env)

            def match_with_splats(env: Env) -> bool:
                for partition in iter_partitions(env[sequence_slot], splat_flags):
                    env[start:stop] = partition
                    env[CONTEXT].count_steps()
                    if continuation(env):
                        return True
                return False

            return match_with_splats if any(splat_flags) else match_exactly

        return link_fragment

    def compile_repetition(self, term: s.Comprehension, subject: int, scope: Scope) -> MatcherFragment:
        """`[item for a, b in xs, ys]`: every element matches `item`, and each `a` is collected in `xs`."""
        scope.allocate_shared_slots(term)
        sequence_slot, rows, columns = (
            scope.frame.allocate_slot(),
            scope.frame.allocate_slot(),
            [scope.frame.allocate_slot() for _ in term.names],
        )
        element = scope.frame.allocate_slot()
        inner = scope.create_child(term.names)
        element_fragment = chain_fragments(
            [self.compile_pattern(term.item, element, inner), *map(make_guard, inner.deferred_checks)]
        )
        local_slots, stop = list(inner.slots.values()), scope.frame.slot_count
        collected = chain_fragments(
            [self.compile_pattern(*pair, scope) for pair in zip(term.sources, columns, strict=True)]
        )

        def link_fragment(continuation: Continuation) -> Continuation:
            finish = collected(continuation)

            def match_next_element(env: Env) -> bool:
                if len(env[rows]) < len(env[sequence_slot]):
                    env[element:stop] = [env[sequence_slot][len(env[rows])]] + [UNSET] * (stop - element - 1)
                    return match_element(env)
                for index, column in enumerate(columns):
                    env[column] = tuple(None if row[index] is UNSET else row[index] for row in env[rows])
                return finish(env)

            def record_element(env: Env) -> bool:
                saved = env[element:stop]
                env[rows].append([env[slot] for slot in local_slots])
                if match_next_element(env):
                    return True
                env[rows].pop()
                env[element:stop] = saved
                return False

            match_element = element_fragment(record_element)
            return match_next_element

        start = [make_store(sequence_slot, lambda env: to_sequence(env[subject])), make_store(rows, lambda env: [])]
        return chain_fragments(
            [*start, make_guard(lambda env: len(env[sequence_slot]) <= MAX_REPETITIONS), link_fragment]
        )

    def compile_chain(self, term: s.Repeat, subject: int, scope: Scope) -> MatcherFragment:
        """`call{min, max}(x)`. The pattern `x` is compiled once, and continues from each possible end of the chain."""
        start = scope.frame.allocate_slot()
        inner = replace(scope, slots={_CHAIN_START.id: start}, outer=scope)
        links = self.compile_pattern(s.expand_repeat(term, _CHAIN_START), subject, inner)
        return chain_fragments([links, self.compile_pattern(term.call.args[0], start, scope)])

    def compile_sub_pattern(self, call: s.Call, definition: s.Pattern, subject: int, scope: Scope) -> MatcherFragment:
        results = {name: scope.frame.allocate_slot() for name in definition.parameters}
        cases = []
        for case in definition.cases:
            inner = Scope(scope.frame, slots=dict(results), let_names=collect_let_names(case.statements))
            cases.append(
                (
                    case,
                    chain_fragments(
                        [self.compile_pattern(case.term, subject, inner), self.compile_guards(case.statements, inner)]
                    ),
                )
            )
        args = []
        for arg, result in zip(call.args, results.values(), strict=True):
            slot = scope.frame.allocate_slot()
            args += [make_store(slot, _make_slot_getter(result)), self.compile_pattern(arg, slot, scope)]
        return chain_fragments([make_alternatives(cases), *args])

    def compile_named(self, names: list[str], term: s.Expr, subject: int, scope: Scope) -> MatcherFragment:
        """Compile `term`, and let `has` and `with` refer to its node by any of `names`."""
        match term:
            case s.Typed(inner):
                return chain_fragments(
                    [self.compile_named(names, inner, subject, scope), self.compile_type(term, subject, scope)]
                )
            case s.Label(name, inner):
                return chain_fragments(
                    [
                        self.compile_pattern(name, subject, scope),
                        self.compile_named([*names, name.id], inner, subject, scope),
                    ]
                )
            case s.Op():
                return self.compile_first_output(names, term, subject, scope)
        return self.compile_pattern(term, subject, scope)

    def compile_first_output(self, names: list[str], term: s.Op, subject: int, scope: Scope) -> MatcherFragment:
        """Match the first output of a node of `term` whose other outputs are unused."""
        call, ops = self.allocate_call_slots(names, term, scope), get_operator_set(term)
        head, rest, node_slot = *self.compile_call(call, scope), call.node

        def link_present(continuation: Continuation) -> Continuation:
            enter = head(continuation)

            def match_fragment(env: Env) -> bool:
                value = env[subject]
                if type(value) is not Value or (node := value.producer) is None or node.op not in ops or value.index:
                    return False
                if len(node.outputs) > 1 and any(other.used for other in node.outputs[1:]):
                    env[CONTEXT].is_nonlocal = True
                    return False
                env[node_slot] = node
                if enter(env):
                    return True
                env[node_slot] = UNSET
                return False

            return match_fragment

        if not term.optional:
            return chain_fragments([link_present, rest])
        absent = make_store(call.args[0], lambda env: env[subject])
        return chain_fragments([make_alternatives([(term, link_present), (term.args[0], absent)]), rest])

    def allocate_call_slots(self, names: list[str], term: s.Op, scope: Scope) -> CallSlots:
        call = CallSlots(
            term,
            scope.frame.allocate_slot(),
            scope.frame.allocate_slot(),
            [scope.frame.allocate_slot() for _ in term.args],
        )
        scope.calls.update(dict.fromkeys(names, call))
        return call

    def compile_call(self, call: CallSlots, scope: Scope) -> tuple[MatcherFragment, MatcherFragment]:
        """Return the fragment for the node in `call.node`, and that for the first input of an optional operator."""
        term, operands, frame = call.term, scope.frame.allocate_slot(), scope.frame
        mentioned = frozenset(keyword.name for keyword in term.keywords)
        fragments = [self.compile_default_checks(call, mentioned)]
        for keyword in term.keywords:
            slot = frame.allocate_slot()
            fragments += [
                make_store(slot, _make_attribute_getter(call.node, keyword.name)),
                self.compile_pattern(keyword.value, slot, scope),
            ]
        if term.rest and term.rest.id != "_":
            slot = frame.allocate_slot()
            fragments += [
                make_store(slot, _make_rest_getter(call.node, mentioned)),
                self.compile_pattern(term.rest, slot, scope),
            ]
        args = [s.Name("_"), *term.args[1:]] if term.optional else term.args
        inputs = self.compile_elements(
            [s.Name("_") if isinstance(a, s.Default) else a for a in args], operands, call.args, scope
        )
        bypass = self.compile_pattern(term.args[0], call.args[0], scope) if term.optional else chain_fragments(())
        return chain_fragments([*fragments, _make_operand_orders(call, operands), inputs]), bypass

    def compile_default_checks(self, call: CallSlots, mentioned: frozenset[str]) -> MatcherFragment:
        """Require the inputs that `call` omits, and the attributes not in `mentioned`, to be at their defaults."""
        args, slot, open_attributes = call.term.args, call.node, call.term.rest is not None
        count = 2**31 if any(isinstance(arg, s.Splat) for arg in args) else len(args)
        skipped = [position for position, arg in enumerate(args) if isinstance(arg, s.Default)]

        def are_defaults(env: Env) -> bool:
            node, context = env[slot], env[CONTEXT]
            if node.graph is not context.graph:
                return False
            for name in () if open_attributes else node.attrs:
                if name not in mentioned and not view.is_default_attribute(node, name, context.get_signature(node.op)):
                    return False
            if not skipped and len(node.inputs) <= count:
                return True
            return all(
                view.is_default_input(node, index)
                for index in range(len(node.inputs))
                if index >= count or index in skipped
            )

        def link_fragment(continuation: Continuation) -> Continuation:
            checked = make_guard(are_defaults)(continuation)

            def match_fragment(env: Env) -> bool:
                node = env[slot]
                is_fully_specified = (open_attributes or node.attrs.keys() <= mentioned) and len(node.inputs) <= count
                return continuation(env) if is_fully_specified and node.graph is env[CONTEXT].graph else checked(env)

            return checked if skipped else match_fragment

        return link_fragment

    def compile_guards(self, statements: Sequence[s.Statement], scope: Scope) -> MatcherFragment:
        """Compile the `let` and `where` lines of `statements`, followed by the deferred checks of `scope`."""
        lines = [self.compile_statement(line, scope) for line in statements if isinstance(line, s.Let | s.Where)]
        return chain_fragments([*lines, *map(make_guard, scope.deferred_checks)])

    def compile_statement(self, line: s.Let | s.Where, scope: Scope) -> MatcherFragment:
        if isinstance(line, s.Where):
            condition = compile_expr(line.condition, scope)
            return make_guard(lambda env: evaluate_condition(condition(env)))
        slots, evaluate = compile_let(line, scope)
        if isinstance(line.targets[-1], s.Name) and len(slots) == 1:
            return make_store(slots[0], evaluate)
        sequence_slot = scope.frame.allocate_slot()
        return chain_fragments(
            [
                make_store(sequence_slot, evaluate),
                *(make_store(slot, _make_element_getter(sequence_slot, index)) for index, slot in enumerate(slots)),
            ]
        )


class _AnyOperator:
    def __contains__(self, op: object) -> bool:
        return isinstance(op, str) and op == get_base_op(op)  # a version-pinned node matches nothing


def get_operator_set(term: s.Op) -> Container[str]:
    return _AnyOperator() if term.names == s.ANY_OPERATOR else frozenset(term.names)


def collect_let_names(statements: Sequence[s.Statement]) -> frozenset[str]:
    lets = (line for line in statements if isinstance(line, s.Let))
    return frozenset(s.get_target_name(target).id for line in lets for target in line.targets) - {"_"}


def _make_operand_orders(call: CallSlots, operands: int) -> MatcherFragment:
    """Record the node of `call` as matched, and bind the slot `operands` to its inputs in each allowed order."""
    count, any_order, node_slot, swapped = len(call.term.args), call.term.any_order, call.node, call.swapped
    has_splat = any(isinstance(arg, s.Splat) for arg in call.term.args)

    def link_fragment(continuation: Continuation) -> Continuation:
        def match_fragment(env: Env) -> bool:
            node: Node = env[node_slot]
            inputs: Any = node.inputs
            if node.op in view.NORMALIZED_OPS or (len(inputs) != count and not has_splat):
                inputs = [view.get_operand(node, position) for position in range(len(inputs) if has_splat else count)]
            env[MATCHED].append(node)
            if len(env[MATCHED]) > LOCALITY_RADIUS:
                env[CONTEXT].is_nonlocal = True
            env[operands], env[swapped] = tuple(inputs), False
            if continuation(env):
                return True
            if (any_order or (len(inputs) == 2 and node.op in COMMUTATIVE)) and inputs[0] is not inputs[1]:
                env[CONTEXT].count_steps()
                env[operands], env[swapped] = (inputs[1], inputs[0], *inputs[2:]), True
                if continuation(env):
                    return True
            env[MATCHED].pop()
            return False

        return match_fragment

    return link_fragment


def _get_elements(operand: Any, patterns: Sequence[s.Expr]) -> tuple[Any, ...]:
    if type(operand) is RawAxes:
        return tuple(RawAxes((axis,)) for axis in operand[0])
    if (
        type(operand) is Value
        and operand.const
        and operand.const.size > Tensor.MAX_CACHED_ELEMENTS
        and operand.const.shape[0] > len(patterns)
    ):
        raise ValueError("weights are not read to be matched")
    return to_sequence(operand)


def _make_slot_getter(slot: int) -> Evaluate:
    return lambda env: None if env[slot] is UNSET else env[slot]


def _make_element_getter(slot: int, position: int) -> Evaluate:
    return lambda env: env[slot][position]


def _make_attribute_getter(slot: int, name: str) -> Evaluate:
    return lambda env: view.get_attribute(env[slot], name, env[CONTEXT].get_signature(env[slot].op))


def _make_rest_getter(slot: int, mentioned: frozenset[str]) -> Evaluate:
    return lambda env: view.get_other_attributes(env[slot], mentioned, env[CONTEXT].get_signature(env[slot].op))


def _is_equal(operand: Any, expected: Any, matched: list[Node]) -> bool:
    if type(operand) is Value and isinstance(expected, int | float):
        return (
            operand.const is not None
            and view.is_scalar(operand, matched)
            and compare_operands(operand, "==", expected) is True
        )
    return are_identical(operand, expected)


def _is_close(operand: Any, expected: Any, matched: list[Node]) -> bool:
    dtype = operand.dtype if type(operand) is Value else DTYPES["float"]
    if dtype not in FLOATING or not view.is_scalar(operand, matched):
        return False
    tolerance = _APPROXIMATE_EPSILONS * functions.IMPLEMENTATIONS["epsilon"](dtype)
    return bool(np.isclose(view.get_scalar(operand), view.get_scalar(expected), rtol=tolerance, atol=0))
