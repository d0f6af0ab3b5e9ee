"""Quantised attention keeps its integer MatMuls."""

from tests.support import list_ops


def make_quantised_graph(queries="q = DequantizeLinear(a, step, zero)"):
    return f"""(int8[B,2,S,8] a, int8[B,2,S,8] b, int8[B,2,S,8] c, float[B,1,1,S] m) => (float[B,2,S,8] y)
        <float step = {{0.05}}, int8 zero = {{1}}, float half = {{0.5}},
        float unit_step = {{0.00390625}}, int8 least = {{-128}}> {{
        {queries} k = DequantizeLinear(b, step, zero) v = DequantizeLinear(c, step, zero)
        kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) t = Mul(s, half) x = Add(t, m) p = Softmax(x)
        w = QuantizeLinear(p, unit_step, least) d = DequantizeLinear(w, unit_step, least) y = MatMul(d, v) }}"""


def assert_integer_matmuls(model, count):
    producers = {output: node.op_type for node in model.graph.node for output in node.output}
    matmul_inputs = [[producers[name] for name in node.input] for node in model.graph.node if node.op_type == "MatMul"]
    assert matmul_inputs == [["DequantizeLinear"] * 2] * count
    assert list_ops(model).count("QuantizeLinear") == count // 2


def test_quantised_matmuls_read_their_integers_directly(optimize):
    result = optimize(make_quantised_graph("plain = DequantizeLinear(a, step, zero) q = Mul(plain, half)"))
    assert_integer_matmuls(result, 2)
    assert "Mul" not in list_ops(result)


def test_a_scale_that_varies_along_the_inner_axis_stays(optimize):
    text = make_quantised_graph("plain = DequantizeLinear(a, step, zero) q = Mul(plain, steps)")
    result = optimize(text.replace("<float step", "<float[8] steps = {1, 2, 1, 2, 1, 2, 1, 2}, float step"))
    assert {"Mul", "Softmax", "QuantizeLinear"} <= set(list_ops(result))


def test_chunks_stay_quantised(optimize):
    assert_integer_matmuls(optimize(make_quantised_graph(), enable="chunk-attention"), 4)


def test_compressed_keys_and_values_fuse(optimize):
    text = """(float[B,2,S,8] q, int8[B,2,S,8] b) => (float[B,2,S,8] y) <float step = {0.05}> {
        k = DequantizeLinear(b, step) kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) p = Softmax(s)
        y = MatMul(p, k) }"""
    assert {"DequantizeLinear", "MultiHeadAttention"} <= set(list_ops(optimize(text)))
