"""Decides whether the saved model lists the inferred types and shapes in `value_info`."""

from onnxgraft.engine.passes.base import Pass


class ShapeAnnotator(Pass):
    is_always_scheduled = True

    def prepare(self) -> int:
        self.context.model.describes_all = bool(self.flag)
        return 0
