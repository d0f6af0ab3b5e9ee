"""Argument parsing and display."""

import warnings
from typing import Any

import click

from onnxgraft.cli.commands.analyze import analyze
from onnxgraft.cli.commands.bench import bench
from onnxgraft.cli.commands.edit import edit
from onnxgraft.cli.commands.explain import explain
from onnxgraft.cli.commands.find import find
from onnxgraft.cli.commands.inspect import inspect
from onnxgraft.cli.commands.lsp import lsp
from onnxgraft.cli.commands.optimize import optimize
from onnxgraft.cli.commands.rules import rules
from onnxgraft.cli.commands.targets import targets
from onnxgraft.cli.commands.verify import verify
from onnxgraft.cli.completion import print_script
from onnxgraft.cli.display import print_error, print_warning
from onnxgraft.errors import GraftError, InputError


class _Main(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *details, **options: print_warning(message)
                return super().invoke(ctx)
        except GraftError as error:
            print_error(error)
            ctx.exit(error.exit_code)
        except OSError as error:
            if error.filename is None:  # such as a closed pipe, which click handles
                raise
            print_error(f"{error.filename}: {error.strerror}")
            ctx.exit(InputError.exit_code)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="onnxgraft")
def main() -> None:
    """Rewrite ONNX graphs by rules that are data, and check that they still compute the same thing.

    \b
    Exit status:
      0  done
      1  a check failed
      2  bad input
      3  written, but it could not be verified here
    """


main.add_command(optimize)
main.add_command(analyze)
main.add_command(verify)
main.add_command(inspect)
main.add_command(bench)
main.add_command(edit)
main.add_command(find)
main.add_command(explain)
main.add_command(rules)
main.add_command(targets)
main.add_command(lsp)
main.add_command(print_script)
