"""Helpers for ONNX protos and schemas that decoding, inlining and encoding share."""

import gc
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx
from google.protobuf.message import Message

from onnxgraft.model.graph import Node

OPERATOR_FUNCTION_PREFIX = "onnxgraft.operator: "  # before a custom operator's name, in its function's doc string
FUNCTION_IR = 8  # the first IR version with model-local functions
INTERFACE_KEY = "onnxgraft.interface"  # in the metadata of a model whose interface was changed


def get_interface_changes(model: onnx.ModelProto) -> tuple[str, ...]:
    entries = (entry.value for entry in model.metadata_props if entry.key == INTERFACE_KEY)
    return tuple(flag for entry in entries if isinstance(entry, str) for flag in entry.split())


def format_op_name(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def get_domain_and_type(node: Node) -> tuple[str, str]:
    """The inverse of `format_op_name`. Only `node.proto` shows whether the operator type contains a dot."""
    if (proto := node.proto) is not None and node.op == format_op_name(proto.domain, proto.op_type):
        return normalize_domain(proto.domain), proto.op_type
    domain, _, op_type = node.op.rpartition(".")
    return domain, op_type


def get_function_operator(proto: object) -> str:
    """The custom operator whose body the function `proto` holds, or "" for any other function or graph."""
    text = decode_text(proto.doc_string) if isinstance(proto, onnx.FunctionProto) else ""
    prefix = OPERATOR_FUNCTION_PREFIX
    return text.removeprefix(prefix).partition(" ")[0] if text.startswith(prefix) else ""


def normalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def get_opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {normalize_domain(opset.domain): opset.version for opset in proto.opset_import}


@cache
def find_schema(domain: str, op_type: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError, TypeError:  # a TypeError for a version beyond 32 bits
        return None


def iter_nested[M: Message](message: Message, message_type: type[M]) -> Iterator[M]:
    """Yield each message of `message_type` in `message`, at any depth."""
    if isinstance(message, message_type):
        yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from iter_nested(child, message_type)


def decode_text(field: str | bytes) -> str:
    """Protobuf returns a `field` that is not UTF-8 as bytes, and rejects those bytes on assignment."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def copy_fields(source: Message, target: Message, skip: Container[str]) -> None:
    for field, value in source.ListFields():
        if field.name in skip:
            continue
        if isinstance(value, str | bytes):
            setattr(target, field.name, decode_text(value))
        elif isinstance(value, int):
            setattr(target, field.name, value)
        else:
            getattr(target, field.name).MergeFrom(value)


def collect_training_names(model: onnx.ModelProto) -> set[str]:
    """Every value that the training graphs define, read or update."""
    names: set[str] = set()
    for info in model.training_info:
        names.update(entry.key for entry in (*info.initialization_binding, *info.update_binding))
        names.update(entry.value for entry in info.update_binding)
        for graph in iter_nested(info, onnx.GraphProto):
            names.update(value.name for value in (*graph.input, *graph.output))
            names.update(tensor.name for tensor in graph.initializer)
            names.update(name for node in graph.node for name in (*node.input, *node.output))
    return names - {""}


def collect_annotated_names(annotations: Iterable[onnx.TensorAnnotation]) -> set[str]:
    """The values that quantisation annotations describe or refer to."""
    return {
        name
        for annotation in annotations
        for name in (annotation.tensor_name, *(entry.value for entry in annotation.quant_parameter_tensor_names))
    }


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable the garbage collector, which would double the time to build a large graph or syntax tree."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def get_attribute_value(attr: onnx.AttributeProto) -> Any:
    """The value of `attr` in the form that `Node.attrs` uses."""
    value = onnx.helper.get_attribute_value(attr) if attr.type else None
    if isinstance(value, list):
        return tuple(element.decode() if isinstance(element, bytes) else element for element in value)
    return value.decode() if isinstance(value, bytes) else value
