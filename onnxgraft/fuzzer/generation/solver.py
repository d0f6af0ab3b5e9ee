"""Adjusts a proposed shape, dtype or setting to satisfy a variable's types and constraints."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import is_variable
from onnxgraft.engine.semantics import UNSET, compare_operands, unwrap_constant
from onnxgraft.fuzzer.generation.choices import ChoiceSource
from onnxgraft.fuzzer.generation.variables import Constraint, Evaluator, Namespace, Term, Var
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPES
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

Shape = tuple[int, ...]

RANKS = {2: 5, 1: 2, 3: 5, 4: 4, 0: 0.6, 5: 0.6}
_MAX_BOUNDARY = 16  # a guard's boundary values are tested up to this magnitude
# Dimension pools and their weights. Equal and unit dimensions make wrong rules fire; distinct ones expose them.
_DIM_POOLS = {
    (1, 2, 3, 4): 4,
    (2, 3, 4, 5, 6): 5,
    (2,): 1.5,
    (3,): 1.5,
    (2, 3): 2,
    (1, 1, 3): 1.5,
    (2, 4, 8): 1.5,
    (4,): 1,
    (1, 2, 3, 0): 1.2,
}


class ConstraintSolver:
    def __init__(self, choices: ChoiceSource, evaluate: Evaluator, literal_dims: Sequence[int]) -> None:
        self.choices, self.evaluate, self._literal_dims = choices, evaluate, literal_dims
        self._dim_pool = choices.with_scope("global").choose_weighted("sizes", _DIM_POOLS)
        self.bound_vars: list[Var] = []  # in binding order, for backtracking

    def draw_dim(self, choices: ChoiceSource) -> int:
        if self._literal_dims and choices.draw_boolean("from literal", 0.1):
            return choices.choose("size", self._literal_dims) + choices.choose("offset", (0, 0, 1, -1))
        return choices.choose("size", self._dim_pool)

    def draw_shape(self, choices: ChoiceSource, rank: int | None = None, min_rank: int = 0) -> Shape:
        rank = max(min_rank, choices.choose_weighted("rank", RANKS)) if rank is None else rank
        return tuple(self.draw_dim(choices) for _ in range(rank))

    def draw_broadcastable_shape(self, choices: ChoiceSource, shape: Shape, may_grow: bool = False) -> Shape:
        """Draw a shape that broadcasts with `shape`. The broadcast result is larger only if `may_grow`."""
        kind = choices.choose_weighted(
            "broadcast", {"same": 4, "scalar": 2, "ones": 1.5, "last": 1.5, "axis": 2, "mixed": 3}
        )
        if kind in ("same", "scalar", "last"):
            return {"same": shape, "scalar": (), "last": shape[-1:]}[kind]
        rank = max(
            1, len(shape) - choices.choose_weighted("rank decrease", {0: 4, 1: 2, 2: 1, -1: 2 if may_grow else 0})
        )
        dims = ((1,) * rank + shape)[-rank:]
        if kind == "ones":
            return (1,) * rank
        if kind == "axis":
            kept_axis = choices.draw_index("kept", rank)
            return replace_dim(
                (1,) * rank,
                kept_axis,
                dims[kept_axis] if dims[kept_axis] != 1 or not may_grow else self.draw_dim(choices),
            )
        expanded = [
            self.draw_dim(choices) if dim == 1 and may_grow and choices.draw_boolean("expanded", 0.5) else dim
            for dim in dims
        ]
        return tuple(1 if choices.draw_boolean("one", 0.35) else dim for dim in expanded)

    def bind(self, var: Var, value: Any) -> Any:
        var.value = value
        self.bound_vars.append(var)
        return value

    def unbind(self, variables: Sequence[Var]) -> None:
        for var in variables:
            var.value = UNSET

    def get_allowed_dtypes(self, var: Var) -> frozenset[int] | None:
        """Return the dtypes that the pattern allows for `var`, or None if it does not constrain them."""
        allowed: frozenset[int] | None = None
        named = [(typed.dtype, names) for typed, names in var.types if isinstance(typed, s.Typed) and typed.dtype]
        for name, names in named:
            if name.id in DTYPES or name.id in DTYPE_CLASSES:
                allowed = _intersect_dtypes(allowed, DTYPE_CLASSES.get(name.id) or DTYPES[name.id])
            elif name.id != "scalar":
                variable = names[name.id]
                allowed = self._narrow_dtypes(allowed, variable.constraints, "value")
                allowed = _intersect_dtypes(allowed, variable.value) if variable.value is not UNSET else allowed
        return self._narrow_dtypes(allowed, var.constraints, "dtype")

    def _narrow_dtypes(
        self, allowed: frozenset[int] | None, constraints: list[Constraint], aspect: str
    ) -> frozenset[int] | None:
        for constraint in constraints:
            if constraint.aspect == aspect and constraint.relation in ("==", "in"):
                allowed = _intersect_dtypes(allowed, self.evaluate(constraint.term))
        return allowed

    def bind_dtype(self, var: Var, dtype: int) -> None:
        for typed, names in var.types:
            name = typed.dtype if isinstance(typed, s.Typed) else None
            if name and is_variable(name) and names[name.id].value is UNSET:
                self.bind(names[name.id], dtype)

    def has_shape_constraint(self, var: Var) -> bool:
        typed = any(isinstance(typed, s.Typed) and typed.dims for typed, _ in var.types)
        return typed or any(constraint.aspect in ("shape", "rank", "size") for constraint in var.constraints)

    def solve_shape(self, var: Var, proposal: Shape | None, is_final: bool = False) -> Shape | None:
        """Return the valid shape for `var` nearest to `proposal`, and bind the dimensions that its types name.

        If `is_final`, the value is already built, so guard constraints are not applied.
        """
        choices = self.choices.with_scope(f"{var.key}#")
        if not is_final and is_scalar(var):
            return self.draw_scalar_shape(choices, proposal)
        if not self.has_shape_constraint(var):
            return proposal
        shape = self.draw_shape(choices) if proposal is None else proposal
        if not is_final:
            shape = self._apply_shape_constraints(var, shape, choices)
        for typed, names in var.types:
            if isinstance(typed, s.Typed) and typed.dims:
                shape = self._solve_list(typed.dims.items, names, shape, choices, is_final)
        return shape if all(isinstance(dim, int) and dim >= 0 for dim in shape) else proposal

    @staticmethod
    def draw_scalar_shape(choices: ChoiceSource, proposal: Shape | None) -> Shape:
        return (
            (1,) * choices.draw_integer("rank", 1, max(1, len(proposal)))
            if proposal and choices.draw_boolean("ranked", 0.3)
            else ()
        )

    def _apply_shape_constraints(self, var: Var, shape: Shape, choices: ChoiceSource) -> Shape:
        for constraint in sorted(var.constraints, key=lambda constraint: constraint.aspect != "rank"):
            with suppress(*EVALUATION_ERRORS):
                if constraint.aspect == "rank":
                    rank = min(self._satisfy(len(shape), constraint, choices), 8)
                    shape = (*self.draw_shape(choices, max(0, rank - len(shape))), *shape[max(0, len(shape) - rank) :])
                elif constraint.aspect == "size" and (
                    element_count := self._satisfy(math.prod(shape), constraint, choices)
                ) != math.prod(shape):
                    leading_count = math.prod(shape[:-1])
                    is_lower_bound = constraint.relation in (">", ">=") and leading_count
                    shape = (
                        (*shape[:-1], -(-element_count // leading_count))
                        if is_lower_bound
                        else (1,) * (len(shape) - (element_count != 1)) + (element_count,) * (element_count != 1)
                    )
                elif constraint.aspect == "shape":
                    solution = self._satisfy_at(shape, constraint, choices)
                    shape = tuple(map(int, solution))
        return shape

    def solve_setting(self, var: Var, proposal: Any) -> Any:
        """Return the number, list or tensor nearest to `proposal` that the pattern accepts for `var`."""
        choices = self.choices.with_scope(f"{var.key}=")
        if var.formula and (value := self.evaluate.evaluate_var(var)) is not UNSET:
            return _unwrap_value(value)
        for constraint in var.constraints:
            with suppress(*EVALUATION_ERRORS):
                if constraint.aspect == "value":
                    proposal = self._satisfy_at(proposal, constraint, choices)
                elif constraint.aspect in ("len", "size") and type(proposal) is tuple:
                    proposal = tuple(
                        np.resize(proposal, min(64, self._satisfy(len(proposal), constraint, choices))).tolist()
                    )
        for term in var.terms:
            proposal = self._solve_pattern(term.expr, term.names, proposal, choices, is_final=False)
        return proposal

    def get_forced_value(self, var: Var) -> Any:
        """Return the only value that `var` can have, or UNSET."""
        if var.value is not UNSET:
            return _unwrap_value(var.value)
        terms = [term for term in var.terms if not isinstance(term.expr, s.ListOf)]
        terms += [constraint.term for constraint in var.constraints if constraint[:3] == ("value", None, "==")]
        for term in terms:
            if (value := self.evaluate(term)) is not UNSET:
                return _unwrap_value(value)
        return UNSET

    def _solve_pattern(
        self, pattern: s.Expr, names: Namespace, proposal: Any, choices: ChoiceSource, is_final: bool
    ) -> Any:
        match pattern:
            case s.Name("_"):
                return proposal
            case s.Name(name) if is_variable(pattern):
                var = names[name]
                if var.value is not UNSET:
                    return _unwrap_value(var.value)
                value = proposal if is_final else self.solve_setting(var, proposal)
                return value if var.formula else self.bind(var, value)
            case s.Label(name, inner):
                return self._solve_pattern(
                    name, names, self._solve_pattern(inner, names, proposal, choices, is_final), choices, is_final
                )
            case s.Alternatives(options):
                matching_options = [
                    x
                    for x in options
                    if is_final and self._solve_pattern(x, names, proposal, choices, True) == proposal
                ]
                return (
                    proposal
                    if matching_options
                    else self._solve_pattern(choices.choose("option", options), names, proposal, choices, is_final)
                )
            case s.ListOf(items):
                elements = (
                    tuple(proposal.tolist()) if isinstance(proposal, np.ndarray) and proposal.ndim == 1 else proposal
                )
                return self._solve_list(items, names, elements if type(elements) is tuple else (), choices, is_final)
        value = self.evaluate(Term(pattern, names))
        return proposal if value is UNSET else _unwrap_value(value)

    def _solve_list(
        self, items: Sequence[s.Expr], names: Namespace, proposal: Shape, choices: ChoiceSource, is_final: bool
    ) -> Shape:
        widths: list[int | None] = []
        for item in items:
            known = self._get_splat_value(item.items, names) if isinstance(item, s.Splat) else (0,)
            widths.append(None if known is None else len(known))
        remaining = max(0, len(proposal) - sum(filter(None, widths)))
        for index, width in enumerate(widths):
            if width is None:
                widths[index] = splat_length = (
                    choices.draw_integer("run", 0, remaining) if None in widths[index + 1 :] else remaining
                )
                remaining -= splat_length
        total = sum(filter(None, widths))
        source = [*self.draw_shape(choices, max(0, total - len(proposal))), *proposal[max(0, len(proposal) - total) :]]
        result: list[Any] = []
        for item, width in zip(items, widths, strict=True):
            segment, source = tuple(source[:width]), source[width:]
            if isinstance(item, s.Splat):
                solution = self._solve_pattern(item.items, names, segment, choices, is_final)
                result += solution if type(solution) is tuple else segment
            else:
                result.append(self._solve_pattern(item, names, segment[0], choices, is_final))
        return tuple(result)

    def _get_splat_value(self, term: s.Expr, names: Namespace) -> Shape | None:
        if isinstance(term, s.Name):
            value = self.get_forced_value(names[term.id]) if is_variable(term) else UNSET
            if value is UNSET and is_variable(term) and names[term.id].formula:
                value = self.evaluate.evaluate_var(names[term.id])
        else:
            value = UNSET if isinstance(term, s.Alternatives | s.Label) else self.evaluate(Term(term, names))
        return value if type(value := _unwrap_value(value)) is tuple else None

    def _satisfy_at(self, container: Any, constraint: Constraint, choices: ChoiceSource) -> Any:
        if constraint.part is None:
            return self._satisfy(container, constraint, choices)
        items, (expr, names) = list(container), constraint.part
        if isinstance(expr, s.Sliced):
            bounds = (expr.start, expr.stop, expr.step)
            position: Any = slice(*(bound and _unwrap_value(self.evaluate(Term(bound, names))) for bound in bounds))
            items[position] = self._satisfy(tuple(items[position]), constraint, choices)
        elif isinstance(expr, s.Index):
            position = _unwrap_value(self.evaluate(Term(expr.index, names)))
            if type(position) is tuple:
                for index, item in zip(
                    position, self._satisfy(tuple(items[index] for index in position), constraint, choices), strict=True
                ):
                    items[index] = item
            else:
                items[position] = self._satisfy(items[position], constraint, choices)
        return tuple(items)

    def _satisfy(self, proposal: Any, constraint: Constraint, choices: ChoiceSource) -> Any:
        other, relation = _unwrap_value(self.evaluate(constraint.term)), constraint.relation
        if relation == "into":
            return (
                proposal
                if other is UNSET or is_broadcastable_to(proposal, other)
                else self.draw_broadcastable_shape(choices, other)
            )
        if type(proposal) is int and type(other) is float and relation == "==":
            return int(other) if other.is_integer() else proposal
        is_limit = (
            relation[0] in "<>"
            and isinstance(other, int | float)
            and abs(other) <= _MAX_BOUNDARY
            and constraint.aspect != "size"
        )
        if is_limit and isinstance(proposal, int | float) and choices.draw_boolean("boundary value", 0.15):
            return _find_nearest_solution(
                type(proposal)(other + (1 if "<" in relation else -1)), relation, other, choices
            )
        if other is UNSET or (relation != "%" and compare_operands(proposal, relation, other)):
            return proposal
        if relation == "in":
            return _unwrap_value(choices.choose("member", other))
        if other is None or proposal is None or relation == "not in":
            return other if relation == "==" else proposal
        if relation == "==" and (np.ndim(other) or not np.ndim(proposal)):
            return other
        if type(proposal) is tuple:
            others = other if type(other) is tuple else (other,) * len(proposal)
            return tuple(
                _find_nearest_solution(item, relation, bound, choices)
                for item, bound in zip(proposal, others, strict=True)
            )
        if isinstance(proposal, np.ndarray):
            with np.errstate(all="ignore"):
                return np.vectorize(lambda item: _find_nearest_solution(item, relation, other, None), [float])(proposal)
        return _find_nearest_solution(proposal, relation, other, choices)


_SCALAR = s.Name("scalar")


def replace_dim(shape: Sequence[int], axis: int, dim: int) -> Shape:
    dims = list(shape)
    dims[axis] = dim
    return tuple(dims)


def is_broadcastable_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


def is_scalar(var: Var) -> bool:
    return any(isinstance(typed, s.Typed) and typed.dtype == _SCALAR for typed, _ in var.types)


def has_fixed_rank(var: Var) -> bool:
    lists = [typed.dims.items for typed, _ in var.types if isinstance(typed, s.Typed) and typed.dims]
    has_fixed_list = any(not any(isinstance(item, s.Splat) for item in items) for items in lists)
    return has_fixed_list or any(
        constraint[:3] in (("rank", None, "=="), ("shape", None, "==")) for constraint in var.constraints
    )


def _find_nearest_solution(number: Any, relation: str, bound: Any, choices: ChoiceSource | None) -> Any:
    """Return `number` if `number relation bound` holds, otherwise a solution at or near `bound`."""
    if relation == "%":
        return number if number % bound == 0 else bound * (choices.draw_integer("multiple", 1, 3) if choices else 1)
    if compare_operands(number, relation, bound):
        return number
    if relation == "==":
        return bound
    step = 1 if isinstance(number, int) else min(0.25, abs(bound) / 4) or 0.25
    edge = 0 if "=" in relation and relation != "!=" else step
    distance = edge + (
        choices.draw_integer("distance", 0, 2) * step if choices else min(abs(number - bound), 16 * step, 4)
    )
    return type(number)(bound - distance if "<" in relation else bound + distance)


def _unwrap_value(value: Any) -> Any:
    try:
        value = unwrap_constant(value)
        return tuple(map(_unwrap_value, value)) if type(value) is tuple else value
    except EVALUATION_ERRORS:
        return UNSET


def _intersect_dtypes(allowed: frozenset[int] | None, restriction: Any) -> frozenset[int] | None:
    if not isinstance(restriction, int | tuple | frozenset):
        return allowed
    others = frozenset([restriction] if isinstance(restriction, int) else restriction)
    return others if allowed is None else allowed & others or allowed
