"""The transformations in examples/vendor are short, fire and are correct, and a wrong variant of each is refuted."""

import shutil

import pytest

import onnxgraft
from tests.support import ROOT

DIRECTORY = ROOT / "examples/vendor"

# By flag: the target, and the edit that makes the rule wrong.
EXAMPLES = {
    "fused-mlp": ("acme", "GatedMLP(x, gate, up, down)\n}", "GatedMLP(x, up, gate, down)\n}"),
    "nhwc-conv": (
        "acme",
        "strides=s, pads=p, dilations=d, group=g))",
        "strides=s, pads=p[::-1], dilations=d, group=g))",
    ),
    "outline-gate": ("portable", "Gate(x, gate, alpha=alpha)", "Gate(x, gate)"),
    "int4-weights": ("portable", "keepdims=0), 7)", "keepdims=0), 15)"),
    "unroll-lstm": ("portable", "let i, o, f, g", "let i, f, o, g"),
    "clamp-constants": ("portable", "Clip(w, lowest(float16), highest(float16))", "Neg(Clip(w, -65504, 65504))"),
}


def optimize_example(directory, flag, target):
    return onnxgraft.optimize(directory / f"{flag}.onnxtxt", rules=directory, target=target, enable=flag, strict=True)


def fuzz_example(directory, flag):
    (test,) = onnxgraft.fuzz_rules(directory, only=flag, examples=8, jobs=1, save=None)
    return test


def test_each_example_is_tested_and_takes_at_most_20_lines():
    line_counts = {path.stem: len(path.read_text().splitlines()) for path in DIRECTORY.glob("*.graft")}
    assert line_counts.keys() == {*EXAMPLES, "nms-plugin"}
    assert max(line_counts.values()) < 20  # the capability takes one more line in pack.json


@pytest.mark.parametrize("flag", EXAMPLES)
def test_example_fires_verifies_and_passes_its_rule_test(flag):
    result = optimize_example(DIRECTORY, flag, EXAMPLES[flag][0])
    assert (result.exit_code, result.verification.status, result.findings) == (0, "verified", [])
    assert result.flops["after"] > 0 or not result.flops["before"]
    test = fuzz_example(DIRECTORY, flag)
    assert test.passed and test.examples, str(test)


@pytest.fixture(scope="module")
def wrong_directory(tmp_path_factory):
    directory = shutil.copytree(DIRECTORY, tmp_path_factory.mktemp("wrong") / "vendor")
    for flag, (_, correct, wrong) in EXAMPLES.items():
        path = directory / f"{flag}.graft"
        assert path.read_text().count(correct) == 1
        path.write_text(path.read_text().replace(correct, wrong))
    return directory


@pytest.mark.parametrize("flag", EXAMPLES)
def test_wrong_variant_is_refuted(wrong_directory, flag):
    assert fuzz_example(wrong_directory, flag).counterexample


def test_plugin_without_a_body_fires_and_the_rest_is_verified():
    result = optimize_example(DIRECTORY, "nms-plugin", "tensorrt-plugins")
    assert (result.after["EfficientNMS_TRT"], result.findings) == (1, [])
    assert result.strict_failures == ["the result is unverified"]
    assert "2 of the original's 5 nodes were checked and agree" in result.verification.reason
    assert "has no body" in fuzz_example(DIRECTORY, "nms-plugin").notes[0]
