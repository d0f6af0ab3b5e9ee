"""The normalised view of a node that rules match: with explicit defaults and non-negative axes."""

from collections.abc import Callable, Container, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from onnxgraft.dsl.signature import Signature
from onnxgraft.dsl.syntax import INTERNAL_DOMAIN
from onnxgraft.engine.evaluation.values import Attributes, Axis, RawAxes, are_identical, unwrap_constant
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.traits import BROADCASTING_OPS, REDUCTION_OPS
from onnxgraft.ops.undecidable import EVALUATION_ERRORS, UndecidableError

_AXES_INPUT = {"Slice": 3, "Pad": 3, "Squeeze": 1, "Unsqueeze": 1} | dict.fromkeys(REDUCTION_OPS, 1)
_AXES_OF_OUTPUT = ("Unsqueeze", "OneHot", "ConcatFromSequence")


class _Unknown:
    """A default that depends on a shape which is not known. Only `_` matches it."""

    def __repr__(self) -> str:
        return "a default that depends on an unknown shape"


UNKNOWN = _Unknown()


def _get_input_shape(node: Node, position: int = 0) -> tuple[Any, ...]:
    value = node.inputs[position]
    if value is None or value.shape is None:
        raise UndecidableError
    return value.shape


def _make_spatial_default(fill: int, repeat: int = 1) -> Callable[[Node], tuple[int, ...]]:
    def get_default(node: Node) -> tuple[int, ...]:
        return (fill,) * repeat * len(node.attrs.get("kernel_shape") or _get_input_shape(node, 1)[2:])

    return get_default


_WINDOW = {
    "strides": _make_spatial_default(1),
    "dilations": _make_spatial_default(1),
    "pads": _make_spatial_default(0, 2),
}
_KERNEL = {**_WINDOW, "kernel_shape": lambda node: _get_input_shape(node, 1)[2:]}

# The defaults that ONNX schemas state only in prose: attributes by name, inputs by position.
IMPLICIT_DEFAULTS: dict[str, Mapping[Any, Callable[[Node], Any]]] = {
    "Transpose": {"perm": lambda node: tuple(reversed(range(len(_get_input_shape(node)))))},
    "Conv": _KERNEL,
    "ConvTranspose": {**_KERNEL, "output_padding": _make_spatial_default(0)},
    "MaxPool": _WINDOW,
    "AveragePool": _WINDOW,
    "LpPool": _WINDOW,
    "ConstantOfShape": {"value": lambda node: Tensor.from_array(np.zeros(1, np.float32))},
    "Slice": {
        3: lambda node: tuple(range(_get_input_shape(node, 1)[0])),
        4: lambda node: (1,) * _get_input_shape(node, 1)[0],
    },
    "Pad": {2: lambda node: 0, 3: lambda node: tuple(range(_get_input_shape(node, 1)[0] // 2))},
}
NORMALIZED_OPS = frozenset(_AXES_INPUT)  # the operators whose inputs `get_operand` normalises


def _get_implicit_default(node: Node, key: str | int) -> Any:
    default = IMPLICIT_DEFAULTS.get(node.op, {}).get(key)
    try:
        return default and default(node)
    except EVALUATION_ERRORS:
        return UNKNOWN


def _normalize_axes(node: Node, axes: Any) -> Any:
    subject = node.outputs[0] if node.op in _AXES_OF_OUTPUT else node.inputs[0]
    axis_list = axes if type(axes) is tuple else (axes,)
    if subject is None or subject.shape is None:
        return RawAxes((axes,)) if min(axis_list, default=0) < 0 else axes
    rank, normalized = len(subject.shape), []
    for axis in axis_list:
        normalized.append(Axis(axis + rank if axis < 0 else axis))
        normalized[-1].rank = rank
    return tuple(normalized) if type(axes) is tuple else normalized[0]


def get_operand(node: Node, position: int) -> Any:
    value: Any = node.inputs[position] if position < len(node.inputs) else None
    if node.op not in NORMALIZED_OPS:
        return value
    if value is None:
        value = _get_implicit_default(node, position)
    if position == _AXES_INPUT[node.op]:
        if type(value) is Value and value.const and len(value.const.shape) <= 1:
            value = tuple(value.const.to_array().ravel().tolist())
        elif type(value) is Value and value.content and all(type(axis) is int for axis in value.content):
            value = tuple(value.content)
        if type(value) is tuple:
            return _normalize_axes(node, value)
    return value


def is_default_input(node: Node, position: int) -> bool:
    if node.inputs[position] is None:
        return True
    default = _get_implicit_default(node, position)
    return default is not None and are_identical(get_operand(node, position), default)


def get_attribute(node: Node, name: str, signature: Signature | None) -> Any:
    value = node.attrs.get(name)
    return _normalize_attribute(node, name, _get_default(node, name, signature) if value is None else value)


def _get_default(node: Node, name: str, signature: Signature | None) -> Any:
    formal = signature.attributes.get(name) if signature else None
    return _get_implicit_default(node, name) if formal is None or formal.default is None else formal.default


def _normalize_attribute(node: Node, name: str, value: Any) -> Any:
    if type(value) is float:
        return value if node.op.startswith(INTERNAL_DOMAIN) else _to_shortest_decimal(value)
    if isinstance(value, Tensor):
        return Value(const=value)
    if name in ("axis", "axes") and "." not in node.op and type(value) in (int, tuple):
        return _normalize_axes(node, value)
    return value


@lru_cache(maxsize=1024)
def _to_shortest_decimal(number: float) -> float:
    """Return the shortest decimal that rounds to the float32 `number`, so that an attribute of 1e-5 equals 1e-5."""
    with np.errstate(over="ignore"):
        narrow = np.float32(number)
    return float(str(narrow)) if float(narrow) == number else number


def is_default_attribute(node: Node, name: str, signature: Signature | None) -> bool:
    default = _get_default(node, name, signature)
    if default == node.attrs[name]:
        return True
    return default is not None and are_identical(
        get_attribute(node, name, signature), _normalize_attribute(node, name, default)
    )


def get_other_attributes(node: Node, mentioned: Container[str], signature: Signature | None) -> Attributes:
    rest = Attributes({name: value for name, value in node.attrs.items() if name not in mentioned})
    names = list(rest)
    rest.significant = lambda: {
        name: get_attribute(node, name, signature) for name in names if not is_default_attribute(node, name, signature)
    }
    return rest


def is_scalar(operand: Any, matched: list[Node]) -> bool:
    """Whether `operand` has one element, and does not raise the rank of its consumer among `matched`."""
    if type(operand) is not Value:
        return isinstance(operand, int | float)
    if operand.shape is None or any(dim != 1 for dim in operand.shape):
        return False
    consumer = next((node for node in reversed(matched) if node in operand.uses), None) if operand.shape else None
    if consumer is None:
        return True
    others = (value for value in consumer.inputs if value and value is not operand)
    return consumer.op in BROADCASTING_OPS and any(len(value.shape or ()) >= len(operand.shape) for value in others)


def get_scalar(operand: Any) -> Any:
    """Return the only element of `operand`. Raises ValueError if it has another number of elements."""
    operand = unwrap_constant(operand)
    if type(operand) is tuple:
        (operand,) = operand
    return operand.item() if isinstance(operand, np.ndarray) else operand
