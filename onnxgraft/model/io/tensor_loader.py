"""Finds and checks the data of each TensorProto: in the proto, in the model's file or in a weights file."""

import math
import os
from pathlib import Path

import numpy as np
from google.protobuf.message import Message
from onnx import TensorProto, helper, numpy_helper

from onnxgraft.errors import InputError
from onnxgraft.model.io.wire import parse_token
from onnxgraft.model.protos import iter_nested
from onnxgraft.model.regions import Region, SourceFile
from onnxgraft.model.tensor import NUMPY_TYPES, PACKED_BITS, FileTensor, Tensor, unpack_array

MAX_OPEN_FILES = 32  # some exporters write one file per tensor
LFS_POINTER = b"version https://git-lfs"


class TensorLoader:
    """Loads the tensors of one model. `directory` defaults to that of `model_file`."""

    def __init__(self, model_file: SourceFile | None = None, directory: Path | None = None) -> None:
        self.model_file = model_file
        self.directory = model_file.path.parent if model_file else directory
        self.files: dict[str, SourceFile] = {}  # the weights files opened so far, by location

    def load_tensor(self, proto: TensorProto) -> Tensor:
        dtype, shape = proto.data_type, tuple(proto.dims)
        if dtype not in NUMPY_TYPES:
            raise InputError(f"tensor '{proto.name}' has the unknown element type {dtype}")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >> 58 or proto.HasField("segment"):
            raise InputError(f"tensor '{proto.name}' is a segment, or has the impossible shape {list(shape)}")
        tensor = Tensor(dtype, shape, lambda: numpy_helper.to_array(proto))
        if dtype == TensorProto.STRING:
            length, expected = len(proto.string_data), tensor.size
            tensor = Tensor(dtype, shape, lambda: _decode_strings(proto))
        elif proto.data_location == TensorProto.EXTERNAL:
            region = self._locate_external_data(proto, expected := tensor.raw_byte_count)
            length, tensor = region.length, FileTensor(dtype, shape, region)
        elif proto.HasField("raw_data"):
            raw, expected = proto.raw_data, tensor.raw_byte_count
            if self.model_file and (span := parse_token(raw)):
                length, tensor = span[1], FileTensor(dtype, shape, Region(self.model_file, *span))
            else:
                length, tensor = (
                    len(raw),
                    Tensor(dtype, shape, lambda: unpack_array(dtype, shape, proto.raw_data)),
                )
        else:
            length = len(getattr(proto, helper.tensor_dtype_to_field(dtype)))
            expected = tensor.raw_byte_count if PACKED_BITS.get(dtype) in (2, 4) else tensor.size
            expected *= 2 if NUMPY_TYPES[dtype].kind == "c" else 1
        if length != expected:
            raise InputError(
                f"tensor '{proto.name}' of shape {list(shape)} has data of length {length}, not {expected}"
            )
        tensor.metadata_source = proto
        return tensor

    def inline_data(self, message: Message) -> None:
        """Copy the on-disk data of the tensors in `message` into it, for a message that is not decoded."""
        for proto in iter_nested(message, TensorProto):
            if isinstance(tensor := self.load_tensor(proto), FileTensor):
                proto.raw_data = tensor.to_raw_bytes()
                proto.ClearField("data_location")
                proto.ClearField("external_data")

    def _locate_external_data(self, proto: TensorProto, size: int) -> Region:
        entries = {entry.key: entry.value for entry in proto.external_data}
        location = entries.get("location", "")
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0 or not location or not isinstance(location, str) or "\0" in location:
            raise InputError(f"tensor '{proto.name}' has a malformed reference to its weights file: {entries}")
        if location not in self.files:
            self.files[location] = SourceFile(self._locate_file(location), keep_open=len(self.files) < MAX_OPEN_FILES)
        file = self.files[location]
        if offset + length > file.size:
            if file.read(0, len(LFS_POINTER)) == LFS_POINTER:
                raise InputError(f"its weights file '{location}' is a Git LFS pointer; run 'git lfs pull'")
            raise InputError(
                f"its weights file '{location}' is too short: "
                f"it has {file.size} bytes, and tensor '{proto.name}' ends at {offset + length}"
            )
        return Region(file, offset, length)

    def _locate_file(self, location: str) -> Path:
        if self.directory is None:
            raise InputError(f"its weights are in '{location}', in an unknown directory; pass the model's path instead")
        escape_error = InputError(f"its weights path '{location}' leaves the model's directory")
        relative = Path(os.path.normpath(location))
        if relative.anchor or ".." in relative.parts:
            raise escape_error
        model = self.model_file.path if self.model_file else None
        directories = [
            self.directory.resolve(),
            *([model.resolve().parent] if model else []),
        ]  # two, if the model is a link
        path = next((directory / relative for directory in directories if (directory / relative).is_file()), None)
        if path is None:
            raise InputError(f"its weights file '{location}' is missing")
        if not any(map(path.resolve().is_relative_to, directories)) and not (
            model and _are_links_into_one_directory(model, path)
        ):
            raise escape_error
        return path


def _are_links_into_one_directory(*links: Path) -> bool:
    """Whether all `links` are symbolic links into one directory, as the files of a Hugging Face snapshot are."""
    if not all(link.is_symlink() for link in links):
        return False
    return len({(link.parent / link.readlink()).parent.resolve() for link in links}) == 1


def _decode_strings(proto: TensorProto) -> np.ndarray:
    strings = [element.decode(errors="surrogateescape") for element in proto.string_data]
    return np.array(strings, dtype=object).reshape(tuple(proto.dims))
