"""The capabilities that change a decoder's interface, checked against the original without the adapter."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxgraft
from onnxgraft.errors import InputError
from tests.support import ROOT, list_ops, load_builtin_rules, optimize_for_target, parse_graph, run_model

TEXT = (ROOT / "examples/tiny_decoder.onnxtxt").read_text()
LAST_TOKEN, BOTH = ["last-token-logits"], ["last-token-logits", "shared-kv-cache"]
VARIANTS = {
    "guarded": {},
    "lowest mask value": {"masked = {-inf}": "masked = {-3.40282347e38}", "MatMul(finite,": "MatMul(probabilities,"},
    "sliding window": {
        "causal = LessOrEqual(key_positions, query_positions)": """past = LessOrEqual(key_positions, query_positions)
            first = Sub(query_positions, two)
            recent = GreaterOrEqual(key_positions, first) causal = And(past, recent)"""
    },
    "one future key": {
        "query_range = Range(past_length, total_length, one)": """own = Range(past_length, total_length, one)
            query_range = Add(own, one)"""
    },
}


def parse_decoder(variant="guarded"):
    text = TEXT
    for old, new in VARIANTS[variant].items():
        assert old in text
        text = text.replace(old, new)
    return onnx.parser.parse_model(text)


def iter_step_outputs(model, is_shared):
    """Yield the mask and the outputs of each step of a left-padded batch. Shared buffers are bound in place."""
    session = ort.InferenceSession(model.SerializeToString())
    tokens, mask = np.random.default_rng(0).integers(32, size=(2, 11)), np.ones((2, 11), np.int64)
    mask[1, :3] = 0
    names = [spec.name for spec in session.get_inputs()[3:]]
    cache = [ort.OrtValue.ortvalue_from_numpy(np.full((2, 1, 13 * is_shared, 8), np.nan, "f")) for _ in names]
    for start, stop in (0, 6), (6, 7), (7, 10), (10, 11):
        binding = session.io_binding()
        binding.bind_cpu_input("input_ids", tokens[:, start:stop].copy())
        binding.bind_cpu_input("attention_mask", mask[:, :stop].copy())
        binding.bind_cpu_input("position_ids", np.maximum(mask.cumsum(1) - 1, 0)[:, start:stop].copy())
        binding.bind_output("logits")
        for name, past in zip(names, cache, strict=True):
            binding.bind_ortvalue_input(name, past)
            present_name = name.replace("past_key_values", "present")
            binding.bind_ortvalue_output(present_name, past) if is_shared else binding.bind_output(present_name)
        session.run_with_iobinding(binding)
        logits, *presents = (value.numpy().copy() for value in binding.get_outputs())
        cache = cache if is_shared else [ort.OrtValue.ortvalue_from_numpy(present) for present in presents]
        yield mask[:, :stop], logits, np.stack(presents)[:, :, 0, :stop]


@pytest.mark.parametrize(
    ("variant", "flags", "target", "kernel_count"),
    [
        ("guarded", BOTH, "ort-cpu", 2),
        ("guarded", BOTH, "ort-cpu@1.30", 0),
        ("guarded", BOTH, "portable", 0),
        ("guarded", LAST_TOKEN, "ort-cpu", 1),
        ("lowest mask value", BOTH, "ort-cpu", 2),
        ("lowest mask value", LAST_TOKEN, "ort-cpu", 0),
        ("sliding window", BOTH, "ort-cpu", 2),
        ("one future key", BOTH, "ort-cpu", 0),
    ],
)
def test_generation_matches_the_original(variant, flags, target, kernel_count):
    original, is_shared = parse_decoder(variant), flags == BOTH
    result = optimize_for_target(original, target, enable=flags).model
    onnx.checker.check_model(result, full_check=True)
    assert list_ops(result).count("GroupQueryAttention") == kernel_count
    steps = zip(iter_step_outputs(original, False), iter_step_outputs(result, is_shared), strict=True)
    for (mask, expected_logits, expected_cache), (_, logits, cache) in steps:
        np.testing.assert_allclose(logits, expected_logits[:, -1:], atol=1e-4, strict=True)
        is_specified = (mask == 1) | (not is_shared)
        np.testing.assert_allclose(cache[:, is_specified], expected_cache[:, is_specified], atol=1e-4)
        assert np.isfinite(cache).all()


def test_expanded_cache_reaches_the_kernel_without_a_transpose():
    original = parse_graph(
        """(float[B,2,S,8] q, float[B,2,P,8] past_k, float[B,2,P,8] past_v)
        => (float[B,2,S,8] y, float[B,2,T,8] k, float[B,2,T,8] v) {
        k = Concat<axis=2>(past_k, q)  v = Concat<axis=2>(past_v, q)  t = Transpose<perm=[0,1,3,2]>(k)
        scores = MatMul(q, t)  weights = Softmax(scores)  y = MatMul(weights, v) }"""
    )
    nodes = optimize_for_target(original, "ort-cpu").model.graph.node
    producers = {name: node.op_type for node in nodes for name in node.output}
    (kernel,) = (node for node in nodes if node.op_type == "MultiHeadAttention")
    assert [producers[name] for name in kernel.input[1:3]] == ["Expand", "Expand"]


def test_last_layer_computes_one_position():
    result = onnx.shape_inference.infer_shapes(optimize_for_target(parse_decoder(), "ort-cpu", enable=LAST_TOKEN).model)
    lengths = {
        info.name: info.type.tensor_type.shape.dim[1:2] for info in [*result.graph.value_info, *result.graph.output]
    }
    matmuls = [node for node in result.graph.node if node.op_type == "MatMul"]
    assert sum(lengths[node.output[0]][0].dim_value == 1 for node in matmuls) == 3  # queries, output and logits


def test_result_is_verified_and_can_be_optimized_again(tmp_path):
    onnx.save(parse_decoder(), original := tmp_path / "original.onnx")
    result = onnxgraft.optimize(original, path := tmp_path / "result.onnx", target="ort-cpu", enable=BOTH)
    assert result.verification.status == "verified"
    again = onnxgraft.optimize(path, target="ort-cpu", enable=BOTH, verify=False)
    assert not again.after - result.after
    assert onnxgraft.verify(original, again.model).status == "verified"


def test_adapter_detects_swapped_buffers():
    original = parse_decoder()
    result = optimize_for_target(original, "ort-cpu", enable=BOTH).model
    kernel = next(node for node in result.graph.node if node.op_type == "GroupQueryAttention")
    kernel.input[3], kernel.input[4] = kernel.input[4], kernel.input[3]
    verification = onnxgraft.verify(original, result)
    assert verification.status == "failed"


def test_validators_suggest_but_never_enable_the_changes():
    result = optimize_for_target(parse_decoder(), "ort-cpu")
    assert [finding.advice for finding in result.findings if finding.validator.startswith("decoder")] == [
        f"--enable {flag} would help, but changes the interface" for flag in BOTH
    ]
    assert not result.model.metadata_props
    assert list_ops(result.model).count("RotaryEmbedding") == 4
    changed = optimize_for_target(parse_decoder(), "ort-cpu", enable=BOTH)
    assert not [finding for finding in changed.findings if finding.validator.startswith("decoder")]


def test_tuning_takes_bare_tokens_and_keeps_the_interface():
    tokens = {"input_ids": np.arange(20)[None]}
    flags = [flag for flag, capability in load_builtin_rules().capabilities.items() if not capability.changes_interface]
    flags.remove("inline-functions")
    result = optimize_for_target(parse_decoder(), "ort-cpu", tune=True, inputs=tokens, disable=flags)
    assert not result.tuning.trials
    assert not result.tuning.untried
    assert not result.model.metadata_props


MERGED = """(int64[B,S] input_ids, float[B,1,P,2] past_key, bool[1] use_cache_branch)
  => (float[B,S,2] logits, float[B,1,T,2] present_key)
  <float[3,2] table = {1, 2, 3, 4, 5, 6}, int64[1] one = {1}, int64[2] axes = {1, 2}> {
  x = Gather(table, input_ids) k = Unsqueeze(x, one)
  logits, present_key = If(use_cache_branch) <
    then_branch = cached () => (float[B,S,2] a, float[B,1,T,2] all) {
      all = Concat<axis=2>(past_key, k) sum = ReduceSum<keepdims=0>(all, axes)
      row = Unsqueeze(sum, one) a = Add(x, row) },
    else_branch = first () => (float[B,S,2] b, float[B,1,T,2] new) { new = Identity(k) b = Relu(x) }> }"""


def test_both_branches_of_a_merged_decoder_are_sliced_and_verified():
    original = parse_graph(MERGED)
    result = onnxgraft.optimize(original, enable=LAST_TOKEN)
    assert result.verification.status == "verified"
    assert "Slice" not in list_ops(result.model)
    for old, new in ("Add(x, row)", "Sub(x, row)"), ("Relu(x)", "Neg(x)"):
        tokens = {"input_ids": np.array([[0, 1, 2, 1, 0]])}
        assert onnxgraft.verify(parse_graph(MERGED.replace(old, new)), result.model, inputs=tokens).status == "failed"


@pytest.mark.parametrize(
    ("text", "flag", "message"),
    [
        ("(float[2] x) => (float[2] y) { y = Neg(x) }", "last-token-logits", "needs a decoder"),
        (MERGED, "shared-kv-cache", "no input 'use_cache_branch'"),
        (MERGED.replace("Concat<axis=2>(past_key, k)", "Neg(past_key)"), "last-token-logits", "no node appends to"),
    ],
)
def test_unsuitable_model_is_rejected(text, flag, message):
    with pytest.raises(InputError, match=message):
        onnxgraft.optimize(parse_graph(text), enable=flag)


@pytest.mark.parametrize(("dtype", "is_tied"), [("float32", True), ("int8", True), ("float32", False)])
def test_transposed_table_is_stored_once(dtype, is_tied):
    table = np.random.default_rng(0).integers(-100, 100, (600, 32)).astype(dtype)
    head = table.T.copy()
    head[-1, -1] += not is_tied
    product, result_type = ("MatMul", "float") if dtype == "float32" else ("MatMulInteger", "int32")
    model = parse_graph(f"(int64[N] i) => ({result_type}[N,600] y) {{ x = Gather(table, i) y = {product}(x, head) }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*entry) for entry in [(table, "table"), (head, "head")])
    result = optimize_for_target(model, "ort-cpu").model
    assert result.ByteSize() // table.nbytes == (1 if is_tied else 2)
    indices = np.array([0, 599, 7])
    np.testing.assert_array_equal(run_model(result, i=indices), run_model(model, i=indices))
