"""The frame layout of a compiled rule, and the context in which it runs."""

from collections.abc import Callable, Container
from enum import Enum, auto
from typing import Any, NamedTuple

from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.catalogue.targets import Target
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.signature import Signature
from onnxgraft.engine.evaluation.values import LimitExceededError
from onnxgraft.model.dims import Dim
from onnxgraft.model.graph import Graph, Model, Node, Value
from onnxgraft.model.protos import FUNCTION_IR, get_function_operator
from onnxgraft.model.tensor import Array
from onnxgraft.ops.ranges import RangeAnalysis
from onnxgraft.ops.sensitivity import Sensitivity
from onnxgraft.ops.traits import get_principal_dtype

MAX_MATCH_STEPS = 100_000  # of backtracking and list building, for one rule at one node
LOCALITY_RADIUS = 4  # a failure within this many nodes is cached until one of them changes

# A compiled rule's frame is a list. Its first slots hold the context, the nodes matched so far, the cases and
# alternatives taken, the callback for a complete match, and the anchor node.
Env = list[Any]
CONTEXT, MATCHED, CHOICES, ACCEPT, ANCHOR = range(5)
UNSET: Any = object()

# For a value, one of `s.STATISTIC_KINDS` and any axis to keep: the statistic as a vector, or None if it is unknown.
StatisticReader = Callable[[Value, str, int | None], Array | None]

Expander = Callable[["Context", Node], list[Value]]


class CompiledOperator(NamedTuple):
    """An operator that a pack declares. Without a body, `expand` returns values that have only their types."""

    signature: Signature
    expand: Expander
    has_body: bool = True
    is_custom: bool = False
    declaration_hash: str = ""  # of a custom operator


InternalOperators = dict[str, CompiledOperator]  # internal and custom ones, by the `op` of their nodes


class CustomForm(Enum):
    """How a node of a custom operator with a body is saved."""

    BARE = auto()  # the target has the operator
    FUNCTION = auto()  # as a call of a model-local function
    INLINE = auto()  # as the nodes of its body


class Context:
    """A `model` that is being matched or rewritten for `target`, with its analyses and the state of one match attempt.

    `internal` has the compiled internal operators. `requested_opset` fixes the opset of the result.
    """

    def __init__(
        self,
        model: Model,
        target: Target,
        internal: InternalOperators | None = None,
        requested_opset: int | None = None,
    ) -> None:
        self.model = model
        self.target = target
        self.internal_operators = internal or {}
        self.custom_operators = {op for op, operator in self.internal_operators.items() if operator.is_custom}
        self.shadowed_operators: set[str] = set()  # the custom operators that a function of the model also defines
        self.inlines_custom_operators = False  # for a model that only serves to test their meaning
        self.requested_opset = requested_opset
        self.has_fixed_opset = requested_opset is not None  # by the caller, rather than by a pass
        self.min_opset = self.max_opset = model.opsets.get("", 13)  # bounds on the result's opset
        self.required_opset = 0  # the highest opset that a node of an applied rewrite needs
        self.graph: Graph = model.graph  # the graph in which a rule is being tried
        self.step_count = 0
        self.ranges = RangeAnalysis()
        self.is_nonlocal = False  # whether the attempt read beyond `LOCALITY_RADIUS` producers of its anchor
        self.nonzero_dims: dict[Graph, set[Dim]] = {}  # the dimensions that each graph requires to be non-zero
        self.read_statistic: StatisticReader = lambda value, kind, axis: None
        self.sensitivity = Sensitivity()
        self.rounding_rules: Container[s.Rule] = ()  # those that may not rewrite a rounding-sensitive value
        self.checks_types = True  # whether a replacement of another dtype or shape is rejected

    def get_signature(self, op: str) -> Signature | None:
        declared = self.internal_operators.get(op)
        return declared.signature if declared else OPERATORS.get_published_signature(op)

    @property
    def loads_functions(self) -> bool:
        """Whether the target loads model-local functions."""
        return self.target.get_limit("local_functions") > 0 and self.target.get_limit("ir_version") >= FUNCTION_IR

    def get_custom_form(self, node: Node) -> CustomForm:
        if self.inlines_custom_operators:
            return CustomForm.INLINE
        if self.target.supports(node.op, get_principal_dtype(node)):
            return CustomForm.BARE
        is_nested = node.graph is not None and get_function_operator(node.graph.proto)
        return CustomForm.FUNCTION if self.loads_functions and not is_nested else CustomForm.INLINE

    def count_steps(self, count: int = 1) -> None:
        self.step_count += count
        if self.step_count > MAX_MATCH_STEPS:
            raise LimitExceededError(f"takes over {MAX_MATCH_STEPS:,} steps at one node")

    def list_enclosing_graphs(self) -> list[Graph]:
        """Return the current graph and its enclosing graphs, innermost first."""
        graphs = [self.graph]
        while (owner := graphs[-1].owner) and owner.graph:
            graphs.append(owner.graph)
        return graphs

    def get_graph_inputs(self) -> list[Value]:
        """Return the inputs of the main graph or function that encloses the current graph."""
        return self.list_enclosing_graphs()[-1].inputs
