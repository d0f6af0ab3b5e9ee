"""Types the custom operators of an input model, and saves the bodies of custom operators as model-local functions."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count

import onnx

from onnxgraft.dsl.syntax import EXTERNAL_DOMAIN
from onnxgraft.engine.evaluation.context import Context, CustomForm
from onnxgraft.engine.rewriting.builder import (
    CustomNode,
    build_runnable_body,
    build_standalone_body,
    collect_new_nodes,
    expand_internal_nodes,
)
from onnxgraft.engine.rewriting.editor import Editor
from onnxgraft.model import protos
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.io.inline import get_call_key, get_function_key, get_function_proto
from onnxgraft.model.isomorphism import are_isomorphic
from onnxgraft.ops.shapes import infer_node
from onnxgraft.ops.shapes.refine import refine_type
from onnxgraft.ops.traits import get_principal_dtype
from onnxgraft.ops.undecidable import EVALUATION_ERRORS


def _find_operator_function(model: Model, call: Node) -> Graph | None:
    functions = (graph for graph in model.functions if protos.get_function_operator(graph.proto))
    return next((graph for graph in functions if get_function_key(graph) == get_call_key(call)), None)


def _format_doc_string(context: Context, op: str) -> str:
    """Return the doc string that marks a function as the body of the current declaration of `op`."""
    return f"{protos.OPERATOR_FUNCTION_PREFIX}{op} {context.internal_operators[op].declaration_hash}"


def _list_function_protos(model: Model) -> list[onnx.FunctionProto]:
    return [*map(get_function_proto, model.functions), *model.opaque_functions]


def _get_declared_op(context: Context, node: Node) -> str | None:
    """Return the declared custom operator that `node` is, or whose saved function it calls.

    A function that the declared body did not produce may compute something else, so only a kernel overrides it.
    """
    functions = _list_function_protos(context.model) if "." in node.op else ()
    function = next((proto for proto in functions if get_function_key(proto) == get_call_key(node)), None)
    op = protos.get_function_operator(function) or node.op
    if op not in context.custom_operators:
        return None
    if function is None or not context.internal_operators[op].has_body:
        return op
    is_current = function.doc_string == _format_doc_string(context, op)
    return op if is_current or context.target.supports(op, get_principal_dtype(node)) else None


def is_kept_call(context: Context, call: Node, function: Graph) -> bool:
    """Whether `call` of the local `function` is a custom operator, which is not inlined."""
    op = _get_declared_op(context, call)
    if op and context.target.supports(op):
        return True
    return bool(op or protos.get_function_operator(function.proto)) and context.loads_functions


def infer_custom_node(context: Context, node: Node) -> bool:
    """Type `node` by its declaration, or else by the function that was saved for it. Return whether either applies."""
    results = None
    if op := _get_declared_op(context, node):
        with suppress(*EVALUATION_ERRORS):
            results = build_standalone_body(context, op, node)[1]
    if results is None and "." in node.op:
        function = _find_operator_function(context.model, node)
        results = _infer_call(context.model, node, function) if function else None
    for output, result in zip(node.outputs, results or (), strict=False):
        refine_type(output, result.dtype, result.shape)
    return bool(results)


def mark_sensitive_inputs(context: Context) -> None:
    """Mark the inputs of custom operators whose bodies would amplify a rounding error in them."""
    for node in context.model.iter_nodes():
        formals: Sequence[Value | None] = ()
        if isinstance(node, CustomNode):
            context.sensitivity.mark_inputs(expand_internal_nodes([node]))
            formals = node.operands
        elif "." in node.op and (function := _find_operator_function(context.model, node)):
            formals = function.inputs
        for formal, value in zip(formals, node.inputs, strict=False):
            if formal and value:
                context.sensitivity.inherit(formal, value)


def _infer_call(model: Model, call: Node, function: Graph) -> list[Value]:
    """Return the results of the canonical `function` for the inputs of `call`, as typed values outside the graph."""
    copies: dict[Value | None, Value | None] = dict.fromkeys(function.inputs)
    copies.update(zip(function.inputs, call.inputs, strict=False))
    for node in function.nodes:
        copy = Node(node.op, [copies.get(v, v) for v in node.inputs], node.attrs, [Value() for _ in node.outputs])
        if not node.list_subgraphs():  # inference would write the types of this call into them
            infer_node(copy, model.opsets)
        copies.update(zip(node.outputs, copy.outputs, strict=True))
    return [copies.get(value, value) or Value() for value in function.outputs]


def attach_bodies(editor: Editor) -> None:
    """Turn each node that a declaration with a body accepts into a `CustomNode`, in place of any function it calls."""
    context, model = editor.context, editor.model
    opaque_ops = {protos.format_op_name(function.domain, function.name) for function in model.opaque_functions}
    replaced_ops = set()
    for node in [node for node in model.iter_nodes() if node.op not in opaque_ops]:
        op = _get_declared_op(context, node)
        if not op or not context.internal_operators[op].has_body:
            continue
        if not (editor.node_filter and editor.node_filter.is_excluded(node)):
            with suppress(*EVALUATION_ERRORS):
                _replace_by_custom_node(editor, node, op)
                replaced_ops.add(node.op)
    if replaced_ops:
        called = {get_call_key(node) for node in model.iter_nodes() if not isinstance(node, CustomNode)}
        model.functions = [
            graph
            for graph in model.functions
            if (key := get_function_key(graph)) in called or key[0] not in replaced_ops
        ]
        if not any(op.startswith(f"{EXTERNAL_DOMAIN}.") for op, _ in called):
            model.opsets.pop(EXTERNAL_DOMAIN, None)
        for graph in list(model.iter_graphs()):
            graph.sort()
    defined_ops = context.custom_operators & {get_function_key(proto)[0] for proto in _list_function_protos(model)}
    context.shadowed_operators = {op for op in defined_ops if context.internal_operators[op].has_body}


def _replace_by_custom_node(editor: Editor, node: Node, op: str) -> None:
    """Raises one of `EVALUATION_ERRORS` if the declaration rejects `node`, or the target could not run its body."""
    operands, results = build_runnable_body(editor.context, op, node)
    graph, custom = node.graph, CustomNode(op, node.inputs, node.attrs, node.outputs)
    assert graph
    custom.operands, custom.results, custom.order, custom.rule = operands, results, node.order, node.rule
    if node.proto is not None:
        custom.proto = onnx.NodeProto()
        custom.proto.CopyFrom(node.proto)
        custom.proto.ClearField("overload")
    graph.remove(node)
    graph.add(custom)
    if editor.node_filter:
        editor.node_filter.inherit([custom], [node])


def add_omitted_outputs(context: Context) -> None:
    """Give each new node of a custom operator all its outputs, since a kernel may write to each."""
    for node in context.model.iter_nodes():
        if node.rule and node.op in context.custom_operators:
            for index in range(len(node.outputs), context.internal_operators[node.op].signature.max_outputs):
                node.outputs.append(output := Value())
                output.producer, output.index = node, index


def outline_bodies(context: Context) -> dict[Node, Graph]:
    """Add an unnamed function to the model for each `CustomNode` that needs one, and return them by node."""
    functions: dict[Node, Graph] = {
        node: _build_function(context, node)
        for node in context.model.iter_nodes()
        if isinstance(node, CustomNode) and context.get_custom_form(node) is CustomForm.FUNCTION
    }
    context.model.functions += functions.values()
    return functions


def _build_function(context: Context, node: CustomNode) -> Graph:
    function, results = Graph(), node.results[: len(node.outputs)]
    function.proto = onnx.FunctionProto(doc_string=_format_doc_string(context, node.op))
    function.inputs = [operand or Value("omitted") for operand in node.operands]
    for inner in collect_new_nodes(results, node.operands):
        function.add(inner).rule = node.rule or node.op
    function.set_outputs(results)
    function.output_infos = [onnx.ValueInfoProto(name=f"output_{index}") for index in range(len(results))]
    return function


def link_functions(context: Context, functions: dict[Node, Graph]) -> None:
    """Merge the equal `functions`, which are at the result's opset, name them, and make each node call its own.

    Specialisations get numbered names and not overloads, of which ONNX Runtime 1.19 silently runs only the last.
    """
    model = context.model
    del model.functions[-len(functions) :]
    used_ops = {node.op for node in model.iter_nodes() if node not in functions}
    used_ops.update(get_function_key(proto)[0] for proto in _list_function_protos(model))
    specialisations: defaultdict[str, list[Graph]] = defaultdict(list)
    for node, function in functions.items():
        _erase_call_facts(function)
        equal_functions = (other for other in specialisations[node.op] if _are_equal_functions(model, function, other))
        if (shared := next(equal_functions, None)) is None:
            stem = node.op if "." in node.op else f"{EXTERNAL_DOMAIN}.{node.op}"
            numbered_ops = (name for n in count(2) if (name := f"{stem}_{n}") not in context.custom_operators)
            op = next(name for name in chain([stem], numbered_ops) if name not in used_ops)
            used_ops.add(op)
            proto = get_function_proto(function)
            proto.domain, _, proto.name = op.rpartition(".")
            model.opsets.setdefault(proto.domain, 1)
            specialisations[node.op].append(shared := function)
            model.functions.append(function)
        node.op = get_function_key(shared)[0]
        attribute_names = get_function_proto(shared).attribute
        attribute_names.extend([name for name in node.attrs if name not in attribute_names])
    model.ir_version = max(model.ir_version, protos.FUNCTION_IR)


def _erase_call_facts(function: Graph) -> None:
    """Remove the types and constants of one call from `function`, which other calls will share."""
    for value in (*function.inputs, *(output for node in function.nodes for output in node.outputs)):
        value.const, value.dtype, value.shape, value.content = None, 0, None, None


def _are_equal_functions(model: Model, first: Graph, second: Graph) -> bool:
    return are_isomorphic(replace(model, graph=first, functions=[]), replace(model, graph=second, functions=[]))
