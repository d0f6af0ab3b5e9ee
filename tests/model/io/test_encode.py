import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

from onnxgraft.errors import GraftError
from onnxgraft.model.dims import create_symbol, create_unknown_dim
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.read import read_model
from onnxgraft.model.tensor import Tensor
from tests.model.samples import X, encode_and_check, find_value, list_op_types, run_model
from tests.support import parse_model

CHAIN = "g (float[2] x) => (float[2] y, float[2] z) { t = Neg(x) y = Abs(t) z = Relu(t) }"
BRANCHES = """g (float[2] x, bool c) => (float[2] y)
    <float[2] both = {1, 2}, float[2] one = {3, 4}, int64[1] shape = {2}, float idle = {0}> {
    t = Neg(x)
    y = If(c) <then_branch = a () => (float[2] r) { s = Sum(t, both, one) r = Reshape(s, shape) },
               else_branch = b () => (float[2] r) { s = Mul(t, both) r = Reshape(s, shape) }> }"""


def replace_value(model, name, new):
    old = find_value(model, name)
    graph = old.producer.graph
    graph.replace(old, new)
    graph.remove(old.producer)


def insert_node(model, name, op, inputs, attrs=None, extra_outputs=0):
    """Compute the value `name` by a new node."""
    node = model.graph.add(Node(op, inputs, attrs or {}, [Value() for _ in range(1 + extra_outputs)]))
    replace_value(model, name, node.outputs[0])
    return node


@pytest.mark.parametrize(
    ("pick", "identities", "expected"),
    [
        (lambda model: find_value(model, "t"), 0, [-1, 2]),
        (lambda model: find_value(model, "x"), 1, [1, -2]),
        (lambda model: find_value(model, "z"), 1, [0, 2]),
        (lambda model: Value("y", Tensor.from_array(np.float32([7, 8]))), 0, [7, 8]),
    ],
)
def test_outputs_keep_their_names(pick, identities, expected):
    source = parse_model(CHAIN)
    model = read_model(source)
    replace_value(model, "y", pick(model))
    proto = encode_and_check(model)
    assert (proto.graph.input, proto.graph.output) == (source.graph.input, source.graph.output)
    assert list_op_types(proto.graph).count("Identity") == identities
    assert run_model(proto, x=X) == [expected, [0, 2]]


def test_an_input_that_is_an_output_and_a_repeated_output_need_no_identity():
    source = parse_model("g (float[2] x) => (float[2] x, float[2] y, float[2] y) { y = Neg(x) }")
    assert list_op_types(encode_and_check(read_model(source)).graph) == ["Neg"]


@pytest.mark.parametrize("preferred_name", ["x", "y", "r", "s", "both", ""])
def test_preferred_name_never_shadows_another_value(preferred_name):
    model = read_model(parse_model(BRANCHES))
    find_value(model, "t").name = preferred_name
    proto = encode_and_check(model)
    assert (run_model(proto, x=X, c=True), run_model(proto, x=X, c=False)) == ([[3, 8]], [[-1, 4]])


def test_subgraph_returns_outer_value_through_identity():
    model = read_model(parse_model(BRANCHES))
    replace_value(model, "r", find_value(model, "t"))
    assert run_model(encode_and_check(model), x=X, c=True) == [[-1, 2]]


def test_constants_go_to_innermost_graph_and_shapes_to_every_subgraph():
    graph = encode_and_check(read_model(parse_model(BRANCHES))).graph
    graphs = (graph, *(attr.g for attr in graph.node[1].attribute))
    assert [[tensor.name for tensor in g.initializer] for g in graphs] == [["both"], ["one", "shape"], ["shape_1"]]


def test_subgraph_of_custom_operator_keeps_shadowing_names():
    text = "g (float ids) => (float y) { y = acme.Search<step = s (float ids) => (float p) { p = Neg(ids) }>(ids) }"
    body = encode_and_check(read_model(parse_model(text, '"": 18, "acme": 1'))).graph.node[0].attribute[0].g
    assert (body.input[0].name, body.node[0].input) == ("ids", ["ids"])


def test_only_optional_outputs_stay_unnamed():
    model = read_model(parse_model(CHAIN))
    x, one = find_value(model, "x"), Value("", Tensor.from_array(np.int64([2])))
    insert_node(model, "y", "TopK", [x, one], extra_outputs=1)
    insert_node(model, "z", "Dropout", [x, None, None], extra_outputs=1)
    nodes = {node.op_type: node for node in encode_and_check(model).graph.node}
    assert nodes["TopK"].output == ["y", "topk"]
    assert (nodes["Dropout"].input, nodes["Dropout"].output) == (["x"], ["z"])


def test_attribute_types_follow_the_schema():
    model = read_model(parse_model(CHAIN))
    insert_node(model, "y", "LeakyRelu", [find_value(model, "x")], {"alpha": 2})
    proto = encode_and_check(model)
    assert next(node for node in proto.graph.node if node.attribute).attribute[0].type == AttributeProto.FLOAT
    assert run_model(proto, x=X)[0] == [1, -4]


@pytest.mark.parametrize("ir", [8, 10])
def test_new_nodes_are_named_and_name_their_rule(ir):
    source = parse_model(CHAIN, ir=ir)
    for node in source.graph.node:
        node.name = "y/Exp"
    model = read_model(source)
    insert_node(model, "y", "Exp", [find_value(model, "x")]).rule = "my_rule"
    nodes = {node.op_type: node for node in encode_and_check(model).graph.node}
    assert {op: node.name for op, node in nodes.items()} == {"Neg": "y/Exp", "Exp": "y/Exp_1", "Relu": "z/Relu"}
    notes = (
        [f"{entry.key}: {entry.value}" for entry in nodes["Exp"].metadata_props]
        if ir == 10
        else [nodes["Exp"].doc_string]
    )
    assert notes == ["onnxgraft.rule: my_rule"]


def test_proven_shapes_replace_hints():
    model = read_model(parse_model("g (float[N, ?, 3] x) => (float[N, ?, 3] y) <float[9] t> { t = Neg(x) y = Abs(t) }"))
    find_value(model, "t").dtype, find_value(model, "t").shape = (
        TensorProto.FLOAT,
        (create_symbol("N"), create_unknown_dim(), 3),
    )
    assert encode_and_check(model).graph.value_info == [
        helper.make_tensor_value_info("t", TensorProto.FLOAT, ["N", None, 3])
    ]


def test_the_ir_version_follows_the_opset():
    model = read_model(parse_model(CHAIN, '"": 13', ir=7))
    model.opsets[""] = 21
    assert (encode_and_check(model).ir_version, encode_and_check(model).opset_import[0].version) == (10, 21)


def test_value_without_producer_raises():
    model = read_model(parse_model(CHAIN))
    model.graph.remove(find_value(model, "t").producer)
    with pytest.raises(GraftError, match="'t'"):
        to_proto(model)
