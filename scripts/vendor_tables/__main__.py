"""Rewrite the keys `operators`, `older_operators` and `results` of a profile from the vendor's table of each release.

    python -m scripts.vendor_tables FORMAT PROFILE VERSION=PATH...

| FORMAT | PATH |
| --- | --- |
| cuda, directml | docs/OperatorKernels.md of ONNX Runtime |
| cpu | the same file; only `older_operators` is written, since `operators` is probed |
| coreml | the directory onnxruntime/core/providers/coreml/builders of ONNX Runtime |
| tensorrt | docs/operators.md of onnx-tensorrt |

VERSION is the target's version that the table describes. Give every release, since the keys are replaced.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

from onnxgraft.errors import InputError
from scripts.vendor_tables.entries import derive_entries, derive_older_dtypes
from scripts.vendor_tables.parsers import Kernel, read_core_ml_builders, read_ort_table, read_tensorrt_table

READERS = {
    "cpu": partial(read_ort_table, provider="CPU"),
    "cuda": partial(read_ort_table, provider="CUDA"),
    "directml": partial(read_ort_table, provider="Dml"),
    "coreml": read_core_ml_builders,
    "tensorrt": read_tensorrt_table,
}


def read_release(table_format: str, argument: str) -> tuple[str, list[Kernel]]:
    version, _, path = argument.partition("=")
    if not path or not all(part.isdecimal() for part in version.split(".")):
        raise InputError(f"'{argument}' is not VERSION=PATH, such as 1.24=OperatorKernels.md")
    if not (kernels := READERS[table_format](Path(path))):
        raise InputError(f"{path} lists no kernels in the format '{table_format}'")
    return version, kernels


def update_profile(table_format: str, profile_path: Path, tables: list[str]) -> None:
    releases = dict(read_release(table_format, argument) for argument in tables)
    try:
        pack = json.loads(profile_path.read_text("utf-8"))
        (target,) = pack["targets"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{profile_path} is not a pack with one target: {error}") from None
    is_probed = table_format == "cpu"
    entries = derive_older_dtypes(releases, target.get("operators", {})) if is_probed else derive_entries(releases)
    kept_keys = {key: value for key, value in target.items() if key not in (*entries, "also", "without")}
    pack["targets"] = [kept_keys | entries]
    profile_path.write_text(format_json(pack) + "\n", "utf-8")


def format_json(value: object, indent: str = "") -> str:
    """Return `value` as indented JSON, with each short container of scalars on one line."""
    text, inner = json.dumps(value), indent + "  "
    if isinstance(value, dict) and len(indent + text) > 90:
        lines = (f"{inner}{json.dumps(key)}: {format_json(child, inner)}" for key, child in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(child, dict) for child in value):
        return "[\n" + ",\n".join(inner + format_json(child, inner) for child in value) + f"\n{indent}]"
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", choices=READERS)
    parser.add_argument("profile", type=Path)
    parser.add_argument("tables", nargs="+", metavar="VERSION=PATH")
    options = parser.parse_args()
    try:
        update_profile(options.format, options.profile, options.tables)
    except InputError as error:
        sys.exit(f"error: {error}")
