"""The cost model: relative operator costs from `rules/costs.toml`, which a profile's `costs` override."""

import tomllib
from importlib.resources import files

from onnxgraft.catalogue.targets import Target
from onnxgraft.engine.rewriting.builder import InternalNode, expand_internal_nodes
from onnxgraft.model.graph import Node

_TABLE = tomllib.loads(files("onnxgraft").joinpath("rules", "costs.toml").read_text("utf-8"))
_DEFAULT_COSTS: dict[str, float] = {op: group["cost"] for group in _TABLE["groups"] for op in group["operators"]}
_UNLISTED_COST: float = _TABLE["unlisted"]
MIN_EXPENSIVE_COST: float = _TABLE["expensive"]  # no rewrite may duplicate an operator that costs this much


def estimate_cost(node: Node, target: Target) -> float:
    """Return the relative cost of running `node` on `target`.

    An internal operator costs as much as the most expensive node of its expansion. Shape arithmetic is free, because
    the shape CSE pass shares it across the graph.
    """
    if isinstance(node, InternalNode) and node.op not in target.costs:
        return max(
            (estimate_cost(inner, target) for inner in expand_internal_nodes([node])),
            default=_DEFAULT_COSTS["Identity"],
        )
    if node.outputs[0].content is not None:
        return 0
    return target.costs.get(node.op, _DEFAULT_COSTS.get(node.op, _UNLISTED_COST))
