"""Generated inputs are sized from the graph, within a budget of FLOPs and memory."""

import numpy as np
import pytest

import onnxgraft
from onnxgraft.equivalence.inputs.budget import WorkBudget
from onnxgraft.equivalence.inputs.generator import InputGenerator
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.model.io.read import read_model
from tests.support import parse_graph

LATENT_ATTENTION = """(float[N,4,H,W] x, float[512,4,1,1] w) => (y) <int64[3] s = {0, 512, -1}> {
    c = Conv(x, w) r = Reshape(c, s) t = Transpose<perm=[0,2,1]>(r) y = MatMul(t, r) }"""


def list_shapes(text):
    """The shape of the first input in each scenario."""
    model = read_model(proto := parse_graph(text))
    generator = InputGenerator(model, get_input_specs(model), {}, WorkBudget(model, lambda: read_model(proto)))
    return [next(iter(next(scenario).feeds.values())).shape for scenario in generator.generate_scenarios()]


def test_images_shrink_where_the_graph_is_costly():
    assert list_shapes("(float[N,4,H,W] x, float[8,4,1,1] w) => (y) { y = Conv(x, w) }")[0] == (2, 4, 64, 96)
    assert list_shapes(LATENT_ATTENTION)[0] == (2, 4, 16, 24)


@pytest.mark.parametrize(("dims", "shape"), [("3,H,W", (3, 64, 96)), ("H,W,3", (64, 96, 3))])
def test_an_image_without_a_batch_axis_is_sized_as_an_image(dims, shape):
    text = f"""(float[{dims}] x) => (y) <int64[1] zero = {{0}}> {{
        u = Unsqueeze(x, zero) y = MaxPool<kernel_shape=[2,2]>(u) }}"""
    assert list_shapes(text)[0] == shape


def test_a_costly_model_runs_fewer_scenarios_but_both_values_of_a_flag():
    text = """(float[N,512,512] x%s) => (y) { a = MatMul(x, x) %s y = Relu(a) }"""
    layers = " ".join(f"b{index} = MatMul(x, x)" for index in range(50))
    assert [shape[0] for shape in list_shapes(text % ("", layers))] == [2]
    assert [shape[0] for shape in list_shapes(text % (", bool flag", layers))] == [2, 1]


def test_an_input_beyond_the_memory_budget_is_unverified_with_advice():
    model = parse_graph("(float[N,3,16384,17408] x) => (float[N,3,16384,17408] y) { i = Identity(x) y = Relu(i) }")
    verification = onnxgraft.optimize(model).verification
    assert verification.status == "unverified" and "a tensor of 3.2 GiB" in verification.reason
    assert "--inputs" in verification.advice


def test_verify_dims_choose_the_inputs_and_leave_the_model_dynamic():
    model = parse_graph("(float[N,S] x) => (float[N,S] y) { i = Identity(x) y = Relu(i) }")
    result = onnxgraft.optimize(model, verify_dims={"S": 300})
    assert {binding.dims["S"] for binding in result.verification.bindings} == {300}
    assert result.model.graph.input == model.graph.input
    with pytest.raises(onnxgraft.InputError, match="no input has the dimension 'T'"):
        onnxgraft.optimize(model, verify_dims={"T": 3})
    with pytest.raises(onnxgraft.InputError, match="'S' is made static"):
        onnxgraft.optimize(model, dims={"S": 2}, verify_dims={"S": 3})


@pytest.mark.parametrize("inputs", [None, {"x": np.ones((2, 4))}])
def test_bfloat16_is_verified_as_float32(inputs):
    text = "(bfloat16[N,4] x) => (bfloat16[N,4] y) { e = Erf(x) i = Identity(e) y = %s(i) }"
    verification = onnxgraft.optimize(parse_graph(text % "Tanh"), inputs=inputs).verification
    assert verification.status == "verified" and "as float32" in verification.reason
    assert onnxgraft.verify(parse_graph(text % "Tanh"), parse_graph(text % "Exp"), inputs=inputs).status == "failed"
