"""The parameter and result types of the built-in functions that `dsl/vocabulary.py` declares."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxgraft.lint import kinds as k
from onnxgraft.lint.kinds import Kind, NameSet, Requirement, Type


class FunctionType(NamedTuple):
    parameters: tuple[Requirement, ...]  # the last one repeats
    result: Type | Callable[[Sequence[Type]], Type]


def infer_elementwise(operands: Sequence[Type]) -> Type:
    """The result of arithmetic on `operands`."""
    all_kinds = k.join_types(operands).kinds
    if any(operand.kinds == Kind.LIST for operand in operands):
        is_flat = all(operand.element == k.NUMBER for operand in operands if operand.kinds != Kind.NUMBER)
        return k.NUMBERS if is_flat else Type(Kind.LIST | Kind.TENSOR, k.NUMERIC_CONTENTS)
    return k.NUMERIC_CONTENTS if all_kinds & (Kind.LIST | Kind.TENSOR | Kind.VALUE) else k.NUMBER


def _infer_reduction(operands: Sequence[Type]) -> Type:
    if len(operands) > 1:
        return infer_elementwise(operands)
    return infer_elementwise([operands[0].get_element()]) if Kind.LIST in operands[0].kinds else k.NUMBER


def _infer_contents(operands: Sequence[Type]) -> Type:
    return k.join_types([operands[0], k.CONTENTS]) if operands[0].kinds != Kind.VALUE else k.CONTENTS


def _require_name(category: str, description: str) -> Requirement:
    return Requirement(Type(Kind.STRING, names=NameSet(category)), description)


def _declare_functions(
    names: str, *parameters: Requirement, result: Type | Callable[[Sequence[Type]], Type]
) -> FunctionTypes:
    return dict.fromkeys(names.split(), FunctionType(parameters, result))


type FunctionTypes = dict[str, FunctionType]

_OPERATOR = _require_name("operator", "an operator's name")
_OPERATORS = Requirement(k.make_list(_OPERATOR.type), "a list of operator names")
_SHOWN_OPERATOR = Type(Kind.STRING, names=NameSet("shown operator"))  # an internal operator has no domain
_OPTIONAL_NUMBERS = k.join_types([k.NUMBERS, k.NONE])
_VALUE, _NUMBER, _NUMBERS, _DTYPE = k.NEEDS_VALUE, k.NEEDS_NUMBER, k.NEEDS_NUMBERS, k.NEEDS_DTYPE
_ELEMENTS = Requirement(Type(k.NUMERIC_KINDS | Kind.STRING), k.NEEDS_NUMERIC.description, is_elementwise=True)
_OPTIONAL_AXIS = Requirement(k.join_types([_NUMBER.type, k.NONE]), "a number")
_OPTIONAL_SHAPE = Requirement(k.join_types([_NUMBERS.type, k.NONE]), _NUMBERS.description)

FUNCTION_TYPES: FunctionTypes = {
    **_declare_functions("shape", k.NEEDS_TENSOR, result=k.NUMBERS),
    **_declare_functions("rank size", k.NEEDS_TENSOR, result=k.NUMBER),
    **_declare_functions("dtype", _VALUE, result=k.DTYPE),
    **_declare_functions("value", k.NEEDS_ANY, result=_infer_contents),
    **_declare_functions(
        "item", k.NEEDS_TENSOR, result=lambda operands: k.join_types([k.NUMBER, operands[0].get_element()])
    ),
    **_declare_functions("least greatest uses", _VALUE, result=k.NUMBER),
    **_declare_functions(
        "may_be_nan may_be_divisor is_static is_output nan_implies inf_implies", _VALUE, result=k.BOOLEAN
    ),
    **_declare_functions(
        "stat", _VALUE, _require_name("statistic", "a statistic's name"), _OPTIONAL_AXIS, result=k.NUMERIC_CONTENTS
    ),
    **_declare_functions(
        "round_compensated", _VALUE, _NUMBER, k.NEEDS_NUMERIC, _NUMBER, result=k.make_tuple([k.VALUE] * 2)
    ),
    **_declare_functions("greatest_in_future", _VALUE, _NUMBER, result=k.NUMBER),
    **_declare_functions("has_interface", _require_name("interface", "a capability's flag"), result=k.BOOLEAN),
    **_declare_functions("is_const has is_fixed", k.NEEDS_ANY, result=k.BOOLEAN),
    **_declare_functions("op", _VALUE, result=k.join_types([_SHOWN_OPERATOR, k.NONE])),
    **_declare_functions("attr", _VALUE, k.NEEDS_STRING, result=k.ANY),  # the checker knows more from the producer
    **_declare_functions("consumers", _VALUE, result=k.make_list(_SHOWN_OPERATOR)),
    **_declare_functions("readers operands", _VALUE, result=k.make_list(k.VALUE)),
    **_declare_functions("leads_to comes_from", _VALUE, _OPERATORS, result=k.BOOLEAN),
    **_declare_functions("supports", _OPERATOR, _DTYPE, result=k.BOOLEAN),
    **_declare_functions("limit", _require_name("limit", "a limit's name"), _OPERATOR, result=k.NUMBER),
    **_declare_functions("from_inputs is_finite", k.NEEDS_NUMERIC, result=k.BOOLEAN),
    **_declare_functions("provably", k.NEEDS_CONDITION, result=k.BOOLEAN),
    **_declare_functions("broadcast argsort", _NUMBERS, result=k.NUMBERS),
    **_declare_functions("is_nonzero", _NUMBER, result=k.BOOLEAN),
    **_declare_functions("reshape_target inserted_axes perm_before_reshape", _NUMBERS, result=_OPTIONAL_NUMBERS),
    **_declare_functions("einsum_labels", k.NEEDS_STRING, _NUMBERS, result=k.make_list(k.NUMBERS)),
    **_declare_functions("fail", k.NEEDS_STRING, result=k.NEVER),
    **_declare_functions("lowest highest tiny epsilon bits", _DTYPE, result=k.NUMBER),
    **_declare_functions("lossless", _DTYPE, result=k.BOOLEAN),
    **_declare_functions("tensor", _ELEMENTS, _DTYPE, _OPTIONAL_SHAPE, result=k.VALUE),
    **_declare_functions("len", k.NEEDS_LIST, result=k.NUMBER),
    **_declare_functions("range", _NUMBER, result=k.NUMBERS),
    **_declare_functions("all any", k.NEEDS_CONDITIONS, result=k.BOOLEAN),
    **_declare_functions("sum prod min max", k.NEEDS_NUMERIC, result=_infer_reduction),
    **_declare_functions("sorted", k.NEEDS_LIST, result=lambda operands: k.make_list(operands[0].get_element())),
    **_declare_functions(
        "flatten", k.NEEDS_LISTS, result=lambda operands: k.make_list(operands[0].get_element().get_element())
    ),
    **_declare_functions("index", k.NEEDS_LIST, k.NEEDS_ANY, result=k.NUMBER),
    **_declare_functions("take", k.NEEDS_LIST, k.NEEDS_NUMERIC, _NUMBER, result=k.ANY),
    **_declare_functions("abs sqrt exp log pow floor ceil int float", k.NEEDS_NUMERIC, result=infer_elementwise),
}
