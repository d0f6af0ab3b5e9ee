"""Finds the oldest release of a runtime that loads a model, from the `older` table of its profile."""

import fnmatch
from collections.abc import Iterator
from typing import Any

import onnx.defs
from packaging.version import Version

from onnxgraft.catalogue.targets import Target
from onnxgraft.model.dims import get_bounds
from onnxgraft.model.graph import Model, Node
from onnxgraft.model.io.encode import compute_ir_version


def find_oldest_release(model: Model, profile: Target) -> str | None:
    """The oldest release in `profile.older` that loads `model`, or None if not even `profile.version` does."""
    opset, ir_version = model.opsets.get("", 0), compute_ir_version(model)
    protos = (*(graph.proto for graph in model.functions), *model.opaque_functions)
    functions = {f"{proto.domain}.{proto.name}" for proto in protos if isinstance(proto, onnx.FunctionProto)}
    features = {feature for node in model.iter_nodes() for feature in _iter_features(node)}
    operators = {node.op for node in model.iter_nodes()} - functions
    features |= {f"{domain}@{version}" for domain, version in model.opsets.items()}

    def exceeds_limits(limits: dict[str, Any]) -> bool:
        return bool(
            opset > (limits["opset"] or opset)
            or ir_version > limits["limits"].get("ir_version", ir_version)
            or operators.intersection(limits["without"])
            or any(op in operators and opset > last_opset for op, last_opset in limits["last_opsets"].items())
            or any(fnmatch.filter(features, pattern) for pattern in limits["rejects"])
        )

    if (
        opset > (profile.max_opset or opset)
        or ir_version > profile.get_limit("ir_version")
        or not all(profile.can_run(op) or onnx.defs.has(op) for op in operators)
    ):
        return None
    releases = sorted(profile.older, key=Version, reverse=True)
    return next((release for release in releases if exceeds_limits(profile.older[release])), releases[-1])


def _iter_features(node: Node) -> Iterator[str]:
    """Yield the strings that the patterns of `rejects` are matched against, as `pack.schema.json` describes them."""
    yield node.op
    if "." in node.op:
        yield from (f"{node.op}:{name}" for name in node.attrs)
        for index, value in enumerate(node.inputs):
            if value is not None:
                dims = ",".join(str(dim) if isinstance(dim, int) else "n" for dim in value.shape or ())
                yield f"{node.op}:{index}({dims})"
                if value.shape is None or any(get_bounds(dim)[0] <= 0 for dim in value.shape):
                    yield f"{node.op}:{index}:empty"
