"""`onnxgraft inspect`"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxgraft.cli import display, options
from onnxgraft.cli.units import format_dims, format_flops, format_quantity

if TYPE_CHECKING:
    from onnxgraft.performance.summary import ModelSummary

_MAX_LISTED_PORTS = 16


@click.command()
@click.argument("models", type=options.PATH, nargs=-1, required=True, metavar="MODEL...")
@options.dims
@options.shapes
@options.as_json
def inspect(models: tuple[Path, ...], as_json: bool, **settings: Any) -> None:
    """Show the inputs, outputs, operators, parameters and FLOPs of each MODEL, side by side.

    The weights are not read. FLOPs are counted at --dim and --shape; other symbolic dimensions take default values.
    """
    from onnxgraft import inspect

    summaries = inspect(*models, **settings)
    if as_json:
        display.print_json([summary.to_json() for summary in summaries])
    else:
        header = ["", *(display.escape_controls(summary.model) for summary in summaries)]
        display.print_table(header, _iter_rows(summaries))


def _iter_rows(summaries: Sequence[ModelSummary]) -> Iterator[list[str]]:
    def list_rows(get_cells: Callable[[ModelSummary], Mapping[str, object]]) -> list[list[str]]:
        columns = list(map(get_cells, summaries))
        labels = dict.fromkeys(label for column in columns for label in column)
        return [[label, *(str(column.get(label, "-")) for column in columns)] for label in labels]

    blank_cells = [""] * len(summaries)
    for rows in (
        list_rows(lambda summary: {f"input {port.name}": port for port in summary.inputs}),
        list_rows(lambda summary: {f"output {port.name}": port for port in summary.outputs}),
    ):
        yield from rows[:_MAX_LISTED_PORTS]
        if len(rows) > _MAX_LISTED_PORTS:
            yield [f"({len(rows) - _MAX_LISTED_PORTS} more; see --json)", *blank_cells]
    for get_cells in _get_header_cells, _get_size_cells:
        yield from list_rows(get_cells)
    yield ["", *blank_cells]
    yield from list_rows(lambda summary: summary.operators)
    yield from list_rows(lambda summary: {"total nodes": summary.nodes})


def _get_header_cells(summary: ModelSummary) -> dict[str, object]:
    return {
        **({"overridable weights": len(summary.overridable_inputs)} if summary.overridable_inputs else {}),
        **({"producer": summary.producer} if summary.producer else {}),
        "IR version": summary.ir_version,
        "opsets": ", ".join(f"{domain} {version}" for domain, version in summary.opsets.items()),
    }


def _get_size_cells(summary: ModelSummary) -> dict[str, object]:
    dtypes = [dtype for dtype, count in summary.parameters_by_type.items() if count * 100 > summary.parameters]
    return {
        "parameters": format_quantity(summary.parameters) + f" ({', '.join(dtypes)})" * bool(dtypes),
        "weight size": format_quantity(summary.weight_bytes, "B"),
        "file size": format_quantity(summary.file_bytes or 0, "B"),
        "FLOPs": format_flops(summary.flops, summary.uncounted_nodes),
        **({"  at": format_dims(summary.dims)} if summary.dims else {}),
    }
