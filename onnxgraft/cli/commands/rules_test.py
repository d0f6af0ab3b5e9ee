"""`onnxgraft rules test`"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxgraft.cli import completion, display, options

if TYPE_CHECKING:
    from onnxgraft.authoring.rule_tests import RuleTest


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    callback=options.split_commas,
    shell_complete=completion.rules,
    help="Test only this rule, flag or pack. Wildcards work.",
)
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="Another seed draws other graphs.")
@click.option("--examples", type=click.IntRange(1), metavar="N", help="Graphs to draw per rule.  [default: 200]")
@click.option(
    "--save",
    type=options.PATH,
    default=Path(".onnxgraft", "counterexamples"),
    show_default=True,
    metavar="DIRECTORY",
    help="Where counterexamples go.",
)
@click.option("--replay", type=options.PATH, metavar="FILE", help="Try only this saved counterexample.")
@options.workers
@options.as_json
def test(paths: tuple[Path, ...], replay: Path | None, examples: int | None, as_json: bool, **settings: Any) -> None:
    """Test the rules in packs and rule files. Without a PATH, test the built-in ones.

    Each rule is applied to graphs drawn from its own pattern, and the results before and after are compared on
    onnxruntime. A rule, or a case of one, that never fires fails too.

    \b
    Examples:
      onnxgraft rules test my-rules
      onnxgraft rules test --only merge_transposes --examples 1000 --seed 7
    """
    import onnxgraft
    from onnxgraft.fuzzer.campaign import DEFAULT_EXAMPLE_COUNT

    echo = (lambda result: None) if as_json else _print_result
    if replay:
        results = [onnxgraft.replay(replay, *paths)]
        echo(results[0])
    else:
        results = onnxgraft.fuzz_rules(*paths, examples=examples or DEFAULT_EXAMPLE_COUNT, progress=echo, **settings)
    failed = [result.rule for result in results if not result.passed]
    if as_json:
        display.print_json({"passed": not failed, "rules": [result.to_json() for result in results]})
    else:
        names = f": {display.escape_controls(', '.join(failed))}" * bool(failed)
        click.echo(f"{len(results) - len(failed)} passed, {len(failed)} failed{names}")
    raise SystemExit(int(bool(failed)))


def _print_result(result: RuleTest) -> None:
    if result.passed:
        lines = [f"{result.rule} ({result.examples} graphs)", *(f"       {note}" for note in result.notes)]
        click.echo(f"{click.style('ok', fg='green')}     " + display.escape_controls("\n".join(lines)))
        return
    replay_hint = f"\nReplay it with: onnxgraft rules test --replay {shlex.quote(str(result.saved))}" * bool(
        result.saved
    )
    click.echo(f"{click.style('FAILED', fg='red', bold=True)} {display.escape_controls(f'{result}{replay_hint}')}\n")
