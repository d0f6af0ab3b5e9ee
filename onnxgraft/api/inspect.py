"""`onnxgraft.inspect`"""

from collections.abc import Mapping, Sequence

from onnxgraft.model.io.read import ModelSource, get_source_name, read_model
from onnxgraft.model.protos import pause_gc
from onnxgraft.performance.dimensions import distribute_dims
from onnxgraft.performance.summary import ModelSummary, summarize_model
from onnxgraft.pipeline.job import prefix_errors
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
@pause_gc()
def inspect(
    *models: ModelSource, dims: Mapping[str, int] | None = None, shapes: Mapping[str, Sequence[int]] | None = None
) -> list[ModelSummary]:
    """Summarise each of `models` without reading its weights. FLOPs are counted at `dims` and `shapes`."""
    names, graphs = list(map(get_source_name, models)), list(map(read_model, models))
    summaries = []
    for name, model, model_dims in zip(names, graphs, distribute_dims(names, graphs, dims, shapes), strict=True):
        with prefix_errors(name):
            summaries.append(summarize_model(model, name, model_dims))
    return summaries
