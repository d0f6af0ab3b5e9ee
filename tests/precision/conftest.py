import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from tests.support import parse_graph


def make_model(text, **weights):
    model = parse_graph(text)
    model.graph.initializer.extend(numpy_helper.from_array(np.float32(array), name) for name, array in weights.items())
    return model


@pytest.fixture
def create_model():
    return make_model


@pytest.fixture
def mlp(tmp_path):
    """The path of three dense layers. `y` follows the first two, and `z` the third alone."""
    generator = np.random.default_rng(0)
    model = make_model(
        """(float[N,64] x) => (float[N,32] y, float[N,32] z) {
            h = MatMul(x, up)  b = Add(h, bias)  r = Relu(b)  y = MatMul(r, down)  z = MatMul(x, side) }""",
        up=generator.normal(size=(64, 256)),
        bias=generator.normal(size=256),
        down=generator.normal(size=(256, 32)),
        side=generator.normal(size=(64, 32)),
    )
    onnx.save(model, path := tmp_path / "mlp.onnx")
    return path


@pytest.fixture
def samples(tmp_path):
    """A directory of nine batches for an input `x` of 64 features."""
    generator = np.random.default_rng(1)
    (directory := tmp_path / "samples").mkdir()
    for index in range(9):
        np.savez(directory / f"{index}.npz", x=generator.normal(size=(48, 64)).astype(np.float32))
    return directory
