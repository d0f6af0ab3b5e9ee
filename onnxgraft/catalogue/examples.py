"""Attaches `examples` blocks, from a rule file and its sibling NAME.examples.graft, to their rules."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.parser import parse_file
from onnxgraft.dsl.source import RuleError, Source
from onnxgraft.errors import format_suggestion
from onnxgraft.paths import get_examples_path


@lru_cache(maxsize=64)
def _parse_text(path: str, text: str) -> tuple[s.Declaration, ...]:
    """Cached for the language server, which reads a whole pack after each edit of one file."""
    return parse_file(Source(path, text))


def parse_with_examples(path: Path, read_text: Callable[[Path], str]) -> tuple[s.Declaration, ...]:
    """The declarations in `path` other than `examples` blocks, whose contents are appended to their rules."""
    declarations = _parse_text(os.path.normpath(path), read_text(path))
    blocks = [declaration for declaration in declarations if isinstance(declaration, s.Examples)]
    if (sibling := get_examples_path(path)).is_file():
        for declaration in _parse_text(os.path.normpath(sibling), read_text(sibling)):
            if not isinstance(declaration, s.Examples):
                raise RuleError(declaration.span, f"only 'examples' blocks belong here; move this to {path.name}")
            blocks.append(declaration)
    examples = {rule.name: rule.examples for rule in declarations if isinstance(rule, s.Rule)}
    for block in blocks:
        if block.name not in examples:
            suggestion = format_suggestion(block.name, examples)
            raise RuleError(block.span, f"{path.name} has no rule '{block.name}'{suggestion}")
        examples[block.name] += block.examples
    return tuple(
        replace(declaration, examples=examples[declaration.name]) if isinstance(declaration, s.Rule) else declaration
        for declaration in declarations
        if not isinstance(declaration, s.Examples)
    )
