"""Atomic file replacement: stage a file beside its destination, then rename it."""

import errno
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_STAGE_PREFIX = ".onnxgraft-staging-"
_OWNER_LOCK = "lock"
_LOCKED_MARKER = "locked"  # created once the owner holds its lock; until then, a free lock does not mean a dead owner


def write_atomically(destination: Path, data: bytes) -> None:
    """Replace `destination` with `data`. If that fails, the previous file is intact."""
    with create_staging_directory(destination) as directory:
        staged = directory / "content"
        staged.write_bytes(data)
        replace_file(staged, destination)


def replace_file(staged: Path, destination: Path, mode_source: Path | None = None, sync: bool = False) -> None:
    """Rename `staged` to `destination`, with the permissions of `mode_source`, which defaults to `destination`.

    With `sync`, the data is flushed to the disk first.
    """
    mode_source = mode_source or destination
    if sync:
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
    if mode_source.is_file() and not mode_source.is_symlink():
        shutil.copymode(mode_source, staged)
    os.replace(staged, destination)


@contextmanager
def create_staging_directory(destination: Path) -> Iterator[Path]:
    """Yield a temporary directory beside `destination`, after removing those of killed processes."""
    for marker in destination.parent.glob(f"{_STAGE_PREFIX}*/{_LOCKED_MARKER}"):
        with suppress(OSError):
            with (marker.parent / _OWNER_LOCK).open("r+b") as file:
                is_stale = _try_lock(file.fileno())
            if is_stale:
                shutil.rmtree(marker.parent)
    with tempfile.TemporaryDirectory(prefix=_STAGE_PREFIX, dir=destination.parent, ignore_cleanup_errors=True) as path:
        directory = Path(path).absolute()
        with (directory / _OWNER_LOCK).open("wb") as file:
            if _try_lock(file.fileno()):
                (directory / _LOCKED_MARKER).touch()
            yield directory


def _try_lock(descriptor: int) -> bool:
    from filelock import lock_descriptor

    try:
        return lock_descriptor(descriptor, blocking=False)
    except OSError:  # the file system has no locks
        return False


@contextmanager
def lock_name(directory: Path, name: str) -> Iterator[None]:
    """Hold an exclusive inter-process lock on `name` in `directory`. Its lock file is removed afterwards."""
    import filelock

    # Hashed, because `name` may already have the maximum length.
    path = directory / f".onnxgraft-lock-{zlib.crc32(os.fsencode(name.casefold())):08x}"
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, mode=0o666))
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # a network file system may have no locks
                raise
            with suppress(OSError):
                path.unlink()
            stack.enter_context(filelock.SoftFileLock(path.with_suffix(".soft")))
        else:
            # On Windows, filelock removes the file. Elsewhere, a waiter that locks an unlinked file retries.
            if sys.platform != "win32":
                stack.callback(path.unlink, missing_ok=True)
        yield
