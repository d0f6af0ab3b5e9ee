"""The findings that validators report."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from onnxgraft.model.graph import Node

SEVERITIES = ("error", "warning", "info")


@dataclass(frozen=True)
class NodeLocation:
    """A node, a graph input, or the model as a whole."""

    op: str
    name: str
    detail: str = ""
    node: Node | None = field(default=None, compare=False, repr=False)  # only until `detach`

    @classmethod
    def from_node(cls, node: Node, detail: str = "") -> NodeLocation:
        name = (node.proto and node.proto.name) or next((value.name for value in node.outputs if value.name), "")
        return cls(node.base_op, name, detail, node)

    def detach(self) -> NodeLocation:
        """Return a copy that does not keep the graph alive."""
        return replace(self, node=None)

    def to_json(self) -> dict[str, str]:
        return {"op": self.op, "name": self.name, "detail": self.detail}

    def __str__(self) -> str:
        return self.op + (f" '{self.name}'" if self.name else "") + (f": {self.detail}" if self.detail else "")


@dataclass(frozen=True)
class Finding:
    validator: str
    severity: str
    message: str
    source: str
    found: tuple[NodeLocation, ...]  # the locations when the validator first reported any
    remaining: tuple[NodeLocation, ...]  # in the result
    cured_by: tuple[str, ...] = ()  # the flags of its workarounds that changed the model
    advice: str = ""

    @property
    def state(self) -> str:
        return "open" if self.remaining else "cured"

    @property
    def blocks(self) -> bool:
        """Whether this is an error that remains, so that the target cannot compile the result."""
        return self.severity == "error" and bool(self.remaining)

    def to_json(self) -> dict[str, Any]:
        fields = {key: list(value) if type(value) is tuple else value for key, value in asdict(self).items()}
        locations = {key: [location.to_json() for location in getattr(self, key)] for key in ("found", "remaining")}
        return fields | locations | {"state": self.state}
