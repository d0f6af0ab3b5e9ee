"""Source text, positions in it, and the errors that point at them."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxgraft.errors import InputError

_MAX_EXCERPT_WIDTH = 160


class Source:
    """Rule text, and the file that contains it.

    Text from a JSON pack is only part of its file: `offsets` then gives the file position of each character.
    """

    def __init__(self, path: str, text: str, file_text: str | None = None, offsets: Sequence[int] = ()) -> None:
        self.path = path
        self.text = text
        self.file_text = text if file_text is None else file_text
        self.offsets = offsets

    def to_file_offset(self, offset: int) -> int:
        return self.offsets[min(offset, len(self.offsets) - 1)] if self.offsets else offset


class Span(NamedTuple):
    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def position(self) -> tuple[int, int]:
        """Line and column in the file, from 1."""
        before = self.source.file_text[: self.source.to_file_offset(self.start)]
        return before.count("\n") + 1, len(before) - before.rfind("\n")

    @property
    def location(self) -> str:
        line, column = self.position
        return f"{self.source.path}:{line}:{column}"

    def format_excerpt(self) -> str:
        """The first line of the span, with carets under it."""
        line, column = self.position
        text = self.source.file_text.split("\n")[line - 1].replace("\t", " ")
        width = self.source.to_file_offset(self.end) - self.source.to_file_offset(self.start)
        skipped = max(0, column - _MAX_EXCERPT_WIDTH // 2) if len(text) > _MAX_EXCERPT_WIDTH else 0
        text, indent = text[skipped : skipped + _MAX_EXCERPT_WIDTH], column - 1 - skipped
        return f"  {text}\n  {' ' * indent}{'^' * max(1, min(width, len(text) - indent))}"


GENERATED_SPAN = Span(Source("<generated>", ""), 0, 0)


class RuleError(InputError):
    """An error in rule text or in a pack, located at `span`."""

    def __init__(self, span: Span, message: str) -> None:
        super().__init__(span, message)
        self.span = span
        self.message = message

    def __str__(self) -> str:
        return f"{self.span.location}: {self.message}\n{self.span.format_excerpt()}"
