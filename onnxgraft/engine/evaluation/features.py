"""The features of a node on which a device's support may depend: attributes, ranks and kinds of operands."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from onnxgraft.catalogue.forms import FeatureValue, format_form, is_matching_form
from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.catalogue.targets import Target
from onnxgraft.engine.evaluation.values import Axis
from onnxgraft.engine.evaluation.view import UNKNOWN, get_attribute
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPE_NAMES
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.traits import parse_einsum_labels
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

_MAX_SUMMARIZED_ELEMENTS = 4096  # a larger constant is a weight, and is not read
_IGNORED_ATTRIBUTES = ("to", "dtype", "output_dtype", "seed", "epsilon")  # the first three give "output.dtype"
_FIRST_LABEL = ord("a")


def get_features(node: Node, folded: Container[Node | None] = ()) -> dict[str, FeatureValue]:
    """Return the known features of `node`, the most likely causes of a rejection first.

    The results of the `folded` nodes count as constants.
    """
    signature = OPERATORS.get_published_signature(node.base_op)
    if signature is None:
        return {}
    features: dict[str, FeatureValue | None] = {}
    for name in (name for name in signature.attributes if name not in _IGNORED_ATTRIBUTES):
        features[name] = _summarize_attribute(node, name, get_attribute(node, name, signature))
    inputs = {
        formal.name: node.inputs[index] if index < len(node.inputs) else None
        for index, formal in enumerate(signature.inputs)
    }
    for name, value in inputs.items():
        is_constant = value and (value.const or value.producer in folded)
        features[name] = "constant" if is_constant else "variable" if value else "absent"
    features["output_count"] = sum(bool(value.name or value.used) for value in node.outputs[1:]) + 1
    if signature.variadic:
        features["input_count"] = len(node.inputs)
    shapes = [value.shape for value in (*node.inputs, *node.outputs) if value and value.shape is not None]
    features["has_empty_tensor"] = int(any(0 in shape for shape in shapes))
    for name, value in inputs.items():
        if value:
            features.update(_iter_operand_features(name, value))
    features["output.dtype"] = DTYPE_NAMES.get(node.outputs[0].dtype) if node.outputs else None
    if node.outputs and (shape := node.outputs[0].shape) is not None:
        features["output.rank"] = len(shape)
        if node.base_op == "Resize" and node.inputs[0] and node.inputs[0].shape is not None:
            features["resizes_batch_or_channels"] = int(shape[:2] != node.inputs[0].shape[:2])
    return {name: value for name, value in features.items() if value is not None}


def describe_unsupported_form(target: Target, node: Node, folded: Container[Node | None] = ()) -> str:
    """Return the features for which `target` rejects `node`, or "" if none of its `unsupported_forms` matches."""
    if forms := target.unsupported_forms.get(node.base_op):
        features = get_features(node, folded)
        return next((format_form(form, features) for form in forms if is_matching_form(form, features)), "")
    return ""


def _iter_operand_features(name: str, value: Value) -> Iterator[tuple[str, FeatureValue | None]]:
    if value.shape is not None:
        yield f"{name}.rank", len(value.shape)
    yield f"{name}.dtype", DTYPE_NAMES.get(value.dtype)
    if value.const and value.dtype in DTYPE_CLASSES["integer"] and value.const.size <= _MAX_SUMMARIZED_ELEMENTS:
        yield f"{name}.has_negative", int((value.const.to_array() < 0).any())


def _summarize_attribute(node: Node, name: str, value: Any) -> FeatureValue | None:
    if value is None:
        return "absent"
    if isinstance(value, Axis):
        return "last" if value == value.rank - 1 else "first" if value == 0 else "inner"
    if name == "equation":
        return _normalize_equation(node, value)
    if isinstance(value, str | int | float):
        return value
    return _summarize_list(value) if value is not UNKNOWN and type(value) is tuple else None


def _summarize_list(elements: Sequence[Any]) -> str:
    if all(isinstance(element, str) for element in elements):
        return " ".join(dict.fromkeys(elements))
    if not all(isinstance(element, int | float) for element in elements):
        return "other"
    distinct = set(elements)
    return "zeros" if distinct == {0} else "ones" if distinct == {1} else "negative" if min(distinct) < 0 else "other"


def _normalize_equation(node: Node, equation: str) -> str | None:
    """Return `equation` with an explicit result, no ellipsis, and its labels renamed in order of appearance."""
    try:
        terms = parse_einsum_labels(equation, [len(value.shape) for value in node.inputs])  # type: ignore[union-attr,arg-type]
    except EVALUATION_ERRORS:
        return None
    labels = list(dict.fromkeys(label for term in terms for label in term))
    *operands, result = ("".join(chr(_FIRST_LABEL + labels.index(label)) for label in term) for term in terms)
    return f"{','.join(operands)}->{result}"
