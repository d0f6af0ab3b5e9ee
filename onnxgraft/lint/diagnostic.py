"""One finding of a check."""

from dataclasses import dataclass
from typing import Any

from onnxgraft.dsl.source import Span


@dataclass(frozen=True)
class LintDiagnostic:
    kind: str  # docs/checking.md lists them
    severity: str  # error or warning
    rule: str  # FLAG/RULE, or the name of a capability, validator, definition, target or pack
    span: Span
    message: str  # continues a sentence whose subject is `rule`
    witness: str | None = None  # for an overlap, a graph in ONNX text

    @property
    def text(self) -> str:
        return f"'{self.rule}' {self.message}" if self.rule else self.message

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "span"} | {"location": self.span.location}
