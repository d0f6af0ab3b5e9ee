"""Function inlining."""

from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.rewriting.custom_operators import is_kept_call
from onnxgraft.model.graph import Graph, Node
from onnxgraft.model.io.inline import inline_functions


class FunctionInliner(Pass):
    def prepare(self) -> int:
        node_filter = self.editor.node_filter
        return inline_functions(self.context.model, self._can_inline, node_filter.label_nodes if node_filter else None)

    def _can_inline(self, call: Node, function: Graph) -> bool:
        return self.can_change(call) and not is_kept_call(self.context, call, function)
