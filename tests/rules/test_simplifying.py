"""What the movement, shapes and arithmetic packs achieve together. `optimized` checks each result on the runtime."""

import numpy as np
import pytest

import onnxgraft
from onnxgraft.model.graph import Graph
from tests.rules.weights import declare_weights
from tests.support import assert_same_results, list_ops, optimize_and_check, parse_graph, run_model

END = 2**63 - 1


# Each graph, and the operators that remain after optimisation.
CASES = {
    "heads are split by a constant": (
        """(float[B,S,6] x) => (float[B,S,2,3] y) <int64 zero = {0}, int64 one = {1}, int64[1] k = {0},
        int64[2] tail = {2, 3}> {
        s = Shape(x) b = Gather(s, zero) n = Gather(s, one) p = Unsqueeze(b, k) q = Unsqueeze(n, k)
        target = Concat<axis=0>(p, q, tail) y = Reshape(x, target) }""",
        "Reshape",
    ),
    "PyTorch's expand before a broadcast": (
        """(float[1,3] x, float[N,3] z) => (float[N,3] y) <int64[1] keep = {-1}, int64 minus = {-1}, int64 one = {1}> {
        n = Shape<end=1>(z) s = Concat<axis=0>(n, keep) kept = Equal(s, minus) t = Where(kept, one, s)
        e = Expand(x, t) y = Add(e, z) }""",
        "Add",
    ),
    "a table is resized to a size that comes through Shape": (
        """(float[N,1,4,4] x) => (float[N,1,4,4] y) <float[1,1,2,2] table = {1, 2, 3, 5}, int64[2] lead = {1, 1}> {
        s = Shape<start=2>(x) sizes = Concat<axis=0>(lead, s) r = Resize<mode="cubic">(table, , , sizes)
        y = Add(x, r) }""",
        "Add",
    ),
    "Transposes merge across elementwise operators": (
        """(float[N,2,3] x) => (float[N,2,3] y) <float[2] c = {1, 2}> {
        t = Transpose<perm=[0, 2, 1]>(x) a = Add(t, c) r = Tanh(a) y = Transpose<perm=[0, 2, 1]>(r) }""",
        "Add Tanh",
    ),
    "heads come out of one Split": (
        """(float[B,S,12] x) => (float[B,2,S,2] q, float[B,2,S,2] k, float[B,2,S,2] v) <int64[4] s = {0, 0, 2, 2}> {
        a, b, c = Split<axis=2, num_outputs=3>(x) d = Reshape(a, s) e = Reshape(b, s) f = Reshape(c, s)
        q = Transpose<perm=[0, 2, 1, 3]>(d) k = Transpose<perm=[0, 2, 1, 3]>(e)
        v = Transpose<perm=[0, 2, 1, 3]>(f) }""",
        "Reshape Transpose Split",
    ),
    "heads are picked by index": (
        """(float[B,S,12] x) => (float[B,2,S,2] q, float[B,2,S,2] k, float[B,2,S,2] v)
        <int64[5] s = {0, 0, 3, 2, 2}, int64 i = {0}, int64 j = {1}, int64 l = {2}> {
        r = Reshape(x, s) t = Transpose<perm=[2, 0, 3, 1, 4]>(r) q = Gather(t, i) k = Gather(t, j)
        v = Gather(t, l) }""",
        "Reshape Transpose Split",
    ),
    "nested Splits": (
        """(float[N,8] x) => (float[N,2] a, float[N,2] b, float[N,2] c, float[N,2] d) {
        l, r = Split<axis=1, num_outputs=2>(x) a, b = Split<axis=1, num_outputs=2>(l)
        c, d = Split<axis=1, num_outputs=2>(r) }""",
        "Split",
    ),
    "shifted windows": (
        f"""(float[N,16,8] x) => (float[N,2,2,2,2,8] y) <int64[4] grid = {{0, 4, 4, 8}},
        int64[6] windows = {{0, 2, 2, 2, 2, 8}},
        int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] end = {{{END}}}> {{
        g = Reshape(x, grid) a = Slice(g, one, end, one) b = Slice(g, zero, one, one) h = Concat<axis=1>(a, b)
        c = Slice(h, one, end, two) d = Slice(h, zero, one, two) r = Concat<axis=2>(c, d)
        w = Reshape(r, windows) y = Transpose<perm=[0, 1, 3, 2, 4, 5]>(w) }}""",
        "Gather",
    ),
    "heads that were folded into the batch": (
        """(float[B,2,S,3] q) => (float[B,2,S,S] y) <int64[1] any = {-1}> { k = Tanh(q)
        tail = Shape<start=2>(q) flat = Concat<axis=0>(any, tail) a = Reshape(q, flat) b = Reshape(k, flat)
        t = Transpose<perm=[0, 2, 1]>(b) m = MatMul(a, t) p = Softmax(m)
        lead = Shape<end=3>(q) n = Shape<start=2, end=3>(q) full = Concat<axis=0>(lead, n) y = Reshape(p, full) }""",
        "Tanh Transpose MatMul Softmax",
    ),
    "an assignment to some columns": (
        """(float[N,5] x) => (float[N,5] y)
        <int64 zero = {0}, int64 one = {1}, int64[2] span = {0, 1}, int64[1] a = {0}, int64[1] k = {1},
        int64[1] b = {2}> {
        part = Slice(x, a, b, k) u = Tanh(part) s = Shape(u) n = Gather(s, zero) r = Range(zero, n, one)
        rows = Unsqueeze(r, k)
        i = Expand(rows, s) j = Expand(span, s) p = Unsqueeze(i, b) q = Unsqueeze(j, b) at = Concat<axis=-1>(p, q)
        y = ScatterND(x, at, u) }""",
        "Split Tanh Concat",
    ),
    "a mask is made by arithmetic": (
        """(bool[N] keep) => (float[N] y) <float one = {1}, float low = {-10000}> {
        f = Cast<to=1>(keep) d = Sub(one, f) y = Mul(d, low) }""",
        "Where",
    ),
    "limits": (
        "(float[N] x) => (float[N] y) <float a = {-1}, float b = {0.5}> { m = Max(x, a) r = Relu(m) y = Min(r, b) }",
        "Clip",
    ),
    "an Einsum": (
        f"""(float[N,3,4] x) => (float[N,3,2] y) <{declare_weights(w=[2, 4])}> {{
        y = Einsum<equation="bsd,ed->bse">(x, w) }}""",
        "MatMul",
    ),
    "a recurrent layer starts from zeros": (
        """(float[S,B,1] x) => (float[S,1,B,1] y) <float[1,4,1] w = {1, 2, -1, 0.5}, int64[1] one = {1}> {
        b = Shape<start=1, end=2>(x) s = Concat<axis=0>(one, b, one) h = ConstantOfShape(s)
        y = LSTM<hidden_size=1>(x, w, w, , , h, h) }""",
        "LSTM",
    ),
    "a sequence": (
        """(float[2,N] x) => (float[N] y) <int64 i = {0}, int64 j = {1}> {
        s = SplitToSequence<keepdims=0>(x) a = SequenceAt(s, i) b = SequenceAt(s, j) y = Sub(a, b) }""",
        "Gather Gather Sub",
    ),
}


