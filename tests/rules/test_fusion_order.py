"""A simplifying capability must not defeat a later fusion."""

import pytest

import onnxgraft
from benchmarks.fusion_order import find_defeated_fusions
from tests.support import ROOT, parse_graph


@pytest.mark.parametrize("name", ["tiny_decoder", "tiny_transformer"])
def test_no_simplification_defeats_a_fusion(name):
    assert find_defeated_fusions(ROOT / f"examples/{name}.onnxtxt") == {}


def test_explain_names_the_rule_that_changed_the_graph(tmp_path):
    (rules := tmp_path / "mine.graft").write_text(
        "rule halves { y = Cos(Concat(x, x, axis=1)) y => Sin(Concat(x, x, axis=1)) }"
    )
    model = parse_graph("(float[2,3] x) => (float[3,4] y) { t = Transpose(x) c = Concat<axis=1>(t, t) y = Cos(c) }")
    (explanation,) = onnxgraft.explain(model, "halves", rules=rules)
    assert "sink-movement/sink_transposes_past_concat" in explanation.misses[0].changed_by
