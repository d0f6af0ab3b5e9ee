"""Variants of attention in ONNX text, and inputs for them."""

import re

import numpy as np

from tests.support import make_random_feeds, parse_graph

INPUTS = {
    "q": "float[B,4,S,8]",
    "k": "float[B,4,T,8]",
    "v": "float[B,4,T,6]",
    "bias": "float[4,S,T]",
    "row": "float[T]",
    "keep": "bool[B,1,S,T]",
    "padding": "bool[B,1,1,T]",
    "factor": "float",
    "double_factor": "double",
    "sink": "float[B,4,S,1]",
    "k2": "float[B,2,T,8]",
    "v2": "float[B,2,T,6]",
    "k1": "float[B,1,T,8]",
    "v1": "float[B,1,T,6]",
}
CONSTANTS = """float half = {0.5}, float three = {3}, float zero = {0}, float lowest = {-3.40282347e38},
    float low = {-inf}, float minus_five = {-5}, int64[1] last = {-1}, int64[1] first = {0}, int64[1] second = {1},
    int64[1] third = {2}, int64[3] repeats_3d = {2, 1, 1}, int64[4] repeats_4d = {2, 1, 1, 1}, int64 start = {0},
    int64 step = {1}, int64 two = {2}"""
SCORES = "kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) "
SOFTMAX_MATMUL = " p = Softmax(x) y = MatMul(p, v)"
POSITIONS = """qs = Shape(q) ks = Shape(k) S = Gather(qs, two) T = Gather(ks, two) j = Range(start, T, step)
    rows = Range(start, S, step) i = Unsqueeze(rows, second) """
CAUSAL_BIAS = "visible = LessOrEqual(j, i) m = Where(visible, zero, low) x = Add(s, m)" + SOFTMAX_MATMUL
MASKED = " x = Where(visible, s, low)" + SOFTMAX_MATMUL


def repeat_heads(axis, repeats):
    """Two heads of keys and values become four."""
    copies = "".join(
        f"""{x}u = Unsqueeze({x}2, {axis}) {x}e = Expand({x}u, {repeats}) {x}s = Shape<start=2>({x}2)
        {x}to = Concat<axis=0>(heads, {x}s) {x}r = Reshape({x}e, {x}to) """
        for x in "kv"
    )
    heads = "heads = Constant<value_ints=[0, 4]>() "
    return heads + copies + "kt = Transpose<perm=[0, 1, 3, 2]>(kr) x = MatMul(q, kt) p = Softmax(x) y = MatMul(p, vr)"


def make_graph(body, outputs="float[?,?,?,?] y", **inputs):
    """A graph with those of `INPUTS` and `inputs` that `body` names."""
    words = set(re.findall(r"\w+", body))
    declared = ", ".join(f"{type_text} {name}" for name, type_text in (INPUTS | inputs).items() if name in words)
    return f"({declared}) => ({outputs}) <{CONSTANTS}> {{ {body} }}"


def make_self_attention(text):
    """`text` with q, k and v as projections of one normalised input, which proves that the scores are bounded."""
    header, body = text.split("> { ", 1)
    generator, constants = np.random.default_rng(0), "float[4] gamma = {1, 2, 1, 0.5}, "
    nodes = "normalised = LayerNormalization(tokens, gamma) "
    for name, declared in re.findall(r"(?=\S+ ([qkv])\b)(float\[\S+\])", header):
        width = int(declared.strip("]").split(",")[-1])
        weights = ", ".join(f"{weight:.2f}" for weight in generator.normal(size=16 * width) / 3)
        constants += f"float[4,{4 * width}] {name}_weights = {{{weights}}}, "
        constants += f"int64[4] {name}_shape = {{0, 0, 4, {width}}}, "
        is_head_major = declared.startswith("float[B,4")
        nodes += f"""{name}_flat = MatMul(normalised, {name}_weights) {name}_heads = Reshape({name}_flat, {name}_shape)
            {name} = Transpose<perm={[0, 2, 1, 3] if is_head_major else [0, 1, 2, 3]}>({name}_heads) """
    header = re.sub(r"float\S+ q, float\S+ k, float\S+ v", "float[B,S,4] tokens", header)
    return f"{header.replace('T]', 'S]').replace(') <', f') <{constants}')}> {{ {nodes}{body}"


def get_input_dims(model):
    return {
        info.name: [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]
        for info in model.graph.input
    }


