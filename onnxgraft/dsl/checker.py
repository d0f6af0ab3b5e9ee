"""Validates a parsed rule, and resolves its names to produce a self-contained tree."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.former_names import get_current_name
from onnxgraft.dsl.namespace import Namespace
from onnxgraft.dsl.operators import Operators, check_operator_declaration, resolve_call
from onnxgraft.dsl.plan import iter_bound_names, plan_matching
from onnxgraft.dsl.source import RuleError
from onnxgraft.dsl.vocabulary import FUNCTIONS, RESERVED
from onnxgraft.errors import format_suggestion
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPES

MAX_RULE_NODES = 5000  # with sub-patterns and functions expanded
MAX_CALL_DEPTH = 16

_ARITHMETIC = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}


class Checker:
    """Checks rules against the definitions of one pack, and the checked ones that `namespace` provides."""

    def __init__(self, operators: Operators, definitions: Iterable[s.Definition], namespace: Namespace) -> None:
        self.namespace = namespace
        self.operators = operators
        self._unchecked: dict[str, s.Definition] = {}
        for definition in definitions:
            if previous := self._unchecked.get(definition.name):
                raise RuleError(definition.span, f"'{definition.name}' is already defined at {previous.span.location}")
            _check_definition_name(definition, operators)
            namespace.reject_redefinition(definition)
            self._unchecked[definition.name] = definition
        self.definitions: dict[str, s.Definition] = {}
        self._in_progress: list[str] = []
        self._node_counts: dict[int, int] = {}
        for definition in self._unchecked.values():
            self.lookup(definition.name, definition)

    def check_rule(self, rule: s.Rule, parameters: Iterable[str] = ()) -> s.Rule:
        scope = _Scope(self, rule.statements, parameter_names=parameters)
        statements = scope.check_statements()
        replacements = tuple(replace(line, value=scope.check_expr(line.value)) for line in rule.replacements)
        checked = replace(rule, statements=statements, replacements=replacements)
        self._check_size(checked)
        plan_matching(checked)
        return checked

    def lookup(self, name: str, reference: s.Syntax) -> s.Definition | None:
        if name not in self.definitions and name in self._unchecked:
            if name in self._in_progress:
                raise RuleError(reference.span, f"'{name}' is defined in terms of itself")
            if len(self._in_progress) > MAX_CALL_DEPTH:
                raise RuleError(reference.span, f"definitions call each other more than {MAX_CALL_DEPTH} deep")
            self._in_progress.append(name)
            self.definitions[name] = self._check_definition(self._unchecked[name])
            self._check_size(self.definitions[name])
            self._in_progress.pop()
        if name in self.definitions or (name in FUNCTIONS and not FUNCTIONS[name].can_be_redefined):
            return self.definitions.get(name)
        return self.namespace.resolve_name(name, reference.span)

    def find_operator(self, op: str, reference: s.Syntax) -> s.Operator | None:
        """The definition of the node operator `op`, which need not be visible at `reference`."""
        name = op.removeprefix(f"{s.INTERNAL_DOMAIN}.")
        definition = self.lookup(name, reference) if name in self._unchecked else self.namespace.find_operator(name)
        return definition if isinstance(definition, s.Operator) else None

    def list_names(self, reference: s.Syntax, *definition_types: type) -> list[str]:
        """The names of the definitions of `definition_types` that are visible at `reference`."""
        visible = self.namespace.list_visible(reference.span.source.path) | self._unchecked
        return [name for name, definition in visible.items() if isinstance(definition, definition_types)]

    def resolve_members(self, name: str, reference: s.Syntax) -> list[str]:
        """The operators that the capitalised `name` denotes. Errors point at `reference`."""
        match self.lookup(name, reference):
            case s.OpSet(_, members):
                return [member.id for member in members]
            case s.Operator() as operator:
                return [operator.op]
        span = reference.span
        span = span._replace(end=span.start + len(name)) if span.text.startswith(name) else span
        if not self.operators.get_published_signature(name):
            self.namespace.reject_hidden_name(name, span)
        if self.operators.is_unknown(name):
            choices = [*self.operators.list_names(name), *self.list_names(reference, s.OpSet, s.Operator)]
            raise RuleError(span, f"unknown operator '{name}'{format_suggestion(name, choices)}")
        return [name]

    def _check_definition(self, definition: s.Definition) -> s.Definition:
        match definition:
            case s.OpSet(_, members):
                names = dict.fromkeys(name for member in members for name in self.resolve_members(member.id, member))
                return replace(definition, members=tuple(map(s.Name, names)))
            case s.Function(_, parameters, value):
                return replace(definition, body=_Scope(self, (), parameter_names=parameters).check_expr(value))
            case s.Pattern(_, parameters, cases):
                return replace(definition, cases=tuple(self._check_case(case, parameters) for case in cases))
            case s.Operator(_, inputs, _, attributes, statements, results):
                if binds := [line for line in statements if isinstance(line, s.Bind)]:
                    raise RuleError(binds[0].span, "an operator's body matches nothing; use 'let'")
                if lines_of_rules := [line for line in statements if isinstance(line, s.NonEmpty)]:
                    raise RuleError(lines_of_rules[0].span, "'nonempty' belongs in a rule")
                defaults = tuple(s.map_children(attribute, _Scope(self, ()).check_expr) for attribute in attributes)
                scope = _Scope(
                    self, statements, parameter_names=[*inputs, *(attribute.name for attribute in attributes)]
                )
                lines = scope.check_statements()
                return replace(
                    definition,
                    attributes=defaults,
                    statements=lines,
                    results=tuple(map(scope.check_expr, results)),
                    result_types=tuple(map(scope.check_result_type, definition.result_types)),
                )

    def _check_case(self, case: s.Case, parameters: tuple[str, ...]) -> s.Case:
        scope = _Scope(self, case.statements, case.term)
        checked = replace(case, term=scope.check_pattern(case.term), statements=scope.check_statements())
        if missing := [name for name in parameters if name not in scope.matched | scope.computed]:
            raise RuleError(case.span, f"this case gives '{missing[0]}' no value; add 'let {missing[0]} = none'")
        return checked

    def _check_size(self, node: s.Syntax) -> int:
        if id(node) not in self._node_counts or isinstance(node, s.Rule):
            self._node_counts[id(node)] = self._count_nodes(node)
        if self._node_counts[id(node)] > MAX_RULE_NODES:
            raise RuleError(node.span, f"with its calls expanded, this has over {MAX_RULE_NODES} parts")
        return self._node_counts[id(node)]

    def _count_nodes(self, node: s.Syntax) -> int:
        """The size of `node`, with its calls inlined and its repetitions unrolled."""
        if isinstance(node, s.Repeat):
            link = replace(node.call, args=node.call.args[1:])
            return node.max_count * self._count_nodes(link) + self._count_nodes(node.call.args[0])
        definition = getattr(node, "definition", None)
        return (self._check_size(definition) if definition else 1) + sum(map(self._count_nodes, s.get_children(node)))


def _check_definition_name(definition: s.Definition, operators: Operators) -> None:
    name, capitalised = definition.name, isinstance(definition, s.OpSet | s.Operator)
    if name.rpartition(".")[2][0].isupper() != capitalised:
        raise RuleError(definition.span, f"'{name}' must start with a {'capital' if capitalised else 'small'} letter")
    if isinstance(definition, s.Operator):
        check_operator_declaration(definition, operators)
    elif (name in FUNCTIONS and not FUNCTIONS[name].can_be_redefined) or (
        capitalised and not operators.is_unknown(name)
    ):
        raise RuleError(definition.span, f"'{name}' is built in; choose another name")


class _Scope:
    """The scope of one rule, case, function or operator."""

    def __init__(
        self,
        checker: Checker,
        lines: tuple[s.Statement, ...],
        term: s.Expr | None = None,
        parameter_names: Iterable[str] = (),
    ) -> None:
        self.checker = checker
        self.lines = lines
        self.parameters = set(parameter_names)
        self.computed = {s.get_target_name(t).id for line in lines if isinstance(line, s.Let) for t in line.targets} - {
            "_"
        }
        patterns: list[s.Syntax] = [line for line in lines if isinstance(line, s.Bind | s.Declare)]
        patterns += [term] if term else []
        names = {name for child in patterns for name in iter_bound_names(child, self._is_pattern)}
        self.matched = names - self.computed - self.parameters
        self.visible = self.matched | self.parameters | self.computed
        self.nodes: dict[str, s.Op] = {}  # the names that `with` can rebuild

    def check_statements(self) -> tuple[s.Statement, ...]:
        # Patterns first, since `with` needs their resolved form; they may use any `let`.
        patterns = {
            id(line): self._check_matching_statement(line)
            for line in self.lines
            if not isinstance(line, s.Let | s.Where)
        }
        self.visible -= self.computed - self.parameters
        return tuple(patterns.get(id(line)) or self._check_computing_statement(line) for line in self.lines)

    def _check_matching_statement(self, line: s.Statement) -> s.Statement:
        if isinstance(line, s.Hint):  # hints may share dimension names
            shapes = [
                statement.term.dims
                for statement in self.lines
                if isinstance(statement, s.Hint) and type(statement.term) is s.Typed
            ]
            dim_names = [name for shape in shapes if shape for name in iter_bound_names(shape, self._is_pattern)]
            return replace(
                line, term=self._check_with_names(tuple(set(dim_names) - self.visible), self.check_pattern, line.term)
            )
        if isinstance(line, s.NonEmpty):
            return s.map_children(line, self.check_expr)
        if not isinstance(line, s.Bind):
            return s.map_children(line, self.check_pattern)
        self._check_not_infix(line.term)
        term = self.check_pattern(line.term)
        for name in map(s.get_target_name, line.targets):
            self._check_undefined(name, self.computed | self.parameters)
        has_multiple_outputs = len(line.targets) > 1 or isinstance(line.targets[0], s.Splat)
        if isinstance(call := s.unwrap_term(term), s.Op):
            self.nodes.update((s.get_target_name(target).id, call) for target in line.targets)
            self._check_outputs(line.targets, call)
        if s.is_consumer_line(line):
            assert isinstance(term, s.Comprehension)
            if term.condition or not isinstance(s.unwrap_term(term.item), s.Op | s.Call | s.Alternatives | s.Repeat):
                raise RuleError(term.span, "a list of consumers is written '*ys = [Op(x, c) for c in cs]'")
        elif has_multiple_outputs and (not isinstance(term, s.Op) or term.optional):
            raise RuleError(line.span, "only a plain operator call has several outputs")
        return replace(line, term=term)

    def _check_computing_statement(self, line: s.Statement) -> s.Statement:
        if not isinstance(line, s.Let):
            return s.map_children(line, self.check_expr)
        value = self.check_expr(line.value)
        if isinstance(value, s.Op):
            self._check_outputs(line.targets, value)
        unpacks_exactly = len(line.targets) > 1 and not isinstance(line.targets[-1], s.Splat)
        if isinstance(value, s.Fold) and unpacks_exactly and 1 < len(value.body.results) != len(line.targets):
            raise RuleError(line.span, f"this fold has {len(value.body.results)} results, not {len(line.targets)}")
        for name in map(s.get_target_name, line.targets):
            self._check_undefined(name, self.visible)
            self.visible |= {name.id} - {"_"}
        return replace(line, value=value)

    def _check_undefined(self, name: s.Name, defined_names: set[str]) -> None:
        if name.id in RESERVED or name.id in defined_names:
            raise RuleError(name.span, f"'{name.id}' already has a meaning; choose another name")

    def _check_outputs(self, targets: tuple[s.Name | s.Splat, ...], call: s.Op) -> None:
        named = [target for target in targets if isinstance(target, s.Name)]
        for name in call.names:
            signature = self.checker.operators.get_signature(name, call.definition)
            if signature and len(named) > signature.max_outputs:
                raise RuleError(named[-1].span, f"{name} has at most {signature.max_outputs} output(s)")

    def _check_not_infix(self, term: s.Expr) -> None:
        """Reject a `term` such as `a * b` in a pattern, unless it is arithmetic on names that are bound elsewhere."""
        match term:
            case s.Binary(symbol, left, right) if symbol in _ARITHMETIC:
                names = {operand.id for operand in (left, right) if isinstance(operand, s.Name)}
                is_unbound = names and not names & (self.visible | RESERVED)
                if is_unbound or isinstance(left, s.Op | s.Const) or isinstance(right, s.Op | s.Const):
                    message = (
                        f"'{symbol}' computes with what is already bound; {_ARITHMETIC[symbol]}(a, b) matches a node"
                    )
                    raise RuleError(term.span, message)

    def _is_pattern(self, call: s.Call) -> bool:
        return isinstance(self.checker.lookup(call.name, call), s.Pattern)

    def check_pattern(self, term: s.Expr) -> s.Expr:
        match term:
            case s.Name("_") | s.Default():
                return term
            case s.Const(name) | s.Label(name, _) if name.id in RESERVED:
                self._check_undefined(name, set())
            case s.Op():
                for arg in term.args:
                    self._check_not_infix(arg)
                call = self._check_op(s.map_children(term, self.check_pattern), matching=True)
                if call.optional and (not call.args or isinstance(call.args[0], s.Splat)):
                    raise RuleError(
                        term.span,
                        "an optional operator needs a first input, which matches where the operator is absent",
                    )
                return call
            case s.Call(name, _) if self._is_pattern(term):
                definition = self.checker.lookup(name, term)
                assert isinstance(definition, s.Pattern)
                return replace(
                    self._check_arity(s.map_children(term, self.check_pattern), definition.parameters),
                    definition=definition,
                )
            case s.Repeat(link):
                if isinstance(link, s.Call) and not self._is_pattern(link):
                    self.checker.namespace.reject_hidden_name(link.name, term.span)
                    suggestion = format_suggestion(link.name, self.checker.list_names(link, s.Pattern))
                    raise RuleError(term.span, f"'{link.name}' is not a pattern, so it cannot be repeated{suggestion}")
                return s.map_children(term, self.check_pattern)
            case s.Label(name, inner):
                inner = self.check_pattern(inner)
                if isinstance(labelled := s.unwrap_term(inner), s.Op):
                    self.nodes[name.id] = labelled
                return replace(term, term=inner)
            case s.Typed(_, dtype, _):
                types = [*DTYPES, *DTYPE_CLASSES, "scalar"]
                if dtype and len(dtype.id) > 2 and dtype.id.islower() and dtype.id not in types:
                    message = f"unknown type '{dtype.id}' (a type variable starts with a capital)"
                    raise RuleError(dtype.span, message + format_suggestion(dtype.id, types))
                return s.map_children(term, self.check_pattern)
            case s.Comprehension(item, names, sources, condition) if all(isinstance(x, s.Name) for x in sources):
                if condition is None and len(names) == len(sources):
                    return replace(term, item=self._check_with_names(names, self.check_pattern, item))
            case s.Const() | s.ListOf() | s.Splat() | s.Alternatives():
                return s.map_children(term, self.check_pattern)
            case s.Unary("~", operand):
                return replace(term, operand=self.check_expr(operand))
        return self.check_expr(term)

    def check_expr(self, expr: s.Expr) -> s.Expr:
        match expr:
            case s.Literal(str()):
                return self.checker.namespace.rename_string(expr)
            case s.Name("_"):
                raise RuleError(expr.span, "'_' has no value; give this part of the pattern a name")
            case s.Name(name) if name not in self.visible and name not in RESERVED:
                if name[0].isupper() and isinstance(resolved := self.checker.lookup(name, expr), s.OpSet):
                    return s.ListOf(tuple(s.Literal(member.id) for member in resolved.members), span=expr.span)
                if name[0].isupper() and name not in self.computed:
                    self.checker.namespace.reject_hidden_name(name, expr.span)
                reason = "is used before its 'let'" if name in self.computed else "is not bound by the pattern"
                raise RuleError(expr.span, f"'{name}' {reason}{format_suggestion(name, self.visible | RESERVED)}")
            case s.Op(optional=True) | s.Op(any_order=True) | s.Const() | s.Label() | s.Typed() | s.Alternatives():
                raise RuleError(expr.span, "this form only has a meaning in a pattern")
            case s.Op(s.ANY_OPERATOR):
                raise RuleError(expr.span, "name an operator here; 'y with {...}' rebuilds whichever one matched")
            case s.Repeat():
                raise RuleError(expr.span, "a repetition only has a meaning in a pattern; a 'fold' builds a chain")
            case s.Block():
                return self._check_block(expr)
            case s.Fold():
                return self._check_fold(expr)
            case s.Op():
                return self._check_op(s.map_children(expr, self.check_expr), matching=False)
            case s.Call():
                return self._check_function_call(expr)
            case s.Comprehension(item, names, sources, condition):
                if len(names) != len(sources):
                    raise RuleError(expr.span, "give one list for each name after 'for'")
                condition = condition and self._check_with_names(names, self.check_expr, condition)
                item = self._check_with_names(names, self.check_expr, item)
                return replace(expr, item=item, sources=tuple(map(self.check_expr, sources)), condition=condition)
            case s.Rebuild():
                expr = self._check_rebuild(expr)
        return s.map_children(expr, self.check_expr)

    def check_result_type(self, typed: s.Typed) -> s.Typed:
        """Check an operator's result type, whose dimensions are expressions, or `_` if they are unknown."""
        if typed.dtype:
            self.check_expr(typed.dtype)
        if typed.dims is None:
            return typed
        dims = tuple(dim if dim == s.Name("_") else self.check_expr(dim) for dim in typed.dims.items)
        return replace(typed, dims=replace(typed.dims, items=dims))

    def _check_with_names(self, names: tuple[str, ...], check: Callable[[s.Expr], s.Expr], expr: s.Expr) -> s.Expr:
        outer, self.visible = self.visible, self.visible | set(names)
        checked = check(expr)
        self.visible = outer
        return checked

    def _check_block(self, block: s.Block, names: Iterable[str] = ()) -> s.Block:
        """Check `block`, in which `names` are visible too."""
        inner = _Scope(self.checker, block.statements, parameter_names=self.visible | set(names))
        inner.nodes = {name: call for name, call in self.nodes.items() if name not in names}
        inner.computed |= self.computed - self.visible
        statements: Any = inner.check_statements()
        return replace(block, statements=statements, results=tuple(map(inner.check_expr, block.results)))

    def _check_fold(self, fold: s.Fold) -> s.Fold:
        if len(fold.names) != len(fold.sources):
            raise RuleError(fold.span, "give one list for each name after 'fold'")
        if len(fold.body.results) < len(fold.carried):
            carried_names = ", ".join(keyword.name for keyword in fold.carried)
            raise RuleError(fold.body.results[0].span, f"return the next value of each of: {carried_names}")
        names = [*fold.names, *(keyword.name for keyword in fold.carried)]
        for name in names:
            self._check_undefined(s.Name(name, span=fold.span), set())
        return replace(
            fold,
            sources=tuple(map(self.check_expr, fold.sources)),
            carried=tuple(s.map_children(keyword, self.check_expr) for keyword in fold.carried),
            body=self._check_block(fold.body, names),
        )

    def _check_op(self, call: s.Op, matching: bool) -> s.Op:
        if call.names == s.ANY_OPERATOR:
            return resolve_call(call, self.checker.operators, matching)
        names = tuple(
            dict.fromkeys(member for name in call.names for member in self.checker.resolve_members(name, call))
        )
        internal = [name for name in names if name.startswith(f"{s.INTERNAL_DOMAIN}.")]
        if len(names) > 1 and (internal or not matching):
            raise RuleError(call.span, "name one operator here; 'y with {...}' rebuilds whichever one matched")
        definition = self.checker.find_operator(names[0], call) if len(names) == 1 else None
        call = replace(call, names=names, definition=definition)
        if definition:
            formals = {*definition.inputs, *(attribute.name for attribute in definition.attributes)}
            call = replace(call, keywords=_rename_keywords(call.keywords, formals))
        return resolve_call(call, self.checker.operators, matching)

    def _check_function_call(self, call: s.Call) -> s.Call:
        definition = self.checker.lookup(call.name, call)
        if isinstance(definition, s.Pattern):
            raise RuleError(call.span, f"'{call.name}' is a pattern, and only has a meaning where a value is matched")
        if isinstance(definition, s.Function):
            return replace(
                self._check_arity(s.map_children(call, self.check_expr), definition.parameters), definition=definition
            )
        if call.name not in FUNCTIONS:
            choices = [
                *FUNCTIONS,
                *self.checker.list_names(call, s.Pattern, s.Function),
                *self.checker.operators.list_names(""),
            ]
            span = call.span._replace(end=call.span.start + len(call.name))
            self.checker.namespace.reject_hidden_name(call.name, span)
            raise RuleError(span, f"unknown function or pattern '{call.name}'{format_suggestion(call.name, choices)}")
        match call:
            case s.Call("attr", (s.Name(name) as node, s.Literal(str(attribute)) as literal)) if name in self.nodes:
                if operator := self.nodes[name].definition:
                    formals = {formal.name for formal in operator.attributes}
                    (keyword,) = _rename_keywords((s.Keyword(attribute, literal),), formals)
                    call = replace(call, args=(node, replace(literal, value=keyword.name)))
        if call.name == "has" and not all(isinstance(arg, s.Name) for arg in call.args):
            raise RuleError(call.span, "'has' takes a name")
        return self._check_arity(s.map_children(call, self.check_expr), tuple(FUNCTIONS[call.name].parameters.split()))

    def _check_arity(self, call: s.Call, parameters: tuple[str, ...]) -> s.Call:
        min_count = sum(name.isidentifier() for name in parameters)
        variadic = any(name.startswith("*") for name in parameters)
        splat = any(isinstance(arg, s.Splat) for arg in call.args)
        if (
            (splat and not variadic)
            or len(call.args) < min_count
            or (len(call.args) > len(parameters) and not variadic)
        ):
            raise RuleError(
                call.span, f"'{call.name}' takes ({', '.join(parameters)}), not {len(call.args)} argument(s)"
            )
        return call

    def _check_rebuild(self, rebuild: s.Rebuild) -> s.Rebuild:
        call = self.nodes.get(rebuild.name.id)
        if call is None:
            name = rebuild.name.id
            raise RuleError(
                rebuild.name.span, f"'with' needs a name bound to an operator call, as in '{name} = Op(...)'"
            )
        choices = {name for arg in call.args for name in s.get_subject_names(arg)}
        choices |= {keyword.name for keyword in call.keywords}
        for name in call.names:
            if signature := self.checker.operators.get_signature(name, call.definition):
                choices |= {*signature.attributes, *(formal.name for formal in signature.inputs)}
        if call.definition:
            rebuild = replace(rebuild, changes=_rename_keywords(rebuild.changes, choices))
        for change in rebuild.changes:
            if change.name not in choices:
                message = f"'{change.name}' is neither an input nor an attribute of '{rebuild.name.id}'"
                raise RuleError(change.span, message + format_suggestion(change.name, choices))
        return rebuild


def _rename_keywords(keywords: tuple[s.Keyword, ...], valid_names: set[str]) -> tuple[s.Keyword, ...]:
    """Give its current name to each of `keywords` that is in `valid_names` only under that name."""
    current_names = (get_current_name("keywords", keyword.name) for keyword in keywords)
    return tuple(
        replace(keyword, name=name) if keyword.name not in valid_names and name in valid_names else keyword
        for keyword, name in zip(keywords, current_names, strict=True)
    )
