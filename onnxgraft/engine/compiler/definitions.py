"""Compiles the definition of an internal or custom operator to a function that expands a node of that operator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.hashing import hash_declarations
from onnxgraft.dsl.signature import Attribute, Signature
from onnxgraft.engine.compiler.combinators import MatcherFragment, chain_fragments, make_if_bound, make_store
from onnxgraft.engine.compiler.expressions import Evaluate, Frame, Scope, compile_expr, compile_items
from onnxgraft.engine.compiler.matcher import Matcher, collect_let_names
from onnxgraft.engine.evaluation import view
from onnxgraft.engine.evaluation.context import UNSET, CompiledOperator, Context, Env, Expander, InternalOperators
from onnxgraft.engine.evaluation.values import unwrap_constant
from onnxgraft.engine.rewriting.builder import Builder
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.shapes.refine import refine_type
from onnxgraft.ops.undecidable import UndecidableError


def compile_operators(operators: Mapping[str, s.Operator]) -> InternalOperators:
    return {definition.op: _compile_operator(definition) for definition in operators.values()}


def _compile_operator(definition: s.Operator) -> CompiledOperator:
    signature = OPERATORS.get_signature(definition.name, definition)
    assert signature
    frame = Frame()
    defaults = compile_items([attribute.value for attribute in definition.attributes], Scope(frame))
    values = defaults([UNSET] * frame.slot_count)
    attributes = {
        name: Attribute(_get_attribute_kind(value) if definition.is_custom else "any", value)
        for name, value in zip(signature.attributes, values, strict=True)
    }
    signature = replace(signature, attributes=attributes)
    get_expander = cache(lambda: _compile_expansion(definition, signature))
    return CompiledOperator(
        signature,
        lambda context, node: get_expander()(context, node),
        bool(definition.results),
        definition.is_custom,
        hash_declarations([definition]) if definition.is_custom else "",
    )


def _get_attribute_kind(default: Any) -> str:
    """A kernel reads an attribute as one type, which is that of its `default`."""
    if type(default) is tuple:
        kinds = set(map(_get_attribute_kind, default))
        return next((f"{kind}s" for kind in ("string", "float", "int") if kind in kinds), "any")
    return {bool: "int", int: "int", float: "float", str: "string"}.get(type(default), "any")


def _compile_result_types(result_types: Sequence[s.Typed], scope: Scope) -> Evaluate:
    """Compile `result_types` to a function that returns a value of each type."""
    evaluators = []
    for typed in result_types:
        assert typed.dtype
        dims = [s.Name("none") if dim == s.Name("_") else dim for dim in (typed.dims.items if typed.dims else ())]
        evaluators.append((compile_expr(typed.dtype, scope), compile_items(dims, scope) if typed.dims else None))

    def make_results(env: Env) -> list[Value]:
        results = [Value() for _ in evaluators]
        for result, (get_dtype, get_dims) in zip(results, evaluators, strict=True):
            shape = tuple(map(unwrap_constant, get_dims(env))) if get_dims else None
            refine_type(result, int(get_dtype(env)), shape)
            if not result.dtype or (shape is not None and result.shape is None):
                raise UndecidableError("a result type is invalid")
        return results

    return make_results


def _compile_expansion(definition: s.Operator, signature: Signature) -> Expander:
    matcher, scope = Matcher(), Scope(Frame(), let_names=collect_let_names(definition.statements))
    parameter_slots = [scope.get_slot(name) for name in (*definition.inputs, *signature.attributes)]
    types = [line.typed for line in definition.statements if isinstance(line, s.Declare)]
    list_name = definition.inputs[-1] if definition.is_variadic else ""

    def compile_declaration(typed: s.Typed, slot: int) -> MatcherFragment:
        if typed.term != s.Name(list_name):
            return matcher.compile_type(typed, slot, scope)
        typed_list = s.Comprehension(typed, (list_name,), (s.Name("_"),), None)
        return matcher.compile_pattern(typed_list, slot, scope)

    fragments = [
        make_if_bound(scope.get_slot(s.get_subject_names(typed)[0]), partial(compile_declaration, typed))
        for typed in types
    ]
    results_slot = scope.frame.allocate_slot()
    fragments += [
        matcher.compile_guards(definition.statements, scope),
        make_store(
            results_slot,
            compile_items(definition.results, scope)
            if definition.results
            else _compile_result_types(definition.result_types, scope),
        ),
    ]
    match = chain_fragments(fragments)(lambda env: True)

    def expand_node(context: Context, node: Node) -> list[Value]:
        env: Env = [context, [node], [], *[UNSET] * (scope.frame.slot_count - 3)]
        values = [view.get_operand(node, position) for position in range(len(definition.inputs))]
        if definition.is_variadic:
            values[-1] = tuple(node.inputs[len(values) - 1 :])
        values += (view.get_attribute(node, name, signature) for name in signature.attributes)
        for slot, value in zip(parameter_slots, values, strict=True):
            env[slot] = UNSET if value is None else value
        if not match(env):
            raise UndecidableError(f"the definition of {definition.name} does not accept these inputs")
        return [Builder(context, [node]).build_value(result) for result in env[results_slot]]

    return expand_node
