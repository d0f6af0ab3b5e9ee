"""The semantics of rule expressions, for tools that evaluate them outside a match, such as the fuzzer."""

from onnxgraft.engine.compiler.expressions import StandaloneExpression
from onnxgraft.engine.compiler.functions import is_static
from onnxgraft.engine.evaluation import view
from onnxgraft.engine.evaluation.context import UNSET
from onnxgraft.engine.evaluation.values import FLOATING, LimitExceededError, compare_operands, unwrap_constant
from onnxgraft.engine.rewriting.builder import Builder, expand_internal_nodes

__all__ = [
    "FLOATING",
    "UNSET",
    "Builder",
    "LimitExceededError",
    "StandaloneExpression",
    "compare_operands",
    "expand_internal_nodes",
    "is_static",
    "unwrap_constant",
    "view",
]
