"""`onnxgraft rules new` and `onnxgraft rules check`"""

import shlex
from pathlib import Path
from textwrap import indent
from typing import Any

import click

from onnxgraft.cli import display, options
from onnxgraft.cli.misses import format_excerpt


@click.command()
@click.argument("directory", type=options.PATH, metavar="[DIRECTORY]", default="my-rules")
@click.option("--phase", type=options.PHASE, default="simplify", show_default=True, help="When the rule runs.")
@click.option("--model", type=options.PATH, metavar="MODEL", help="Take the pattern from a region of this model.")
@click.option("--from", "starts", multiple=True, metavar="VALUE", help="A value at which the region starts.")
@click.option("--to", "ends", multiple=True, metavar="VALUE", help="A value at which it ends.")
@options.rewriting
def new(directory: Path, **settings: Any) -> None:
    """Start a pack with one rule in DIRECTORY.

    With --model, the pattern is the region between --from and --to, in the graph that rules of --phase see.

    \b
    Examples:
      onnxgraft rules new my-rules
      onnxgraft rules new softsign --model model.onnx --from /fc/out --to /act/out
    """
    from onnxgraft import new_pack

    pack = new_pack(directory, **settings)
    click.echo(
        f"wrote {display.escape_controls(', '.join(map(str, pack.files)))}\n\n{display.escape_controls(pack.text)}"
    )
    if pack.matches is not None:
        click.echo(f"The pattern matches {pack.matches} time(s) in the model.")
    click.echo(
        display.escape_controls(
            f"Edit {pack.files[1]}, and then run: onnxgraft rules test {shlex.quote(str(directory))}"
        )
    )


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@options.as_json
def check(paths: tuple[Path, ...], strict: bool, as_json: bool) -> None:
    """Check packs and rule files for errors. Without a PATH, check the built-in ones.

    Besides what stops a pack from loading, it finds values of the wrong kind, misspelt names, unused variables, and
    rules that hide, duplicate, overlap or undo each other within a phase.
    """
    from onnxgraft import check_rules

    lint_result = check_rules(*paths)
    failed = any(strict or diagnostic.severity == "error" for diagnostic in lint_result.remarks)
    if as_json:
        display.print_json(lint_result.to_json())
    else:
        for diagnostic in lint_result.remarks:
            severity = click.style(
                f"{diagnostic.severity}:", fg="red" if diagnostic.severity == "error" else "yellow", bold=True
            )
            message = display.escape_controls(f"{diagnostic.text} [{diagnostic.kind}]")
            click.echo(f"{display.escape_controls(diagnostic.span.location)}: {severity} {message}")
            click.echo(format_excerpt(diagnostic.span))
            if diagnostic.witness:
                click.echo(f"  witness:\n{indent(display.escape_controls(diagnostic.witness), '    ')}")
        verdict = f"{len(lint_result.remarks)} remark(s)" if lint_result.remarks else "ok"
        click.echo(f"{verdict}: {lint_result.rules} rule(s) in {lint_result.capabilities} capability(s)")
    raise SystemExit(int(failed))
