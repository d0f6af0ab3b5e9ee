"""Builds the typed nodes of a replacement, which stay outside the graph until the editor inserts them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import reduce
from itertools import groupby, islice
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from onnxgraft.dsl.signature import Signature
from onnxgraft.engine.evaluation.context import Context, CustomForm
from onnxgraft.engine.evaluation.values import FLOATING, LimitExceededError, cast_checked, unwrap_constant
from onnxgraft.engine.evaluation.view import get_scalar
from onnxgraft.model.dims import Dim, Sym, get_broadcast_parts
from onnxgraft.model.graph import Graph, Node, Value
from onnxgraft.model.tensor import Tensor
from onnxgraft.ops.opsets import find_min_opset
from onnxgraft.ops.shapes import infer_node
from onnxgraft.ops.traits import get_principal_dtype
from onnxgraft.ops.undecidable import EVALUATION_ERRORS, UndecidableError

_MAX_DIM_SOURCES = 32
_PROBABILITY_OPS = ("Softmax", "Div")  # the second ends a Softmax that is not fused yet
_DEFAULT_DTYPES = {"b": TensorProto.BOOL, "i": TensorProto.INT64, "u": TensorProto.INT64, "f": TensorProto.FLOAT}


class InternalNode(Node):
    """A node of an internal operator. It holds its expansion, so that it can always be expanded."""

    __slots__ = ("operands", "results")
    operands: list[Value | None]  # the inputs on which the expansion was built
    results: list[Value]


class CustomNode(InternalNode):
    """A node of a custom operator with a body. Its `operands` are copies of its inputs, which have no producers."""

    __slots__ = ()


def build_custom_body(context: Context, op: str, node: Node) -> tuple[list[Value | None], list[Value]]:
    """Return the operands and results of the custom operator `op` for the inputs and attributes of `node`.

    The body sees nothing else of the model, so it can become a function. Raises one of `EVALUATION_ERRORS` if the
    declaration does not accept `node`.
    """
    signature, expand, has_body, *_ = context.internal_operators[op]
    if not _has_required_inputs(node.inputs, signature) or len(node.outputs) > signature.max_outputs:
        raise UndecidableError(f"{op} is declared with other inputs or outputs")
    if has_body and not node.attrs.keys() <= signature.attributes.keys():
        raise UndecidableError(f"{op} is declared with other attributes")
    operands: list[Value | None] = []
    for index, value in enumerate(node.inputs):
        operands.append(operand := value and Value(signature.inputs[min(index, len(signature.inputs) - 1)].name))
        if operand and value:
            operand.const, operand.dtype, operand.shape = value.const, value.dtype, value.shape
            operand.content = value.content
    outer_graph, context.graph = context.graph, Graph()
    context.graph.inputs = list(filter(None, operands))
    try:
        return operands, expand(context, Node(op, operands, node.attrs, []))
    finally:
        context.graph = outer_graph


def build_standalone_body(context: Context, op: str, node: Node) -> tuple[list[Value | None], list[Value]]:
    """As `build_custom_body`, outside a match: `node` has its own step limit, and is not accepted beyond it."""
    context.step_count = 0
    try:
        return build_custom_body(context, op, node)
    except LimitExceededError as limit:
        raise UndecidableError(f"the body of {op} {limit}") from None


def build_runnable_body(context: Context, op: str, node: Node) -> tuple[list[Value | None], list[Value]]:
    """As `build_standalone_body`, but also raise if the target runs neither `op` nor that body."""
    operands, results = build_standalone_body(context, op, node)
    if not context.target.supports(op, get_principal_dtype(node)):
        for inner in expand_internal_nodes(collect_new_nodes(results, operands), context):
            min_opset = find_min_opset(inner, context.min_opset)
            is_supported = context.target.supports(inner.op, get_principal_dtype(inner))
            if min_opset is None or min_opset > context.max_opset or not is_supported:
                raise UndecidableError(f"the target has no {inner.op}")
    return operands, results


def update_custom_body(context: Context, node: CustomNode) -> None:
    """Specialise the body of `node` again if a constant that it was built for has been replaced by another."""
    pairs = ((old.const, new.const) for old, new in zip(node.operands, node.inputs, strict=True) if old and new)
    if any(old and new and old is not new for old, new in pairs):
        with suppress(*EVALUATION_ERRORS):  # the former body still computes the original result
            node.operands, node.results = build_runnable_body(context, node.op, node)
            _copy_result_types(node, node.results)


def _copy_result_types(node: Node, results: list[Value]) -> None:
    for output, result in zip(node.outputs, results, strict=False):
        output.dtype, output.shape = result.dtype, result.shape


def make_constant(operand: Any, dtype: int = 0) -> Value:
    """Return `operand` as a constant value. If `dtype` is 0, integers become int64 and other numbers float."""
    if type(operand) is tuple:
        operand = np.array([unwrap_constant(element) for element in operand]) if operand else np.zeros(0, np.int64)
    return Value(
        const=Tensor.from_array(cast_checked(operand, dtype or _DEFAULT_DTYPES[np.asarray(operand).dtype.kind]))
    )


def collect_new_nodes(results: Iterable[Value], known: Iterable[Value | None] = ()) -> list[Node]:
    """Return the detached nodes that compute `results` from `known` and graph values, in topological order."""
    ordered: dict[Node, None] = {}
    stop = set(known)
    stack: list[Value | Node | None] = [*reversed(list(results))]  # a fold can build too long a chain for recursion
    while stack:
        if isinstance(entry := stack.pop(), Node):
            ordered[entry] = None
        elif entry and entry not in stop and (node := entry.producer) and node.graph is None and node not in ordered:
            stack += (node, *reversed(node.inputs))
    return list(ordered)


def expand_internal_nodes(nodes: Iterable[Node], context: Context | None = None) -> list[Node]:
    """Return `nodes` with each internal node replaced, recursively, by its expansion.

    With `context`, the custom operators that its target has are kept.
    """
    flat = []
    for node in nodes:
        flat += (
            expand_internal_nodes(collect_new_nodes(node.results, node.operands), context)
            if isinstance(node, InternalNode)
            and not (context and type(node) is CustomNode and context.get_custom_form(node) is CustomForm.BARE)
            else [node]
        )
    return flat


class Builder:
    """Builds nodes for one match. Symbolic dimensions are read from graph inputs, or inputs of the `matched` nodes."""

    def __init__(self, context: Context, matched: Sequence[Node]) -> None:
        self.context = context
        self.matched = matched

    def build_node(self, op: str, args: Sequence[Any], attrs: dict[str, Any], outputs: int = 1) -> Node:
        signature = self.context.get_signature(op)
        inputs = [
            arg if type(arg) is Value else self._build_operand(signature, args, index) for index, arg in enumerate(args)
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if signature and not _has_required_inputs(inputs, signature):
            raise UndecidableError(f"{op} lacks a required input, or has too many")
        attrs = {name: _convert_attribute(signature, name, value) for name, value in attrs.items() if value is not None}
        results = [Value() for _ in range(outputs)]
        if op not in self.context.internal_operators:
            node = Node(op, inputs, attrs, results)
            infer_node(node, self.context.model.opsets)
            return node
        declared = self.context.internal_operators[op]
        if declared.is_custom:  # a kernel does not know the defaults
            defaults = {name: formal.default for name, formal in declared.signature.attributes.items()}
            attrs = {
                name: _convert_attribute(signature, name, v) for name, v in defaults.items() if v is not None
            } | attrs
            node = (CustomNode if declared.has_body else Node)(op, inputs, attrs, results)
            operands, expansion = build_custom_body(self.context, op, node)
        else:
            node = InternalNode(op, inputs, attrs, results)
            operands, expansion = list(inputs), declared.expand(self.context, node)
        if isinstance(node, InternalNode):
            node.operands, node.results = operands, expansion
        _copy_result_types(node, expansion)
        return node

    def rebuild_node(self, original: Node, args: Sequence[Any], attrs: dict[str, Any], outputs: int) -> Node:
        """Build the operator of `original` again, with its overload and the types of its empty list attributes."""
        node = self.build_node(original.op, args, attrs, outputs)
        if (source := original.proto) is not None and not self.context.get_signature(original.op):
            empty_lists = [attr for attr in source.attribute if node.attrs.get(attr.name) == ()]
            if source.overload or empty_lists:
                node.proto = NodeProto(
                    op_type=source.op_type,
                    domain=source.domain,
                    overload=source.overload or None,
                    attribute=empty_lists,
                )
        return node

    def build_value(self, operand: Any, dtype: int = 0) -> Value:
        """Convert any `operand` of an expression to a graph value, of `dtype` if that is not 0."""
        if type(operand) is Value:
            return operand
        elements = tuple(map(unwrap_constant, operand)) if type(operand) is tuple else (operand,)
        if not any(type(element) is Sym for element in elements):
            return make_constant(operand, dtype)
        value = self._build_dims(elements) if type(operand) is tuple else self._build_scalar_dim(operand)
        return value if dtype in (0, TensorProto.INT64) else self._build_op("Cast", value, to=dtype)

    def _build_op(self, op: str, *args: Any, **attrs: Any) -> Value:
        return self.build_node(op, args, attrs).outputs[0]

    def _build_operand(self, signature: Signature | None, args: Sequence[Any], position: int) -> Value | None:
        operand = args[position]
        if operand is None:
            return None
        formal = signature.get_input(position) if signature else None
        if signature is None or formal is None:
            return self.build_value(operand)
        for index, other in enumerate(args):
            sibling = signature.get_input(index)
            if type(other) is Value and sibling and sibling.type_parameter == formal.type_parameter:
                if not other.dtype:
                    raise UndecidableError(f"the type of '{other.name}' is unknown")
                return self.build_value(operand, other.dtype)
        value = self.build_value(operand)
        if value.dtype in formal.dtypes or not formal.dtypes:
            return value
        return self.build_value(operand, min(formal.dtypes & FLOATING or formal.dtypes))

    def _list_dim_sources(self, dims: tuple[Dim, ...]) -> list[Value]:
        """Return the tensors other than graph inputs in whose shapes to search for `dims`."""
        values = [
            value for node in self.matched for value in node.inputs if value and value.producer not in self.matched
        ]
        for value in islice(values, _MAX_DIM_SOURCES):  # follow shape arithmetic to the tensors that it queries
            if value.content and value.producer and not value.producer.list_subgraphs():
                values += (source for source in value.producer.inputs if source and source not in values)
        if all(self.is_input_dim(part) for dim in dims for part in get_broadcast_parts(dim)):
            # A Shape of the attention probabilities would be a second consumer, which prevents their fusion.
            return [value for value in values if not value.producer or value.producer.op not in _PROBABILITY_OPS]
        return values

    def _find_dim_source(self, dims: tuple[Dim, ...], inputs_only: bool = False) -> tuple[Value, int] | None:
        """Return a value whose shape contains `dims` contiguously, and their first axis."""
        for value in (
            self.context.get_graph_inputs()
            if inputs_only
            else (*self.context.get_graph_inputs(), *self._list_dim_sources(dims))
        ):
            shape = value.shape or ()
            for start in range(len(shape) - len(dims) + 1):
                if shape[start : start + len(dims)] == dims:
                    return value, start
        return None

    def _build_shape_slice(self, source: Value, start: int, count: int) -> Value:
        if count == len(source.shape or ()):
            return self._build_op("Shape", source)
        if self.context.max_opset >= 15:
            return self._build_op("Shape", source, start=start, end=start + count)
        return self._build_op("Gather", self._build_op("Shape", source), tuple(range(start, start + count)))

    def _build_dims(self, dims: tuple[Dim, ...]) -> Value:
        """Build `dims` as an int64 vector. Graph inputs are preferred as sources, since they extend no tensor's
        lifetime.
        """
        if dim_source := self._find_dim_source(dims, inputs_only=True):
            return self._build_shape_slice(*dim_source, len(dims))
        if not all(map(self.is_input_dim, dims)) and (dim_source := self._find_dim_source(dims)):
            return self._build_shape_slice(*dim_source, len(dims))
        for value in self.context.get_graph_inputs() if len(dims) > 1 else ():
            if value.shape and all(dim in value.shape for dim in dims):
                return self._build_op("Gather", self._build_op("Shape", value), tuple(map(value.shape.index, dims)))
        chunks: list[Value] = []
        for (symbolic, inputs_only), group in groupby(dims, lambda dim: (type(dim) is Sym, self.is_input_dim(dim))):
            run = tuple(group)
            dim_source = self._find_dim_source(run, inputs_only) if symbolic else None
            chunks += (
                [self._build_shape_slice(*dim_source, len(run))]
                if dim_source
                else map(self._build_dim, run)
                if symbolic
                else [make_constant(run)]
            )
        return chunks[0] if len(chunks) == 1 else self._build_op("Concat", *chunks, axis=0)

    def is_input_dim(self, dim: Dim) -> bool:
        """Whether `dim` is static, or exactly a dimension of a graph input."""
        return type(dim) is not Sym or self._find_dim_source((dim,), inputs_only=True) is not None

    def _find_input_difference(self, dim: Sym) -> tuple[Dim, Dim] | None:
        """Return two input dimensions that differ by `dim`, as those of a mask and of the new tokens do."""
        dims = dict.fromkeys(dim for value in self.context.get_graph_inputs() for dim in value.shape or ())
        sums = (total for total in dims if type(total) is Sym and len(total.terms) > 1)
        return next(((total, total - dim) for total in sums if total - dim in dims), None)

    def _build_scalar_dim(self, dim: Sym) -> Value:
        if dim_source := self._find_dim_source((dim,)):
            return self._build_op("Gather", self._build_op("Shape", dim_source[0]), dim_source[1])
        return self._build_op("Squeeze", self._build_dim(dim), (0,))

    def _build_dim(self, dim: Dim) -> Value:
        """Build `dim` as an int64 vector of one element."""
        if not isinstance(dim, Sym):
            return make_constant((dim,))
        if dim_source := self._find_dim_source((dim,)):
            return self._build_shape_slice(*dim_source, 1)
        if difference := self._find_input_difference(dim):
            return self._build_op("Sub", *map(self._build_dim, difference))
        if (atom := dim.atom) is None:
            terms = []
            for coefficient, atoms in dim.terms:
                factors: list[Dim] = [
                    *(atom.sym for atom in atoms),
                    *([] if atoms and coefficient == 1 else [coefficient]),
                ]
                terms.append(reduce(lambda a, b: self._build_op("Mul", a, b), map(self._build_dim, factors)))
            return reduce(lambda a, b: self._build_op("Add", a, b), terms)
        if atom.kind == "broadcast":
            value = reduce(
                lambda a, b: self._build_op("Where", self._build_op("Equal", a, 1), b, a),
                map(self._build_dim, atom.args),
            )
            value.content = (dim,)
            return value
        # Div truncates, so it implements floor division only for a non-negative quotient.
        op = {"min": "Min", "max": "Max", "floordiv": "Div" if atom.bounds[0] >= 0 else ""}.get(atom.kind)
        if not op:
            raise UndecidableError(f"no input of the match has the dimension {dim}")
        return self._build_op(op, *map(self._build_dim, atom.args))


def _has_required_inputs(inputs: list[Value | None], signature: Signature) -> bool:
    if len(inputs) < signature.min_inputs or (len(inputs) > len(signature.inputs) and not signature.variadic):
        return False
    required = inputs if signature.variadic else inputs[: signature.min_inputs]
    if None not in required:
        return True
    return all(
        (formal := signature.get_input(index)) and formal.optional for index, value in enumerate(required) if not value
    )


def _convert_attribute(signature: Signature | None, name: str, value: Any) -> Any:
    if signature and name not in signature.attributes:
        raise UndecidableError(f"the new node has no attribute '{name}'")
    kind = signature.attributes[name].kind if signature else "any"
    if isinstance(value, Graph):
        raise UndecidableError("a rule cannot copy a subgraph")
    if kind == "tensor" or isinstance(value, Tensor):
        return (
            value
            if isinstance(value, Tensor)
            else _require_tensor(value if type(value) is Value else make_constant((value,)))
        )
    value = unwrap_constant(value)
    if kind.endswith("s") or (kind == "any" and type(value) is tuple):
        return tuple(_convert_scalar(kind.removesuffix("s"), element) for element in value)
    return _convert_scalar(kind, get_scalar(value))


def _require_tensor(value: Value) -> Tensor:
    if value.const is None:
        raise UndecidableError(f"'{value.name}' is not a constant")
    return value.const


def _convert_scalar(kind: str, value: Any) -> int | float | str:
    value = unwrap_constant(value)
    if isinstance(value, str) and kind in ("string", "any"):
        return value
    if not isinstance(value, int | float) or kind == "string":
        raise UndecidableError(f"{value!r} cannot be an attribute of type {kind}")
    if kind == "float":
        return float(cast_checked(value, TensorProto.FLOAT))
    return float(value) if kind == "any" and isinstance(value, float) else int(cast_checked(value, TensorProto.INT64))
