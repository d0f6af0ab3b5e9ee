"""`onnxgraft rules`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from onnxgraft.cli import completion, display, options
from onnxgraft.cli.commands import rules_authoring, rules_source, rules_test

if TYPE_CHECKING:
    from onnxgraft.catalogue.catalogue import Capability


@click.group()
def rules() -> None:
    """List, create, check, format, convert and test rules."""


@rules.command("list")
@options.target
@options.rule_paths
@options.as_json
def list_capabilities(target: str | None, rules: tuple[Path, ...], as_json: bool) -> None:
    """List the capabilities."""
    from onnxgraft import load_rules
    from onnxgraft.probing.auto_target import find_target

    catalogue = load_rules(*rules)
    profile = find_target(catalogue, target or "portable")
    entries = [
        {**capability.to_json(), "on": capability.is_default_on(profile)}
        for capability in catalogue.capabilities.values()
    ]
    if as_json:
        display.print_json(entries)
        return
    rows = (
        (entry["flag"], "on" if entry["on"] else "off", entry["numerics"], len(entry["rules"]), entry["description"])
        for entry in entries
    )
    display.print_table(("flag", profile.name, "numerics", "rules", "description"), rows)


@rules.command()
@click.argument("name", shell_complete=completion.rules)
@options.rule_paths
@options.as_json
def show(name: str, rules: tuple[Path, ...], as_json: bool) -> None:
    """Print the capability or rule NAME."""
    from onnxgraft import load_rules
    from onnxgraft.dsl.printer import format_as_written

    capability, selected_rules = load_rules(*rules).find_rules(name)
    if as_json:
        display.print_json(
            {**capability.to_json(), "rules": {rule.name: format_as_written(rule) for rule in selected_rules}}
        )
        return
    _print_heading(capability)
    for rule in selected_rules:
        click.echo(f"\n{click.style(f'# {rule.span.location}', dim=True)}\n{format_as_written(rule)}")


def _print_heading(capability: Capability) -> None:
    fields = capability.to_json()
    click.echo(display.escape_controls(f"# {capability.flag}: {capability.description}"))
    for key in ("pack", "numerics", "default", "phases", "requires", "conflicts"):
        if value := fields[key]:
            click.echo(f"# {key}: {', '.join(value) if isinstance(value, list) else value}")
    for name, parameter in capability.parameters.items():
        default = ",".join(map(str, parameter.default)) if isinstance(parameter.default, tuple) else parameter.default
        click.echo(display.escape_controls(f"# --set {capability.flag}.{name}={default}  {parameter.description}"))


rules.add_command(rules_authoring.check)
rules.add_command(rules_authoring.new)
rules.add_command(rules_source.convert)
rules.add_command(rules_source.format_files)
rules.add_command(rules_test.test)
