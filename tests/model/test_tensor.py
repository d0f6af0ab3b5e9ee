import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from onnxgraft.errors import GraftError
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.write import write_model
from onnxgraft.model.tensor import NUMPY_TYPES, Tensor
from tests.model.samples import encode_and_check, find_value, make_ramp, make_weighted_model
from tests.support import parse_model

NUMERIC = sorted(set(NUMPY_TYPES) - {TensorProto.STRING})


def make_model_with_tensor(tensor):
    source = parse_model("g () => (int64 y) { y = Size(w) }")
    source.graph.initializer.append(tensor)
    return source


@pytest.mark.parametrize("dtype", NUMERIC, ids=TensorProto.DataType.Name)
@pytest.mark.parametrize(("size", "raw"), [(0, True), (7, True), (7, False), (20001, True)])
def test_every_dtype_round_trips(tmp_path, dtype, size, raw):
    array = (np.arange(size) % 3 > 0).astype(np.float32).astype(NUMPY_TYPES[dtype])
    expected = numpy_helper.from_array(array, "w")
    onnx.save(
        make_model_with_tensor(expected if raw else helper.make_tensor("w", dtype, [size], array)), tmp_path / "in.onnx"
    )
    model = read_model(tmp_path / "in.onnx")
    tensor = find_value(model, "w").const
    assert tensor.to_array().tobytes() == array.tobytes()
    assert tensor.is_identical(Tensor.from_array(array))
    assert tensor.compute_fingerprint() == Tensor.from_array(array).compute_fingerprint()
    write_model(model, tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.initializer == [expected]


def test_strings_and_metadata_round_trip():
    strings = TensorProto(name="w", data_type=TensorProto.STRING, dims=[3], string_data=[b"\xff", b"a\0", "é".encode()])
    strings.doc_string = "about"
    strings.metadata_props.add(key="k", value="v")
    assert encode_and_check(read_model(make_model_with_tensor(strings))).graph.initializer == [strings]


def test_difference_outside_digest_samples_is_detected(tmp_path):
    weight = make_ramp(size=3_000_000)
    onnx.save(make_weighted_model(weight), tmp_path / "m.onnx")
    stored = find_value(read_model(tmp_path / "m.onnx"), "w").const
    weight[2_500_000] += 1
    assert stored.compute_fingerprint() == Tensor.from_array(weight).compute_fingerprint()
    assert not stored.is_identical(Tensor.from_array(weight))


@pytest.mark.parametrize("other", [np.float32([-0.0, 0]), np.int32([0, 0]), np.float32([[0, 0]]), np.array(["", ""])])
def test_tensors_differing_in_sign_dtype_or_shape_are_not_identical(other):
    zeros = Tensor.from_array(np.float32([0, 0]))
    assert not zeros.is_identical(Tensor.from_array(other))
    assert zeros.compute_fingerprint() != Tensor.from_array(other).compute_fingerprint()


def test_raw_data_is_row_major_and_of_declared_dtype():
    assert bytes(Tensor.from_array(np.uint8([[1, 2], [3, 4]]).T).to_raw_bytes()) == b"\1\3\2\4"
    with pytest.raises(GraftError, match="computed as float64"):
        Tensor(TensorProto.FLOAT, (2,), lambda: np.zeros(2)).to_raw_bytes()
