"""The syntax tree. Patterns and expressions share their nodes, as they share their syntax.

The parser leaves names as they were typed. The checker returns a self-contained tree: operator sets are
expanded, keyword inputs are positional, and calls hold the definitions that they call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, dataclass_transform

from onnxgraft.dsl.source import GENERATED_SPAN, Span

INTERNAL_DOMAIN = "onnxgraft"
EXTERNAL_DOMAIN = "local"  # of the function of an external operator, since the default domain cannot have one
ANY_OPERATOR = ("_",)  # the `names` of the pattern `_(x, ...)`
STATISTIC_KINDS = ("absmax", "min", "max", "mean", "mean_square", "clip_low", "clip_high", "gram")  # of `stat`


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def _define_node_class[T](cls: type[T]) -> type[T]:
    """A dataclass that leaves all but `__init__` to `Syntax`: generating the rest would slow every start."""
    cls.__doc__ = cls.__doc__ or cls.__name__
    node_class: Any = dataclass(eq=False, repr=False)(cls)
    node_class.COMPARED = tuple(member.name for member in fields(node_class) if member.compare)
    return cls


@_define_node_class
class Syntax:
    """An immutable syntax node. Equality ignores `span`."""

    COMPARED: ClassVar[tuple[str, ...]]

    span: Span = field(default=GENERATED_SPAN, compare=False, kw_only=True)

    def get_compared_values(self) -> list[Any]:
        return [getattr(self, name) for name in self.COMPARED]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.get_compared_values() == other.get_compared_values()

    def __hash__(self) -> int:
        return hash((type(self), *self.get_compared_values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.get_compared_values()))})"


class Expr(Syntax):
    """A pattern or an expression."""


@_define_node_class
class Name(Expr):
    id: str


@_define_node_class
class Literal(Expr):
    value: int | float | str


@_define_node_class
class Default(Expr):
    """An input skipped by giving a later one by keyword."""


@_define_node_class
class ListOf(Expr):
    items: tuple[Expr, ...]


@_define_node_class
class Splat(Expr):
    items: Expr


@_define_node_class
class Comprehension(Expr):
    """`[item for a, b in xs, ys if condition]`. As a pattern, it binds the lists `xs` and `ys`."""

    item: Expr
    names: tuple[str, ...]
    sources: tuple[Expr, ...]
    condition: Expr | None


@_define_node_class
class Keyword(Syntax):
    name: str
    value: Expr


@_define_node_class
class Op(Expr):
    """A call of one of the operators `names`. `rest` is the name after `**`."""

    names: tuple[str, ...]
    args: tuple[Expr, ...]
    keywords: tuple[Keyword, ...] = ()
    rest: Name | None = None
    optional: bool = False
    any_order: bool = False
    definition: Operator | None = field(default=None, compare=False)


@_define_node_class
class Call(Expr):
    """A call of a sub-pattern, a function or, if the checker gives it no definition, a built-in function."""

    name: str
    args: tuple[Expr, ...]
    definition: Pattern | Function | None = field(default=None, compare=False)


@_define_node_class
class Repeat(Expr):
    """`callee{min_count, max_count}(x, ...)`: a chain of `call`, each the first argument of the next, above `x`."""

    call: Op | Call
    min_count: int
    max_count: int


@_define_node_class
class Const(Expr):
    name: Name


@_define_node_class
class Label(Expr):
    name: Name
    term: Expr


@_define_node_class
class Typed(Expr):
    """`term: dtype[dims]`, where `dtype` is a type, a class of types, `scalar` or a variable."""

    term: Expr
    dtype: Name | None
    dims: ListOf | None


@_define_node_class
class Alternatives(Expr):
    options: tuple[Expr, ...]


@_define_node_class
class Unary(Expr):
    operator: str
    operand: Expr


@_define_node_class
class Binary(Expr):
    operator: str
    left: Expr
    right: Expr


@_define_node_class
class Compare(Expr):
    operators: tuple[str, ...]
    operands: tuple[Expr, ...]


@_define_node_class
class Choose(Expr):
    then: Expr
    condition: Expr
    otherwise: Expr


@_define_node_class
class Index(Expr):
    base: Expr
    index: Expr


@_define_node_class
class Sliced(Expr):
    base: Expr
    start: Expr | None
    stop: Expr | None
    step: Expr | None


@_define_node_class
class Rebuild(Expr):
    """`name with {changes}`."""

    name: Name
    changes: tuple[Keyword, ...]


@_define_node_class
class Block(Expr):
    """`{ let ... where ... return a, b }`, the body of a function or a fold. Several `results` form a list."""

    statements: tuple[Let | Where, ...]
    results: tuple[Expr, ...]


@_define_node_class
class Fold(Expr):
    """`fold a, b in xs, ys from (name = value, ...) body`.

    The first results of `body` are the next values of the `carried` names. Each further one is collected in a list.
    """

    names: tuple[str, ...]
    sources: tuple[Expr, ...]
    carried: tuple[Keyword, ...]
    body: Block


@_define_node_class
class Bind(Syntax):
    """`a, b = term`. The last target may be a Splat. The line `const w: T` is `w = const _: T`."""

    targets: tuple[Name | Splat, ...]
    term: Expr


@_define_node_class
class Declare(Syntax):
    """`name: type`, held as a Typed whose term is the name."""

    typed: Typed


@_define_node_class
class Let(Syntax):
    targets: tuple[Name | Splat, ...]
    value: Expr


@_define_node_class
class Where(Syntax):
    condition: Expr


@_define_node_class
class Hint(Syntax):
    """Advice to the fuzzer, which matching ignores."""

    term: Expr


@_define_node_class
class NonEmpty(Syntax):
    """`nonempty x, w`: the replacement is correct only if these tensors have elements."""

    names: tuple[Name, ...]


Statement = Bind | Declare | Let | Where | Hint | NonEmpty


@_define_node_class
class Replace(Syntax):
    root: Name
    value: Expr


@_define_node_class
class Example(Syntax):
    """A graph in ONNX text on which the rule must, or must not, fire."""

    matches: bool
    text: str


@_define_node_class
class Examples(Syntax):
    """`examples name { ... }`: further examples of the rule `name`."""

    name: str
    examples: tuple[Example, ...]


@_define_node_class
class Import(Syntax):
    pack: str


@_define_node_class
class Rule(Syntax):
    """With no replacements, it is a query."""

    name: str
    statements: tuple[Statement, ...]
    replacements: tuple[Replace, ...] = ()
    examples: tuple[Example, ...] = ()


@_define_node_class
class Case(Syntax):
    term: Expr
    statements: tuple[Statement, ...]


@_define_node_class
class Pattern(Syntax):
    name: str
    parameters: tuple[str, ...]
    cases: tuple[Case, ...]
    is_exported: bool = False


@_define_node_class
class Function(Syntax):
    name: str
    parameters: tuple[str, ...]
    body: Expr
    is_exported: bool = False


@_define_node_class
class OpSet(Syntax):
    name: str
    members: tuple[Name, ...]
    is_exported: bool = False


@_define_node_class
class Operator(Syntax):
    """An operator, defined by its expansion `results` or only by its `result_types`. `name` includes any domain."""

    name: str
    inputs: tuple[str, ...]
    required: int  # the inputs after these are optional
    attributes: tuple[Keyword, ...]
    statements: tuple[Statement, ...]
    results: tuple[Expr, ...]
    result_types: tuple[Typed, ...] = ()  # each with the term `_`
    is_variadic: bool = False  # the last input is a list of any further inputs
    is_external: bool = False
    is_exported: bool = False

    @property
    def is_custom(self) -> bool:
        """Whether its nodes stay in the saved model. Those of an internal operator are expanded."""
        return self.is_external or "." in self.name

    @property
    def op(self) -> str:
        """The `op` of its nodes."""
        return self.name if self.is_custom else f"{INTERNAL_DOMAIN}.{self.name}"


Definition = Pattern | Function | OpSet | Operator
Declaration = Import | Definition | Rule | Examples


def get_children(node: Syntax) -> list[Syntax]:
    """The direct children of `node`, in source order. A call's definition is not among them."""
    groups = (value if type(value) is tuple else (value,) for value in node.get_compared_values())
    return [item for group in groups for item in group if isinstance(item, Syntax)]


