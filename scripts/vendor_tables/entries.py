"""Converts the kernels of each release to the entries of a profile."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby, pairwise
from typing import Any

from packaging.version import Version

from onnxgraft.catalogue.kernels import format_dtypes, parse_dtypes
from onnxgraft.model.dtypes import DTYPE_NAMES, DTYPES
from onnxgraft.ops.opsets import NEWEST_OPSET, OLDEST_OPSET, get_schema
from scripts.vendor_tables.parsers import ALL_DTYPES, Kernel

_RESULT_TYPED_OPS = ("Cast", "ConstantOfShape")


def derive_entries(releases: Mapping[str, Sequence[Kernel]]) -> dict[str, Any]:
    """Return `operators` and `results` of the newest of `releases`, and `older_operators` for the others."""
    tables = {version: _format_table(kernels) for version, kernels in releases.items()}
    newest = max(releases, key=Version)
    results: defaultdict[str, set[int]] = defaultdict(set)
    for kernel in releases[newest]:
        if kernel.op in _RESULT_TYPED_OPS:
            results[kernel.op] |= kernel.result_dtypes
    return {
        "results": {op: format_dtypes(dtypes) for op, dtypes in sorted(results.items())},
        "operators": tables[newest],
        "older_operators": _list_changes(tables),
    }


def derive_older_dtypes(releases: Mapping[str, Sequence[Kernel]], operators: Mapping[str, str]) -> dict[str, Any]:
    """Return `older_operators` for the probed `operators`: each lacks the dtypes that only later `releases` list.

    The CPU provider runs more than its table lists: float16 through casts, and operators by their definitions.
    """
    dtypes: dict[str, defaultdict[str, set[int]]] = {version: defaultdict(set) for version in releases}
    for version, kernels in releases.items():
        for kernel in kernels:
            dtypes[version][kernel.op] |= kernel.dtypes | {DTYPES["float16"]}
    newest = dtypes[max(releases, key=Version)]
    tables = {
        version: {
            op: format_dtypes(parse_dtypes(names) - (newest[op] - listed[op] if listed[op] else set()))
            for op, names in operators.items()
        }
        for version, listed in dtypes.items()
    }
    return {"older_operators": _list_changes(tables)}


def _list_changes(tables: Mapping[str, Mapping[str, str]]) -> dict[str, dict[str, str]]:
    """Return, for each version in `tables`, the entries of the previous version that differ from its own."""
    changes = {}
    for newer, older in pairwise(sorted(tables, key=Version, reverse=True)):
        ops = sorted(op for op in {*tables[newer], *tables[older]} if tables[newer].get(op) != tables[older].get(op))
        if ops:
            changes[newer] = {op: tables[older].get(op, "") for op in ops}
    return changes


def _format_table(kernels: Sequence[Kernel]) -> dict[str, str]:
    groups = groupby(sorted(kernels, key=lambda kernel: kernel.op), key=lambda kernel: kernel.op)
    return {op: text for op, op_kernels in groups if (text := _format_operator(op, tuple(op_kernels)))}


@cache
def _format_operator(op: str, kernels: tuple[Kernel, ...]) -> str:
    """Return the entry of `op`. An opset whose schema lacks `op` or a dtype does not limit that dtype's range."""
    schemas = _list_schemas(op)
    if not schemas:
        return format_dtypes(frozenset().union(*(kernel.dtypes for kernel in kernels)))
    dtypes_by_ranges: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
    for dtype in sorted(ALL_DTYPES):
        versions = {version for kernel in kernels if dtype in kernel.dtypes for version in kernel.versions}
        if has_kernel := {opset: version in versions for opset, version, dtypes in schemas if dtype in dtypes}:
            dtypes_by_ranges[_format_ranges(has_kernel)].add(dtype)
    return "; ".join(
        f"{format_dtypes(dtypes if len(dtypes_by_ranges) > 1 else ALL_DTYPES)} @{text}"
        for ranges, dtypes in dtypes_by_ranges.items()
        for text in ranges
    )


@cache
def _list_schemas(op: str) -> list[tuple[int, int, frozenset[int]]]:
    """Return each opset that has `op`, with its `since_version` and the dtypes that its first data input allows."""
    schemas = []
    for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1):
        if (schema := get_schema(op, opset)) and not schema.deprecated:
            type_names = schema.inputs[int(op == "Where")].types if schema.inputs else ()
            dtypes = frozenset(dtype for dtype, name in DTYPE_NAMES.items() if f"tensor({name})" in type_names)
            schemas.append((opset, schema.since_version, dtypes or ALL_DTYPES))
    return schemas


def _format_ranges(has_kernel: Mapping[int, bool]) -> tuple[str, ...]:
    """Return the runs of opsets in `has_kernel` that are true. One that reaches an end is extended beyond it."""
    runs = [list(run) for is_supported, run in groupby(has_kernel, key=has_kernel.get) if is_supported]
    return tuple(
        f"{OLDEST_OPSET if run[0] == min(has_kernel) else run[0]}-{'' if run[-1] == max(has_kernel) else run[-1]}"
        for run in runs
    )
