"""`onnxgraft optimize`"""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from onnxgraft.cli import display, findings, options, precision, timings
from onnxgraft.errors import InputError

if TYPE_CHECKING:
    from onnxgraft.pipeline.result import Result

_MAX_ROW_COUNT = 12


@click.command()
@click.argument("models", type=options.PATH, nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="OUT",
    help="The file, or for several models the directory, to write.  [default: NAME.opt.onnx beside each]",
)
@options.rewriting
@options.freeze_initializers
@options.weights_file
@options.configuring
@options.reducing_precision
@options.comparing
@click.option(
    "--device-timeout",
    type=float,
    default=120.0,
    show_default=True,
    metavar="SECONDS",
    help="The time for each check on a device that computes in 16 bits.",
)
@click.option("--no-verify", "verify", flag_value=False, default=True, help="Do not run the models to compare them.")
@options.custom_op_libraries
@click.option(
    "--strict",
    is_flag=True,
    help="Exit with 1 if one of your rules never fired or was disabled, or the result is unverified.",
)
@click.option("--bench", is_flag=True, help="Measure the latency of the original and the result on the target.")
@click.option("--report", type=options.PATH, metavar="FILE", help="Write what was done as a .html page or as .json.")
@options.workers
@options.as_json
def optimize(
    models: tuple[Path, ...],
    output: Path | None,
    jobs: int | None,
    scheduler: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Rewrite MODEL for a target, verify the result, and write it.

    MODEL is a .onnx file, with inline or external weights, ONNX text, or a directory of .onnx files. A result that is
    not equivalent is never written.
    """
    if not (models := options.move_sample_files(models, settings)):
        raise click.UsageError("Missing argument 'MODEL...'.")
    if len(models) == 2 and not output and models[0].is_file() and not os.path.exists(models[1]):
        raise InputError(f"{models[1]}: no such file; to write the result there, use -o {shlex.quote(str(models[1]))}")
    settings["time_rules"] = as_json
    if len(models) > 1 or models[0].is_dir() or scheduler:
        raise SystemExit(_optimize_many(models, output, as_json, jobs=jobs, scheduler=scheduler, **settings))
    from onnxgraft import optimize
    from onnxgraft.pipeline.options import get_default_output

    (model,) = models
    with display.show_progress() as progress:
        result = optimize(model, output or get_default_output(model), progress=progress, **settings)
    for flag, reason in result.left_out.items():
        click.echo(f"warning: disabled '{flag}', because with it {display.escape_controls(reason)}", err=True)
    for warning in filter(None, (*result.warnings, result.benchmark_error)):
        click.echo(f"warning: {display.escape_controls(warning)}", err=True)
    if as_json:
        display.print_json(result.to_json())
    else:
        _print_summary(result, has_user_rules=bool(settings["rules"]))
    for failure in result.strict_failures:
        display.print_error(f"--strict: {failure}")
    raise SystemExit(result.exit_code)


def _optimize_many(models: tuple[Path, ...], output: Path | None, as_json: bool, **settings: Any) -> int:
    from onnxgraft import optimize_many

    batch_results = []
    for batch_result in optimize_many(models, output, **settings):
        batch_results.append(batch_result)
        if batch_result.result is None:
            display.print_error(batch_result.error)
        elif not as_json:
            click.echo(display.escape_controls(f"{batch_result.model}: {_format_summary_line(batch_result.result)}"))
    if as_json:
        batch_results.sort(key=lambda batch_result: batch_result.model)
        display.print_json([{**vars(batch_result), "model": str(batch_result.model)} for batch_result in batch_results])
    return max((batch_result.exit_code for batch_result in batch_results), key=(0, 3, 1, 2).index)


def _format_summary_line(result: dict[str, Any]) -> str:
    parts = ["{before} -> {after} nodes".format(**result["nodes"])]
    if verification := result["verification"]:
        parts.append("verified" if verification["status"] == "verified" else f"unverified ({verification['reason']})")
    blocking_findings = (
        finding for finding in result["findings"] if finding["severity"] == "error" and finding["remaining"]
    )
    parts += (f"error: {finding['validator']}" for finding in blocking_findings)
    if (report := result["precision"]) and report["error"] is not None:
        parts.append(f"{report['metric']} error {report['error']:.3g}")
    parts += (f"disabled '{flag}'" for flag in result["left_out"])
    parts += (f"warning: {warning}" for warning in result["warnings"])
    parts += (f"--strict: {failure}" for failure in result["strict_failures"])
    return ", ".join([*parts, f"wrote {result['output']}"])


def _print_summary(result: Result, has_user_rules: bool) -> None:
    before, after = result.before, result.after
    changed = sorted(
        (op for op in before | after if before[op] != after[op]),
        key=lambda op: (op in before, after[op] - before[op], op),
    )
    rows = [(op, before[op], after[op]) for op in changed[:_MAX_ROW_COUNT]]
    if others := (before | after).keys() - changed[:_MAX_ROW_COUNT]:
        rows.append((f"({len(others)} others)", sum(before[op] for op in others), sum(after[op] for op in others)))
    display.print_table(("operator", "before", "after"), [*rows, ("total", before.total(), after.total())])
    if fired := result.fired.most_common():
        remainder_row = [(f"({len(fired) - _MAX_ROW_COUNT} others)", sum(count for _, count in fired[_MAX_ROW_COUNT:]))]
        click.echo()
        display.print_table(("rule", "fired"), fired[:_MAX_ROW_COUNT] + remainder_row * (len(fired) > _MAX_ROW_COUNT))
    click.echo()
    if has_user_rules:
        _print_unused_capabilities(result)
    if count := len(result.overridable_inputs):
        click.echo(f"note: {count} weight(s) are also inputs, and so not folded; --freeze-initializers folds them")
    timings.print_costs(result)
    if result.tuning:
        findings.print_tuning(result.tuning)
    findings.print_findings_summary(result.findings)
    findings.print_provenance(result.target)
    if (opset := result.rewritten.model.opsets.get("")) != result.rewritten.opset_before:
        click.echo(f"opset {result.rewritten.opset_before} -> {opset}")
    if result.oldest_onnxruntime:
        click.echo(f"loads in ONNX Runtime {result.oldest_onnxruntime} and later")
    if check := result.shape_verification:
        click.echo(display.escape_controls(f"changed static dimensions: {check.reason or 'verified row by row'}"))
    if result.verification:
        display.print_verification(result.verification, is_lossless_step=bool(result.rewritten.selection.plan))
    if (device := result.on_device) and device is not result.verification:
        detail = "; ".join(filter(None, (device.reason, device.advice)))
        if device.status == "verified":
            detail = f"largest error {device.max_absolute:.3g}, relative L2 error {device.max_relative_l2:.2g}"
        click.echo(display.escape_controls(f"{device.status} on {device.backend or result.target.backend}: {detail}"))
    precision.print_precision(result)
    click.echo(f"wrote {display.escape_controls(result.path)} for {result.target.name}")


def _print_unused_capabilities(result: Result) -> None:
    """Name the user's capabilities that were enabled in `result` and never fired."""
    effective = result.rewritten.effective
    unused = (entry.capability for entry in result.rewritten.selection.enabled if entry not in effective)
    if flags := [capability.flag for capability in unused if capability.rules and not capability.is_builtin]:
        names = ", ".join(flags[:_MAX_ROW_COUNT]) + ", ..." * (len(flags) > _MAX_ROW_COUNT)
        advice = f"'onnxgraft explain MODEL {flags[0]}' with the same options says why"
        click.echo(display.escape_controls(f"note: nothing was changed by {names}; {advice}"))
