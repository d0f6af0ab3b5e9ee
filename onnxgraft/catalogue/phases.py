"""The rewriting phases. This module has no imports, so that the CLI can list them without loading ONNX."""

LOWERING_PHASE = "lower"  # internal operators are expanded at its end
PRECISION_PHASE = "precision"  # skipped, with its passes, unless an enabled rule belongs to it
PHASES = ("simplify", "fuse", LOWERING_PHASE, PRECISION_PHASE, "cleanup", "device")
