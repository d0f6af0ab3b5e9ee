"""Builds the failure reason for one element of a rule. Each function requires that element to have failed."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.printer import to_text
from onnxgraft.dsl.source import Span
from onnxgraft.dsl.vocabulary import RESERVED
from onnxgraft.engine.compiler.expressions import Scope, compile_expr
from onnxgraft.engine.diagnostics.formatting import (
    format_binding,
    format_contents,
    format_node,
    format_op,
    format_operand,
    format_value,
    format_value_type,
    join_truncated,
)
from onnxgraft.engine.evaluation import view
from onnxgraft.engine.evaluation.context import Context, Env
from onnxgraft.engine.evaluation.values import RawAxes, evaluate_condition
from onnxgraft.engine.rewriting.plan import RewriteRejectedError
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.undecidable import EVALUATION_ERRORS, ExplicitFailureError, UndecidableError


class Reason(NamedTuple):
    """`kind` is one of those that docs/cli.md lists."""

    kind: str
    span: Span
    expected: str
    found: str
    note: str = ""


Diagnose = Callable[[Env], Reason]


def explain_operator(term: s.Op, operand: Any) -> Reason:
    expected_ops, node = " or ".join(map(format_op, term.names)), operand.producer if type(operand) is Value else None
    if term.names == s.ANY_OPERATOR:
        expected_ops = "any operator"
    if node and (node.base_op in term.names or term.names == s.ANY_OPERATOR):
        if node.is_pinned:
            note = "Rules are written for an operator's newest form, and this node has no exact equivalent there."
            return Reason("opset", term.span, expected_ops, f"{format_node(node)} of opset {node.pinned_opset}", note)
        if used := next((value for value in node.outputs[1:] if value.used), None):
            note = f"Name the outputs on a line of their own, as in 'a, b = {format_op(node.op)}(...)'."
            return Reason("outputs", term.span, "only the first output in use", f"a use of {format_value(used)}", note)
        if not operand.index:
            return Reason("inputs", term.span, to_text(term), f"{format_node(node)} with {len(node.inputs)} input(s)")
    return Reason("operator", term.span, expected_ops, format_operand(operand))


def explain_non_default(term: s.Op, node: Node, context: Context) -> Reason:
    """Explain why an attribute or input of `node` that `term` omits is not at its default."""
    if node.graph is not context.graph:
        return Reason("operator", term.span, "a node of the same graph", f"{format_node(node)}, which is outside it")
    signature, mentioned = context.get_signature(node.op), {keyword.name for keyword in term.keywords}
    if term.rest is None and (others := view.get_other_attributes(node, mentioned, signature).significant()):
        actual = ", ".join(f"{name}={format_operand(value)}" for name, value in others.items())
        note = "An attribute that a pattern omits must be at its default. Give it, or add '**rest'."
        return Reason("attribute", term.span, f"the default {join_truncated(list(others))}", actual, note)
    pattern_positions = {position for position, arg in enumerate(term.args) if not isinstance(arg, s.Default)}
    extra = [
        position
        for position in range(len(node.inputs))
        if position not in pattern_positions and not view.is_default_input(node, position)
    ]
    actual = join_truncated([format_operand(node.inputs[position]) for position in extra])
    note = "An input that a pattern omits must be at its default. Give it, or add '*_'."
    return Reason(
        "inputs", term.span, f"{len(pattern_positions)} input(s) of {format_op(node.op)}", f"also {actual}", note
    )


def explain_mismatch(term: s.Expr, operand: Any, attribute_name: str | None, bound: str) -> Reason:
    """Explain a failed `term` other than an operator call or a type. `attribute_name` is set if it matches an
    attribute.
    """
    prefix, actual = f"{attribute_name}=" if attribute_name else "", format_operand(operand)
    if operand is view.UNKNOWN or type(operand) is RawAxes:
        note = "" if operand is view.UNKNOWN else "The rank is unknown, so a negative axis equals only that number."
        return Reason("unknown", term.span, prefix + to_text(term), prefix + actual, note)
    if attribute_name:
        return Reason("attribute", term.span, prefix + to_text(term) + bound, prefix + actual)
    if root_ops := list(dict.fromkeys(_iter_root_ops(term))):
        producer = operand.producer if type(operand) is Value else None
        if not producer or format_op(producer.op) not in root_ops:
            return Reason("operator", term.span, " or ".join(root_ops), actual)
    if isinstance(term, s.Const):
        return Reason("constant", term.span, "a constant", actual, _explain_non_constant(operand))
    note = ""
    if isinstance(term, s.Literal | s.Unary | s.Call) and not root_ops and type(operand) is Value and operand.const:
        is_exact = operand.const.size == 1 and not to_text(term).startswith("~")
        note = "A number matches exactly, and only a scalar; '~' before it allows for rounding." * is_exact
    return Reason("value", term.span, to_text(term) + bound, actual, note)


def _iter_root_ops(term: s.Expr) -> Iterator[str]:
    """Yield the operators that can produce the subject of `term`."""
    match s.unwrap_term(term):
        case s.Op(names, args, optional=optional):
            yield from ("any operator",) if names == s.ANY_OPERATOR else map(format_op, names)
            yield from _iter_root_ops(args[0]) if optional else ()
        case s.Alternatives(options):
            yield from (op for option in options for op in _iter_root_ops(option))
        case s.Repeat(call, min_count):
            yield from _iter_root_ops(call)
            yield from () if min_count else _iter_root_ops(call.args[0])
        case s.Comprehension(item):
            yield from _iter_root_ops(item)
        case s.Call(_, args, s.Pattern(_, parameters, cases)):
            arguments = dict(zip(parameters, args, strict=True))
            for case in cases:
                yield from _iter_root_ops(
                    arguments.get(case.term.id, case.term) if isinstance(case.term, s.Name) else case.term
                )


def _explain_non_constant(operand: Any) -> str:
    if type(operand) is Value and operand.producer is None:
        return "A graph input is never a constant, even if it has an initializer."
    return ""


def explain_type(typed: s.Typed, operand: Any, bound: str) -> Reason:
    first, last = typed.dtype or typed.dims, typed.dims or typed.dtype
    assert first and last
    span, expected = first.span._replace(end=last.span.end), "".join(map(to_text, dict.fromkeys((first, last))))
    if type(operand) is not Value:
        return Reason("type", span, expected + bound, format_operand(operand))
    is_scalar = typed.dtype is not None and typed.dtype.id == "scalar"
    if operand.shape is None and (typed.dims or is_scalar):
        return Reason("unknown", span, expected + bound, format_value(operand), _UNKNOWN_SHAPE)
    if not operand.dtype and typed.dtype and not is_scalar:
        return Reason(
            "unknown", span, expected + bound, format_value(operand), "Its element type could not be inferred."
        )
    return Reason("type", span, expected + bound, format_value(operand))


_UNKNOWN_SHAPE = "Its shape does not follow from those of the graph's inputs. Annotations in the file do not count."


def explain_missing_line(line: s.Bind, start: Any, is_consumer: bool) -> Reason:
    """Explain why `line` had no candidate among the consumers of `start` or, without `is_consumer`, as its producer."""
    expected_ops = " or ".join(dict.fromkeys(_iter_root_ops(line.term))) or to_text(line.term)
    if s.is_constant_line(line):
        return Reason("constant", line.span, "a constant input", f"none for {format_operand(start)}")
    if not is_consumer or type(start) is not Value:
        return Reason("operator", line.term.span, expected_ops, format_operand(start))
    consumers = join_truncated([format_node(node) for node in start.uses])
    is_already_matched = any(format_op(node.op) in _iter_root_ops(line.term) for node in start.uses)
    note = (
        "Each line matches a node of its own. To build a new node, start the line with 'let'."
        if is_already_matched
        else ""
    )
    expected = f"a further {expected_ops} after {format_value(start)}"
    return Reason("operator", line.term.span, expected, f"its consumers {consumers}", note)


def compile_guard_diagnosis(condition: s.Expr, scope: Scope, types: Container[str]) -> Diagnose:
    """Return a function that reports the first failing conjunct of `condition`, with the values of its operands."""
    conjuncts = [
        (conjunct, compile_expr(conjunct, scope), _compile_operand_listing(conjunct, scope, types))
        for conjunct in s.split_conjunction(condition)
    ]

    def diagnose_failure(env: Env) -> Reason:
        for conjunct, evaluate, format_operands in conjuncts:
            try:
                if not evaluate_condition(evaluate(env)):
                    return Reason("guard", conjunct.span, to_text(conjunct), format_operands(env) or "false")
            except EVALUATION_ERRORS as failure:
                return _explain_undecidable(conjunct, format_operands(env), failure)
        raise AssertionError("the guard holds")

    return diagnose_failure


def compile_let_diagnosis(line: s.Let, scope: Scope, types: Container[str]) -> Diagnose:
    evaluate, format_operands = compile_expr(line.value, scope), _compile_operand_listing(line.value, scope, types)

    def diagnose_failure(env: Env) -> Reason:
        try:
            return Reason("guard", line.span, f"{len(line.targets)} items", format_operand(evaluate(env)))
        except EVALUATION_ERRORS as failure:
            return _explain_undecidable(line.value, format_operands(env), failure)

    return diagnose_failure


def _explain_undecidable(expr: s.Expr, operand_text: str, failure: Exception) -> Reason:
    if isinstance(failure, ExplicitFailureError):
        return Reason("guard", expr.span, to_text(expr), operand_text or "a failure", f"It fails: {failure}.")
    kind = "unknown" if isinstance(failure, UndecidableError) else "guard"
    return Reason(kind, expr.span, to_text(expr), operand_text or "no answer", f"It cannot be decided: {failure}.")


def _compile_operand_listing(expr: s.Expr, scope: Scope, types: Container[str]) -> Callable[[Env], str]:
    """Return a function that lists the operands of `expr` with their values, recursing into those that have none."""
    entries = []
    for operand in dict.fromkeys(_iter_operands(expr)):
        match operand:
            case s.Name(name):
                is_type = name in types
            case _:
                is_type = isinstance(operand, s.Call) and operand.name == "dtype"
        entries.append(
            (to_text(operand), compile_expr(operand, scope), is_type, _compile_operand_listing(operand, scope, types))
        )

    def list_values(env: Env) -> str:
        texts = []
        for text, evaluate, is_type, inner in entries:
            try:
                result = evaluate(env)
                texts.append(f"{text} = {_format_small_constant(result) or format_binding(result, is_type)}")
            except EVALUATION_ERRORS:
                texts.append(inner(env))
        return ", ".join(filter(None, texts))

    return list_values


def _format_small_constant(operand: Any) -> str:
    if type(operand) is Value and operand.const and (contents := format_contents(operand)):
        return f"{contents} ({format_value_type(operand)})"
    return ""


def _iter_operands(expr: s.Syntax) -> Iterator[s.Expr]:
    """Yield the operands of `expr`, except literals and Boolean subexpressions."""
    for subterm in expr.sources if isinstance(expr, s.Comprehension | s.Fold) else s.get_children(expr):
        match subterm:
            case s.Name(name) if name in RESERVED and name != "opset":
                pass
            case s.Compare() | s.Binary("and" | "or") | s.Unary() | s.ListOf() | s.Splat() | s.Keyword():
                yield from _iter_operands(subterm)
            case s.Expr() if not isinstance(subterm, s.Literal | s.Default):
                yield subterm


def explain_rejection(rejection: RewriteRejectedError, rule: s.Rule, matched: Sequence[tuple[Node, s.Op]]) -> Reason:
    """Explain the engine's `rejection` of the replacement, after the pattern of `rule` matched."""
    if rejection.kind == "empty":
        line = next(line for line in rule.statements if isinstance(line, s.NonEmpty))
        return Reason("guard", line.span, "tensors that are provably non-empty, or can be tested", str(rejection))
    node, actual, terms = rejection.node, str(rejection), dict(reversed(matched))
    results = [line for line in rule.statements if isinstance(line, s.Let)] + [*rule.replacements]
    calls = (subterm for line in results for subterm in s.walk_tree(line) if isinstance(subterm, s.Op))
    failing_term = terms.get(node) or next((call for call in calls if node.op in call.names), None) if node else None
    if node and rejection.kind == "consumer":
        outside = [format_node(consumer) for value in node.outputs for consumer in value.uses if consumer not in terms]
        outside += ["the graph's outputs"] * any(value.exported for value in node.outputs)
        actual += f": it is read by {join_truncated(outside)}" * bool(outside)
    expected, note = _REJECTION_TEXTS[rejection.kind]
    return Reason(rejection.kind, (failing_term or rule.replacements[0].value).span, expected, actual, note)


_REJECTION_TEXTS = {
    "replacement": ("a replacement that the engine accepts", ""),
    "consumer": ("no use outside the match", "Match that consumer too, and replace it as a second root."),
    "quantised": ("intact quantised groups", "Only a pattern that names Q or DQ may change such a group."),
    "opset": (
        "operators that the result's opset has",
        "--opset N, or a target with a higher maximum opset, raises it.",
    ),
    "target": ("operators that the target runs", "'onnxgraft targets show NAME' lists them."),
}
