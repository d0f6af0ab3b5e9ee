"""Common subexpression elimination, for nodes, constants, and tensors with equal symbolic contents."""

from collections.abc import Hashable, Mapping

from onnxgraft.catalogue.catalogue import Setting
from onnxgraft.dsl.syntax import INTERNAL_DOMAIN
from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.rewriting.builder import expand_internal_nodes
from onnxgraft.engine.rewriting.editor import Editor
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import FileTensor, Tensor
from onnxgraft.ops.traits import PUBLISHED_DOMAINS, has_constant_inputs, is_random

_MAX_FINGERPRINT_COLLISIONS = 8  # constants with one fingerprint that are compared in full
_MAX_ATTRIBUTE_ELEMENTS = 64  # a larger tensor attribute is compared by identity


class CommonSubexpressionEliminator(Pass):
    def __init__(self, editor: Editor, flag: str, parameters: Mapping[str, Setting]) -> None:
        super().__init__(editor, flag, parameters)
        self._constants_by_fingerprint: dict[Hashable, list[Value]] = {}
        self._visited_constants: set[Value] = set()
        self._nodes_by_key: dict[Hashable, Node] = {}
        self._values_by_content: dict[Hashable, Value] = {}

    def visit(self, node: Node) -> int:
        for value in node.inputs:
            if value is not None and value.const is not None and value not in self._visited_constants:
                self._deduplicate_constant(node, value)
        return self._merge_nodes(node) or (node.outputs[0].content is not None and self._merge_contents(node))

    def is_nonlocal(self, node: Node) -> bool:
        return node.outputs[0].content is not None or has_constant_inputs(node)

    def _deduplicate_constant(self, node: Node, value: Value) -> None:
        tensor = value.const
        assert tensor and node.graph
        # Comparing a large lazily folded tensor would force its evaluation.
        if not value.exported and (tensor.size <= Tensor.MAX_CACHED_ELEMENTS or isinstance(tensor, FileTensor)):
            candidates = self._constants_by_fingerprint.setdefault(tensor.compute_fingerprint(), [])
            for candidate in candidates[:_MAX_FINGERPRINT_COLLISIONS]:
                if candidate.const and candidate.const.is_identical(tensor):
                    node.graph.replace(value, candidate)
                    return
            candidates.append(value)
        self._visited_constants.add(value)

    def _merge_nodes(self, node: Node) -> bool:
        key = _make_node_key(node)
        try:
            representative = self._nodes_by_key.setdefault(key, node)
        except TypeError:  # an attribute is an unhashable proto
            return False
        if representative is node:
            return False
        if representative.graph is None or _make_node_key(representative) != key:
            self._nodes_by_key[key] = node
            return False
        if not self._is_deterministic(node):
            return False
        if any(value.exported and (node.op == "Identity" or not value.dtype) for value in node.outputs):
            return False  # `node` only carries an output's name, or an Identity might not accept the output's type
        representative.order = min(representative.order, node.order)
        self.editor.substitute(representative.graph, list(zip(node.outputs, representative.outputs, strict=True)))
        return True

    def _is_deterministic(self, node: Node) -> bool:
        """Custom operators, plug-ins of the default domain and operators of other domains may have state."""
        domain = node.op.rpartition(".")[0]
        if domain not in (*PUBLISHED_DOMAINS, INTERNAL_DOMAIN) or node.op in self.context.custom_operators:
            return False
        if not domain and not self.context.get_signature(node.base_op):
            return False
        return not any(map(is_random, expand_internal_nodes([node])))

    def _merge_contents(self, node: Node) -> bool:
        value = node.outputs[0]
        key = (node.graph, value.dtype, value.shape, value.content)
        representative = self._values_by_content.setdefault(key, value)
        producer = representative.producer
        if representative is value or not producer or not node.graph or not value.uses or value.exported:
            return False
        if producer.graph is None or producer.order >= node.order:  # it was removed, or might depend on `node`
            if producer.graph is None or producer.order > node.order:
                self._values_by_content[key] = value
            return False
        self.editor.substitute(node.graph, [(value, representative)])
        return True


def _make_node_key(node: Node) -> Hashable:
    """Return a key that is equal for nodes that compute the same function of the same inputs."""
    if not node.attrs:
        return node.graph, node.op, len(node.outputs), *node.inputs
    attrs = sorted((name, _make_attribute_key(value)) for name, value in node.attrs.items())
    return node.graph, node.op, len(node.outputs), tuple(attrs), *node.inputs


def _make_attribute_key(attr: object) -> object:
    return attr.compute_fingerprint() if isinstance(attr, Tensor) and attr.size <= _MAX_ATTRIBUTE_ELEMENTS else attr
