"""`onnxgraft find`"""

from pathlib import Path
from typing import Any

import click

from onnxgraft.cli import display, options
from onnxgraft.cli.misses import print_misses
from onnxgraft.errors import InputError


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("pattern")
@click.option("--after", type=options.PHASE, help="Search the graph as this phase leaves it, not as it is in the file.")
@click.option("--save", type=options.PATH, metavar="OUT", help="Write a match as a small runnable model.")
@click.option("--match", "number", type=click.IntRange(1), metavar="N", help="Show and save only the Nth match.")
@click.option("-c", "--count", is_flag=True, help="Print only the number of matches.")
@options.rewriting
@options.as_json
def find(
    model: Path, pattern: str, save: Path | None, number: int | None, count: bool, as_json: bool, **settings: Any
) -> None:
    """Search MODEL for a pattern, without rewriting it.

    PATTERN is written as in a rule, or is the name of an operator or a rule. If nothing matches, the nearest miss is
    shown and the exit status is 1.

    \b
    Examples:
      onnxgraft find model.onnx Softmax
      onnxgraft find model.onnx 'Relu(Conv(x, w, *_, **_))' --save conv.onnx
      onnxgraft find model.onnx 'y = MatMul(a, const w) where rank(w) > 2' --after simplify
    """
    from onnxgraft import find

    with display.show_progress() as progress:
        matches = find(model, pattern, progress=progress, **settings)
    if matches and number and number > len(matches):
        raise InputError(f"{model}: there is no match {number}, only {len(matches)}")
    selected = [(index, match) for index, match in enumerate(matches, 1) if number in (None, index)]
    if save and selected:
        selected[0][1].save(save)
    if as_json:
        display.print_json([match.to_json() for _, match in selected])
    elif count:
        click.echo(len(matches))
    else:
        for index, match in selected:
            click.secho(f"{index}. {display.escape_controls(match.node)}", bold=True)
            width = max(map(len, match.bindings), default=0)
            for name, text in match.bindings.items():
                click.echo(f"  {click.style(name.ljust(width), fg='cyan')}  {display.escape_controls(text)}")
    if save and selected:
        click.echo(f"wrote match {selected[0][0]} to {display.escape_controls(save)}", err=True)
    if not matches:
        if not as_json and not count:
            click.echo("no match", err=True)
            print_misses(matches.misses, 1, err=True)
        raise SystemExit(1)
