"""The files that onnxgraft 0.1.0 wrote, and the examples in its docs, work unchanged.

Never update `release_0_1/`. Its `docs/` has the code blocks of the released pages, without the output shown there.
"""

import json
from pathlib import Path

import pytest

import onnxgraft
from onnxgraft.dsl.former_names import load_former_names
from tests.doc_examples import run_examples
from tests.support import ROOT, list_ops, parse_graph

RELEASE = Path(__file__).with_name("release_0_1")


@pytest.mark.parametrize("page", sorted(RELEASE.glob("docs/*.md")), ids=lambda page: page.stem)
def test_released_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_saved_config_replays_its_target_dims_and_capabilities():
    config = RELEASE / "acme.config.json"
    result = onnxgraft.optimize(ROOT / "examples/tiny_transformer.onnxtxt", config=config)
    assert (result.target.spec, result.verification.status) == ("acme-npu@3.1", "verified")
    assert [dim.dim_value for dim in result.model.graph.input[0].type.tensor_type.shape.dim] == [1, 128]
    assert result.to_json()["capabilities"] == json.loads(config.read_text())["capabilities"]
    assert result.fired["transpose-twice/transpose_twice"] == 1


def test_scaffolded_pack_loads_and_fires():
    model = parse_graph("(float[2] a, float[2] b) => (float[2] y) { c = Exp(a)  d = Exp(b)  y = Mul(c, d) }")
    assert list_ops(onnxgraft.optimize(model, rules=RELEASE / "my-rules").model) == ["Add", "Exp"]
    assert not onnxgraft.check_rules(RELEASE / "my-rules").remarks


def test_probed_profile_loads_and_limits_the_operators():
    options = {"rules": RELEASE / "my-cpu.probe.json", "target": "my-cpu"}
    assert not onnxgraft.analyze(parse_graph("(float[2] x) => (float[2] y) { y = Erf(x) }"), **options).findings
    model = parse_graph("(bfloat16[2] x) => (bfloat16[2] y) { y = Erf(x) }")
    assert [finding.validator for finding in onnxgraft.analyze(model, **options).findings] == ["unsupported-operator"]


def test_counterexample_of_a_renamed_builtin_rule_replays():
    result = onnxgraft.replay(RELEASE / "match-attention.absorb_cap.json")
    assert (result.rule, result.examples, result.problems) == ("match-attention/absorb_softcap", 1, [])


def test_pack_that_uses_renamed_builtin_definitions_passes_its_tests():
    results = onnxgraft.fuzz_rules(RELEASE / "shared-definitions.graft", examples=4, jobs=1)
    assert [(result.problems, result.examples > 0) for result in results] == [([], True)] * 2


def test_renamed_rule_is_explained_under_its_former_name():
    (explanation,) = onnxgraft.explain(parse_graph("(float[2] x) => (y) { n = Neg(x)  y = Add(x, n) }"), "add_negated")
    assert explanation.fired == ["Add 'y'"]


def test_every_former_name_maps_to_a_current_one():
    catalogue, former_names = onnxgraft.load_rules(), load_former_names()
    assert set(former_names["rules"].values()) <= {rule.name for _, rule in catalogue.list_rules()}
    assert set(former_names["operators"].values()) <= catalogue.operators.keys()
