"""`onnxgraft explain`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxgraft.cli import completion, display, options
from onnxgraft.cli.misses import format_names, print_misses

if TYPE_CHECKING:
    from onnxgraft.authoring.explanation import Explanation


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("rule", shell_complete=completion.rules)
@click.option("--at", metavar="NODE", help="Look at one node, given by its name or that of an output.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Misses to show.  [default: 3; 1 for several rules]")
@options.rewriting
@options.as_json
def explain(model: Path, rule: str, limit: int | None, as_json: bool, **settings: Any) -> None:
    """Say why RULE did or did not fire on MODEL.

    RULE is NAME, FLAG/NAME, or the FLAG of a capability for all its rules. It is matched against the graph
    after the earlier phases, so give the options that you give to 'optimize'.

    \b
    Examples:
      onnxgraft explain model.onnx my_rule --rules my.graft
      onnxgraft explain model.onnx my_rule --rules my.graft --at /layer.3/Mul
    """
    from onnxgraft import explain

    with display.show_progress() as progress:
        explanations = explain(model, rule, progress=progress, **settings)
    if as_json:
        display.print_json([explanation.to_json() for explanation in explanations])
        return
    for index, explanation in enumerate(explanations):
        click.echo("\n" * bool(index), nl=False)
        _print_explanation(explanation, limit or (3 if len(explanations) == 1 else 1))


def _print_explanation(explanation: Explanation, limit: int) -> None:
    fired, flag = explanation.fired, explanation.rule.partition("/")[0]
    verdict = f"fired {len(fired)} time(s)" if fired and not explanation.off else "did not fire"
    click.secho(f"{explanation.rule} {verdict}", bold=True, fg="yellow" if verdict == "did not fire" else "green")
    click.echo(f"  rule      {display.escape_controls(explanation.location)}, in the {explanation.phase} phase")
    if explanation.off:
        click.echo(f"  off       the capability '{flag}' is off: {explanation.off}")
        prediction = f"would fire {len(fired)} time(s)" if fired else "would not fire either"
        click.echo(f"            with --enable {flag} it {prediction}")
    if fired:
        click.echo(f"  at        {format_names(fired)}")
    for other_rule in dict.fromkeys(explanation.taken.values()):
        nodes = [node for node, rule_name in explanation.taken.items() if rule_name == other_rule]
        click.echo(f"  taken     it matched at {format_names(nodes, 1)}, but {other_rule} came first")
    for note in explanation.notes:
        click.echo(f"  note      {display.escape_controls(note)}")
    print_misses(explanation.misses, limit)
