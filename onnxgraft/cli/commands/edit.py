"""`onnxgraft edit`"""

from pathlib import Path
from typing import Any

import click

from onnxgraft.cli import display, options

_MAX_LISTED_PORTS = 16


@click.command()
@click.argument("model", type=options.PATH)
@click.argument("more_inputs", type=options.PATH, nargs=-1, metavar="")
@click.option("-o", "--output", type=options.PATH, required=True, metavar="OUT", help="The file to write.")
@options.editing
@options.freeze_initializers
@options.weights_file
@options.inputs
@click.option("--no-verify", "verify", flag_value=False, default=True, help="Verify only changed static dimensions.")
@options.as_json
def edit(model: Path, more_inputs: tuple[Path, ...], output: Path, as_json: bool, **settings: Any) -> None:
    """Cut MODEL, or change the shapes, types or names of its inputs and outputs, and verify the result.

    Every name refers to MODEL as it is, before --rename.

    \b
    Examples:
      onnxgraft edit vit.onnx -o out.onnx --shape pixel_values=batch,3,224,224
      onnxgraft edit detector.onnx -o out.onnx --keep-outputs boxes,scores
      onnxgraft edit bert.onnx -o out.onnx --input-type int64=int32 --rename 711=logits
    """
    if extra := options.move_sample_files(more_inputs, settings):
        raise click.UsageError(f"Got unexpected extra argument ({extra[0]})")
    from onnxgraft import edit

    with display.show_progress() as progress:
        result = edit(model, output, progress=progress, **settings)
    if as_json:
        display.print_json(result.to_json())
        raise SystemExit(result.exit_code)
    rows = []
    for side, ports in ("input", result.inputs), ("output", result.outputs):
        rows += [(side, port.name, str(port)) for port in ports[:_MAX_LISTED_PORTS]]
        rows += [(side, f"({len(ports) - _MAX_LISTED_PORTS} more)", "")] * (len(ports) > _MAX_LISTED_PORTS)
    display.print_table(("", "name", "type"), rows)
    repairs = f", {result.repaired_nodes} repaired" * bool(result.repaired_nodes)
    click.echo(f"\n{result.nodes_before} -> {result.nodes_after} nodes{repairs}")
    if result.verification:
        display.print_verification(result.verification)
    click.echo(f"wrote {display.escape_controls(output)}")
    raise SystemExit(result.exit_code)
