"""ONNX's textual syntax."""

import re
from collections import Counter
from itertools import accumulate

import onnx
import onnx.parser
import onnx.printer
from google.protobuf.message import DecodeError, Message

from onnxgraft.errors import InputError
from onnxgraft.model.protos import iter_nested

TEXT_SUFFIXES = (".onnxtxt", ".onnxtext", ".txt")
MAX_BRACKET_DEPTH = 100  # the parser recurses without a limit of its own

_STRING_OR_COMMENT = r'"(?:[^"\\]|\\.)*"|#[^\r\n]*'
_STRING_COMMENT_OR_BRACKET = re.compile(_STRING_OR_COMMENT + r"|([({])|([)}])", re.DOTALL)
_STRING_COMMENT_OR_RETURN = re.compile(_STRING_OR_COMMENT + r"|(\r\n?)", re.DOTALL)


def parse_text(data: bytes) -> onnx.ModelProto:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; a binary model needs the suffix .onnx") from None
    # The parser ends a comment only at a line feed. In a string, a carriage return is data.
    text = _STRING_COMMENT_OR_RETURN.sub(lambda match: "\n" if match[1] else match[0], text)
    depth_changes = (len(opening) - len(closing) for opening, closing in _STRING_COMMENT_OR_BRACKET.findall(text))
    if max(accumulate(depth_changes), default=0) > MAX_BRACKET_DEPTH:
        raise InputError(f"its brackets are nested more than {MAX_BRACKET_DEPTH} deep")
    try:
        proto = onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, RuntimeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        raise InputError(f"not valid ONNX text: {' '.join(cause.split())}") from None
    if not proto.opset_import:
        raise InputError('it imports no opset; start it with a line such as <ir_version: 10, opset_import: ["": 21]>')
    return proto


def print_text(proto: onnx.ModelProto) -> bytes:
    """Print `proto`. Raises `InputError` if anything but doc strings and metadata would be lost."""
    try:
        data = onnx.printer.to_text(proto).encode()
        if _count_essential_messages(parse_text(data)) == _count_essential_messages(proto):
            return data
    except InputError, ValueError:
        pass
    raise InputError("ONNX text cannot hold all of this model; use the suffix .onnx")


def _count_essential_messages(proto: onnx.ModelProto) -> Counter[type]:
    """Count, by type, the messages in `proto` that ONNX's printer may silently omit."""
    essential = onnx.TensorProto | onnx.AttributeProto | onnx.TrainingInfoProto | onnx.TensorAnnotation
    return Counter(type(message) for message in iter_nested(proto, Message) if isinstance(message, essential))
