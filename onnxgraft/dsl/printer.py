"""Syntax tree to text, which parses back to the same tree."""

from collections.abc import Iterable

from onnxgraft.dsl import syntax as s

# Precedence levels, lowest first.
_TERM, _CHOICE, _OR, _AND, _NOT, _COMPARE, _UNION, _SUM, _PRODUCT, _PREFIX, _POSTFIX = range(11)
_BINARY = {"or": _OR, "and": _AND, "+": _SUM, "-": _SUM}


def to_text(node: s.Syntax) -> str:
    return "export " * getattr(node, "is_exported", False) + _format_node(node)


def _format_node(node: s.Syntax) -> str:
    match node:
        case s.Import(pack):
            return f"import {pack}" if pack.replace("-", "_").isidentifier() else f'import "{pack}"'
        case s.Examples(name, examples):
            return _format_block(f"examples {name}", map(to_text, examples))
        case s.NonEmpty(names):
            return f"nonempty {_format_list(names)}"
        case s.Bind((s.Name(name),), (s.Const(s.Name("_")) | s.Typed(s.Const(s.Name("_")))) as term):
            return to_text(term).replace("_", name, 1)
        case s.Function(name, parameters, s.Block() as body):
            return _format_block(f"fn {name}({', '.join(parameters)})", _list_block_lines(body))
        case s.Expr():
            return _format_operand(_TERM, node)
        case s.Keyword(name, value):
            return f"{name}={to_text(value)}"
        case s.Bind(targets, term):
            return f"{_format_list(targets)} = {to_text(term)}"
        case s.Declare(typed):
            return to_text(typed)
        case s.Let(targets, value):
            return f"let {_format_list(targets)} = {_format_operand(_CHOICE, value)}"
        case s.Where(condition):
            return f"where {_format_operand(_CHOICE, condition)}"
        case s.Hint(term):
            return f"hint {to_text(term)}"
        case s.Replace(root, value):
            return f"{root.id} => {_format_operand(_CHOICE, value)}"
        case s.Example(matches, text):
            quotes = '"""' if '"' in text or "\n" in text else '"'
            return f"{'matches' if matches else 'misses'} {quotes}{text}{quotes}"
        case s.Case(term, statements):
            return "  ".join([f"case {to_text(term)}", *map(to_text, statements)])
        case s.Rule(name, statements, replacements, examples):
            return _format_block(f"rule {name}", map(to_text, (*statements, *replacements, *examples)))
        case s.Pattern(name, parameters, cases):
            return _format_block(f"pattern {name}({', '.join(parameters)})", map(to_text, cases))
        case s.Function(name, parameters, body):
            return f"fn {name}({', '.join(parameters)}) = {_format_operand(_CHOICE, body)}"
        case s.OpSet(name, members):
            return f"ops {name} = {' | '.join(member.id for member in members)}"
        case s.Operator(name, inputs, required, attributes, statements, results):
            formals = [*inputs[:required], *(f"{name}?" for name in inputs[required:]), *map(to_text, attributes)]
            if node.is_variadic:
                formals[len(inputs) - 1] = f"*{inputs[-1]}"
            types = ", ".join(to_text(typed).removeprefix("_: ") for typed in node.result_types)
            lines = [
                *map(to_text, statements),
                f"returns {types}" if types else f"return {_format_list(results, _CHOICE)}",
            ]
            return _format_block("external " * node.is_external + f"operator {name}({', '.join(formals)})", lines)
    raise TypeError(node)


def format_as_written(declaration: s.Rule | s.Definition) -> str:
    """The source text of `declaration`, or its pretty-printed form if it is inline in a JSON pack."""
    span = declaration.span
    return to_text(declaration) if span.source.path.lower().endswith(".json") else span.text


def format_literal(value: int | float | str) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value).replace("inf", "1e999")


def _format_block(header: str, lines: Iterable[str]) -> str:
    return header + " {\n" + "".join(f"  {line}\n" for line in lines) + "}"


def _list_block_lines(block: s.Block) -> list[str]:
    return [*map(to_text, block.statements), f"return {_format_list(block.results, _CHOICE)}"]


def _format_list(items: Iterable[s.Expr], level: int = _TERM) -> str:
    return ", ".join(_format_operand(level, item) for item in items)


