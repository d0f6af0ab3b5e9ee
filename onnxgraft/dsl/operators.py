"""Checks operator calls against their signatures."""

from abc import ABC, abstractmethod
from dataclasses import replace

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.signature import Attribute, Input, Signature
from onnxgraft.dsl.source import RuleError
from onnxgraft.errors import format_suggestion
from onnxgraft.model.dtypes import DTYPE_CLASSES

# In a replacement, this pseudo-attribute says how many outputs `let *parts = Op(...)` has.
OUTPUT_COUNT = "outputs"


class Operators(ABC):
    """A registry of operator signatures."""

    @abstractmethod
    def get_published_signature(self, name: str) -> Signature | None: ...

    @abstractmethod
    def list_names(self, similar_name: str) -> list[str]:
        """The operator names to suggest for the misspelt `similar_name`."""

    @abstractmethod
    def is_unknown(self, name: str) -> bool:
        """Whether `name` is missing from a known domain. Operators of other domains are not checked."""

    def get_signature(self, name: str, definition: s.Operator | None) -> Signature | None:
        if definition is None:
            return self.get_published_signature(name)
        inputs = tuple(
            Input(formal, formal, frozenset(), optional=index >= definition.required)
            for index, formal in enumerate(definition.inputs)
        )
        attributes = {attribute.name: Attribute("any") for attribute in definition.attributes}
        output_count = len(definition.results or definition.result_types)
        return Signature(inputs, definition.required, definition.is_variadic, output_count, attributes)


def is_plugin(op: str) -> bool:
    """Whether `op` is a TensorRT plug-in. ONNX Runtime has schemas for a few, but they are not its own operators."""
    return op.endswith("_TRT")


def check_operator_declaration(definition: s.Operator, operators: Operators) -> None:
    """Raise `RuleError` if `definition` has a reserved name, or lacks a body that it needs."""
    domain, span = definition.name.rpartition(".")[0], definition.span
    if domain.partition(".")[0] == s.INTERNAL_DOMAIN or domain in (s.EXTERNAL_DOMAIN, "ai.onnx"):
        raise RuleError(span, f"the domain '{domain}' is reserved; choose another")
    if operators.get_published_signature(definition.name) and not (
        definition.is_external and is_plugin(definition.name)
    ):
        raise RuleError(span, f"'{definition.name}' is built in; choose another name")
    if definition.result_types and not definition.is_custom:
        message = f"'{definition.name}' has only result types; give it a body, a domain or the word 'external'"
        raise RuleError(span, message)
    for typed in definition.result_types:
        if typed.dtype is None or typed.dtype.id in (*DTYPE_CLASSES, "scalar"):
            raise RuleError(typed.span, "a result needs one element type, such as float, or a name that holds one")


def resolve_call(call: s.Op, operators: Operators, is_pattern: bool) -> s.Op:
    """Check `call` against its signatures in `operators`, and make its keyword inputs positional."""
    signatures = {
        name: signature for name in call.names if (signature := operators.get_signature(name, call.definition))
    }
    args, keywords = list(call.args), []
    for keyword in call.keywords:
        position = _find_input_index(keyword, signatures, is_pattern)
        if position is None:
            keywords.append(keyword)
            continue
        args += [s.Default(span=keyword.span)] * (position + 1 - len(args))
        if not isinstance(args[position], s.Default) or any(isinstance(arg, s.Splat) for arg in args):
            raise RuleError(keyword.span, f"the input '{keyword.name}' is already given by position")
        args[position] = keyword.value
    call = replace(call, args=tuple(args), keywords=tuple(keywords))
    if call.any_order and (len(args) < 2 or any(isinstance(arg, s.Splat) for arg in args[:2])):
        raise RuleError(call.span, "braces swap the first two inputs, so they need two")
    for name, signature in signatures.items():
        _check_inputs(call, name, signature)
        _check_attributes(call, name, signature)
    return call


def _find_input_index(keyword: s.Keyword, signatures: dict[str, Signature], is_pattern: bool) -> int | None:
    positions: set[int | None] = set()
    for name, signature in signatures.items():
        formals = [formal.name for formal in signature.inputs]
        if keyword.name in signature.attributes or (keyword.name == OUTPUT_COUNT and not is_pattern):
            positions.add(None)
        elif keyword.name in formals:
            positions.add(formals.index(keyword.name))
        else:
            choices = [*signature.attributes, *formals]
            suggestion = (
                format_suggestion(keyword.name, choices) or f"; it has {', '.join(signature.attributes) or 'none'}"
            )
            span = keyword.span._replace(end=keyword.span.start + len(keyword.name))
            raise RuleError(span, f"{name} has no attribute '{keyword.name}'{suggestion}")
    if len(positions) > 1:
        raise RuleError(keyword.span, f"'{keyword.name}' does not have the same input index in all these operators")
    return next(iter(positions), None)


def _check_inputs(call: s.Op, name: str, signature: Signature) -> None:
    count = sum(not isinstance(arg, s.Splat) for arg in call.args)
    has_too_few = count == len(call.args) and count < signature.min_inputs
    if has_too_few or (count > len(signature.inputs) and not signature.variadic):
        formals = [formal.name + "?" * (index >= signature.min_inputs) for index, formal in enumerate(signature.inputs)]
        formal_list = ", ".join(formals + ["..."] * signature.variadic)
        raise RuleError(call.span, f"{name} takes the inputs ({formal_list}), but is given {count}")
    for arg in call.args if signature.variadic else ():
        if isinstance(arg, s.Comprehension) and isinstance(arg.item, s.Op):
            raise RuleError(arg.span, f"write '*' before this list, to make each item an input of {name}")


def _check_attributes(call: s.Op, name: str, signature: Signature) -> None:
    attribute_values = {keyword.name: keyword.value for keyword in call.keywords}
    for key, attribute in signature.attributes.items():
        if attribute.required and key not in attribute_values and call.rest is None:
            raise RuleError(call.span, f"{name} needs its attribute '{key}'; give it, or '**rest' for the others")
        match attribute_values.get(key):
            case s.Literal(value) as literal if attribute.kind not in ("any", "tensor"):
                if attribute.kind.endswith("s") or isinstance(value, str) != (attribute.kind == "string"):
                    raise RuleError(literal.span, f"'{key}' of {name} is of type {attribute.kind}")
            case s.ListOf() as literal if attribute.kind in ("int", "float", "string"):
                raise RuleError(literal.span, f"'{key}' of {name} is one {attribute.kind}, not a list")
