"""Attention operators as primitives, and in chunks."""

import numpy as np
import onnx
import pytest

import onnxgraft
from onnxgraft.runtimes import RunError
from tests.onnx_cases import RUN_ALL, load_operator_cases
from tests.rules.attention.graphs import make_feeds
from tests.support import assert_same_results, list_ops, make_random_feeds, optimize_for_target, parse_graph, run_model

DECOMPOSE, CHUNK = "decompose-attention", "chunk-attention"


def assert_primitives(model):
    assert "Softmax" in list_ops(model)
    assert not any(op.endswith("Attention") or op == "Loop" for op in list_ops(model))


def override_feeds(text, **overrides):
    feeds = make_random_feeds(parse_graph(text))
    return feeds | {name: np.asarray(value, feeds[name].dtype) for name, value in overrides.items() if name in feeds}


def passes_case(model, case):
    inputs, outputs = case.data_sets[0]
    try:
        results = run_model(model, **{info.name: value for info, value in zip(model.graph.input, inputs, strict=True)})
    except RunError:
        return False
    return all(np.allclose(*pair, rtol=case.rtol, atol=case.atol) for pair in zip(results, outputs, strict=True))


@pytest.mark.filterwarnings("ignore")
def test_onnx_cases_keep_their_outputs():
    cases = [case for case in load_operator_cases() if case.name.startswith("test_attention_")]
    if not RUN_ALL:
        cases = cases[::5]
    fused, decomposed, expanded = 0, 0, 0
    for case in (case for case in cases if passes_case(case.model, case)):
        is_expanded = case.name.endswith("_expanded")
        enable = [] if is_expanded else [DECOMPOSE]
        result = optimize_for_target(case.model, "ort-cpu", enable=enable).model
        assert passes_case(result, case), case.name
        if is_expanded:
            expanded += 1
            if "Softmax" not in list_ops(result):
                fused += 1
            else:  # only where the scores or probabilities are an output
                assert case.model.graph.output[-1].name == "qk_matmul_output", case.name
        else:
            decomposed += 1
            assert_primitives(result)
    print(f"{decomposed} decomposed; {fused} of {expanded} expanded cases fused")
    assert min(fused, decomposed) > len(cases) / 4


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e30])
def test_a_row_without_a_key_keeps_its_result(optimize, fill):
    text = """(float[B,2,S,8] q, float[B,2,S,8] k, float[B,1,S,S] m) => (float[B,2,S,8] y) {
        y = Attention(q, k, k, m) }"""
    feeds = override_feeds(text)
    feeds["m"][0, 0, 1] = feeds["m"][1, 0, :, 0] = fill
    assert_primitives(optimize(text, 23, feeds, enable=DECOMPOSE))


PADDING = {
    "none": ('""', None),
    "lengths": ("int32[3] m", [3, 1, 2]),
    "keys": ("int32[3,T] m", [[1, 1, 1], [0, 1, 1], [1, 0, 0]]),
    "lengths of unknown count": ("int32[N] m", [3, 1, 2]),
    "ends and starts": ("int32[N] m", [3, 2, 3, 1, 0, 2]),
    "pairs": ("int32[3,S,T] m", np.tile([[1, 0, 1], [0, 0, 0], [0, 1, 1]], (3, 1, 1))),
}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("padding", PADDING)
@pytest.mark.parametrize(
    "call",
    [
        "MultiHeadAttention<num_heads=2, unidirectional={causal}, scale=0.5>(x, k, v, b, {m}, bias)",
        'Attention<num_heads=2, unidirectional={causal}>(x, w, b, {m}, "", bias)',
    ],
)
def test_padding_and_causal_masks_of_contrib_operators(call, padding, causal):
    declared, mask = PADDING[padding]
    inputs = "float[3,S,8] x, float[3,S,8] k, float[3,S,8] v, float[8,24] w, float[24] b, float[1,2,S,S] bias"
    inputs += "" if mask is None else f", {declared.replace('T', 'S')}"
    body = call.format(causal=causal, m=declared.split()[-1])
    text = f"({inputs}) => (float[3,S,8] y) {{ y = com.microsoft.{body} }}"
    original = parse_graph(text)
    result = optimize_for_target(original, "ort-cpu", enable=DECOMPOSE).model
    assert_primitives(result)
    if padding == "ends and starts" and call.startswith("MultiHead"):
        mask = [3, 2, 3, *range(8)]  # its longer form has 3 B + 2 elements
    feeds = override_feeds(text, m=mask)
    # A row that is all padding has scores near -10000, where float32 has steps of 0.001.
    np.testing.assert_allclose(run_model(result, **feeds)[0], run_model(original, **feeds)[0], atol=2e-2)


