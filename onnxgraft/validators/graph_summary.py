"""Properties of a canonicalised graph that several checks share."""

from functools import cache, cached_property

from onnxgraft.engine import (
    Context,
    CustomForm,
    CustomNode,
    compute_result_opset,
    describe_unsupported_form,
    sort_with_subgraphs,
)
from onnxgraft.model.dtypes import DTYPE_NAMES
from onnxgraft.model.graph import Node, Value, get_base_op
from onnxgraft.ops.traits import (
    DEQUANTIZE_OPS,
    PUBLISHED_DOMAINS,
    get_principal_dtype,
    is_random,
)


class GraphSummary:
    def __init__(self, context: Context) -> None:
        self.context, self.target = context, context.target
        self.nodes = [node for node in context.model.iter_nodes() if node.outputs]
        self.nodes_by_op: dict[str, list[Node]] = {}
        for node in self.nodes:
            self.nodes_by_op.setdefault(node.op, []).append(node)

    @cached_property
    def opset(self) -> int:
        return compute_result_opset(self.context, self.nodes)

    @cached_property
    def sorted_nodes(self) -> list[Node]:
        return sort_with_subgraphs(self.context.model.graph)

    @cached_property
    def dynamic_inputs(self) -> list[Value]:
        graph = self.context.model.graph
        return [
            value
            for value in graph.inputs
            if value.dtype and not has_fixed_shape(value) and value not in graph.defaults
        ]

    @cached_property
    def local_operators(self) -> set[str]:
        """The operators that the model's own functions define, or will define once it is written."""
        model = self.context.model
        protos = (*(graph.proto for graph in model.functions), *model.opaque_functions)
        custom_nodes = (node for node in self.nodes if type(node) is CustomNode)
        return {f"{getattr(proto, 'domain', '')}.{proto.name}".lstrip(".") for proto in protos if proto} | {
            node.op for node in custom_nodes if self.context.get_custom_form(node) is not CustomForm.BARE
        }

    @cached_property
    def folded(self) -> set[Node | None]:
        """The nodes that the runtime folds to constants before it places any. Empty without a CPU fallback."""
        folded: set[Node | None] = set()
        for node in self.sorted_nodes if self.target.cpu_fallback else ():
            inputs = [value for value in node.inputs if value]
            is_kept = (node.op in DEQUANTIZE_OPS and not self.target.qdq_groups) or node.list_subgraphs()
            is_constant = all(value.const or value.producer in folded for value in inputs) and not is_random(node)
            if (is_constant and not is_kept) or (node.op == "Shape" and has_fixed_shape(inputs[0])):
                folded.add(node)
        return folded

    @cached_property
    def unsupported(self) -> dict[Node, str]:
        """The nodes of published operators for which the target has no kernel, each with the reason."""
        describe, reasons = cache(self._describe_missing_kernel), dict[Node, str]()
        for versioned_op, nodes in self.nodes_by_op.items():
            op = get_base_op(versioned_op)
            if op.rpartition(".")[0] in PUBLISHED_DOMAINS and op not in self.local_operators:
                reasons |= {
                    node: reason
                    for node in nodes
                    if (
                        reason := describe(op, get_principal_dtype(node), node.outputs[0].dtype)
                        or self._describe_unsupported_form(node)
                    )
                }
        return reasons

    def _describe_unsupported_form(self, node: Node) -> str:
        form = describe_unsupported_form(self.target, node, self.folded)
        return form and f"not with {form}"

    def _describe_missing_kernel(self, op: str, dtype: int, output_dtype: int) -> str:
        target = self.target
        if not target.can_run(op):
            return "no such operator"
        if not target.can_run(op, dtype):
            return f"not for {DTYPE_NAMES.get(dtype, dtype)}"
        if output_dtype and output_dtype not in target.results.get(op, (output_dtype,)):
            return f"cannot produce {DTYPE_NAMES.get(output_dtype, output_dtype)}"
        has_opset_bounds = op in target.ranged_kernels or op in target.first_opsets or op in target.last_opsets
        if has_opset_bounds and not target.has_kernel_at(op, self.opset, dtype):
            return f"not at opset {self.opset}"
        return ""


def format_type(value: Value | None) -> str:
    if value is None:
        return "none"
    dims = "[?]" if value.shape is None else f"[{','.join(map(str, value.shape))}]"
    return ("const " if value.const else "") + DTYPE_NAMES.get(value.dtype, "?") + dims


def has_fixed_shape(value: Value) -> bool:
    return value.shape is not None and all(type(dim) is int for dim in value.shape)
