"""`onnxgraft.bench`"""

import math
from collections.abc import Mapping, Sequence

from onnxgraft.catalogue.loader import load_rules
from onnxgraft.equivalence.inputs.user_inputs import UserInputs, list_batches
from onnxgraft.errors import InputError
from onnxgraft.model.io.read import ModelSource, get_source_name, read_model
from onnxgraft.paths import StrPath
from onnxgraft.performance.benchmark import DEFAULT_SECONDS, Benchmark, Benchmarker, BenchmarkInput, get_backend
from onnxgraft.performance.dimensions import distribute_dims
from onnxgraft.pipeline.job import Progress
from onnxgraft.probing.auto_target import find_target
from onnxgraft.recursion import allow_deep_recursion, wrap_host_callback
from onnxgraft.runtimes import use_custom_op_libraries


@allow_deep_recursion()
def bench(
    *models: ModelSource,
    target: str | None = None,
    rules: Sequence[StrPath] = (),
    inputs: UserInputs | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int = 0,
    seconds: float = DEFAULT_SECONDS,
    profile: bool = False,
    custom_op_libraries: Sequence[StrPath] | StrPath = (),
    progress: Progress | None = None,
) -> Benchmark:
    """Time `models` in interleaved rounds for about `seconds` on the backend of `target`, and compare with the first.

    They run on the first batch of `inputs`, or on inputs generated at `dims` and `shapes`. `rules` are packs that
    define targets. `threads=0` keeps the runtime's default. `profile` adds the time of each operator and node.
    """
    if not models:
        raise InputError("bench needs at least one model")
    if not 0 < seconds < math.inf or threads < 0:
        raise InputError(f"seconds must be positive and threads non-negative, but they are {seconds} and {threads}")
    backend = get_backend(find_target(load_rules(*rules), target) if target else None)
    names, graphs = list(map(get_source_name, models)), list(map(read_model, models))
    subjects = list(map(BenchmarkInput, names, graphs, distribute_dims(names, graphs, dims, shapes), strict=True))
    batch = None if inputs is None else list_batches(inputs)[0]
    with use_custom_op_libraries(custom_op_libraries):
        return Benchmarker(backend, batch, threads, seconds, wrap_host_callback(progress)).run(subjects, profile)
