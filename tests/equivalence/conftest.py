import itertools

import numpy as np
import onnx
import pytest

from onnxgraft.equivalence.verify import verify_files
from tests.support import parse_model


@pytest.fixture
def save_model(tmp_path):
    """Write a graph given as text, with keyword arguments as its initializers."""
    numbers = itertools.count()

    def save(text, **weights):
        model = parse_model(text, '"": 18, "ai.onnx.ml": 3, "com.microsoft": 1, "acme": 1')
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
        onnx.save(model, path := tmp_path / f"model {next(numbers)}.onnx")
        return path

    return save


@pytest.fixture
def verify_bodies(save_model):
    """Verify one body against another under the same signature."""

    def verify(signature, original, result, **options):
        return verify_files(*(save_model(f"g {signature} {{ {body} }}") for body in (original, result)), **options)

    return verify
