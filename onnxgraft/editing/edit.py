"""The edits of `onnxgraft edit`, in their order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from onnxgraft.editing import ports
from onnxgraft.editing.cutting import cut_at_values
from onnxgraft.editing.resizing.changes import RequestedShapes
from onnxgraft.editing.resizing.resize import resize_inputs
from onnxgraft.editing.session import EditSession
from onnxgraft.equivalence.interface import PortSummary, get_input_specs, get_output_specs
from onnxgraft.equivalence.verification import Verification
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.write import write_model
from onnxgraft.model.widening import HALF_DTYPES, widen_floats
from onnxgraft.paths import StrPath
from onnxgraft.recursion import allow_deep_recursion


@dataclass(frozen=True, kw_only=True)
class Edits:
    """Every name refers to the model before `rename`."""

    freeze_initializers: bool = False
    keep_inputs: Sequence[str] = ()
    keep_outputs: Sequence[str] = ()
    float32: bool = False
    shapes: RequestedShapes = field(default_factory=dict)
    input_types: Mapping[str, str] = field(default_factory=dict)
    output_types: Mapping[str, str] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in "keep_inputs", "keep_outputs":
            if isinstance(value := getattr(self, name), str):  # a single value for a list
                object.__setattr__(self, name, (value,))


@dataclass
class EditResult:
    graph: Model = field(repr=False)
    path: Path | None  # the file that was written
    nodes_before: int
    repaired_nodes: int  # those into whose operands an old dimension was baked
    verification: Verification | None  # None if `verify` is false, or no edit needs one

    @cached_property
    @allow_deep_recursion()
    def model(self) -> onnx.ModelProto:
        """The edited model, with its weights read into memory."""
        return to_proto(self.graph)

    @allow_deep_recursion()
    def save(self, path: StrPath) -> None:
        write_model(self.graph, path)

    @property
    def inputs(self) -> list[PortSummary]:
        return [spec.summarize() for spec in get_input_specs(self.graph) if not spec.overridable]

    @property
    def outputs(self) -> list[PortSummary]:
        return [spec.summarize() for spec in get_output_specs(self.graph)]

    @property
    def nodes_after(self) -> int:
        return sum(1 for _ in self.graph.iter_nodes())

    @property
    def exit_code(self) -> int:
        return self.verification.exit_code if self.verification else 0

    def to_json(self) -> dict[str, Any]:
        return {
            "output": self.path and str(self.path),
            "inputs": list(map(vars, self.inputs)),
            "outputs": list(map(vars, self.outputs)),
            "nodes": {"before": self.nodes_before, "after": self.nodes_after},
            "repaired_nodes": self.repaired_nodes,
            "verification": self.verification and self.verification.to_json(),
        }


def apply_edits(session: EditSession, edits: Edits) -> None:
    """Apply `edits` to the model of `session`. Raise `NotEquivalentError` if a step fails its verification."""
    if edits.freeze_initializers:
        ports.freeze_initializers(model := session.read_model())
        session.replace_model(model)
        session.discard_invalid_inputs()
    if edits.keep_inputs or edits.keep_outputs:
        cut_at_values(session, edits.keep_inputs, edits.keep_outputs)
    if edits.float32:
        _widen_model(session)
    if edits.shapes:
        resize_inputs(session, edits.shapes)
    if edits.input_types or edits.output_types or edits.rename:
        model = session.read_model()
        ports.convert_input_types(model, edits.input_types)
        ports.convert_output_types(model, edits.output_types)
        ports.rename_values(model, edits.rename)
        original, result = session.replace_model(model)
        if session.should_verify:
            session.compare_outputs(original, result, old_names={new: old for old, new in edits.rename.items()})


def _widen_model(session: EditSession) -> None:
    model = session.read_model()
    if not widen_floats(model, HALF_DTYPES):
        raise InputError("the model has no float16 or bfloat16 tensor to convert to float32")
    original, result = session.replace_model(model)
    if session.should_verify:
        session.compare_outputs(original, result, allows_noise=True)
