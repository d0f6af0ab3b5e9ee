"""The operator structure of a pattern, for ruling out that two rules match one node. Guards and types are ignored."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import plan_matching
from onnxgraft.dsl.vocabulary import COMMUTATIVE

_MAX_DEPTH = 6  # operators; anything matches above that


class NodeOutline(NamedTuple):
    operators: frozenset[str]  # any if empty
    inputs: tuple[Outline, ...]  # those before any splat
    is_commutative: bool


class ConstantOutline(NamedTuple):
    number: float | None = None  # any if None


type Outline = tuple[NodeOutline | ConstantOutline, ...] | None  # the alternatives; None matches anything
type _Bindings = Mapping[str, tuple[s.Expr, _Bindings | None]]  # each name's term, and that term's scope if it differs


def get_anchor_line(rule: s.Rule) -> s.Bind:
    line = plan_matching(rule)[0].line
    assert isinstance(line, s.Bind)
    return line


def build_outline(rule: s.Rule) -> Outline:
    """The outline of the node at which `rule` is tried."""
    anchor = get_anchor_line(rule)
    lines = (line for line in rule.statements if isinstance(line, s.Bind) and line is not anchor)
    names = {target.id: (line.term, None) for line in lines for target in line.targets if isinstance(target, s.Name)}
    names.pop("_", None)
    return _build_term_outline(anchor.term, names, _MAX_DEPTH)


def _build_term_outline(term: s.Expr, names: _Bindings, depth: int) -> Outline:
    match s.unwrap_term(term):
        case s.Name(name) if name in names:
            inner, scope = names[name]
            others = {other: binding for other, binding in names.items() if other != name}
            return _build_term_outline(inner, others if scope is None else scope, depth)
        case s.Const():
            return (ConstantOutline(),)
        case s.Literal(int() | float() as number):
            return (ConstantOutline(number),)
        case s.Alternatives(options):
            return _merge_outlines([_build_term_outline(option, names, depth) for option in options])
        case s.Repeat(call, min_count):
            last_link = replace(call, args=(s.Name("_"), *call.args[1:]))
            return _build_term_outline(s.Alternatives((last_link, *call.args[: int(min_count == 0)])), names, depth)
        case s.Call(_, args, s.Pattern(_, parameters, cases)):
            arguments = {parameter: (arg, names) for parameter, arg in zip(parameters, args, strict=True)}
            return _merge_outlines([_build_term_outline(case.term, arguments, depth) for case in cases])
        case s.Op(ops, args, optional=optional, any_order=any_order) if depth:
            count = next((index for index, arg in enumerate(args) if isinstance(arg, s.Splat)), len(args))
            inputs = tuple(_build_term_outline(arg, names, depth - 1) for arg in args[:count])
            operators = frozenset(() if ops == s.ANY_OPERATOR else ops)
            node = NodeOutline(operators, inputs, any_order or not operators or bool(operators & COMMUTATIVE))
            return _merge_outlines([(node,), inputs[0]]) if optional else (node,)
    return None


def _merge_outlines(outlines: Sequence[Outline]) -> Outline:
    return None if None in outlines else tuple(option for outline in outlines for option in outline or ())


def can_unify(first: Outline, second: Outline) -> bool:
    """False if no value matches both outlines."""
    return first is None or second is None or any(_can_unify_options(a, b) for a in first for b in second)


def _can_unify_options(a: NodeOutline | ConstantOutline, b: NodeOutline | ConstantOutline) -> bool:
    if isinstance(a, ConstantOutline) and isinstance(b, ConstantOutline):
        return a.number is None or b.number is None or a.number == b.number
    if isinstance(a, ConstantOutline) or isinstance(b, ConstantOutline):
        return False
    if a.operators and b.operators and a.operators.isdisjoint(b.operators):
        return False
    first, second, *others = (*b.inputs, None, None)
    orders = [b.inputs, (second, first, *others)] if a.is_commutative or b.is_commutative else [b.inputs]
    return any(all(can_unify(x, y) for x, y in zip_longest(a.inputs, inputs)) for inputs in orders)
