"""The bounds of lossy rules are sharp enough to refute defective recipes, and tolerate cancellation."""

import json

import hypothesis
import onnx
import pytest

import onnxgraft
from onnxgraft.authoring.rule_tests import select_rules
from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY
from onnxgraft.fuzzer.isolation import FuzzTask, run_task
from tests.support import write_pack

RECIPES = BUILTIN_DIRECTORY / "precision"
# By defect: the capability, the rule, and the edit of the recipes' source.
MUTATIONS = {
    "swapped-nibbles": (
        "quantize-blocks",
        "weights_4_bit",
        "Add(take_alternate(levels, 0, 2), Mul(take_alternate(levels, 1, 2), 16))",
        "Add(take_alternate(levels, 1, 2), Mul(take_alternate(levels, 0, 2), 16))",
    ),
    "zero-point-4-bit": ("quantize-blocks", "weights_4_bit", "steps)), 8)", "steps)), 7)"),
    "zero-point-8-bit": ("quantize-blocks", "weights_8_bit", "steps)), 128)", "steps)), 0)"),
    "missing-row-scale": ("quantize-dynamic", "int8_per_row", "steps, none), scales)", "steps, none), 1)"),
    "unguarded-zero-row": (
        "quantize-dynamic",
        "int8_per_row",
        "Div(x, scales)",
        "Mul(x, Reciprocal(Sub(scales, pow(2, -80))))",
    ),
    "unrotated-weights": ("quantize-dynamic", "int8_per_row_rotated", "rotate_weights(smooth_", "Identity(smooth_"),
    "unsmoothed-weights": ("quantize-dynamic", "int8_per_tensor_smoothed", "Mul(w, Unsqueeze(factors, [1]))", "w"),
    "halved-range": ("quantize-static", "static_conv", "-40)) / highest(T)", "-40)) / highest(T) / 2"),
}


@pytest.mark.parametrize("defect", MUTATIONS)
def test_defective_recipe_has_a_counterexample(tmp_path, defect):
    flag, rule_name, old_text, new_text = MUTATIONS[defect]
    pack = json.loads((RECIPES / "pack.json").read_text())
    capability = next(entry for entry in pack["capabilities"] if entry["flag"] == flag)
    source = "\n".join((RECIPES / name).read_text() for name in (*pack["sources"], *capability["sources"]))
    assert old_text in source
    (tmp_path / "mutant.graft").write_text(source.replace(old_text, new_text))
    mutant = capability | {"flag": "mutant", "sources": ["mutant.graft"]}
    (tested_rule,) = select_rules((write_pack(tmp_path / "pack.json", capabilities=[mutant]),), [rule_name])
    assert run_task(FuzzTask(tested_rule, 0, 32, is_verdict_only=True)).counterexample


def fuzz_lossy_rule(tmp_path, body, **capability):
    (tmp_path / "mine.graft").write_text(f"rule mine {{ {body} }}")
    entry = {"flag": "mine", "numerics": "lossy", "phase": "precision", "sources": ["mine.graft"], **capability}
    (result,) = onnxgraft.fuzz_rules(write_pack(tmp_path / "pack.json", capabilities=[entry]), examples=16)
    return result


def test_rule_without_a_bound_fails_but_its_pack_loads(tmp_path):
    result = fuzz_lossy_rule(tmp_path, "y = Tanh(x: float)  y => Sin(x)")
    assert result.problems == ["the lossy capability 'mine' has no bound to compare results with"]
    assert [remark.kind for remark in onnxgraft.check_rules(tmp_path / "pack.json").remarks] == ["bound"]


def test_l2_bound_tolerates_cancellation(tmp_path):
    """The example's result is exactly 0, and the rewritten one is not."""
    body = """y = Sub(a: float, b)  y => Sub(Mul(a, 1.001), b)
        matches "(float[3] x) => (float[3] y) { y = Sub(x, x) }" """
    result = fuzz_lossy_rule(tmp_path, body, bound={"l2": 0.002})
    assert result.passed, str(result)


def test_l2_bound_rejects_a_larger_error(tmp_path):
    result = fuzz_lossy_rule(tmp_path, "y = Neg(x: float)  y => Mul(x, -1.02)", bound={"l2": 0.01})
    assert "its relative L2 error is 0.02, and the bound's l2 is 0.01" in result.problems[0]


@pytest.mark.parametrize(("inputs", "is_passing"), [("calibration", True), ("any", False)])
def test_clipping_is_accurate_only_on_calibration_inputs(tmp_path, inputs, is_passing):
    body = 'y = Neg(x: float)  y => Neg(Clip(x, stat(x, "min"), stat(x, "max")))'
    result = fuzz_lossy_rule(tmp_path, body, bound={"l2": 0.001, "inputs": inputs})
    assert (result.passed, bool(result.counterexample)) == (is_passing, not is_passing), str(result)


def test_masked_bound_rejects_a_mask_that_no_longer_masks(tmp_path):
    body = """y = Softmax(Add(x: float, const c))  where min(c) < -1000  y => Softmax(Add(x, Max(c, -3)))
        matches "(float[N,2] x) => (float[N,2] y) <float[2] c = {0, -1e9}> { t = Add(x, c)  y = Softmax(t) }" """
    assert fuzz_lossy_rule(tmp_path, body, bound={"atol": 0, "inputs": "masked"}).counterexample


def test_matching_graphs_calibrates_a_rule():
    @hypothesis.settings(max_examples=3, deadline=None)
    @hypothesis.given(onnxgraft.matching_graphs("quantize-static/static_conv"))
    def check_graph(graph):
        assert "Conv" in onnx.printer.to_text(graph.model)

    check_graph()
