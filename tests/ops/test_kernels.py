"""Whatever numpy computes must be exactly what onnxruntime computes."""

from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import helper

from onnxgraft.model.tensor import Tensor
from onnxgraft.ops import evaluate as evaluation
from onnxgraft.ops.kernels import EAGER_KERNELS, ELEMENTWISE_KERNELS, MOVEMENT_KERNELS
from onnxgraft.runtimes import RunError, UnsupportedError
from tests.ops.single_node import make_array, make_node, run_node

FLOATS = ["float16", "float32", "float64"]
SIGNED = ["int8", "int16", "int32", "int64"]
INTEGERS = [*SIGNED, "uint8", "uint16", "uint32", "uint64"]
DTYPES = {"And": ["bool"], "Or": ["bool"], "Xor": ["bool"], "Not": ["bool"], "Neg": FLOATS + SIGNED}
DTYPES |= dict.fromkeys(("Ceil", "Floor", "IsNaN", "Reciprocal", "Round", "Sqrt"), FLOATS)
DTYPES |= dict.fromkeys(("Max", "Min", "Mod"), INTEGERS)
UNARY = {"Abs", "Ceil", "Floor", "IsNaN", "Neg", "Not", "Reciprocal", "Round", "Sqrt"}
SMALL = st.integers(-4, 4)
BOUND = SMALL | st.sampled_from([-(2**63), -(2**31), 2**31 - 1, 2**63 - 1])


def assert_equal(tensor, expected, case):
    assert (tensor.dtype, tensor.shape) == (Tensor.from_array(expected).dtype, expected.shape)
    wide = np.float32 if expected.dtype == ml_dtypes.bfloat16 else expected.dtype
    np.testing.assert_array_equal(tensor.to_array().astype(wide), expected.astype(wide), strict=True, err_msg=case)


@st.composite
def elementwise(draw, op):
    if op == "Cast":
        source, target = (draw(st.sampled_from([*FLOATS, *INTEGERS, "bool", ml_dtypes.bfloat16])) for _ in range(2))
        data = draw(arrays.arrays(np.float32 if source is ml_dtypes.bfloat16 else source, 3)).astype(source)
        return make_node(op, data, to=helper.np_dtype_to_tensor_dtype(np.dtype(target)))
    dtype = draw(st.sampled_from(DTYPES.get(op, FLOATS + INTEGERS)))
    dtypes = ["bool", dtype, dtype] if op == "Where" else [dtype] * (1 if op in UNARY else 2)
    shapes = draw(arrays.mutually_broadcastable_shapes(num_shapes=len(dtypes), max_dims=2, max_side=5)).input_shapes
    return make_node(op, *(draw(arrays.arrays(*pair)) for pair in zip(dtypes, shapes, strict=True)))