@pytest.mark.parametrize(
    "text",
    [
        """(float[B,S,8] q, float[B,S,8] k, float[B,2,4,4] past) => (float[B,S,8] y, float[B,2,?,4] a,
        float[B,2,?,4] b) {
        y, a, b = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k, "", "", "", past, past) }""",
        """(float[B,S,8] q, float[B,2,5,4] k, float[24] bias) => (float[B,S,8] y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, k, bias) }""",
        """(float[B,S,8] x, float[8,24] w, float[24] b, float[2,B,2,5,4] past) => (float[B,S,8] y,
        float[2,B,2,?,4] present) {
        y, present = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, "", past) }""",
        """(float[B,S,8] x, float[8,20] w, float[20] b) => (float[B,S,4] y) {
        y = com.microsoft.Attention<num_heads=2, qkv_hidden_sizes=[8, 8, 4]>(x, w, b) }""",
    ],
)
def test_caches_and_widths_of_contrib_operators(optimize, text):
    assert_primitives(optimize(text, enable=DECOMPOSE))


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 4), (2, 4), (4, 2), (3, 3)])
def test_unidirectional_attention_with_unequal_lengths(optimize, query_count, key_count):
    text = """(float[B,S,8] q, float[B,T,8] k, float[B,2,P,4] past) => (float[B,S,8] y, float[B,2,?,4] a,
        float[B,2,?,4] b) {
        y, a, b = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k, "", "", "", past, past) }"""
    assert_primitives(optimize(text, feeds=make_feeds(text, S=query_count, T=key_count), enable=DECOMPOSE))


# The batch, the new tokens, the length of the past's buffer, and each sequence's total.
STEPS = {
    "prompt": (2, 4, 0, [4, 3]),
    "token": (2, 1, 5, [6, 3]),
    "chunk": (1, 3, 2, [5]),
    "preallocated": (2, 1, 9, [4, 6]),
}
GROUP_QUERY = {
    "plain": ("", "q, k, v, old_k, old_v, last, total"),
    "packed": (", scale=0.5", 'qkv, "", "", old_k, old_v, last, total'),
    "window and cap": (", local_window_size=2, softcap=2.0", "q, k, v, old_k, old_v, last, total"),
    "rotary": (", do_rotary=1", "q, k, v, old_k, old_v, last, total, cos, sin"),
    "interleaved": (", do_rotary=1, rotary_interleaved=1", 'qkv, "", "", old_k, old_v, last, total, cos, sin'),
    "bias and sinks": ("", 'q, k, v, old_k, old_v, last, total, "", "", "", bias, sinks'),
    "smooth": (", smooth_softmax=1", "q, k, v, old_k, old_v, last, total"),
    "bidirectional": (", causal=0", "q, k, v, old_k, old_v, last, total"),
}


