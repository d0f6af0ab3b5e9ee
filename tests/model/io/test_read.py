import os
import random
import tracemalloc

import onnx
import pytest
from onnx import AttributeProto, helper, numpy_helper

from onnxgraft.errors import InputError
from onnxgraft.model.io import tensor_loader
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.write import write_model
from onnxgraft.model.tensor import FileTensor
from tests.model.samples import X, find_value, make_ramp, make_weighted_model, read_weight, run_model, save_external
from tests.support import parse_model

WHOLE = make_weighted_model().SerializeToString()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
BRANCH = """g (bool c) => (float[2048] y) {
    y = If(c) <then_branch = a () => (float[2048] p) { p = Neg(w) },
               else_branch = b () => (float[2048] q) { q = Abs(k) }> }"""


def get_read_error(path):
    with pytest.raises(InputError) as caught:
        read_model(path)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value).removeprefix(str(path))


def save_with_external_reference(path, **entries):
    proto = make_weighted_model()
    tensor = proto.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, entry in entries.items():
        tensor.external_data.add(key=key, value=str(entry))
    path.write_bytes(proto.SerializeToString())
    return path


def make_nested_model(depth):
    proto = parse_model("g () => () {}")
    graph = proto.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=AttributeProto.GRAPH).g
    graph.name = "innermost"
    return proto


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", WHOLE[:5000], "cut off"),
        ("m.onnx", WHOLE[:-6], "cut off"),
        ("m.onnx", WHOLE[:2], "no graph"),
        ("m.onnx", LFS, "Git LFS pointer"),
        ("m.onnx", b"\n<!DOCTYPE html><html>", "HTML page"),
        ("m.ort", b"\x14\0\0\0ORTM\0\0", ".ort format"),
        ("m.onnx", b"PK\3\4....", "ZIP"),
        ("m.onnx", b'{"error": "not found"}', "not an ONNX model"),
        ("m.onnx", make_nested_model(31).SerializeToString(), "nested more than 30"),
        ("m.onnx", make_nested_model(200).SerializeToString(), "nested more than 30"),
        ("m.onnxtxt", b"g (float x) => {", "line: 1"),
        ("m.onnxtxt", b"g (" + b"seq(" * 100_000, "nested more than 100"),
        ("m.onnxtxt", b"<ir_version: 99999999999999999999999> g () => () {}", "not valid ONNX text"),
        ("m.txt", b"\xff\xfe", "not UTF-8"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_invalid_file_is_rejected_with_path_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in get_read_error(tmp_path / name)


def test_path_that_is_not_a_regular_file_is_rejected(tmp_path):
    assert "no such file" in get_read_error(tmp_path / "m.onnx")
    assert "not a regular file" in get_read_error(tmp_path)
    with pytest.raises(InputError, match="not int"):
        read_model(3)


def test_corrupted_file_is_rejected_or_round_trips(tmp_path):
    source = parse_model(
        """g (float[2] x, bool c) => (float[2] y) <float[2] w = {1, 2}, float[2] t> { [n] t = f.op<k = "s">(x, w)
        y = If(c) <then_branch = a () => (float[2] p) { p = Constant<value_floats = [1.0, 2.0]>() }> }
        <domain: "f", opset_import: ["": 17]> op <k> (a, b) => (c) { c = Elu<alpha: float = @k>(a) }"""
    ).SerializeToString()
    generator, rejected_count = random.Random(0), 0
    for _ in range(1500):
        data = bytearray(source)
        data[generator.randrange(len(data))] = generator.randrange(256)
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            model = read_model(tmp_path / "m.onnx")
        except InputError:
            rejected_count += 1
        else:
            assert len(to_proto(model).graph.output) == len(model.graph.outputs)
    assert 0 < rejected_count < 1500


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone.bin"}, "'gone.bin' is missing"),
        ({"location": "w.bin", "offset": 4}, "'w.bin' is too short"),
        ({"location": "w.bin", "length": 8}, "length 8, not 8192"),
        ({"location": "lfs.bin"}, "Git LFS pointer"),
        ({"location": "w.bin", "offset": -1}, "malformed"),
        ({"location": "w.bin", "offset": "one"}, "malformed"),
        ({}, "malformed"),
        ({"location": "../outside.bin"}, "leaves the model's directory"),
        ({"location": "sub/../../outside.bin"}, "leaves the model's directory"),
        ({"location": "link.bin"}, "leaves the model's directory"),
    ],
)
def test_invalid_external_data_is_rejected(tmp_path, entries, cause):
    directory = tmp_path / "model"
    directory.mkdir()
    for path in (directory / "w.bin", tmp_path / "outside.bin"):
        make_ramp().tofile(path)
    (directory / "lfs.bin").write_bytes(LFS)
    (directory / "link.bin").symlink_to(tmp_path / "outside.bin")
    assert cause in get_read_error(save_with_external_reference(directory / "m.onnx", **entries))