def map_children[S: Syntax](node: S, transform: Callable[[Any], Syntax]) -> S:
    """A copy of `node` with `transform` applied to each child expression and keyword value."""

    def map_value(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(map_value, value))
        if isinstance(value, Keyword):
            return map_children(value, transform)
        return transform(value) if isinstance(value, Expr) else value

    return replace(node, **{name: map_value(getattr(node, name)) for name in node.COMPARED})


def walk_tree(node: Syntax, *, into_definitions: bool = False) -> Iterator[Syntax]:
    """Yield `node` and its descendants. With `into_definitions`, each called definition is visited once."""
    stack, entered = [node], set()
    while stack:
        yield (node := stack.pop())
        stack += reversed(get_children(node))
        definition = getattr(node, "definition", None)
        if into_definitions and definition and id(definition) not in entered:
            entered.add(id(definition))
            stack.append(definition)


def get_target_name(target: Name | Splat) -> Name:
    name = target.items if isinstance(target, Splat) else target
    assert isinstance(name, Name)
    return name


def unwrap_term(term: Expr) -> Expr:
    """The pattern `term` without its labels and type annotations."""
    while isinstance(term, Label | Typed):
        term = term.term
    return term


def is_constant_line(line: Syntax) -> bool:
    """Whether `line` is `const w`, which matches a constant instead of a node."""
    return isinstance(line, Bind) and isinstance(unwrap_term(line.term), Const)


def is_consumer_line(line: Syntax) -> bool:
    """Whether `line` is `*ys = [pattern for ...]`, which matches any number of nodes."""
    return isinstance(line, Bind) and isinstance(line.term, Comprehension) and isinstance(line.targets[0], Splat)


def expand_repeat(repeat: Repeat, start: Expr) -> Expr:
    """`repeat` as nested alternatives, shortest chain first, with `start` in place of its first argument."""
    chain = start
    for count in reversed(range(repeat.max_count)):
        chain = replace(repeat.call, args=(chain, *repeat.call.args[1:]))
        if count >= repeat.min_count:
            chain = Alternatives((start, chain), span=repeat.span)
    return chain


def split_conjunction(condition: Expr) -> list[Expr]:
    """The operands of the top-level `and` operators in `condition`."""
    if isinstance(condition, Binary) and condition.operator == "and":
        return [*split_conjunction(condition.left), *split_conjunction(condition.right)]
    return [condition]


def get_subject_names(term: Expr) -> list[str]:
    """The names that the pattern `term` binds to the value that it matches (or, for a splat, the values)."""
    match term:
        case Name(name) | Const(Name(name)):
            return [name]
        case Label(name, inner):
            return [name.id, *get_subject_names(inner)]
        case Typed(inner) | Splat(inner):
            return get_subject_names(inner)
    return []
