"""The steps of `optimize`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from onnxgraft.model.io.read import count_file_bytes, read_model
from onnxgraft.output_files import check_unused, check_writable
from onnxgraft.pipeline.config import save_config
from onnxgraft.pipeline.job import InputModel, Job
from onnxgraft.pipeline.recovery import disable_failing_capability, rewrite_with_recovery
from onnxgraft.pipeline.result import Result
from onnxgraft.pipeline.selection import Selection
from onnxgraft.precision.recipes import is_recipe
from onnxgraft.runtimes import use_custom_op_libraries

if TYPE_CHECKING:
    from onnxgraft.pipeline.precision import PrecisionStep


def run_pipeline(job: Job, output: Path | None) -> Result:
    """Optimise the model of `job`, and write it to `output` unless that is None.

    A step that makes choices returns a new `Selection`; no step changes `job`. The imports are lazy for start-up time.
    """
    _check_output_paths(job, output)
    with ExitStack() as stack:
        stack.enter_context(use_custom_op_libraries(job.options.custom_op_libraries))
        shape_verification = measure_latency = None
        if job.options.shapes or job.options.freeze_initializers:
            from onnxgraft.pipeline.preparation import prepare_source

            job, shape_verification = prepare_source(job, stack)
        if job.options.bench:
            from onnxgraft.pipeline.preparation import prepare_benchmark

            measure_latency = prepare_benchmark(job, output, stack)
        result = _run_steps(job, output)
        result.shape_verification = shape_verification
        result.warnings = [*job.warnings, *result.describe_unmatched_globs()]
        result.file_bytes = _count_written_bytes(result, output) if output else None
        if measure_latency:
            measure_latency(result)
    return result


def _count_written_bytes(result: Result, path: Path) -> int | None:
    model = result.rewritten.model
    is_inline = not (model.weights_files or model.weights_name) and model.source is not None
    return path.stat().st_size if is_inline else count_file_bytes(read_model(path))


def _run_steps(job: Job, output: Path | None) -> Result:
    selection, tuning = job.select_capabilities(), None
    model = InputModel(job)
    precision_step = _create_precision_step(model, selection)
    lossless_path = precision_step.lossless_path if precision_step else output
    selection = selection.without_recipes()
    if job.options.tune:
        from onnxgraft.pipeline.tuning import tune_selection

        selection, tuning = tune_selection(model, selection)

    if job.options.verify:
        from onnxgraft.pipeline.verifier import open_verifier

        with open_verifier(model, lossless_path) as verifier:
            rewritten = rewrite_with_recovery(model, selection)
            while (verification := verifier.verify_and_write(rewritten)).status == "failed":
                selection = disable_failing_capability(model, rewritten, verification.reason, verifier.is_failing)
                rewritten = rewrite_with_recovery(model, selection)
            rewritten = verifier.downgrade_disproved_findings(rewritten, verification)
        result = Result(rewritten, output, tuning, verification, verifier.device_verification)
    else:
        result = Result(rewrite_with_recovery(model, selection), output, tuning)
        _write_result(job, result, lossless_path)

    if precision_step:
        result.rewritten, result.precision = precision_step.run(result.rewritten)
        _write_result(job, result, output)
    if job.options.save_config is not None:
        save_config(result.rewritten.selection, model.magnitudes.recorded, Path(job.options.save_config))
    return result


def _create_precision_step(model: InputModel, selection: Selection) -> PrecisionStep | None:
    """Return the lossy step, if the options or the config ask for one."""
    options = model.job.options
    is_searching = options.max_error is not None or options.precision is not None
    if not (is_searching or model.job.replayed_plan or any(is_recipe(entry.capability) for entry in selection.enabled)):
        return None
    from onnxgraft.pipeline.precision import PrecisionStep

    return PrecisionStep(model, selection)


def _write_result(job: Job, result: Result, path: Path | None) -> None:
    if path:
        job.report_progress("writing")
        result.save(path)


def _check_output_paths(job: Job, output: Path | None) -> None:
    """Raise `InputError` before any work if `output` or the config to save would replace a file that `job` uses."""
    options = job.options
    used_files = (*options.list_batches(), *job.catalogue.files)
    if output and output.suffix != ".onnx":
        check_unused(output, (options.config, *used_files))
    if options.save_config is not None:
        check_writable(Path(options.save_config), (job.source, output, options.report, *used_files))
