"""Proven element types, symbolic shapes and small integer contents, inferred one node at a time.

The premises are the declared types of the main graph's inputs, and that the model runs without error.
"""

from onnxgraft.ops.shapes.inference import infer_node
from onnxgraft.ops.shapes.operands import get_content
from onnxgraft.ops.shapes.operators.control import infer_graph_inputs

__all__ = ["get_content", "infer_graph_inputs", "infer_node"]
