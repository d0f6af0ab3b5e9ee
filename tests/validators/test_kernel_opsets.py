"""A change of opset never costs a node its kernel, and is made where it gains one."""

import pytest

import onnxgraft
from onnxgraft.dsl.source import RuleError
from tests.support import assert_same_results, list_ops, optimize_for_target, parse_graph, write_pack
from tests.validators.support import find_finding

RMS_NORM = """p = Pow(x, two) m = ReduceMean(p, last) a = Add(m, e) r = Sqrt(a) d = Div(x, r) n = Mul(d, g)"""
GELU = "d = Div(x, root) f = Erf(d) s = Add(f, one) p = Mul(x, s) n = Mul(p, half)"
CONSTANTS = """<int64[1] last = {-1}, float two = {2}, float e = {1e-5}, float root = {1.4142135}, float one = {1},
    float half = {0.5}, float[4] g = {1, 2, 3, 4}>"""
POOL = "y = MaxPool<kernel_shape=[2, 2]>(n)"
BRANCHED_POOL = """y = If(c) <then_branch = t () => (float[1,2,3,3] u) { u = MaxPool<kernel_shape=[2, 2]>(n) },
    else_branch = f () => (float[1,2,3,3] v) { v = AveragePool<kernel_shape=[2, 2]>(n) }>"""


def build_model(body, opset=18):
    return parse_graph(f"(float[1,2,4,4] x, bool c) => (float[1,2,H,W] y) {CONSTANTS} {{ {body} }}", opset)


def optimize_without_fallbacks(original, target, **options):
    result = optimize_for_target(original, target, **options)
    assert not getattr(find_finding("unsupported-operator", result), "remaining", ())
    assert_same_results(original, result.model)
    return result.model


