"""The built-in `stat`, which reads `Context.read_statistic`."""

import numpy as np
import onnx
import pytest

import onnxgraft
from onnxgraft.authoring.search import parse_query
from onnxgraft.engine import BoundRule, canonicalize, iter_matches
from onnxgraft.model.io.decode import decode_model
from tests.support import load_builtin_rules, parse_graph, write_pack

GRAPH = "(float[N,3] x) => (float[N,3] y) { y = Sinh(x) }"
STATISTICS = {("x", "absmax", None): [4], ("x", "absmax", 1): [1, 4, 2], ("y", "mean", None): [0.5]}


def is_guard_true(guard):
    catalogue = load_builtin_rules()
    context = canonicalize(decode_model(parse_graph(GRAPH)), catalogue.get_target("portable"), {})

    def read_statistic(value, kind, axis):
        data = STATISTICS.get((value.name, kind, axis))
        return None if data is None else np.array(data, np.float32)

    context.read_statistic = read_statistic
    return any(iter_matches(context, BoundRule(*parse_query(catalogue, f"y = Sinh(x)  where {guard}"))))


@pytest.mark.parametrize(
    "guard",
    [
        'stat(x, "absmax") == 4',
        'stat(y, "mean") == 0.5',
        'stat(x, "absmax", 1) == [1, 4, 2]',
        'stat(x, "absmax", -1)[2] == 2',
    ],
)
def test_statistic_is_a_number_or_a_vector_along_an_axis(guard):
    assert is_guard_true(guard)
    assert not is_guard_true(f"not {guard}")


@pytest.mark.parametrize(
    "call", ['stat(x, "min")', 'stat(x, "absmax", 0)', 'stat(x, "absmax", 2)', 'stat(x, "median")']
)
def test_missing_or_invalid_statistic_is_undecidable(call):
    assert not is_guard_true(f"{call} > 0")
    assert not is_guard_true(f"not {call} > 0")


@pytest.mark.parametrize(
    "body",
    [
        'where stat(x, "absmax") < 0.1  y => x',
        'let scale = stat(x, "absmax")  y => Mul(x, scale)',
        'y => Mul(x, stat(x, "absmax"))',
    ],
)
@pytest.mark.parametrize("phase", ["simplify", "precision"])
def test_explain_names_the_options_that_collect_statistics(tmp_path, body, phase):
    (tmp_path / "mine.graft").write_text(f"rule mine {{ y = Sinh(x)  {body} }}")
    capability = {"flag": "own", "numerics": "lossy", "bound": {"l2": 0.1}, "phase": phase, "sources": ["mine.graft"]}
    pack = write_pack(tmp_path / "pack.json", capabilities=[capability])
    (explanation,) = onnxgraft.explain(parse_graph(GRAPH), "own/mine", rules=pack)
    assert not explanation.fired
    assert "only --max-error and --precision collect" in str(explanation.to_json())


def test_find_names_the_options_that_collect_statistics():
    matches = onnxgraft.find(parse_graph(GRAPH), 'y = Sinh(x)  where stat(x, "absmax") < 0.1')
    assert matches == []
    assert "only --max-error and --precision collect" in str(matches.misses[0].to_json())


@pytest.mark.parametrize(
    ("rule_name", "is_candidate"),
    [("int8_per_row", True), ("store-float16/store_weights_in_half", True), ("int8_per_row_smoothed", False)],
)
def test_explain_traces_a_recipe_without_its_competitors(rule_name, is_candidate):
    model = parse_graph("(float[N,16] x) => (float[N,16] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((16, 16), 0.1, np.float32), "w"))
    (explanation,) = onnxgraft.explain(model, rule_name, target="ort-cpu")
    assert (len(explanation.fired), explanation.taken) == (is_candidate, {})
    assert is_candidate or "only --max-error and --precision collect" in str(explanation.to_json())
