"""An instance of a pattern: cases, optional nodes and operand orders are chosen, and variables are unified."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import is_variable
from onnxgraft.dsl.signature import Signature
from onnxgraft.dsl.vocabulary import COMMUTATIVE
from onnxgraft.fuzzer.generation.choices import ChoiceSource, InvalidChoicesError
from onnxgraft.fuzzer.generation.constraints import ConstraintCollector
from onnxgraft.fuzzer.generation.variables import Call, Constraint, Evaluator, ExampleMatch, Namespace, Term, Var
from onnxgraft.fuzzer.operator_traits import MASKABLE_OPS, strip_domain
from onnxgraft.fuzzer.rule_under_test import Branch, RuleUnderTest
from onnxgraft.ops.opsets import NEWEST_OPSET, get_schema

_SPLAT_LENGTHS = {2: 5, 1: 1, 3: 3, 4: 1}  # of what a splat stands for
_OPS_WITH_OPTIONAL_OUTPUTS = ("Dropout", "MaxPool", "LayerNormalization", "LSTM", "GRU", "RNN", "Unique")
_PRODUCER = s.Op((), (s.Splat(s.Name("_")),), rest=s.Name("_"))
_CONSTANT_CONSUMER = s.Op(("Identity",), (s.Name("x"),))
_LINK_PROBABILITY = 0.6  # of each further link of a repetition
_CONSUMER = replace(_PRODUCER, args=(s.Name("x"), *_PRODUCER.args))


class PatternInstance:
    def __init__(
        self,
        tested_rule: RuleUnderTest,
        choices: ChoiceSource,
        evaluate: Evaluator,
        target_branch: Branch | None,
        example_match: ExampleMatch,
    ) -> None:
        self.tested_rule, self.choices, self.target_branch = tested_rule, choices, target_branch
        self.vars: list[Var] = []
        self.names = Namespace("", self.vars)
        self.calls: list[Call] = []
        self._evaluate, self._example_match, self._is_seeking_target = evaluate, example_match, bool(target_branch)
        # Many large options in a row rarely give a valid graph, so option weights may decrease with node count.
        self._size_penalty = choices.with_scope("global").choose_weighted(
            "size penalty", {3: 3 if target_branch else 1, 0: 2}
        )
        self._conditions: list[Term] = []
        self._hints: set[int] = set()
        self._visits: dict[str, int] = {}
        self._add_statements(tested_rule.rule.statements, self.names)
        self._add_constant_consumers()
        self.collector = collector = ConstraintCollector(choices.with_scope("guards"))
        for var in [var for var in self.vars if var.formula and not var.merged]:  # as in `times(x, 0.5)`
            self._conditions += (_make_equation(var.formula, term, self.names) for term in var.terms if var.formula)
        for condition in self._conditions:
            collector.is_hint = id(condition.expr) in self._hints
            collector.require(*condition)
            self._add_neighbours()
        for name, (aspect, expected) in example_match.aspects.items():
            var = self.names[name]
            if var.is_skipped or choices.with_scope(var.key).draw_boolean("unguided", 0.03):
                continue
            if not var.formula:
                var.constraints.append(Constraint(aspect, None, "==", Term(s.Literal(expected), self.names)))
            elif aspect == "value":
                collector.add_constraint(var.formula, "==", Term(s.Literal(expected), self.names))
        for expr, names in (*self._conditions, *filter(None, (var.formula for var in self.vars))):
            collector.record_content_reads(evaluate.get_subterms(expr).values(), names)

    @cached_property
    def extreme_style(self) -> str:
        """The style of extreme constants.

        Arithmetic on constants at their type's limits cannot be reassociated, so those are drawn only for `exact` rules
        and in graphs where they can be masks.
        """
        ops = {call.op for call in self.calls}
        for definition in filter(None, (call.definition for call in self.calls)):
            terms = self._evaluate.get_subterms(definition, into_definitions=True).values()
            ops.update(name for term in terms if isinstance(term, s.Op) for name in term.names)
        has_masks = not MASKABLE_OPS.isdisjoint(map(strip_domain, ops))
        return "extreme" if has_masks or self.tested_rule.capability.numerics == "exact" else "infinite"

    def _add_constant_consumers(self) -> None:
        """Add a consumer for each constant of a `const` line that has none, since only those of nodes are matched."""
        consumed = {arg.root for call in self.calls for arg in call.args if arg}
        for line in self.tested_rule.rule.statements:
            if isinstance(line, s.Bind) and s.is_constant_line(line):
                var = self._expand_term(line.targets[0], self.names)
                if var not in consumed:
                    self._add_call(_CONSTANT_CONSUMER, self.names, 1, first_arg=var)

    def _add_neighbours(self) -> None:
        """Add the producers and consumers that guards require around the match."""
        collector = self.collector
        while collector.ancestors:
            var, ops = collector.ancestors.pop()
            for _ in self.calls:
                if (call := var.root.call) and call.op not in self._evaluate_op_names(ops):
                    var = next((arg for arg in call.args if arg and not arg.root.const), var)
            collector.producers.append((var, ops))
        while collector.producers:
            var, ops = collector.producers.pop()
            if (names := self._evaluate_op_names(ops)) and not (var.root.call or var.root.const):
                self._merge_vars(var, self._add_call(replace(_PRODUCER, names=names), ops.names, 1)[0])
        while collector.consumers:
            var, ops = collector.consumers.pop()
            if names := self._evaluate_op_names(ops):
                inner = ops.names.create_child(f"reader {len(self.calls)}")
                inner.variables["x"] = var
                self._add_call(replace(_CONSUMER, names=names), inner, 1)

    def _evaluate_op_names(self, ops: Term) -> tuple[str, ...]:
        names: Any = self._evaluate(ops)
        listed = names if type(names) is tuple else (names,)
        return tuple(name for name in listed if isinstance(name, str) and OPERATORS.get_published_signature(name))

    def _add_statements(self, lines: Sequence[s.Statement], names: Namespace) -> None:
        for line in lines:
            match line:
                case s.Let((s.Name(name),), value):
                    names[name].formula = Term(value, names)
                case s.Let(targets, value):
                    for index, target in enumerate(targets):
                        part = s.Index(value, s.Literal(index))
                        names[s.get_target_name(target).id].formula = Term(
                            self._intern_expression(line, index, part), names
                        )
        for line in lines:
            match line:
                case s.Bind((s.Name() as target,), term):
                    self._merge_vars(self._expand_term(target, names), self._expand_term(term, names))
                case s.Bind(targets, s.Op() as term):
                    outputs = self._expand_items(targets, names, None)
                    for output, result in zip(outputs, self._add_call(term, names, len(outputs)), strict=False):
                        self._merge_vars(output, result)
                case s.Bind((s.Splat(list_name),), s.Comprehension() as term):
                    count = self._get_choices(names).choose_weighted("consumers", _SPLAT_LENGTHS | {1: 4})
                    self._add_consumer_list(list_name, self._expand_splat(term, names, count), names)
                case s.Declare(typed):
                    for item in self._expand_term(typed, names).items or ():
                        item.root.types.append(Term(typed, names))
                case s.Where(condition):
                    self._conditions.append(Term(condition, names))
                case s.Hint(term) if not self._get_choices(names).draw_boolean("unhinted", 0.06):
                    if isinstance(term, s.Typed | s.Label | s.Const):
                        self._expand_term(term, names)
                    else:
                        self._hints.add(id(term))
                        self._conditions.append(Term(term, names))

    def _add_consumer_list(self, target: s.Expr, consumers: list[Var], names: Namespace) -> None:
        for item, consumer in zip(self._expand_splat(target, names, len(consumers)), consumers, strict=False):
            self._merge_vars(item, consumer)

    def _intern_expression(self, line: s.Let, index: int, expr: s.Expr) -> s.Expr:
        """Return one shared object for `expr`, since the evaluator caches compiled expressions by id."""
        return self._evaluate.index_expressions.setdefault((id(line), index), expr)

    def _get_choices(self, names: Namespace) -> ChoiceSource:
        return self.choices.with_scope(names.key)

    def _make_scope_name(self, term: s.Syntax, names: Namespace) -> str:
        """Return a scope name for this use of `term` that is independent of the other choices."""
        scope = f"{names.key}/{term.span.start}"
        self._visits[scope] = self._visits.get(scope, 0) + 1
        return f"{term.span.start}.{self._visits[scope]}"

    def _choose_option[T: s.Syntax](self, options: Sequence[T], term: s.Syntax, names: Namespace) -> T:
        choices = self.choices.with_scope(f"{names.key}/{self._make_scope_name(term, names)}")
        weights = [8 if id(option) in self._example_match.choices else 1 for option in options]
        index = choices.draw_index(
            "option",
            len(options),
            [x / self._count_nodes(option) ** self._size_penalty for x, option in zip(weights, options, strict=True)],
        )
        if self._is_seeking_target and not self._contains_target(options[index]):
            target_indices = [other for other, option in enumerate(options) if self._contains_target(option)]
            if target_indices and not choices.draw_boolean("off target", 0.15):
                index = choices.override("option", choices.choose("target option", target_indices))
        if self.target_branch and options[index] is self.target_branch.choice and not self.target_branch.op:
            self._is_seeking_target = choices.draw_boolean("repeat target", 0.3)
        return options[index]

    def _count_nodes(self, option: s.Syntax) -> int:
        parts = self._evaluate.get_subterms(option.term if isinstance(option, s.Case) else option).values()
        return 1 + sum(type(part) in (s.Op, s.Call) for part in parts)

    def _contains_target(self, option: s.Syntax) -> bool:
        assert self.target_branch
        return id(self.target_branch.choice) in self._evaluate.get_subterms(option, into_definitions=True)

    def _expand_term(self, term: s.Expr, names: Namespace) -> Var:
        match term:
            case s.Name("_"):
                return names.create_var()
            case s.Name(name) if is_variable(term):
                return names[name]
            case s.Const(name):
                var = self._expand_term(name, names)
                var.const = True
                return var
            case s.Label(name, inner):
                return self._merge_vars(self._expand_term(name, names), self._expand_term(inner, names))
            case s.Typed(inner):
                var = self._expand_term(inner, names).root
                var.types.append(Term(term, names))
                return var
            case s.Alternatives(options):
                chosen = self._choose_option(options, term, names)
                self._mark_skipped([option for option in options if option is not chosen], names)
                return self._expand_term(chosen, names)
            case s.Op(optional=True) if self._choose_option((term.args[0], term), term, names) is not term:
                self._mark_skipped([term], names)
                return self._expand_term(term.args[0], names)
            case s.Op():
                return self._add_call(term, names, 1)[0]
            case s.Call(definition=s.Pattern()):
                return self._expand_sub_pattern(term, names)
            case s.Repeat():
                return self._expand_repeat(term, names)
        var = names.create_var()
        var.terms.append(Term(term, names))
        return var

    def _expand_sub_pattern(self, call: s.Call, names: Namespace, first_arg: Var | None = None) -> Var:
        """`first_arg` replaces the first argument of `call`."""
        pattern = call.definition
        assert isinstance(pattern, s.Pattern)
        local = names.create_child(self._make_scope_name(call, names))
        case = self._choose_option(pattern.cases, call, names)
        self._add_statements(case.statements, local)
        for index, (parameter, arg) in enumerate(zip(pattern.parameters, call.args, strict=True)):
            self._merge_vars(local[parameter], first_arg if first_arg and not index else self._expand_term(arg, names))
        return self._expand_term(case.term, local)

    def _expand_repeat(self, repeat: s.Repeat, names: Namespace) -> Var:
        link, choices = repeat.call, self.choices.with_scope(f"{names.key}/{self._make_scope_name(repeat, names)}")
        counts = range(repeat.min_count, repeat.max_count + 1)
        count = choices.choose_weighted("links", {count: _LINK_PROBABILITY**count for count in counts})
        if not count and self._is_seeking_target and self._contains_target(link):
            count = 0 if self._contains_target(link.args[0]) else choices.override("links", 1)
        if not count:
            self._mark_skipped(link.args[1:], names)
        var = self._expand_term(link.args[0], names)
        for _ in range(count):
            if isinstance(link, s.Op):
                var = self._add_call(link, names, 1, first_arg=var)[0]
            else:
                var = self._expand_sub_pattern(link, names, first_arg=var)
        return var

    def _mark_skipped(self, skipped: Sequence[s.Expr], names: Namespace) -> None:
        """Mark the variables in `skipped` terms: they are `none` unless another term binds them."""
        for part in (part for term in skipped for part in self._evaluate.get_subterms(term).values()):
            if isinstance(part, s.Name) and is_variable(part):
                names[part.id].is_skipped = True

    def _expand_items(self, terms: Sequence[s.Expr], names: Namespace, capacity: int | None) -> list[Var]:
        """Return a variable for each item of `terms`.

        Splats divide the remaining `capacity`, or draw their lengths if it is None.
        """
        items: list[Var] = []
        splats = sum(isinstance(term, s.Splat) for term in terms)
        remaining = None if capacity is None else max(0, capacity - (len(terms) - splats))
        for term in terms:
            if not isinstance(term, s.Splat):
                items.append(self._expand_term(term, names))
                continue
            choices = self.choices.with_scope(f"{names.key}/{self._make_scope_name(term, names)}")
            count = (
                choices.choose_weighted("count", _SPLAT_LENGTHS)
                if len(terms) == 1
                else choices.draw_integer("count", 0, 2)
            )
            splats -= 1
            if remaining is not None:
                count = choices.draw_integer("share", 0, remaining) if splats else remaining
                remaining -= count
            items += self._expand_splat(term.items, names, count)
        return items

    def _expand_splat(self, term: s.Expr, names: Namespace, count: int) -> list[Var]:
        if not isinstance(term, s.Comprehension):
            list_var = self._expand_term(term, names).root
            if list_var.items is None:
                list_var.items = [names.create_var() for _ in range(count)]
            return list_var.items
        sources = [self._expand_term(source, names).root for source in term.sources]
        count = next((len(source.items) for source in sources if source.items is not None), count)
        columns = [self._expand_splat(source, names, count) for source in term.sources]
        items = []
        for row in zip(*columns, strict=False):
            inner = names.create_child(self._make_scope_name(term, names), outer=names)
            inner.variables.update(zip(term.names, row, strict=True))
            items.append(self._expand_term(term.item, inner))
        return items

    def _add_call(self, term: s.Op, names: Namespace, outputs: int, first_arg: Var | None = None) -> list[Var]:
        """Add a node for `term`, and return its outputs. `first_arg` replaces its first argument."""
        key = f"{names.key}/{self._make_scope_name(term, names)}"
        choices = self.choices.with_scope(key)
        is_any = term.names == s.ANY_OPERATOR
        op = choices.choose("op", self._list_operators(term, outputs, choices) if is_any else term.names)
        if self.target_branch and self.target_branch.choice is term and self.target_branch.op:
            op = term.names[choices.override("op", term.names.index(self.target_branch.op))]
            self._is_seeking_target = choices.draw_boolean("repeat target", 0.3)
        signature = OPERATORS.get_signature(op, term.definition) or Signature((), 0, True, outputs, {})
        arg_terms = [s.Name("_") if isinstance(arg, s.Default) else arg for arg in term.args]
        arg_terms[:1] = [s.Name("_")] if first_arg else arg_terms[:1]
        args: list[Var | None] = [
            *self._expand_items(arg_terms, names, None if signature.variadic else len(signature.inputs))
        ]
        args[:1] = [first_arg] if first_arg else args[:1]
        for position, arg in enumerate(term.args):
            if isinstance(arg, s.Default):
                args[position] = None
        if (term.any_order or op in COMMUTATIVE) and len(args) == 2 + term.any_order * (len(args) - 2):
            args[:2] = args[1::-1] if choices.draw_boolean("swapped", 0.5) else args[:2]
        attrs = {keyword.name: self._expand_term(keyword.value, names) for keyword in term.keywords}
        rest = self._expand_term(term.rest, names) if term.rest else None
        call = Call(key, op, args, attrs, rest, signature, definition=term.definition)
        call.outputs = [names.create_var() for _ in range(min(outputs, signature.max_outputs))]
        call.unused = max(0, _get_min_output_count(op) - outputs)
        call.unused += (
            outputs + call.unused < signature.max_outputs
            and op in _OPS_WITH_OPTIONAL_OUTPUTS
            and choices.draw_boolean("more", 0.15)
        )
        for output in call.outputs:
            output.call = call
        self.calls.append(call)
        if term.definition:
            self._enter_definition(call, term.definition, names.create_child(f"{key}!"))
        return call.outputs

    def _list_operators(self, term: s.Op, output_count: int, choices: ChoiceSource) -> list[str]:
        """Return the operators to draw from for `_(...)`: often those that the rule names, since a guard may."""
        ops = [op for op in self.tested_rule.runnable_operators if _can_match(term, op, output_count)]
        named_ops = [op for op in ops if op in self.tested_rule.strings]
        return named_ops if named_ops and not choices.draw_boolean("unnamed", 0.4) else ops

    def _enter_definition(self, call: Call, definition: s.Operator, inner: Namespace) -> None:
        """Constrain `call` by the types and guards in `definition`, which say which calls are valid."""
        for index, name in enumerate(definition.inputs):
            if definition.is_variadic and index == len(definition.inputs) - 1:
                inner[name].items = [arg for arg in call.args[index:] if arg]
            elif index < len(call.args) and (arg := call.args[index]):
                inner.variables[name] = arg
            else:
                inner[name].formula = Term(_NONE, inner)
        for attribute in definition.attributes:
            if attribute.name in call.attrs or call.rest:
                inner.variables[attribute.name] = call.attrs.setdefault(
                    attribute.name, inner.create_var(attribute.name)
                )
            else:
                inner[attribute.name].formula = Term(attribute.value, inner)
        self._add_statements(definition.statements, inner)
        # nested internal operators constrain the inputs too
        for part in self._evaluate.get_subterms(definition).values():
            if isinstance(part, s.Op) and part.definition:
                arguments = dict(zip(part.definition.inputs, part.args, strict=False))
                for typed in (line.typed for line in part.definition.statements if isinstance(line, s.Declare)):
                    if isinstance(argument := arguments.get(s.get_subject_names(typed)[0]), s.Name) and not typed.dims:
                        inner[argument.id].types.append(Term(typed, inner))

    def _merge_vars(self, a: Var, b: Var) -> Var:
        a, b = a.root, b.root
        if a is b:
            return a
        b.merged = a
        a.const, a.computed, a.is_skipped = a.const or b.const, a.computed or b.computed, a.is_skipped or b.is_skipped
        a.types += b.types
        a.terms += b.terms
        a.constraints += b.constraints
        if a.formula and b.formula:
            self._conditions.append(_make_equation(a.formula, b.formula, self.names))
        a.formula, a.items = a.formula or b.formula, b.items if a.items is None else a.items
        first, second, a.call = a.call, b.call, a.call or b.call
        if first and second and first is not second:
            self._merge_calls(first, second)
        return a.root

    def _merge_calls(self, first: Call, second: Call) -> None:
        if first.op != second.op:
            raise InvalidChoicesError
        self.calls = [call for call in self.calls if call is not second]
        pairs = [*zip(first.args, second.args, strict=False), *zip(first.outputs, second.outputs, strict=False)]
        pairs += [(first.attrs.setdefault(name, var), var) for name, var in second.attrs.items()]
        for output in second.outputs:
            output.root.call = first
        for first_var, second_var in pairs:
            if first_var and second_var:
                self._merge_vars(first_var, second_var)


_NONE = s.Name("none")
_EQUATION = s.Compare(("==",), (s.Name("a"), s.Name("b")))


def _get_min_output_count(op: str) -> int:
    op_schema = get_schema(op, NEWEST_OPSET)
    return op_schema.min_output if op_schema else 1


def _can_match(term: s.Op, op: str, output_count: int) -> bool:
    """Whether a node of `op` can have the inputs and attributes of the any-operator pattern `term`."""
    signature = OPERATORS.get_published_signature(op)
    if not signature or output_count > signature.max_outputs:
        return False
    count, attributes = sum(not isinstance(arg, s.Splat) for arg in term.args), signature.attributes
    mentioned = {keyword.name for keyword in term.keywords}
    return (
        (count <= len(signature.inputs) or signature.variadic)
        and (count >= signature.min_inputs or count < len(term.args))
        and mentioned <= attributes.keys()
        and all(attribute.kind != "graph" for attribute in attributes.values())
        and all(term.rest or name in mentioned for name, attribute in attributes.items() if attribute.required)
    )


def _make_equation(left: Term, right: Term, names: Namespace) -> Term:
    inner = names.create_child("=")
    inner["a"].formula, inner["b"].formula = left, right
    return Term(_EQUATION, inner)
