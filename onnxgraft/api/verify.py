"""`onnxgraft.verify`"""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from onnxgraft.catalogue.loader import load_rules
from onnxgraft.engine import RuleSet
from onnxgraft.equivalence.inputs.user_inputs import UserInputs
from onnxgraft.equivalence.verification import Verification
from onnxgraft.equivalence.verify import verify_files
from onnxgraft.model.io.read import ModelSource
from onnxgraft.model.io.temporary import open_as_file
from onnxgraft.paths import StrPath
from onnxgraft.pipeline.custom_bodies import add_body_note, open_runnable
from onnxgraft.pipeline.job import Progress
from onnxgraft.recursion import allow_deep_recursion, wrap_host_callback
from onnxgraft.runtimes import use_custom_op_libraries


@allow_deep_recursion()
def verify(
    original: ModelSource,
    result: ModelSource,
    *,
    inputs: UserInputs | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    dims: Mapping[str, int] | None = None,
    trust_shapes: bool = False,
    rules: Sequence[StrPath] | StrPath = (),
    custom_op_libraries: Sequence[StrPath] | StrPath = (),
    progress: Progress | None = None,
) -> Verification:
    """Run `original` and `result` on the same inputs and compare their outputs. The options are as in `optimize`.

    `rules` are packs that declare the custom operators of either model.
    """
    rule_paths = [rules] if isinstance(rules, str | os.PathLike) else rules
    operators = RuleSet(load_rules(*rule_paths).operators).internal_operators if rule_paths else {}
    with ExitStack() as stack:
        stack.enter_context(use_custom_op_libraries(custom_op_libraries))
        paths = [stack.enter_context(open_as_file(source)) for source in (original, result)]
        models = [stack.enter_context(open_runnable(path, operators, trust_shapes)) for path in paths]
        verification = verify_files(
            *(model.path for model in models),
            foreign_ok=bool(models[1].bare_ops),
            inputs=inputs,
            atol=atol,
            rtol=rtol,
            dims=dims,
            trust_shapes=trust_shapes,
            progress=wrap_host_callback(progress),
        )
    return add_body_note(verification, *models)
