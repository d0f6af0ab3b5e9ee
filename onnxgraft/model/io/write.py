"""Streams a model to disk. The previous output stays intact until the final rename."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from onnxgraft.atomic import create_staging_directory, lock_name, replace_file
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model
from onnxgraft.model.io import wire
from onnxgraft.model.io.encode import DeferredTensors, encode_model, to_proto
from onnxgraft.model.io.text import TEXT_SUFFIXES, print_text
from onnxgraft.model.io.weights_files import (
    find_exclusive_weights,
    find_weights_name,
    format_weights_name,
    get_weights_prefix,
)
from onnxgraft.model.regions import SourceFile
from onnxgraft.model.tensor import compute_sample_digest
from onnxgraft.paths import StrPath, validate_path

MAX_INLINE = 2**31 - 1  # bytes; protobuf's limit for one message
_STAGED_NAME = "model.onnx"
PAGE = 65536  # runtimes map weights that start on a page boundary; this one suits every system


@dataclass
class _StagedWeights:
    """A staged weights file, and the staged model that references it."""

    path: Path
    digest: int
    model_path: Path
    model_proto: onnx.ModelProto
    tensor_protos: list[onnx.TensorProto]  # the parts of `model_proto` whose data is in the file

    def rename(self, name: str, destination: Path) -> None:
        """Give the file `name`, and write the model with that location. `destination` is for error messages."""
        self.path = self.path.rename(self.path.with_name(name))
        for tensor_proto in self.tensor_protos:
            tensor_proto.external_data[0].value = name
        self.model_path.write_bytes(_serialize_proto(self.model_proto, destination))


@dataclass
class StagedModel:
    """A complete model in a temporary directory beside its destination."""

    path: Path  # always binary, so that a runtime can load it
    destination: Path
    _output_path: Path  # `path`, or its text form
    _weights: _StagedWeights | None
    _weights_name: str | None  # requested by the user; otherwise the digest gives the name
    _replaces_input: bool  # then the only copy must also survive a power failure

    def commit(self) -> None:
        """Move the model to `destination`, which invalidates `path`. Commits to one destination are serialised."""
        destination = self.destination
        with _translate_os_errors(destination), lock_name(destination.parent, get_weights_prefix(destination)):
            orphans = find_exclusive_weights(destination)
            if self._weights is not None:
                orphans.discard(self._commit_weights(self._weights))
            replace_file(self._output_path, destination, sync=self._replaces_input)
            for orphan in orphans:
                with suppress(OSError):
                    orphan.unlink()

    def _commit_weights(self, weights: _StagedWeights) -> Path:
        """Return the final path of `weights`. It is chosen only now, since another run may have taken a name."""
        name = self._weights_name or find_weights_name(weights.path, self.destination, weights.digest)
        final_path = self.destination.with_name(name)
        if final_path.name != weights.path.name:
            weights.rename(final_path.name, self.destination)
        if self._weights_name or not final_path.exists():  # otherwise it has the same contents
            replace_file(weights.path, final_path, mode_source=self.destination, sync=self._replaces_input)
        return final_path


def write_model(model: Model, path: StrPath) -> None:
    with stage_model(model, path) as staged:
        staged.commit()


@contextmanager
def stage_model(model: Model, path: StrPath) -> Iterator[StagedModel]:
    """Write `model` to a staging directory beside `path`, which is removed on exit."""
    destination = validate_path(path)
    with ExitStack() as stack:
        with _translate_os_errors(destination):
            _check_destination(model, destination)
            directory = stack.enter_context(create_staging_directory(destination))
            output_path = binary_path = directory / _STAGED_NAME
            weights = _write_binary(model, binary_path, destination)
            if destination.suffix.lower() in TEXT_SUFFIXES:
                output_path, weights = directory / "model.onnxtxt", None
                _write_text(to_proto(model), output_path, destination)
            replaces_input = model.source is not None and _is_same_file(model.source, destination)
        yield StagedModel(binary_path, destination, output_path, weights, model.weights_name, replaces_input)


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot write it: {error.strerror or error}") from None


def _is_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _check_destination(model: Model, path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"{path}: the directory '{path.parent}' does not exist")
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: this is a directory or a device; name a file to write")
    if any(_is_same_file(weights, path) for weights in model.weights_files):
        raise InputError(f"{path}: this file holds the input's weights; write to another")
    if model.weights_name is not None:
        _check_weights_name(model, model.weights_name, path)


def _check_weights_name(model: Model, name: str, path: Path) -> None:
    if not name or validate_path(name).name != name or ".." in name or "\\" in name:
        raise InputError(f"{path}: the weights file is written beside it, so '{name}' must be a plain file name")
    if path.suffix.lower() in TEXT_SUFFIXES:
        raise InputError(f"{path}: ONNX text has no weights file; use the suffix .onnx")
    weights_path, replaces_input = path.with_name(name), model.source and _is_same_file(model.source, path)
    input_files = [] if replaces_input else [*filter(None, [model.source]), *model.weights_files]
    if name in (path.name, _STAGED_NAME) or any(_is_same_file(file, weights_path) for file in input_files):
        raise InputError(f"{weights_path}: this run uses that file; choose another name for the weights")
    if weights_path.is_symlink() or (weights_path.exists() and not weights_path.is_file()):
        raise InputError(f"{weights_path}: this is a link, a directory or a device; name a file for the weights")


def _write_binary(model: Model, path: Path, destination: Path) -> _StagedWeights | None:
    """Write `model` to `path`, and return its weights file if it needs external data."""
    proto, deferred_tensors = encode_model(model)
    if deferred_tensors and (model.weights_files or model.weights_name):
        return _write_with_external_data(proto, deferred_tensors, path, destination)
    for index, (tensor_proto, _) in enumerate(deferred_tensors):
        tensor_proto.raw_data = wire.make_token(index)
    segments = wire.substitute_tensors(_serialize_proto(proto, destination), [tensor for _, tensor in deferred_tensors])
    if deferred_tensors and wire.count_bytes(segments) > MAX_INLINE:
        return _write_with_external_data(proto, deferred_tensors, path, destination)
    with path.open("wb") as out:
        for segment in segments:
            if isinstance(segment, bytes):
                out.write(segment)
            else:
                segment.write_to(out)
    return None


def _write_text(proto: onnx.ModelProto, path: Path, destination: Path) -> None:
    try:
        path.write_bytes(print_text(proto))
    except InputError as error:
        raise InputError(f"{destination}: {error}") from None
    except EncodeError:
        raise InputError(f"{destination}: the model is too large for ONNX text; use the suffix .onnx") from None


def _serialize_proto(proto: onnx.ModelProto, destination: Path) -> bytes:
    try:
        return proto.SerializeToString()
    except EncodeError:
        raise InputError(f"{destination}: even without its weights, the model exceeds protobuf's 2 GB") from None


def _write_with_external_data(
    proto: onnx.ModelProto, deferred_tensors: DeferredTensors, path: Path, destination: Path
) -> _StagedWeights:
    """Write `proto` to `path`, and `deferred_tensors` to one file beside it that is named after its digest."""
    weights_path = path.with_name("weights")
    with weights_path.open("wb") as out:
        for tensor_proto, tensor in deferred_tensors:
            out.write(bytes(-out.tell() % (PAGE if tensor.raw_byte_count >= 16 * PAGE else 64)))
            tensor_proto.ClearField("raw_data")
            tensor_proto.data_location = onnx.TensorProto.EXTERNAL
            for key, value in ("location", ""), ("offset", out.tell()), ("length", tensor.raw_byte_count):
                tensor_proto.external_data.add(key=key, value=str(value))
            tensor.write_to(out)
    file = SourceFile(weights_path, keep_open=False)
    digest = int.from_bytes(compute_sample_digest(file.read, file.size, samples=256)[:4])
    weights = _StagedWeights(weights_path, digest, path, proto, [tensor_proto for tensor_proto, _ in deferred_tensors])
    weights.rename(format_weights_name(destination, digest), destination)
    return weights
