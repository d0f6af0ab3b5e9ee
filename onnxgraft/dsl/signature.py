"""What the language needs to know of an operator: its inputs, outputs and attributes."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Input(NamedTuple):
    name: str
    type_parameter: str  # inputs that share it have one dtype
    dtypes: frozenset[int]
    optional: bool = False  # ONNX Runtime has optional inputs before required ones


class Attribute(NamedTuple):
    kind: str  # an AttributeProto type in lower case ("int", "floats"), or "any"
    default: Any = None
    required: bool = False


@dataclass(frozen=True)
class Signature:
    """An operator in its newest form, which is the one that rules are written against."""

    inputs: tuple[Input, ...]
    min_inputs: int
    variadic: bool  # the last input repeats
    max_outputs: int
    attributes: dict[str, Attribute]
    result: Input | None = None  # the first output

    def get_input(self, position: int) -> Input | None:
        if position < len(self.inputs):
            return self.inputs[position]
        return self.inputs[-1] if self.variadic else None
