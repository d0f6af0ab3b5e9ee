"""Converts a model to the engine's canonical, typed form, and back to a single opset."""

from collections.abc import Iterable

from onnxgraft.catalogue.targets import Target
from onnxgraft.dsl.syntax import INTERNAL_DOMAIN
from onnxgraft.engine.evaluation.context import Context, CustomForm, InternalOperators
from onnxgraft.engine.rewriting import custom_operators
from onnxgraft.engine.rewriting.builder import Builder, CustomNode, InternalNode, collect_new_nodes
from onnxgraft.engine.rewriting.editor import Editor
from onnxgraft.engine.rewriting.opset_bounds import (
    find_first_kernel_opset,
    find_kernel_opsets,
    find_last_loadable_opset,
)
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Graph, Model, Node
from onnxgraft.model.protos import get_function_operator
from onnxgraft.ops.opsets import (
    NEWEST_OPSET,
    OLDEST_OPSET,
    InexactError,
    convert_to_opset,
    find_min_opset,
    upgrade_node,
)
from onnxgraft.ops.opsets.schemas import has_definition
from onnxgraft.ops.shapes import infer_graph_inputs, infer_node
from onnxgraft.ops.shapes.constraints import DimensionFacts
from onnxgraft.ops.shapes.declarations import apply_declared_input_types, apply_declared_shapes
from onnxgraft.ops.traits import get_principal_dtype
from onnxgraft.ops.undecidable import EVALUATION_ERRORS

_MAX_INFERENCE_ROUNDS = 6  # each round can prove new facts about input dimensions from the last one's shapes


class InvalidOperandsError(InputError):
    """A node of an internal operator has operands that its definition rejects."""


def canonicalize(
    model: Model, target: Target, internal: InternalOperators | None = None, opset: int | None = None
) -> Context:
    """Convert `model` in place to the canonical, typed form, and return the context in which to match rules on it.

    `internal` defines the internal operators that `model` or the rules use. `opset` fixes the opset of the result.
    """
    model.describes_all = False
    context = Context(model, target, internal, opset)
    convert_to_canonical(Editor(context))
    return context


def finalize_model(context: Context) -> Model:
    """Convert the model of `context` in place from the canonical form to one that can be written, and return it."""
    convert_from_canonical(Editor(context))
    return context.model


def convert_to_canonical(editor: Editor) -> None:
    """Upgrade and type every node of the model of `editor`, and set the context's `min_opset` and `max_opset`."""
    context, opset = editor.context, editor.context.requested_opset
    model, model_opset = context.model, context.min_opset
    apply_declared_input_types(model)
    # The calls of a custom operator's function are typed by its canonical nodes.
    for graph in sorted((model.graph, *model.functions), key=lambda graph: not get_function_operator(graph.proto)):
        _upgrade_graph(context, editor, graph)
    if INTERNAL_DOMAIN not in model.opsets:  # their expansions are typed only once
        facts = DimensionFacts(model.graph)
        for _ in range(_MAX_INFERENCE_ROUNDS):
            if not facts.update():
                break
            _infer_again(context, model.graph, facts)
    requested_opset = opset or context.target.opset or model_opset
    limits = (
        ((_find_input_node_max_opset(context, node, model_opset), node) for node in _sample_node_kinds(model))
        if requested_opset > model_opset
        else ()
    )
    highest, limiting = min(limits, key=lambda limit: limit[0], default=(NEWEST_OPSET, None))
    if opset is None:
        context.max_opset = max(model_opset, min(requested_opset, highest))
    elif not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InputError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    elif opset > highest and limiting:
        raise InputError(
            f"cannot convert to opset {opset}: {_describe_node(limiting)} has no equivalent past opset {highest}"
        )
    else:
        context.min_opset = context.max_opset = opset
    if context.custom_operators:
        custom_operators.attach_bodies(editor)


def _sample_node_kinds(model: Model) -> Iterable[Node]:
    """Return the first node of `model` for each operator and dtype."""
    first_nodes: dict[tuple[str, int], Node] = {}
    for node in model.iter_nodes():
        first_nodes.setdefault((node.op, get_principal_dtype(node)), node)
    return first_nodes.values()


def _find_input_node_max_opset(context: Context, node: Node, model_opset: int) -> int:
    """Return the highest opset to which `node` of the input model can be upgraded from `model_opset`.

    A target with `expands_functions` may run a node without a kernel by its function definition, but not at every
    opset. Unless the caller fixes the opset, a node that has a kernel at `model_opset` must keep it.
    """
    target = context.target
    lacks_kernel = target.can_run(node.op) and not target.can_run(node.op, get_principal_dtype(node))
    if target.expands_functions and lacks_kernel and has_definition(node.op, model_opset):
        return model_opset
    last_opset, kernel_opsets = find_last_loadable_opset(context, node, model_opset), range(0)
    if not context.has_fixed_opset and target.can_run(node.base_op, get_principal_dtype(node)):
        kernel_opsets = find_kernel_opsets(context, node, model_opset)
    return min(last_opset, kernel_opsets.stop - 1) if model_opset in kernel_opsets else last_opset


