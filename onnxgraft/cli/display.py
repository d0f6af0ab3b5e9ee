"""Tables, progress and verdicts on the terminal."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from onnxgraft.equivalence.verification import Verification

_PROGRESS_DELAY_SECONDS = 0.3
_MAX_LISTED_OUTPUTS = 12
_MAX_LISTED_BINDINGS = 6
_PROGRESS_DELAY_SECONDS = 0.3


def print_json(data: Any) -> None:
    click.echo(json.dumps(data, indent=2))


def print_error(error: object) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {escape_controls(error)}", err=True)


def print_warning(message: object) -> None:
    click.echo(f"warning: {escape_controls(message)}", err=True)


def escape_controls(text: object) -> str:
    """Escape the non-printable characters in `text`, so that names from files cannot control the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `header` and `rows`, with numeric columns right-aligned."""
    body = list(rows)
    lines = [list(header), *([escape_controls(cell) for cell in row] for row in body)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric_columns = [any(isinstance(row[index], int | float) for row in body) for index in range(len(header))]
    for line_index, line in enumerate(lines):
        cells = zip(line, widths, numeric_columns, strict=True)
        text = "  ".join(cell.rjust(width) if is_numeric else cell.ljust(width) for cell, width, is_numeric in cells)
        click.secho(text.rstrip(), bold=line_index == 0)


@contextmanager
def show_progress() -> Iterator[Callable[[str], None]]:
    """Yield a callback that shows the current step beside a spinner, after a delay and only on a terminal."""
    start_time, status = time.monotonic(), None
    with ExitStack() as stack:

        def report_progress(step: str) -> None:
            nonlocal status
            if sys.stderr.isatty() and time.monotonic() - start_time > _PROGRESS_DELAY_SECONDS:
                from rich.console import Console
                from rich.text import Text

                status = status or stack.enter_context(Console(stderr=True).status(""))
                status.update(Text(escape_controls(step)))

        yield report_progress


def print_output_errors(verification: Verification) -> None:
    """Print the errors of the outputs of `verification`, the worst first."""
    errors = sorted(verification.errors.items(), key=lambda entry: -entry[1].relative_l2)[:_MAX_LISTED_OUTPUTS]
    rows = [(name, f"{e.relative_l2:.3g}", f"{e.cosine:.6f}", f"{e.absolute:.3g}") for name, e in errors]
    if rows:
        print_table(("output", "relative L2", "cosine", "largest error"), rows)


def print_verification(verification: Verification, is_lossless_step: bool = False) -> None:
    colour = {"verified": "green", "failed": "red", "unverified": "yellow"}[verification.status]
    label = click.style(
        "not equivalent" if verification.status == "failed" else verification.status, fg=colour, bold=True
    )
    label += " before the lossy step" * is_lossless_step
    if verification.status != "verified":
        advice = f"\n  to verify, {verification.advice}" * bool(verification.advice)
        click.echo(f"{label}: {escape_controls(verification.reason)}{advice}", err=verification.status == "unverified")
        return
    summary = f"largest error {verification.max_absolute:.3g}"
    if verification.method == "pieces":
        summary = f"by segment, largest relative error {verification.segment_error or 0:.3g}; outputs' {summary}"
    click.echo(f"{label} on {verification.backend}: {summary}")
    tolerances = "; ".join(f"{dtype}: {tolerance}" for dtype, tolerance in verification.tolerances.items())
    click.echo(f"  tolerance  {tolerances}")
    counts = Counter(str(binding) or "random values" for binding in verification.bindings)
    bindings = [text + f" ({count} times)" * (count > 1) for text, count in counts.items()][:_MAX_LISTED_BINDINGS]
    if omitted_count := len(counts) - len(bindings):
        bindings.append(f"and {omitted_count} more")
    click.echo(f"  inputs     {escape_controls('; '.join(bindings))}")
    if verification.reason:
        click.echo(f"  note       {escape_controls(verification.reason)}")
