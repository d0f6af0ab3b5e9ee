"""`onnxgraft.explain`"""

from typing import Any

from onnxgraft.authoring.explanation import Explanation, explain_rules
from onnxgraft.model.io.read import ModelSource
from onnxgraft.pipeline.job import Progress, create_job
from onnxgraft.pipeline.options import Options
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def explain(
    model: ModelSource, rule: str, *, at: str | None = None, progress: Progress | None = None, **options: Any
) -> list[Explanation]:
    """Trace `rule` (NAME, FLAG/NAME, or FLAG for all its rules) through the rewriting of `model`.

    `at` names a node or one of its outputs. `options` are those of `optimize`.
    """
    return explain_rules(create_job(model, Options(**options), progress), rule, at)
