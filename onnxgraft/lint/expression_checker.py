"""Infers the types of expressions, and reports mismatched kinds and unknown names.

A function is checked once with unconstrained parameters, and again at each call with the types of its arguments.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.operators import OUTPUT_COUNT
from onnxgraft.dsl.signature import Signature
from onnxgraft.dsl.source import GENERATED_SPAN, Span
from onnxgraft.dsl.vocabulary import CONSTANTS, FUNCTIONS
from onnxgraft.lint import kinds as k
from onnxgraft.lint.function_types import FUNCTION_TYPES, infer_elementwise
from onnxgraft.lint.kinds import Kind, NameSet, Requirement, StringLiteral, Type, Variables
from onnxgraft.lint.names import KnownNames, Problem, find_misspelt
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPES

type Producers = tuple[tuple[str, Signature], ...]

_DTYPE_ATTRIBUTE = re.compile(r"to|.*type|.*precision")  # the integer attributes that hold a dtype
_NEEDS_INDEX = k.NEEDS_NUMERIC._replace(description="a number or a list of numbers")


class Finding(NamedTuple):
    kind: str
    span: Span
    problem: Problem
    origin: Span  # differs from `span` for a mismatch inside a called function


class ExpressionChecker:
    """Infers the types of expressions, and collects `findings` and the `read_limits`."""

    def __init__(self, names: KnownNames) -> None:
        self.names = names
        self.findings: list[Finding] = []
        self.read_limits: set[str] = set()
        self._call: s.Call | None = None  # the outermost call whose function is being checked with its arguments
        self._is_conditional = False  # within that function, the arguments may rule out the current expression

    def report_mismatch(self, span: Span, message: str, severity: str = "error") -> None:
        if self._call and not self._is_conditional:
            message = f"calls '{self._call.name}', which then {message} ({span.location})"
            self.findings.append(Finding("type", self._call.span, Problem(severity, message), span))
        elif not self._call:
            self.findings.append(Finding("type", span, Problem(severity, message), span))

    def report_name(self, span: Span, problem: Problem | None) -> None:
        if problem:
            self.findings.append(Finding("name", span, problem, span))

    @contextmanager
    def _enter_branch(self) -> Iterator[None]:
        outer, self._is_conditional = self._is_conditional, self._call is not None
        yield
        self._is_conditional = outer

    def require_type(self, actual: Type, requirement: Requirement, span: Span, role: str) -> None:
        """Report unless `actual` meets `requirement`. `role` names the position of the operand at `span`."""
        operand = actual.get_leaf() if requirement.is_elementwise else actual
        operand = replace(operand, kinds=operand.kinds & ~Kind.NONE or operand.kinds)  # the result of op(x) is a string
        if not k.is_compatible(operand, requirement.type):
            is_dtype_code = k.is_compatible(operand, k.allow_dtype_codes(requirement.type))
            message = f"gives {actual.describe()} as {role}, which must be {requirement.description}"
            message += _suggest_fix(actual, requirement.type)
            self.report_mismatch(span, message, "warning" if is_dtype_code else "error")
        else:
            self._check_literals(actual.get_leaf(), requirement.type.get_leaf().names)

    def _check_literals(self, strings: Type, names: NameSet | None) -> None:
        for literal in strings.literals if names else ():
            assert names
            self.report_name(literal.span, self.names.check_name(literal.text, names))
            if names.category == "limit":
                self.read_limits.add(literal.text)

    def check_comparable(self, left: Type, right: Type, span: Span, is_ordering: bool = False) -> None:
        a, b = left.get_leaf(), right.get_leaf()
        self._check_literals(a, b.names)
        self._check_literals(b, a.names)
        if not b.kinds or (not is_ordering and Kind.NONE in (a.kinds, b.kinds)):
            return
        kinds = b.kinds & ~Kind.NONE | (k.NUMERIC_KINDS if b.kinds & k.NUMERIC_KINDS else Kind(0))
        if not k.is_compatible(a, Type(kinds)):
            is_dtype_code = k.is_compatible(a, k.allow_dtype_codes(Type(kinds)))
            fix = _suggest_fix(a, b) or _suggest_fix(b, a)
            message = f"compares {left.describe()} with {right.describe()}{fix}"
            self.report_mismatch(span, message, "warning" if is_dtype_code else "error")

    def check_expr(self, expr: s.Expr, variables: Variables, requirement: Requirement, role: str) -> Type:
        if isinstance(expr, s.Choose) and s.Name("none") not in (branches := (expr.then, expr.otherwise)):
            self.check_condition(expr.condition, variables)
            with self._enter_branch():
                return k.join_types([self.check_expr(branch, variables, requirement, role) for branch in branches])
        actual = self.infer_type(expr, variables)
        self.require_type(actual, requirement, expr.span, role)
        return actual

    def check_condition(self, expr: s.Expr, variables: Variables) -> None:
        self.check_expr(expr, variables, k.NEEDS_CONDITION, "a condition")

    def infer_type(self, expr: s.Expr, variables: Variables) -> Type:
        match expr:
            case s.Literal(value):
                return get_constant_type(value, expr.span)
            case s.Name(name):
                return variables.get(name) or _get_reserved_type(name)
            case s.Default():
                return k.NONE
            case s.ListOf(items):
                # The members of a set of operators have no position of their own.
                items = tuple(replace(item, span=expr.span) if item.span is GENERATED_SPAN else item for item in items)
                types = self._infer_items(items, variables)
                return k.make_list(k.join_types(types)) if _has_splat(items) else k.make_tuple(types)
            case s.Comprehension(item, names, sources, condition):
                inner = self._bind_loop_names(names, sources, variables)
                with self._enter_branch():
                    self.check_condition(condition or s.Name("true"), inner)
                    return k.make_list(self.infer_type(item, inner))
            case s.Block(statements, results):
                types = self._infer_block(statements, results, dict(variables))
                return types[0] if len(types) == 1 else k.make_tuple(types)
            case s.Fold():
                return self._infer_fold(expr, variables)
            case s.Op():
                return self._infer_node(expr, variables)
            case s.Rebuild(name, changes):
                node = self.infer_type(name, variables)
                for change in changes:
                    if change.name in variables or not _list_attribute_types(node.producers, change.name):
                        self.infer_type(change.value, variables)
                    else:
                        self._check_attribute(change, node.producers, variables)
                return Type(Kind.VALUE, producers=node.producers)
            case s.Call(definition=s.Function() as function):
                return self._infer_call(expr, function, variables)
            case s.Call():
                return self._infer_builtin_call(expr, variables)
            case s.Unary("not", operand):
                self.check_condition(operand, variables)
                return k.BOOLEAN
            case s.Binary("and" | "or", left, right):
                self.check_condition(left, variables)
                with self._enter_branch():
                    self.check_condition(right, variables)
                return k.BOOLEAN
            case s.Unary(symbol, operand):
                return self._infer_arithmetic(symbol, [operand], variables)
            case s.Binary(symbol, left, right):
                return self._infer_arithmetic(symbol, [left, right], variables)
            case s.Compare():
                self._check_comparison(expr, variables)
                return k.BOOLEAN
            case s.Choose(then, condition, otherwise):
                self.check_condition(condition, variables)
                with self._enter_branch():
                    return k.join_types([self.infer_type(then, variables), self.infer_type(otherwise, variables)])
            case s.Index() | s.Sliced():
                return self._infer_subscript(expr, variables)
        return k.ANY

    def _infer_items(self, items: Sequence[s.Expr], variables: Variables) -> list[Type]:
        """The type of each of `items`; for a splat, of its elements."""
        return [
            self.check_expr(item.items, variables, k.NEEDS_LIST, "the operand of '*'").get_element()
            if isinstance(item, s.Splat)
            else self.infer_type(item, variables)
            for item in items
        ]

    def _bind_loop_names(self, names: Sequence[str], sources: Sequence[s.Expr], variables: Variables) -> Variables:
        lists = (self.check_expr(source, variables, k.NEEDS_LIST, "the source of a loop") for source in sources)
        return variables | {name: source.get_element() for name, source in zip(names, lists, strict=True)}

    def _infer_block(self, lines: Sequence[s.Statement], results: Sequence[s.Expr], variables: Variables) -> list[Type]:
        self.check_guards(lines, variables)
        return [self.infer_type(result, variables) for result in results]

    def _infer_fold(self, fold: s.Fold, variables: Variables) -> Type:
        initial = [self.infer_type(keyword.value, variables) for keyword in fold.carried]
        inner = self._bind_loop_names(fold.names, fold.sources, variables)
        inner |= {keyword.name: k.ANY for keyword in fold.carried}  # an iteration may change the kind
        with self._enter_branch():
            results = self._infer_block(fold.body.statements, fold.body.results, inner)
        types = [*map(k.join_types, zip(initial, results, strict=False)), *map(k.make_list, results[len(initial) :])]
        return types[0] if len(types) == 1 else k.make_tuple(types)

    def check_guards(self, lines: Sequence[s.Statement], variables: Variables) -> None:
        """Check the `let` and `where` of `lines`, and add the names that they bind to `variables`."""
        for line in lines:
            if isinstance(line, s.Where):
                self.check_condition(line.condition, variables)
            elif isinstance(line, s.Let):
                names = [s.get_target_name(target).id for target in line.targets]
                variables.update(zip(names, self._infer_targets(line, variables), strict=True))

    def _infer_targets(self, line: s.Let, variables: Variables) -> Sequence[Type]:
        value, has_splat = self.infer_type(line.value, variables), _has_splat(line.targets)
        if len(line.targets) == 1 and not has_splat:
            return [value]
        if isinstance(line.value, s.Op | s.Rebuild):
            value = k.make_list(k.VALUE)
        self.require_type(value, k.NEEDS_LIST, line.value.span, "the value to unpack")
        if value.items is not None and not has_splat:
            if len(value.items) == len(line.targets):
                return value.items
            if value.kinds == Kind.LIST:
                self.report_mismatch(line.span, f"unpacks {len(value.items)} item(s) into {len(line.targets)} names")
        element = replace(value.get_element(), literals=())
        return [k.make_list(element) if isinstance(target, s.Splat) else element for target in line.targets]

    def _infer_arithmetic(self, symbol: str, operands: Sequence[s.Expr], variables: Variables) -> Type:
        role = f"an operand of '{symbol}'"
        return infer_elementwise([self.check_expr(operand, variables, k.NEEDS_NUMERIC, role) for operand in operands])

    def _check_comparison(self, comparison: s.Compare, variables: Variables) -> None:
        types = [self.infer_type(operand, variables) for operand in comparison.operands]
        for index, symbol in enumerate(comparison.operators):
            left, right = types[index : index + 2]
            if symbol in ("in", "not in"):
                self.require_type(
                    right, k.NEEDS_LIST, comparison.operands[index + 1].span, f"the operand of '{symbol}'"
                )
                right = right.get_element()
            self.check_comparable(left, right, comparison.span, is_ordering=symbol[0] in "<>")

    def _infer_subscript(self, expr: s.Index | s.Sliced, variables: Variables) -> Type:
        base = self.infer_type(expr.base, variables)
        if base.kinds == Kind.STRING or base.kinds == Kind.STRING | Kind.NONE:
            return k.STRING
        self.require_type(base, k.NEEDS_LIST, expr.base.span, "the base of '[...]'")
        element = replace(base.get_element(), literals=())  # the selected ones are unknown
        sublist = Type(base.kinds & ~Kind.VALUE | Kind.LIST, element)
        if isinstance(expr, s.Sliced):
            for bound in filter(None, (expr.start, expr.stop, expr.step)):
                self.check_expr(bound, variables, _allow_none(k.NEEDS_NUMBER), "a bound of a slice")
            return sublist
        index = self.check_expr(expr.index, variables, _NEEDS_INDEX, "an index")
        match expr.index:
            case s.Literal(int(position)) if base.kinds == Kind.LIST and position < len(base.items or ()):
                return (base.items or ())[position]
        return element if index.kinds == Kind.NUMBER else k.join_types([element, sublist])

    def get_producers(self, call: s.Op) -> Producers:
        """The operators of `call` with their signatures, or none if one is unknown. Reports a misspelt one."""
        signatures = {op: self.names.get_signature(op) for op in call.names}
        for op in (op for op, signature in signatures.items() if not signature and call.names != s.ANY_OPERATOR):
            self.report_name(call.span, self.names.check_name(op, NameSet("operator")))
        known = tuple((op, signature) for op, signature in signatures.items() if signature)
        return known if len(known) == len(signatures) else ()

    def _infer_node(self, call: s.Op, variables: Variables) -> Type:
        producers = self.get_producers(call)
        for index, (arg, actual) in enumerate(zip(call.args, self._infer_items(call.args, variables), strict=True)):
            formal = producers[0][1].get_input(index) if producers else None
            accepts_strings = not formal or not formal.dtypes or DTYPES["string"] in formal.dtypes
            kinds = k.NUMERIC_KINDS | Kind.NONE | (Kind.STRING if accepts_strings else Kind(0))
            role = f"an input of {call.names[0]}"
            self.require_type(actual, k.NEEDS_OPERAND._replace(type=Type(kinds)), arg.span, role)
        for keyword in call.keywords:
            self._check_attribute(keyword, producers, variables)
        if call.rest:
            requirement = Requirement(Type(Kind.ATTRIBUTES | Kind.NONE), "the attributes that a pattern's '**' binds")
            self.check_expr(call.rest, variables, requirement, "the operand of '**'")
        node = Type(Kind.VALUE, producers=producers)
        return k.make_list(node) if any(keyword.name == OUTPUT_COUNT for keyword in call.keywords) else node

    def _check_attribute(self, keyword: s.Keyword, producers: Producers, variables: Variables) -> None:
        expected = get_attribute_type(producers, keyword.name)
        leaf = expected.get_leaf()
        if leaf.kinds & k.NUMERIC_KINDS:
            leaf = replace(leaf, kinds=leaf.kinds | k.NUMERIC_KINDS)
        # One number may be given as a list of one, but a list must be a list.
        is_list = expected.kinds == Kind.LIST
        accepted = replace(k.NEEDS_LIST.type, element=leaf) if is_list else leaf
        requirement = _allow_none(Requirement(accepted, expected.describe(), is_elementwise=not is_list))
        self.check_expr(keyword.value, variables, requirement, f"the attribute '{keyword.name}'")

    def _infer_call(self, call: s.Call, function: s.Function, variables: Variables) -> Type:
        arguments = dict(zip(function.parameters, self._infer_items(call.args, variables), strict=True))
        outer, self._call = self._call, self._call or call
        result = self.infer_type(function.body, arguments)
        self._call = outer
        return result

    def _infer_builtin_call(self, call: s.Call, variables: Variables) -> Type:
        arguments = self._infer_items(call.args, variables)
        parameters, result = FUNCTION_TYPES[call.name]
        formal_names = [name.strip("*?") for name in FUNCTIONS[call.name].parameters.split()]
        for index, (arg, actual) in enumerate(zip(call.args, arguments, strict=True)):
            role = f"the argument '{formal_names[min(index, len(formal_names) - 1)]}' of '{call.name}'"
            self.require_type(actual, parameters[min(index, len(parameters) - 1)], arg.span, role)
        match call.name, arguments:
            case "attr", [node, name]:
                return self._infer_attribute(node, name)
            case "index", [items, item]:
                self.check_comparable(item, items.get_element(), call.span)
            case "limit", [name, _] if name.literals and all(literal.text != "rank" for literal in name.literals):
                self.report_mismatch(call.args[1].span, "gives an operator to a limit other than 'rank'", "warning")
        if callable(result):
            return k.ANY if _has_splat(call.args) else result(arguments)
        return result

    def _infer_attribute(self, node: Type, name: Type) -> Type:
        producers = () if self._is_conditional else node.producers
        for literal in name.literals:
            self.report_name(literal.span, self.names.check_attribute(literal.text, producers))
        return get_attribute_type(producers, name.literals[0].text) if len(name.literals) == 1 else k.ANY


def get_constant_type(value: Any, span: Span) -> Type:
    if isinstance(value, tuple):
        return k.make_list(k.join_types(get_constant_type(element, span) for element in value))
    if isinstance(value, str):
        return Type(Kind.STRING, literals=(StringLiteral(value, span),))
    return k.NONE if value is None else k.BOOLEAN if isinstance(value, bool) else k.NUMBER


def _get_reserved_type(name: str) -> Type:
    if name in DTYPES or name in DTYPE_CLASSES:
        return k.DTYPE if name in DTYPES else k.make_list(k.DTYPE)
    if name in CONSTANTS:
        return get_constant_type(CONSTANTS[name], GENERATED_SPAN)
    return k.NUMBER if name == "opset" else k.ANY


def _list_attribute_types(producers: Producers, name: str) -> list[Type]:
    number = Type(Kind.NUMBER | Kind.DTYPE) if _DTYPE_ATTRIBUTE.fullmatch(name) else k.NUMBER
    string = Type(Kind.STRING, names=NameSet("attribute value", tuple(op for op, _ in producers), name))
    types = {"int": number, "float": k.NUMBER, "string": string, "tensor": k.VALUE}
    types |= {f"{kind}s": k.make_list(element) for kind, element in types.items()}
    attributes = (signature.attributes[name] for _, signature in producers if name in signature.attributes)
    return [types.get(attribute.kind, k.ANY) for attribute in attributes]


def get_attribute_type(producers: Producers, name: str) -> Type:
    return k.join_types(_list_attribute_types(producers, name) or [k.ANY])


def _has_splat(items: Sequence[s.Expr]) -> bool:
    return any(isinstance(item, s.Splat) for item in items)


def _allow_none(requirement: Requirement) -> Requirement:
    return requirement._replace(type=replace(requirement.type, kinds=requirement.type.kinds | Kind.NONE))


def _suggest_fix(actual: Type, expected: Type) -> str:
    """A message suffix for an operand of the type `actual` where one of `expected` belongs."""
    text = next((literal.text for literal in actual.get_leaf().literals), None)
    if text is not None and Kind.DTYPE in expected.get_leaf().kinds and Kind.NUMBER not in expected.get_leaf().kinds:
        names = [*DTYPES, *DTYPE_CLASSES]
        return f"; write {text if text in names else find_misspelt(text, names) or 'a dtype'} without quotes"
    if actual.kinds == Kind.STRING and expected.kinds & Kind.LIST and Kind.STRING in expected.get_leaf().kinds:
        return f'; write ["{text or "..."}"]'
    if text is not None and expected.kinds == Kind.VALUE and text[:1].isupper():
        return "; write op(x) for the operator of x"
    if text is not None and Kind.NUMBER in expected.kinds:
        return f'; write a number or a variable without quotes, not "{text}"'
    if actual.kinds == Kind.LIST and actual.element == k.BOOLEAN:
        return "; write all(...) or any(...)"
    return ""