def test_absolute_weights_path_is_rejected(tmp_path):
    make_ramp().tofile(tmp_path / "w.bin")
    assert "leaves" in get_read_error(save_with_external_reference(tmp_path / "m.onnx", location=tmp_path / "w.bin"))


def test_hugging_face_snapshot_in_directory_with_spaces_is_read(tmp_path):
    blobs, snapshot = tmp_path / "my cache/blobs", tmp_path / "my cache/snapshots/rev"
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    save_with_external_reference(blobs / "aaa", location="the model.onnx_data")
    make_ramp().tofile(blobs / "bbb")
    (snapshot / "the model.onnx").symlink_to("../../blobs/aaa")
    (snapshot / "the model.onnx_data").symlink_to("../../blobs/bbb")
    before = (blobs / "aaa").read_bytes()
    write_model(read_model(snapshot / "the model.onnx"), snapshot / "the model.onnx")
    assert read_weight(snapshot / "the model.onnx") == make_ramp().tolist()
    assert (blobs / "aaa").read_bytes() == before


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_text_with_bom_line_endings_and_comments_is_parsed(tmp_path, newline):
    text = '# é (\n<ir_version: 10, opset_import: ["": 18]>\ng (float[2] x) => (float[2] y) {\n y = Neg(x) # it\n}\n'
    (tmp_path / "m.onnxtxt").write_text(text, encoding="utf-8-sig", newline=newline)
    assert run_model(to_proto(read_model(str(tmp_path / "m.onnxtxt"))), x=X) == [[-1, 2]]


def test_carriage_returns_in_a_string_are_data(tmp_path):
    text = (
        b'<ir_version: 10, opset_import: ["": 18]> g () => (string y) { y = Constant<value = string {"a\r\nb\r"}>() }'
    )
    (tmp_path / "m.onnxtxt").write_bytes(text)
    assert to_proto(read_model(tmp_path / "m.onnxtxt")).SerializeToString().count(b"a\r\nb\r") == 1


def test_weights_in_subgraphs_and_constant_nodes_stay_on_disk(tmp_path):
    source = parse_model(BRANCH)
    then, otherwise = (attr.g for attr in source.graph.node[0].attribute)
    then.initializer.append(numpy_helper.from_array(make_ramp(), "w"))
    otherwise.node.insert(0, helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(make_ramp(5))))
    onnx.save(source, tmp_path / "m.onnx")
    model = read_model(tmp_path / "m.onnx")
    assert type(find_value(model, "w").const) is type(find_value(model, "k").const) is FileTensor
    write_model(model, tmp_path / "out.onnx")
    assert run_model(tmp_path / "out.onnx", c=True) == [(-make_ramp()).tolist()]
    assert run_model(tmp_path / "out.onnx", c=False) == [make_ramp(5).tolist()]


def test_weights_are_streamed_without_being_loaded(tmp_path):
    onnx.save(make_weighted_model(make_ramp(size=10_000_000)), tmp_path / "m.onnx")
    tracemalloc.start()
    write_model(read_model(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    assert (tmp_path / "out.onnx").read_bytes() == (tmp_path / "m.onnx").read_bytes()


def test_weights_files_beyond_the_open_limit_are_read_too(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_loader, "MAX_OPEN_FILES", 0)
    assert to_proto(read_model(save_external(make_weighted_model(), tmp_path / "m.onnx"))) == make_weighted_model()


def test_external_data_in_training_graphs_is_embedded(tmp_path):
    make_ramp().tofile(tmp_path / "w.bin")
    source = onnx.load(save_with_external_reference(tmp_path / "m.onnx", location="w.bin"), load_external_data=False)
    source.training_info.add().algorithm.initializer.append(source.graph.initializer[0])
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    assert (
        to_proto(read_model(tmp_path / "m.onnx")).training_info[0].algorithm.initializer
        == make_weighted_model().graph.initializer
    )


def test_file_modified_while_in_use_is_detected(tmp_path):
    (tmp_path / "m.onnx").write_bytes(WHOLE)
    model = read_model(tmp_path / "m.onnx")
    os.truncate(tmp_path / "m.onnx", 100)
    with pytest.raises(InputError, match="changed while it was in use"):
        write_model(model, tmp_path / "out.onnx")


def test_a_proto_is_not_changed_and_must_hold_its_weights(tmp_path):
    source = make_weighted_model()
    assert to_proto(read_model(source)).SerializeToString() == source.SerializeToString() == WHOLE
    with pytest.raises(InputError, match="pass the model's path"):
        read_model(onnx.load(save_external(source, tmp_path / "m.onnx"), load_external_data=False))


def test_onnx_ir_model_with_external_weights_is_read(tmp_path):
    onnx_ir = pytest.importorskip("onnx_ir")
    model = read_model(onnx_ir.load(save_external(make_weighted_model(), tmp_path / "m.onnx")))
    assert read_weight(to_proto(model)) == make_ramp().tolist()