@st.composite
def structural(draw, op):
    """Many of these are invalid, and numpy must then give nothing."""
    x = make_array(*draw(st.lists(st.sampled_from([1, 2, 3, 4, 0]), max_size=3)) or (1,))
    x = x.reshape(()) if x.shape == (1,) and draw(st.booleans()) else x
    axes, flag = st.integers(-x.ndim - 1, x.ndim), draw(st.integers(0, 1))
    axis, count = draw(axes), draw(st.integers(1, 2))

    def draw_ints(elements, size=count):
        return np.array([draw(elements) for _ in range(size)], np.int64)

    sizes = st.integers(0, 3)
    cases = {
        "Concat": lambda: make_node(op, *[x] * count, axis=axis),
        "ConstantOfShape": lambda: make_node(
            op, draw_ints(sizes, x.ndim), **({"value": Tensor.from_array(draw_ints(SMALL, 1))} if flag else {})
        ),
        "Expand": lambda: make_node(op, x, draw_ints(sizes)),
        "Flatten": lambda: make_node(op, x, axis=axis),
        "Gather": lambda: make_node(op, x, draw_ints(SMALL) if flag else draw(SMALL), axis=axis),
        "Range": lambda: make_node(op, *draw_ints(SMALL, 3).astype("int32" if flag else "int64")),
        "Reshape": lambda: make_node(op, x, draw_ints(st.integers(-1, 2)), allowzero=flag),
        "Shape": lambda: make_node(op, x, start=draw(SMALL), **({"end": draw(SMALL)} if flag else {})),
        "Size": lambda: make_node(op, x),
        "Slice": lambda: make_node(
            op, x, draw_ints(BOUND), draw_ints(BOUND), draw_ints(axes) if flag else None, draw_ints(SMALL)
        ),
        "Split": lambda: make_node(
            op, x, *[draw_ints(sizes)] * flag, axis=axis, outputs=count, **({} if flag else {"num_outputs": count})
        ),
        "Squeeze": lambda: make_node(op, x, *[draw_ints(axes)] * flag),
        "Tile": lambda: make_node(op, x, draw_ints(sizes, x.ndim)),
        "Transpose": lambda: make_node(
            op, x, **({"perm": tuple(draw(st.permutations(range(x.ndim))))} if x.ndim and flag else {})
        ),
        "Trilu": lambda: make_node(op, x, draw(st.none() | SMALL), upper=flag),
        "Unsqueeze": lambda: make_node(op, x, draw_ints(axes)),
    }
    if op == "ReduceMax":
        return make_node(op, draw(arrays.arrays(np.float32, x.shape)), draw_ints(axes), keepdims=flag)
    if op.startswith("Reduce"):
        return make_node(
            op, (x * draw(st.sampled_from([1, 1e8]))).astype(np.int64), draw(st.none() | st.just([axis])), keepdims=flag
        )
    return cases[op]()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "op", [op for op in (*ELEMENTWISE_KERNELS, *MOVEMENT_KERNELS, *EAGER_KERNELS) if op != "MatMul"]
)
def test_numpy_agrees_with_the_runtime(op, monkeypatch):
    monkeypatch.setattr(evaluation, "_evaluate_with_runtime", lambda *_: None)
    compared = []

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(elementwise(op) if op in ELEMENTWISE_KERNELS else structural(op))
    def check_node(node):
        if (results := evaluation.evaluate_node(node, {"": 21})) is None:
            return
        inputs = [value and value.const.to_array() for value in node.inputs]
        try:
            expected = run_node(node, 21)
        except UnsupportedError:
            return
        except RunError as error:
            pytest.fail(f"numpy computed {inputs} {node.attrs}, which the runtime rejects: {error}")
        for result, array in zip(results, expected, strict=True):
            assert_equal(result, array, f"{inputs} {node.attrs}")
        compared.append(node)

    check_node()
    assert compared


def test_vector_matmul_equals_the_rounded_exact_result(monkeypatch):
    monkeypatch.setattr(evaluation, "_evaluate_with_runtime", lambda *_: None)
    matrix = np.random.default_rng(0).normal(size=(300, 7)).astype(np.float32)
    (result,) = evaluation.evaluate_node(node := make_node("MatMul", matrix[:, 0], matrix), {"": 21})
    np.testing.assert_array_max_ulp(result.to_array(), (matrix[:, 0].astype(float) @ matrix).astype(np.float32))
    np.testing.assert_allclose(result.to_array(), run_node(node, 21)[0], atol=1e-3)


def make_random_bits(dtype, seed):
    """Every kind of bit pattern, and enough of them to reach the vectorised loops."""
    if dtype == "bool":
        return make_random_bits("int8", seed) > 0
    return np.frombuffer(np.random.default_rng(seed).bytes(20000 * np.dtype(dtype).itemsize), dtype)


def make_divisor(array):
    return np.where(np.isin(array, (0, -1)), 3, array)


def make_near_ties():
    """Values just beside the middle of two 16-bit floats, where rounding twice goes wrong."""
    return np.arange(2**11, 2**12) * 2**40 + np.array([[-1], [0], [1]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("op", sorted(ELEMENTWISE_KERNELS.keys() - {"Where"}))
def test_numpy_agrees_with_the_runtime_on_arbitrary_bits(op):
    if op == "Cast":
        sources = [
            *(make_random_bits(dtype, 0) for dtype in FLOATS + INTEGERS),
            make_near_ties(),
            make_near_ties() / 2**40,
        ]
        targets = [
            Tensor.from_array(np.zeros(0, dtype)).dtype for dtype in (*FLOATS, *INTEGERS, "bool", ml_dtypes.bfloat16)
        ]
        nodes = [make_node(op, source, to=to) for source in sources for to in targets]
    else:
        pairs = [
            (make_random_bits(dtype, 0), make_random_bits(dtype, 1)) for dtype in DTYPES.get(op, FLOATS + INTEGERS)
        ]
        nodes = [
            make_node(op, a) if op in UNARY else make_node(op, a, make_divisor(b) if op in ("Div", "Mod") else b)
            for a, b in pairs
        ]
    compared = 0
    for node in nodes:
        with suppress(UnsupportedError):
            (expected,), (result,) = run_node(node, 21), evaluation.evaluate_node(node, {"": 21})
            assert_equal(result, expected, f"{node.inputs[0].dtype} {node.attrs}")
            compared += 1
    assert compared
