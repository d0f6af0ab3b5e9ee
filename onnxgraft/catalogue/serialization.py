"""Converts an acyclic object graph to bytes and back, preserving shared references.

Objects form one table and refer to each other by index. A line of JSON holds the scalars and lists the batches, each of
objects of one type and length that refer only to earlier batches. Their indices follow, column by column, as native
unsigned integers. Decoding a batch therefore runs in C.

Decoding builds only containers and the record types that the caller lists, and calls none of their methods.
"""

import json
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

type RecordTypes = Mapping[type, Sequence[str]]  # the attributes to store; a named tuple needs none

_CONTAINER_TYPES: RecordTypes = dict.fromkeys((tuple, list, frozenset, dict), ())


def serialize_graph(root: object, record_types: RecordTypes) -> bytes:
    """Raises `KeyError` if `root` contains an object of a type that is not in `record_types`."""
    attribute_names = {**_CONTAINER_TYPES, **record_types}
    scalars: list[object] = []
    batches: defaultdict[tuple[int, str, int], list[tuple[object, list[object]]]] = defaultdict(list)
    heights: dict[object, int] = {}

    def add_object(value: Any) -> object:
        """Return the key that identifies `value`: scalars are shared by value, and other objects by identity."""
        is_scalar = value is None or isinstance(value, str | int | float)
        key = repr(value) if is_scalar else id(value)
        if key in heights:
            return key
        if is_scalar:
            scalars.append(value)
            heights[key] = 0
            return key
        member_keys = list(map(add_object, _iter_members(value, attribute_names[type(value)])))
        heights[key] = 1 + max(map(heights.__getitem__, member_keys), default=0)
        batches[heights[key], type(value).__name__, len(member_keys)].append((key, member_keys))
        return key

    root_key = add_object(root)
    indices: dict[object, int] = {repr(value): index for index, value in enumerate(scalars)}
    headers, references = [], array("I")
    for (_, type_name, length), rows in sorted(batches.items()):
        headers.append((type_name, len(rows), length))
        for column in zip(*(member_keys for _, member_keys in rows), strict=True):
            references.extend(map(indices.__getitem__, column))
        indices.update({key: index for index, (key, _) in enumerate(rows, len(indices))})
    return json.dumps([scalars, headers, indices[root_key]]).encode() + b"\n" + references.tobytes()


def _iter_members(value: Any, attribute_names: Sequence[str]) -> Iterable[object]:
    if attribute_names:
        return (getattr(value, name, None) for name in attribute_names)
    return (*value, *value.values()) if isinstance(value, dict) else value


def deserialize_graph(data: bytes, record_types: RecordTypes) -> Any:
    """Raises `ValueError`, `LookupError`, `TypeError` or `RecursionError` if `data` is malformed."""
    types_by_name = {cls.__name__: (cls, names) for cls, names in {**_CONTAINER_TYPES, **record_types}.items()}
    header, _, tail = data.partition(b"\n")
    table, batches, root_index = json.loads(header)
    references, offset = memoryview(tail).cast("I"), 0
    for type_name, count, length in batches:
        end = offset + count * length
        if count < 1 or len(table) + count > len(data) or not offset <= end <= len(references):
            raise ValueError(f"{len(data)} bytes cannot hold a batch of {count} objects of length {length}")
        columns = [map(table.__getitem__, references[start : start + count]) for start in range(offset, end, count)]
        offset = end
        table += _build_objects(*types_by_name[type_name], count, columns)
    return table[root_index]


def _build_objects(cls: Any, attribute_names: Sequence[str], count: int, columns: Sequence[Iterable[Any]]) -> list[Any]:
    if attribute_names:
        records = list(map(object.__new__, repeat(cls, count)))
        for name, column in zip(attribute_names, columns, strict=True):
            deque(map(object.__setattr__, records, repeat(name, count), column, strict=True), maxlen=0)
        return records
    rows = zip(*columns, strict=True) if columns else repeat((), count)
    if cls is dict:
        size = len(columns) // 2
        return [dict(zip(row[:size], row[size:], strict=True)) for row in rows]
    if cls in _CONTAINER_TYPES:
        return list(map(cls, rows))
    if len(columns) != len(cls._fields):
        raise ValueError(f"{cls.__name__} has {len(cls._fields)} fields, not {len(columns)}")
    return list(map(tuple.__new__, repeat(cls), rows))
