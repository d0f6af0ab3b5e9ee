"""Each variant of attention that must fuse, and similar graphs that must not. All keep their results."""

import re

import pytest

from tests.rules.attention.graphs import (
    CONSTANTS,
    FUSED,
    KERNEL_OPTIONS,
    NEEDS_BOUNDED_SCORES,
    SELF_ATTENTION,
    STANDARD_KERNEL,
    UNFUSED,
    make_causal_graph,
    make_decoder,
    make_feeds,
    make_graph,
    make_self_attention,
    repeat_heads,
)
from tests.support import assert_same_results, list_ops, parse_graph

STATIC_DIMS = {"B": 3, "S": 3, "T": 5}
# MultiHeadAttention has no softcap, and takes the head count as an attribute.
NEEDS_STANDARD_KERNEL = ("softcap", "heads and width unknown")


def get_attention_node(model):
    (node,) = (node for node in model.graph.node if node.op_type.endswith("Attention"))
    return node


def get_attributes(model):
    return {attribute.name: attribute.i or attribute.f for attribute in get_attention_node(model).attribute}


def make_static(text):
    """`text` with fixed dimensions, so that the standard Attention needs no padding."""
    for name, length in STATIC_DIMS.items():
        text = re.sub(rf"(?<=[\[,]){name}(?=[,\]])", str(length), text)
    return text


@pytest.mark.parametrize("kernel", KERNEL_OPTIONS)
@pytest.mark.parametrize("name", FUSED)
def test_variant_fuses(optimize, name, kernel):
    text = SELF_ATTENTION[name] if name in NEEDS_BOUNDED_SCORES else FUSED[name]
    # The Concat of a sink ignores the other dimensions of empty scores, so only their names relate the two.
    result = optimize(text, feeds=make_feeds(text), trust_shapes=name == "sink", **KERNEL_OPTIONS[kernel])
    assert get_attention_node(result).op_type == ("Attention" if name in NEEDS_STANDARD_KERNEL else kernel)
    assert not {"Softmax", "Einsum"} & set(list_ops(result))


@pytest.mark.parametrize("name", NEEDS_BOUNDED_SCORES)
def test_where_over_unbounded_scores_is_not_fused(optimize, name):
    assert {"Where", "Softmax"} <= set(list_ops(optimize(FUSED[name], feeds=make_feeds(FUSED[name]))))


@pytest.mark.parametrize("name", ["unscaled", "two biases", *NEEDS_STANDARD_KERNEL])
def test_below_opset_23_only_the_contrib_kernel_is_used(optimize, name):
    result = list_ops(optimize(FUSED[name], feeds=make_feeds(FUSED[name]), opset_limit=22, **STANDARD_KERNEL))
    assert ("Softmax" if name in NEEDS_STANDARD_KERNEL else "MultiHeadAttention") in result


@pytest.mark.parametrize("name", FUSED)
def test_matching_adds_no_primitives_and_is_idempotent(optimize, name):
    result = optimize(FUSED[name], feeds=make_feeds(FUSED[name]), target="portable", twice=True)
    assert len(list_ops(result)) <= len(list_ops(optimize(FUSED[name], target="portable", disable="match-attention")))


@pytest.mark.parametrize("name", UNFUSED)
def test_similar_graph_is_not_fused(optimize, name):
    text = make_self_attention(UNFUSED[name]) if name != "rank 6" else UNFUSED[name]
    result = list_ops(optimize(text, feeds=make_feeds(text), trust_shapes=True))
    assert "Softmax" in result
    assert not any(op.endswith("Attention") for op in result)


@pytest.mark.parametrize(
    ("name", "scale"), [("everything scaled", 0.25), ("scale from the shape", 8**-0.5), ("unscaled", 1)]
)
def test_constant_scales_become_the_attribute(optimize, name, scale):
    result = optimize(make_static(FUSED[name]), **STANDARD_KERNEL)
    assert list_ops(result) == ["Attention"]
    assert get_attributes(result)["scale"] == pytest.approx(scale)
    assert get_attributes(optimize(FUSED[name]))["scale"] == pytest.approx(scale)


def test_only_a_top_left_mask_becomes_the_attribute(optimize):
    text = make_static(FUSED["causal bias"])
    assert list_ops(result := optimize(text, **STANDARD_KERNEL)) == ["Attention"]
    assert get_attributes(result)["is_causal"]
    shifted = text.replace("visible = LessOrEqual(j, i)", "e = Add(i, two) visible = LessOrEqual(j, e)")
    assert not get_attributes(optimize(shifted, **STANDARD_KERNEL)).get("is_causal")


def test_only_consecutively_repeated_heads_are_grouped(optimize):
    assert list_ops(optimize(make_static(FUSED["grouped heads"]), **STANDARD_KERNEL)) == ["Attention"]
    tiled = make_static(make_graph(repeat_heads("second", "repeats_4d")))
    assert "k2" not in get_attention_node(optimize(tiled, **STANDARD_KERNEL)).input


