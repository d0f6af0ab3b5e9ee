"""Converts a rule's `matches` and `misses` examples into seeds for generation."""

import numpy as np
import onnx

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.former_names import rename_internal_nodes
from onnxgraft.dsl.source import RuleError
from onnxgraft.engine import Context, canonicalize
from onnxgraft.errors import InputError
from onnxgraft.fuzzer.generation import tensors
from onnxgraft.fuzzer.generation.graph import GeneratedGraph, Leaf
from onnxgraft.fuzzer.generation.model_builder import GeneratedModel, InputSpec, get_symbolic_dims
from onnxgraft.fuzzer.generation.settings import RuleSettings
from onnxgraft.fuzzer.generation.variables import ExampleMatch
from onnxgraft.fuzzer.rule_runner import RewriteAttempt
from onnxgraft.fuzzer.rule_under_test import RuleUnderTest
from onnxgraft.model.dims import Sym, substitute_symbols
from onnxgraft.model.graph import Value
from onnxgraft.model.io.decode import decode_model
from onnxgraft.model.io.text import parse_text
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor

_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterND", "ScatterElements", "EmbedLayerNormalization")


def parse_example(example: s.Example, tested_rule: RuleUnderTest) -> GeneratedModel:
    """Parse the graph of the `matches` or `misses` line `example`."""
    imports = f'"": {tested_rule.runtime.opset}, "com.microsoft": 1, "{s.INTERNAL_DOMAIN}": 1'
    domains = {name.rpartition(".")[0] for name in tested_rule.operators} - {"", "com.microsoft"}
    imports += "".join(f', "{domain}": 1' for domain in sorted(domains))
    header = "" if example.text.lstrip().startswith("<") else f"<ir_version: 10, opset_import: [{imports}]> example "
    try:
        model = parse_text(f"{header}{example.text}".encode())
        rename_internal_nodes(model.graph, tested_rule.operators)
        decode_model(model)
    except InputError as error:
        raise RuleError(example.span, f"this example is {error}") from None
    unused_dims = (dim for dim in (3, 2, 5, 4, 7, 6, *range(9, 999)) if dim not in _get_static_dims(model))
    dim_values: dict[str, int] = {}
    defaults = {entry.name: onnx.numpy_helper.to_array(entry) for entry in model.graph.initializer}
    indices = {name for node in model.graph.node if node.op_type in _INDEXING for name in node.input[:2]}
    inputs = []
    for info in model.graph.input:
        tensor = info.type.tensor_type
        if not tensor.elem_type:
            raise RuleError(example.span, f"the input '{info.name}' of this example is no tensor")
        dims = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param or "?" for dim in tensor.shape.dim)
        shape = [
            dim if isinstance(dim, int) else dim_values.get(dim) or dim_values.setdefault(dim, next(unused_dims))
            for dim in dims
        ]
        numpy_dtype = NUMPY_TYPES[tensor.elem_type]
        domain = "index" if info.name in indices and numpy_dtype.kind == "i" else ""
        array = defaults.get(
            info.name, tensors.generate_array(np.random.default_rng(0), numpy_dtype, shape, "positive", domain)
        )
        is_addend = all(node.op_type == "Add" for node in model.graph.node if info.name in node.input)
        may_be_mask = is_addend and any(node.op_type == "Softmax" for node in model.graph.node)
        inputs.append(InputSpec(info.name, array, dims, info.name not in defaults, domain, may_be_mask))
    return GeneratedModel(model, inputs, RuleSettings(tested_rule.capability.defaults))


def _get_static_dims(model: onnx.ModelProto) -> set[int]:
    return {dim.dim_value for info in model.graph.input for dim in info.type.tensor_type.shape.dim}


def extract_graph(example: GeneratedModel, context: Context) -> GeneratedGraph | None:
    """Return the graph of `example` for mutation, or None if it has subgraphs, functions or version-pinned nodes."""
    model = decode_model(example.model)
    if model.functions or any(node.list_subgraphs() for node in model.iter_nodes()):
        return None
    canonicalize(model, context.target, context.internal_operators)
    graph = GeneratedGraph(model.graph.sort(), {}, list(model.graph.outputs), example.settings.parameters)
    for value, spec in zip(model.graph.inputs, example.inputs, strict=False):
        value.const, value.shape = Tensor.from_array(spec.array), spec.array.shape
        graph.leaves[value] = Leaf("data" if spec.is_free else "setting", spec.domain)
    for source in (*(value for node in graph.nodes for value in node.inputs), *graph.outputs):
        if source and source.const:
            graph.leaves.setdefault(source, Leaf("const"))
    return None if any(node.is_pinned for node in graph.nodes) else graph


def get_example_match(example: GeneratedModel, attempt: RewriteAttempt) -> ExampleMatch:
    dim_values, example_match = (
        get_symbolic_dims(example.inputs),
        ExampleMatch(choices=frozenset(choice for choice, op in attempt.branches if not op)),
    )
    for name, bound in attempt.bindings.items():
        aspect, item = ("shape", bound.shape) if type(bound) is Value else ("value", bound)
        items = item if type(item) is tuple else (item,)
        if all(type(entry) in (int, Sym) for entry in items) and None not in (
            static_items := [substitute_symbols(entry, dim_values) for entry in items]
        ):
            example_match.aspects[name] = aspect, tuple(static_items) if type(item) is tuple else static_items[0]
    return example_match
