"""The partitions, CPU nodes and transfers that `analyze` predicts, against the runtime with its optimiser on."""

import json
from collections import Counter

import onnx
import onnxruntime as ort
import pytest

from onnxgraft import InputError
from onnxgraft.runtimes import open_session
from onnxgraft.runtimes.providers import find_provider
from tests.support import parse_graph, require_target_backend
from tests.validators.support import analyze_for_target, find_finding

QUANTIZATION = "float s = {0.05}, uint8 z = {128}"

# Neither device runs Hardmax or Det.
GRAPHS = {
    "chain": """(float[2,4] x) => (float[2,4] y) {
        a = Relu(x) b = Hardmax(a) c = Tanh(b) d = Hardmax(c) y = Sigmoid(d) }""",
    "parallel": """(float[2,4] x) => (float[2,4] y) {
        a = Relu(x) b = Hardmax(a) c = Tanh(x) d = Hardmax(c) e = Add(b, d) y = Mul(e, a) }""",
    "first": "(float[2,4] x) => (float[2,4] y) { a = Hardmax(x) b = Identity(a) c = Hardmax(b) y = Tanh(c) }",
    "folded": """(float[2,2] x) => (float[4] y) <float[2,2] w = {1, 2, 3, 5}, int64[1] zero = {0}> {
        d = Det(w) a = Mul(x, d) s = Shape(a) n = ReduceProd(s, zero) r = Reshape(a, n) y = Tanh(r) }""",
}
HTP_GRAPHS = {
    "fused-erf": """(float[2,4] x) => (float[2,4] y) <float r = {1.4142135}, float one = {1}, float half = {0.5}> {
        d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) g = Mul(m, half) f = Erf(g) y = Relu(f) }""",
    "dynamic-quantization": """(float[2,2] x) => (float[2,2] y)
        <int8[2,2] w = {1, -2, 3, 4}, float sw = {0.1}, int8 zw = {0}> { a, sa, za = DynamicQuantizeLinear(x)
        m = MatMulInteger(a, w, za, zw) c = Cast<to=1>(m) s = Mul(sa, sw) y = Mul(c, s) }""",
    "group": f"""(float[2,2] x) => (float[2,2] y)
        <{QUANTIZATION}, int8[2,2] w = {{1, 2, 3, 4}}, float[2] t = {{1, 2}}> {{
        q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z) v = DequantizeLinear(w, t) m = MatMul(a, v)
        r = QuantizeLinear(m, s, z) y = DequantizeLinear(r, s, z) }}""",
    "group-on-cpu": f"""(float[2,4] x) => (float[2,1] y) <{QUANTIZATION}, int64[1] k = {{1}}> {{
        a = Tanh(x) q = QuantizeLinear(a, s, z) b = DequantizeLinear(q, s, z) m = ReduceProd(b, k)
        r = QuantizeLinear(m, s, z) c = DequantizeLinear(r, s, z) y = Tanh(c) }}""",
}


def list_cpu_ops(placement):
    return Counter(location.op for location in placement.cpu_nodes)


@pytest.mark.parametrize("name", [*GRAPHS, *HTP_GRAPHS])
def test_partitions_are_those_of_the_htp(name):
    model = parse_graph((GRAPHS | HTP_GRAPHS)[name], 21)
    placement = analyze_for_target(model, "qnn-npu").placement
    session = open_session(require_target_backend("qnn-npu"), model.SerializeToString(), optimize=True, threads=1)
    assert placement.partition_count == sum(partition.is_on_device for partition in session.list_partitions())
    assert list_cpu_ops(placement) == Counter(op for op, _ in session.list_fallbacks())


@pytest.mark.parametrize("name", GRAPHS)
def test_transfers_are_the_copies_of_webgpu(name, tmp_path):
    model, provider = parse_graph(GRAPHS[name], 21), find_provider(require_target_backend("ort-webgpu"))
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "placed.onnx"), 4
    options.add_provider_for_devices([provider.plugin_device], {})
    ort.InferenceSession(model.SerializeToString(), options)
    nodes = onnx.load(tmp_path / "placed.onnx").graph.node
    directions = {"MemcpyToHost": "to-host", "MemcpyFromHost": "to-device"}
    placement = analyze_for_target(model, "ort-webgpu").placement
    expected = Counter(directions[node.op_type] for node in nodes if node.op_type in directions)
    assert Counter(transfer.direction for transfer in placement.transfers) == expected


def test_node_that_the_runtime_folds_is_no_finding():
    analysis = analyze_for_target(parse_graph(GRAPHS["folded"], 21), "qnn-npu")
    assert find_finding("unsupported-operator", analysis) is None


def test_unknown_capability_in_fuses_is_rejected(tmp_path):
    target = {"name": "mine", "extends": "qnn-npu", "fuses": ["fuse-gelus"]}
    (pack := tmp_path / "mine.json").write_text(json.dumps({"format": 2, "name": "mine", "targets": [target]}))
    with pytest.raises(InputError, match=r"target mine.*did you mean 'fuse-gelu'"):
        analyze_for_target(parse_graph(GRAPHS["chain"]), "mine", rules=[pack])


def test_target_without_a_cpu_fallback_has_no_placement():
    assert analyze_for_target(parse_graph(GRAPHS["chain"]), "openvino-cpu").to_json()["placement"] is None


def test_placement_is_reported_before_and_after_optimize():
    model = parse_graph("(float[2,4] x) => (float[2,4] y) { a = Relu(x) b = Softsign(a) y = Tanh(b) }")
    report = json.loads(json.dumps(analyze_for_target(model, "qnn-npu").to_json()))
    assert report["optimized_placement"] == {"partition_count": 1, "cpu_nodes": [], "transfers": []}
    assert report["placement"]["partition_count"] == 2
    assert report["placement"]["transfers"] == [
        {"value": "a", "type": "float[2,4]", "direction": "to-host", "byte_count": 32},
        {"value": "b", "type": "float[2,4]", "direction": "to-device", "byte_count": 32},
    ]
