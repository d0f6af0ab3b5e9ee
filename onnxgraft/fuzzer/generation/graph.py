"""A generated graph with static shapes, before it is embedded in a model."""

from dataclasses import dataclass, field
from typing import NamedTuple

from onnxgraft.catalogue.catalogue import Setting
from onnxgraft.model.graph import Node, Value


class Leaf(NamedTuple):
    """How a graph source may appear in the model. Each has contents, which are used if it becomes a constant."""

    # `const`; `data`, with arbitrary contents; `setting`, whose contents the graph's validity depends on; or
    # `computed`, a setting that must not be a constant.
    role: str
    domain: str = ""  # the valid values of data; see `tensors.generate_array`


@dataclass
class GeneratedGraph:
    nodes: list[Node] = field(default_factory=list)  # canonical, typed and topologically sorted
    leaves: dict[Value, Leaf] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    parameters: dict[str, Setting] = field(default_factory=dict)
    mismatch_count: int = 0  # shapes that differ from the pattern's types
