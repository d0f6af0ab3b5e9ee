"""`onnxgraft.find`"""

from typing import Any

from onnxgraft.authoring.search import Matches, find_matches
from onnxgraft.model.io.read import ModelSource
from onnxgraft.pipeline.job import Progress, create_job
from onnxgraft.pipeline.options import Options
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def find(
    model: ModelSource, pattern: str, *, after: str | None = None, progress: Progress | None = None, **options: Any
) -> Matches:
    """Return the first match of `pattern` at each node of `model`, as it is or as the phase `after` leaves it.

    `pattern` is a term such as "Relu(Conv(*_, **_))", the lines of a rule without its replacements, an operator's name
    or a rule's. `options` are those of `optimize`.
    """
    return find_matches(create_job(model, Options(**options), progress), pattern, after)
