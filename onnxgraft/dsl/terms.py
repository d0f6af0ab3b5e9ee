"""Rules as plain terms, which can be matched against each other without any graph.

The analysis is conservative: terms that are not syntactically comparable are treated as different.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import plan_matching
from onnxgraft.dsl.vocabulary import COMMUTATIVE, RESERVED

Bindings = Mapping[str, s.Expr]

_MAX_FLATTENED_NODES = 2000  # of a rule with its names replaced by their definitions
_MAX_COMPARISON_STEPS = 5000  # of one comparison


@dataclass(frozen=True)
class Equation:
    """`pattern => result`, where the `conditions` (guards and types) hold. Its variables are unique to it."""

    pattern: s.Expr
    conditions: tuple[s.Expr, ...]
    result: s.Expr
    variables: frozenset[str]


class _LimitExceededError(Exception):
    pass


def to_equation(rule: s.Rule, owner: str, parameters: Sequence[str] = ()) -> Equation | None:
    """The equation of `rule`, with names prefixed by `owner`. None if it is not one tree, as with several roots."""
    steps = plan_matching(rule)
    lines = [line for line in rule.statements if isinstance(line, s.Bind | s.Let)]
    if len(rule.replacements) != 1 or any(step.search_root for step in steps):
        return None
    if any(isinstance(node, s.Fold | s.NonEmpty) for node in s.walk_tree(rule)):
        return None
    if any(len(line.targets) > 1 or isinstance(line.targets[0], s.Splat) for line in lines):
        return None
    definitions = {
        s.get_target_name(line.targets[0]).id: line.term if isinstance(line, s.Bind) else line.value for line in lines
    }
    root_names = s.get_subject_names(steps[0].line.targets[0])  # type: ignore[union-attr]
    if len(definitions) < len(lines) or rule.replacements[0].root.id not in root_names:
        return None
    definitions |= {
        child.name.id: child.term for line in lines for child in s.walk_tree(line) if isinstance(child, s.Label)
    }
    try:
        return _Flattener(
            definitions, f"{owner}/{rule.name}.", {name: f"{owner}.{name}" for name in parameters}
        ).flatten_rule(rule)
    except _LimitExceededError:
        return None


class _Flattener:
    def __init__(self, definitions: Bindings, prefix: str, parameter_names: Mapping[str, str]) -> None:
        self.definitions, self.prefix, self.parameter_names = definitions, prefix, parameter_names
        self.conditions: dict[s.Expr, None] = {}
        self.variables: set[str] = set()
        self.flattened: dict[str, s.Expr] = {}
        self.node_counts: dict[str, int] = {}
        self.node_count, self.wildcard_ids = 0, count()

    def flatten_rule(self, rule: s.Rule) -> Equation:
        pattern = self.flatten_term(rule.replacements[0].root)
        for line in rule.statements:
            if isinstance(line, s.Declare):
                self.flatten_term(line.typed)
            elif isinstance(line, s.Where):
                self.conditions |= dict.fromkeys(map(self.flatten_term, s.split_conjunction(line.condition)))
        result = self.flatten_term(rule.replacements[0].value)
        return Equation(pattern, tuple(self.conditions), result, frozenset(self.variables))

    def flatten_term(self, term: s.Expr) -> s.Expr:
        self.node_count += 1
        if self.node_count > _MAX_FLATTENED_NODES:
            raise _LimitExceededError
        match term:
            case s.Name(name) if name in self.definitions:
                return self._flatten_definition(name)
            case s.Name(name) if name in self.parameter_names:
                return s.Name(self.parameter_names[name])
            case s.Name(name) if name not in RESERVED:
                self.variables.add(
                    qualified_name := self.prefix + (f"_{next(self.wildcard_ids)}" if name == "_" else name)
                )
                return s.Name(qualified_name)
            case s.Label(name, _):
                return self._flatten_definition(name.id)
            case s.Typed(inner):
                typed = s.map_children(term, self.flatten_term)
                self.conditions[typed] = None
                return typed.term
            case s.Const(name):
                self.conditions[s.Call("is_const", (inner := self.flatten_term(name),))] = None
                return inner
            case s.Comprehension(names=names):
                return replace(
                    s.map_children(term, self.flatten_term), names=tuple(self.prefix + name for name in names)
                )
        return s.map_children(term, self.flatten_term)

    def _flatten_definition(self, name: str) -> s.Expr:
        """Flattened once, so that each `_` in it stays one name."""
        if name not in self.flattened:
            if name in self.node_counts:  # it is defined by itself
                raise _LimitExceededError
            self.node_counts[name], start = 0, self.node_count
            self.flattened[name] = self.flatten_term(self.definitions[name])
            self.node_counts[name] = self.node_count - start
        else:
            self.node_count += self.node_counts[name]
        return self.flattened[name]


def substitute_names(term: s.Expr, bindings: Bindings) -> s.Expr:
    if isinstance(term, s.Name):
        return bindings.get(term.id, term)
    return s.map_children(term, lambda child: substitute_names(child, bindings))


def iter_matches(general: Equation, term: s.Expr, facts: Sequence[s.Expr]) -> Iterator[Bindings]:
    """Yield the bindings with which `general` provably matches each instance of `term`, assuming `facts`."""
    matcher = _TermMatcher(general.variables, facts)
    try:
        for bindings in matcher.match_term(general.pattern, term, {}):
            yield from matcher.iter_implied(general.conditions, bindings)
    except _LimitExceededError:
        return


def is_same_term(a: s.Expr, b: s.Expr) -> bool:
    """Whether `a` and `b` are equal up to the order of commutative operands."""
    return any(True for _ in iter_matches(Equation(a, (), a, frozenset()), b, ()))


class _TermMatcher:
    def __init__(self, variables: frozenset[str], facts: Sequence[s.Expr]) -> None:
        self.variables, self.facts, self.steps = variables, facts, 0

    def iter_implied(self, conditions: Sequence[s.Expr], bindings: Bindings) -> Iterator[Bindings]:
        if not conditions:
            yield bindings
            return
        first, *others = conditions
        if (
            isinstance(first, s.Call)
            and first.name == "is_const"
            and self._is_const(substitute_names(first.args[0], bindings))
        ):
            yield from self.iter_implied(others, bindings)
            return
        for fact in self.facts:
            for extended in self.match_term(first, fact, bindings):
                yield from self.iter_implied(others, extended)

    def _is_const(self, term: s.Expr) -> bool:
        """An operator on constants is folded into one."""
        if isinstance(term, s.Op):
            return all(map(self._is_const, term.args))
        return isinstance(term, s.Literal) or s.Call("is_const", (term,)) in self.facts

    def match_term(self, general: s.Syntax, specific: s.Syntax, bindings: Bindings) -> Iterator[Bindings]:
        self.steps += 1
        if self.steps > _MAX_COMPARISON_STEPS:
            raise _LimitExceededError
        match general, specific:
            case s.Name(name), s.Expr() if name in self.variables and not isinstance(specific, s.Splat):
                if bindings.get(name, specific) == specific:
                    yield {**bindings, name: specific}
            case s.Op(), s.Op():
                yield from self._match_op(general, specific, bindings)
            case _ if type(general) is type(specific) and _get_scalar_fields(general) == _get_scalar_fields(specific):
                yield from self._match_sequence(list(s.get_children(general)), list(s.get_children(specific)), bindings)
        if isinstance(general, s.Alternatives):
            for option in general.options:
                yield from self.match_term(option, specific, bindings)
        elif isinstance(general, s.Op) and general.optional:
            yield from self.match_term(general.args[0], specific, bindings)

    def _match_op(self, general: s.Op, specific: s.Op, bindings: Bindings) -> Iterator[Bindings]:
        specific_attrs = {keyword.name: keyword.value for keyword in specific.keywords}
        general_attrs = {keyword.name: keyword.value for keyword in general.keywords}
        is_open = general.rest is not None
        if not set(specific.names) <= set(general.names) or specific.optional > general.optional:
            return
        if not general_attrs.keys() <= specific_attrs.keys() or (
            not is_open and (specific.rest or len(specific_attrs) > len(general_attrs))
        ):
            return
        is_commutative = general.any_order or (len(specific.args) == 2 and set(specific.names) <= COMMUTATIVE)
        if specific.any_order and not is_commutative:
            return
        if general.rest:
            others = tuple(keyword for keyword in specific.keywords if keyword.name not in general_attrs)
            rest = specific.rest if specific.rest and not others else s.Op((), (), others, specific.rest)
            if bindings.get(general.rest.id, rest) != rest:
                return
            bindings = {**bindings, general.rest.id: rest}
        for args in dict.fromkeys([specific.args, (*specific.args[1::-1], *specific.args[2:])][: 1 + is_commutative]):
            yield from self._match_sequence(
                [*general_attrs.values(), *general.args],
                [*map(specific_attrs.__getitem__, general_attrs), *args],
                bindings,
            )

    def _match_sequence(
        self, generals: Sequence[s.Syntax], specifics: Sequence[s.Syntax], bindings: Bindings
    ) -> Iterator[Bindings]:
        match generals, specifics:
            case [], []:
                yield bindings
            case [s.Splat(s.Name() as name)], _ if [type(item) for item in specifics] != [s.Splat]:
                yield from self.match_term(name, s.ListOf(tuple(specifics)), bindings)  # type: ignore[arg-type]
            case [general, *other_generals], [specific, *other_specifics]:
                for extended in self.match_term(general, specific, bindings):
                    yield from self._match_sequence(other_generals, other_specifics, extended)


def _get_scalar_fields(node: s.Syntax) -> list[object]:
    """The compared fields of `node`, excluding its children."""
    if isinstance(node, s.Comprehension):
        return [len(node.names), node.condition is None]
    values = node.get_compared_values()
    scalars = [value for value in values if not isinstance(value, s.Syntax) and not _is_syntax_tuple(value)]
    return [*scalars, *(value is None for value in values), getattr(node, "definition", None)]


def _is_syntax_tuple(value: object) -> bool:
    return type(value) is tuple and all(isinstance(item, s.Syntax) for item in value)
