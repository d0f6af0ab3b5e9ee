"""The precondition of a `nonempty` line: proven from the shapes, or else tested by an If when the model runs."""

from collections.abc import Sequence
from functools import reduce

import onnx

from onnxgraft.engine.evaluation.context import Context
from onnxgraft.engine.rewriting.builder import Builder, collect_new_nodes
from onnxgraft.engine.rewriting.plan import RewritePlan, RewriteRejectedError
from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

# The name of the branch with the original nodes. It is saved, so that a later run does not guard them again.
_FALLBACK_NAME = "onnxgraft_empty_inputs"


class GuardedRewritePlan(RewritePlan):
    """A replacement that applies only if all `tested` tensors have elements. Otherwise the original nodes run."""

    def __init__(
        self,
        context: Context,
        matched: Sequence[Node],
        pairs: list[tuple[Value, Value]],
        has_sibling_roots: bool,
        tested: Sequence[Value],
    ) -> None:
        name = tested[0].name
        if any(0 in (value.shape or ()) for value in tested):
            raise RewriteRejectedError("a tensor that 'nonempty' names is empty", "empty")
        if context.graph.proto is not None and context.graph.proto.name == _FALLBACK_NAME:
            raise RewriteRejectedError("this branch runs only for empty inputs", "empty")
        super().__init__(context, matched, pairs, has_sibling_roots)
        roots = [old for old, _ in self.pairs]
        originals = self._find_matched_ancestors(roots) & self.removed
        inputs = {value for node in originals for value in node.inputs if value and value.producer not in originals}
        producer = roots[0].producer
        if producer not in originals or any(old.producer is not producer for old in roots):
            raise RewriteRejectedError(f"'{name}' may be empty, and an If can only replace one whole node", "empty")
        if not inputs.issuperset(tested):
            raise RewriteRejectedError(f"'{name}' may be empty, and is not an input of the replaced nodes", "empty")
        if not all(old.dtype for old in roots):
            raise RewriteRejectedError(f"'{name}' may be empty, and an If needs the type of the result", "empty")
        builder = Builder(context, self.matched)
        try:
            self._fallbacks = _copy_nodes(builder, originals, roots)
        except EVALUATION_ERRORS as failure:
            raise RewriteRejectedError(f"'{name}' may be empty, and {failure}", "empty") from None
        branches = {"then_branch": Graph(), "else_branch": Graph()}  # `prepare_insertion` replaces them
        self._if_node = Node("If", [_build_condition(builder, tested)], branches, [Value() for _ in roots])
        for output, old in zip(self._if_node.outputs, roots, strict=True):
            output.dtype, output.shape = old.dtype, old.shape
        self._check_target(collect_new_nodes(self._if_node.outputs))

    def list_new_nodes(self) -> list[Node]:
        return [*self.added, *collect_new_nodes(self._if_node.outputs)]

    def list_copied_nodes(self) -> list[Node]:
        return collect_new_nodes(self._fallbacks)

    def prepare_insertion(self) -> None:
        """Move the new nodes into the first branch of an If, and copies of the original ones into the second."""
        node, roots = self._if_node, [old for old, _ in self.pairs]
        node.attrs["then_branch"] = _build_branch(node, "nonempty_inputs", [new for _, new in self.pairs], roots)
        node.attrs["else_branch"] = _build_branch(node, _FALLBACK_NAME, self._fallbacks, roots)
        self.pairs, self.added = list(zip(roots, node.outputs, strict=True)), collect_new_nodes(node.outputs)


def _build_condition(builder: Builder, tested: Sequence[Value]) -> Value:
    def build_op(op: str, *args: object) -> Value:
        return builder.build_node(op, args, {}).outputs[0]

    tests = [build_op("Greater", build_op("Size", value), 0) for value in tested]
    return reduce(lambda left, right: build_op("And", left, right), tests)


def _copy_nodes(builder: Builder, nodes: set[Node], results: list[Value]) -> list[Value]:
    """Build detached copies of `nodes`, and return the values that correspond to `results`."""
    copies: dict[Value | None, Value] = {}

    def copy_value(value: Value | None) -> Value | None:
        if value and (node := value.producer) and node in nodes and value not in copies:
            copy = builder.rebuild_node(node, [*map(copy_value, node.inputs)], node.attrs, len(node.outputs))
            copy.rule = node.rule
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        return copies.get(value, value)

    return [copy for result in results if (copy := copy_value(result))]


def _build_branch(owner: Node, name: str, results: list[Value], roots: list[Value]) -> Graph:
    graph = Graph()
    graph.owner, graph.proto, outputs = owner, onnx.GraphProto(name=name), list[Value]()
    for node in collect_new_nodes(results):
        graph.add(node)
    for result, old in zip(results, roots, strict=True):
        output = result
        if not result.producer or result.producer.graph is not graph or result in outputs:
            output = graph.add(Node("Identity", [result], {}, [Value()])).outputs[0]
            output.dtype, output.shape = result.dtype, result.shape
        outputs.append(output)
        graph.output_infos.append(onnx.helper.make_tensor_value_info(f"{old.name}_{name}", old.dtype, None))
    graph.set_outputs(outputs)
    return graph
