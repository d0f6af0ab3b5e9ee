"""One-operator models with their inputs, at any element type and opset."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import canonicalize, finalize_model
from onnxgraft.errors import InputError
from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Node
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.read import read_model
from onnxgraft.model.tensor import NUMPY_TYPES
from onnxgraft.ops.opsets.schemas import get_schema, supports_dtype

_DTYPE_FAMILIES = (DTYPE_CLASSES["floating"], {TensorProto.INT8, TensorProto.UINT8})


class BuiltSample(NamedTuple):
    op: str
    model: bytes
    feeds: dict[str, Any]


@dataclass(frozen=True)
class Sample:
    op: str
    model: onnx.ModelProto
    arrays: dict[str, Any]  # for every input
    variable_names: frozenset[str] | None = None  # the tensor inputs that are fed; by default, the principal one

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.model.opset_import if not entry.domain), 0)

    @property
    def node(self) -> onnx.NodeProto:
        return next(node for node in self.model.graph.node if node.op_type == self.op.rpartition(".")[2])

    @property
    def principal_index(self) -> int:
        """The index of the input by whose dtype profiles list the operator."""
        return int(self.op == "Where")

    @property
    def dtype(self) -> int:
        """The dtype of the principal input; 0 if that is no tensor, or if a subgraph determines the types."""
        names = self.node.input[self.principal_index :]
        array = self.arrays.get(names[0]) if names else None
        if not isinstance(array, np.ndarray) or any(attribute.HasField("g") for attribute in self.node.attribute):
            return 0
        return _get_dtype(array)

    def get_variable_names(self) -> frozenset[str]:
        return self.variable_names or frozenset(self.node.input[self.principal_index : self.principal_index + 1])

    def get_allowed_dtypes(self) -> list[int]:
        signature = OPERATORS.get_published_signature(self.op)
        allowed = signature.inputs[self.principal_index].dtypes if signature and self.dtype else ()
        return sorted(set(allowed) - {TensorProto.COMPLEX64, TensorProto.COMPLEX128}) or [self.dtype]

    def with_dtype(self, dtype: int) -> Sample:
        signature = OPERATORS.get_published_signature(self.op)
        if dtype == self.dtype or not signature:
            return self
        formals, arrays = signature.inputs, dict(self.arrays)
        for index, name in enumerate(self.node.input):
            formal = formals[min(index, len(formals) - 1)]
            # Some operators have a second type parameter that kernels require to equal the first.
            is_same_family = dtype in formal.dtypes and any({dtype, self.dtype} <= family for family in _DTYPE_FAMILIES)
            has_principal_dtype = name in arrays and _get_dtype(arrays[name]) == self.dtype
            if has_principal_dtype and (
                formal.type_parameter == formals[self.principal_index].type_parameter or is_same_family
            ):
                arrays[name] = _make_ones(arrays[name], dtype)
        return replace(self, arrays=arrays)

    def build(self, opset: int | None = None) -> BuiltSample | None:
        """Return the serialised model at `opset` and its feeds, or None if it cannot be converted.

        All tensor inputs but the variable ones become initializers.
        """
        model, feeds = onnx.ModelProto(), {}
        model.CopyFrom(self.model)
        graph, variable_names = model.graph, self.get_variable_names()
        for info in list(graph.input):
            array = self.arrays[info.name]
            if not self.dtype or not isinstance(array, np.ndarray):
                feeds[info.name] = array
            elif info.name in variable_names:
                feeds[info.name] = array
                if len(info.type.tensor_type.shape.dim) != array.ndim:
                    info.type.CopyFrom(helper.make_tensor_type_proto(0, array.shape))
                info.type.tensor_type.elem_type = _get_dtype(array)
            else:
                graph.initializer.append(numpy_helper.from_array(array, info.name))
                graph.input.remove(info)
        for info in graph.output:
            info.ClearField("type")
        model.ir_version = 4  # the encoder raises it to what the opset needs
        try:
            converted = read_model(model)
            finalize_model(canonicalize(converted, Target(""), opset=opset if self.opset else None))
            if opset and not all(_supports_input_dtype(node, opset) for node in converted.iter_nodes()):
                return None
        except InputError:
            return None
        result = to_proto(converted)
        for value, info in zip(converted.graph.outputs, result.graph.output, strict=True):
            if value.dtype:
                info.type.tensor_type.elem_type = value.dtype
        return BuiltSample(self.op, result.SerializeToString(), feeds)


def _supports_input_dtype(node: Node, opset: int) -> bool:
    first = node.inputs[0] if node.inputs else None
    return (
        "." in node.op or not get_schema(node.op, opset) or supports_dtype(node.op, opset, first.dtype if first else 0)
    )


def _get_dtype(array: Any) -> int:
    if not isinstance(array, np.ndarray):
        return 0
    return TensorProto.STRING if array.dtype.kind in "OUS" else int(helper.np_dtype_to_tensor_dtype(array.dtype))


def _make_ones(array: Any, dtype: int) -> Any:
    """Return ones of `dtype` in the shape of `array`. Every dtype represents 1, and it is a safe divisor."""
    return (
        np.full(array.shape, "1", object) if dtype == TensorProto.STRING else np.ones(array.shape, NUMPY_TYPES[dtype])
    )


def parse_sample(op: str, graph: str, opset: int = 18) -> Sample:
    """Parse `graph`, in ONNX text from its input list on. The inputs are ones, with symbolic dimensions at 2."""
    domain = op.rpartition(".")[0]
    imports = f'"": {opset}' + (f', "{domain}": 1' if domain else "")
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> probe {graph}")
    arrays = {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [2 if dim.dim_param else dim.dim_value for dim in tensor.shape.dim]
        arrays[info.name] = np.ones(shape, NUMPY_TYPES[tensor.elem_type])
    return Sample(op, model, arrays)


@cache
def load_samples() -> dict[str, list[Sample]]:
    """Return the samples by operator: those of `samples.onnxtxt`, then the onnx package's tests, simplest first."""
    lines = Path(__file__).with_suffix(".onnxtxt").read_text("utf-8").splitlines()
    builtin_samples = [
        parse_sample(op, graph) for op, graph in (line.split(maxsplit=1) for line in lines if not line.startswith("#"))
    ]
    samples_by_op: dict[str, list[Sample]] = {}
    for sample in (*builtin_samples, *sorted(_iter_onnx_samples(), key=_estimate_complexity)):
        samples_by_op.setdefault(sample.op, []).append(sample)
    return dict(sorted(samples_by_op.items()))


def _estimate_complexity(sample: Sample) -> tuple[Any, ...]:
    node = sample.model.graph.node[0]
    is_degenerate = any(isinstance(array, np.ndarray) and not array.size for array in sample.arrays.values())
    field_count = len(node.attribute) + len(node.input) + len(node.output)
    return is_degenerate, not sample.dtype, sample.dtype != TensorProto.FLOAT, field_count, sample.model.graph.name


def _iter_onnx_samples() -> Iterator[Sample]:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        if case.model and case.data_sets and len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            node, pairs = case.model.graph.node[0], zip(case.model.graph.input, case.data_sets[0][0], strict=False)
            if "preview" not in node.domain:
                op = f"{node.domain}.{node.op_type}".lstrip(".")
                yield Sample(op, case.model, {info.name: _to_array(data) for info, data in pairs})


def _to_array(data: Any) -> Any:
    if isinstance(data, TensorProto):
        return numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data
