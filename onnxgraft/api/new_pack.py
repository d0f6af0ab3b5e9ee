"""`onnxgraft.new_pack`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxgraft.authoring.scaffold import NewPack, create_pack
from onnxgraft.model.io.read import ModelSource
from onnxgraft.paths import StrPath
from onnxgraft.pipeline.job import create_job
from onnxgraft.pipeline.options import Options
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def new_pack(
    folder: StrPath = "my-rules",
    *,
    phase: str = "simplify",
    model: ModelSource | None = None,
    starts: Sequence[str] = (),
    ends: Sequence[str] = (),
    **options: Any,
) -> NewPack:
    """Write a pack with one rule into the directory `folder`, after which it is named. No file is overwritten.

    With a `model`, the rule's pattern is the region between the values `starts` and `ends`, as `phase` leaves it.
    `options` are those of `optimize`.
    """
    return create_pack(create_job(model, Options(**options)), Path(folder), phase, starts, ends)