def make_packed_graph(split):
    return f"""(float[B,S,48] x) => (float[B,S,16] y) <int64[3] merged = {{0, 0, 16}},
        int64[4] heads = {{0, 0, 2, -1}}> {{
        {split} kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) p = Softmax(s) o = MatMul(p, v)
        t = Transpose<perm=[0, 2, 1, 3]>(o) y = Reshape(t, merged) }}"""


@pytest.mark.parametrize("kernel", KERNEL_OPTIONS)
def test_heads_are_split_and_merged_by_the_kernel(optimize, kernel):
    def split_heads(perm):
        nodes = (f"{x}r = Reshape({x}3, heads) {x} = Transpose<perm={perm}>({x}r) " for x in "qkv")
        return "q3, k3, v3 = Split<axis=2, num_outputs=3>(x) " + "".join(nodes)

    text = make_packed_graph(split_heads([0, 2, 1, 3]))
    assert list_ops(optimize(text, **KERNEL_OPTIONS[kernel])) == ["Split", kernel]
    across_the_batch = make_packed_graph(split_heads([1, 2, 0, 3])).replace("[B,S,16]", "[?,?,16]")
    assert "Transpose" in list_ops(optimize(across_the_batch, **KERNEL_OPTIONS[kernel]))


@pytest.mark.parametrize("kernel", KERNEL_OPTIONS)
def test_packed_heads_need_no_transpose(optimize, kernel):
    split = "r = Reshape(x, heads) all = Transpose<perm=[0, 2, 1, 3]>(r) q, k, v = Split<axis=3, num_outputs=3>(all)"
    assert "Transpose" not in list_ops(optimize(make_packed_graph(split), **KERNEL_OPTIONS[kernel]))


@pytest.mark.parametrize("kernel", KERNEL_OPTIONS)
@pytest.mark.parametrize(("type_name", "magnitude"), [("float", 1), ("float16", 60)])
def test_cached_attention_fuses_for_prefill_and_decoding(optimize, type_name, magnitude, kernel):
    text = make_decoder(type_name, "ykv")
    result = optimize(text, **KERNEL_OPTIONS[kernel])
    assert get_attention_node(result).op_type == kernel
    for new_count, past_count in (5, 0), (1, 7), (3, 4):
        feeds = {name: array * magnitude for name, array in make_feeds(text, S=new_count, P=past_count).items()}
        assert_same_results(parse_graph(text), result, feeds, 1e-4 if type_name == "float" else 2e-3)


def test_only_a_returned_cache_is_absorbed(optimize):
    def optimize_decoder(outputs):
        return optimize(make_static(make_decoder("float", outputs)), **STANDARD_KERNEL)

    assert get_attention_node(optimize_decoder("ykv")).input[4:] == ["old_k", "old_v"]
    assert not any(get_attention_node(optimize_decoder("y")).input[4:])


def test_long_causal_attention_becomes_group_query_attention(optimize):
    assert "GroupQueryAttention" in list_ops(optimize(make_causal_graph(1024)))
    assert "MultiHeadAttention" in list_ops(optimize(make_causal_graph(1023)))
    assert "MultiHeadAttention" in list_ops(optimize(make_causal_graph(1024, "float")))


@pytest.mark.parametrize(("length", "kernel"), [(4, "GroupQueryAttention"), ("S", "MultiHeadAttention")])
def test_group_query_attention_needs_a_provably_non_empty_input(optimize, length, kernel):
    options = {"opset_limit": 22, "trust_shapes": True, **STANDARD_KERNEL}
    assert kernel in list_ops(optimize(make_causal_graph(length), **options))


@pytest.mark.parametrize(("source_type", "guard_count"), [("int8", 0), ("float", 4)])
def test_layers_with_finite_operands_share_the_guard_of_their_mask(optimize, source_type, guard_count):
    layers = "".join(
        f"""q{n + 1} = Tanh(q{n}) s{n} = MatMul(q{n}, kt) x{n} = Add(s{n}, m) p{n} = Softmax(x{n}) n{n} = IsNaN(p{n})
        g{n} = Where(n{n}, zero, p{n}) o{n} = MatMul(g{n}, k) """
        for n in range(4)
    )
    text = f"""({source_type}[2,4,5,8] source, bool[2,1,5,5] keep) => (float[2,4,5,8] y) <{CONSTANTS}> {{
        wide = Cast<to=1>(source) k = Tanh(wide) q0 = Identity(k) kt = Transpose<perm=[0, 1, 3, 2]>(k)
        m = Where(keep, zero, low) {layers} y = Sum(o0, o1, o2, o3) }}"""
    assert list_ops(optimize(text, feeds=make_feeds(text), target="portable", twice=True)).count("IsNaN") == guard_count
