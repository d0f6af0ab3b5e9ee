"""Converts standard operators between a model's opset and the canonical form that rules are written for.

A canonical node has the signature and semantics of the newest opset. A node that cannot be upgraded exactly is
version-pinned instead; see `Node.pin_opset`.
"""

from functools import cache

from onnxgraft.model.graph import Node
from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.opsets.changes import SUCCESSORS, get_changes_after
from onnxgraft.ops.opsets.conversion import InexactError, NodeConversion
from onnxgraft.ops.opsets.schemas import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    get_attribute_defaults,
    get_schema,
    is_valid_call,
    supports_dtype,
)

__all__ = [
    "NEWEST_OPSET",
    "OLDEST_OPSET",
    "InexactError",
    "convert_to_opset",
    "find_max_opset",
    "find_min_opset",
    "get_attribute_defaults",
    "get_schema",
    "upgrade_node",
]

_LAST_WITH_EXPERIMENTAL_OPS = 9  # Crop, ImageScaler and others, which runtimes still know up to here


def upgrade_node(node: Node, opset: int) -> None:
    """Upgrade `node`, which was read at `opset`, to the canonical form, or pin it to `opset` if that is inexact."""
    if "." in node.op or get_schema(node.op, NEWEST_OPSET) is None:
        return
    if node.op == "LayerNormalization":  # onnxruntime had it at every opset before the standard took it over
        opset = max(opset, 17)
    if not _is_supported_version(node.op, opset):
        node.pin_opset(opset)
    elif changes := get_changes_after(node.op, opset):
        conversion = NodeConversion(node)
        try:
            for change in changes:
                if change.upgrade:
                    change.upgrade(conversion)
        except ValueError, TypeError, OverflowError:  # inexact, or an attribute is malformed
            node.pin_opset(opset)
        else:
            conversion.apply(node)


def convert_to_opset(node: Node, opset: int) -> None:
    """Convert `node` to its form at `opset`, which must lie between its minimum and maximum opsets."""
    if "." in node.op or (not node.is_pinned and _is_opset_independent(node, opset)):
        return
    if node.is_pinned:
        node.op = node.base_op
    elif get_schema(node.op, opset) or node.op in SUCCESSORS.values():
        try:
            _downgrade_node(node, opset).apply(node)
        except InexactError:
            raise InexactError(f"{node.op} '{node.outputs[0].name}' has no form at opset {opset}") from None


def find_min_opset(node: Node, min_opset: int) -> int | None:
    """The first opset from `min_opset` on to which the canonical `node` can provably be converted."""
    if "." in node.op or get_schema(node.op, NEWEST_OPSET) is None:
        return min_opset
    if (
        _is_opset_independent(node, min_opset)
        and _is_supported_version(node.op, min_opset)
        and _is_accepted(node, min_opset)
    ):
        return min_opset
    for opset in range(min_opset, NEWEST_OPSET + 1):
        try:
            conversion = _downgrade_node(node, opset)
        except InexactError:
            continue
        if conversion.proven and _is_supported_version(conversion.op, opset) and _is_accepted(conversion, opset):
            return opset
    return None


def find_max_opset(node: Node, opset: int) -> int:
    """The last opset at which `node`, from a model at `opset`, keeps its semantics."""
    op = node.base_op
    if "." in op:
        return max(opset, NEWEST_OPSET)
    if node.is_pinned:
        if not _is_supported_version(op, opset):
            return _find_last_opset_of_version(op, opset)
        return min((change.opset - 1 for change in get_changes_after(op, opset) if change.upgrade), default=opset)
    first = node.inputs[0] if node.inputs else None
    return _find_last_opset_with_dtype(op, opset, first.dtype if first else 0)


def _is_opset_independent(node: Node, opset: int) -> bool:
    """Whether the canonical form of `node` is also its form at `opset`."""
    return not node.attrs and node.op != "Split" and None not in node.inputs and not get_changes_after(node.op, opset)


def _downgrade_node(node: Node, opset: int) -> NodeConversion:
    conversion = NodeConversion(node)
    if (
        conversion.op == "Split" and conversion.get_input(1) is None and opset >= 18
    ):  # a rule need not count its outputs
        conversion.attrs.setdefault("num_outputs", len(conversion.outputs))
    for change in reversed(get_changes_after(node.op, opset)):
        change.downgrade(conversion)
    if conversion.attrs:
        old_defaults, newest = (
            get_attribute_defaults(conversion.op, opset),
            get_attribute_defaults(node.op, NEWEST_OPSET),
        )
        conversion.attrs = {
            name: value for name, value in conversion.attrs.items() if name in old_defaults or value != newest.get(name)
        }
    return conversion


def _is_accepted(conversion: NodeConversion | Node, opset: int) -> bool:
    outputs = [value.dtype for value in conversion.outputs]
    result_type = (
        conversion.attrs.get("to", conversion.attrs.get("value"))
        if conversion.op in ("Cast", "ConstantOfShape")
        else None
    )
    if isinstance(result_type, int | Tensor):  # a new node's outputs may have no types yet
        outputs = [result_type if isinstance(result_type, int) else result_type.dtype]
    inputs = tuple([value.dtype if value else None for value in conversion.inputs])
    return is_valid_call(conversion.op, opset, tuple(conversion.attrs), inputs, tuple(outputs))


@cache
def _is_supported_version(op: str, opset: int) -> bool:
    """Whether `op` exists at `opset`, in a version that the table of changes knows."""
    op_schema = get_schema(op, opset)
    return bool(
        op_schema
        and not op_schema.deprecated
        and opset <= NEWEST_OPSET
        and _find_last_opset_of_version(op, opset) >= OLDEST_OPSET
    )


@cache
def _find_last_opset_of_version(op: str, opset: int) -> int:
    while opset < NEWEST_OPSET and not ((later := get_schema(op, opset + 1)) and later.since_version > opset):
        opset += 1
    return opset


@cache
def _find_last_opset_with_dtype(op: str, opset: int, dtype: int) -> int:
    """The last opset at which `op` accepts `dtype`. A few operators dropped integer support or were removed."""
    if get_schema(op, NEWEST_OPSET) is None:
        return _LAST_WITH_EXPERIMENTAL_OPS if opset <= _LAST_WITH_EXPERIMENTAL_OPS else max(opset, NEWEST_OPSET)
    return max((later for later in range(opset, NEWEST_OPSET + 1) if supports_dtype(op, later, dtype)), default=opset)
