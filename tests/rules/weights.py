"""Graphs in ONNX text whose weights are too many to write out."""

import numpy as np


def declare_weights(**shapes):
    """Declare float constants of these shapes, with random values: `declare_weights(w=[2, 3])`."""
    generator = np.random.default_rng(0)
    return ", ".join(
        f"float{list(shape)} {name} = {{{', '.join(f'{v:.3f}' for v in generator.uniform(0.2, 1, np.prod(shape)))}}}"
        for name, shape in shapes.items()
    )
