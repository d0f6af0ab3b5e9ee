"""Cached queries on the `onnx.defs` schemas of the standard operators."""

from functools import cache
from typing import Any

from onnx import TensorProto, defs

from onnxgraft.model.protos import find_schema, get_attribute_value

NEWEST_OPSET = defs.onnx_opset_version()
OLDEST_OPSET = 7  # before it, broadcasting and in-place hints were attributes


@cache
def get_schema(op: str, opset: int) -> defs.OpSchema | None:
    return find_schema("", op, min(opset, NEWEST_OPSET))


@cache
def get_attribute_defaults(op: str, opset: int) -> dict[str, Any]:
    """Every attribute of `op` at `opset` with its default, or with None if it has none."""
    op_schema = get_schema(op, opset)
    return (
        {name: get_attribute_value(attr.default_value) for name, attr in op_schema.attributes.items()}
        if op_schema
        else {}
    )


@cache
def has_definition(op: str, opset: int) -> bool:
    """Whether the standard defines `op` at `opset` as a function of other operators."""
    op_schema: Any = get_schema(op, opset)
    return bool(op_schema and (op_schema.has_function or op_schema.has_context_dependent_function))


@cache
def is_valid_call(
    op: str, opset: int, attrs: tuple[str, ...], inputs: tuple[int | None, ...], outputs: tuple[int, ...]
) -> bool:
    """Whether the schema allows `attrs`, and the dtypes `inputs` and `outputs` (0 if unknown, None if omitted)."""
    op_schema = get_schema(op, opset)
    if op_schema is None or op_schema.deprecated:
        return False
    required = {name for name, attr in op_schema.attributes.items() if attr.required}
    if not required <= set(attrs) <= op_schema.attributes.keys():
        return False
    if not op_schema.min_input <= len(inputs) <= op_schema.max_input or len(outputs) > op_schema.max_output:
        return False
    bound: dict[str, int] = {}
    for formals, dtypes in ((op_schema.inputs, inputs), (op_schema.outputs, outputs)):
        for index, dtype in enumerate(dtypes):
            formal = formals[min(index, len(formals) - 1)]
            if dtype is None and formal.option == defs.OpSchema.FormalParameterOption.Single:
                return False
            if dtype and _format_tensor_type(dtype) not in formal.types:
                return False
            if dtype and formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
                return False
    return True


def supports_dtype(op: str, opset: int, dtype: int) -> bool:
    """Whether `op` exists at `opset` and allows `dtype` (0 if unknown) for its first input."""
    op_schema = get_schema(op, opset)
    if op_schema is None or op_schema.deprecated:
        return False
    return not dtype or not op_schema.inputs or _format_tensor_type(dtype) in op_schema.inputs[0].types


def _format_tensor_type(dtype: int) -> str:
    return f"tensor({TensorProto.DataType.Name(dtype).lower()})" if dtype in TensorProto.DataType.values() else ""
