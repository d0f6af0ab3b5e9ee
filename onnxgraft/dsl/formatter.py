"""Formats rule text. Only white space and trailing commas change, so it works on the concrete syntax tree."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from lark import Lark, Token, Tree

from onnxgraft.dsl.layout import (
    BLANK_LINE,
    NEWLINE,
    SPACE,
    Break,
    Comment,
    Group,
    Indent,
    Layout,
    enclose_in_brackets,
    fill_items,
    fill_lines,
    render_layout,
)
from onnxgraft.dsl.parser import parse_file
from onnxgraft.dsl.source import RuleError, Source, Span
from onnxgraft.recursion import allow_deep_recursion

type _Node = Any  # a Tree or a Token

_MAX_INLINE_CASE_STATEMENTS = 3
_CHAINS = {"binary", "comparison", "union", "choose", "op_names"}
_BLOCKS = {"rule", "pattern", "operator", "examples", "block"}
_UNSPACED = {"splat", "rest", "formal", "variadic_formal", "type", "keyword", "call", "any_order", "index", "slice"}
_LISTS = {"args", "parameters", "formals", "results", "result_types", "sources", "targets"}
_PRECEDENCE_CLASSES = {"-": "+", "/": "*", "//": "*", "%": "*"}


@allow_deep_recursion()
def format_source(source: Source) -> str:
    """The formatted text of `source`. Raises `RuleError` if it does not parse."""
    declarations = parse_file(source)
    text = render_layout(_Formatter(source.text).format_file())
    try:
        is_equal = repr(parse_file(Source(source.path, text))) == repr(declarations)
    except RuleError:
        is_equal = False
    if not is_equal:
        raise RuleError(Span(source, 0, 0), "formatting would change the meaning of this file; please report this")
    return text


@cache
def _load_concrete_parser() -> Lark:
    return Lark.open(
        "grammar.lark", rel_to=__file__, parser="lalr", start="file", keep_all_tokens=True, maybe_placeholders=False
    )


def _get_kind(node: _Node) -> str:
    return str(node.data) if isinstance(node, Tree) else ""


def _list_tokens(node: _Node) -> list[_Node]:
    return list(node.scan_values(lambda _: True)) if isinstance(node, Tree) else [node]


def _has_block(declaration: _Node) -> bool:
    return _get_kind(declaration) in _BLOCKS or (
        _get_kind(declaration) in ("export", "function") and _has_block(declaration.children[-1])
    )


class _Formatter:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tree = _load_concrete_parser().parse(text)
        # By the start offset of a token; the end of the file counts as one.
        self._leading_comments: dict[int, list[Layout]] = {}
        self._trailing_comments: dict[int, Comment] = {}
        self._after_blank_line: set[int] = set()
        tokens = _list_tokens(self._tree)
        for previous, start in zip([None, *tokens], [*(token.start_pos for token in tokens), len(text)], strict=True):
            self._read_gap(previous, start)

    def _read_gap(self, previous: _Node | None, start: int) -> None:
        """Record the comments and blank lines between the token `previous` and the token at offset `start`."""
        lines = [line.strip() for line in self._text[previous.end_pos if previous else 0 : start].split("\n")]
        if previous and (comment := lines.pop(0)):
            self._trailing_comments[previous.start_pos] = Comment(comment)
        lines = lines[:-1] if lines and not lines[-1] else lines
        if lines and not lines[0]:
            self._after_blank_line.add(start)
        for line, following in pairwise([*lines, "token"]):
            if line:
                comments = self._leading_comments.setdefault(start, [])
                comments += [NEWLINE, Comment(line), NEWLINE if following else BLANK_LINE]

    def format_file(self) -> Layout:
        declarations = self._tree.children
        layout: list[Layout] = []
        for previous, declaration in pairwise([None, *declarations]):
            is_last_import = _get_kind(previous) == "import_pack" != _get_kind(declaration)
            if is_last_import or _has_block(previous) or _has_block(declaration):
                layout.append(BLANK_LINE)
            layout.append(self._format_line(declaration))
        return [layout, self._format_final_comments(len(self._text))]

    def _format_line(self, node: _Node, is_first: bool = False) -> Layout:
        has_blank_line = not is_first and _list_tokens(node)[0].start_pos in self._after_blank_line
        return [BLANK_LINE if has_blank_line else NEWLINE, self._pop_leading_comments(node), self._format_node(node)]

    def _pop_leading_comments(self, node: _Node) -> Layout:
        """The comments above `node`, taken out of its groups so that they do not force those to break."""
        while isinstance(node, Tree):
            node = node.children[0]
        return self._leading_comments.pop(node.start_pos, [])

    def _format_final_comments(self, start: int) -> Layout:
        """The comments above the closing token at offset `start`, without a blank line after them."""
        comments = self._leading_comments.pop(start, [])[:-1]
        return [BLANK_LINE, comments] if comments and start in self._after_blank_line else comments

    def _format_node(self, node: _Node) -> Layout:
        if isinstance(node, Token):
            text = re.sub(r"\s+", " ", node) if node.type == "NOT_IN" else str(node)
            comment = self._trailing_comments.get(node.start_pos or 0)
            return [self._pop_leading_comments(node), text, comment or []]
        kind, children = _get_kind(node), node.children
        if kind in _LISTS:
            return self._format_list(children)
        if kind in _BLOCKS:
            return self._format_block(children)
        if kind in _CHAINS:
            return self._format_choice(node) if kind == "choose" else self._format_chain(node)
        if kind in _UNSPACED or (kind == "unary" and children[0] != "not") or kind in ("list", "atom"):
            return self._format_sequence(children, "")
        match kind, children:
            case "function", [*header, Token(value="=") as sign, body]:
                head = [self._format_sequence(header, " "), " ", self._format_node(sign)]
                return [head, Group(Indent([SPACE, self._format_node(body)]))]
            case "function", [*header, block]:
                return [self._format_sequence(header, " "), " ", self._format_node(block)]
            case "case", [keyword, term, *statements]:
                separator = Break("  ") if len(statements) <= _MAX_INLINE_CASE_STATEMENTS else NEWLINE
                lines: Layout = [[separator, self._format_operand(statement)] for statement in statements]
                return Group([self._format_sequence([keyword, term], " "), Indent(lines)])
            case "comprehension", [opening, item, *clauses, closing]:
                lines = [[SPACE, self._format_sequence(part, " ")] for part in (clauses[:4], clauses[4:]) if part]
                return self._format_brackets(opening, Group([self._format_operand(item), lines]), closing)
            case "rebuild", [name, keyword, opening, changes, closing]:
                head = [self._format_sequence([name, keyword], " "), " "]
                return [head, self._format_brackets(opening, self._format_list(changes.children, " "), closing)]
            case "fold", [*header, opening, carried, closing, block]:
                initial_values = self._format_brackets(opening, self._format_list(carried.children, " "), closing)
                return [self._format_sequence(header, " "), " ", initial_values, " ", self._format_node(block)]
            case "import_pack", [keyword, *name]:
                return [self._format_node(keyword), " ", self._format_sequence(name, "")]
        return self._format_sequence(children, " ")

    def _format_operand(self, node: _Node) -> Layout:
        """`node`, with its continuation lines indented unless brackets already indent them."""
        comments, layout = self._pop_leading_comments(node), self._format_node(node)
        return [comments, Indent(layout) if _get_kind(node) in _CHAINS else layout]

    def _format_sequence(self, nodes: Sequence[_Node], separator: str) -> Layout:
        """`nodes`, joined by `separator` except before punctuation and brackets."""
        layout: list[Layout] = []
        for index, node in enumerate(nodes):
            if isinstance(node, Token) and node in ("(", "[", "{"):
                content = nodes[index + 1 : -1]
                inner = self._format_node(content[0]) if len(content) == 1 else self._format_sequence(content, "")
                is_subscript = node == "[" and index > 0 and not any(_get_kind(part) in _CHAINS for part in content)
                if is_subscript or not any(map(_list_tokens, content)):
                    return [layout, self._format_node(node), inner, self._format_node(nodes[-1])]
                return [layout, self._format_brackets(node, inner, nodes[-1])]
            layout += [separator if index and node not in (",", ":") else "", self._format_operand(node)]
        return layout

    def _format_brackets(self, opening: _Node, content: Layout, closing: _Node) -> Layout:
        content = [content, self._format_final_comments(closing.start_pos)]
        comments = self._pop_leading_comments(opening)
        return [comments, enclose_in_brackets(self._format_node(opening), content, self._format_node(closing))]

    def _format_list(self, nodes: Sequence[_Node], keyword_separator: str = "") -> Layout:
        if nodes and nodes[-1] == ",":
            start = nodes[-1].start_pos
            nodes = nodes if start in self._leading_comments or start in self._trailing_comments else nodes[:-1]
        if len(nodes) == 1 and not keyword_separator:
            return self._format_node(nodes[0])
        items: list[list[Layout]] = [[]]
        for node in nodes:
            is_keyword = _get_kind(node) == "keyword"
            items[-1].append(
                self._format_sequence(node.children, keyword_separator) if is_keyword else self._format_operand(node)
            )
            items += [[]] if node == "," else []
        return fill_items([item for item in items if item])

    def _format_block(self, nodes: Sequence[_Node]) -> Layout:
        opening = nodes.index("{")
        lines: list[_Node] = []
        for index, node in enumerate(body := nodes[opening + 1 : -1]):
            if isinstance(node, Token):  # `return` or `returns`
                lines.append(Tree("return", list(body[index:])))
                break
            lines += node.children if _get_kind(node) == "statements" else [node]
        return [
            [self._format_sequence(nodes[:opening], " "), " "] if opening else [],
            self._format_node(nodes[opening]),
            Indent([self._format_line(line, is_first=line is lines[0]) for line in lines]),
            Indent(self._format_final_comments(nodes[-1].start_pos)),
            NEWLINE,
            self._format_node(nodes[-1]),
        ]

    def _format_chain(self, node: _Node) -> Layout:
        """Operands of one precedence, with a break before an operator where the line is full."""
        nodes = list(node.children)
        while _get_kind(node) == _get_kind(nodes[0]) == "binary":
            inner, outer = str(nodes[0].children[1]), str(nodes[1])
            if _PRECEDENCE_CLASSES.get(inner, inner) != _PRECEDENCE_CLASSES.get(outer, outer):
                break
            nodes[:1] = nodes[0].children
        links = (self._format_sequence(nodes[index : index + 2], " ") for index in range(1, len(nodes), 2))
        return fill_lines([self._format_node(nodes[0]), *links])

    def _format_choice(self, node: _Node) -> Layout:
        """`a if b else c if d else e`, on one line or with a line for each alternative."""
        layout: list[Layout] = []
        while _get_kind(node) == "choose":
            then, if_keyword, condition, else_keyword, node = node.children
            test = self._format_sequence([if_keyword, condition], " ")
            layout += [self._format_operand(then), Indent(Group([SPACE, test])), SPACE]
            layout += [self._format_node(else_keyword), " "]
        return Group([layout, self._format_operand(node)])
