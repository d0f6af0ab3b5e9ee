"""Swaps the raw data of tensors in and out of a serialised model, without parsing the rest.

Protobuf only parses and serialises a stripped model, in which a short token replaces each large `raw_data` field.
"""

import os
import struct
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from onnxgraft.model.tensor import LARGE_TENSOR_BYTES

if TYPE_CHECKING:
    from onnxgraft.model.regions import SourceFile
    from onnxgraft.model.tensor import Tensor

type Segment = bytes | Tensor

MAX_MESSAGE_DEPTH = 100  # protobuf's own limit

# By message and field number: the paths from a model to the tensors that the decoder loads.
_TENSOR_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {9: "raw_data"},
}
_VARINT, _FIXED64, _LENGTH_DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)
_WINDOW_BYTES = 16384
_MAX_HEADER_BYTES = 20  # a tag and a length

_TOKEN_PREFIX = os.urandom(16)  # random, so that no file contains it; it is never written
_TOKEN = struct.Struct("<16sQQ")


def parse_token(raw: bytes) -> tuple[int, int] | None:
    """The offset and length that `raw` encodes, if it is a token."""
    return _TOKEN.unpack(raw)[1:] if len(raw) == _TOKEN.size and raw.startswith(_TOKEN_PREFIX) else None


def make_token(offset: int, length: int = 0) -> bytes:
    return _TOKEN.pack(_TOKEN_PREFIX, offset, length)


def read_without_raw_data(file: SourceFile) -> bytes:
    """The bytes of `file`, with a token for each large tensor's data. Raises `DecodeError` if it is malformed."""
    rewriter = _RawDataRewriter(
        file.read,
        lambda start, end: end - start >= LARGE_TENSOR_BYTES,
        lambda start, end: make_token(start, end - start),
    )
    return b"".join(
        segment for segment in rewriter.rewrite_message("model", 0, file.size) if isinstance(segment, bytes)
    )


def substitute_tensors(serialized: bytes, tensors: Sequence[Tensor]) -> list[Segment]:
    """The segments of the complete model: `serialized`, with each `make_token(i)` replaced by `tensors[i]`."""
    token_offsets = []
    token_offset = -1
    while (token_offset := serialized.find(_TOKEN_PREFIX, token_offset + 1)) >= 0:
        token_offsets.append(token_offset)
    token_offsets.append(len(serialized))
    return _RawDataRewriter(
        lambda offset, length: serialized[offset : offset + length],
        lambda start, end: token_offsets[bisect_left(token_offsets, start)] < end,
        lambda start, _: tensors[_TOKEN.unpack_from(serialized, start)[1]],
    ).rewrite_message("model", 0, len(serialized))


def count_bytes(segments: list[Segment]) -> int:
    return sum(len(segment) if isinstance(segment, bytes) else segment.raw_byte_count for segment in segments)


class _RawDataRewriter:
    """Copies a message, visits the fields whose span passes `should_visit`, and calls `substitute` on raw data."""

    def __init__(
        self,
        read: Callable[[int, int], bytes],
        should_visit: Callable[[int, int], bool],
        substitute: Callable[[int, int], Segment],
    ) -> None:
        self.read, self.should_visit, self.substitute = read, should_visit, substitute

    def rewrite_message(self, message_type: str, start: int, end: int, depth: int = 0) -> list[Segment]:
        if depth > MAX_MESSAGE_DEPTH:
            raise DecodeError("Exceeded the maximum depth")
        tensor_fields = _TENSOR_FIELDS[message_type]
        segments: list[Segment] = []
        copied = position = base = start
        window = b""
        group_depth = 0
        while position < end:
            if position + _MAX_HEADER_BYTES > base + len(window) < end:
                base, window = position, self.read(position, min(_WINDOW_BYTES, end - position))
            tag, after_tag = _read_varint(window, position - base)
            wire_type = tag & 7
            if tag < 8 or wire_type > _FIXED32:
                raise DecodeError("Invalid tag")
            position = base + after_tag
            if wire_type == _LENGTH_DELIMITED:
                length, payload = _read_varint(window, after_tag)
                payload += base
                field_type = None if group_depth else tensor_fields.get(tag >> 3)
                if field_type and payload + length <= end and self.should_visit(payload, payload + length):
                    span = payload, payload + length
                    content = (
                        [self.substitute(*span)]
                        if field_type == "raw_data"
                        else self.rewrite_message(field_type, *span, depth + 1)
                    )
                    segments += (self.read(copied, position - copied), _encode_varint(count_bytes(content)), *content)
                    copied = payload + length
                position = payload + length
            elif wire_type == _VARINT:
                position = base + _read_varint(window, after_tag)[1]
            elif wire_type in (_GROUP_START, _GROUP_END):
                group_depth += 1 if wire_type == _GROUP_START else -1
            else:
                position += 8 if wire_type == _FIXED64 else 4
        if position > end:
            raise DecodeError("A field runs past the end")
        segments.append(self.read(copied, end - copied))
        return segments


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """The varint at `position` in `data`, and the position after it."""
    if position < len(data) and data[position] < 0x80:
        return data[position], position + 1
    number = 0
    for index, byte in enumerate(data[position : position + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise DecodeError("Truncated varint")


def _encode_varint(number: int) -> bytes:
    digits = bytearray()
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
