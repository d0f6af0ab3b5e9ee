"""Static dimensions other than the batch change only where the repair is unambiguous."""

import numpy as np
import pytest

import onnxgraft
from tests.support import parse_graph, run_model

IMAGE = np.random.default_rng(0).normal(size=(3, 2, 6, 8)).astype(np.float32)


@pytest.mark.parametrize("shape", [(3, 2, 6, 8), ("batch", 2, "height", "width"), (-1, 2, -1, -1)])
def test_an_image_is_flattened_and_restored_at_the_new_shape(shape):
    model = parse_graph("""(float[1,2,4,4] x) => (float[1,2,4,4] y, float[1,2] mean)
        <int64[3] tokens = {1,2,16}, int64[4] grid = {1,2,4,4}, int64[2] row = {1,2}> {
        t = Reshape(x, tokens) s = Softmax(t) y = Reshape(s, grid)
        p = AveragePool<kernel_shape=[4,4]>(x) mean = Reshape(p, row) }""")
    result = onnxgraft.edit(model, shapes={"x": shape})
    assert "no reference" in result.verification.reason
    y, mean = run_model(result.model, x=IMAGE)
    np.testing.assert_allclose(y, np.exp(IMAGE) / np.exp(IMAGE).sum((2, 3), keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(mean, IMAGE.mean((2, 3)), atol=1e-6)
    assert all(isinstance(dim, type(shape[0]) if shape[0] != -1 else str) for dim in result.outputs[0].shape[2:])


def test_resize_and_uniform_constants_follow_the_image():
    model = parse_graph("""(float[1,2,2,2] x) => (float[1,3,2,2] y)
        <int64[4] size = {1,2,2,2}, float[1,1,2,2] ones = {1,1,1,1}> {
        p = MaxPool<kernel_shape=[1,2], strides=[1,2]>(x) r = Resize(p, , , size) y = Concat<axis=1>(r, ones) }""")
    (y,) = run_model(onnxgraft.edit(model, shapes={"x": (1, 2, 6, 8)}).model, x=IMAGE[:1])
    pooled = IMAGE[:1].reshape(1, 2, 6, 4, 2).max(-1).repeat(2, -1)
    np.testing.assert_array_equal(y, np.concatenate([pooled, np.ones((1, 1, 6, 8))], 1))


@pytest.mark.parametrize(
    ("body", "node"),
    [
        ("<float[4] positions = {1,2,3,4}> { y = Add(x, positions) }", "Add 'y'"),
        ("<float[4,1] w = {1,2,3,4}> { e = Exp(x) m = MatMul(e, w) y = Abs(m) }", "MatMul 'm'"),
        ("<float n = {4}> { s = ReduceSum(x) y = Div(s, n) }", "Div 'y'"),
        ("<int64[2] s = {2,2}> { y = Reshape(x, s) }", "Reshape 'y'"),
        ("<int64[1] a = {3}, int64[1] b = {4}, int64[1] k = {1}> { y = Slice(x, a, b, k) }", "Slice 'y'"),
    ],
)
def test_a_length_that_the_graph_depends_on_names_the_node(body, node):
    with pytest.raises(onnxgraft.NotEquivalentError, match=f"axis 1 of 'x' from 4 to 8: {node} "):
        onnxgraft.edit(parse_graph(f"(float[1,4] x) => (float[?,?] y) {body}"), shapes={"x": (1, 8)})


def test_dynamic_dimensions_are_renamed_or_made_static():
    model = parse_graph("(float[N,M] x, float[N,M] z) => (float[N,M] y) { y = Add(x, z) }")
    result = onnxgraft.edit(model, shapes={"x": ("batch", 5)})
    assert [port.shape for port in result.inputs] == [["batch", 5], ["N", 5]]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"xx": (1, 4)}, "did you mean 'x'"),
        ({"x": (1, 4)}, "has 3 dimensions, not 2"),
        ({"x": (0, 1, 4)}, "cannot change from 1 to 0"),
        ({"x": ("batch", "seq", 4)}, "one batch dimension"),
        ({"x": ("n", 1, "n")}, "'n' cannot replace both 1 and 4"),
    ],
)
def test_invalid_shapes_are_rejected(shapes, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        onnxgraft.edit(parse_graph("(float[1,1,4] x) => (float[1,1,4] y) { y = Exp(x) }"), shapes=shapes)
