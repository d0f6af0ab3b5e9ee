"""Constant tensors, whose data is read or computed lazily."""

import hashlib
import math
from collections.abc import Callable, Hashable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from onnxgraft.errors import GraftError
from onnxgraft.model.regions import CHUNK_BYTES, Region

Array = NDArray[Any]
Reader = Callable[[int, int], bytes | memoryview]  # (offset, length) -> that part of a tensor's raw data

LARGE_TENSOR_BYTES = 4096  # raw data of at least this size is streamed from file to file

_BITS = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
PACKED_BITS = {dtype: _BITS[name] for name, dtype in TensorProto.DataType.items() if name in _BITS}
NUMPY_TYPES = {dtype: np.dtype(helper.tensor_dtype_to_np_dtype(dtype)) for dtype in helper.get_all_tensor_dtypes()}


class Tensor:
    """An immutable tensor. A small one caches its array; a large one calls `produce` on each access."""

    __slots__ = ("_array", "_produce", "dtype", "metadata_source", "shape")

    MAX_CACHED_ELEMENTS = 4096  # elements

    def __init__(self, dtype: int, shape: tuple[int, ...], produce: Callable[[], Array]) -> None:
        self.dtype = dtype
        self.shape = shape
        self.metadata_source: TensorProto | NodeProto | None = None  # the source of its doc string and metadata
        self._produce = produce
        self._array: Array | None = None

    @staticmethod
    def from_array(array: Array) -> Tensor:
        return Tensor(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The byte count of the unpacked array."""
        return self.size * NUMPY_TYPES[self.dtype].itemsize

    @property
    def raw_byte_count(self) -> int:
        """The byte count of the raw data, in which elements of under 8 bits are packed."""
        return -(-self.size * PACKED_BITS[self.dtype] // 8) if self.dtype in PACKED_BITS else self.nbytes

    def to_array(self) -> Array:
        if self._array is not None:
            return self._array
        array = self._produce()
        if array.size <= self.MAX_CACHED_ELEMENTS:
            self._array = array
        return array

    def encode_strings(self) -> list[bytes]:
        """The flat elements of a string tensor, in serialised form."""
        flat = self.to_array().ravel().tolist()
        return [element if isinstance(element, bytes) else element.encode(errors="surrogateescape") for element in flat]

    def to_raw_bytes(self) -> bytes | memoryview:
        """The elements of a numeric tensor, in serialised form."""
        array = np.asarray(self.to_array())
        if array.size != self.size or array.dtype != NUMPY_TYPES[self.dtype]:
            declared_type = f"{NUMPY_TYPES[self.dtype]}{list(self.shape)}"
            raise GraftError(f"a constant of type {declared_type} was computed as {array.dtype}{list(array.shape)}")
        if self.dtype in PACKED_BITS:
            return numpy_helper.from_array(array).raw_data
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

    def write_to(self, out: BinaryIO) -> None:
        out.write(self.to_raw_bytes())

    def make_reader(self) -> Reader:
        raw = self.to_raw_bytes()
        return lambda offset, length: raw[offset : offset + length]

    def compute_fingerprint(self) -> Hashable:
        """A hash key that is equal for identical tensors. It reads only samples of a large tensor."""
        if self.dtype == TensorProto.STRING:
            return self.dtype, self.shape, tuple(self.encode_strings())
        return self.dtype, self.shape, compute_sample_digest(self.make_reader(), self.raw_byte_count)

    def is_identical(self, other: Tensor) -> bool:
        """Whether `other` has the same dtype, shape and bits. Data on disk is compared chunk by chunk."""
        if self is other:
            return True
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        if self.dtype == TensorProto.STRING:
            return self.encode_strings() == other.encode_strings()
        read_own, read_other, size = self.make_reader(), other.make_reader(), self.raw_byte_count
        spans = ((start, min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES))
        return all(bytes(read_own(*span)) == bytes(read_other(*span)) for span in spans)


class FileTensor(Tensor):
    """A tensor whose raw data stays on disk."""

    __slots__ = ("region",)

    def __init__(self, dtype: int, shape: tuple[int, ...], region: Region) -> None:
        super().__init__(dtype, shape, lambda: unpack_array(dtype, shape, region.read()))
        self.region = region

    def to_raw_bytes(self) -> bytes:
        return self.region.read()

    def write_to(self, out: BinaryIO) -> None:
        self.region.copy_to(out)

    def make_reader(self) -> Reader:
        return lambda offset, length: self.region.file.read(self.region.offset + offset, length)


class SparseTensor(Tensor):
    """A sparse initializer, which is written back as it was read. Its array is dense."""

    __slots__ = ("proto",)

    def __init__(self, proto: SparseTensorProto) -> None:
        super().__init__(proto.values.data_type, tuple(proto.dims), self._to_dense)
        self.proto = proto

    def _to_dense(self) -> Array:
        values, indices = numpy_helper.to_array(self.proto.values), numpy_helper.to_array(self.proto.indices)
        dense = np.zeros(self.shape, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), self.shape)] = values
        return dense


def unpack_array(dtype: int, shape: tuple[int, ...], raw: bytes) -> Array:
    """Decode `raw` to an array of `dtype` and `shape`."""
    if dtype in PACKED_BITS:
        return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=raw))
    return np.frombuffer(raw, NUMPY_TYPES[dtype]).reshape(shape)


def compute_sample_digest(read: Reader, size: int, samples: int = 4) -> bytes:
    """Hash `samples` evenly spaced ranges of the `size` bytes behind `read`, or all of them if `size` is small."""
    sample_bytes = 256
    if size <= LARGE_TENSOR_BYTES:
        return hashlib.sha256(read(0, size)).digest()
    starts = ((size - sample_bytes) * index // (samples - 1) for index in range(samples))
    return hashlib.sha256(b"".join(read(start, sample_bytes) for start in starts)).digest()
