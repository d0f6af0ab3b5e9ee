from onnx import TensorProto

from onnxgraft.model.graph import Graph
from onnxgraft.ops.traits import is_random
from tests.ops.single_node import make_array, make_node, make_variable

X = make_array(2, 3, 4)


def test_random_nodes_are_found_in_subgraphs_and_by_dropout_mode():
    inner, outer = Graph(), Graph()
    outer.add(make_node("If", True, then_branch=inner))
    loop = make_node("Loop", body=outer)
    assert not is_random(loop)
    inner.add(make_node("Bernoulli", X))
    assert is_random(loop)
    modes = [None, False, True, make_variable((), TensorProto.BOOL)]
    assert [is_random(make_node("Dropout", X, None, mode)) for mode in modes] == [False, False, True, True]
    assert [is_random(make_node("Dropout@6", X, is_test=flag)) for flag in (0, 1)] == [True, False]
