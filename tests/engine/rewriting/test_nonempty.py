"""A `nonempty` line is proven from the shapes, or else tested by an If."""

import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import assert_same_results, list_ops, load_catalogue_with, parse_graph, write_pack

# Reshape cannot infer -1 if the other dimension is 0.
RULE = "rule r { y = Flatten(Neg(x): [_, _, _])  nonempty x  y => Reshape(Neg(x), [0, -1]) }"


def optimize_with_rule(model, rule=RULE, **options):
    return onnxgraft.optimize(model, rules=load_catalogue_with(rule), **{"verify": False, **options}).model


def make_model(batch):
    return parse_graph(f"(float[{batch},2,3] x) => (float[{batch},6] y) {{ n = Neg(x) y = Flatten(n) }}")


@pytest.mark.parametrize(("batch", "expected"), [(4, ["Neg", "Reshape"]), (0, ["Neg", "Flatten"])])
def test_static_shape_needs_no_test(batch, expected):
    assert list_ops(optimize_with_rule(make_model(batch), only="mine")) == expected


@pytest.mark.parametrize("options", [{"only": "mine"}, {"verify": True}])
def test_dynamic_shape_is_tested_at_run_time(options):
    original = make_model("N")
    result = optimize_with_rule(original, **options)
    (node,) = (node for node in result.graph.node if node.op_type == "If")
    assert list_ops(onnx.helper.make_model(onnx.helper.get_node_attr_value(node, "then_branch"))) == ["Neg", "Reshape"]
    for batch in 0, 3:
        assert_same_results(original, result, {"x": np.ones((batch, 2, 3), np.float32)})
    assert str(optimize_with_rule(result, **options)).count('op_type: "If"') == 1


def test_condition_raises_the_opset_of_the_result():
    original = parse_graph("(float[N,2,3] x) => (float[N,6] y) { n = Neg(x) y = Flatten(n) }", 8)
    result = optimize_with_rule(original, only="mine", target="ort-cpu")
    assert (list_ops(result)[-1], result.opset_import[0].version) == ("If", 9)  # Greater takes int64 from opset 9
    assert_same_results(original, result)


def test_copies_of_the_original_nodes_keep_their_exclusion(tmp_path):
    late_rule = {"name": "to_mul", "match": "y = Neg(x)", "replace": "y => Mul(x, -1)"}
    late = {"flag": "late", "numerics": "exact", "phase": "device", "rules": [late_rule]}
    (tmp_path / "mine.graft").write_text(RULE)
    rules = onnxgraft.load_rules(write_pack(tmp_path / "pack.json", capabilities=[late]), tmp_path / "mine.graft")
    for globs, fired_count in ([], 2), (["late=n"], 0):
        result = onnxgraft.optimize(make_model("N"), rules=rules, enable="late", exclude_nodes=globs, verify=False)
        assert (result.fired["mine/r"], result.fired["late/to_mul"]) == (1, fired_count)


def test_replacement_by_an_input_is_tested_at_run_time():
    rule = "rule r { y = Max(x, ReduceMin(x))  nonempty x  y => x }"
    original = parse_graph("(float[N] x) => (float[N] y) { m = ReduceMin(x) y = Max(x, m) }")
    result = optimize_with_rule(original, rule, only="mine")
    assert list_ops(result) == ["Size", "Greater", "If"]
    assert_same_results(original, result)


def test_rule_does_not_fire_if_the_target_lacks_if(tmp_path):
    target = {
        "name": "flat",
        "operators": dict.fromkeys(["Neg", "Flatten", "Reshape", "Size", "Greater"], "float int64"),
    }
    (tmp_path / "mine.graft").write_text(RULE)
    rules = onnxgraft.load_rules(write_pack(tmp_path / "pack.json", targets=[target]), tmp_path / "mine.graft")
    result = onnxgraft.optimize(make_model("N"), rules=rules, target="flat", only="mine", verify=False)
    assert list_ops(result.model) == ["Neg", "Flatten"]
