"""Fused attention equals the original on every input that the original accepts."""

from itertools import product

import numpy as np
import pytest

from onnxgraft.runtimes import ORT_CPU, RunError, open_session
from tests.rules.attention.graphs import (
    FUSED,
    SCORES,
    SELF_ATTENTION,
    SOFTMAX_MATMUL,
    STANDARD_KERNEL,
    get_input_dims,
    make_causal_graph,
    make_decoder,
    make_feeds,
    make_graph,
)
from tests.support import list_ops, optimize_for_target, parse_graph, run_model

ROTARY = """(float[B,2,3,4] x, float[3,2] f) => (float[B,2,3,4] y)
    <int64[1] z = {0}, int64[1] n = {2}, int64[1] d = {4}, int64[1] axis = {3}> {
    e = Concat<axis=-1>(f, f) c = Cos(e) s = Sin(e) a = Slice(x, z, n, axis) b = Slice(x, n, d, axis) m = Neg(b)
    t = Concat<axis=-1>(m, a) p = Mul(x, c) q = Mul(t, s) y = Add(p, q) }"""
GRAPHS = {
    **FUSED,
    **{f"self-attention, {name}": text for name, text in SELF_ATTENTION.items()},
    "cache": make_decoder("float", "ykv"),
    "grouped cache": make_decoder("float", "ykv", heads=2),
    "grouped cache, static queries": make_decoder("float", "ykv", heads=2)
    .replace("B,4,S", "2,4,3")
    .replace("B,2,S", "2,2,3"),
    "static causal bias": make_causal_graph(4, "float"),
    "long causal bias": make_causal_graph(1024),
    "long causal bias, unbounded": make_causal_graph(1024, "float"),
    "rotary": ROTARY,
}
# The model's opset, the target, and other options.
CONFIGURATIONS = {
    "MultiHeadAttention": (18, "ort-cpu", {}),
    "Attention": (18, "ort-cpu", STANDARD_KERNEL),
    "padded MultiHeadAttention": (18, "ort-cpu@1.20", {}),
    "portable": (23, "portable", {}),
}
OPERANDS = ("q", "k", "v", "k1", "v1", "k2", "v2", "new_k", "new_v", "old_k", "old_v", "tokens", "source_k")


def iter_shape_cases(text):
    """Feeds in which a dimension is 0, 1 or 2: on all axes of its name, or on a single one."""
    input_dims, feeds = get_input_dims(parse_graph(text)), make_feeds(text)
    names = sorted({dim for dims in input_dims.values() for dim in dims if isinstance(dim, str)})
    for name, length in product(names, (0, 1)):
        yield f"{name}={length}", make_feeds(text, **{name: length})
    for (name, dims), length in product(input_dims.items(), (0, 1, 2)):
        for axis in (axis for axis, dim in enumerate(dims) if isinstance(dim, str)):
            yield f"{name}.shape[{axis}]={length}", feeds | {name: feeds[name].take(range(length), axis)}
            if length == 1:
                yield f"{dims[axis]}=1 except in {name}", make_feeds(text, **{dims[axis]: 1}) | {name: feeds[name]}
    if "old_k" in feeds:
        yield "dummy past", feeds | dict.fromkeys(["old_k", "old_v"], feeds["old_k"][:1, :, :0])


def iter_value_cases(text):
    """Feeds with one NaN, infinite or huge element in the last token, which is masked for most queries."""
    feeds = make_feeds(text)
    for name in feeds.keys() & {"keep", "padding"}:
        feeds[name][..., 0], feeds[name][..., -1], feeds[name][0] = True, False, False
    yield "fully masked rows", feeds
    names = [name for name in OPERANDS if name in feeds and feeds[name].dtype == np.float32]
    for name, number in product(names, (np.nan, np.inf, -np.inf, 1e30)):
        array = feeds[name].copy()
        array[..., -1, 0] = number
        if number != 1e30 or "k" in name:  # the rounding error of a huge value is huge
            yield f"{number} in {name}", feeds | {name: array}


def is_original_undefined(name, feeds):
    if "Einsum" in name:  # ONNX Runtime's Einsum crashes the process on some empty operands
        return not all(array.size for array in feeds.values())
    # Concat leaves its output uninitialised where an operand is empty along another axis than the concatenated one.
    if name == "sink":
        return (feeds["sink"].size == 0) != (feeds["q"].size == 0)
    pairs = [(feeds[f"old_{x}"], feeds[f"new_{x}"]) for x in "kv" if "cache" in name]
    return any((len(old) == 0) != (len(new) == 0) for old, new in pairs)


def are_close(actual, expected):
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("configuration", CONFIGURATIONS)
@pytest.mark.parametrize("name", GRAPHS)
def test_result_equals_the_original_on_edge_inputs(name, configuration):
    opset, target, options = CONFIGURATIONS[configuration]
    original = parse_graph(GRAPHS[name], opset)
    result = optimize_for_target(original, target, **options).model
    before, after = (open_session(ORT_CPU, model.SerializeToString()) for model in (original, result))
    failures, compared_count = [], 0
    for label, feeds in [*iter_shape_cases(GRAPHS[name]), *iter_value_cases(GRAPHS[name])]:
        if is_original_undefined(name, feeds):
            continue
        try:
            expected = before.run(feeds)
        except RunError:
            continue
        compared_count += 1
        try:
            if not all(map(are_close, after.run(feeds), expected, strict=True)):
                failures.append(label)
        except RunError as error:
            failures.append(f"{label}: {str(error)[-80:]}")
    assert compared_count
    assert not failures, "; ".join(failures)


@pytest.mark.parametrize(
    ("body", "key_count"),
    [
        ("p = Softmax(s) w = Mul(p, factor) y = MatMul(w, v)", 0),
        ("a = Mul(s, factor) t = Tanh(a) x = Mul(t, three)" + SOFTMAX_MATMUL, 5),
    ],
    ids=["row scale without keys", "softcap"],
)
def test_infinite_run_time_scale_keeps_a_finite_result(body, key_count):
    text = make_graph(SCORES + body)
    original, feeds = parse_graph(text), make_feeds(text, T=key_count) | {"factor": np.array(np.inf, np.float32)}
    (expected,) = run_model(original, **feeds)
    assert expected.size and np.isfinite(expected).all()
    assert are_close(*run_model(optimize_for_target(original, "ort-cpu").model, **feeds), expected)


def test_clip_of_scores_still_clamps_an_infinite_bias():
    text = make_graph(
        "a = Tanh(q) at = Transpose<perm=[0, 1, 3, 2]>(a) s = MatMul(a, at) b = Add(s, row) x = Clip(b, lowest)"
        + SOFTMAX_MATMUL
    )
    original, feeds = parse_graph(text), make_feeds(text, T=3) | {"row": np.array([0, np.inf, -np.inf], np.float32)}
    (expected,) = run_model(original, **feeds)
    result = optimize_for_target(original, "ort-cpu").model
    assert np.isfinite(expected).all() and "Softmax" not in list_ops(result)
    assert are_close(*run_model(result, **feeds), expected)
