"""The autoconf loop, on targets that a pack adds."""

import pytest

import onnxgraft
from tests.support import assert_same_results, list_ops, optimize_for_target, parse_graph, write_pack
from tests.validators.support import analyze_for_target, find_finding

NEG = parse_graph("(float[2] x) => (float[2] y) { y = Neg(x) }")


def make_workaround(flag, match, replace, **keys):
    rule = {"name": flag.replace("-", "_"), "match": f"y = {match}", "replace": f"y => {replace}"}
    return {"flag": flag, "numerics": "exact", "phase": "device", "rules": [rule], **keys}


def make_validator(op, *workarounds, **when):
    return {
        "name": f"no-{op.lower()}",
        "when": when,
        "match": f"y = {op}(*_)",
        "severity": "error",
        "message": f"{op} hangs.",
        "cures": workarounds,
    }


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    names = ("chain", "cycle", "stuck", "lossy", "idle")
    return onnxgraft.load_rules(
        write_pack(
            tmp_path_factory.mktemp("pack") / "acme.json",
            targets=[{"name": name, "runtime": "Acme", "device": name.upper(), "vendor": "ACME"} for name in names],
            capabilities=[
                make_workaround("neg-to-sub", "Neg(x)", "Sub(0, x)"),
                make_workaround("sub-to-mul", "Sub(0, x)", "Mul(x, -1)"),
                make_workaround("sub-to-neg", "Sub(0, x)", "Neg(x)"),
                make_workaround("neg-to-div", "Neg(x)", "Div(x, -1)", numerics="lossy"),
                make_workaround("abs-to-max", "Abs(x)", "Max(x, Neg(x))"),
                make_workaround("flip-sub", "Sub(0, x)", "Sub(Mul(x, -1), 0)"),
            ],
            validators=[
                make_validator("Neg", "neg-to-sub", runtime="ACME", device=["Chain", "cycle", "stuck"], version="<2"),
                make_validator("Sub", "sub-to-mul", vendor="acme", device="chain"),
                make_validator("Sub", "sub-to-neg", target="cycle") | {"name": "no-sub-either"},
                make_validator("Sub", "flip-sub", target="stuck") | {"name": "no-sub-at-all"},
                make_validator("Neg", "neg-to-div", target="lossy") | {"name": "slow-neg"},
                make_validator("Neg", "abs-to-max", target="idle") | {"name": "odd-neg"},
            ],
        )
    )


def count_rewrites(model, target, **options):
    steps = []
    optimize_for_target(model, target, progress=steps.append, **options)
    return steps.count("rewriting (simplify)")


def test_workaround_can_require_another(rules):
    result = optimize_for_target(NEG, "CHAIN", rules=rules, verify=True)
    assert (list_ops(result.model), result.exit_code, result.verification.status) == (["Mul"], 0, "verified")
    assert [(finding.validator, finding.cured_by) for finding in result.findings] == [
        ("no-neg", ("neg-to-sub",)),
        ("no-sub", ("sub-to-mul",)),
    ]
    assert result.to_json()["capabilities"]["sub-to-mul"] == "cures no-sub at 1 location(s): Sub hangs."


def test_analysis_lists_workarounds_without_changing_the_model(rules):
    before = NEG.SerializeToString()
    found = analyze_for_target(NEG, "chain@1.9", rules=rules)
    assert (list(found.capabilities), found.exit_code) == (["neg-to-sub", "sub-to-mul"], 1)
    assert NEG.SerializeToString() == before
    assert analyze_for_target(NEG, "chain@2.0", rules=rules).exit_code == 0


def test_disable_overrides_autoconf(rules):
    result = optimize_for_target(NEG, "chain", rules=rules, disable="neg-to-sub")
    assert (list_ops(result.model), result.exit_code) == (["Neg"], 1)
    assert find_finding("no-neg", result).advice == "'neg-to-sub' would help, but is disabled"


def test_only_enables_no_workaround(rules):
    assert list_ops(optimize_for_target(NEG, "chain", rules=rules, only="neg-to-sub").model) == ["Sub"]


def test_lossy_workaround_is_only_suggested(rules):
    result = optimize_for_target(NEG, "lossy", rules=rules)
    assert list_ops(result.model) == ["Neg"]
    assert "--enable neg-to-div" in find_finding("slow-neg", result).advice
    assert list_ops(optimize_for_target(NEG, "lossy", rules=rules, enable="neg-to-div").model) == ["Div"]


def test_cycling_workarounds_terminate(rules):
    result = optimize_for_target(NEG, "cycle", rules=rules)
    assert_same_results(NEG, result.model)
    assert result.exit_code == 1
    assert find_finding("no-sub-either", result).advice == "'sub-to-neg' is disabled, because it cycles with neg-to-sub"


def test_ineffective_workaround_is_reported(rules):
    result = optimize_for_target(NEG, "stuck", rules=rules)
    assert find_finding("no-sub-at-all", result).advice == "'flip-sub' is enabled, and did not fix it"


def test_model_is_rewritten_again_only_for_an_applicable_workaround(rules):
    assert count_rewrites(NEG, "idle", rules=rules) == 1
    assert count_rewrites(NEG, "chain", rules=rules) == 3


@pytest.mark.parametrize("target", ["portable", "ort-cpu", "tensorrt"])
def test_findings_without_a_workaround_cause_no_second_rewrite(target):
    text = """(float[] x, bfloat16[2,2] b) => (float[] y, bfloat16 d, float[300,300] z) <int64[2] s = {300, 300}> {
        y = Relu(x) d = Det(b) z = ConstantOfShape(s) }"""
    assert optimize_for_target(parse_graph(text), target).findings
    assert count_rewrites(parse_graph(text), target) == 1


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"validators": [make_validator("Neg", "untie-matmuls")]}, "did you mean 'untie-matmul'"),
        ({"validators": [make_validator("Neg", version="2025")]}, "not a version range"),
        ({"validators": [{"name": "v", "severity": "info", "message": "m"}]}, 'needs "match"'),
        ({"targets": [{"name": "t", "extends": "ort-cpus"}]}, "did you mean 'ort-cpu'"),
        ({"targets": [{"name": "t", "extends": "ort-cpu", "without": ["Reluu"]}]}, "did you mean 'Relu'"),
        ({"targets": [{"name": "t", "also": {"Relu": "*"}}]}, "change a list of operators"),
        ({"targets": [{"name": "t", "operators": {"Relu": "real"}}]}, "unknown type 'real'"),
        ({"targets": [{"name": "auto"}]}, "choose another name"),
    ],
)
def test_a_bad_pack_names_file_and_cause(tmp_path, parts, message):
    with pytest.raises(onnxgraft.InputError, match=message) as caught:
        onnxgraft.load_rules(write_pack(tmp_path / "acme.json", **parts))
    assert "acme.json" in str(caught.value)
