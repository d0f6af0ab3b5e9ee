"""The driver's hooks: the predicate, candidate enumeration, and partial runs."""

import json

import pytest

import onnxgraft
from onnxgraft.catalogue.phases import PHASES
from onnxgraft.catalogue.selection import select_capabilities
from onnxgraft.engine import RuleSet, create_rewriter
from onnxgraft.engine.passes.registry import PASSES
from onnxgraft.model.io.read import read_model
from tests.support import ROOT, parse_graph, write_pack

RULES = """
operator Twice(x) { return Add(x, x) }
rule introduce { y = Mul(x, 2)  y => Twice(x) }
"""
PRECISION_RULES = """
rule as_sum { y = Add(x, x)  y => Sum(x, x) }
rule as_sub { y = Add(x, x)  y => Sub(x, Neg(x)) }
"""
GRAPH = "(float[2] x) => (float[2] y) <float two = {2}> { a = Mul(x, two) y = Mul(a, two) }"


@pytest.fixture
def rewriter(tmp_path):
    (tmp_path / "fuse.graft").write_text(RULES)
    (tmp_path / "precision.graft").write_text(PRECISION_RULES)
    capabilities = [
        {
            "flag": f"test-{phase}",
            "description": "Test.",
            "numerics": "exact",
            "phase": phase,
            "sources": [f"{phase}.graft"],
        }
        for phase in ("fuse", "precision")
    ]
    catalogue = onnxgraft.load_rules(write_pack(tmp_path / "pack.json", capabilities=capabilities))
    target = catalogue.targets["portable"]
    enabled = select_capabilities(catalogue, target, only=["test-fuse", "test-precision"])
    return create_rewriter(read_model(parse_graph(GRAPH)), enabled, target, RuleSet(catalogue.operators))


def list_ops(rewriter):
    return [node.op for node in rewriter.context.model.graph.sort()]


def test_run_resumes_after_the_last_phase_that_ran(rewriter):
    phases = []
    rewriter.run(phases.append, until="lower")
    assert (phases, list_ops(rewriter)) == (["simplify", "fuse", "lower"], ["Add", "Add"])
    rewriter.run(phases.append)
    assert (tuple(phases), list_ops(rewriter)) == (PHASES, ["Sum", "Sum"])


def test_candidates_are_enumerated_without_editing_the_graph(rewriter):
    rewriter.run(until="lower")
    candidates = list(rewriter.iter_candidates("precision"))
    assert [(rule.name, match.roots[0].name, [node.op for node in plan.added]) for rule, match, plan in candidates] == [
        (f"test-precision/{name}", root, added_ops)
        for root in ("a", "y")
        for name, added_ops in (("as_sum", ["Sum"]), ("as_sub", ["Neg", "Sub"]))
    ]
    assert all([old for old, _ in plan.pairs] == match.roots for _, match, plan in candidates)
    assert list_ops(rewriter) == ["Add", "Add"]
    assert [len(node.inputs[0].uses) for node in rewriter.context.model.iter_nodes()] == [1, 1]


def test_predicate_selects_a_rule_for_each_root(rewriter):
    rewriter.run(until="lower")
    rewriter.set_predicate(lambda rule, match: (rule.name, match.roots[0].name) == ("test-precision/as_sub", "y"))
    rewriter.run_rules("precision")
    assert list_ops(rewriter) == ["Add", "Neg", "Sub"]
    rewriter.set_predicate(None)
    rewriter.run_rules("precision")
    assert list_ops(rewriter) == ["Sum", "Neg", "Sub"]


def test_schema_lists_every_phase_and_pass():
    definitions = json.loads((ROOT / "onnxgraft/rules/pack.schema.json").read_text())["$defs"]
    assert tuple(definitions["phase"]["enum"]) == PHASES
    assert set(definitions["capability"]["properties"]["pass"]["enum"]) == PASSES.keys()