def _format_operand(level: int, expr: s.Expr | None) -> str:
    """The text of `expr`, parenthesised if its precedence is below `level`."""
    if expr is None:
        return ""
    precedence, text = _format_expr(expr)
    return f"({text})" if precedence < level else text


def _format_expr(expr: s.Expr) -> tuple[int, str]:
    match expr:
        case s.Name(name):
            return _POSTFIX, name
        case s.Literal(value):
            return _POSTFIX, format_literal(value)
        case s.Default():
            return _POSTFIX, "none"
        case s.ListOf(items):
            return _POSTFIX, f"[{_format_list(items)}]"
        case s.Splat(items):
            return _POSTFIX, f"*{_format_operand(_POSTFIX, items)}"
        case s.Comprehension(item, names, sources, condition):
            filter_clause = f" if {_format_operand(_OR, condition)}" if condition else ""
            return _POSTFIX, f"[{to_text(item)} for {', '.join(names)} in {_format_list(sources, _OR)}{filter_clause}]"
        case s.Op(names, args, keywords, rest, optional, any_order):
            names = tuple(name.removeprefix(f"{s.INTERNAL_DOMAIN}.") for name in names)
            callee = (names[0] if len(names) == 1 else f"({' | '.join(names)})") + "?" * optional
            arguments = ", ".join([*map(to_text, (*args, *keywords)), *([f"**{rest.id}"] if rest else [])])
            return _POSTFIX, f"{callee}{{{arguments}}}" if any_order else f"{callee}({arguments})"
        case s.Call(name, args):
            return _POSTFIX, f"{name}({_format_list(args)})"
        case s.Repeat(call, min_count, max_count):
            text = to_text(call)
            end = text.index(")") + 1 if text[0] == "(" else len(text.replace("{", "(").partition("(")[0])
            return _POSTFIX, f"{text[:end]}{{{min_count}, {max_count}}}{text[end:]}"
        case s.Block():
            return _POSTFIX, f"{{ {'  '.join(_list_block_lines(expr))} }}"
        case s.Fold(names, sources, carried, body):
            initial = ", ".join(f"{keyword.name} = {to_text(keyword.value)}" for keyword in carried)
            return _POSTFIX, f"fold {', '.join(names)} in {_format_list(sources, _OR)} from ({initial}) {to_text(body)}"
        case s.Index(base, index):
            return _POSTFIX, f"{_format_operand(_POSTFIX, base)}[{_format_operand(_CHOICE, index)}]"
        case s.Sliced(base, start, stop, step):
            bounds = [_format_operand(_CHOICE, bound) for bound in ((start, stop, step) if step else (start, stop))]
            return _POSTFIX, f"{_format_operand(_POSTFIX, base)}[{':'.join(bounds)}]"
        case s.Rebuild(name, changes):
            arguments = ", ".join(f"{change.name} = {to_text(change.value)}" for change in changes)
            return _POSTFIX, f"{name.id} with {{{arguments}}}"
        case s.Const(name):
            return _PREFIX, f"const {name.id}"
        case s.Label(name, term):
            return _PREFIX, f"{name.id} @ {_format_operand(_PREFIX, term)}"
        case s.Unary("not", operand):
            return _NOT, f"not {_format_operand(_NOT, operand)}"
        case s.Unary(operator, operand):
            return _PREFIX, operator + _format_operand(_PREFIX, operand)
        case s.Binary(operator, left, right):
            level = _BINARY.get(operator, _PRODUCT)
            return level, f"{_format_operand(level, left)} {operator} {_format_operand(level + 1, right)}"
        case s.Alternatives(options):
            return _UNION, " | ".join(_format_operand(_SUM, option) for option in options)
        case s.Compare(operators, (first, *others)):
            comparisons = (
                f" {operator} {_format_operand(_UNION, other)}"
                for operator, other in zip(operators, others, strict=True)
            )
            return _COMPARE, _format_operand(_UNION, first) + "".join(comparisons)
        case s.Choose(then, condition, otherwise):
            then_text, condition_text = _format_operand(_OR, then), _format_operand(_OR, condition)
            return _CHOICE, f"{then_text} if {condition_text} else {_format_operand(_CHOICE, otherwise)}"
        case s.Typed(term, dtype, dims):
            annotation = _format_operand(_POSTFIX, dtype) + _format_operand(_POSTFIX, dims)
            return _TERM, f"{_format_operand(_CHOICE, term)}: {annotation}"
    raise TypeError(expr)
