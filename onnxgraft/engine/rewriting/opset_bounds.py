"""The opsets at which a node is valid and keeps its kernel on the target."""

from onnxgraft.engine.evaluation.context import Context
from onnxgraft.model.graph import Node
from onnxgraft.ops.opsets import find_max_opset
from onnxgraft.ops.traits import get_principal_dtype


def find_last_loadable_opset(context: Context, node: Node, opset: int) -> int:
    """Return the highest opset to which `node` can be upgraded from `opset`, by the standard and by `last_opsets`."""
    highest = find_max_opset(node, opset)
    return min(highest, context.target.last_opsets.get(node.base_op, highest))


def find_kernel_opsets(context: Context, node: Node, opset: int) -> range:
    """Return the first consecutive opsets from `opset` on at which the target has a kernel for `node`."""
    return context.target.find_kernel_opsets(node.base_op, get_principal_dtype(node), opset)


def find_first_kernel_opset(context: Context, node: Node, opset: int) -> int:
    """Return the first opset from `opset` to `context.max_opset` with a kernel for `node`, or else `opset`."""
    kernel_opsets = find_kernel_opsets(context, node, opset)
    return kernel_opsets.start if kernel_opsets and kernel_opsets.start <= context.max_opset else opset
