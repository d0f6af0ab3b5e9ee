"""Operators that have no rule here are typed by the onnx package's own inference."""

from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper, shape_inference

from onnxgraft.model.dims import Dim
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.protos import find_schema
from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.shapes.operands import MAX_CONTENT, get_content, require_static
from onnxgraft.ops.shapes.refine import refine_type

_INFERENCE_ERRORS = (
    onnx.checker.ValidationError,
    shape_inference.InferenceError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


def infer_by_schema(node: Node, opsets: dict[str, int]) -> None:
    schema = _find_node_schema(node, opsets)
    if schema is None:
        for value in node.outputs:
            if value.declared is not None and not value.dtype:
                value.dtype = value.declared.type.tensor_type.elem_type
        return
    if node.list_subgraphs() or any(value and not value.dtype for value in node.inputs):
        return
    names = _assign_dim_names(node)
    symbols = {name: dim for dim, name in names.items()}
    try:
        types = _run_onnx_inference(node, schema, names)
    except _INFERENCE_ERRORS:
        return
    for index, value in enumerate(node.outputs):
        tensor = types.get(f"out{index}", onnx.TypeProto()).tensor_type
        dims = tuple(d.dim_value if d.HasField("dim_value") else symbols.get(d.dim_param) for d in tensor.shape.dim)
        refine_type(value, tensor.elem_type, dims if tensor.HasField("shape") else None)


def is_contradictory(node: Node, opsets: dict[str, int]) -> bool:
    """Whether ONNX's inference rejects `node`, a standard node that is in the form of the model's opset."""
    schema = None if "." in node.op else find_schema("", node.op, opsets.get("", 1))
    if schema is None or node.list_subgraphs() or any(value and not value.dtype for value in node.inputs):
        return False
    try:
        _run_onnx_inference(node, schema, _assign_dim_names(node))
    except _INFERENCE_ERRORS as error:
        return isinstance(error, shape_inference.InferenceError)
    return False


def _assign_dim_names(node: Node) -> dict[Dim, str]:
    dims = (dim for value in node.inputs if value for dim in value.shape or ())
    return {dim: str(index) for index, dim in enumerate(dims)}


def _find_node_schema(node: Node, opsets: dict[str, int]) -> defs.OpSchema | None:
    domain, _, name = node.base_op.rpartition(".")
    newest = opsets.get(domain, 1) if domain else defs.onnx_opset_version()
    return find_schema(domain, name, newest if node.pinned_opset is None else node.pinned_opset)


def _run_onnx_inference(node: Node, schema: defs.OpSchema, names: dict[Dim, str]) -> dict[str, onnx.TypeProto]:
    """Run the schema's inference, with `names` standing for symbolic dimensions."""
    inputs = [f"in{index}" if value else "" for index, value in enumerate(node.inputs)]
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    proto = helper.make_node(schema.name, inputs, outputs, domain=schema.domain)
    for name, attr in node.attrs.items():
        if isinstance(attr, Tensor):
            attr = onnx.TensorProto(data_type=attr.dtype, dims=attr.shape)
        if not isinstance(attr, onnx.AttributeProto):
            attribute_type: Any = schema.attributes[name].type
            attr = helper.make_attribute(name, attr, attr_type=attribute_type.value)
        elif attr.ref_attr_name:  # only the function's caller knows it
            return {}
        proto.attribute.append(attr)
    types, data = {}, {}
    for name, value in zip(inputs, node.inputs, strict=True):
        if value is not None:
            dims = None if value.shape is None else [d if isinstance(d, int) else names[d] for d in value.shape]
            types[name] = helper.make_tensor_type_proto(value.dtype, dims)
            if (tensor := _to_small_proto(value)) is not None:
                data[name] = tensor
    return shape_inference.infer_node_outputs(schema, proto, types, data)


def _to_small_proto(value: Value) -> onnx.TensorProto | None:
    if value.const is not None:
        return numpy_helper.from_array(value.const.to_array()) if value.const.size <= MAX_CONTENT else None
    content = get_content(value)
    if content is None or value.shape is None or not all(isinstance(element, int) for element in content):
        return None
    array = np.array(content, helper.tensor_dtype_to_np_dtype(value.dtype))
    return numpy_helper.from_array(array.reshape(require_static(value.shape)))
