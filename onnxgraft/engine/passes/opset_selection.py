"""Moves a model to the opset at which the least work lacks a kernel on the target."""

from collections import defaultdict

from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.rewriting.canonicalization import compute_result_opset, has_form_at_opset
from onnxgraft.engine.rewriting.costs import estimate_cost
from onnxgraft.ops.opsets import OLDEST_OPSET
from onnxgraft.ops.traits import get_principal_dtype


class OpsetSelection(Pass):
    """No node loses its kernel. Of two opsets of equal cost, the one nearer to the current opset is chosen."""

    def finish(self) -> int:
        context, model, target = self.context, self.context.model, self.context.target
        if context.has_fixed_opset or "" not in model.opsets or model.opaque_functions:
            return 0
        nodes = [node for node in model.iter_nodes() if node.outputs]
        costs: defaultdict[tuple[str, int], float] = defaultdict(float)  # by operator and dtype
        for node in nodes:
            if target.can_run(*(kind := (node.base_op, get_principal_dtype(node)))):
                costs[kind] += estimate_cost(node, target)

        def find_missing_kernels(opset: int) -> set[tuple[str, int]]:
            return {(op, dtype) for op, dtype in costs if not target.has_kernel_at(op, opset, dtype)}

        current_opset = compute_result_opset(context, nodes)
        missing_kernels = find_missing_kernels(current_opset)
        candidates = [
            (sum(costs[kind] for kind in remaining), abs(opset - current_opset), opset)
            for opset in range(OLDEST_OPSET, context.max_opset + 1)
            if (remaining := find_missing_kernels(opset)) <= missing_kernels
        ]
        for _, _, opset in sorted(candidates):
            if opset == current_opset:
                break
            if opset > current_opset or all(has_form_at_opset(node, opset) for node in nodes):
                context.min_opset = context.max_opset = opset
                return 1
        return 0
