"""Infers the types of the variables that patterns bind, and checks whole rules and definitions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import is_variable
from onnxgraft.dsl.source import Span
from onnxgraft.lint import kinds as k
from onnxgraft.lint.expression_checker import ExpressionChecker, get_attribute_type, get_constant_type
from onnxgraft.lint.kinds import Kind, Type, Variables
from onnxgraft.lint.names import KnownNames, Problem, find_misspelt
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPES

_DTYPE_NAMES = (*DTYPES, *DTYPE_CLASSES, "scalar")


@dataclass
class _Scope:
    variables: Variables
    computed_names: frozenset[str]  # parameters and `let` names, which a pattern reads instead of binding
    value_tests: list[tuple[s.Expr, Type]] = field(default_factory=list)  # checked once every name is bound


class RuleChecker(ExpressionChecker):
    def __init__(self, names: KnownNames) -> None:
        super().__init__(names)
        self._pattern_types: dict[int, tuple[Type, list[Type]]] = {}  # of the subject and parameters, by definition

    def check_rule(self, rule: s.Rule, parameters: Mapping[str, Any], span: Span) -> None:
        """`parameters` are the defaults of the capability that is declared at `span`."""
        variables = {name: get_constant_type(value, span) for name, value in parameters.items()}
        self._check_body(None, rule.statements, variables)
        for line in rule.replacements:
            self.check_expr(line.value, variables, k.NEEDS_OPERAND, "a replacement")

    def check_definition(self, definition: s.Definition) -> None:
        match definition:
            case s.Function(_, parameters, body):
                self.infer_type(body, dict.fromkeys(parameters, k.ANY))
            case s.Pattern(_, _, cases):
                for case in cases:
                    self._check_body(case.term, case.statements, {})
            case s.Operator():
                self._check_operator(definition)

    def _check_operator(self, operator: s.Operator) -> None:
        variables = dict.fromkeys(operator.inputs, k.VALUE)
        if operator.is_variadic:
            variables[operator.inputs[-1]] = k.make_list(k.VALUE)
        for attribute in operator.attributes:
            self.infer_type(attribute.value, {})
            variables[attribute.name] = k.ANY  # a call may give another kind than the default
        self._check_body(None, operator.statements, variables)
        for result in operator.results:
            self.check_expr(result, variables, k.NEEDS_OPERAND, "a result")
        for typed in operator.result_types:
            self.check_expr(typed.dtype or s.Name("_"), variables, k.NEEDS_DTYPE, "a result's type")
            self.check_expr(typed.dims or s.Name("_"), variables, k.NEEDS_NUMBERS, "a result's shape")

    def _check_body(self, term: s.Expr | None, lines: Sequence[s.Statement], variables: Variables) -> Type:
        """Bind the names of the pattern `term` and of `lines` in `variables`. Returns the type that `term` matches."""
        lets = (line for line in lines if isinstance(line, s.Let))
        let_names = (s.get_target_name(target).id for line in lets for target in line.targets)
        scope = _Scope(variables, frozenset([*variables, *let_names]))
        subject = self._bind_pattern(term, k.ANY, scope) if term else k.ANY
        for line in lines:
            if isinstance(line, s.Bind):
                self._bind_line(line, scope)
        for line in lines:
            if isinstance(line, s.Declare):
                self._bind_annotation(line.typed, scope)
        self.check_guards(lines, variables)
        for line in lines:
            if isinstance(line, s.NonEmpty):
                for name in line.names:
                    self.check_expr(name, variables, k.NEEDS_TENSOR, "the operand of 'nonempty'")
            elif isinstance(line, s.Hint):
                self.infer_type(line.term, variables)
        for expr, expected in scope.value_tests:
            self.check_comparable(expected, self.infer_type(expr, variables), expr.span)
        return subject

    def _bind_line(self, line: s.Bind, scope: _Scope) -> None:
        if s.is_consumer_line(line):
            self._bind_pattern(line.term, k.make_list(k.VALUE), scope)
            node = k.VALUE
        else:
            node = self._bind_pattern(line.term, k.VALUE, scope)
        for target in line.targets:
            target_type = k.make_list(node) if isinstance(target, s.Splat) else node
            self._bind_pattern(s.get_target_name(target), target_type, scope)

    def _bind_pattern(self, term: s.Expr, subject: Type, scope: _Scope) -> Type:
        """Bind the names of `term`, matched against `subject`. Returns `subject`, narrowed by `term`."""
        match term:
            case s.Name("_") | s.Default():
                pass
            case s.Name(name) if is_variable(term) and name not in scope.computed_names:
                self._bind_variable(term, subject, scope)
            case s.Const(name):
                return self._bind_pattern(name, replace(subject, kinds=subject.kinds | Kind.STRING), scope)
            case s.Label(name, inner):
                return self._bind_pattern(name, self._bind_pattern(inner, subject, scope), scope)
            case s.Typed(inner):
                self._bind_annotation(term, scope)
                return self._bind_pattern(inner, subject, scope)
            case s.Alternatives(options):
                return self._bind_alternatives(options, subject, scope)
            case s.Repeat(call, min_count):
                return self._bind_alternatives([call, *call.args[: int(min_count == 0)]], subject, scope)
            case s.Op():
                self.require_type(subject, k.NEEDS_VALUE, term.span, "the subject of an operator pattern")
                return self._bind_node(term, scope)
            case s.Call(_, args, s.Pattern() as definition):
                matched, parameters = self._infer_pattern(definition)
                for arg, parameter in zip(args, parameters, strict=True):
                    self._bind_pattern(arg, parameter, scope)
                return matched if matched.producers else subject
            case s.ListOf(items):
                self.require_type(subject, k.NEEDS_LIST, term.span, "the subject of a list pattern")
                self._bind_elements(items, subject.get_element(), scope)
            case s.Comprehension(item, names, sources, None) if all(isinstance(x, s.Name) for x in sources):
                self._bind_repetition(item, dict(zip(names, sources, strict=True)), subject, scope)
            case _:
                scope.value_tests.append((term, subject))
        return subject

    def _bind_variable(self, name: s.Name, subject: Type, scope: _Scope) -> None:
        """A repeated variable has the type of each occurrence, so a known producer remains known."""
        if bound := scope.variables.get(name.id):
            self.check_comparable(bound, subject, name.span)
            subject = replace(k.join_types([bound, subject]), producers=bound.producers or subject.producers)
        scope.variables[name.id] = subject

    def _bind_alternatives(self, options: Sequence[s.Expr], subject: Type, scope: _Scope) -> Type:
        branches = [replace(scope, variables=dict(scope.variables)) for _ in options]
        types = [self._bind_pattern(option, subject, branch) for option, branch in zip(options, branches, strict=True)]
        for name in {name for branch in branches for name in branch.variables}:
            scope.variables[name] = k.join_types(branch.variables.get(name, k.NONE) for branch in branches)
        return k.join_types(types)

    def _bind_elements(self, items: Sequence[s.Expr], element: Type, scope: _Scope) -> None:
        for item in items:
            if isinstance(item, s.Splat):
                self._bind_pattern(item.items, k.make_list(element), scope)
            else:
                self._bind_pattern(item, element, scope)

    def _bind_repetition(self, item: s.Expr, lists: Mapping[str, s.Expr], subject: Type, scope: _Scope) -> None:
        shared = {name: bound for name, bound in scope.variables.items() if name not in lists}
        inner = _Scope(shared, scope.computed_names.difference(lists))
        self._bind_pattern(item, subject.get_element(), inner)
        for expr, expected in inner.value_tests:
            self.check_comparable(expected, self.infer_type(expr, inner.variables), expr.span)
        scope.variables.update({name: bound for name, bound in inner.variables.items() if name not in lists})
        for name, source in lists.items():
            self._bind_pattern(source, k.make_list(inner.variables.get(name, k.ANY)), scope)

    def _bind_annotation(self, typed: s.Typed, scope: _Scope) -> None:
        if typed.dtype and typed.dtype.id not in _DTYPE_NAMES:
            self._bind_pattern(typed.dtype, k.DTYPE, scope)
            if intended := find_misspelt(typed.dtype.id, _DTYPE_NAMES):
                message = f"binds any dtype to the variable '{typed.dtype.id}'; did you mean '{intended}'?"
                self.report_name(typed.dtype.span, Problem("warning", message))
        self._bind_elements(typed.dims.items if typed.dims else (), k.NUMBER, scope)

    def _bind_node(self, call: s.Op, scope: _Scope) -> Type:
        producers = self.get_producers(call)
        self._bind_elements(call.args, k.VALUE, scope)
        for keyword in call.keywords:
            self._bind_pattern(keyword.value, get_attribute_type(producers, keyword.name), scope)
        self._bind_pattern(call.rest or s.Name("_"), k.ATTRIBUTES, scope)
        return k.VALUE if call.optional else Type(Kind.VALUE, producers=producers)

    def _infer_pattern(self, definition: s.Pattern) -> tuple[Type, list[Type]]:
        """The types of the subject and the parameters. Findings are left to `check_definition`."""
        if id(definition) not in self._pattern_types:
            findings, self.findings = self.findings, []
            rows = []
            for case in definition.cases:
                variables: Variables = {}
                subject = self._check_body(case.term, case.statements, variables)
                rows.append([subject, *(variables.get(name, k.ANY) for name in definition.parameters)])
            subject, *parameters = map(k.join_types, zip(*rows, strict=True))
            self._pattern_types[id(definition)], self.findings = (subject, parameters), findings
        return self._pattern_types[id(definition)]
