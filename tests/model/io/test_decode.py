import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxgraft.errors import InputError
from onnxgraft.model.io.read import read_model
from tests.model.samples import X, encode_and_check, find_value, list_op_types, run_model
from tests.support import parse_model


@pytest.mark.parametrize(
    ("attribute", "dtype", "expected"),
    [
        ("value = int8[2] {1, -2}", TensorProto.INT8, [1, -2]),
        ("value_int = 3", TensorProto.INT64, 3),
        ("value_ints = [3, 4]", TensorProto.INT64, [3, 4]),
        ("value_ints: ints = []", TensorProto.INT64, []),
        ("value_float = 0.5", TensorProto.FLOAT, 0.5),
        ("value_floats = [0.5]", TensorProto.FLOAT, [0.5]),
        ('value_string = "é"', TensorProto.STRING, "é"),
        ('value_strings = ["a", "b"]', TensorProto.STRING, ["a", "b"]),
    ],
)
def test_constant_nodes_become_values(attribute, dtype, expected):
    model = read_model(parse_model(f"g () => (int64[?] y) {{ c = Constant<{attribute}>() y = Shape(c) }}"))
    constant = find_value(model, "c")
    assert (constant.producer, constant.dtype, constant.const.to_array().tolist()) == (None, dtype, expected)
    assert numpy_helper.to_array(encode_and_check(model).graph.initializer[0]).tolist() == expected


@pytest.mark.parametrize(("ir", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_initializer_listed_as_input_is_constant_only_before_ir_4(ir, inputs):
    model = read_model(
        parse_model("g (float[2] x, float[2] w = {3, 4}) => (float[2] y) { y = Add(x, w) }", '"": 8', ir)
    )
    assert (find_value(model, "w").const is None, len(model.graph.defaults)) == (ir == 4, ir - 3)
    proto = encode_and_check(model)
    assert [info.name for info in proto.graph.input] == inputs
    assert run_model(proto, x=X) == [[4, 2]]


def test_value_info_is_kept_but_not_trusted():
    model = read_model(parse_model("g (float[2] x) => (float[2] y) <float[N] t> { t = Neg(x) y = Abs(t) }"))
    assert (find_value(model, "t").dtype, find_value(model, "t").shape) == (0, None)
    assert encode_and_check(model).graph.value_info[0].type.tensor_type.shape.dim[0].dim_param == "N"


def test_topological_sort_includes_subgraph_captures():
    text = """g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = a () => (float[2] p) { p = Abs(u) }, else_branch = b () => (float[2] q) { q = Neg(x) }>
        u = ai.onnx.Add(t, t)
        t = Neg(x) }"""
    model = read_model(parse_model(text, '"ai.onnx": 18'))
    assert [(node.op, node.order) for node in model.graph.nodes] == [("Neg", 0), ("Add", 1), ("If", 2)]
    assert [body.owner.op for body in list(model.iter_graphs())[1:]] == ["If", "If"]
    assert run_model(encode_and_check(model), x=X, c=True) == [[2, 4]]


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("y = Neg(t)", "reads 't', which nothing defines"),
        ("t = Neg(x)", "nothing defines the graph output 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("x = Neg(x) y = Abs(x)", "'x' is defined twice"),
        ("y = Neg(t) t = Abs(y)", "cycle"),
        ("y = Neg(y)", "cycle"),
        ("y = If(x) <then_branch = a () => (float p) { p = Abs(y) }>", "cycle"),
        ("c = Constant<value = float[3] {1, 2}>() y = Neg(c)", "length 2, not 3"),
    ],
)
def test_invalid_graph_is_rejected(nodes, cause):
    with pytest.raises(InputError, match=cause):
        read_model(parse_model(f"g (float x) => (float y) {{ {nodes} }}"))


def test_sparse_tensors_round_trip():
    values, indices = numpy_helper.from_array(np.float32([5]), "s"), numpy_helper.from_array(np.int64([1]))
    sparse = helper.make_sparse_tensor(values, indices, [2])
    source = parse_model("g (float[2] x) => (float[2] y) { y = Sum(x, s, c) }")
    source.graph.sparse_initializer.append(sparse)
    source.graph.node.insert(0, helper.make_node("Constant", [], ["c"], sparse_value=sparse))
    model = read_model(source)
    assert find_value(model, "s").const is find_value(model, "c").const is None
    assert model.graph.defaults[find_value(model, "s")].to_array().tolist() == [0, 5]
    assert encode_and_check(model, check=False) == source


def test_other_domains_types_and_metadata_round_trip():
    text = """g (seq(float[2]) xs, map(int64, float) m, optional(float[1]) o) => (string[?] y) {
        [first] a, "", b = acme.Thing<none: floats = [], words = ["p", "q"], kind: type_proto = float[2]>(xs, "", m, o)
        y = ai.onnx.ml.LabelEncoder<keys_floats = [0.5], values_strings = ["half"]>(a) }"""
    source = parse_model(text, '"": 18, "ai.onnx.ml": 3, "acme": 7')
    node = source.graph.node[0]
    node.op_type = "dotted.Thing"
    node.attribute.append(helper.make_attribute("blob", b"\xff\0"))
    source.graph.value_info.append(helper.make_tensor_value_info("a", TensorProto.FLOAT, [None]))
    for part in (source, source.graph, node, source.graph.input[0], source.graph.value_info[0]):
        part.doc_string = "about"
        part.metadata_props.add(key="k", value="v")
    node.attribute[0].doc_string = "about"
    assert encode_and_check(read_model(source), check=False) == source


def test_values_referenced_by_training_info_are_preserved():
    source = parse_model(
        "g (float[2] x) => (float[2] y) <float[2] w = {3, 4}> { t = Mul(x, w) spare = Neg(t) y = Abs(t) }"
    )
    info = source.training_info.add(algorithm=onnx.parser.parse_graph("a () => (float[2] w2) { w2 = Sub(w, spare) }"))
    info.update_binding.add(key="w", value="w2")
    model = read_model(source)
    assert find_value(model, "w").const is None
    assert find_value(model, "spare").used
    model.graph.replace(find_value(model, "spare"), find_value(model, "t"))
    model.graph.remove(find_value(model, "spare").producer)
    find_value(model, "t").name = "w2"
    proto = encode_and_check(model)
    assert proto.training_info == source.training_info
    assert (proto.graph.input, proto.graph.output) == (source.graph.input, source.graph.output)
    assert [name for node in proto.graph.node for name in node.output] == ["spare", "y"]


def test_quantization_annotations_keep_their_tensors():
    source = parse_model("g (float[2] x) => (float[2] y) <float scale = {0.5}> { t = Neg(x) y = Abs(t) }")
    annotation = source.graph.quantization_annotation.add(tensor_name="t")
    annotation.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="scale")
    graph = encode_and_check(read_model(source)).graph
    assert graph.quantization_annotation == source.graph.quantization_annotation
    assert ([tensor.name for tensor in graph.initializer], list_op_types(graph), len(graph.output)) == (
        ["scale"],
        ["Neg", "Abs"],
        1,
    )


def test_long_reversed_chain_is_sorted_without_recursion():
    source = parse_model("g (float v0) => (float v5000) {}")
    source.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(5000)))
    assert list(encode_and_check(read_model(source)).graph.node) == source.graph.node[::-1]
