"""Lexical queries about an offset in rule text, which need not parse."""

import re
from contextlib import suppress
from itertools import pairwise

from onnxgraft.dsl.parser import parse_file
from onnxgraft.dsl.source import RuleError, Source

WORD = re.compile(r"(?:[a-z]\w*\.)*[^\W\d]\w*")
_STRING_OR_COMMENT = re.compile(r'""".*?(?:"""|\Z)|"[^"\n]*"?|#[^\n]*', re.DOTALL)
_DECLARATION_START = re.compile(
    r"^[ \t]*(?:import\b|(?:export\s+)?(?:external\s+)?(?:rule|examples|fn|pattern|ops|operator)\s+\w)", re.MULTILINE
)
_CALLEE = re.compile(rf"({WORD.pattern})\)?(?:\{{[\d\s,]*\}})?\??\Z")
_MAX_CALLEE_LENGTH = 200


def mask_literals(text: str) -> str:
    """`text` with each character of a string or comment replaced by `#`."""
    return _STRING_OR_COMMENT.sub(lambda match: "#" * len(match[0]), text)


def is_in_literal(text: str, offset: int) -> bool:
    """Whether a character inserted at `offset` would be part of a string or comment."""
    return mask_literals(text[:offset] + "x").endswith("#")


def find_word(text: str, offset: int) -> re.Match[str] | None:
    """The name that contains `offset` or ends at it."""
    words = WORD.finditer(text, text.rfind("\n", 0, offset) + 1)
    return next((word for word in words if word.end() >= offset and word.start() <= offset), None)


def find_declaration_range(code: str, offset: int) -> tuple[int, int]:
    """The start and end of the declaration around `offset` in the masked text `code`."""
    return next(((start, end) for start, end in _list_declaration_ranges(code) if offset < end or end == len(code)))


def _list_declaration_ranges(code: str) -> list[tuple[int, int]]:
    return list(pairwise([0, *(match.start() for match in _DECLARATION_START.finditer(code)), len(code)]))


def find_callee(code: str, offset: int) -> str | None:
    """The name before the innermost bracket that is open at `offset` in the masked text `code`."""
    depth = 0
    for index in reversed(range(find_declaration_range(code, offset)[0], offset)):
        depth += (code[index] in ")]}") - (code[index] in "([{")
        if depth < 0:
            match = _CALLEE.search(code, max(0, index - _MAX_CALLEE_LENGTH), index)
            return match[1] if match and code[index] != "[" else None
    return None


def blank_invalid_declarations(text: str) -> str:
    """`text` with spaces in place of each declaration that does not parse, so that offsets stay valid."""
    with suppress(RuleError):
        parse_file(Source("", text))
        return text
    parts = []
    for start, end in _list_declaration_ranges(mask_literals(text)):
        try:
            parse_file(Source("", text[start:end]))
            parts.append(text[start:end])
        except RuleError:
            parts.append(re.sub(r"[^\n]", " ", text[start:end]))
    return "".join(parts)
