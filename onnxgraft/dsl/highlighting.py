"""Classifies the tokens of rule text for syntax highlighting, with the grammar's own lexer."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from lark import Lark, Token, UnexpectedCharacters

_CATEGORIES = {"SH_COMMENT": "comment", "STRING": "string", "LONG_STRING": "string", "NUMBER": "number"}


def highlight_tokens(text: str) -> Iterator[tuple[str, str]]:
    """Split `text` into (category, token) pairs: comment, string, number, keyword, operator or plain."""
    end = 0
    with suppress(UnexpectedCharacters):
        for token in _load_lexer().lex(text, dont_ignore=True):
            end += len(token)
            yield _classify_token(token, is_called=text.startswith(("(", "{", "?"), end)), str(token)
    if end < len(text):
        yield "plain", text[end:]


@cache
def _load_lexer() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser=None, lexer="basic", start="file")


def _classify_token(token: Token, is_called: bool) -> str:
    if token.type in ("NAME", "QUALIFIED"):
        return "operator" if is_called and token.rpartition(".")[2][0].isupper() else "plain"
    return _CATEGORIES.get(token.type) or ("keyword" if token == "=>" or token[0].isalpha() else "plain")
