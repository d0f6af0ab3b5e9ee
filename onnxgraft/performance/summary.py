"""Summarises a model from its graph, without reading its weights."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import canonicalize, make_inputs_static
from onnxgraft.equivalence.interface import PortSummary, get_input_specs, get_output_specs
from onnxgraft.model.dtypes import DTYPE_NAMES
from onnxgraft.model.graph import Model
from onnxgraft.model.io.inline import inline_functions
from onnxgraft.model.io.read import count_file_bytes
from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.flops import FlopFormula
from onnxgraft.validators.default_dims import get_default_dims


@dataclass(frozen=True)
class ModelSummary:
    model: str  # the path as given, or "the model"
    producer: str
    ir_version: int
    opsets: dict[str, int]  # by domain
    inputs: list[PortSummary]
    outputs: list[PortSummary]
    overridable_inputs: list[str]  # the initializers that are also inputs; not listed in `inputs`
    nodes: int  # without constants
    operators: dict[str, int]
    parameters: int  # the element count of all constants and initializers
    parameters_by_type: dict[str, int]
    weight_bytes: int
    file_bytes: int | None  # with external data; None for a model in memory
    flops: int
    uncounted_nodes: int  # those that `flops` omits, because their shapes or trip counts are unknown
    dims: dict[str, int]  # the values of the symbolic dimensions for `flops`

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def summarize_model(model: Model, name: str, dims: Mapping[str, int]) -> ModelSummary:
    """Summarise `model`, which is modified. `dims` replace the default dimensions of the FLOP count."""
    input_specs, operators = get_input_specs(model), Counter(node.op for node in model.iter_nodes())
    inputs = [spec.summarize() for spec in input_specs if not spec.overridable]
    tensors, parameter_counts = _collect_tensors(model), Counter[str]()
    for tensor in tensors:
        parameter_counts[DTYPE_NAMES[tensor.dtype]] += tensor.size
    opsets = {domain or "ai.onnx": version for domain, version in model.opsets.items()}

    default_dims = get_default_dims(model)
    static_dims = make_inputs_static(model, {dim: dims.get(dim, value) for dim, value in default_dims.items()}, {})
    inline_functions(model)
    canonicalize(model, Target("portable"))
    flops, uncounted_nodes = FlopFormula(model).evaluate({})
    return ModelSummary(
        model=name,
        producer=f"{model.proto.producer_name} {model.proto.producer_version}".strip(),
        ir_version=model.ir_version,
        opsets=opsets,
        inputs=inputs,
        outputs=[spec.summarize() for spec in get_output_specs(model)],
        overridable_inputs=[spec.name for spec in input_specs if spec.overridable],
        nodes=operators.total(),
        operators=dict(operators.most_common()),
        parameters=parameter_counts.total(),
        parameters_by_type=dict(parameter_counts.most_common()),
        weight_bytes=sum(tensor.raw_byte_count for tensor in tensors),
        file_bytes=count_file_bytes(model),
        flops=flops,
        uncounted_nodes=uncounted_nodes,
        dims=static_dims,
    )


def _collect_tensors(model: Model) -> set[Tensor]:
    """Return the initializers, and the constants that a node consumes or a graph returns."""
    values = [value for node in model.iter_nodes() for value in node.inputs]
    values += [value for graph in model.iter_graphs() for value in graph.outputs]
    defaults = {tensor for graph in model.iter_graphs() for tensor in graph.defaults.values()}
    return defaults | {value.const for value in values if value and value.const}
