"""The mutable state of one node's conversion between opsets."""

from typing import Any

from onnx import AttributeProto

from onnxgraft.model.graph import Node, Value
from onnxgraft.model.protos import get_attribute_value
from onnxgraft.model.tensor import Array, Tensor


class InexactError(ValueError):
    """The node has no form with the same semantics at the requested opset."""


def require_exact(condition: object) -> None:
    if not condition:
        raise InexactError


class NodeConversion:
    """A copy of a node's fields, so that a conversion that fails halfway changes nothing."""

    __slots__ = ("attrs", "inputs", "op", "outputs", "proven")

    def __init__(self, node: Node) -> None:
        self.op = node.op
        self.inputs = list(node.inputs)
        self.attrs = dict(node.attrs)
        self.outputs = list(node.outputs)
        self.proven = True
        while self.inputs and self.inputs[-1] is None:
            self.inputs.pop()

    def apply(self, node: Node) -> None:
        node.op, node.attrs, node.outputs = self.op, self.attrs, self.outputs
        if self.inputs != node.inputs:
            node.set_inputs(self.inputs)

    def add_precondition(self, condition: object) -> None:
        """Record `condition`, a precondition of the older form. Only a node that a rule created must prove it."""
        self.proven = self.proven and bool(condition)

    def get_attr(self, name: str, default: Any = None) -> Any:
        """The attribute `name`. Raises `InexactError` if it refers to an attribute of the enclosing function."""
        value = self.attrs.get(name, default)
        if isinstance(value, AttributeProto):
            require_exact(not value.ref_attr_name)
            return get_attribute_value(value)
        return value

    def get_input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def get_dtype(self, index: int = 0) -> int:
        return value.dtype if (value := self.get_input(index)) else 0

    def get_shape(self, index: int = 0) -> tuple[Any, ...] | None:
        return value.shape if (value := self.get_input(index)) else None

    def get_rank(self, index: int = 0) -> int | None:
        return None if (shape := self.get_shape(index)) is None else len(shape)

    def get_static_dim(self, axis: object) -> int | None:
        """The dimension of the first input on `axis`, if it is static."""
        shape = self.get_shape()
        if shape is None or not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
            return None
        return size if isinstance(size := shape[axis], int) else None

    def get_constant(self, index: int) -> Array | None:
        return value.const.to_array() if (value := self.get_input(index)) and value.const else None

    def set_constant(self, index: int, array: Array | None) -> None:
        """Set the input at `index` to the constant `array`, or omit it if `array` is None."""
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = None if array is None else Value(const=Tensor.from_array(array))
        while self.inputs and self.inputs[-1] is None:
            self.inputs.pop()

    def pop_constant(self, index: int) -> Array | None:
        """Remove the input at `index`, which must be constant or omitted, and return its data."""
        array = self.get_constant(index)
        require_exact(array is not None or self.get_input(index) is None)
        self.set_constant(index, None)
        return array
