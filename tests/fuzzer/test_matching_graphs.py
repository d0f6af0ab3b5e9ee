"""The public Hypothesis strategy for graphs that a rule matches."""

from random import Random

import hypothesis
import pytest

import onnxgraft
from onnxgraft.runtimes import ORT_CPU, open_session

SETTINGS = hypothesis.settings(
    max_examples=30,
    database=None,
    deadline=None,
    derandomize=True,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)


@pytest.fixture
def rules(tmp_path):
    path = tmp_path / "negation.graft"
    path.write_text("""
        rule drop_negations { y = Neg(Neg(x: float))  where rank(x) >= 2  y => x }
        rule unsatisfiable { y = Neg(Neg(x))  where rank(x) < 0  y => x }
    """)
    return path


def draw_graphs(strategy):
    graphs = []

    @SETTINGS
    @hypothesis.given(strategy)
    def collect_graph(graph):
        graphs.append(graph)

    collect_graph()
    return graphs


def test_rule_fires_on_every_graph_and_the_inputs_run(rules):
    graphs = draw_graphs(onnxgraft.matching_graphs("drop_negations", rules))
    for graph in graphs:
        assert onnxgraft.optimize(graph.model, rules=rules, only="negation", verify=False).fired[
            "negation/drop_negations"
        ]
        assert open_session(ORT_CPU, graph.model.SerializeToString()).run(graph.inputs)
    assert len({graph.model.SerializeToString() for graph in graphs}) >= 15


def test_graph_shrinks_to_the_pattern(rules):
    strategy = onnxgraft.matching_graphs("drop_negations", rules)
    settings = hypothesis.settings(SETTINGS, max_examples=200)
    graph = hypothesis.find(
        strategy, lambda graph: graph.model.opset_import[0].version < 18, settings=settings, random=Random(0)
    )
    assert [node.op_type for node in graph.model.graph.node] == ["Neg", "Neg"]
    assert [array.ndim for array in graph.inputs.values()] == [2]


def test_large_builtin_pattern_passes_health_checks_and_has_no_internal_operators():
    graphs = draw_graphs(onnxgraft.matching_graphs("fuse-attention/to_attention_with_causal_mask"))
    assert len({graph.model.SerializeToString() for graph in graphs}) >= 8
    assert {opset.domain for graph in graphs for opset in graph.model.opset_import} <= {"", "com.microsoft"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("drop_negation", "did you mean 'drop_negations'"),
        ("negation", "selects 2 rules"),
        ("unsatisfiable", r"never fired on a valid graph; at best, `rank\(x\) < 0` fails"),
    ],
)
def test_name_without_exactly_one_satisfiable_rule_is_an_input_error(rules, name, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        onnxgraft.matching_graphs(name, rules)
