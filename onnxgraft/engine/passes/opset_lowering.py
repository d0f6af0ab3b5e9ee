"""Lowers the opset and IR version of a model to the highest that the target loads."""

from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.rewriting.canonicalization import has_form_at_opset


class OpsetLowering(Pass):
    """Does nothing if the caller has requested an opset."""

    _is_active = False

    def prepare(self) -> int:
        context = self.context
        self._is_active = not context.requested_opset
        if self._is_active:
            max_opset = context.target.max_opset
            is_too_new = max_opset and context.model.opsets.get("", 0) > max_opset
            context.requested_opset = max_opset if is_too_new else None
        return 0

    def finish(self) -> int:
        """Keep the lower opset only if every node has a form there, and lower the IR version with it."""
        if not self._is_active:
            return 0
        context, model = self.context, self.context.model
        model_opset, ir_version = model.opsets.get("", 0), model.ir_version
        if context.min_opset < model_opset and not all(
            has_form_at_opset(node, context.min_opset) for node in model.iter_nodes()
        ):
            context.min_opset = context.max_opset = model_opset
            return 0
        if not model.functions and not model.opaque_functions:  # function overloads need a recent IR version
            model.ir_version = int(min(ir_version, context.target.get_limit("ir_version")))
        return context.min_opset < model_opset or model.ir_version < ir_version
