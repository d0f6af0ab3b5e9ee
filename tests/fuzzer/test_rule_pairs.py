"""Plausible but wrong rules are refuted at the default settings, and their paired correct rules pass."""

from pathlib import Path

import pytest

import onnxgraft

RULE_PAIRS = Path(__file__).with_name("rule_pairs")
DEFECTS = [
    rule.name.removeprefix("wrong_")
    for capability, rule in onnxgraft.load_rules(RULE_PAIRS).list_rules()
    if capability.pack == "rule_pairs" and rule.name.startswith("wrong_")
]


@pytest.fixture(scope="module")
def results():
    return {result.rule.partition("/wrong_")[2]: result for result in onnxgraft.fuzz_rules(RULE_PAIRS, only="wrong_*")}


@pytest.mark.parametrize("defect", DEFECTS)
def test_wrong_rule_has_a_counterexample(results, defect):
    assert not results[defect].passed
    assert results[defect].counterexample, str(results[defect])


test_paired_correct_rule_passes = onnxgraft.pytest_cases(RULE_PAIRS, only="right_*", examples=24)
