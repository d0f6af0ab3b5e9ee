"""`onnxgraft.edit`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from onnxgraft.editing.edit import EditResult, Edits, apply_edits
from onnxgraft.editing.session import EditSession
from onnxgraft.equivalence.inputs.user_inputs import UserInputs, list_batches
from onnxgraft.errors import NotEquivalentError
from onnxgraft.model.io.read import ModelSource, get_source_name, read_model
from onnxgraft.output_files import check_writable
from onnxgraft.paths import StrPath
from onnxgraft.pipeline.job import Progress, prefix_errors
from onnxgraft.recursion import allow_deep_recursion, wrap_host_callback


@allow_deep_recursion()
def edit(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    inputs: UserInputs | None = None,
    verify: bool = True,
    weights_file: str | None = None,
    progress: Progress | None = None,
    **edits: Any,
) -> EditResult:
    """Change the interface of `model`, which is not modified, and write the result to any `output`.

    `edits` are the fields of `Edits`. Each is verified, on `inputs` for `model` or on generated ones; a changed static
    dimension is verified even without `verify`. A failure raises `NotEquivalentError`, and nothing is written.
    """
    name, original, requested = get_source_name(model), read_model(model), Edits(**edits)
    batches, path = [] if inputs is None else list_batches(inputs), None if output is None else Path(output)
    if path:
        check_writable(path, batches)
    with ExitStack() as stack, prefix_errors(name):
        session = EditSession(model, batches, stack, wrap_host_callback(progress), verify)
        try:
            apply_edits(session, requested)
        except NotEquivalentError as error:
            raise NotEquivalentError(f"{name}: {error}. Nothing was written.") from None
        graph = session.read_model()
    graph.source, graph.weights_files, graph.weights_name = original.source, original.weights_files, weights_file
    result = EditResult(
        graph, path, sum(1 for _ in original.iter_nodes()), session.repaired_count, session.verification
    )
    if path:
        result.save(path)
    return result
