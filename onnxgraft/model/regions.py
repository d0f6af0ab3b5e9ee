"""Byte ranges of files on disk, read on demand."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnxgraft.errors import InputError

CHUNK_BYTES = 8 << 20  # bytes


class SourceFile:
    """A file on disk. With `keep_open`, its contents stay readable after another file is renamed to `path`."""

    _seek_lock = threading.Lock()

    def __init__(self, path: Path, keep_open: bool = True) -> None:
        self.path = path.absolute()
        self._descriptor = self._open() if keep_open else None
        if self._descriptor is not None:
            weakref.finalize(self, os.close, self._descriptor)
        status = os.stat(self.path if self._descriptor is None else self._descriptor)
        self.size, self._modified = status.st_size, status.st_mtime_ns

    def _open(self) -> int:
        return os.open(self.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    @contextmanager
    def open_descriptor(self) -> Iterator[int]:
        descriptor = self._open() if self._descriptor is None else self._descriptor
        try:
            yield descriptor
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
                raise InputError(f"{self.path}: the file changed while it was in use")
        finally:
            if self._descriptor is None:
                os.close(descriptor)

    def read(self, offset: int, length: int) -> bytes:
        chunks = []
        with self.open_descriptor() as descriptor:
            while length > 0 and (chunk := self._read_once(descriptor, offset, length)):  # one call stops at 2 GB
                chunks.append(chunk)
                offset, length = offset + len(chunk), length - len(chunk)
        return b"".join(chunks)

    def _read_once(self, descriptor: int, offset: int, length: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(descriptor, length, offset)
        with self._seek_lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, length)


class Region(NamedTuple):
    """A byte range of `file`."""

    file: SourceFile
    offset: int
    length: int

    def read(self) -> bytes:
        return self.file.read(self.offset, self.length)

    def copy_to(self, out: BinaryIO) -> None:
        """Append the range to `out`, with `copy_file_range` if possible and in chunks otherwise."""
        offset, end = self.offset, self.offset + self.length
        out.flush()
        with self.file.open_descriptor() as source, suppress(AttributeError, OSError):  # an I/O error recurs below
            while offset < end and (copied := os.copy_file_range(source, out.fileno(), end - offset, offset)):
                offset += copied
        out.seek(0, os.SEEK_END)
        for start in range(offset, end, CHUNK_BYTES):
            out.write(self.file.read(start, min(CHUNK_BYTES, end - start)))
