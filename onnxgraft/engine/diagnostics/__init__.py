"""Explains why a rule does not match, and formats or extracts subgraphs. Rewriting does not depend on it."""

from onnxgraft.engine.diagnostics.extraction import extract_model
from onnxgraft.engine.diagnostics.formatting import (
    collect_type_variables,
    format_binding,
    format_contents,
    format_node,
    format_op,
    format_operand,
    format_value_type,
)
from onnxgraft.engine.diagnostics.lenient import LenientRule, list_failed_guards
from onnxgraft.engine.diagnostics.pattern_writer import PatternWriter
from onnxgraft.engine.diagnostics.search import Miss, find_nearest_misses

__all__ = [
    "LenientRule",
    "Miss",
    "PatternWriter",
    "collect_type_variables",
    "extract_model",
    "find_nearest_misses",
    "format_binding",
    "format_contents",
    "format_node",
    "format_op",
    "format_operand",
    "format_value_type",
    "list_failed_guards",
]
