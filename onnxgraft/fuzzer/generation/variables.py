"""The variables of a pattern instance, and the evaluation of expressions over those bound so far."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.signature import Signature
from onnxgraft.engine import Context
from onnxgraft.engine.semantics import UNSET, LimitExceededError, StandaloneExpression
from onnxgraft.ops.undecidable import EVALUATION_ERRORS


@dataclass
class ExampleMatch:
    """The bindings and branches with which a rule matched a `matches` example. They guide its other cases too."""

    # by name: (`shape` or `value`, its value)
    aspects: dict[str, tuple[str, Any]] = field(default_factory=dict)
    choices: frozenset[int] = frozenset()


class Term(NamedTuple):
    expr: s.Expr
    names: Namespace


class Constraint(NamedTuple):
    """A guard's condition on one variable: `aspect(variable)[part] relation term`."""

    aspect: str  # value, shape, rank, size, len or dtype
    part: Term | None
    relation: str  # a comparison, `in`, `%` for being a multiple, or `into` for broadcasting to a shape
    term: Term
    is_hint: bool = False


@dataclass(eq=False)
class Call:
    """A node to be generated."""

    key: str
    op: str
    args: list[Var | None]  # None for an input that must be at its default
    attrs: dict[str, Var]
    rest: Var | None
    signature: Signature
    outputs: list[Var] = field(default_factory=list)
    unused: int = 0  # trailing outputs that the pattern does not name
    definition: s.Operator | None = None


@dataclass(eq=False)
class Var:
    """A value, attribute, dimension or dtype. Unified variables are merged as in union-find."""

    key: str
    merged: Var | None = None
    call: Call | None = None  # its producer
    const: bool = False
    computed: bool = False  # a guard requires it to be non-constant
    is_skipped: bool = False  # it occurs in a pattern branch that was not taken
    items: list[Var] | None = None  # the elements of a splat
    formula: Term | None = None  # from `let`
    types: list[Term] = field(default_factory=list)
    terms: list[Term] = field(default_factory=list)  # the numbers, lists and expressions that it must match
    constraints: list[Constraint] = field(default_factory=list)
    value: Any = UNSET
    previous_value: Any = UNSET  # from the previous pass, or a placeholder during construction

    @property
    def root(self) -> Var:
        return self.merged.root if self.merged else self


class Namespace:
    """The variables of one rule, case or call."""

    def __init__(self, key: str, all_vars: list[Var], outer: Namespace | None = None) -> None:
        self.key, self.all_vars, self.outer = key, all_vars, outer
        self.variables: dict[str, Var] = {}
        self._anonymous_count = 0

    def __getitem__(self, name: str) -> Var:
        if name not in self.variables:
            if self.outer:
                return self.outer[name]
            self.variables[name] = self.create_var(name)
        return self.variables[name].root

    def create_var(self, name: str = "") -> Var:
        self._anonymous_count += not name
        self.all_vars.append(Var(f"{self.key}/{name or self._anonymous_count}"))
        return self.all_vars[-1]

    def create_child(self, label: str, outer: Namespace | None = None) -> Namespace:
        return Namespace(f"{self.key}/{label}", self.all_vars, outer)


class _CompiledExpression(NamedTuple):
    expr: s.Expr  # keeps its id in use
    compiled: StandaloneExpression | None  # None if `expr` rebuilds a matched node
    names: list[str]


class Evaluator:
    """Evaluates terms over partly bound variables.

    An unbound variable has its value from the previous pass, and sets `has_unbound_names`.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.has_unbound_names = False
        self.index_expressions: dict[tuple[int, int], s.Expr] = {}
        self._subterms: dict[tuple[int, bool], dict[int, s.Syntax]] = {}
        self._compiled: dict[int, _CompiledExpression] = {}

    def __call__(self, term: Term) -> Any:
        """Return the value of `term`, or UNSET if it cannot be evaluated."""
        if isinstance(term.expr, s.Literal):
            return term.expr.value
        _, compiled, names = self._compile_expression(term.expr)
        values = [self.evaluate_var(term.names[name]) for name in names]
        self.context.step_count = 0
        if compiled is None or any(value is UNSET for value in values):
            return UNSET
        try:
            return compiled.evaluate(self.context, values)
        except (*EVALUATION_ERRORS, LimitExceededError, AttributeError):
            return UNSET

    def evaluate_var(self, var: Var) -> Any:
        var = var.root
        if var.value is not UNSET:
            return var.value
        if var.items is not None:
            items = tuple(map(self.evaluate_var, var.items))
            return UNSET if any(item is UNSET for item in items) else items
        if formula := var.formula:
            var.formula = None  # two cases can define names in terms of each other
            try:
                return self(formula)
            finally:
                var.formula = formula
        self.has_unbound_names = True
        return None if var.is_skipped and var.previous_value is UNSET else var.previous_value

    def get_subterms(self, term: s.Syntax, into_definitions: bool = False) -> dict[int, s.Syntax]:
        """Return `walk(term)` by id. It is cached, since every graph of a rule is drawn from the same terms."""
        if (key := (id(term), into_definitions)) not in self._subterms:
            self._subterms[key] = {id(part): part for part in s.walk_tree(term, into_definitions=into_definitions)}
        return self._subterms[key]

    def _compile_expression(self, expr: s.Expr) -> _CompiledExpression:
        if id(expr) not in self._compiled:
            rebuilds = any(isinstance(part, s.Rebuild) for part in s.walk_tree(expr))
            compiled = None if rebuilds else StandaloneExpression(expr)
            self._compiled[id(expr)] = _CompiledExpression(expr, compiled, compiled.names if compiled else [])
        return self._compiled[id(expr)]