def get_opset(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


@pytest.mark.parametrize("tail", [POOL, BRANCHED_POOL], ids=["main graph", "subgraph"])
@pytest.mark.parametrize("target", ["ort-cuda@1.23", "ort-cuda@1.24", "ort-cuda@1.30"])
def test_cuda_keeps_its_max_pool_kernel(target, tail):
    original = build_model(f"{RMS_NORM} {tail}")
    result = optimize_for_target(original, target)
    assert (get_opset(result.model), result.findings) == (18, [])


def test_cuda_raises_the_opset_where_no_kernel_is_lost():
    result = optimize_without_fallbacks(build_model(f"{RMS_NORM} y = Relu(n)"), "ort-cuda@1.30")
    assert (list_ops(result), get_opset(result)) == (["RMSNormalization", "Relu"], 23)


def test_directml_gets_the_contrib_gelu():
    result = optimize_without_fallbacks(build_model(f"{GELU} y = Relu(n)"), "directml")
    assert (result.graph.node[0].domain, list_ops(result), get_opset(result)) == ("com.microsoft", ["Gelu", "Relu"], 18)


@pytest.mark.parametrize(("form", "expected"), [("none", "Gelu"), ("tanh", "FastGelu")])
def test_standard_gelu_becomes_the_contrib_one_on_directml(form, expected):
    result = optimize_without_fallbacks(build_model(f'y = Gelu<approximate="{form}">(x)', 20), "directml")
    assert [(node.domain, node.op_type) for node in result.graph.node] == [("com.microsoft", expected)]


@pytest.mark.parametrize("opset", [22, 23])
def test_model_is_lowered_to_an_opset_that_has_its_kernels(opset):
    original = build_model(f"n = Relu(x) {POOL}", opset)
    assert get_opset(optimize_without_fallbacks(original, "directml")) == 21
    assert get_opset(optimize_without_fallbacks(original, "ort-cuda@1.30")) == 21


def test_model_is_raised_to_an_opset_that_has_its_kernels():
    original = parse_graph("(int64[2] x) => (int64[2] y) { y = Sign(x) }", 11)
    assert get_opset(optimize_without_fallbacks(original, "ort-cuda")) == 13


def test_model_is_not_lowered_if_a_node_needs_its_opset():
    result = optimize_for_target(build_model(f"n = RMSNormalization(x, g) {POOL}", 23), "ort-cuda@1.30")
    assert get_opset(result.model) == 23
    (location,) = find_finding("unsupported-operator", result).remaining
    assert location.op == "MaxPool"


def test_requested_opset_overrides_the_kernels():
    result = optimize_for_target(build_model(f"n = Relu(x) {POOL}"), "ort-cuda@1.30", opset=23)
    assert (get_opset(result.model), find_finding("unsupported-operator", result).severity) == (23, "warning")


def optimize_for_profile(directory, body, also):
    pack = write_pack(directory / "acme.json", targets=[{"name": "acme", "extends": "ort-cpu", "also": also}])
    return optimize_without_fallbacks(build_model(body), "acme", rules=onnxgraft.load_rules(pack))


@pytest.mark.parametrize(
    ("kernels", "expected_opset"),
    [
        ("float @7-21", 18),
        ("float @7-21; float16 @7-", 18),
        ("float @7-18; float @24-", 18),
        ("float @7-18; float @19-", 23),
        ("float16 @7-21; float", 23),
    ],
)
def test_limit_depends_on_the_dtype_and_stops_at_a_gap(tmp_path, kernels, expected_opset):
    result = optimize_for_profile(tmp_path, f"{RMS_NORM} y = Elu(n)", {"Elu": kernels})
    assert get_opset(result) == expected_opset


def test_new_node_raises_the_opset_to_its_first_kernel(tmp_path):
    assert get_opset(optimize_for_profile(tmp_path, f"{GELU} y = Relu(n)", {"Gelu": "float @21-"})) == 21


@pytest.mark.parametrize("is_gelu_first", [True, False])
def test_new_nodes_with_disjoint_opsets_are_not_both_built(tmp_path, is_gelu_first):
    gelu = "d2 = Div(n, root) f2 = Erf(d2) s2 = Add(f2, one) p2 = Mul(n, s2) y = Mul(p2, half)"
    norm = "p2 = Pow(n, two) m = ReduceMean(p2, last) a = Add(m, e) r = Sqrt(a) d2 = Div(n, r) y = Mul(d2, g)"
    body = f"{GELU} {norm}" if is_gelu_first else f"{RMS_NORM} {gelu}"
    result = optimize_for_profile(tmp_path, body, {"Gelu": "float @7-21"})
    standard_ops = {node.op_type for node in result.graph.node if not node.domain}
    assert len(result.graph.node) == 2
    assert ("Gelu" in standard_ops, "RMSNormalization" in standard_ops) in [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"operators": {"Relu": "float @21-7"}}, "'@21-7' is not a range of opsets"),
        ({"operators": {"Relu": "float @x"}}, "'@x' is not a range of opsets"),
        ({"operators": {}, "older_operators": {"2": {"Relu": "flaot"}}}, "unknown type 'flaot'"),
        ({"older_operators": {"2": {"Relu": "float"}}}, 'needs a list in "operators"'),
    ],
)
def test_malformed_entry_is_an_error(tmp_path, keys, message):
    with pytest.raises(RuleError, match=message):
        onnxgraft.load_rules(write_pack(tmp_path / "acme.json", targets=[{"name": "acme", **keys}]))


def test_profile_with_opset_ranges_survives_a_round_trip(tmp_path):
    entry = onnxgraft.load_rules().targets["directml"].to_json() | {"name": "acme"}
    catalogue = onnxgraft.load_rules(write_pack(tmp_path / "acme.json", targets=[entry]))
    copy, original = catalogue.get_target("acme@1.13.1"), catalogue.get_target("directml@1.13.1")
    assert (copy.operators, copy.ranged_kernels) == (original.operators, original.ranged_kernels)
