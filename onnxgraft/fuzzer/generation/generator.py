"""Generates a typed graph from a pattern instance.

Requests for a dtype and shape propagate from outputs to inputs, and built values propagate back. Each operator family
turns an output request into input requests, then draws attributes that are valid for the inputs it received.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxgraft.dsl import syntax as s
from onnxgraft.engine.semantics import UNSET, Builder, compare_operands, unwrap_constant
from onnxgraft.fuzzer.generation import tensors
from onnxgraft.fuzzer.generation.choices import ChoiceSource, InvalidChoicesError
from onnxgraft.fuzzer.generation.graph import GeneratedGraph, Leaf
from onnxgraft.fuzzer.generation.node_builder import NodeBuilder, TypeRequest, get_result_type, get_static_shape
from onnxgraft.fuzzer.generation.pattern_instance import PatternInstance
from onnxgraft.fuzzer.generation.solver import ConstraintSolver, is_scalar
from onnxgraft.fuzzer.generation.variables import Call, Evaluator, Var
from onnxgraft.model.graph import Value
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

T = TensorProto
DTYPES = {T.FLOAT: 50, T.FLOAT16: 10, T.DOUBLE: 6, T.INT64: 10, T.INT32: 8, T.UINT8: 3, T.INT8: 3, T.BOOL: 3}
DTYPES |= {T.INT16: 1, T.UINT16: 1, T.UINT32: 1, T.UINT64: 1, T.BFLOAT16: 1}
_ALL_DTYPES = frozenset(DTYPES)


class GraphGenerator:
    def __init__(
        self,
        instance: PatternInstance,
        choices: ChoiceSource,
        evaluate: Evaluator,
        family: Callable[[NodeBuilder], None],
    ) -> None:
        self.instance, self.choices, self.evaluate, self._family = instance, choices, evaluate, family
        self.solver = ConstraintSolver(choices, evaluate, instance.tested_rule.literal_dims)
        self.default_dtype: int = choices.with_scope("global").choose_weighted("dtype", DTYPES)
        self.graph = GeneratedGraph()
        self._in_progress: set[Call] = set()

    def generate_graph(self) -> GeneratedGraph:
        instance, graph = self.instance, self.graph
        self._set_parameters()
        consumed = {arg.root for call in instance.calls for arg in call.args if arg}
        for call in reversed(instance.calls):
            if not consumed & {output.root for output in call.outputs}:
                self.build_value(call.outputs[0].root, TypeRequest())
        roots = {instance.names[line.root.id] for line in instance.tested_rule.rule.replacements}
        roots |= {item.root for root in roots for item in root.items or ()}
        for call in instance.calls:
            outputs = [output.root for output in call.outputs]
            is_used = any(var in consumed or var in roots for var in outputs)
            for var in outputs:
                choices = self.choices.with_scope(var.key)
                if var in roots:
                    is_exported = choices.draw_boolean("exported", 0.7) or var not in consumed
                else:  # a further output that is used keeps its node alive, which may prevent the rewrite
                    is_exported = var not in consumed and (not is_used or choices.draw_boolean("exported", 0.4))
                if is_exported and type(var.value) is Value and var.value not in graph.outputs:
                    graph.outputs.append(var.value)
        return graph

    def needs_another_pass(self) -> bool:
        """Return whether an expression had unbound variables and a constraint is now violated."""
        if not self.evaluate.has_unbound_names:
            return False
        pairs = [
            (var, self.evaluate(term))
            for var in self.instance.vars
            if not var.merged
            for term in var.terms
            if not isinstance(term.expr, s.ListOf | s.Literal)
        ]
        comparisons = [(var.value, "==", expected) for var, expected in pairs]
        comparisons += [(self.evaluate(a), op, self.evaluate(b)) for a, op, b in self.instance.collector.comparisons]
        return bool(self.graph.mismatch_count) or not all(_may_hold(*comparison) for comparison in comparisons)

    def _set_parameters(self) -> None:
        """Draw the capability's parameters.

        Size thresholds are usually lowered, so that a rule for large tensors fires on small ones. A lossy
        capability's bound may depend on its parameters, so there only those called `min_*` count as thresholds.
        """
        capability = self.instance.tested_rule.capability
        for name, (default, _) in capability.parameters.items():
            var, choices = self.instance.names[name], self.choices.with_scope(name)
            is_threshold = (
                type(default) is int and default > 8 and (capability.numerics != "lossy" or name.startswith("min_"))
            )
            value = (
                choices.choose("value", (2, 4, 3, 8, 16, 64))
                if is_threshold and not choices.draw_boolean("default", 0.2)
                else default
            )
            hints = [constraint for constraint in var.constraints if constraint.is_hint]
            value = self.solver.solve_setting(Var(var.key, constraints=hints), value)
            self.graph.parameters[name] = var.value = value

    def get_possible_dtypes(self, var: Var, depth: int = 0) -> frozenset[int]:
        """Return the dtypes that `var` can have, by looking ahead through its producers."""
        if type(var.value) is Value:
            return frozenset([var.value.dtype])
        allowed = self.solver.get_allowed_dtypes(var) or _ALL_DTYPES
        if (call := var.call) and depth < 32 and not call.definition:
            parameter, possible = get_result_type(call.op)
            allowed = allowed & possible or allowed
            allowed = allowed & self.get_operand_dtypes(call, parameter, depth + 1) or allowed
        return allowed

    def get_operand_dtypes(self, call: Call, parameter: str, depth: int = 0) -> frozenset[int]:
        allowed = _ALL_DTYPES
        for position, arg in enumerate(call.args):
            if arg and (formal := call.signature.get_input(position)) and formal.type_parameter == parameter:
                options = [self.get_possible_dtypes(arg.root, depth), formal.dtypes]
                if position == (call.op == "Where"):
                    options.append((self.instance.tested_rule.runtime.operators or {}).get(call.op, _ALL_DTYPES))
                for option in options:
                    allowed = allowed & option or allowed
        return allowed

    def choose_dtype(self, choices: ChoiceSource, allowed: Collection[int], requested: int) -> int:
        if requested in allowed:
            return requested
        return choices.choose_weighted("dtype", {dtype: weight for dtype, weight in DTYPES.items() if dtype in allowed})

    def build_value(self, var: Var, request: TypeRequest) -> Value:
        if type(var.value) is Value:
            return var.value
        checkpoint = len(self.solver.bound_vars)
        dtype = self.choose_dtype(
            self.choices.with_scope(var.key), self.get_possible_dtypes(var), request.dtype or self.default_dtype
        )
        request = request._replace(dtype=dtype, shape=self.solver.solve_shape(var, request.shape))
        tentative = self.solver.bound_vars[checkpoint:]
        if math.prod(size or 1 for size in request.shape or ()) > tensors.MAX_ELEMENTS:
            raise InvalidChoicesError
        if var.call:
            if request.shape is not None:  # lets guards solve its operands against this shape
                var.previous_value = Value()
                var.previous_value.dtype, var.previous_value.shape = dtype, request.shape
            self._build_node(var.call, var, request, tentative)
        else:
            var.value = self._build_leaf(var, request)
        value: Value = var.value
        self.solver.bind_dtype(var, value.dtype)
        if var.types and value.shape is not None and value.shape != request.shape:
            self.solver.unbind(tentative)
            self.graph.mismatch_count += (
                self.solver.solve_shape(var, get_static_shape(value), is_final=True) != value.shape
            )
        return value

    def _build_node(self, call: Call, var: Var, request: TypeRequest, tentative: list[Var]) -> None:
        if call in self._in_progress:
            raise InvalidChoicesError
        self._in_progress.add(call)
        builder = NodeBuilder(
            self, call, var, request if var is call.outputs[0].root else TypeRequest(request.dtype), tentative
        )
        try:
            self._family(builder)
            self.evaluate.context.step_count = 0
            node = Builder(self.evaluate.context, []).build_node(
                call.op, builder.inputs, builder.attrs, len(call.outputs) + call.unused
            )
        except Exception:  # inference may raise anything for an invalid node
            raise InvalidChoicesError from None
        self.graph.nodes.append(node)
        for output, value in zip(call.outputs, node.outputs, strict=False):
            value.name, output.root.value = _make_value_name(output.root), value
            if value.shape and math.prod(size for size in value.shape if type(size) is int) > tensors.MAX_ELEMENTS:
                raise InvalidChoicesError
        builder.bind_node(node)
        for output in (output.root for output in call.outputs if output.root is not var):
            self.graph.mismatch_count += (
                self.solver.solve_shape(output, get_static_shape(output.value), is_final=True) != output.value.shape
            )

    def _build_leaf(self, var: Var, request: TypeRequest) -> Value:
        choices, tested_rule = self.choices.with_scope(var.key), self.instance.tested_rule
        shape = self.solver.draw_shape(choices) if request.shape is None else request.shape
        if (
            var in self.instance.collector.scalar_reads
            and not (self.solver.has_shape_constraint(var) or is_scalar(var))
            and not choices.draw_boolean("non-scalar", 0.1)
        ):
            shape = (1,) * (
                len(shape) + choices.draw_integer("extra rank", 1, 3)
                if choices.draw_boolean("higher rank", 0.25)
                else len(shape)
            )
        if var.value is not UNSET or var.terms or var.formula:
            forced = (
                self.solver.get_forced_value(var)
                if var.value is not UNSET
                else self.solver.solve_setting(var, request.content or 1)
            )
            if forced is not UNSET and forced is not None:
                array = (
                    forced
                    if np.ndim(forced)
                    else np.full(self.solver.draw_scalar_shape(choices, request.shape), forced)
                )
                return self.add_constant(var, array, request.dtype, "const")
        if math.prod(shape) > tensors.MAX_ELEMENTS:
            raise InvalidChoicesError
        if request.content is not None:
            return self.add_constant(var, np.reshape(request.content, shape), request.dtype, "setting")
        is_constrained = any(
            constraint.aspect == "value" and constraint.term.expr != _NONE for constraint in var.constraints
        )
        same_type_leaves = [leaf for leaf in self.graph.leaves if (leaf.dtype, leaf.shape) == (request.dtype, shape)]
        if (
            same_type_leaves
            and not (is_constrained or var.const or request.domain)
            and choices.draw_boolean("reuse", 0.04)
        ):
            return choices.choose("reuse", same_type_leaves)
        array = tensors.draw_constant(
            choices, request.dtype, shape, tested_rule.numbers, self.instance.extreme_style, request.domain
        )
        if is_constrained:
            solution = self.solver.solve_setting(var, unwrap_constant(Value(const=Tensor.from_array(array))))
            if solution is not None and solution is not UNSET and not isinstance(solution, str):
                array = solution if np.ndim(solution) else np.full(shape, solution)
        is_const = var.const or is_constrained or var in self.instance.collector.content_reads
        return self.add_constant(var, array, request.dtype, "const" if is_const else "data", request.domain)

    def add_constant(self, var: Var | None, array: Any, dtype: int, role: str, domain: str = "") -> Value:
        value = Value(
            _make_value_name(var) if var else "c", Tensor.from_array(tensors.cast_array(array, NUMPY_TYPES[dtype]))
        )
        self.graph.leaves[value] = Leaf(role, domain)
        return value


_NONE = s.Name("none")


def _may_hold(left: Any, relation: str, right: Any) -> bool:
    try:
        return left is UNSET or right is UNSET or compare_operands(left, relation, right) is not False
    except EVALUATION_ERRORS:
        return True


def _make_value_name(var: Var) -> str:
    name = var.key.rpartition("/")[2]
    return name if name.isidentifier() else "t"
