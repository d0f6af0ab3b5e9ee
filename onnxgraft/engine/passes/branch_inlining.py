"""Replaces an If whose condition is known by the nodes of the branch that it takes."""

from onnxgraft.engine.passes.base import Pass
from onnxgraft.model.graph import Graph, Node
from onnxgraft.ops.shapes import get_content


class BranchInliner(Pass):
    def visit(self, node: Node) -> int:
        condition = get_content(node.inputs[0]) if node.op == "If" and node.inputs and node.inputs[0] else None
        if condition not in ((0,), (1,)) or not node.graph:
            return 0
        branch = node.attrs.get("then_branch" if condition == (1,) else "else_branch")
        if not isinstance(branch, Graph) or branch.defaults or len(branch.outputs) != len(node.outputs):
            return 0
        branch_nodes, results = branch.sort(), branch.outputs
        branch.set_outputs([])
        branch.nodes = {}
        self.editor.substitute(node.graph, list(zip(node.outputs, results, strict=True)), branch_nodes, node.order)
        self.editor.remove_unused(branch_nodes)
        return 1
