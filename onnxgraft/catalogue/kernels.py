"""The text that lists an operator's kernels in a profile: `float float16 @7-21; bfloat16 @13-`."""

import re
import sys
from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from onnxgraft.errors import format_suggestion
from onnxgraft.model.dtypes import DTYPE_NAMES, DTYPES

UNBOUNDED_OPSET = sys.maxsize


class KernelGroup(NamedTuple):
    dtypes: frozenset[int]
    opsets: range


@cache
def parse_kernels(text: str) -> tuple[KernelGroup, ...]:
    """Return the groups of `text`, which semicolons separate. Raise ValueError if one is malformed."""
    groups = []
    for group_text in text.split(";"):
        names, separator, bounds_text = group_text.partition("@")
        bounds = re.fullmatch(r"(\d+)-(\d*)", bounds_text.strip() if separator else "1-")
        if not bounds or not (opsets := range(int(bounds[1]), int(bounds[2]) + 1 if bounds[2] else UNBOUNDED_OPSET)):
            raise ValueError(f"'@{bounds_text.strip()}' is not a range of opsets such as @7-21 or @13-")
        groups.append(KernelGroup(parse_dtypes(names), opsets))
    return tuple(groups)


@cache
def get_kernel_dtypes(text: str) -> frozenset[int]:
    """Return the dtypes that `text` lists at any opset. Sharing each set keeps the cached catalogue small."""
    return parse_dtypes(format_dtypes(frozenset().union(*(group.dtypes for group in parse_kernels(text)))))


@cache
def parse_dtypes(names: str) -> frozenset[int]:
    for name in names.split():
        if name not in DTYPES and name != "*":
            raise ValueError(f"unknown type '{name}'{format_suggestion(name, DTYPES)}")
    return frozenset(DTYPE_NAMES if "*" in names else (DTYPES[name] for name in names.split()))


def format_dtypes(dtypes: Collection[int]) -> str:
    return "*" if len(dtypes) == len(DTYPE_NAMES) else " ".join(sorted(DTYPE_NAMES[dtype] for dtype in dtypes))
