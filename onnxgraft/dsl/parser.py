"""Text to syntax tree."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedInput, UnexpectedToken

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.source import RuleError, Source, Span
from onnxgraft.errors import format_suggestion

MAX_NESTING_DEPTH = 100  # levels of the parse tree; an operator call takes two
MAX_REPEAT_COUNT = 32  # of `pattern{min, max}(x)`
MAX_SOURCE_LENGTH = 1_000_000  # characters

_KEYWORDS = (
    *("rule", "pattern", "case", "ops", "fn", "operator", "return", "where", "let", "hint", "const", "matches"),
    *("import", "export", "external", "returns", "examples", "nonempty", "fold"),
)
_TOKEN_DESCRIPTIONS = {"RPAR": "')'", "RSQB": "']'", "RBRACE": "'}'", "LBRACE": "'{'", "EQUAL": "'='", "ELSE": "'else'"}

# For syntax of other languages: a regex for the text before the error position, one for the text after it, and a hint.
_SYNTAX_HINTS = (
    ("", r"->", "a replacement is written 'y => ...'"),
    ("-", r">", "a replacement is written 'y => ...'"),
    (r",\s*\w+\s*=", r">", "replace each root on a line of its own"),
    (r"\b[A-Z]\w*", r"\(", "a line starts with a name: 'y = Op(x)' matches, and 'y => Op(x)' replaces"),
    (r"\)\s*", r"for\b", "write *[... for x in xs] to pass each item"),
    ("", r"\.\.\.", "write *xs for any number of items"),
    (r"\w", r"\.[a-z]", "a value has no fields; write shape(x), rank(x) or dtype(x)"),
    ("", r"&|!", "write 'and', 'or' and 'not'"),
    (r"\|", r"\|", "write 'and', 'or' and 'not'"),
    (r"\*", r"\*", "write pow(a, b) for numbers, or Pow(a, b) for a node"),
    (r"\bwhere\b[^\n=]*", r"=[^>]", "write '==' to compare"),
    ("", r"import\s+\w", "'import' lines come first in a file"),
    (r"\bexport\s+", r"rule\b", "only definitions are exported"),
    (r"\bfn\s+\w+\([^)]*\)\s*=\s*let\s+", r"\w", "write 'fn name(x) { let a = ...  return a }'"),
    (r"\bfold\s[^{}]*", r"from\b", "write 'fold x in xs from (total = 0) { return total + x }'"),
    ("", r";", "lines need no separator"),
    ("", r"'", "strings use double quotes"),
)


def parse_file(source: Source) -> tuple[s.Declaration, ...]:
    return tuple(_parse_source(source, "file"))


def parse_statements(source: Source) -> tuple[s.Statement, ...]:
    """The `match` of an inline rule."""
    return tuple(_parse_source(source, "statements"))


def parse_guards(source: Source) -> tuple[s.Statement, ...]:
    """The `where` of an inline rule."""
    return tuple(
        s.Where(child, span=child.span) if isinstance(child, s.Expr) else child
        for child in _parse_source(source, "guards")
    )


def parse_replacements(source: Source) -> tuple[tuple[s.Statement, ...], tuple[s.Replace, ...]]:
    """The `replace` of an inline rule: any `let` lines, and the replacements."""
    lines = _parse_source(source, "outcome")
    return _filter_by_type(s.Let, lines), _filter_by_type(s.Replace, lines)


@cache
def _load_parser() -> Lark:
    starts = ["file", "statements", "guards", "outcome"]
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", start=starts, propagate_positions=True)


def _parse_source(source: Source, start: str) -> Any:
    if len(source.text) > MAX_SOURCE_LENGTH:
        raise RuleError(Span(source, 0, 0), f"rule text is limited to {MAX_SOURCE_LENGTH:,} characters")
    try:
        tree = _load_parser().parse(source.text, start)
    except UnexpectedInput as error:
        raise _make_syntax_error(source, error) from None
    return _TreeBuilder(source).build(tree, 0)


def _make_syntax_error(source: Source, error: UnexpectedInput) -> RuleError:
    if isinstance(error, UnexpectedCharacters):
        start = error.pos_in_stream or 0
        span = Span(source, start, start + 1)
        return RuleError(span, f"unexpected character {error.char!r}{_find_syntax_hint(span)}")
    assert isinstance(error, UnexpectedToken)
    token, accepted = error.token, error.accepts or error.expected
    if token.type == "$END":
        end = len(source.text.rstrip())
        span, message = Span(source, end, end), "the text ends too early"
    else:
        span, message = Span(source, token.start_pos, token.end_pos), f"unexpected '{token}'"
    if hint := _find_syntax_hint(span):
        return RuleError(span, message + hint)
    # A misspelt keyword reads as a name, so the parser fails only at the next token.
    previous = source.text[: span.start].split()[-1:]
    for word in (*previous, span.text):
        if len(word) > 2 and word not in _KEYWORDS and (suggestion := format_suggestion(word, _KEYWORDS)):
            return RuleError(span, message + suggestion)
    expected = [
        text
        for name, text in _TOKEN_DESCRIPTIONS.items()
        if name in accepted and (name != "LBRACE" or len(accepted) < 3)
    ]
    if "LPAR" in accepted and "NUMBER" in accepted:
        expected = ["a value"]
    elif not expected and "WHERE" in accepted:
        expected = ["a statement, such as 'y = Op(x)' or 'y => x'"]
    elif "ELSE" in accepted:
        expected = ["'else'; a guard starts with 'where', not 'if'"]
    return RuleError(span, message + (f"; expected {' or '.join(expected)}" if expected else ""))


def _find_syntax_hint(span: Span) -> str:
    """The hint to append to the syntax error at `span`, or an empty string."""
    before, after = span.source.text[: span.start][-200:], span.source.text[span.start :]
    hints = (hint for left, right, hint in _SYNTAX_HINTS if re.match(right, after) and re.search(rf"{left}\Z", before))
    return next((f"; {hint}" for hint in hints), "")


class _TreeBuilder:
    """One method for each grammar rule that is more than its children in order."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def build(self, tree: Any, depth: int) -> Any:
        if not isinstance(tree, Tree):
            return tree
        span = Span(self.source, 0, 0) if tree.meta.empty else Span(self.source, tree.meta.start_pos, tree.meta.end_pos)
        if depth > MAX_NESTING_DEPTH:
            raise RuleError(span, f"nested more than {MAX_NESTING_DEPTH} levels deep; name some of the parts")
        children = [self.build(child, depth + 1) for child in tree.children]
        if constructor := _NODE_CONSTRUCTORS.get(tree.data):
            return constructor(*(str(child) if isinstance(child, Token) else child for child in children), span=span)
        method = getattr(self, f"build_{tree.data}", None)
        return method(span, *children) if method else tuple(children)

    def _build_name(self, token: Token) -> s.Name:
        return s.Name(str(token).lstrip("*"), span=Span(self.source, token.start_pos or 0, token.end_pos or 0))

    def build_parameters(self, span: Span, *names: str) -> tuple[str, ...]:
        if len(set(names)) < len(names):
            raise RuleError(span, "a name is given twice")
        return tuple(map(str, names))

    def build_op_names(self, span: Span, *names: Token) -> tuple[s.Name, ...]:
        return tuple(map(self._build_name, names))

    def build_pattern(self, span: Span, name: Token, parameters: tuple[str, ...], *cases: s.Case) -> s.Pattern:
        return s.Pattern(str(name), parameters, cases, span=span)

    def build_rule(self, span: Span, name: Token, *lines: s.Syntax) -> s.Rule:
        return s.Rule(
            str(name),
            _filter_by_type(s.Statement, lines),
            _filter_by_type(s.Replace, lines),
            _filter_by_type(s.Example, lines),
            span=span,
        )

    def build_case(self, span: Span, term: s.Expr, *statements: s.Statement) -> s.Case:
        return s.Case(term, statements, span=span)

    def build_import_pack(self, span: Span, *tokens: Token) -> s.Import:
        return s.Import("".join(tokens).strip('"'), span=span)

    def build_export(self, span: Span, definition: s.Definition) -> s.Definition:
        return replace(definition, is_exported=True, span=span)

    def build_examples(self, span: Span, name: Token, *examples: s.Example) -> s.Examples:
        return s.Examples(str(name), examples, span=span)

    def build_block(self, span: Span, *children: Any) -> s.Block:
        return s.Block(children[:-1], children[-1], span=span)

    def build_fold(self, span: Span, names: tuple[str, ...], sources: Any, args: Any, body: s.Block) -> s.Fold:
        carried = _require_type(s.Keyword, args, "'from' takes initial values, such as (total = 0)")
        if not carried or any(keyword.name == "**" for keyword in carried):
            raise RuleError(span, "'from' takes initial values, such as (total = 0)")
        self.build_parameters(span, *names, *(keyword.name for keyword in carried))
        return s.Fold(names, sources, carried, body, span=span)

    def build_nonempty(self, span: Span, *names: Token) -> s.NonEmpty:
        return s.NonEmpty(tuple(map(self._build_name, names)), span=span)

    def build_constant(self, span: Span, name: Token, annotation: Any) -> s.Bind:
        term = s.Const(s.Name("_", span=span), span=span)
        return s.Bind(
            (self._build_name(name),), self.build_typed(span, term, annotation) if annotation else term, span=span
        )

    def build_variadic_formal(self, span: Span, star: Token, name: Token) -> tuple[Token, Token, None]:
        return name, star, None

    def build_result_type(self, span: Span, annotation: Any) -> s.Typed:
        return self.build_typed(span, s.Name("_", span=span), annotation)

    def build_operator(
        self, span: Span, external: Token | None, name: Token, formals: Any, statements: Any, results: Any
    ) -> s.Operator:
        inputs = [(str(formal), optional) for formal, optional, default in formals if default is None]
        attributes = [s.Keyword(str(key), value, span=self._build_name(key).span) for key, _, value in formals if value]
        required = max((index + 1 for index, (_, optional) in enumerate(inputs) if not optional), default=0)
        names = tuple(formal for formal, _ in inputs)
        if any(marker == "*" for _, marker in inputs[:-1]):
            raise RuleError(self._build_name(name).span, "only the last input of an operator can be a list")
        has_body = not all(isinstance(result, s.Typed) and result.term == s.Name("_") for result in results)
        return s.Operator(
            str(name),
            names,
            required,
            tuple(attributes),
            statements,
            results if has_body else (),
            () if has_body else results,
            is_variadic=any(marker == "*" for _, marker in inputs),
            is_external=external is not None,
            span=span,
        )

    def build_targets(self, span: Span, *tokens: Token) -> tuple[s.Name | s.Splat, ...]:
        *names, last = (self._build_name(token) for token in tokens if token != "*")
        starred = any(token.startswith("*") for token in tokens)
        return (*names, s.Splat(last, span=last.span) if starred else last)

    def build_declare(self, span: Span, name: Token, annotation: Any) -> s.Declare:
        return s.Declare(self.build_typed(span, self._build_name(name), annotation), span=span)

    def build_typed(self, span: Span, term: s.Expr, annotation: tuple[s.Name | None, s.ListOf | None]) -> s.Typed:
        return s.Typed(term, *annotation, span=span)

    def build_type(self, span: Span, name: Token, dims: s.ListOf | None) -> tuple[s.Name, s.ListOf | None]:
        return self._build_name(name), dims

    def build_shape_type(self, span: Span, dims: s.ListOf) -> tuple[None, s.ListOf]:
        return None, dims

    def build_replace(self, span: Span, root: Token, value: s.Expr) -> s.Replace:
        return s.Replace(self._build_name(root), value, span=span)

    def build_example(self, span: Span, kind: Token, text: Token) -> s.Example:
        return s.Example(kind == "matches", text[3:-3] if text.type == "LONG_STRING" else text[1:-1], span=span)

    def build_binary(self, span: Span, left: s.Expr, operator: Token, right: s.Expr) -> s.Binary:
        return s.Binary(str(operator), left, right, span=span)

    def build_comparison(self, span: Span, *children: Any) -> s.Compare:
        return s.Compare(tuple(" ".join(operator.split()) for operator in children[1::2]), children[::2], span=span)

    def build_union(self, span: Span, *options: s.Expr) -> s.Alternatives:
        return s.Alternatives(options, span=span)

    def build_const(self, span: Span, name: Token) -> s.Const:
        return s.Const(self._build_name(name), span=span)

    def build_label(self, span: Span, name: Token, term: s.Expr) -> s.Label:
        return s.Label(self._build_name(name), term, span=span)

    def build_number(self, span: Span, text: Token) -> s.Literal:
        if len(text) > 40:
            raise RuleError(span, "a number is limited to 40 characters")
        return s.Literal(int(text) if text.isdigit() else float(text), span=span)

    def build_string(self, span: Span, text: Token) -> s.Literal:
        return s.Literal(text[1:-1], span=span)

    def build_splat(self, span: Span, star: Token, items: s.Expr) -> s.Splat:
        return s.Splat(items, span=span)

    def build_rest(self, span: Span, name: Token) -> s.Keyword:
        return s.Keyword("**", self._build_name(name), span=span)

    def build_list(self, span: Span, args: tuple[s.Syntax, ...]) -> s.ListOf:
        return s.ListOf(_require_type(s.Expr, args, "a list holds no keywords"), span=span)

    def build_rebuild(self, span: Span, name: s.Expr, args: tuple[s.Syntax, ...]) -> s.Rebuild:
        if not isinstance(name, s.Name):
            raise RuleError(name.span, "'with' follows the name of a matched node")
        return s.Rebuild(name, _require_type(s.Keyword, args, "'with' takes changes such as {x = Neg(x)}"), span=span)

    def build_any_order(self, span: Span, callee: s.Expr, optional: Token | None, args: Any) -> s.Expr:
        return self.build_call(span, callee, optional, args, any_order=True)

    def build_call(
        self, span: Span, callee: s.Expr, optional: Token | None, args: Any, any_order: bool = False
    ) -> s.Expr:
        if isinstance(callee, s.Op) and callee.any_order:
            return self._build_repeat(span, callee, args, any_order, bool(optional))
        options = callee.options if isinstance(callee, s.Alternatives) else (callee,)
        names = tuple(name.id for name in _require_type(s.Name, options, "only a name can be called"))
        if len(names) == 1 and not _is_operator_name(names[0]) and not optional and not any_order:
            return s.Call(names[0], _require_type(s.Expr, args, _format_keyword_error(names[0])), span=span)
        inputs = tuple(arg for arg in args if isinstance(arg, s.Expr))
        _require_type(s.Expr, args[: len(inputs)], "inputs come before attributes")
        keywords = {keyword.name: keyword for keyword in args[len(inputs) :]}
        if len(inputs) + len(keywords) < len(args):
            raise RuleError(span, "an attribute is given twice")
        rest = keywords.pop("**").value if "**" in keywords else None
        return s.Op(names, inputs, tuple(keywords.values()), rest, bool(optional), any_order, span=span)

    def _build_repeat(self, span: Span, head: s.Op, args: Any, any_order: bool, optional: bool) -> s.Repeat:
        """`head` is the callee with its counts, which parse as operands in braces."""
        match head:
            case s.Op(_, (s.Literal(int(min_count)), s.Literal(int(max_count))), (), None, False) if not optional:
                if not max(min_count, 1) <= max_count <= MAX_REPEAT_COUNT:
                    raise RuleError(head.span, f"the counts must be in order, and the second 1 to {MAX_REPEAT_COUNT}")
            case _:
                raise RuleError(head.span, "a repetition has two integer counts, as in 'Relu{0, 3}(x)'")
        callee = s.Alternatives(tuple(map(s.Name, head.names)))
        call = self.build_call(span, callee, None, args, any_order)
        assert isinstance(call, s.Op | s.Call)
        if not call.args or isinstance(call.args[0], s.Splat):
            raise RuleError(span, "a repetition needs a first argument, which matches the start of the chain")
        return s.Repeat(call, min_count, max_count, span=span)


def _is_operator_name(name: str) -> bool:
    return name in s.ANY_OPERATOR or name.rpartition(".")[2][0].isupper()


def _format_keyword_error(name: str) -> str:
    return f"'{name}' takes no keywords; an operator's name starts with a capital, as in '{name[:1].upper()}{name[1:]}'"


def _filter_by_type(node_type: Any, children: tuple[s.Syntax, ...]) -> tuple[Any, ...]:
    return tuple(child for child in children if isinstance(child, node_type))


def _require_type(node_type: type, children: tuple[s.Syntax, ...], message: str) -> tuple[Any, ...]:
    for child in children:
        if not isinstance(child, node_type):
            raise RuleError(child.span, message)
    return children


_NODE_CONSTRUCTORS: dict[str, Callable[..., s.Syntax]] = {
    "ops": s.OpSet,
    "function": s.Function,
    "bind": s.Bind,
    "let": s.Let,
    "where": s.Where,
    "hint": s.Hint,
    "choose": s.Choose,
    "unary": s.Unary,
    "index": s.Index,
    "slice": s.Sliced,
    "name": s.Name,
    "comprehension": s.Comprehension,
    "keyword": s.Keyword,
}
