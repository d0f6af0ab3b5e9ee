"""Prints what the precision search chose."""

from typing import TYPE_CHECKING

import click

from onnxgraft.cli import display

if TYPE_CHECKING:
    from onnxgraft.pipeline.result import Result
    from onnxgraft.precision.report import PrecisionReport


def print_precision(result: Result) -> None:
    report, plan = result.precision, result.rewritten.selection.plan
    if report is None:
        if plan:
            click.echo(f"replayed lossy rules at {len(plan.rules)} sites; 'onnxgraft verify' measures their error")
        return
    click.echo()
    unchanged_count = sum(site.rule is None for site in report.sites)
    display.print_table(("recipe", "sites"), [*report.recipes.items(), ("(unchanged)", unchanged_count)])
    click.echo(display.escape_controls(f"error      {_format_error(report)}"))
    if report.error is not None:
        click.echo(display.escape_controls(f"runtime    {report.backend}"))
    if report.speedup is not None:
        click.echo(f"speed-up   {report.speedup:.2f}x; {report.lossless_speedup:.2f}x without lossy rules")
    click.echo(f"file size  {report.bytes_before / 1e6:.3g} MB -> {report.bytes_after / 1e6:.3g} MB")
    if report.note:
        click.echo(display.escape_controls(f"note       {report.note}"))


def _format_error(report: PrecisionReport) -> str:
    if report.error is None:
        return "not measured"
    limit = "" if report.max_error is None else f", at most {report.max_error:g}"
    return f"{report.error:.3g} ({report.metric}{limit}) on {report.held_out_count} {report.origin} batches"
