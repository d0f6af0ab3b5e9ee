"""Checks a replacement against the engine's guarantees, so that no rule needs guards for them."""

from collections.abc import Iterable, Sequence
from functools import partial
from graphlib import CycleError, TopologicalSorter

from onnxgraft.engine.evaluation.context import Context
from onnxgraft.engine.evaluation.features import describe_unsupported_form
from onnxgraft.engine.evaluation.values import are_identical
from onnxgraft.engine.evaluation.view import get_attribute
from onnxgraft.engine.rewriting.builder import CustomNode, collect_new_nodes, expand_internal_nodes
from onnxgraft.engine.rewriting.costs import MIN_EXPENSIVE_COST, estimate_cost
from onnxgraft.engine.rewriting.opset_bounds import find_kernel_opsets, find_last_loadable_opset
from onnxgraft.model.dims import compare_dims
from onnxgraft.model.dtypes import DTYPE_NAMES
from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.model.protos import get_function_operator
from onnxgraft.ops.evaluate import NUMPY_OPS
from onnxgraft.ops.opsets import find_min_opset
from onnxgraft.ops.sensitivity import Sensitivity
from onnxgraft.ops.traits import DEQUANTIZE_OPS, QUANTIZE_OPS, get_principal_dtype


class RewriteRejectedError(Exception):
    """A rejected replacement. `kind` classifies the reason; `node` is the matched or new node that causes it."""

    def __init__(self, message: str, kind: str = "replacement", node: Node | None = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.node = node


class RewritePlan:
    """A checked replacement of the `matched` nodes. The constructor raises `RewriteRejectedError` if a check fails.

    `pairs` has each old value with its new one. `added` are the new nodes in topological order, `removed` the matched
    nodes that become dead, and `reused_values` the results of existing nodes that the replacement reads.
    """

    def __init__(
        self, context: Context, matched: Sequence[Node], pairs: list[tuple[Value, Value]], has_sibling_roots: bool
    ):
        self.context = context
        self.graph = context.graph
        self.matched = list(dict.fromkeys(matched))
        if context.shadowed_operators:
            self._check_shadowed_calls()
        self.pairs = self._filter_changes(pairs)
        self._replaced = dict(self.pairs)
        roots = self._list_root_orders()
        if len(roots) < len(self.pairs):
            raise RewriteRejectedError("its roots are not distinct results of matched nodes")
        self.added = collect_new_nodes(self._replaced.values())
        reads = [*self._replaced.values(), *[value for node in self.added for value in node.inputs]]
        self.reused_values = {value for value in reads if value and value.producer and value.producer.graph}
        self.removed = self._find_dead_nodes()
        self.order = min(roots)
        self.reordered = self._check_cycles() if has_sibling_roots or len(self.pairs) > 1 else []
        self._check_duplicated_work()
        self._check_quantised_groups()
        self._min_opset, self._max_opset = max(context.min_opset, context.required_opset), context.max_opset
        self._check_target(self.added)

    def _check_shadowed_calls(self) -> None:
        """A rule assumes the declared body of a custom operator, and not a function of that name in the model."""
        for node in self.matched:
            if node.op in self.context.shadowed_operators and not isinstance(node, CustomNode):
                message = f"'{node.outputs[0].name}' calls the model's own function {node.op}, not the declared body"
                raise RewriteRejectedError(message, node=node)

    def _list_root_orders(self) -> list[int]:
        return [node.order for old in self._replaced if (node := old.producer) and node in self.matched]

    def list_new_nodes(self) -> list[Node]:
        """Return the nodes that the rule creates: `added`, and any that `prepare_insertion` puts around them."""
        return self.added

    def list_copied_nodes(self) -> list[Node]:
        """Return the copies of matched nodes that `prepare_insertion` inserts."""
        return []

    def prepare_insertion(self) -> None:
        """A hook for the steps that register uses in the graph, and so must wait until the plan is applied."""

    def check_types(self) -> None:
        for old, new in self.pairs:
            if old.dtype and new.dtype and old.dtype != new.dtype:
                raise RewriteRejectedError(f"it would turn {DTYPE_NAMES[old.dtype]} into {DTYPE_NAMES[new.dtype]}")
            if old.shape is None or new.shape is None or old.shape == new.shape:
                continue
            dim_pairs = zip(old.shape, new.shape, strict=False)
            if len(old.shape) != len(new.shape) or any(compare_dims(a, "!=", b) for a, b in dim_pairs):
                raise RewriteRejectedError(f"it would turn the shape {list(old.shape)} into {list(new.shape)}")

    def check_rounding(self, sensitivity: Sensitivity) -> None:
        """Reject the plan if different rounding in it could change a later operator's result, according to
        `sensitivity`.
        """
        if node := sensitivity.find_affected_node(self._replaced, self.matched, self.added):
            raise RewriteRejectedError(
                f"different rounding could change the result of {node.op} '{node.outputs[0].name}'"
            )

    def _filter_changes(self, pairs: list[tuple[Value, Value]]) -> list[tuple[Value, Value]]:
        changes = [(old, new) for old, new in pairs if not self._is_unchanged(old, new)]
        if not changes:
            raise RewriteRejectedError("the replacement is identical to the match")
        for old, new in pairs:
            if not old.dtype and old.exported and (not new.producer or new.producer.graph):
                raise RewriteRejectedError("an output that may not be a tensor cannot be forwarded")
        if len(changes) == len(pairs):
            return changes
        # If the new values share nodes, keeping one root unchanged would compute those nodes twice.
        is_shared = len(collect_new_nodes(new for _, new in pairs)) < sum(
            len(collect_new_nodes([new])) for _, new in pairs
        )
        return [(old, new) for old, new in pairs if old is not new] if is_shared else changes

    def _is_unchanged(self, old: Value | None, new: Value | None) -> bool:
        if old is None or new is None or are_identical(old, new):
            return old is new or bool(old and new)
        before, after = old.producer, new.producer
        if before is None:
            return False
        if before.op == "Identity" and before.inputs[0] is new and old.exported and not old.uses:
            return bool(new.exported or not after or after.graph is not self.graph)  # it carries the output's name
        if after is None or after.graph or before.op != after.op or old.index != new.index:
            return False
        signature = self.context.get_signature(before.op)
        names = before.attrs.keys() | after.attrs.keys()
        return (
            len(inputs := _strip_omitted_inputs(before.inputs)) == len(after.inputs)
            and all(map(self._is_unchanged, inputs, after.inputs, strict=True))
            and all(
                are_identical(get_attribute(before, name, signature), get_attribute(after, name, signature))
                for name in names
            )
        )

    def _find_dead_nodes(self) -> set[Node]:
        removed: set[Node] = set()
        count = -1
        while count < len(removed) < len(self.matched):
            count = len(removed)
            for node in self.matched:
                for value in node.outputs:
                    is_read = value not in self._replaced and (value.exported or not value.uses.keys() <= removed)
                    if is_read or value in self.reused_values:
                        break
                else:
                    removed.add(node)
        return removed

    def _find_matched_ancestors(self, values: Iterable[Value]) -> set[Node]:
        """Return the matched nodes on which `values` depend."""
        ancestors: set[Node] = set()
        worklist: list[Value | None] = list(values)
        for value in worklist:
            if value and (node := value.producer) and node not in ancestors and node in self.matched:
                ancestors.add(node)
                worklist += node.inputs
        return ancestors

    def _check_cycles(self) -> list[Node]:
        """Reject a cycle. Return the consumers of the roots that must be reordered after the replacement's inputs."""
        sources = {value.producer for value in self.reused_values - self._replaced.keys() if value.producer}
        max_source_order = max((node.order for node in sources if node.graph is self.graph), default=-1)
        self.order = max(self.order, max_source_order)
        dependents = {old: self._find_early_dependents(old) for old in self._replaced}
        reached = {node: None for nodes in dependents.values() for node in nodes}
        if not sources.isdisjoint(reached):  # one root may still feed the replacement of another
            requirements = {
                root: [old for old, nodes in dependents.items() if not self._list_sources(new).isdisjoint(nodes)]
                for root, new in self._replaced.items()
            }
            try:
                TopologicalSorter(requirements).prepare()
            except CycleError:
                raise RewriteRejectedError("the replacement would depend on its own result") from None
        return list(reached)

    def _find_early_dependents(self, root: Value) -> dict[Node, None]:
        """Return the nodes up to `order` that depend on `root`."""
        reached: dict[Node, None] = {}
        values = [root]
        for value in values:
            for consumer in (_get_enclosing_node(self.graph, consumer) for consumer in value.uses):
                if consumer.order <= self.order and consumer not in reached:
                    reached[consumer] = None
                    values += consumer.outputs
        return reached

    def _list_sources(self, new: Value) -> set[Node | None]:
        """Return the producers of the values in the graph that the replacement `new` reads, other than the roots."""
        reads = {new, *(value for node in collect_new_nodes([new]) for value in node.inputs)}
        return {value.producer for value in (reads & self.reused_values) - self._replaced.keys() if value}

    def _check_duplicated_work(self) -> None:
        if len(self.removed) == len(self.matched):
            return
        bypassed = (
            self._find_matched_ancestors(old for old, _ in self.pairs)
            - self._find_matched_ancestors(self.reused_values)
            - self.removed
        )
        if not bypassed:
            return
        cost_of = partial(estimate_cost, target=self.context.target)
        added_costs = [cost_of(node) for node in set(self.added) - _find_foldable_nodes(self.added) if node]
        is_expensive = min(max(added_costs, default=0), max(map(cost_of, bypassed))) >= MIN_EXPENSIVE_COST
        if is_expensive or sum(added_costs) > sum(map(cost_of, self.removed)):
            shared = max(bypassed, key=lambda node: (node.order, -self.matched.index(node)))
            name = shared.outputs[0].name
            message = f"{shared.op} '{name}' has a use outside the match, so its work would be done twice"
            raise RewriteRejectedError(message, "consumer", shared)

    def _check_quantised_groups(self) -> None:
        """Only a rule that matches QuantizeLinear or DequantizeLinear may change the operator between them."""
        for node in self.matched:
            source = node.inputs[0] if node.inputs else None
            if (
                node not in self.removed
                or not source
                or not source.producer
                or source.producer.op not in DEQUANTIZE_OPS
            ):
                continue
            matches_qdq = any(
                matched_node.op in QUANTIZE_OPS or matched_node.op in DEQUANTIZE_OPS for matched_node in self.matched
            )
            if matches_qdq or not any(consumer.op in QUANTIZE_OPS for value in node.outputs for consumer in value.uses):
                continue
            new = self._replaced.get(node.outputs[0])
            new_producer = new.producer if new else None
            dequantised = {v for v in node.inputs if v and v.producer and v.producer.op in DEQUANTIZE_OPS}
            if new is not source and not (
                new_producer and new_producer.op == node.op and dequantised <= set(new_producer.inputs)
            ):
                message = f"it would break the quantised group around {node.op} '{node.outputs[0].name}'"
                raise RewriteRejectedError(message, "quantised", node)

    def _check_target(self, added: list[Node]) -> None:
        """Check that the target runs `added` at one opset with all other nodes, and narrow the plan's opset bounds."""
        context, nodes = self.context, expand_internal_nodes(added, self.context)
        if any(node.op in context.custom_operators for node in added) and get_function_operator(self.graph.proto):
            raise RewriteRejectedError("the match is in the body of a custom operator")
        min_opsets: dict[Node, int] = {}
        for node in nodes:
            min_opset = find_min_opset(node, context.min_opset)
            if min_opset is None:
                raise RewriteRejectedError(f"no opset has {node.op} with these types and attributes", "opset", node)
            if min_opset > context.max_opset:
                message = f"{node.op} needs opset {min_opset}, and this model and target allow {context.max_opset}"
                raise RewriteRejectedError(message, "opset", node)
            min_opsets[node] = min_opset
        self._min_opset = max([self._min_opset, *min_opsets.values()])
        folded = _find_foldable_nodes(nodes)
        for node in nodes:
            if node in folded and node.op in DEQUANTIZE_OPS and context.target.qdq_groups:
                continue  # the device reads the weight as part of its consumer
            if node not in folded or node.op not in NUMPY_OPS:  # other folds need a runtime kernel
                may_run_on_cpu = context.target.computes_shapes_on_cpu and node.outputs[0].content is not None
                self._check_kernel(node, min_opsets[node], may_run_on_cpu)
                form = "" if may_run_on_cpu else describe_unsupported_form(context.target, node, folded)
                if form and not self._has_unsupported(node.op):
                    message = f"the target {context.target.name} has no {node.op} with {form}"
                    raise RewriteRejectedError(message, "target", node)

    def _check_kernel(self, node: Node, min_opset: int, may_run_on_cpu: bool) -> None:
        context, target, kind = self.context, self.context.target, (node.op, get_principal_dtype(node))
        first_opset, last_opset = min_opset, find_last_loadable_opset(context, node, context.min_opset)
        kernel_opsets = find_kernel_opsets(context, node, min_opset)
        if not target.supports(*kind):
            if not may_run_on_cpu and not self._is_in_match(*kind):
                typed = f" for {DTYPE_NAMES[kind[1]]}" if kind[1] and target.supports(node.op) else ""
                raise RewriteRejectedError(f"the target {target.name} has no {node.op}{typed}", "target", node)
        elif min_opset in kernel_opsets or not may_run_on_cpu:
            first_opset, last_opset = max(min_opset, kernel_opsets.start), min(last_opset, kernel_opsets.stop - 1)
        if (first_opset <= self._min_opset and last_opset >= self._max_opset) or self._is_in_match(*kind):
            return
        lowest, highest = self._min_opset, self._max_opset
        self._min_opset, self._max_opset = max(lowest, first_opset), min(highest, last_opset)
        if self._min_opset > self._max_opset:
            opsets = f"opset {lowest}" if lowest == highest else f"opsets {lowest} to {highest}"
            raise RewriteRejectedError(f"the target {target.name} has no {node.op} at {opsets}", "opset", node)

    def commit_opset_bounds(self) -> None:
        """Keep later rewrites within the opsets at which the new nodes have kernels."""
        self.context.required_opset, self.context.max_opset = self._min_opset, self._max_opset

    def _has_unsupported(self, op: str) -> bool:
        """Whether the match has an unsupported form of `op`, in which case building one adds no CPU fallback."""
        nodes = (node for node in expand_internal_nodes(self.matched) if node.op == op)
        return any(describe_unsupported_form(self.context.target, node) for node in nodes)

    def _is_in_match(self, op: str, dtype: int) -> bool:
        """Whether the match already has `op` for `dtype`, in which case building it adds no unsupported operator."""
        return any(
            node.op == op and get_principal_dtype(node) == dtype
            for node in expand_internal_nodes(self.matched, self.context)
        )


class ConstantRewritePlan(RewritePlan):
    """A replacement of constants, for all their consumers. Its nodes go in the outermost graph, which all can see."""

    def __init__(self, context: Context, matched: Sequence[Node], pairs: list[tuple[Value, Value]]) -> None:
        reads = [*(new for _, new in pairs)]
        added = collect_new_nodes(reads)
        reads += (value for node in added for value in node.inputs if value)
        if not all(value.const or (value.producer and not value.producer.graph) for value in reads):
            raise RewriteRejectedError("a constant can only be replaced by a value that is computed from constants")
        super().__init__(context, matched, pairs, has_sibling_roots=False)
        self.graph = context.list_enclosing_graphs()[-1]
        consumers = (node for old, _ in self.pairs for node in old.uses)
        if any(_get_enclosing_node(self.graph, node).graph is not self.graph for node in consumers):
            raise RewriteRejectedError("the constant is shared with another function")

    def _list_root_orders(self) -> list[int]:
        return [0 for old in self._replaced if old.const]

    def _check_cycles(self) -> list[Node]:
        return []


def _find_foldable_nodes(nodes: list[Node]) -> set[Node | None]:
    """Return those of `nodes` that depend only on constants."""
    folded: set[Node | None] = set()
    for node in nodes:
        for value in node.inputs:
            if value and not value.const and value.producer not in folded:
                break
        else:
            folded.add(node)
    return folded


def _get_enclosing_node(graph: Graph, node: Node) -> Node:
    """Return the node of `graph` that is `node`, or contains it in a subgraph."""
    while node.graph is not graph and node.graph and node.graph.owner:
        node = node.graph.owner
    return node


def _strip_omitted_inputs(inputs: list[Value | None]) -> list[Value | None]:
    return inputs[: max((position + 1 for position, value in enumerate(inputs) if value), default=0)]
