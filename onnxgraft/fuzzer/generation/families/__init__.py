"""For each operator family, how to generate valid inputs and attributes for a requested output."""

# Importing these modules registers their families.
from onnxgraft.fuzzer.generation.families import elementwise, indexing, layers, movement, special  # noqa: F401
from onnxgraft.fuzzer.generation.families.common import populate_node

__all__ = ["populate_node"]
