"""The work on the input model before it is optimised: edits of its interface, and keeping it for a benchmark."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from onnxgraft.editing.edit import Edits, apply_edits
from onnxgraft.editing.resizing.changes import find_dim_changes
from onnxgraft.editing.session import EditSession
from onnxgraft.equivalence.interface import constrain_input_specs, get_input_specs
from onnxgraft.equivalence.verification import Verification
from onnxgraft.errors import InputError, NotEquivalentError
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.temporary import open_temporary_copy
from onnxgraft.performance.benchmark import Benchmarker, BenchmarkInput, get_backend
from onnxgraft.pipeline.job import Job, prefix_errors
from onnxgraft.pipeline.result import Result


def prepare_source(job: Job, stack: ExitStack) -> tuple[Job, Verification | None]:
    """Freeze initializers and change static dimensions, as `edit` does, in a copy that lives as long as `stack`.

    Return the job for that copy, and the verification of any changed dimension.
    """
    model, options = read_model(job.source), job.options
    specs = get_input_specs(model)
    with prefix_errors(job.name):
        changes = find_dim_changes(model, options.shapes)
        changed_names = {name for change in changes for name, _ in change.axes}
        shapes = {  # the symbolic axes are made static later, together with `dims`
            spec.name: [
                -1 if isinstance(old, str) else new
                for old, new in zip(spec.shape or (), options.shapes[spec.name], strict=True)
            ]
            for spec in specs
            if spec.name in changed_names
        }
        should_freeze = options.freeze_initializers and any(spec.overridable for spec in specs)
        if not (shapes or should_freeze):
            return job, None
        session = EditSession(job.source, [], stack, job.report_progress)
        try:
            apply_edits(session, Edits(freeze_initializers=should_freeze, shapes=shapes))
        except NotEquivalentError as error:
            raise NotEquivalentError(f"{job.name}: {error}. Nothing was written.") from None
    return replace(job, source=session.path, display_name=job.name, unedited_model=model), session.verification


def prepare_benchmark(job: Job, output: Path | None, stack: ExitStack) -> Callable[[Result], None]:
    """Return a function that times a result against the model of `job`, which `output` may have replaced by then."""
    backend, original = get_backend(job.target), read_model(job.source)
    if output and original.source and output.exists() and output.samefile(original.source):
        original = read_model(stack.enter_context(open_temporary_copy(original)))
    batch = next(iter(job.options.list_batches()), None)

    def measure_latency(result: Result) -> None:
        optimized = read_model(output or stack.enter_context(open_temporary_copy(result.rewritten.model)))
        dims = constrain_input_specs(get_input_specs(original), get_input_specs(optimized), job.options.verify_dims)[1]
        subjects = [
            BenchmarkInput(job.name, original, dims),
            BenchmarkInput(str(output or "the result"), optimized, dims),
        ]
        try:
            result.benchmark = Benchmarker(backend, batch, report_progress=job.report_progress).run(subjects)
        except InputError as error:  # the result is already written
            result.benchmark_error = str(error)

    return measure_latency
