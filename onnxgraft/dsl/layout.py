"""A pretty-printer after Wadler: a layout is text with optional line breaks, which groups take all or none of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

MAX_LINE_WIDTH = 120
_INDENT_WIDTH = 2


@dataclass(frozen=True)
class Break:
    """A line break, or `flat_text` if the enclosing group fits on the line. With None, it always breaks."""

    flat_text: str | None
    has_blank_line: bool = False


@dataclass(frozen=True)
class Comment:
    """Text that ends its line, and does not count towards the line's width."""

    text: str


@dataclass(frozen=True)
class LineEnd:
    """Ends the line if the enclosing group does not fit on one."""


@dataclass(frozen=True)
class Group:
    content: Layout


@dataclass(frozen=True)
class Indent:
    content: Layout


type Layout = str | Break | Comment | LineEnd | Group | Indent | list[Layout]
type _Command = tuple[Layout, int, bool]  # with its indentation, and whether its group is on one line

SPACE, SOFT_BREAK, NEWLINE, BLANK_LINE = Break(" "), Break(""), Break(None), Break(None, has_blank_line=True)


def fill_lines(items: Sequence[Layout]) -> Layout:
    """`items`, separated by spaces, with a line break before each that does not fit."""
    return [*items[:1], *(Group([SPACE, item]) for item in items[1:])]


def fill_items(items: Sequence[Layout]) -> Layout:
    """As `fill_lines`, with a line break also after each item that takes several lines."""
    return fill_lines([*(Group([item, LineEnd()]) for item in items[:-1]), *items[-1:]])


def enclose_in_brackets(opening: Layout, content: Layout, closing: Layout) -> Layout:
    """`content` between brackets: on one line if it fits, and otherwise indented on lines of its own."""
    return Group([opening, Indent([SOFT_BREAK, content]), SOFT_BREAK, closing])


def render_layout(layout: Layout) -> str:
    """The text of `layout`. Consecutive line breaks merge, and a non-empty result ends with one."""
    lines: list[str] = []
    line, is_line_ended = "", False
    stack: list[_Command] = [(layout, 0, False)]
    while stack:
        item, indent, is_flat = stack.pop()
        match item:
            case list():
                stack += ((child, indent, is_flat) for child in reversed(item))
            case Indent(content):
                stack.append((content, indent + _INDENT_WIDTH, is_flat))
            case Group(content):
                column = indent if is_line_ended else len(line) - line.rfind("\n") - 1
                stack.append((content, indent, is_flat or _fits_on_line(content, stack, MAX_LINE_WIDTH - column)))
            case Comment(text):
                line, is_line_ended = (f"{line.rstrip()}  " if line.strip() else line) + text, True
            case LineEnd() if not is_flat:
                is_line_ended = True
            case Break(str(flat_text)) if is_flat and not is_line_ended:
                line += flat_text
            case Break(_, has_blank_line):
                lines += [line.rstrip()] if line.strip() else []
                lines += [""] if has_blank_line and lines and lines[-1] else []
                line, is_line_ended = " " * indent, False
            case str() if not is_line_ended:
                line += item
            case str() if item.strip():
                stack += [(item, indent, is_flat), (NEWLINE, indent + _INDENT_WIDTH, False)]
    text = "\n".join([*lines, line]).rstrip()
    return text and f"{text}\n"


def _fits_on_line(content: Layout, rest: list[_Command], width: int) -> bool:
    """Whether `content` without breaks, and what follows it in `rest` up to the first break, take at most `width`."""
    is_line_ended = False
    for item in _iter_leaves(content):
        if isinstance(item, Comment | LineEnd):
            is_line_ended |= isinstance(item, Comment)
            continue
        text = item.flat_text if isinstance(item, Break) else item
        if text is None or is_line_ended or (width := width - len(text)) < 0:
            return False
    if not is_line_ended:
        for item in chain.from_iterable(_iter_leaves(command[0]) for command in reversed(rest)):
            if not isinstance(item, str):
                break
            if (width := width - len(item)) < 0:
                return False
    return True


def _iter_leaves(layout: Layout) -> Iterator[str | Break | Comment | LineEnd]:
    stack = [iter([layout])]
    while stack:
        match item := next(stack[-1], None):
            case None:
                stack.pop()
            case list():
                stack.append(iter(item))
            case Group(content) | Indent(content):
                stack.append(iter([content]))
            case _:
                yield item
