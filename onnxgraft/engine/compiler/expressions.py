"""Compiles expressions to closures over a rule's frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.operators import OUTPUT_COUNT
from onnxgraft.dsl.vocabulary import CONSTANTS, FUNCTIONS
from onnxgraft.engine.compiler.functions import IMPLEMENTATIONS
from onnxgraft.engine.evaluation.context import ANCHOR, CONTEXT, MATCHED, UNSET, Context, Env
from onnxgraft.engine.evaluation.values import (
    ARITHMETIC,
    LimitExceededError,
    check_list_length,
    combine_conjunction,
    compare_operands,
    evaluate_condition,
    from_array,
    iter_partitions,
    require_decided,
    to_sequence,
    unwrap_constant,
)
from onnxgraft.engine.rewriting.builder import Builder
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.undecidable import EVALUATION_ERRORS, ExplicitFailureError, UndecidableError

Evaluate = Callable[[Env], Any]

_ITEMS_PER_STEP, _ELEMENTS_PER_STEP = 32, 2048  # of lists, and of tensors
MAX_CARRIED_DEPTH = 32  # of the lists that a fold carries


class CallSlots(NamedTuple):
    """The frame slots for one operator call of a pattern."""

    term: s.Op
    node: int
    swapped: int
    args: list[int]


class Frame:
    """Allocates the slots of one compiled rule."""

    def __init__(self) -> None:
        self.slot_count = ANCHOR + 1

    def allocate_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1


@dataclass
class Scope:
    """Maps the variables of one rule, case or function call to slots. Each use of a sub-pattern has its own."""

    frame: Frame
    parameters: Mapping[str, Any] = field(default_factory=dict)  # a capability's parameters
    slots: dict[str, int] = field(default_factory=dict)
    outer: Scope | None = None  # for a comprehension, the enclosing scope
    let_names: frozenset[str] = frozenset()  # the variables that `let` lines define
    calls: dict[str, CallSlots] = field(default_factory=dict)
    deferred_checks: list[Callable[[Env], bool]] = field(default_factory=list)  # tests that read later variables

    def get_slot(self, name: str) -> int:
        if name not in self.slots:
            if self.outer:
                return self.outer.get_slot(name)
            self.slots[name] = self.frame.allocate_slot()
        return self.slots[name]

    def allocate_shared_slots(self, term: s.Comprehension) -> None:
        """Allocate the variables that the elements of the pattern `term` share, so that its own are contiguous."""
        for subterm in s.walk_tree(term.item):
            if isinstance(subterm, s.Name) and subterm.id not in term.names:
                self.get_slot(subterm.id)

    def create_child(self, names: Sequence[str]) -> Scope:
        local_slots = {name: self.frame.allocate_slot() for name in names}
        parameters = {name: value for name, value in self.parameters.items() if name not in local_slots}
        return Scope(self.frame, parameters, local_slots, self, self.let_names - local_slots.keys(), self.calls)


class StandaloneExpression:
    """An expression `expr` that is compiled outside any rule. `names` are its free variables."""

    def __init__(self, expr: s.Expr) -> None:
        self._scope = Scope(Frame())
        self._evaluate = compile_expr(expr, self._scope)
        self.names = list(self._scope.slots)

    def evaluate(self, context: Context, values: Sequence[Any]) -> Any:
        """Return the value of the expression, with `values` for `names`. May raise `EVALUATION_ERRORS`."""
        env = [context, [], [], *[UNSET] * self._scope.frame.slot_count]
        for slot, value in zip(self._scope.slots.values(), values, strict=True):
            env[slot] = value
        return self._evaluate(env)


def compile_expr(expr: s.Expr, scope: Scope) -> Evaluate:
    match expr:
        case s.Literal(value):
            return lambda env: value
        case s.Default():
            return lambda env: None
        case s.Name(name):
            return _with_step_counting(_compile_name(name, scope)) if scope.outer else _compile_name(name, scope)
        case s.ListOf(items):
            evaluate_items = compile_items(items, scope)
            return lambda env: check_list_length(evaluate_items(env))
        case s.Comprehension():
            return _compile_comprehension(expr, scope)
        case s.Block(_, results):
            evaluate_results = _compile_block(expr, scope)
            if len(results) == 1:
                return lambda env: evaluate_results(env)[0]
            return lambda env: check_list_length(evaluate_results(env))
        case s.Fold():
            return _compile_fold(expr, scope)
        case s.Op():
            node = compile_node(expr, scope, 1)
            if any(keyword.name == OUTPUT_COUNT for keyword in expr.keywords):
                return lambda env: tuple(node(env).outputs)
            return lambda env: node(env).outputs[0]
        case s.Rebuild(name, _):
            rebuilt, matched = compile_node(expr, scope, 1), scope.get_slot(name.id)
            return lambda env: rebuilt(env).outputs[getattr(env[matched], "index", 0)]
        case s.Call():
            return (
                _with_step_counting(_compile_call(expr, scope))
                if not expr.definition and FUNCTIONS[expr.name].allocates
                else _compile_call(expr, scope)
            )
        case s.Unary(operator, operand):
            inner = compile_expr(operand, scope)
            if operator == "not":
                return lambda env: not evaluate_condition(inner(env))
            return inner if operator == "~" else lambda env: ARITHMETIC["*"](-1, inner(env))
        case s.Binary(operator, left, right):
            return _compile_binary(operator, compile_expr(left, scope), compile_expr(right, scope))
        case s.Compare(operators, operands):
            return _compile_comparison(operators, [compile_expr(operand, scope) for operand in operands])
        case s.Choose():
            then, condition, otherwise = (
                compile_expr(subexpr, scope) for subexpr in (expr.then, expr.condition, expr.otherwise)
            )
            return lambda env: then(env) if evaluate_condition(condition(env)) else otherwise(env)
        case s.Index(base, index):
            container, position = compile_expr(base, scope), compile_expr(index, scope)
            return lambda env: _apply_subscript(unwrap_constant(container(env)), unwrap_constant(position(env)))
        case s.Sliced(base, start, stop, step):
            container, bounds = (
                compile_expr(base, scope),
                compile_items([b or s.Default() for b in (start, stop, step)], scope),
            )
            return lambda env: _apply_subscript(
                unwrap_constant(container(env)), slice(*map(unwrap_constant, bounds(env)))
            )
    raise TypeError(expr)


def compile_items(elements: Sequence[s.Expr], scope: Scope) -> Callable[[Env], list[Any]]:
    evaluators = [
        compile_expr(element.items if isinstance(element, s.Splat) else element, scope) for element in elements
    ]
    splat_flags = [isinstance(element, s.Splat) for element in elements]
    if not any(splat_flags):
        return lambda env: [evaluator(env) for evaluator in evaluators]

    def evaluate_items(env: Env) -> list[Any]:
        return [
            element
            for evaluator, is_splat in zip(evaluators, splat_flags, strict=True)
            for element in (to_sequence(evaluator(env)) if is_splat else (evaluator(env),))
        ]

    return evaluate_items


def compile_node(expr: s.Op | s.Rebuild, scope: Scope, outputs: int) -> Callable[[Env], Node]:
    if isinstance(expr, s.Rebuild):
        return _compile_rebuild(expr, scope, outputs)
    args = compile_items(expr.args, scope)
    keywords = {keyword.name: compile_expr(keyword.value, scope) for keyword in expr.keywords}
    rest = compile_expr(expr.rest, scope) if expr.rest else None

    def build_node(env: Env) -> Node:
        attrs = dict(rest(env) or ()) if rest else {}
        for name, keyword in keywords.items():
            attrs[name] = keyword(env)
        count = len(IMPLEMENTATIONS["range"](attrs.pop(OUTPUT_COUNT))) if OUTPUT_COUNT in attrs else outputs
        return Builder(env[CONTEXT], env[MATCHED]).build_node(expr.names[0], args(env), attrs, count)

    return build_node


def _compile_rebuild(expr: s.Rebuild, scope: Scope, outputs: int) -> Callable[[Env], Node]:
    call = scope.calls[expr.name.id]
    changes = {change.name: compile_expr(change.value, scope) for change in expr.changes}
    changed_args = [
        next((name for name in s.get_subject_names(arg) if name in changes), None) for arg in call.term.args
    ]

    def build_node(env: Env) -> Node:
        node = env[call.node]
        if node is UNSET:
            raise UndecidableError(f"'{expr.name.id}' is absent")
        values = {name: change(env) for name, change in changes.items()}
        old, new = _swap_operands(node.inputs, env[call.swapped]), list[Any]()
        for arg, slot, name in zip(call.term.args, call.args, changed_args, strict=True):
            width = len(env[slot]) if isinstance(arg, s.Splat) else 1
            original_inputs, old = [*old, None][:width], old[width:]
            new += (
                original_inputs
                if name is None
                else to_sequence(values[name])
                if isinstance(arg, s.Splat)
                else [values[name]]
            )
        new, attrs = _swap_operands(new + old, env[call.swapped]), dict(node.attrs)
        signature = env[CONTEXT].get_signature(node.op)
        formals = [formal.name for formal in signature.inputs] if signature else []
        for name, value in values.items():
            if name in changed_args:
                continue
            if name in formals:
                new += [None] * (formals.index(name) + 1 - len(new))
                new[formals.index(name)] = value
            else:
                attrs[name] = value
        return Builder(env[CONTEXT], env[MATCHED]).rebuild_node(node, new, attrs, max(outputs, len(node.outputs)))

    return build_node


def _swap_operands(items: list[Any], swap: bool) -> list[Any]:
    return [items[1], items[0], *items[2:]] if swap else items


def _compile_name(name: str, scope: Scope) -> Evaluate:
    if name == "opset":
        return lambda env: env[CONTEXT].max_opset
    if name in CONSTANTS or name in scope.parameters:
        value = scope.parameters.get(name, CONSTANTS.get(name))
        return lambda env: value
    slot = scope.get_slot(name)
    return lambda env: None if env[slot] is UNSET else env[slot]  # unset inside an absent optional node


def _with_step_counting(evaluate: Evaluate) -> Evaluate:
    """Count a large result of `evaluate` as several steps, so that the step limit bounds the work of loops."""

    def evaluate_counted(env: Env) -> Any:
        result = evaluate(env)
        if type(result) is tuple:
            env[CONTEXT].count_steps(len(result) // _ITEMS_PER_STEP)
        elif type(result) is np.ndarray:
            env[CONTEXT].count_steps(result.size // _ELEMENTS_PER_STEP)
        elif type(result) is Value and result.const and not result.uses:  # not one of the model's weights
            env[CONTEXT].count_steps(result.const.size // _ELEMENTS_PER_STEP)
        return result

    return evaluate_counted


def _compile_comprehension(expr: s.Comprehension, scope: Scope) -> Evaluate:
    sources, inner = compile_items(expr.sources, scope), scope.create_child(expr.names)
    evaluate_element, slots = _with_step_counting(compile_expr(expr.item, inner)), list(inner.slots.values())
    condition = compile_expr(expr.condition or s.Name("true"), inner)

    def evaluate_comprehension(env: Env) -> tuple[Any, ...]:
        elements = []
        for row in zip(*map(to_sequence, sources(env)), strict=True):
            env[CONTEXT].count_steps()
            for slot, value in zip(slots, row, strict=True):
                env[slot] = value
            if evaluate_condition(condition(env)):
                elements.append(evaluate_element(env))
        return check_list_length(elements)

    return evaluate_comprehension


def compile_let(line: s.Let, scope: Scope) -> tuple[list[int], Evaluate]:
    """Return the slots of the targets of `line`, and its value; if it unpacks, that is a list with one per slot."""
    slots = [scope.get_slot(s.get_target_name(target).id) for target in line.targets]
    splat_flags = [isinstance(target, s.Splat) for target in line.targets]
    if splat_flags == [False]:
        return slots, compile_expr(line.value, scope)
    if isinstance(line.value, s.Op | s.Rebuild):
        node = compile_node(line.value, scope, splat_flags.count(False))
        items: Evaluate = lambda env: tuple(node(env).outputs)  # noqa: E731
    else:
        items = compile_expr(line.value, scope)

    def unpack_items(env: Env) -> list[Any]:
        elements = to_sequence(items(env))
        for partition in iter_partitions(elements, splat_flags):
            return partition
        raise ValueError(f"{len(elements)} items cannot be unpacked into {len(slots)} names")

    return slots, unpack_items


def _compile_block_line(line: s.Let | s.Where, scope: Scope) -> Callable[[Env], None]:
    if isinstance(line, s.Where):
        condition = compile_expr(line.condition, scope)

        def check_condition(env: Env) -> None:
            if not evaluate_condition(condition(env)):
                raise ExplicitFailureError(f"'{' '.join(line.condition.span.text.split())}' does not hold")

        return check_condition
    slots, evaluate = compile_let(line, scope)
    unpacks = len(slots) > 1 or isinstance(line.targets[0], s.Splat)

    def bind_targets(env: Env) -> None:
        for slot, value in zip(slots, evaluate(env) if unpacks else (evaluate(env),), strict=True):
            env[slot] = value

    return bind_targets


def _compile_block(block: s.Block, scope: Scope) -> Callable[[Env], list[Any]]:
    """Return a function that runs the lines of `block` and returns its results."""
    lets = (line for line in block.statements if isinstance(line, s.Let))
    inner = scope.create_child([s.get_target_name(target).id for line in lets for target in line.targets])
    lines = [_compile_block_line(line, inner) for line in block.statements]
    results = compile_items(block.results, inner)

    def evaluate_block(env: Env) -> list[Any]:
        for run_line in lines:
            run_line(env)
        return results(env)

    return evaluate_block


def _compile_fold(fold: s.Fold, scope: Scope) -> Evaluate:
    sources = compile_items(fold.sources, scope)
    initial = compile_items([keyword.value for keyword in fold.carried], scope)
    inner = scope.create_child([*fold.names, *(keyword.name for keyword in fold.carried)])
    body, slots, carried_count = _compile_block(fold.body, inner), list(inner.slots.values()), len(fold.carried)
    # Each node that an iteration may build counts as a step.
    step_count = 1 + sum(isinstance(term, s.Op | s.Rebuild) for term in s.walk_tree(fold.body, into_definitions=True))

    def evaluate_fold(env: Env) -> Any:
        carried = initial(env)
        columns: list[list[Any]] = [[] for _ in fold.body.results[carried_count:]]
        for row in zip(*map(to_sequence, sources(env)), strict=True):
            env[CONTEXT].count_steps(step_count)
            for slot, value in zip(slots, (*row, *carried), strict=True):
                env[slot] = value
            results = body(env)
            _count_nested_items(env[CONTEXT], results)
            carried = results[:carried_count]
            for column, value in zip(columns, results[carried_count:], strict=True):
                column.append(value)
        results = [*carried, *map(tuple, columns)]
        return results[0] if len(results) == 1 else check_list_length(results)

    return evaluate_fold


def _count_nested_items(context: Context, operands: list[Any]) -> None:
    """Count the elements of `operands` as steps, and bound their nesting, which only a fold can keep increasing."""
    for _ in range(MAX_CARRIED_DEPTH + 1):
        element_count = sum(operand.size for operand in operands if type(operand) is np.ndarray)
        operands = [element for operand in operands if type(operand) is tuple for element in operand]
        context.count_steps(len(operands) // _ITEMS_PER_STEP + element_count // _ELEMENTS_PER_STEP)
        if not operands:
            return
    raise LimitExceededError(f"nests lists more than {MAX_CARRIED_DEPTH} deep")


def _compile_call(call: s.Call, scope: Scope) -> Evaluate:
    if call.name == "has":
        name = s.get_subject_names(call.args[0])[0]
        slot = scope.calls[name].node if name in scope.calls else scope.get_slot(name)
        value_slot = scope.get_slot(name) if name in scope.slots else slot  # an output may be omitted
        return lambda env: env[slot] is not UNSET and env[slot] is not None and env[value_slot] is not None
    if call.name == "provably":
        condition = compile_expr(call.args[0], scope)
        return lambda env: _try_condition(condition, env) is True
    builtin = None if call.definition else FUNCTIONS[call.name]
    is_simple = builtin and not builtin.needs_context and not builtin.is_nonlocal
    if is_simple and len(call.args) == 1 and not isinstance(call.args[0], s.Splat):
        implementation, argument = IMPLEMENTATIONS[call.name], compile_expr(call.args[0], scope)
        return lambda env: implementation(argument(env))
    args = compile_items(call.args, scope)
    if isinstance(call.definition, s.Function):
        compiled = cache(partial(_compile_function, call.definition))

        def apply_function(env: Env) -> Any:
            body, unset_slots = compiled()
            return body([*env[: ANCHOR + 1], *args(env), *unset_slots])

        return apply_function
    assert builtin
    function, takes_context = IMPLEMENTATIONS[call.name], builtin.needs_context

    def evaluate_call(env: Env) -> Any:
        return function(env[CONTEXT], *args(env)) if takes_context else function(*args(env))

    if builtin.is_nonlocal:

        def evaluate_nonlocal(env: Env) -> Any:
            env[CONTEXT].is_nonlocal = True
            return evaluate_call(env)

        return evaluate_nonlocal
    return evaluate_call


def _compile_function(definition: s.Function) -> tuple[Evaluate, list[Any]]:
    """Return the compiled body of `definition`, and the unset slots that follow the arguments in its frame."""
    scope = Scope(Frame())
    scope.slots = {name: scope.frame.allocate_slot() for name in definition.parameters}
    argument_slot_count, body = scope.frame.slot_count, compile_expr(definition.body, scope)
    return body, [UNSET] * (scope.frame.slot_count - argument_slot_count)


def _try_condition(condition: Evaluate, env: Env) -> bool | None:
    try:
        return evaluate_condition(condition(env))
    except EVALUATION_ERRORS:
        return None


def _compile_binary(operator: str, left: Evaluate, right: Evaluate) -> Evaluate:
    if combine := ARITHMETIC.get(operator):
        return lambda env: combine(left(env), right(env))
    short_circuit_value = operator == "or"

    def evaluate_logical(env: Env) -> bool:
        try:
            if evaluate_condition(left(env)) is short_circuit_value:
                return short_circuit_value
        except EVALUATION_ERRORS:
            if evaluate_condition(right(env)) is short_circuit_value:
                return short_circuit_value
            raise
        return evaluate_condition(right(env))

    return evaluate_logical


def _compile_comparison(operators: tuple[str, ...], operands: list[Evaluate]) -> Evaluate:
    if len(operators) == 1:
        (operator,), (left, right) = operators, operands
        return lambda env: require_decided(compare_operands(left(env), operator, right(env)))

    def evaluate_chain(env: Env) -> bool:
        values = [operand(env) for operand in operands]
        return require_decided(combine_conjunction(map(compare_operands, values, operators, values[1:], strict=False)))

    return evaluate_chain


def _apply_subscript(container: Any, index: Any) -> Any:
    if isinstance(container, np.ndarray):
        return (
            IMPLEMENTATIONS["take"](container, index, 0)
            if isinstance(index, tuple | np.ndarray)
            else from_array(container[index])
        )
    return check_list_length([container[position] for position in index]) if type(index) is tuple else container[index]
