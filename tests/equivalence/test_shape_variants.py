import numpy as np
import pytest

from onnxgraft.equivalence.inputs.generator import InputGenerator
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.equivalence.recording import _run_all_accepted
from onnxgraft.model.io.read import read_model
from onnxgraft.runtimes import CrashError, RunError

PAIR = "(float[N,4] a, float[N,4] b) => (float[] y)"
# Each result equals its original whenever the axes named N are equal.
EQUAL_AXES_REWRITES = [
    (PAIR, "s = Shape(b) y = Cast<to=1>(s)", "s = Shape(a) y = Cast<to=1>(s)"),
    (PAIR, "s = Shape(b) y = Expand(a, s)", "y = Identity(a)"),
    ("(float[N,N] a) => (float[] y)", "t = Transpose(a) s = Shape(t) y = Reshape(a, s)", "y = Identity(a)"),
    (
        "(float[N,4] q, float[N,4] k, float[N,4] v) => (float[] y)",
        "p = Gemm<transB=1>(q, k) y = MatMul(p, v)",
        "p = Gemm<transB=1>(q, k) o = MatMul(p, v) s = Shape(v) y = Reshape(o, s)",
    ),
]


@pytest.mark.parametrize(("signature", "original", "result"), EQUAL_AXES_REWRITES)
def test_axes_of_one_name_differ_unless_static(verify_bodies, signature, original, result):
    assert verify_bodies(signature, original, result).status == "failed"
    assert verify_bodies(signature, original, result, dims={"N": 3}).status == "verified"
    assert verify_bodies(signature, original, original).status == "verified"


def test_trust_shapes_keeps_axes_of_one_name_equal(verify_bodies):
    bodies = "s = Shape(b) y = Expand(a, s)", "y = Identity(a)"
    assert "a[0]=1" in verify_bodies(PAIR, *bodies).reason
    assert verify_bodies(PAIR, *bodies, trust_shapes=True).status == "verified"


@pytest.mark.parametrize("trust_shapes", [False, True])
def test_result_must_accept_empty_inputs(verify_bodies, trust_shapes):
    signature = "(float[N,M] x) => (float[] y) <int64[2] target = {0, -1}>"
    verification = verify_bodies(signature, "y = Identity(x)", "y = Reshape(x, target)", trust_shapes=trust_shapes)
    assert verification.status == "failed"
    assert "N=0" in verification.reason


def test_shapes_that_the_original_rejects_are_skipped(verify_bodies):
    signature = "(float[N,4] a, float[4,N] b) => (float[] y)"
    verification = verify_bodies(signature, "y = MatMul(b, a)", "y = Gemm(b, a)")
    assert verification.status == "verified"
    assert not any(binding.note for binding in verification.bindings[4:])


def test_uninitialized_outputs_of_the_original_are_skipped(verify_bodies):
    """ONNX Runtime's Concat ignores the shape of an empty operand, but allocates output columns for it."""
    signature = "(float[A,P] past, float[B,S] x) => (float[] y)"
    verification = verify_bodies(
        signature, "y = Concat<axis=1>(past, x)", "n = Neg(x) p = Neg(n) y = Concat<axis=1>(past, p)"
    )
    assert verification.status == "verified"
    assert [name for binding in verification.bindings for name, dim in binding.dims.items() if dim == 0] == ["P", "S"]


def test_crashes_are_skipped_up_to_a_limit(save_model):
    model = read_model(save_model(f"g {PAIR} {{ y = Add(a, b) }}"))
    input_sets = list(InputGenerator(model, get_input_specs(model), {}).generate_shape_variants({"N": 2}, False))
    errors = [RunError(), CrashError(), None, CrashError(), CrashError(), None, None]

    class FailingSession:
        def check_feeds(self, feeds):
            pass

        def run(self, feeds):
            if error := errors.pop(0):
                raise error
            return [np.ones(1)]

    assert [run[0] is input_sets[2] for run in _run_all_accepted(FailingSession(), input_sets)] == [True]
    assert errors == [None, None]


@pytest.mark.parametrize(("width", "expected_count"), [(2, 96), (50_000, 4)])
def test_variant_count_falls_with_input_size(save_model, width, expected_count):
    inputs = ", ".join(f"float[N,{width}] x{index}" for index in range(20))
    model = read_model(save_model(f"g ({inputs}) => (float[] y) {{ y = Neg(x0) }}"))
    variants = InputGenerator(model, get_input_specs(model), {}).generate_shape_variants({"N": 2}, False)
    assert len(list(variants)) == expected_count
