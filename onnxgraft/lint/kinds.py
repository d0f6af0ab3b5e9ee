"""Static types for the operands of rule expressions.

A type is a union of kinds. It is compatible with a requirement if any of its kinds is, so only an expression that is
wrong on every graph is reported.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import reduce
from typing import NamedTuple

from onnxgraft.dsl.signature import Signature
from onnxgraft.dsl.source import Span


class Kind(Flag):
    NUMBER = auto()
    BOOLEAN = auto()
    STRING = auto()
    DTYPE = auto()
    LIST = auto()
    TENSOR = auto()
    VALUE = auto()  # of the graph; a constant one also evaluates to its contents
    ATTRIBUTES = auto()  # what `**rest` binds
    NONE = auto()


ALL_KINDS = ~Kind(0)
NUMERIC_KINDS = Kind.NUMBER | Kind.BOOLEAN | Kind.TENSOR | Kind.VALUE

_NOUNS = {
    Kind.VALUE: "graph value",
    Kind.NUMBER: "number",
    Kind.STRING: "string",
    Kind.DTYPE: "dtype",
    Kind.LIST: "list",
    Kind.TENSOR: "tensor",
    Kind.BOOLEAN: "Boolean",
    Kind.ATTRIBUTES: "set of attributes",
}


class StringLiteral(NamedTuple):
    text: str
    span: Span


class NameSet(NamedTuple):
    """The strings that are valid somewhere: a `category` of `KnownNames`, or the values of an attribute."""

    category: str
    operators: tuple[str, ...] = ()
    attribute: str = ""


@dataclass(frozen=True)
class Type:
    kinds: Kind
    element: Type | None = None  # of a list; None is any
    items: tuple[Type, ...] | None = None  # of a list whose length is known
    literals: tuple[StringLiteral, ...] = ()  # those that a string may be
    names: NameSet | None = None  # the set that a string belongs to
    producers: tuple[tuple[str, Signature], ...] = ()  # the operators that may produce a graph value, if all are known

    def get_element(self) -> Type:
        """The type of the elements of this list, tensor or constant."""
        element = (self.element or ANY) if Kind.LIST in self.kinds else NEVER
        if self.kinds & (Kind.TENSOR | Kind.VALUE):
            return join_types([element, CONTENTS])
        return element if Kind.LIST in self.kinds else ANY

    def get_leaf(self) -> Type:
        """The type without its lists, since arithmetic and comparisons are elementwise."""
        if Kind.LIST not in self.kinds:
            return self
        others = replace(self, kinds=self.kinds & ~Kind.LIST, element=None, items=None)
        return join_types([others, self.element.get_leaf() if self.element else Type(~Kind.LIST)])

    def describe(self) -> str:
        kind = next((kind for kind in _NOUNS if kind in self.kinds), None)
        if kind is Kind.LIST and self.element and self.element.kinds not in (ALL_KINDS, Kind.NONE, Kind(0)):
            return f"a list of {self.element.describe().removeprefix('a ').partition(' of ')[0]}s"
        return f"a {_NOUNS[kind]}" if kind else "none"


type Variables = dict[str, Type]

ANY, NEVER = Type(ALL_KINDS), Type(Kind(0))  # NEVER is the type of `fail()`, and of the elements of `[]`
NUMBER, BOOLEAN, STRING, DTYPE = Type(Kind.NUMBER), Type(Kind.BOOLEAN), Type(Kind.STRING), Type(Kind.DTYPE)
TENSOR, VALUE, ATTRIBUTES, NONE = Type(Kind.TENSOR), Type(Kind.VALUE), Type(Kind.ATTRIBUTES), Type(Kind.NONE)
NUMBERS = Type(Kind.LIST, NUMBER)
NUMERIC_CONTENTS = Type(Kind.NUMBER | Kind.LIST | Kind.TENSOR, NUMBER)
CONTENTS = Type(NUMERIC_CONTENTS.kinds | Kind.STRING, Type(Kind.NUMBER | Kind.STRING))


def make_list(element: Type) -> Type:
    return Type(Kind.LIST, element)


def make_tuple(items: Iterable[Type]) -> Type:
    items = tuple(items)
    return Type(Kind.LIST, join_types(items), items)


def join_types(types: Iterable[Type]) -> Type:
    return reduce(_join_pair, types, NEVER)


def _join_pair(a: Type, b: Type) -> Type:
    if not a.kinds or a is b:
        return b
    if not b.kinds:
        return a
    lists, strings, values = (
        [member for member in (a, b) if kind in member.kinds] for kind in (Kind.LIST, Kind.STRING, Kind.VALUE)
    )
    rows = [member.items for member in lists if member.items is not None]
    has_one_length = len(rows) == len(lists) and len(set(map(len, rows))) == 1
    has_elements = lists and all(member.element for member in lists)
    has_producers = all(member.producers for member in values)
    return Type(
        a.kinds | b.kinds,
        join_types(member.element or ANY for member in lists) if has_elements else None,
        tuple(map(join_types, zip(*rows, strict=True))) if has_one_length else None,
        tuple(dict.fromkeys(a.literals + b.literals)),
        strings[0].names if len({member.names for member in strings}) == 1 else None,
        tuple(dict(a.producers + b.producers).items()) if has_producers else (),
    )


def is_compatible(actual: Type, expected: Type) -> bool:
    """Whether some operand of the type `actual` also has the type `expected`."""
    shared_kinds = actual.kinds & expected.kinds
    if shared_kinds == Kind.LIST and actual.element and expected.element:
        return is_compatible(actual.element, expected.element)
    return bool(shared_kinds) or not actual.kinds


def allow_dtype_codes(expected: Type) -> Type:
    """`expected` with dtypes and numbers interchangeable, as they are at run time."""
    kinds = expected.kinds | Kind.NUMBER | Kind.DTYPE if expected.kinds & (Kind.NUMBER | Kind.DTYPE) else expected.kinds
    return replace(expected, kinds=kinds, element=expected.element and allow_dtype_codes(expected.element))


class Requirement(NamedTuple):
    type: Type
    description: str
    is_elementwise: bool = False  # nested lists of `type` are valid too


def _require_list(element: Type, description: str) -> Requirement:
    return Requirement(Type(Kind.LIST | Kind.TENSOR | Kind.VALUE, element), description)


NEEDS_ANY = Requirement(ANY, "anything")
NEEDS_VALUE = Requirement(VALUE, "a graph value")
NEEDS_DTYPE = Requirement(DTYPE, "a dtype")
NEEDS_STRING = Requirement(STRING, "a string")
NEEDS_NUMBER = Requirement(Type(Kind.NUMBER | Kind.BOOLEAN | Kind.VALUE), "a number")
NEEDS_CONDITION = NEEDS_NUMBER._replace(description="true or false")
NEEDS_NUMERIC = Requirement(Type(NUMERIC_KINDS), "a number, a list of numbers or a tensor", is_elementwise=True)
NEEDS_OPERAND = NEEDS_NUMERIC._replace(description="a graph value, a number or a list of numbers")
NEEDS_TENSOR = Requirement(Type(NUMERIC_KINDS | Kind.LIST), "a graph value, a tensor, a list or a number")
NEEDS_LIST = _require_list(ANY, "a list")
NEEDS_NUMBERS = _require_list(NEEDS_NUMBER.type, "a list of numbers")
NEEDS_CONDITIONS = _require_list(NEEDS_NUMBER.type, "a list of conditions")
NEEDS_LISTS = _require_list(NEEDS_LIST.type, "a list of lists")
