"""Dead code elimination on the input model. The editor removes the nodes that a rewrite leaves unused."""

from onnxgraft.engine.passes.base import Pass


class DeadCodeEliminator(Pass):
    def prepare(self) -> int:
        nodes = (node for node in self.context.model.iter_nodes() if self.can_change(node))
        return self.editor.remove_unused(nodes, self.flag)
