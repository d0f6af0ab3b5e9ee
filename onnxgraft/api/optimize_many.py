"""`onnxgraft.optimize_many`"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxgraft.paths import StrPath
from onnxgraft.pipeline.batch import BatchResult, run_batch


def optimize_many(
    models: Iterable[StrPath],
    output: StrPath | None = None,
    *,
    jobs: int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Iterator[BatchResult]:
    """Optimise the files and directories `models`, and yield each result as it finishes. A failure stops no other.

    Each is written as NAME.opt.onnx, beside its model or in the directory `output`. `jobs` is the number of processes,
    and `scheduler` the address of a Dask cluster whose workers see the same files. `options` are those of `optimize`.
    """
    return run_batch(list(map(Path, models)), None if output is None else Path(output), options, jobs, scheduler)
