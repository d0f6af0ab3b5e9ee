"""Tuning on real sessions, with times that are computed from a cost per operator."""

import onnx
import pytest

import onnxgraft
from onnxgraft.performance.timing import is_significant_speedup
from onnxgraft.runtimes import WorkerSession
from tests.support import list_ops, optimize_for_target, parse_graph, write_pack

SOFTSIGN = parse_graph("""(float[N,3] x) => (float[N,3] y) <float one = {1}> {
    a = Abs(x) b = Add(a, one) d = Div(x, b) y = Neg(d) }""")


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    def make_capability(flag, replace, numerics="exact"):
        rule = {"name": "neg", "match": "y = Neg(x)", "replace": f"y => {replace}"}
        return {"flag": flag, "numerics": numerics, "phase": "device", "rules": [rule]}

    capabilities = [make_capability("by-sub", "Sub(0, x)"), make_capability("by-mul", "Mul(x, -1)", "lossy")]
    validator = {"name": "neg", "when": {"target": "no-neg"}, "severity": "error", "message": "m", "cures": ["by-sub"]}
    targets = [{"name": "no-neg", "extends": "ort-cpu"}]
    path = tmp_path_factory.mktemp("pack") / "acme.json"
    return onnxgraft.load_rules(write_pack(path, capabilities=capabilities, validators=[validator], targets=targets))


@pytest.fixture
def operator_costs(monkeypatch):
    table = {}

    def time_by_operator_cost(session, feeds, runs=1):
        return [sum(table.get(op, 1) for op in list_ops(onnx.load(session._arguments[1])))] * runs

    monkeypatch.setattr(WorkerSession, "time", time_by_operator_cost)
    return table


def tune_softsign(rules, target="ort-cpu", **options):
    return optimize_for_target(SOFTSIGN, target, rules=rules, tune=True, tune_budget=600, **options)


def test_faster_selection_is_kept_and_replays(rules, operator_costs, tmp_path):
    operator_costs.update(Softsign=9, Neg=5, Mul=0)
    result = tune_softsign(rules, save_config=tmp_path / "tuned.json")
    assert list_ops(result.model) == ["Abs", "Add", "Div", "Sub"]
    kept = [(trial.flag, trial.on) for trial in result.tuning.trials if trial.kept]
    assert kept == [("by-sub", True), ("fuse-activations", False)]
    assert result.to_json()["capabilities"]["by-sub"].startswith("measured 1.40x faster on onnxruntime")
    assert optimize_for_target(SOFTSIGN, None, rules=rules, config=tmp_path / "tuned.json").model == result.model


def test_a_gain_within_noise_changes_nothing(rules, operator_costs):
    operator_costs.update(Neg=1.01)
    result = tune_softsign(rules)
    assert list_ops(result.model) == ["Softsign", "Neg"]
    assert result.tuning.inputs == "x[1, 3]"
    assert result.tuning.trials and not any(trial.kept for trial in result.tuning.trials)


def test_options_and_validators_override_speed(rules, operator_costs):
    operator_costs.update(Softsign=9, Sub=9)
    assert list_ops(tune_softsign(rules, "no-neg", enable="fuse-activations").model) == ["Softsign", "Sub"]


def test_capabilities_beyond_the_budget_are_listed(rules):
    tuning = optimize_for_target(SOFTSIGN, "ort-cpu", rules=rules, tune=True, tune_budget=1e-9).tuning
    assert tuning.trials == [] and "fuse-activations" in tuning.untried


def test_speedup_must_be_consistent_and_large_enough():
    assert is_significant_speedup([1.1] * 13 + [0.9])
    assert not is_significant_speedup([1.5] * 9 + [0.9] * 5)
    assert not is_significant_speedup([1.01] * 14)
    assert not is_significant_speedup([2.0] * 3)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [("directml", {}, "cannot tune for directml here"), ("ort-cpu", {"only": "by-sub"}, "leave nothing to choose")],
)
def test_untunable_options_are_rejected(rules, target, options, message):
    with pytest.raises(onnxgraft.InputError, match=message):
        tune_softsign(rules, target, **options)
