import tempfile
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnxgraft.model.io import wire
from onnxgraft.model.protos import iter_nested
from onnxgraft.model.regions import SourceFile
from onnxgraft.model.tensor import LARGE_TENSOR_BYTES, Tensor, unpack_array

quick = settings(max_examples=120, deadline=None, derandomize=True, database=None)


def make_short_lists(items):
    return st.lists(items, max_size=2)


sizes = st.sampled_from([0, 32, 127, 128, LARGE_TENSOR_BYTES - 1, LARGE_TENSOR_BYTES, 16383, 16384])
blobs = st.builds(lambda seed, size: (seed * size)[:size], st.binary(min_size=1, max_size=3), sizes)
tensors = st.builds(
    TensorProto, raw_data=blobs, dims=make_short_lists(st.integers(-1, 2**40)), doc_string=sizes.map("x".__mul__)
)


def make_node_lists(graphs):
    attributes = st.builds(
        AttributeProto,
        t=tensors,
        tensors=make_short_lists(tensors),
        f=st.just(1.5),
        g=graphs,
        graphs=make_short_lists(graphs),
    )
    return make_short_lists(st.builds(NodeProto, attribute=make_short_lists(attributes)))


flat = st.builds(GraphProto, initializer=make_short_lists(tensors))
graphs = st.builds(GraphProto, initializer=make_short_lists(tensors), node=make_node_lists(flat))
models = st.builds(
    ModelProto, graph=graphs, functions=make_short_lists(st.builds(FunctionProto, node=make_node_lists(flat)))
)
# Unknown fields of every wire type; the group holds what would be a graph outside it.
unknown = st.sampled_from([b"", b"\xa0\x06\x81\x01", b"\xa1\x06" + bytes(8), b"\xa5\x06" + bytes(4)])
groups = blobs.map(
    lambda blob: b"\xa3\x06" + ModelProto(graph={"initializer": [{"raw_data": blob}]}).SerializeToString() + b"\xa4\x06"
)
files = st.lists(models.map(ModelProto.SerializeToString) | unknown | groups, min_size=1, max_size=3).map(b"".join)


def parse_with_tokens(data):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "m.onnx")
        path.write_bytes(data)
        model = ModelProto.FromString(wire.read_without_raw_data(SourceFile(path, keep_open=False)))
    for tensor in iter_nested(model, TensorProto):
        if span := wire.parse_token(tensor.raw_data):
            tensor.raw_data = data[span[0] : sum(span)]
    return model


def try_round_trip(parse, data):
    try:
        return parse(data).SerializeToString()
    except DecodeError:
        return None


@quick
@given(files)
def test_parsing_with_tokens_matches_protobuf(data):
    assert parse_with_tokens(data).SerializeToString() == ModelProto.FromString(data).SerializeToString()


@quick
@given(files, st.integers(0, 60) | st.integers(0, 50000), st.binary(max_size=2), st.booleans())
def test_corruption_has_the_same_effect_as_on_protobuf(data, offset, patch, is_truncated):
    data = data[:offset] + patch + (b"" if is_truncated else data[offset + len(patch) :])
    assert try_round_trip(parse_with_tokens, data) == try_round_trip(ModelProto.FromString, data)


@quick
@given(models)
def test_substituting_tensors_matches_protobuf_serialization(model):
    expected, stored = model.SerializeToString(), []
    for proto in iter_nested(model, TensorProto):
        stored.append(Tensor.from_array(unpack_array(onnx.TensorProto.UINT8, (-1,), proto.raw_data)))
        proto.raw_data = wire.make_token(len(stored) - 1)
    segments = wire.substitute_tensors(model.SerializeToString(), stored)
    assert (
        b"".join(segment if isinstance(segment, bytes) else segment.to_raw_bytes() for segment in segments) == expected
    )
    assert wire.count_bytes(segments) == len(expected)
