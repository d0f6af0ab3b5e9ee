"""Keeps parsed and checked catalogues on disk, since parsing them takes longer than most rewrites."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path

import onnx
from platformdirs import user_cache_path

from onnxgraft.atomic import write_atomically
from onnxgraft.catalogue.catalogue import Bound, Capability, Catalogue, Parameter, Validator
from onnxgraft.catalogue.document import read_text
from onnxgraft.catalogue.serialization import RecordTypes, deserialize_graph, serialize_graph
from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.catalogue.targets import Gate, Target
from onnxgraft.dsl import syntax
from onnxgraft.dsl.namespace import Module
from onnxgraft.dsl.plan import Step
from onnxgraft.dsl.signature import Attribute, Input, Signature
from onnxgraft.dsl.source import Source, Span
from onnxgraft.errors import InputError
from onnxgraft.model.protos import pause_gc
from onnxgraft.paths import get_examples_path

_MAX_ENTRIES = 32

_DATACLASSES = (Capability, Catalogue, Gate, Module, Signature, Target, Validator)
_SYNTAX_CLASSES = (*syntax.Syntax.__subclasses__(), *syntax.Expr.__subclasses__())
_RECORD_TYPES: RecordTypes = {
    **{cls: [field.name for field in fields(cls)] for cls in (*_DATACLASSES, *_SYNTAX_CLASSES)},
    **dict.fromkeys((Attribute, Bound, Input, Parameter, Span, Step), ()),
    syntax.Rule: [*(field.name for field in fields(syntax.Rule)), "plan"],
    Source: ["path", "text", "file_text", "offsets"],
}


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


@cache
def _hash_loader_code() -> str:
    package = Path(__file__).parent.parent
    patterns = ("dsl/*.py", "dsl/*.lark", "catalogue/*.py", "model/dtypes.py", "rules/*.schema.json", "rules/*.toml")
    files = sorted(path for pattern in patterns for path in package.glob(pattern))
    return hash_text(onnx.__version__ + "".join(path.read_text("utf-8") for path in files))


@pause_gc()
def load_cached(files: Sequence[Path], read: Callable[[], Catalogue]) -> Catalogue:
    """The catalogue that `read` builds from `files`, or a cached one that was built from the same contents."""
    directory = Path(os.environ.get("ONNXGRAFT_CACHE") or user_cache_path("onnxgraft"))
    key = hash_text(_hash_loader_code() + repr([(path, path.absolute()) for path in files]))[:32]
    entry_path = directory / f"{key}.rules"
    with suppress(Exception):  # a missing, damaged or outdated entry is a cache miss
        return _read_entry(entry_path)
    catalogue = read()
    with suppress(OSError, KeyError, RecursionError):  # caching is optional
        _write_entry(entry_path, catalogue)
    return catalogue


def _read_entry(path: Path) -> Catalogue:
    # In a shared directory, another user's entry could substitute wrong rules.
    if not path.is_file() or (hasattr(os, "geteuid") and path.lstat().st_uid not in (0, os.geteuid())):
        raise InputError(f"{path}: not a regular file of this user")
    checksum, _, payload = path.read_bytes().partition(b"\n")
    if checksum != _compute_checksum(payload):
        raise InputError(f"{path}: wrong checksum")
    catalogue, signatures = deserialize_graph(payload, _RECORD_TYPES)
    if not isinstance(catalogue, Catalogue) or not catalogue.files:
        raise InputError(f"{path}: not a catalogue")
    if any(hash_text(read_text(Path(name))) != expected for name, expected in catalogue.files.items()):
        raise InputError(f"{path}: a source file has changed")
    siblings = (get_examples_path(Path(name)) for name in catalogue.files if name.lower().endswith(".graft"))
    if any(str(sibling) not in catalogue.files and sibling.is_file() for sibling in siblings):
        raise InputError(f"{path}: a file of examples has been added")
    OPERATORS.signature_cache.update(signatures)
    return catalogue


def _write_entry(path: Path, catalogue: Catalogue) -> None:
    """Write `catalogue` to `path`, and evict the oldest entries."""
    payload = serialize_graph((catalogue, OPERATORS.signature_cache), _RECORD_TYPES)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, _compute_checksum(payload) + b"\n" + payload)
    for old_path in sorted(path.parent.glob("?" * 32 + path.suffix), key=os.path.getmtime)[:-_MAX_ENTRIES]:
        old_path.unlink()


def _compute_checksum(payload: bytes) -> bytes:
    return hashlib.sha256(payload).hexdigest().encode()
