"""`onnxgraft verify`"""

from pathlib import Path
from typing import Any

import click

from onnxgraft.cli import display, options


@click.command()
@click.argument("model_a", type=options.PATH)
@click.argument("model_b", type=options.PATH)
@click.argument("more_inputs", type=options.PATH, nargs=-1, metavar="")
@options.comparing
@options.dims
@options.trust_shapes
@options.rule_paths
@options.custom_op_libraries
@options.as_json
def verify(model_a: Path, model_b: Path, more_inputs: tuple[Path, ...], as_json: bool, **settings: Any) -> None:
    """Check that MODEL_B computes what MODEL_A does."""
    if extra := options.move_sample_files(more_inputs, settings):
        raise click.UsageError(f"Got unexpected extra argument ({extra[0]})")
    settings["dims"] |= settings.pop("verify_dims")
    from onnxgraft import verify

    with display.show_progress() as progress:
        verification = verify(model_a, model_b, progress=progress, **settings)
    if as_json:
        display.print_json(verification.to_json())
    else:
        display.print_verification(verification)
        display.print_output_errors(verification)
    raise SystemExit(verification.exit_code)
