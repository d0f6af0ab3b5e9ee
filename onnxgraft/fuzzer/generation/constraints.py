"""Translates guards into constraints on single variables, so that the generator satisfies them directly.

A constraint only biases generation. Anything that no guard mentions stays unconstrained, which exposes a missing guard.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import is_variable
from onnxgraft.fuzzer.generation.choices import ChoiceSource
from onnxgraft.fuzzer.generation.variables import Constraint, Namespace, Term, Var

_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEGATED = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<", "in": "not in", "not in": "in"}
_ASPECTS = {"item": "value", "value": "value", "sorted": "value"} | {
    name: name for name in ("shape", "rank", "size", "len", "dtype")
}
_MAX_DEPTH = 16
_NONE, _A, _B = s.Name("none"), s.Name("a"), s.Name("b")
_NEGATIVE = s.Unary("-", _A)
_OFFSET = s.Binary("+", _A, s.Binary("*", _B, s.Name("c")))
_ITEM = s.Index(_A, _B)
_SUBLIST = s.Sliced(_A, _B, s.Binary("-", s.Call("len", (_A,)), s.Name("c")), None)
# Inverse formulas for the left and right operand, from the result `a` and the other operand `b`.
_SOLUTIONS = {
    "+": (s.Binary("-", _A, _B),) * 2,
    "-": (s.Binary("+", _A, _B), s.Binary("-", _B, _A)),
    "*": (s.Binary("/", _A, _B),) * 2,
    "/": (s.Binary("*", _A, _B), s.Binary("/", _B, _A)),
}
_BOUNDED_OPS = s.ListOf(tuple(map(s.Literal, ("Relu", "Sigmoid", "Tanh", "Abs", "Clip", "Softmax", "MatMul", "Cast"))))


def _make_literal(value: float, names: Namespace) -> Term:
    return Term(s.Literal(value), names)


class ConstraintCollector:
    def __init__(self, choices: ChoiceSource) -> None:
        self.choices = choices
        self.comparisons: list[tuple[Term, str, Term]] = []
        self.producers: list[tuple[Var, Term]] = []  # from `op(x) == "Relu"`
        self.ancestors: list[tuple[Var, Term]] = []  # from `comes_from(x, ["Relu"], ...)`
        self.consumers: list[tuple[Var, Term]] = []  # from `leads_to(x, ["Relu"], ...)`
        self.content_reads: set[Var] = set()  # variables whose contents an expression reads
        self.scalar_reads: set[Var] = set()  # the subset that is read with `item`
        self.is_hint = False
        self._call_count = 0

    def require(self, condition: s.Expr, names: Namespace, holds: bool = True) -> None:
        match condition:
            case s.Unary("not", operand):
                self.require(operand, names, not holds)
            case s.Binary("and" | "or" as junction, left, right):
                needs_both = (junction == "and") == holds
                for side in (left, right) if needs_both else (self.choices.choose("side", (left, right)),):
                    self.require(side, names, holds)
            case s.Choose(then, test, otherwise):
                is_taken = self.choices.draw_boolean("side", 0.5)
                self.require(test, names, is_taken)
                self.require(then if is_taken else otherwise, names, holds)
            case s.Compare(operators, operands) if holds or len(operators) == 1:
                for operator, (left, right) in zip(operators, pairwise(operands), strict=True):
                    self._add_comparison(
                        Term(left, names), operator if holds else _NEGATED[operator], Term(right, names)
                    )
            case s.Call("provably", (inner,)):  # it is also false if `inner` is true but unprovable
                self.require(inner, names, holds or self.choices.draw_boolean("unproven", 0.4))
            case s.Call("is_const" | "is_static", (value,)):
                for var, _, _ in self._iter_constrained_vars(Term(value, names), 0):
                    var.const, var.computed = var.const or holds, not holds
            case s.Call("leads_to" | "comes_from" as function, (value, ops, _)) if holds:
                self._request_neighbour(
                    self.consumers if function == "leads_to" else self.ancestors, Term(value, names), Term(ops, names)
                )
            case s.Call("all" | "any" as function, (s.ListOf(items),)) if items:
                for item in items if (function == "all") == holds else (self.choices.choose("side", items),):
                    self.require(item, names, holds)
            case s.Call("has", (s.Name(name),)):
                names[name].constraints.append(Constraint("value", None, "!=" if holds else "==", Term(_NONE, names)))
            case s.Call(definition=s.Function()):
                self.require(*self._inline_call(condition, names), holds)
            case s.Name(name) if formula := names[name].formula:
                self.require(*formula, holds)

    def record_content_reads(self, parts: Iterable[s.Syntax], names: Namespace) -> None:
        for part in parts:
            if type(part) is s.Call and part.name in ("item", "value") and isinstance(part.args[0], s.Name):
                self.content_reads.add(var := names[part.args[0].id])
                self.scalar_reads.update([var] if part.name == "item" else ())

    def _inline_call(self, call: s.Call, names: Namespace) -> Term:
        assert isinstance(call.definition, s.Function)
        arguments = (Term(arg, names) for arg in call.args)
        body, inner = self._instantiate_template(
            call.definition.body, names, dict(zip(call.definition.parameters, arguments, strict=True))
        )
        return self._enter_block(body, inner) if isinstance(body, s.Block) else Term(body, inner)

    def _enter_block(self, block: s.Block, names: Namespace) -> Term:
        """Define the `let` names of `block` in `names`, require its guards, and return its result."""
        for line in block.statements:
            if isinstance(line, s.Where):
                self.require(line.condition, names)
                continue
            value = Term(line.value, names)
            for index, target in enumerate(line.targets):
                terms = {"a": value, "b": _make_literal(index, names), "c": _make_literal(0, names)}
                selector = _SUBLIST if isinstance(target, s.Splat) else _ITEM if len(line.targets) > 1 else _A
                names[s.get_target_name(target).id].formula = self._instantiate_template(selector, names, terms)
        return Term(block.results[0] if len(block.results) == 1 else block, names)

    def _instantiate_template(self, template: s.Expr, names: Namespace, terms: dict[str, Term]) -> Term:
        self._call_count += 1
        inner = names.create_child(f"call {self._call_count}")
        for name, term in terms.items():
            inner[name].formula = term
        return Term(template, inner)

    def _request_neighbour(self, requests: list[tuple[Var, Term]], value: Term, ops: Term) -> None:
        requests += (
            (var, ops)
            for var, aspect, index in self._iter_constrained_vars(value, 0)
            if aspect == "value" and not index
        )

    def _add_comparison(self, left: Term, relation: str, right: Term) -> None:
        self.comparisons.append((left, relation, right))
        match left.expr, relation, right.expr:
            case s.Binary("%", dividend, divisor), "==", s.Literal(0):
                self.add_constraint(Term(dividend, left.names), "%", Term(divisor, left.names))
            case s.Call("op", (value,)), "==" | "in", _:
                self._request_neighbour(self.producers, Term(value, left.names), right)
            case s.Call("consumers", (value,)), "==", _:
                self._request_neighbour(self.consumers, Term(value, left.names), right)
            case _, "in", s.Call("consumers", (value,)):
                self._request_neighbour(self.consumers, Term(value, right.names), left)
            case s.Call("least" | "greatest", (value,)), _, _ if self.choices.draw_boolean("bounded", 0.7):
                self._request_neighbour(self.producers, Term(value, left.names), Term(_BOUNDED_OPS, left.names))
            case s.Call("broadcast", shapes), "==", _:
                for shape in shapes:
                    self.add_constraint(Term(shape, left.names), "into", right)
            case s.Call("abs", (s.Binary("-", a, b),)), "<" | "<=", _:
                fraction = _make_literal(self.choices.choose("offset", (0, 0, 0.9, -0.9)), left.names)
                for unknown, other in ((a, b), (b, a)):
                    terms = {"a": Term(other, left.names), "b": fraction, "c": right}
                    self.add_constraint(
                        Term(unknown, left.names), "==", self._instantiate_template(_OFFSET, left.names, terms)
                    )
            case s.Call("max", (s.Call("abs", (inner,)) | inner,)), ">" | ">=", _:
                if self.choices.draw_boolean("all elements", 0.5):
                    self.add_constraint(Term(inner, left.names), relation, right)
            case s.Call("sorted"), _, _ if relation != "==":
                pass
            case _:
                self.add_constraint(left, relation, right)
                if relation in _MIRRORED:
                    self.add_constraint(right, _MIRRORED[relation], left)

    def add_constraint(self, left: Term, relation: str, term: Term, depth: int = 0) -> None:
        """Constrain the variables in `left` so that `left relation term` holds.

        An equation is solved for each of its operands, so whichever is drawn last can satisfy it.
        """
        expr, names = left
        match expr:
            case _ if depth > _MAX_DEPTH:
                pass
            case s.Name(name) if is_variable(expr) and (formula := names[name].formula):
                self.add_constraint(formula, relation, term, depth + 1)
            case s.Call(definition=s.Function()):
                self.add_constraint(self._inline_call(expr, names), relation, term, depth + 1)
            case s.Choose(then, _, otherwise) if relation == "==":
                self.add_constraint(
                    Term(self.choices.choose("side", (otherwise, then, otherwise, otherwise)), names),
                    relation,
                    term,
                    depth + 1,
                )
            case s.Call("min" | "max", (clamped, _)) | s.Call("int" | "float", (clamped,)) if relation == "==":
                self.add_constraint(Term(clamped, names), relation, term, depth + 1)
            case s.ListOf(items) if relation == "==" and sum(isinstance(item, s.Splat) for item in items) <= 1:
                splat = next((index for index, item in enumerate(items) if isinstance(item, s.Splat)), len(items))
                for index, item in enumerate(items):
                    position = index if index <= splat else index - len(items)
                    terms = {
                        "a": term,
                        "b": _make_literal(position, names),
                        "c": _make_literal(len(items) - index - 1, names),
                    }
                    part, selector = (item.items, _SUBLIST) if isinstance(item, s.Splat) else (item, _ITEM)
                    if not isinstance(part, s.Literal):
                        self.add_constraint(
                            Term(part, names), "==", self._instantiate_template(selector, names, terms), depth + 1
                        )
            case s.Unary("-", operand) if relation in _MIRRORED:
                negated = self._instantiate_template(_NEGATIVE, names, {"a": term})
                self.add_constraint(Term(operand, names), _MIRRORED[relation], negated, depth + 1)
            case s.Binary(operator, a, b) if relation == "==" and operator in _SOLUTIONS:
                # Dimensions are bound early and much depends on them, so solve for another operand if there is one.
                is_dim = [
                    any(aspect != "value" for _, aspect, _ in self._iter_constrained_vars(Term(x, names), 0))
                    for x in (a, b)
                ]
                must_solve = [
                    isinstance(x, s.Literal) or is_other_dim
                    for x, is_other_dim in zip((b, a), is_dim[::-1], strict=True)
                ]
                for index, (unknown, other) in enumerate(((a, b), (b, a))):
                    if not is_dim[index] or must_solve[index]:
                        solved = self._instantiate_template(
                            _SOLUTIONS[operator][index], names, {"a": term, "b": Term(other, names)}
                        )
                        self.add_constraint(Term(unknown, names), "==", solved, depth + 1)
            case _:
                for var, aspect, subscript in self._iter_constrained_vars(left, 0):
                    var.constraints.append(Constraint(aspect, subscript, relation, term, self.is_hint))

    def _iter_constrained_vars(self, term: Term, depth: int) -> Iterator[tuple[Var, str, Term | None]]:
        """Yield (variable, aspect, index) if `term` is one aspect of a variable, such as its shape."""
        expr, names = term
        if depth > _MAX_DEPTH:
            return
        match expr:
            case s.Name(name) if is_variable(expr):
                var = names[name]
                yield from (
                    self._iter_constrained_vars(var.formula, depth + 1) if var.formula else [(var, "value", None)]
                )
            case s.Call(definition=s.Function()):
                yield from self._iter_constrained_vars(self._inline_call(expr, names), depth + 1)
            case s.Call("attr", (inner, s.Literal(str(attribute)))):
                for var, _, _ in self._iter_constrained_vars(Term(inner, names), depth + 1):
                    if var.call and (attribute in var.call.attrs or var.call.rest):
                        yield var.call.attrs.setdefault(attribute, names.create_var()).root, "value", None
            case s.Call(function, (inner,)) if function in _ASPECTS:
                for var, aspect, index in self._iter_constrained_vars(Term(inner, names), depth + 1):
                    if aspect == "value" and not index:
                        yield var, _ASPECTS[function], None
            case s.Index(base, _) | s.Sliced(base):
                for var, aspect, index in self._iter_constrained_vars(Term(base, names), depth + 1):
                    if aspect in ("value", "shape") and not index:
                        yield var, aspect, Term(expr, names)
