"""`onnxgraft bench`"""

from pathlib import Path
from typing import Any

import click

from onnxgraft.cli import completion, display, options
from onnxgraft.cli.timings import print_benchmark


@click.command()
@click.argument("models", type=options.PATH, nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--target",
    metavar="NAME",
    shell_complete=completion.targets,
    help="Run on this target's runtime and device.  [default: ort-cpu]",
)
@options.rule_paths
@options.custom_op_libraries
@click.option("--inputs", type=options.PATH, metavar="FILE.npz", help="Run on these inputs instead of generated ones.")
@options.dims
@options.shapes
@click.option("--threads", type=click.IntRange(0), default=0, metavar="N", help="[default: the runtime's choice]")
@click.option("--seconds", type=float, default=3.0, show_default=True, metavar="S", help="How long to time them.")
@click.option("--profile", is_flag=True, help="Add the time of each operator and node, and the rule that created it.")
@options.as_json
def bench(models: tuple[Path, ...], as_json: bool, **settings: Any) -> None:
    """Measure the latency, load time and peak memory of each MODEL, and compare it with the first.

    The models run in interleaved rounds, each in its own process. A difference is reported only if it is significant,
    and recurs in fresh processes.
    """
    from onnxgraft import bench

    with display.show_progress() as progress:
        benchmark = bench(*models, progress=progress, **settings)
    if as_json:
        display.print_json(benchmark.to_json())
    else:
        print_benchmark(benchmark)
