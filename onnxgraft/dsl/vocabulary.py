"""The names that the language gives a meaning: types, constants and built-in functions."""

import math
from typing import NamedTuple

from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPES

CONSTANTS: dict[str, object] = {
    "none": None,
    "true": True,
    "false": False,
    "inf": math.inf,
    "pi": math.pi,
    **DTYPES,
    **{name: tuple(sorted(members)) for name, members in DTYPE_CLASSES.items()},
}
RESERVED = frozenset({*CONSTANTS, "opset", "scalar"})
KEYWORDS = frozenset(
    {
        *("import", "export", "external", "rule", "examples", "pattern", "ops", "fn", "operator"),
        *("case", "let", "where", "hint", "nonempty", "const", "return", "returns", "matches", "misses"),
        *("if", "else", "for", "in", "fold", "from", "with", "and", "or", "not"),
    }
)

COMMUTATIVE = frozenset(
    {"Add", "Mul", "And", "Or", "Xor", "Equal", "Max", "Min", "Sum", "Mean", "BitwiseAnd", "BitwiseOr", "BitwiseXor"}
)


class Builtin(NamedTuple):
    """The declaration of a built-in function. `engine/compiler/functions.py` has its implementation."""

    parameters: str  # `?` marks an optional parameter, and `*` a variadic one
    needs_context: bool = False  # the implementation takes the engine's context as its first argument
    is_nonlocal: bool = False  # its result can change although no matched node does, so failures are not cached
    allocates: bool = False  # its result can be far larger than its arguments, and counts against the step limit
    is_special_form: bool = False  # it gets its arguments unevaluated; the expression compiler implements it
    can_be_redefined: bool = False  # packs that define the name predate it, and keep their own meaning


FUNCTIONS = {
    # Values in the graph
    "shape": Builtin("x"),
    "rank": Builtin("x"),
    "dtype": Builtin("x"),
    "size": Builtin("x"),
    "value": Builtin("x"),
    "item": Builtin("x"),
    "least": Builtin("x", needs_context=True, is_nonlocal=True),
    "greatest": Builtin("x", needs_context=True, is_nonlocal=True),
    "stat": Builtin("x kind axis?", needs_context=True, is_nonlocal=True, can_be_redefined=True),
    "round_compensated": Builtin("weights axis gram bits block_length", can_be_redefined=True),
    "may_be_nan": Builtin("x", needs_context=True, is_nonlocal=True, can_be_redefined=True),
    "may_be_divisor": Builtin("x", is_nonlocal=True, can_be_redefined=True),
    "nan_implies": Builtin("x rows", needs_context=True, is_nonlocal=True, can_be_redefined=True),
    "inf_implies": Builtin("x rows", needs_context=True, is_nonlocal=True, can_be_redefined=True),
    "greatest_in_future": Builtin("mask rows offset", needs_context=True, is_nonlocal=True, can_be_redefined=True),
    "has_interface": Builtin("flag", needs_context=True, can_be_redefined=True),
    "is_const": Builtin("x"),
    "is_static": Builtin("x", is_nonlocal=True),
    "is_output": Builtin("x", is_nonlocal=True),
    "has": Builtin("name", is_special_form=True),
    "op": Builtin("x"),
    "attr": Builtin("x name", needs_context=True),
    "uses": Builtin("x", is_nonlocal=True),
    "consumers": Builtin("x", is_nonlocal=True),
    "readers": Builtin("x", is_nonlocal=True),
    "operands": Builtin("x", is_nonlocal=True),
    "leads_to": Builtin("x operators through", is_nonlocal=True),
    "comes_from": Builtin("x operators through", is_nonlocal=True),
    "supports": Builtin("operator dtype?", needs_context=True),
    "limit": Builtin("name operator?", needs_context=True),
    # Dimensions
    "is_fixed": Builtin("dims"),
    "from_inputs": Builtin("dims", needs_context=True),
    "provably": Builtin("condition", is_special_form=True),
    "broadcast": Builtin("shape *shapes"),
    "is_nonzero": Builtin("size", needs_context=True),
    "reshape_target": Builtin("source result", needs_context=True),
    "inserted_axes": Builtin("source result"),
    "perm_before_reshape": Builtin("source result perm"),
    "einsum_labels": Builtin("equation ranks"),
    "fail": Builtin("reason", can_be_redefined=True),
    # Types
    "lowest": Builtin("dtype"),
    "highest": Builtin("dtype"),
    "tiny": Builtin("dtype"),
    "epsilon": Builtin("dtype"),
    "bits": Builtin("dtype"),
    "lossless": Builtin("source result"),
    "tensor": Builtin("values dtype shape?", allocates=True),
    # Lists
    "len": Builtin("list"),
    "range": Builtin("a b? step?", allocates=True),
    "all": Builtin("list"),
    "any": Builtin("list"),
    "sum": Builtin("list"),
    "prod": Builtin("list"),
    "min": Builtin("a *more"),
    "max": Builtin("a *more"),
    "sorted": Builtin("list"),
    "argsort": Builtin("list"),
    "flatten": Builtin("lists"),
    "index": Builtin("list item"),
    "take": Builtin("tensor indices axis", allocates=True),
    # Numbers
    "abs": Builtin("x"),
    "sqrt": Builtin("x"),
    "exp": Builtin("x"),
    "log": Builtin("x"),
    "pow": Builtin("x y"),
    "floor": Builtin("x"),
    "ceil": Builtin("x"),
    "int": Builtin("x"),
    "float": Builtin("x"),
    "is_finite": Builtin("x"),
}
