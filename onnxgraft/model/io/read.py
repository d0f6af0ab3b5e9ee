"""Reads a model from a file or from another library's object."""

import os
import sys
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model
from onnxgraft.model.io.decode import MAX_NESTING, decode_model
from onnxgraft.model.io.tensor_loader import LFS_POINTER, TensorLoader
from onnxgraft.model.io.text import TEXT_SUFFIXES, parse_text
from onnxgraft.model.io.wire import read_without_raw_data
from onnxgraft.model.regions import SourceFile

type ModelSource = str | os.PathLike[str] | onnx.ModelProto | Any  # or an onnx_ir.Model


def read_model(source: ModelSource) -> Model:
    """Read a path, a ModelProto or an onnx_ir.Model. Large weights stay on disk, and `source` is not changed."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    try:
        return _read_object(source) if path is None else _read_file(path)
    except InputError as error:
        raise InputError(f"{path or 'the model'}: {error}") from None
    except OSError as error:
        raise InputError(f"{path or 'the model'}: cannot read {error.filename or 'it'}: {error.strerror}") from None


def get_source_name(source: ModelSource) -> str:
    """The name of `source` in messages."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"


def count_file_bytes(model: Model) -> int | None:
    """The byte count of the file of `model` and its external data, or None if it was not read from a file."""
    return sum(path.stat().st_size for path in {model.source, *model.weights_files}) if model.source else None


def _read_object(source: Any) -> Model:
    if isinstance(source, onnx.ModelProto):
        return decode_model(source)
    ir = sys.modules.get("onnx_ir")  # slow to import; a caller with such a model has imported it
    if ir is None or not isinstance(source, ir.Model):
        raise InputError(f"expected a path, an onnx.ModelProto or an onnx_ir.Model, not {type(source).__name__}")
    tensors = [value.const_value for graph in source.graphs() for value in graph.initializers.values()]
    tensors += [attr.value for node in source.graph.all_nodes() for attr in node.attributes.values()]
    directories = {Path(tensor.base_dir) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    return decode_model(
        ir.to_proto(source), TensorLoader(directory=directories.pop() if len(directories) == 1 else None)
    )


def _read_file(path: Path) -> Model:
    if not path.is_file():
        raise InputError("not a regular file" if path.exists() else "no such file")
    file = SourceFile(path)
    _check_file_signature(file.read(0, 256))
    proto = parse_text(file.read(0, file.size)) if path.suffix.lower() in TEXT_SUFFIXES else _parse_binary(file)
    model = decode_model(proto, TensorLoader(file))
    model.source = file.path
    return model


def _parse_binary(file: SourceFile) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(read_without_raw_data(file))
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InputError(f"its graphs or types are nested more than {MAX_NESTING} deep") from None
        raise InputError("not an ONNX model, or one that is cut off or damaged") from None


def _check_file_signature(header: bytes) -> None:
    """Raise `InputError` if `header` identifies another file format, as after a failed download."""
    if not header:
        raise InputError("the file is empty")
    if header.startswith(LFS_POINTER):
        raise InputError("this is a Git LFS pointer, not the model; run 'git lfs pull'")
    if header.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        raise InputError("this is an HTML page, not the model; download the raw file")
    if header[4:8] == b"ORTM":
        raise InputError("this is ONNX Runtime's .ort format, not ONNX; use the .onnx model that it was converted from")
    if header.startswith(b"PK\x03\x04"):
        raise InputError("this is a ZIP archive or a PyTorch checkpoint, not an ONNX model")
