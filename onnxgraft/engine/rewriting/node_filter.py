"""Restricts rewriting to the nodes that `--include-node` and `--exclude-node` allow. Only this module reads names."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

import onnx

from onnxgraft.engine.rewriting.plan import RewritePlan
from onnxgraft.model.graph import Graph, Model, Node
from onnxgraft.model.io.encode import encode_model
from onnxgraft.model.protos import decode_text

SavedMasks = Mapping[tuple[str, ...], int]  # by the output names of a node in a written model


class NodeGlob(NamedTuple):
    """A `pattern` for the name of a node or of one of its outputs. It applies to `flag`, or to all if that is empty."""

    pattern: str
    flag: str
    is_excluding: bool

    def __str__(self) -> str:
        option = "--exclude-node" if self.is_excluding else "--include-node"
        return f"{option} '{self.flag and f'{self.flag}='}{self.pattern}'"


class NodeFilter:
    """Gives each node of `model` a mask, with one bit for each of `globs` that matches it or a node that it came from.

    `saved_masks` replace the names of an intermediate result, whose new nodes no glob was written for.
    """

    def __init__(self, model: Model, globs: Sequence[NodeGlob], saved_masks: SavedMasks | None = None) -> None:
        self._model, self._globs, self._saved_masks = model, globs, saved_masks or {}
        self._masks: dict[Node, int] = {}
        self._matched_bits = 0
        self._get_bits = cache(self._compute_bits)
        self._excluding_bits = sum(1 << index for index, glob in enumerate(globs) if glob.is_excluding)
        for graph in (model.graph, *model.functions):
            self.label_nodes(graph.nodes)

    def label_nodes(self, nodes: Iterable[Node], caller: Node | None = None) -> None:
        """Match the names of `nodes`, which were read from the file, or inlined for the function call `caller`."""
        self._label_nodes(nodes, self._masks.get(caller, 0) if caller else 0)

    def _label_nodes(self, nodes: Iterable[Node], outer_mask: int) -> int:
        """A match extends to the subgraphs of a node, and an exclusion to the enclosing nodes. Return all the bits."""
        combined_mask = 0
        for node in nodes:
            mask = self._match_names(node) | outer_mask
            inner_masks = (self._label_nodes(subgraph.nodes, mask) for subgraph in node.list_subgraphs())
            self._masks[node] = mask | (reduce(or_, inner_masks, 0) & self._excluding_bits)
            combined_mask |= self._masks[node]
        self._matched_bits |= combined_mask
        return combined_mask

    def _match_names(self, node: Node) -> int:
        proto = node.proto or onnx.NodeProto()
        if (saved_mask := self._saved_masks.get(tuple(proto.output))) is not None:
            return saved_mask
        names = {*map(decode_text, (proto.name, *proto.output)), *(value.name for value in node.outputs)} - {""}
        return sum(
            1 << index
            for index, glob in enumerate(self._globs)
            if any(name == glob.pattern or fnmatchcase(name, glob.pattern) for name in names)
        )

    def inherit(self, added: Iterable[Node], sources: Iterable[Node | None]) -> None:
        """Give those of `added` that have no mask yet the bits of all `sources`."""
        mask = reduce(or_, (self._masks.get(node, 0) for node in sources if node), 0)
        for node in added:
            self._masks.setdefault(node, mask)

    def _compute_bits(self, flag: str, is_excluding: bool) -> int:
        return sum(
            1 << index
            for index, glob in enumerate(self._globs)
            if glob.is_excluding == is_excluding and glob.flag in ("", flag)
        )

    def is_excluded(self, node: Node, flag: str = "") -> bool:
        return bool(self._masks.get(node, 0) & self._get_bits(flag, True))

    def can_change(self, node: Node, flag: str = "") -> bool:
        """Whether the capability `flag` may replace or remove `node`."""
        including_bits = self._get_bits(flag, False)
        is_included = not including_bits or bool(self._masks.get(node, 0) & including_bits)
        return is_included and not self.is_excluded(node, flag)

    def can_apply(self, plan: RewritePlan, flag: str) -> bool:
        """Whether `plan` matches no excluded node, and changes only included ones."""
        return not any(self.is_excluded(node, flag) for node in plan.matched) and all(
            self.can_change(node, flag) for node in list_changed_nodes(plan)
        )

    def list_unmatched(self) -> list[NodeGlob]:
        return [glob for index, glob in enumerate(self._globs) if not self._matched_bits >> index & 1]

    def save_masks(self) -> SavedMasks:
        """Return the masks of the finished model, for a filter on its file."""
        if self._model.original:
            return {}
        nodes = _iter_written_nodes(self._model.graph, encode_model(self._model)[0].graph)
        return {tuple(proto.output): self._masks.get(node, 0) for node, proto in nodes}


def list_changed_nodes(plan: RewritePlan) -> list[Node]:
    """Return the nodes that `plan` removes, the producers of its roots, and the consumers of its constant roots."""
    return [*plan.removed, *(node for old, _ in plan.pairs for node in ([old.producer] if old.producer else old.uses))]


def _iter_written_nodes(graph: Graph, graph_proto: onnx.GraphProto) -> Iterator[tuple[Node, onnx.NodeProto]]:
    for node, proto in zip(graph.nodes, graph_proto.node, strict=False):  # the encoder may append Identity nodes
        yield node, proto
        protos = (inner for attr in proto.attribute for inner in ([attr.g] if attr.HasField("g") else attr.graphs))
        for subgraph, subgraph_proto in zip(node.list_subgraphs(), protos, strict=False):
            yield from _iter_written_nodes(subgraph, subgraph_proto)