@pytest.mark.parametrize(("graph", "op_types"), CASES.values(), ids=CASES)
def test_graph_simplifies_to_expected_operators_idempotently(graph, op_types):
    result = optimize_and_check(graph)
    assert list_ops(result) == op_types.split()
    assert onnxgraft.optimize(result, verify=False).model == result


def test_rotations_share_one_negated_sine_table():
    result = optimize_and_check(
        """(float[N,4] q, float[N,4] k, float[N,4] sines) => (float[N,4] y, float[N,4] z) {
        a, b = Split<axis=1, num_outputs=2>(q) m = Neg(b) r = Concat<axis=1>(m, a) y = Mul(r, sines)
        c, d = Split<axis=1, num_outputs=2>(k) n = Neg(d) s = Concat<axis=1>(n, c) z = Mul(s, sines) }"""
    )
    assert sorted(list_ops(result)) == ["Concat"] * 2 + ["Mul"] * 3 + ["Split"] * 2


def test_dynamic_relative_position_skew_becomes_gather_elements():
    graph = f"""(float[2,L] like, float[1] w) => (float[2,L,L] y) <int64[1] one = {{1}}, int64[1] two = {{2}},
    int64[1] zero = {{0}},
    int64[6] p = {{0, 0, 0, 0, 0, 1}}, int64[2] f = {{2, -1}}, int64[3] lead = {{0, 0, 0}}, int64[1] end = {{{END}}},
    int64 axis = {{2}}> {{
    n = Shape<start=1>(like) less = Sub(n, one) more = Add(n, one) width = Add(n, less)
    full = Concat<axis=0>(two, n, width)
    e = Expand(w, full) across = CumSum(e, axis) u = Unsqueeze(like, two) x = Add(across, u)
    t = Pad(x, p) flat = Reshape(t, f) q = Concat<axis=0>(lead, less) v = Pad(flat, q)
    s = Concat<axis=0>(two, more, width) r = Reshape(v, s) rows = Slice(r, zero, n, one)
    y = Slice(rows, less, end, two) }}"""
    op_types = list_ops(optimize_and_check(graph))
    assert op_types[-1] == "GatherElements"
    assert "Pad" not in op_types


