"""Shows where a rule or pattern failed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from onnxgraft.cli.display import escape_controls

if TYPE_CHECKING:
    from onnxgraft.dsl.source import Span
    from onnxgraft.engine.diagnostics import Miss


def format_excerpt(span: Span) -> str:
    text, carets = escape_controls(span.format_excerpt()).rsplit("\n", 1)
    return f"{text}\n{click.style(carets, fg='red', bold=True)}"


def format_names(names: Sequence[str], max_count: int = 3) -> str:
    shown = list(dict.fromkeys(names))[:max_count]
    return escape_controls(", ".join(shown)) + (
        f" and {omitted_count} more" if (omitted_count := len(names) - len(shown)) else ""
    )


def print_misses(misses: Sequence[Miss], max_count: int, err: bool = False) -> None:
    for miss in misses[:max_count]:
        kind, span, expected, actual, note = miss.reason
        heading = f"missed at {format_names(miss.anchors, 1)}, with {len(miss.matched)} node(s) matched"
        lines = [
            click.style(f"\n{escape_controls(span.location)}: {heading}", bold=True) + f" [{kind}]",
            format_excerpt(span),
            f"  node      {escape_controls(miss.node)}",
            f"  expected  {click.style(escape_controls(expected), fg='green')}",
            f"  found     {click.style(escape_controls(actual), fg='red')}",
            *([f"  note      {escape_controls(note)}"] if note else []),
            *(f"  changed   {escape_controls(f'{rule} built a {op} here')}" for rule, op in miss.changed_by.items()),
        ]
        click.echo("\n".join(lines), err=err)
    if len(misses) > max_count > 1:
        click.echo(
            f"\n{len(misses) - max_count} further kind(s) of miss; --limit N shows more, --at NODE one location",
            err=err,
        )