def make_feeds(text, **lengths):
    """Inputs with these `lengths`. By default there are more keys than queries. The first sample is fully masked."""
    model = parse_graph(text)
    lengths = {"T": 5} | lengths
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param in lengths:
                dim.dim_value = lengths[dim.dim_param]
    feeds = make_random_feeds(model)
    for name in feeds.keys() & {"keep", "padding"}:
        feeds[name][:1] = False
    return feeds


def make_decoder(type_name, outputs, heads=4):
    """Causal attention over a cache, with 4 query heads and `heads` key heads."""
    new, old = f"{type_name}[B,{heads},S,8]", f"{type_name}[B,{heads},P,8]"
    results = ", ".join(f"{type_name}[B,?,?,8] {name}" for name in outputs)
    indices = ", ".join(str(head * heads // 4) for head in range(4))
    return f"""({type_name}[B,4,S,8] q, {new} new_k, {new} new_v, {old} old_k, {old} old_v) => ({results})
        <{CONSTANTS}, int64[4] groups = {{{indices}}}> {{
        k = Concat<axis=2>(old_k, new_k) v = Concat<axis=2>(old_v, new_v) f = CastLike(half, q) a = Mul(q, f)
        kr = Gather<axis=1>(k, groups) vr = Gather<axis=1>(v, groups) kt = Transpose<perm=[0, 1, 3, 2]>(kr)
        narrow = MatMul(a, kt) s = Cast<to=1>(narrow) {POSITIONS} d = Sub(T, S) e = Add(i, d)
        visible = LessOrEqual(j, e) m = Where(visible, zero, lowest) x = Add(s, m) p = Softmax(x)
        w = CastLike(p, v) y = MatMul(w, vr) }}"""


def make_causal_graph(length, source_type="int8"):
    """Attention under an additive causal mask. Queries and keys of the type int8 are provably finite."""
    casts = "wide_q = Cast<to=1>(source_q) q = Tanh(wide_q) k = Cast<to=1>(source_k) "
    dims = f"[1,1,{length},8]"
    return f"""({source_type}{dims} source_q, {source_type}{dims} source_k, float{dims} v) => (float[?,?,?,?] y)
        <{CONSTANTS}> {{ {casts}{SCORES}{POSITIONS}{CAUSAL_BIAS} }}"""


FUSED = {
    "unscaled": make_graph(SCORES + "x = Identity(s)" + SOFTMAX_MATMUL),
    "scores divided": make_graph(SCORES + "x = Div(s, three)" + SOFTMAX_MATMUL),
    "everything scaled": make_graph(
        """a = Mul(q, half) b = Div(k, three) kt = Transpose<perm=[0, 1, 3, 2]>(b) c = Mul(three, kt) s = MatMul(a, c)
        x = Mul(s, half)"""
        + SOFTMAX_MATMUL
    ),
    "negative scale": make_graph(SCORES + "x = Mul(s, minus_five)" + SOFTMAX_MATMUL),
    "scale from the shape": make_graph(
        SCORES + "d = Shape<start=-1>(q) f = Cast<to=1>(d) r = Sqrt(f) x = Div(s, r)" + SOFTMAX_MATMUL
    ),
    "run-time scale": make_graph(SCORES + "x = Div(s, factor)" + SOFTMAX_MATMUL),
    "run-time double scale": make_graph(SCORES + "f = Cast<to=1>(double_factor) x = Mul(s, f)" + SOFTMAX_MATMUL),
    "two biases": make_graph(SCORES + "a = Add(s, bias) b = Mul(a, half) x = Sub(b, row)" + SOFTMAX_MATMUL),
    "where, then scale": make_graph(SCORES + "a = Where(keep, s, lowest) x = Mul(a, half)" + SOFTMAX_MATMUL),
    "scale, then inverted where": make_graph(SCORES + "a = Mul(s, half) x = Where(keep, lowest, a)" + SOFTMAX_MATMUL),
    "where, then bias": make_graph(SCORES + "a = Where(keep, s, lowest) x = Add(a, bias)" + SOFTMAX_MATMUL),
    "empty rows give NaN": make_graph(SCORES + "x = Where(keep, s, low)" + SOFTMAX_MATMUL),
    "lowest bias": make_graph(SCORES + "d = Where(padding, zero, lowest) x = Add(s, d)" + SOFTMAX_MATMUL),
    "scaled mask": make_graph(
        SCORES + "c = Not(padding) m = Cast<to=1>(c) b = Mul(m, lowest) x = Add(s, b)" + SOFTMAX_MATMUL
    ),
    "small mask value for keys": make_graph(SCORES + "x = Where(padding, s, minus_five)" + SOFTMAX_MATMUL),
    "NaN guard": make_graph(
        SCORES + "x = Where(keep, s, low) p = Softmax(x) n = IsNaN(p) g = Where(n, zero, p) y = MatMul(g, v)"
    ),
    "masked twice": make_graph(
        SCORES + "x = Where(keep, s, lowest) p = Softmax(x) g = Where(keep, p, zero) y = MatMul(g, v)"
    ),
    "rows scaled afterwards": make_graph(SCORES + "p = Softmax(s) g = Mul(p, sink) y = MatMul(g, v)"),
    "causal, top left": make_graph(SCORES + POSITIONS + "visible = LessOrEqual(j, i)" + MASKED),
    "causal, bottom right": make_graph(
        SCORES + POSITIONS + "d = Sub(T, S) e = Add(i, d) visible = LessOrEqual(j, e)" + MASKED
    ),
    "sliding window": make_graph(
        SCORES + POSITIONS + "e = Sub(i, two) a = Greater(j, e) b = LessOrEqual(j, i) visible = And(a, b)" + MASKED
    ),
    "causal bias": make_graph(SCORES + POSITIONS + CAUSAL_BIAS),
    "where on keys": make_graph(SCORES + "x = Where(padding, s, low)" + SOFTMAX_MATMUL),
    "where on keys, twice": make_graph(
        SCORES + "x = Where(padding, s, lowest) p = Softmax(x) g = Where(padding, p, zero) y = MatMul(g, v)"
    ),
    "bias and NaN guard": make_graph(
        SCORES
        + """m = Where(keep, zero, low) x = Add(s, m) p = Softmax(x) n = IsNaN(p) g = Where(n, zero, p)
        y = MatMul(g, v)"""
    ),
    "rows zeroed afterwards": make_graph(
        SCORES + "p = Softmax(s) e = Less(sink, zero) g = Where(e, zero, p) y = MatMul(g, v)"
    ),
    "softcap": make_graph(SCORES + "a = Div(s, three) t = Tanh(a) b = Mul(t, three) x = Add(b, bias)" + SOFTMAX_MATMUL),
    "sink": make_graph(
        SCORES + "x = Concat<axis=3>(s, sink) p = Softmax(x) w = Slice(p, first, last, last) y = MatMul(w, v)"
    ),
    "grouped heads": make_graph(repeat_heads("third", "repeats_3d")),
    "one head of keys": make_graph(
        "kt = Transpose<perm=[0, 1, 3, 2]>(k1) x = MatMul(q, kt) p = Softmax(x) y = MatMul(p, v1)"
    ),
    "probabilities on the right": make_graph(
        """qt = Transpose<perm=[0, 1, 3, 2]>(q) s = MatMul(k, qt) x = Mul(s, half) p = Softmax<axis=2>(x)
        vt = Transpose<perm=[0, 1, 3, 2]>(v) y = MatMul(vt, p)"""
    ),
    "Einsum, as Keras writes it": make_graph(
        """s = Einsum<equation="aecd,abcd->acbe">(k, q) x = Where(keep, s, lowest) p = Softmax(x)
        y = Einsum<equation="acbe,aecd->abcd">(p, v)""",
        q="float[B,S,4,8]",
        k="float[B,T,4,8]",
        v="float[B,T,4,6]",
    ),
    "rank 2": make_graph(
        "kt = Transpose(k) x = MatMul(q, kt)" + SOFTMAX_MATMUL,
        "float[?,?] y",
        q="float[S,8]",
        k="float[T,8]",
        v="float[T,6]",
    ),
    "rank 3": make_graph(
        "x = MatMul(q, k)" + SOFTMAX_MATMUL, "float[?,?,?] y", q="float[B,S,8]", k="float[B,8,T]", v="float[B,T,6]"
    ),
    "heads and width unknown": make_graph(
        "x = MatMul(q, k)" + SOFTMAX_MATMUL, q="float[1,H,S,D]", k="float[1,H,D,T]", v="float[1,H,T,D]"
    ),
    "rank 5": make_graph(
        "x = MatMul(q, k)" + SOFTMAX_MATMUL,
        "float[?,?,?,?,?] y",
        q="float[B,2,3,S,8]",
        k="float[B,2,1,8,T]",
        v="float[B,2,1,T,6]",
    ),
    "Softmax flattened": make_graph(
        SCORES + "f = Flatten<axis=3>(s) p = Softmax(f) old = Shape(s) r = Reshape(p, old) y = MatMul(r, v)"
    ),
    "heads flattened around the mask": make_graph(
        """s = MatMul(q, k) old = Shape(s) new = Constant<value_ints=[2, 4, 3, 5]>() r = Reshape(s, new)
        m = Add(r, bias)
        x = Reshape(m, old)"""
        + SOFTMAX_MATMUL,
        "float[?,?,?] y",
        q="float[8,3,8]",
        k="float[8,8,5]",
        v="float[8,5,6]",
        bias="float[2,1,1,5]",
    ),
    "bias for a grid of keys": make_graph(
        SCORES
        + """grid = Constant<value_ints=[1, 4, 3, 2, 3]>() old = Shape(s) g = Reshape(s, grid) a = Add(g, bias)
        b = Add(a, row)
        x = Reshape(b, old)"""
        + SOFTMAX_MATMUL,
        q="float[1,4,3,8]",
        k="float[1,4,6,8]",
        v="float[1,4,6,6]",
        bias="float[4,3,2,1]",
        row="float[4,3,1,3]",
    ),
}

UNFUSED = {
    "Softmax over the queries": make_graph(SCORES + "p = Softmax<axis=2>(s) y = MatMul(p, v)"),
    "probabilities are an output": make_graph(
        SCORES + "p = Softmax(s) y = MatMul(p, v)", "float[?,?,?,?] y, float[?,?,?,?] p"
    ),
    "a scale for each key": make_graph(SCORES + "x = Mul(s, row)" + SOFTMAX_MATMUL),
    "a bias that is divided by the scores": make_graph(SCORES + "x = Div(bias, s)" + SOFTMAX_MATMUL),
    "a small mask value for pairs": make_graph(SCORES + "x = Where(keep, s, minus_five)" + SOFTMAX_MATMUL),
    "a small causal mask value": make_graph(
        SCORES + POSITIONS + "visible = LessOrEqual(j, i) x = Where(visible, s, minus_five)" + SOFTMAX_MATMUL
    ),
    "a window on the probabilities": make_graph(
        SCORES + POSITIONS + "a = Greater(j, i) p = Softmax(s) g = Where(a, zero, p) y = MatMul(g, v)"
    ),
    "a guard that selects 0.5": make_graph(
        SCORES + "x = Where(keep, s, low) p = Softmax(x) n = IsNaN(p) g = Where(n, half, p) y = MatMul(g, v)"
    ),
    "two different masks": make_graph(
        SCORES + "x = Where(keep, s, lowest) p = Softmax(x) g = Where(padding, p, zero) y = MatMul(g, v)"
    ),
    "a bias under the cap": make_graph(SCORES + "a = Add(s, bias) t = Tanh(a) x = Mul(t, three)" + SOFTMAX_MATMUL),
    "a key sliced off instead of the sink": make_graph(
        SCORES + "x = Concat<axis=3>(sink, s) p = Softmax(x) w = Slice(p, first, last, last) y = MatMul(w, v)"
    ),
    "Softmax over whole matrices": make_graph(
        SCORES + "f = Flatten<axis=2>(s) p = Softmax(f) old = Shape(s) r = Reshape(p, old) y = MatMul(r, v)"
    ),
    "scores rounded to integers": make_graph(SCORES + "i = Cast<to=6>(s) x = Cast<to=1>(i)" + SOFTMAX_MATMUL),
    "rank 6": make_graph(
        "x = MatMul(q, k)" + SOFTMAX_MATMUL,
        "float[?,?,?,?,?,?] y",
        q="float[B,2,2,2,S,8]",
        k="float[B,2,2,2,8,T]",
        v="float[B,2,2,2,T,6]",
    ),
}


# Variants whose Where is fused only if the operands are provably bounded.
NEEDS_BOUNDED_SCORES = (
    "where, then scale",
    "scale, then inverted where",
    "where, then bias",
    "empty rows give NaN",
    "NaN guard",
    "masked twice",
    "small mask value for keys",
    "where on keys, twice",
    "causal, top left",
    "causal, bottom right",
    "sliding window",
    "Einsum, as Keras writes it",
)
MASK_VARIANTS = (*NEEDS_BOUNDED_SCORES, "where on keys", "bias and NaN guard", "causal bias")
SELF_ATTENTION = {name: make_self_attention(FUSED[name]) for name in MASK_VARIANTS}

# The options of `optimize` that select each kernel.
STANDARD_KERNEL = {"disable": "prefer-multi-head-attention"}
KERNEL_OPTIONS = {"MultiHeadAttention": {}, "Attention": STANDARD_KERNEL}
