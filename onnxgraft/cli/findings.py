"""Prints findings, profile provenance and tuning results."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from onnxgraft.cli.display import escape_controls, print_table

if TYPE_CHECKING:
    from onnxgraft.catalogue.targets import Target
    from onnxgraft.pipeline.tuning import Tuning
    from onnxgraft.validators.finding import Finding, NodeLocation
    from onnxgraft.validators.placement import Placement

_COLOURS = {"error": "red", "warning": "yellow", "info": "blue", "cured": "green"}
_MAX_LISTED_LOCATIONS = 8
_MAX_LISTED_TRANSFERS = 4


def print_finding(
    finding: Finding, label: str, count: str, locations: Sequence[NodeLocation], show_all: bool = False
) -> None:
    styled = click.style(label, fg=_COLOURS[label], bold=True)
    click.echo(f"{styled} {escape_controls(f'{finding.validator} ({count}): {finding.message}')}")
    shown = locations if show_all else locations[:_MAX_LISTED_LOCATIONS]
    lines = [*map(str, shown)]
    if omitted := Counter(location.op for location in locations[len(shown) :]):
        lines.append(
            f"and {', '.join(f'{node_count} {op}' for op, node_count in omitted.most_common())} (--json lists all)"
        )
    for line in filter(None, (*lines, finding.advice)):
        click.echo(f"  {escape_controls(line)}")


def print_findings_summary(findings: Sequence[Finding]) -> None:
    """Print one line for each of `findings` that is fixed, and the nodes of each that remains."""
    for finding in findings:
        if finding.cured_by and not finding.remaining:
            print_finding(finding, "cured", f"{len(finding.found)}, by {', '.join(finding.cured_by)}", ())
        elif finding.remaining and finding.severity != "info":
            print_finding(finding, finding.severity, str(len(finding.remaining)), finding.remaining, finding.blocks)
        elif finding.remaining and "--enable" in finding.advice:
            print_finding(finding, "info", str(len(finding.remaining)), ())


def print_placement(label: str, placement: Placement, show_all: bool) -> None:
    counts = Counter(location.op for location in placement.cpu_nodes).most_common()
    cpu_ops = f" ({', '.join(f'{node_count} {op}' for op, node_count in counts)})" if counts else ""
    summary = (
        f"{label}: {placement.partition_count} partition(s) on the device, {len(placement.transfers)} host transfer(s),"
        f" {len(placement.cpu_nodes)} node(s) on the CPU{cpu_ops}"
    )
    click.echo(escape_controls(summary))
    transfers = sorted(placement.transfers, key=lambda transfer: -(transfer.byte_count or 0))
    shown = transfers if show_all else transfers[:_MAX_LISTED_TRANSFERS]
    for transfer in shown:
        click.echo(escape_controls(f"  {transfer.direction} '{transfer.value}': {transfer.type}"))
    if len(shown) < len(transfers):
        click.echo(f"  and {len(transfers) - len(shown)} more (--all lists all)")


def print_provenance(target: Target) -> None:
    for note in target.notes:
        click.echo(escape_controls(f"note: {note}"))
    if target.evidence != "probed":
        click.echo(escape_controls(f"note: the profile of {target.name} was {target.provenance}"))


def print_tuning(tuning: Tuning) -> None:
    click.echo(escape_controls(f"tuned on {tuning.backend} with {tuning.inputs}"))
    rows = [
        (
            trial.flag,
            "on" if trial.on else "off",
            f"{trial.speedup:.3f}x" if trial.speedup else "fails",
            "kept" if trial.kept else "",
        )
        for trial in tuning.trials
    ]
    if rows:
        print_table(("capability", "tried", "speed", ""), rows)
    if tuning.untried:
        click.echo(f"{len(tuning.untried)} more were not tried; raise --tune-budget to try them")
    elif not rows:
        click.echo("no capability gives another model to try")
    click.echo()
