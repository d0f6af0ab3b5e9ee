"""`onnxgraft targets`"""

import textwrap
from pathlib import Path
from typing import Any

import click

from onnxgraft.cli import completion, display, options

_MAX_LISTED_CHANGES = 20
_NOT_TABULATED = (
    "name",
    "description",
    "evidence",
    "operators",
    "sources",
    "older",
    "host_inputs",
    "unsupported_forms",
    "results",
)


@click.group()
def targets() -> None:
    """List, show and probe the targets."""


@targets.command("list")
@options.rule_paths
@options.as_json
def list_targets(rules: tuple[Path, ...], as_json: bool) -> None:
    """List the targets, and whether each profile was probed or taken from documentation."""
    from onnxgraft import load_rules

    summaries = [target.summarize() for _, target in sorted(load_rules(*rules).targets.items())]
    if as_json:
        display.print_json(summaries)
        return
    rows = [
        (summary["name"], summary["version"] or "", summary["evidence"], summary["description"])
        for summary in summaries
    ]
    auto = ("auto", "", "", "The preferred one of these that runs on this machine.")
    display.print_table(("target", "version", "profile", "description"), [*rows, auto])


@targets.command()
@click.argument("name", metavar="NAME[@VERSION]", shell_complete=completion.targets)
@options.rule_paths
@options.as_json
def show(name: str, rules: tuple[Path, ...], as_json: bool) -> None:
    """Print a target's profile, with the source of each fact, and the validators that apply to it."""
    from onnxgraft import load_rules
    from onnxgraft.catalogue.forms import format_conditions
    from onnxgraft.probing.auto_target import find_target

    catalogue = load_rules(*rules)
    target = find_target(catalogue, name)
    fields, validators = (
        target.to_json(),
        [validator for validator in catalogue.validators.values() if validator.is_applicable_to(target)],
    )
    if as_json:
        display.print_json({**fields, "validators": [validator.name for validator in validators]})
        return
    click.echo(display.escape_controls(f"{target.spec}: {target.description}\nThis profile was {target.provenance}.\n"))
    for key, field_value in fields.items():
        if key not in _NOT_TABULATED and (field_value or field_value is False):
            _print_wrapped(key, _format_value(field_value))
    ops_by_dtypes: dict[str, list[str]] = {}
    for op, dtypes in fields.get("operators", {}).items():
        ops_by_dtypes.setdefault(dtypes, []).append(op)
    click.secho(f"\noperators: {sum(map(len, ops_by_dtypes.values())) or 'all'}", bold=True)
    for dtypes, ops in sorted(ops_by_dtypes.items(), key=lambda group: -len(group[1])):
        _print_wrapped("", f"[{'any type' if dtypes == '*' else dtypes}] {' '.join(ops)}", indent=4)
    if target.unsupported_forms:
        click.secho("\nunsupported forms", bold=True)
    for op, forms in target.unsupported_forms.items():
        _print_wrapped("", f"{op}: {'; '.join(map(format_conditions, forms))}", indent=4)
    click.echo()
    rows = ((validator.name, validator.get_severity(target), ", ".join(validator.cures)) for validator in validators)
    display.print_table(("validator", "severity", "cures"), rows)
    click.secho("\nsources", bold=True)
    for key, source in target.sources.items():
        _print_wrapped(key, source)


def _format_value(field_value: Any) -> str:
    if isinstance(field_value, dict):
        return ", ".join(f"{name} {value}" for name, value in field_value.items())
    return (
        ("yes" if field_value else "no")
        if isinstance(field_value, bool)
        else ", ".join(field_value)
        if type(field_value) is list
        else str(field_value)
    )


def _print_wrapped(label: str, text: str, indent: int = 16) -> None:
    first_indent = f"{label:{indent - 1}} " if label else ""
    wrapped = textwrap.fill(
        text, 120, initial_indent=first_indent, subsequent_indent=" " * indent, break_on_hyphens=False
    )
    click.echo(display.escape_controls(wrapped))


@targets.command()
@click.argument("name", shell_complete=completion.targets)
@click.option(
    "-o", "--output", type=options.PATH, metavar="FILE", help="The pack to write.  [default: NAME.probe.json]"
)
@click.option("--backend", metavar="'RUNTIME DEVICE'", help="Run there, as in 'openvino GPU.1'. NAME may then be new.")
@click.option("--op", "operators", multiple=True, metavar="OP", help="Refresh only this operator.")
@options.rule_paths
@options.as_json
def probe(name: str, output: Path | None, as_json: bool, **settings: Any) -> None:
    """Run one-operator models on NAME's runtime and device, and save what works as a pack for --rules."""
    from onnxgraft import probe

    output = output or Path(f"{name.strip().lower().partition('@')[0]}.probe.json")
    with display.show_progress() as progress:
        probe_result = probe(name, output, progress=progress, **settings)
    if as_json:
        display.print_json(probe_result.to_json())
        return
    click.echo(display.escape_controls(f"ran {probe_result.runs} models on {probe_result.info}"))
    click.echo(f"{len(probe_result.target.operators or ())} operators run there")
    for op, crash in probe_result.crashes.items():
        click.echo(display.escape_controls(f"{op}: {crash}"))
    if changes := probe_result.changes if probe_result.before.operators else {}:
        click.echo(f"{len(changes)} differ from the previous profile:")
        for op, (old, new) in list(changes.items())[:_MAX_LISTED_CHANGES]:
            added, removed = {*new.split()} - {*old.split()}, {*old.split()} - {*new.split()}
            differences = [*(f"+{dtype}" for dtype in sorted(added)), *(f"-{dtype}" for dtype in sorted(removed))]
            click.echo(f"  {op}: {' '.join(differences)}")
    click.echo(
        display.escape_controls(f"wrote {output}; use it with --rules {output} --target {probe_result.target.name}")
    )
