"""Prints the results of a benchmark, and the costs of a model before and after `optimize`."""

from typing import TYPE_CHECKING

import click

from onnxgraft.cli.display import escape_controls, print_table
from onnxgraft.cli.misses import format_names
from onnxgraft.cli.units import format_dims, format_flops, format_milliseconds, format_quantity

if TYPE_CHECKING:
    from onnxgraft.performance.benchmark import Benchmark, ModelTiming
    from onnxgraft.performance.node_times import NodeProfile
    from onnxgraft.pipeline.result import Result

_MAX_ROW_COUNT = 12


def print_benchmark(benchmark: Benchmark) -> None:
    threads = f", --threads {benchmark.threads}" * bool(benchmark.threads)
    click.echo(escape_controls(f"{benchmark.rounds} rounds on {benchmark.backend}{threads}"))
    descriptions = {timing.model: format_inputs(timing) for timing in benchmark.models}
    if len(set(descriptions.values())) == 1:
        click.echo(f"inputs: {format_inputs(benchmark.models[0])}")
    else:
        for model, description in descriptions.items():
            click.echo(f"inputs of {escape_controls(model)}: {description}")
    click.echo()
    header = ("model", "latency, ms", "quartiles", "load, ms", "peak memory", "speed-up" * (len(benchmark.models) > 1))
    print_table(header, map(_format_row, benchmark.models))
    for timing in benchmark.models:
        if timing.profile:
            click.secho(f"\n{escape_controls(timing.model)}", bold=True)
            _print_profile(timing.profile)


def print_costs(result: Result) -> None:
    """Print the file size, FLOPs and any measured latency of the original and of `result`."""
    byte_counts, flops = (result.rewritten.file_bytes_before, result.file_bytes), result.flops
    if not result.precision:  # its summary has the sizes
        click.echo(f"file size  {' -> '.join(format_quantity(count or 0, 'B') for count in byte_counts)}")
    if flops["before"] or flops["after"]:
        counts = " -> ".join(format_flops(flops[side], flops["uncounted_nodes"]) for side in ("before", "after"))
        click.echo(escape_controls(f"FLOPs      {counts}" + f" at {format_dims(flops['dims'])}" * bool(flops["dims"])))
    if result.benchmark:
        before, after = result.benchmark.models
        latencies = " -> ".join(f"{format_milliseconds(timing.latency_ms.median)} ms" for timing in (before, after))
        conditions = f"on {escape_controls(result.benchmark.backend)} with {format_inputs(after)}"
        click.echo(f"latency    {latencies}: {format_speedup(after)}, {conditions}")


def format_inputs(timing: ModelTiming) -> str:
    return format_names([f"{name}{shape}" for name, shape in timing.inputs.items()], 4) or "none"


def format_speedup(timing: ModelTiming) -> str:
    return f"{timing.speedup.median:.2f}x, {timing.verdict}" if timing.speedup else ""


def _format_row(timing: ModelTiming) -> tuple[str, ...]:
    latency = timing.latency_ms
    return (
        timing.model,
        format_milliseconds(latency.median),
        f"{format_milliseconds(latency.lower)} to {format_milliseconds(latency.upper)}",
        format_milliseconds(timing.load_ms),
        "unknown" if timing.peak_memory_bytes is None else format_quantity(timing.peak_memory_bytes, "B"),
        format_speedup(timing),
    )


def _print_profile(profile: NodeProfile) -> None:
    operator_rows = [
        (op.operator, op.count, format_milliseconds(op.milliseconds), f"{op.share:.1%}", format_names(op.rules, 2))
        for op in profile.operators[:_MAX_ROW_COUNT]
    ]
    print_table(("operator", "nodes", "ms", "share", "rules"), operator_rows)
    click.echo()
    node_rows = [
        (node.name, node.operator, format_milliseconds(node.milliseconds), f"{node.share:.1%}", node.rule or "")
        for node in profile.nodes[:_MAX_ROW_COUNT]
    ]
    print_table(("node", "operator", "ms", "share", "rule"), node_rows)
