"""The table of passes, and their instantiation for one model."""

from collections.abc import Sequence

from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.passes.branch_inlining import BranchInliner
from onnxgraft.engine.passes.constant_folding import ConstantFolder
from onnxgraft.engine.passes.cse import CommonSubexpressionEliminator
from onnxgraft.engine.passes.dead_code import DeadCodeEliminator
from onnxgraft.engine.passes.decoder_interface import GenerationInputs, LastTokenLogits, SharedCache
from onnxgraft.engine.passes.function_inlining import FunctionInliner
from onnxgraft.engine.passes.opset_lowering import OpsetLowering
from onnxgraft.engine.passes.opset_selection import OpsetSelection
from onnxgraft.engine.passes.shape_annotation import ShapeAnnotator
from onnxgraft.engine.passes.shape_cse import ShapeSubexpressionEliminator
from onnxgraft.engine.passes.weight_tying import WeightTier
from onnxgraft.engine.rewriting.editor import Editor

# By the value of a capability's "pass" key, in execution order.
PASSES: dict[str, type[Pass]] = {
    "annotate-shapes": ShapeAnnotator,
    "inline-functions": FunctionInliner,
    "remove-dead-code": DeadCodeEliminator,
    "tie-weights": WeightTier,
    "last-token-logits": LastTokenLogits,
    "shared-kv-cache": SharedCache,
    "generation-inputs": GenerationInputs,
    "lower-opset": OpsetLowering,
    "select-opset": OpsetSelection,
    "fold-constants": ConstantFolder,
    "merge-duplicates": CommonSubexpressionEliminator,
    "inline-branches": BranchInliner,
    "share-sizes": ShapeSubexpressionEliminator,
}


def create_passes(editor: Editor, enabled: Sequence[EnabledCapability]) -> list[Pass]:
    """Instantiate the passes that the capabilities in `enabled` name, and those that are always scheduled."""
    selections = {selection.capability.engine_pass: selection for selection in enabled}
    passes = []
    for name, pass_class in PASSES.items():
        if selection := selections.get(name):
            passes.append(pass_class(editor, selection.capability.flag, selection.parameters))
        elif pass_class.is_always_scheduled:
            passes.append(pass_class(editor, "", {}))
    return passes
