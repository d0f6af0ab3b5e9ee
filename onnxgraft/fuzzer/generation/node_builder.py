"""The interface through which an operator family builds one node."""

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.signature import Input
from onnxgraft.engine.semantics import FLOATING, UNSET, unwrap_constant, view
from onnxgraft.fuzzer.generation import tensors
from onnxgraft.fuzzer.generation.solver import Shape, has_fixed_rank
from onnxgraft.fuzzer.generation.variables import Call, Var
from onnxgraft.model.dtypes import DTYPE_CLASSES
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor
from onnxgraft.ops.shapes.operands import get_content

if TYPE_CHECKING:
    from onnxgraft.fuzzer.generation.generator import GraphGenerator


class TypeRequest(NamedTuple):
    dtype: int = 0
    shape: Shape | None = None
    content: Shape | None = None  # the elements of a computed shape tensor
    domain: str = ""


class NodeBuilder:
    """One node under construction. A `key` is an input position or an attribute name."""

    def __init__(
        self, generator: GraphGenerator, call: Call, var: Var, request: TypeRequest, tentative: list[Var]
    ) -> None:
        self._generator, self._var, self._tentative = generator, var, tentative
        self.call, self.op, self.request = call, call.op, request
        self.choices, self.solver, self.names = (
            generator.choices.with_scope(call.key),
            generator.solver,
            generator.instance.names,
        )
        self.inputs: list[Value | None] = [None] * len(call.args)
        self.attrs: dict[str, Any] = {}
        self.assigned: set[int | str] = set()
        self._dtypes: dict[str, int] = {}
        self._present: dict[int | str, bool] = {}
        self._rest = call.rest.root.value if call.rest else UNSET

    def get_var(self, key: int | str) -> Var | None:
        if isinstance(key, int):
            var = self.call.args[key] if key < len(self.call.args) else None
        elif key not in self.call.attrs and self.call.rest and key in self.call.signature.attributes:
            var = Var(f"{self.call.key}.{key}", value=UNSET if self._rest is UNSET else self._rest.get(key))
        else:
            var = self.call.attrs.get(key)
        return var.root if var else None

    def has(self, key: int | str) -> bool:
        """Return whether the node has the input or attribute `key`. It is drawn if the pattern allows both."""
        if key not in self._present:
            self._present[key] = self._decide_presence(key)
        return self._present[key]

    def _decide_presence(self, key: int | str) -> bool:
        var, signature = self.get_var(key), self.call.signature
        if var is None or (self.solver.get_forced_value(var) is None and not (var.const or var.call)):
            return False
        if isinstance(key, int):
            required = key < signature.min_inputs or signature.variadic
        else:
            required = key not in signature.attributes or signature.attributes[key].required
        is_constrained = var.call or var.const or var.terms or var.constraints or var.formula or var.value is not UNSET
        if required or is_constrained or (var.types and not self.call.definition):
            return True
        return not self.choices.draw_boolean(
            f"without {key}", 0.25 if isinstance(key, int) or key in self.call.attrs else 0.5
        )

    def set_presence(self, key: int | str, present: bool = True) -> bool:
        """Set the presence of `key` to `present` if the pattern allows that, and return its presence."""
        var = self.get_var(key)
        if (
            var
            and (present or not (var.call or var.const or var.terms))
            and self.solver.get_forced_value(var) is not None
        ):
            self._present[key] = present
        return self.has(key)

    def get_fixed_setting(self, key: int | str, default: Any = None) -> Any:
        """Return the value of `key` if the pattern fixes it, its default if it is absent, and otherwise None."""
        var = self.get_var(key)
        if not var or not self.has(key):
            return self._get_default(key, default)
        value, checkpoint = self.solver.get_forced_value(var), len(self.solver.bound_vars)
        if value is UNSET and any(isinstance(term.expr, s.ListOf) for term in var.terms):
            value = self.solver.solve_setting(var, ())
            guessed = self.solver.bound_vars[checkpoint:]
            self.solver.unbind(guessed)
            value = UNSET if any(self.solver.get_forced_value(guess) is UNSET for guess in guessed) else value
        return None if value is UNSET else value

    def preview_setting(self, key: int | str, proposal: Any) -> Any:
        """Return the value that `add_setting(key, proposal)` would use, without binding variables."""
        var, checkpoint = self.get_var(key), len(self.solver.bound_vars)
        if var and var.value is not UNSET:
            return self.solver.get_forced_value(var)
        value = self.solver.solve_setting(var, proposal) if var else proposal
        self.solver.unbind(self.solver.bound_vars[checkpoint:])
        return value

    def get_length(self, key: int | str) -> int | None:
        """Return the length that the pattern requires of the list `key`, or None."""
        var, value = self.get_var(key), self.get_fixed_setting(key)
        lists = [term.expr.items for term in (var.terms if var else ()) if isinstance(term.expr, s.ListOf)]
        fixed = [len(items) for items in lists if not any(isinstance(item, s.Splat) for item in items)]
        return len(value) if type(value) is tuple else next(iter(fixed), None)

    def _get_default(self, key: int | str, default: Any) -> Any:
        formal = self.call.signature.attributes.get(key) if isinstance(key, str) else None
        return default if formal is None or formal.default is None else formal.default

    def add_setting(self, key: int | str, proposal: Any, default: Any = None, dtype: int = 0) -> Any:
        """Add the attribute or attribute-like input `key`, as near to `proposal` as the pattern allows.

        Return its value.
        """
        var = self.get_var(key)
        self.assigned.add(key)
        if not var or not self.has(key):
            default = self._get_default(key, default)
            if (
                isinstance(key, str)
                and key in self.call.signature.attributes
                and self.choices.draw_boolean("explicit default", 0.1)
            ):
                self.attrs[key] = default
            return default
        if isinstance(key, int) and (var.call or type(var.value) is Value):
            content = np.ravel(proposal).tolist() if np.asarray(proposal).dtype.kind in "iu" else None
            request = TypeRequest(
                dtype or self.get_input_dtype(key), np.shape(proposal), None if content is None else tuple(content)
            )
            self.inputs[key] = value = self._generator.build_value(var, request)
            self._record_dtype(key, value)
            return (
                unwrap_constant(value)
                if value.const or (value.content is not None and np.ndim(proposal) < 2)
                else proposal
            )
        actual = (
            self.solver.get_forced_value(var) if var.value is not UNSET else self.solver.solve_setting(var, proposal)
        )
        if actual is None or actual is UNSET:
            return self._get_default(key, default)
        if isinstance(key, str):
            is_tensor = dtype and not np.ndim(actual)
            self.attrs[key] = (
                Tensor.from_array(tensors.cast_array([actual], NUMPY_TYPES[dtype])) if is_tensor else actual
            )
            var.value = actual
        else:
            role = "const" if var.const or var.terms or var.constraints or var in self._content_reads else "setting"
            role = "computed" if var.computed else role
            self.inputs[key] = var.value = self._generator.add_constant(
                var, actual, dtype or self.get_input_dtype(key), role
            )
            self.solver.bind_dtype(var, var.value.dtype)
            self.solver.solve_shape(var, get_static_shape(var.value), is_final=True)
        return actual

    @property
    def _content_reads(self) -> set[Var]:
        return self._generator.instance.collector.content_reads

    def _get_formal_input(self, position: int) -> Input:
        return self.call.signature.get_input(position) or Input("", "T", frozenset())

    def get_input_dtype(self, position: int) -> int:
        generator, parameter = self._generator, self._get_formal_input(position).type_parameter
        if parameter not in self._dtypes:
            allowed, formal = (
                generator.get_operand_dtypes(self.call, parameter),
                self._get_formal_input(position).dtypes,
            )
            float_dtype = next((dtype for dtype in self._dtypes.values() if dtype in FLOATING), 0)
            if parameter == get_result_type(self.op)[0] or self.call.definition:
                requested = float_dtype or self.request.dtype if self.call.definition else self.request.dtype
            elif formal and formal <= DTYPE_CLASSES["integer"] and TensorProto.INT64 in formal:
                requested = TensorProto.INT32 if self.choices.draw_boolean("narrow", 0.1) else TensorProto.INT64
            else:
                requested = (
                    0
                    if self.choices.draw_boolean("mixed", 0.6 if "Cast" in self.op else 0.1)
                    else float_dtype or generator.default_dtype
                )
            self._dtypes[parameter] = generator.choose_dtype(self.choices, allowed, requested)
        return self._dtypes[parameter]

    def _record_dtype(self, position: int, value: Value) -> None:
        self._dtypes[self._get_formal_input(position).type_parameter] = value.dtype

    def add_input(
        self, position: int, shape: Iterable[int] | None = None, domain: str = "", content: Shape | None = None
    ) -> Shape:
        """Add the input at `position`, with `shape` if the pattern allows. Return its actual shape."""
        var, requested = self.get_var(position), None if shape is None else tuple(shape)
        self.assigned.add(position)
        if not var or not self.has(position):
            return requested or ()
        self.inputs[position] = value = self._generator.build_value(
            var, TypeRequest(self.get_input_dtype(position), requested, content, domain)
        )
        self._record_dtype(position, value)
        return get_static_shape(value, requested)

    def predict_shape(self, position: int, proposal: Shape | None = None) -> Shape | None:
        """Return the shape of the input at `position` if it is built, otherwise `proposal` adjusted to its type."""
        var, checkpoint = self.get_var(position), len(self.solver.bound_vars)
        if var and type(var.value) is Value:
            return get_static_shape(var.value)
        shape = self.solver.solve_shape(var, proposal) if var else proposal
        self.solver.unbind(self.solver.bound_vars[checkpoint:])
        return shape

    def draw_broadcastable_shape(self, shape: Shape, may_grow: bool = False) -> Shape:
        return self.solver.draw_broadcastable_shape(self.choices, shape, may_grow)

    def get_input_content(self, position: int) -> tuple[Any, ...] | None:
        value = self.inputs[position]
        return get_content(value) if value else None

    def is_built(self, position: int) -> bool:
        return bool((var := self.get_var(position)) and type(var.value) is Value)

    def is_unconstrained(self, position: int) -> bool:
        """Return whether the input at `position` can have any shape."""
        var = self.get_var(position)
        return bool(var and not (var.terms or var.types or var.constraints or self.is_built(position)))

    def has_free_rank(self, position: int) -> bool:
        """Return whether the input at `position` can have any rank."""
        var = self.get_var(position)
        return not var or not (self.is_built(position) or has_fixed_rank(var))

    def has_typed_output(self) -> bool:
        return self.solver.has_shape_constraint(self._var)

    def solve_output_shape(self, proposal: Shape) -> Shape:
        """Replace the requested output shape with `proposal`, adjusted to the output's type, and return it."""
        self.solver.unbind(self._tentative)
        checkpoint = len(self.solver.bound_vars)
        shape = self.solver.solve_shape(self._var, proposal)
        self._tentative[:] = self.solver.bound_vars[checkpoint:]
        return proposal if shape is None else shape

    def sort_by_freedom(self, positions: Iterable[int]) -> list[int]:
        """Sort `positions` with the most constrained input first, since the others can adapt to it."""
        return sorted(positions, key=lambda position: self._estimate_freedom(self.get_var(position)))

    def _estimate_freedom(self, var: Var | None, depth: int = 0) -> int:
        if var is None or var.terms:
            return 6
        if type(var.value) is Value:
            return 0 if var.value.shape else 6
        if var.call and depth < 8:
            return min([3, *(max(1, self._estimate_freedom(arg.root, depth + 1)) for arg in var.call.args if arg)])
        return 5 if var.const else 2 if self.solver.has_shape_constraint(var) else 4

    def bind_node(self, node: Node) -> None:
        """Bind the pattern's variables to the values that the matcher will read from `node`."""
        signature = self._generator.evaluate.context.get_signature(node.op)
        for name, var in self.call.attrs.items():
            var.root.value = view.get_attribute(node, name, signature)
        for position, arg in enumerate(self.call.args):
            if arg and arg.root.value is UNSET:
                arg.root.value = view.get_operand(node, position)
        if self.call.rest and self._rest is UNSET:
            self.call.rest.root.value = view.get_other_attributes(node, self.call.attrs, signature)


def get_static_shape(value: Value, default: Shape | None = None) -> Shape:
    """Return the shape of `value`, with 1 for each data-dependent dimension, or `default` if it is unranked."""
    if value.shape is None:
        return default or ()
    return tuple(size if isinstance(size, int) else 1 for size in value.shape)


@cache
def get_result_type(op: str) -> tuple[str, frozenset[int]]:
    """Return the type parameter of the first output of `op` and its allowed dtypes, which are empty if unknown."""
    signature = OPERATORS.get_published_signature(op)
    result = signature.result if signature else None
    return (result.type_parameter, result.dtypes) if result else ("T", frozenset())
