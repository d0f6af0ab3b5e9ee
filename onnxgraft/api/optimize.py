"""`onnxgraft.optimize`"""

from pathlib import Path
from typing import Any

from onnxgraft.model.io.read import ModelSource
from onnxgraft.paths import StrPath
from onnxgraft.pipeline.job import Progress, create_job
from onnxgraft.pipeline.options import Options
from onnxgraft.pipeline.result import Result
from onnxgraft.pipeline.run import run_pipeline
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def optimize(
    model: ModelSource, output: StrPath | None = None, *, progress: Progress | None = None, **options: Any
) -> Result:
    """Optimise `model`, a path, `ModelProto` or `onnx_ir.Model` that is not changed, and write it to any `output`.

    `options` are the fields of `Options`, and `progress` is called with the name of each step. A result that is not
    equivalent is never written or returned: that raises `NotEquivalentError`. Bad input raises `InputError`.
    """
    job = create_job(model, Options(**options), progress)
    output_path = None if output is None else Path(output)
    if job.options.report:
        from onnxgraft.report.data import run_with_report

        return run_with_report(job, output_path, Path(job.options.report))
    return run_pipeline(job, output_path)
