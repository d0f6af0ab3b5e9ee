"""`onnxgraft analyze`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxgraft.cli import display, findings, options

if TYPE_CHECKING:
    from onnxgraft.api.analyze import Analysis


@click.command()
@click.argument("model", type=options.PATH)
@options.rewriting
@click.option("--all", "show_all", is_flag=True, help="List every node, not only the first few.")
@options.as_json
def analyze(model: Path, show_all: bool, as_json: bool, **settings: Any) -> None:
    """Show what a target does not support in MODEL, and what `optimize` would enable for it.

    Nothing is written. The exit status is 1 if the target cannot compile MODEL as it is.
    """
    from onnxgraft import analyze

    with display.show_progress() as progress:
        analysis = analyze(model, progress=progress, **settings)
    if as_json:
        display.print_json(analysis.to_json())
    else:
        _print_analysis(analysis, show_all)
    raise SystemExit(analysis.exit_code)


def _print_analysis(analysis: Analysis, show_all: bool) -> None:
    for finding in analysis.findings:
        count = f"{len(finding.found)} found, {len(finding.remaining) or 'none'} left after optimize"
        findings.print_finding(finding, finding.severity, count, finding.remaining or finding.found, show_all)
        click.echo()
    if analysis.capabilities:
        display.print_table(("would enable", "because it"), analysis.capabilities.items())
        click.echo()
    if analysis.placement and analysis.optimized_placement:
        findings.print_placement("as it is", analysis.placement, show_all)
        findings.print_placement("after optimize", analysis.optimized_placement, show_all)
        click.echo()
    findings.print_provenance(analysis.target)
    error_count = sum(finding.severity == "error" for finding in analysis.findings)
    summary = f"{len(analysis.findings) or 'no'} finding(s) for {analysis.target.spec}"
    if error_count:
        summary += (
            f"; {error_count} error(s), of which optimize leaves {sum(finding.blocks for finding in analysis.findings)}"
        )
    click.echo(summary)