@pytest.mark.parametrize("variant", GROUP_QUERY)
def test_group_query_attention(variant):
    settings, operands = GROUP_QUERY[variant]
    original = parse_graph(f"""(float[B,S,128] q, float[B,S,64] k, float[B,S,64] v, float[B,S,256] qkv,
        float[B,2,P,32] old_k, float[B,2,P,32] old_v, int32[B] last, int32 total, float[16,8] cos, float[16,8] sin,
        float[B,1,S,T] bias, float[4] sinks)
        => (float[B,S,128] y, float[B,2,?,32] new_k, float[B,2,?,32] new_v) {{
        y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{settings}>({operands}) }}""")
    result = optimize_for_target(original, "ort-cpu", enable=DECOMPOSE).model
    assert_primitives(result)
    for batch, new, past, totals in STEPS.values():
        static_model = onnx.ModelProto.FromString(original.SerializeToString())
        for dim in (
            dim for info in static_model.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_param
        ):
            dim.dim_value = {"B": batch, "S": new, "P": past, "T": max(totals)}[dim.dim_param]
        feeds = make_random_feeds(static_model) | {
            "last": np.array(totals, np.int32) - 1,
            "total": np.array(max(totals), np.int32),
        }
        assert_same_results(original, result, feeds)
        if operands.startswith("q,") and past >= max(totals) - new:  # a shared cache, with no new keys
            cache = make_random_feeds(original, max(totals))["old_k"][:batch]
            shared = {"k": feeds["k"][:, :0], "v": feeds["v"][:, :0], "old_k": cache, "old_v": -cache}
            assert_same_results(original, result, feeds | shared)


@pytest.mark.parametrize("enable", [[], [DECOMPOSE]])
def test_a_model_with_group_query_attention_and_four_bit_weights_verifies(enable):
    original = parse_graph("""(float[batch,seq,64] x, int64[batch,total] attention_mask,
        float[batch,2,past,16] past_key,
        float[batch,2,past,16] past_value) => (float[batch,seq,64] y, float[batch,2,total,16] key,
        float[batch,2,total,16] value)
        <int64[1] axis = {1}, int64 one = {1}> {
        count = ReduceSum<keepdims=0>(attention_mask, axis) end = Sub(count, one) last = Cast<to=6>(end)
        sizes = Shape(attention_mask) length = Gather(sizes, one) total = Cast<to=6>(length)
        qkv = com.microsoft.MatMulNBits<K=64, N=128, bits=4, block_size=32>(x, packed, scales)
        a, key, value = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>
        (qkv, "", "", past_key, past_value, last, total)
        same = Identity(a) y = Add(x, same) }""")
    generator = np.random.default_rng(0)
    weights = {"packed": generator.integers(0, 256, (128, 2, 16), np.uint8), "scales": np.full(256, 0.03, np.float32)}
    original.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    result = onnxgraft.optimize(original, target="ort-cpu", enable=enable)
    assert (result.exit_code, result.left_out) == (0, {})
    assert ("GroupQueryAttention" in list_ops(result.model)) != bool(enable)
    assert "MatMulNBits" in list_ops(result.model)


def test_chunks_keep_masks_and_groups(optimize):
    text = """(float[B,4,S,8] q, float[B,2,S,8] k, float[B,2,S,8] v, float[4,S,S] m) => (float[B,4,S,8] y) {
        y = Attention<is_causal=1, softcap=4.0>(q, k, v, m) }"""
    assert_primitives(result := optimize(text, 23, enable=CHUNK))
    assert [sum(name.endswith(op) for name in list_ops(result)) for op in ("Softmax", "Tanh", "MatMul")] == [4, 4, 8]
    assert [node.input[0] for node in result.graph.node if node.op_type == "Split"].count("v") == 1


@pytest.mark.parametrize(
    ("shape", "settings", "chunks"),
    [
        ("2,3,4,8", {}, 3),
        ("2,3,4,8", {"smallest": 16}, 6),
        ("1,1,8,8", {}, 1),
        ("1,1,8,8", {"largest": 16}, 4),
        ("1,5,4,8", {"most_parts": 2}, 2),
    ],
)
def test_chunks_follow_heads_then_batch_then_rows(optimize, shape, settings, chunks):
    text = f"(float[{shape}] q, float[{shape}] k) => (float[{shape}] y) {{ y = Attention(q, k, k) }}"
    result = optimize(text, 23, enable=CHUNK, set={f"{CHUNK}.{name}": value for name, value in settings.items()})
    assert list_ops(result).count("Softmax") == chunks