def test_simplified_reshape_accepts_empty_input():
    original = parse_graph(
        """(float[N,M] x) => (float[N,1,M] y) <int64[1] one = {1}> {
        n = Shape<end=1>(x) m = Shape<start=1>(x) s = Concat<axis=0>(n, one, m) y = Reshape<allowzero=1>(x, s) }"""
    )
    result = onnxgraft.optimize(original, verify=False).model
    assert list_ops(result) == ["Unsqueeze"]
    for shape in [(0, 3), (3, 0), (0, 0)]:
        assert run_model(result, x=np.zeros(shape, np.float32))[0].shape == (shape[0], 1, shape[1])


# A padding mask that is read through a grid of positions, as transformers writes it, under a causal one.
MASK = """(bool[B,S] mask) => (bool[B,1,S,S] y)
<int64 zero = {0}, int64 one = {1}, int64[3] tail = {1, 2, 3}, int64[3] lead = {0, 1, 2}, int64[3] around = {0, 1, 3},
int64[1] last = {4}> {
s = Shape(mask) b = Gather(s, zero) n = Gather(s, one) rb = Range(zero, b, one) rn = Range(zero, n, one)
rows = Unsqueeze(rb, tail) keys = Unsqueeze(rn, lead) queries = Unsqueeze(rn, around) o = Mul(rows, n) i = Add(keys, o)
flat = Flatten<axis=2>(mask) g = Gather(flat, i) kept = Squeeze(g, last) earlier = LessOrEqual(keys, queries)
y = And(earlier, kept) }"""


@pytest.mark.parametrize(
    ("options", "max_node_count"),
    [
        ({}, 8),
        ({"dims": {"B": 2}}, 8),
        ({"dims": {"B": 1}}, 6),
        ({"dims": {"S": 3}}, 2),
        ({"shapes": {"mask": [1, 3]}}, 1),
    ],
)
def test_static_dimensions_enable_mask_folding(options, max_node_count):
    batch = options.get("dims", {}).get("B", 1)
    feeds = {"mask": np.array([[True, True, False], [False, True, True]][:batch])}
    op_types = list_ops(optimize_and_check(MASK, feeds=feeds, **options))
    assert not {"Flatten", "Mul", "Add"} & set(op_types)  # the grid of positions
    assert len(op_types) <= max_node_count


def test_higher_opset_enables_gelu_fusion():
    graph = """(float[N] x) => (float[N] y) <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
    d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half) }"""
    result = onnxgraft.optimize(parse_graph(graph, 11), opset=20, verify=False).model
    assert list_ops(result) == ["Gelu"]
    assert_same_results(parse_graph(graph, 11), result)


def test_a_wide_concat_of_adjacent_slices_is_merged_by_one_rewrite():
    bounds = ", ".join(f"int64[1] c{index} = {{{index}}}" for index in range(301))
    slices = " ".join(f"s{index} = Slice(x, c{index}, c{index + 1})" for index in range(300))
    operands = ", ".join(f"s{index}" for index in range(300) if index != 100)
    original = parse_graph(f"(float[400] x) => (float[299] y) <{bounds}> {{ {slices} y = Concat<axis=0>({operands}) }}")
    result = onnxgraft.optimize(original, verify=False)
    assert result.after == {"Slice": 2, "Concat": 1} and result.fired["merge-slices/merge_adjacent_slices"] == 1
    assert_same_results(original, result.model)


def test_a_chain_of_concats_is_flattened_without_copying_operands_quadratically(monkeypatch):
    operand_counts, add_node = [], Graph.add
    chain = " ".join(f"c{index + 1} = Concat<axis=0>(c{index}, {'ab'[index % 3 > 0]})" for index in range(256))
    original = parse_graph(f"(float[1] c0, float[1] a, float[1] b) => (float[257] c256) {{ {chain} }}")
    monkeypatch.setattr(
        Graph, "add", lambda graph, node: operand_counts.append(len(node.inputs)) or add_node(graph, node)
    )
    result = onnxgraft.optimize(original, verify=False)
    assert result.after == {"Concat": 1} and sum(operand_counts) < 256 * 24  # 256 * 128 if each absorbs all before it
    assert_same_results(original, result.model)
