import pytest

import onnxgraft
from tests.support import list_ops, parse_graph, write_pack

# The Exp is also a graph output, so the rule must add a second one.
RULE = "rule r { y = Relu(Exp(x))  y => Exp(Identity(x)) }"
GRAPH = "(float[2] x) => (float[2] e, float[2] y) { e = Exp(x) y = Relu(e) }"


@pytest.mark.parametrize(
    ("costs", "is_rewritten"), [({}, False), ({"Exp": 2}, True), ({"Exp": 100, "Relu": 500}, False)]
)
def test_profile_costs_decide_whether_a_node_may_be_duplicated(tmp_path, costs, is_rewritten):
    (tmp_path / "duplicate.graft").write_text(RULE)
    write_pack(tmp_path / "pack.json", targets=[{"name": "device", "extends": "portable", "costs": costs}])
    rules = onnxgraft.load_rules(tmp_path / "pack.json", tmp_path / "duplicate.graft")
    result = onnxgraft.optimize(parse_graph(GRAPH), target="device", rules=rules, only="duplicate", verify=False)
    assert ("Relu" not in list_ops(result.model)) == is_rewritten
