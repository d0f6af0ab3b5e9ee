"""Operator signatures, read from the schemas of ONNX and, for its own operators, ONNX Runtime."""

from functools import cache
from typing import Any

import onnx

from onnxgraft.dsl.operators import Operators
from onnxgraft.dsl.signature import Attribute, Input, Signature
from onnxgraft.dsl.syntax import ANY_OPERATOR
from onnxgraft.model.dtypes import DTYPES
from onnxgraft.model.protos import get_attribute_value

_ONNX_DOMAINS = ("", "ai.onnx.ml")
_RUNTIME_DOMAIN = "com.microsoft"


class PublishedOperators(Operators):
    def __init__(self) -> None:
        # Saved with the parsed packs, so that a run need not import onnxruntime for its schemas.
        self.signature_cache: dict[str, Signature | None] = {}

    def get_published_signature(self, name: str) -> Signature | None:
        if name not in self.signature_cache:
            domain, _, op = name.rpartition(".")
            schema = None
            if onnx.defs.has(op, domain):
                schema = onnx.defs.get_schema(op, domain)
            elif domain in ("", _RUNTIME_DOMAIN) and name not in ANY_OPERATOR:
                schema = _load_runtime_schemas().get(name)
            self.signature_cache[name] = _build_signature(schema) if schema else None
        return self.signature_cache[name]

    def list_names(self, similar_name: str) -> list[str]:
        standard = map(_get_qualified_name, onnx.defs.get_all_schemas())
        return [*standard, *(_load_runtime_schemas() if "." in similar_name else ())]

    def is_unknown(self, name: str) -> bool:
        return (
            name.rpartition(".")[0] in (*_ONNX_DOMAINS, _RUNTIME_DOMAIN) and self.get_published_signature(name) is None
        )


OPERATORS = PublishedOperators()


@cache
def _load_runtime_schemas() -> dict[str, Any]:
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    return {
        _get_qualified_name(schema): schema
        for schema in get_all_operator_schema()
        if schema.domain in ("", _RUNTIME_DOMAIN)
    }


def _get_qualified_name(schema: Any) -> str:
    return f"{schema.domain}.{schema.name}".lstrip(".")


def _build_signature(schema: Any) -> Signature:
    allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}

    def describe_formal(formal: Any) -> Input:
        parameter = getattr(formal, "type_str", None) or formal.typeStr
        names = (text.removeprefix("tensor(").removesuffix(")") for text in allowed.get(parameter, [parameter]))
        dtypes = frozenset(DTYPES[name] for name in names if name in DTYPES)
        return Input(formal.name, parameter, dtypes, optional=formal.option.name == "Optional")

    inputs, result = tuple(map(describe_formal, schema.inputs)), next(map(describe_formal, schema.outputs), None)
    attributes = {name: _build_attribute(attribute) for name, attribute in sorted(schema.attributes.items())}
    return Signature(inputs, schema.min_input, schema.max_input > len(inputs), schema.max_output, attributes, result)


def _build_attribute(attribute: Any) -> Attribute:
    default = get_attribute_value(onnx.AttributeProto.FromString(attribute._default_value))
    return Attribute(onnx.AttributeProto.AttributeType.Name(int(attribute.type)).lower(), default, attribute.required)