def _upgrade_graph(context: Context, editor: Editor, graph: Graph) -> None:
    infer_graph_inputs(graph)
    opset = context.min_opset
    for node in list(graph.nodes):
        if node.op.startswith(f"{INTERNAL_DOMAIN}."):
            _attach_expansion(context, editor, graph, node)
            continue
        upgrade_node(node, opset)
        for subgraph in node.list_subgraphs() if node.attrs else ():
            _upgrade_graph(context, editor, subgraph)
        _infer_node(context, node)


def _infer_node(context: Context, node: Node) -> None:
    model = context.model
    if not ((context.custom_operators or model.functions) and custom_operators.infer_custom_node(context, node)):
        infer_node(node, model.opsets)
    if model.trusts_shapes:
        apply_declared_shapes(model, node.outputs)


def _infer_again(context: Context, graph: Graph, facts: DimensionFacts) -> None:
    for node in graph.nodes:
        for subgraph in node.list_subgraphs() if node.attrs else ():
            for value in subgraph.inputs:
                value.shape = None
            infer_graph_inputs(subgraph)
            _infer_again(context, subgraph, facts)
        for value in node.outputs:
            value.shape = value.content = None
        _infer_node(context, node)
        facts.simplify_shapes(node.outputs)


def _attach_expansion(context: Context, editor: Editor, graph: Graph, node: Node) -> None:
    """Replace `node` by an `InternalNode`. The fuzzer's models may contain internal operators."""
    context.graph = graph
    try:
        defined = Builder(context, [node]).build_node(node.op, node.inputs, node.attrs, len(node.outputs))
    except EVALUATION_ERRORS as failure:
        raise InvalidOperandsError(f"{_describe_node(node)}: {failure}") from None
    pairs = list(zip(node.outputs, defined.outputs, strict=True))
    editor.substitute(graph, pairs, collect_new_nodes(defined.outputs), node.order)


def expand_internal_operators(editor: Editor) -> None:
    """Expand the internal operators, and the custom ones that cannot be saved as nodes."""

    def should_expand(node: InternalNode) -> bool:
        return type(node) is not CustomNode or editor.context.get_custom_form(node) is CustomForm.INLINE

    while internal_nodes := [n for n in editor.model.iter_nodes() if isinstance(n, InternalNode) and should_expand(n)]:
        for node in (node for node in internal_nodes if node.graph):
            editor.expand(node)


def convert_from_canonical(editor: Editor) -> None:
    """Convert every node of the model of `editor` to the lowest opset that the new nodes allow."""
    context, model = editor.context, editor.model
    expand_internal_operators(editor)
    functions = {}
    if context.custom_operators:
        custom_operators.add_omitted_outputs(context)
        functions = custom_operators.outline_bodies(context)
        expand_internal_operators(editor)
    nodes, model_opset = list(model.iter_nodes()), model.opsets.get("")
    opset = compute_result_opset(context, nodes)
    for node in nodes:
        if model_opset and opset < model_opset and not has_form_at_opset(node, opset):
            raise InputError(f"cannot convert to opset {opset}: {_describe_node(node)} has no equivalent there")
        try:
            convert_to_opset(node, opset)
        except InexactError as error:
            raise InputError(f"cannot convert to opset {opset}: {error}") from None
        domain = node.op.rpartition(".")[0]
        model.opsets[domain] = model.opsets.get(domain, 1) if domain else opset
    if model_opset:
        model.opsets[""] = opset
    model.opsets.pop(INTERNAL_DOMAIN, None)
    if functions:
        custom_operators.link_functions(context, functions)


def compute_result_opset(context: Context, nodes: list[Node]) -> int:
    new_nodes = (node for node in nodes if node.rule and context.max_opset > context.min_opset)
    opset = context.min_opset
    for node in new_nodes:
        min_opset = find_min_opset(node, context.min_opset) or context.min_opset
        if context.target.can_run(node.op, get_principal_dtype(node)) and node.outputs[0].content is None:
            min_opset = find_first_kernel_opset(context, node, min_opset)
        opset = max(opset, min_opset)
    return min(opset, context.max_opset)


def has_form_at_opset(node: Node, opset: int) -> bool:
    """Whether `node` has an equivalent at `opset`, which is below the model's own."""
    return not node.is_pinned and find_min_opset(node, opset) == opset


def _describe_node(node: Node) -> str:
    return f"{node.base_op} '{node.outputs[0].name if node.outputs else ''}'"
