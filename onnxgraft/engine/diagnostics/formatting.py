"""Formats nodes, values and other operands for messages."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgraft.dsl import syntax as s
from onnxgraft.engine.evaluation import view
from onnxgraft.engine.evaluation.values import FLOATING, Attributes, RawAxes
from onnxgraft.model.dtypes import DTYPE_NAMES
from onnxgraft.model.graph import Graph, Node, Value, get_base_op

MAX_SHOWN_ELEMENTS = 8  # of a list or constant


def format_op(op: str) -> str:
    return get_base_op(op).removeprefix(f"{s.INTERNAL_DOMAIN}.")


def format_node(node: Node) -> str:
    """Identify `node` by its first named output, since that name is unique and survives rewrites."""
    name = next((value.name for value in node.outputs if value.name), "")
    return format_op(node.op) + (f" '{name}'" if name else f" (made by {node.rule})" if node.rule else "")


def format_value_type(value: Value) -> str:
    dtype = DTYPE_NAMES.get(value.dtype, "?")
    return f"{dtype}[{', '.join(map(str, value.shape))}]" if value.shape is not None else f"{dtype} of unknown shape"


def format_contents(value: Value) -> str:
    """Return the elements of `value`, or "" unless they are few and known."""
    if value.const is not None and value.const.size <= MAX_SHOWN_ELEMENTS:
        elements = [
            str(element) if value.dtype in FLOATING else format_operand(element) for element in _list_elements(value)
        ]
    elif value.content is not None and len(value.content) <= MAX_SHOWN_ELEMENTS:
        elements = list(map(str, value.content))
    else:
        return ""
    return elements[0] if value.shape == () else f"[{', '.join(elements)}]"


def _list_elements(value: Value) -> list[Any]:
    assert value.const
    return list(value.const.to_array().ravel())


def format_value(value: Value) -> str:
    contents = format_contents(value)
    if value.const is not None:
        origin = f"constant {contents or repr(value.name)}"
    elif value.producer is None:
        origin = f"input '{value.name}'"
    elif value.index:
        origin = f"output {value.index} of {format_node(value.producer)}"
    else:
        origin = format_node(value.producer)
    return f"{origin}: {format_value_type(value)}" + (f" = {contents}" if contents and value.const is None else "")


def format_operand(operand: Any) -> str:
    """Format any `operand` to which a rule's variable can be bound."""
    match operand:
        case Value():
            return format_value(operand)
        case None | bool() | np.bool_():
            return str(operand).lower()
        case str():
            return f'"{operand}"'
        case RawAxes():
            return format_operand(operand[0])
        case Attributes():
            return (
                "{"
                + ", ".join(f"{name}={format_operand(value)}" for name, value in operand.significant().items())
                + "}"
            )
        case tuple() | list():
            texts = [format_operand(element) for element in operand[:MAX_SHOWN_ELEMENTS]]
            return f"[{join_truncated(texts, len(operand))}]"
        case np.ndarray():
            return (
                format_operand(operand.tolist())
                if operand.size <= MAX_SHOWN_ELEMENTS
                else f"a tensor of shape {list(operand.shape)}"
            )
        case Graph():
            return "a subgraph"
    return str(operand) if operand is view.UNKNOWN or np.isscalar(operand) else " ".join(repr(operand).split())[:80]


def collect_type_variables(rule: s.Rule) -> set[str]:
    terms = s.walk_tree(rule, into_definitions=True)
    return {term.dtype.id for term in terms if isinstance(term, s.Typed) and term.dtype}


def format_binding(operand: Any, is_type: bool) -> str:
    """Format `operand`, as a dtype name if `is_type` is set. In a rule, a dtype is an ordinary integer."""
    return DTYPE_NAMES.get(operand, str(operand)) if is_type and type(operand) is int else format_operand(operand)


def join_truncated(texts: Sequence[str], count: int | None = None) -> str:
    """Join the first `MAX_SHOWN_ELEMENTS` of `texts`, and say how many of `count` are omitted."""
    count = len(texts) if count is None else count
    return ", ".join(texts[:MAX_SHOWN_ELEMENTS]) + (
        f" and {count - MAX_SHOWN_ELEMENTS} more" if count > MAX_SHOWN_ELEMENTS else ""
    )
