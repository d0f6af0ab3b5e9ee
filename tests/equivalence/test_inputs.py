import numpy as np
import pytest

from onnxgraft.equivalence.inputs.generator import InputGenerator
from onnxgraft.equivalence.inputs.user_inputs import load_user_inputs
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.equivalence.verify import verify_files
from onnxgraft.errors import InputError
from onnxgraft.model.io.read import read_model


def get_first_input_sets(path, **dims):
    model = read_model(path)
    return [next(input_sets) for input_sets in InputGenerator(model, get_input_specs(model), dims).generate_scenarios()]


def test_roles_are_inferred_from_consumers(save_model):
    path = save_model(
        """g (int64[B,S] a, int64[B,S] b, int64[B] c, float[1] d) => (float[B,S] y, bool[B,S] z) <int64 two = {2}> {
            shifted = Add(a, two)  rows = Gather(table, shifted)  slow = Div(rows, d)
            keep = Cast<to=9>(b)  masked = Where(keep, slow, rows)  y = Softmax(masked)
            shape = Shape<start=1>(a)  n = Squeeze(shape)  steps = Range(two, n, two)
            column = Transpose(c)  z = Less(steps, column)
        }""",
        table=np.ones(6, np.float32),
    )
    right, left, unit, _ = input_sets = get_first_input_sets(path)
    assert set(np.concatenate([input_set.feeds["a"].ravel() for input_set in input_sets])) == {0, 1, 2, 3}
    assert right.feeds["b"][0].all()
    assert right.feeds["b"][1, [0, -1]].tolist() == [1, 0]
    assert left.feeds["b"][1, [0, -1]].tolist() == [0, 1]
    assert unit.dims == {"B": 1, "S": 1}
    assert len({*right.dims.values(), *left.dims.values()}) == 4
    assert all(
        input_set.feeds["c"].max() == input_set.dims["S"] and input_set.feeds["c"].min() > 0 for input_set in input_sets
    )
    assert all(input_set.feeds["d"] > 0.5 for input_set in input_sets)
    assert np.array_equal(get_first_input_sets(path)[1].feeds["a"], left.feeds["a"])


@pytest.mark.parametrize("total", ["past + seq", "total_sequence_length", "past + 1"])
def test_a_mask_covers_the_cache_and_the_new_tokens(save_model, total):
    path = save_model(
        f"""g (float[B,seq,4] x, int64[B,"{total}"] mask, int64[B,seq] position_ids, float[B,past,4] old)
            => (float[B,?,4] y) {{ y = Concat<axis=1>(old, x) }}"""
    )
    for input_set in get_first_input_sets(path):
        past, seq = input_set.dims["past"], input_set.dims["seq"]
        assert input_set.feeds["mask"].shape[1] == past + seq
        assert input_set.feeds["position_ids"][0].tolist() == list(range(past, past + seq))


def test_dims_follow_static_values_and_formulas(save_model):
    path = save_model('g (float[n,m] x, float["2*n + 1"] z) => (float[n,m] y) { y = Neg(x) }')
    assert {
        (input_set.feeds["x"].shape, input_set.feeds["z"].shape) for input_set in get_first_input_sets(path, n=4, m=9)
    } == {((4, 9), (9,))}


@pytest.mark.parametrize(
    ("signature", "body", "weights"),
    [
        ("(float[?,?] a, float[?,?] b)", "y = Add(a, b)", {}),
        ("(float[B,S] a, float[C,T] b)", "y = Add(a, b)", {}),
        ("(float[B,S] a)", "y = MatMul(a, a)", {}),
        ("(float[B,S] a)", "y = Reshape(a, s)", {"s": [0, -1, 8]}),
        ("(float[B,1,H,W] a)", "p = MaxPool<kernel_shape=[200,200], strides=[99,99]>(a) y = Conv(p, k)", {}),
        ("(float[B,C,H,W] a)", "y = Conv(a, rgb)", {"rgb": np.ones((1, 3, 3, 3), np.float32)}),
        ("(float[B,1,T] a)", "y = Conv<strides=[320]>(a, w)", {"w": np.ones((1, 1, 4000), np.float32)}),
        ("(float[] a)", "y = Conv(a, rgb)", {"rgb": np.ones((1, 3, 3, 3), np.float32)}),
        ("(float[B,6] a, int64[2] s)", "y = Reshape(a, s)", {}),
        ("(int64[B,S] a)", "i = Mul(a, a) y = Gather(t, i)", {"t": np.float32([1, 2])}),
        ("(string[N] a)", 'y = ai.onnx.ml.LabelEncoder<keys_strings=["k"], values_floats=[1.0]>(a)', {}),
        ("(seq(float[2]) a)", "y = ConcatFromSequence<axis=0>(a)", {}),
        ("(map(string, float) a)", 'y = ai.onnx.ml.DictVectorizer<string_vocabulary=["p", "q"]>(a)', {}),
        ("(optional(float[2]) a)", "h = OptionalHasElement(a) y = Cast<to=1>(h)", {}),
        ("(bfloat16[N] a)", "y = Cast<to=1>(a)", {}),
    ],
)
def test_generator_finds_inputs_that_the_model_accepts(save_model, signature, body, weights):
    path = save_model(f"g {signature} => (float[] y) {{ {body} }}", k=np.ones((1, 1, 1, 1), np.float32), **weights)
    verification = verify_files(path, path)
    assert (verification.status, verification.reason) == ("verified", "")
    assert len(verification.bindings) >= 2


@pytest.fixture
def specs(save_model):
    return get_input_specs(
        read_model(save_model("g (float[N,2] x, int32[N] ids) => (float[N,2] y) { y = Gather(x, ids) }"))
    )


def test_user_inputs_are_converted_to_the_model_dtypes(specs, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.float64([[0.5, 2]]), ids=np.int64([0]))
    input_set = load_user_inputs(tmp_path / "in.npz", specs, {})
    assert (input_set.feeds["x"].dtype, input_set.feeds["ids"].dtype, input_set.dims) == (
        np.float32,
        np.int32,
        {"N": 1},
    )
    assert input_set.feeds["x"].tolist() == [[0.5, 2]]


X = np.ones((1, 2))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"<html>", "not an .npz file"),
        ({"x": X}, "the input 'ids' is missing"),
        ({"x": X, "idz": [0]}, "no input 'idz'; did you mean 'ids'?"),
        ({"x": X, "ids": [0.5]}, "'ids' has type float64, but the model takes int32"),
        ({"x": X, "ids": ["a"]}, "'ids' has type <U1"),
        ({"x": X, "ids": [2**40]}, "do not fit"),
        ({"x": X * 1e300, "ids": [0]}, "do not fit"),
        ({"x": X[0], "ids": [0]}, "'x' has shape [2], but the model takes ['N', 2]"),
        ({"x": X.T, "ids": [0]}, "'x' has shape [2, 1]"),
        ({"x": X, "ids": np.array([{}], object)}, "pickled"),
    ],
)
def test_invalid_user_inputs_name_the_file_and_the_cause(specs, tmp_path, content, cause):
    path = tmp_path / "in.npz"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content:
        np.savez(path, **content)
    with pytest.raises(InputError) as caught:
        load_user_inputs(path, specs, {})
    assert str(caught.value).startswith(f"{path}: ")
    assert cause in str(caught.value)
