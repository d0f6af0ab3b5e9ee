"""Reads each vendor's table of kernels into one form."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from onnxgraft.errors import InputError
from onnxgraft.model.dtypes import DTYPE_NAMES, DTYPES
from onnxgraft.ops.opsets import NEWEST_OPSET, get_schema

ALL_DTYPES = frozenset(DTYPE_NAMES)
ALL_VERSIONS = range(1, NEWEST_OPSET + 1)

_ORT_DOMAINS = {"ai.onnx": "", "ai.onnx.ml": "ai.onnx.ml.", "com.microsoft": "com.microsoft."}
_CORE_ML_CONTRIB_OPS = ("FusedConv", "QuickGelu")
_TENSORRT_DTYPES = {
    "FP32": ["float"],
    "FP16": ["float16"],
    "BF16": ["bfloat16"],
    "FP8": ["float8e4m3fn"],
    "FP4": ["float4e2m1"],
    "INT32": ["int32", "int64"],  # before 10.0, the parser converts int64 to int32
}
# The types that the importers in onnxOpImporters.cpp accept, and that the table omits.
_TENSORRT_UNDOCUMENTED_DTYPES = {
    "Clip": ["int32", "int64"],
    "CumSum": ["int32", "int64"],
    "NonZero": ["bool", "int8", "int32", "int64"],
}
# For these operators, the table lists the types of the results.
_TENSORRT_RESULT_TYPED_OPS = ("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "If", "Loop", "Scan")


@dataclass(frozen=True)
class Kernel:
    op: str
    dtypes: frozenset[int]  # of the first data input
    versions: range = ALL_VERSIONS  # the `since_version` of each schema that it implements
    result_dtypes: frozenset[int] = ALL_DTYPES


def read_ort_table(path: Path, provider: str) -> list[Kernel]:
    """Read the section of `provider` in ONNX Runtime's docs/OperatorKernels.md."""
    section = _read_text(path).partition(f"## Operators implemented by {provider}ExecutionProvider")[2]
    kernels, prefix, op, parameters = [], None, "", ""
    for name, parameter_cell, versions, types in _iter_rows(section.partition("\n## ")[0], column_count=4):
        if domain := re.fullmatch(r"\*\*Operator Domain:\*\* \*(.*)\*", name):
            prefix = _ORT_DOMAINS.get(domain[1])
        elif prefix is not None and versions:
            op, parameters = (prefix + name, parameter_cell) if name else (op, parameters)
            constraints = dict(re.findall(r"\*\*(\w+)\*\* = ([^*]*)", types))
            input_dtypes = _resolve_parameter(parameters, "in", int(op == "Where"), constraints)
            result_dtypes = _resolve_parameter(parameters, "out", 0, constraints)
            if not op.startswith("Memcpy") and op != "GroupNorm":  # DirectML lists it, but no such schema exists
                kernels.append(Kernel(op, input_dtypes, _parse_ort_versions(path, versions), result_dtypes))
    return kernels


def _parse_ort_versions(path: Path, text: str) -> range:
    """A kernel with an open range (`13+`) matches only the schema of that version, not later ones."""
    if not (bounds := re.fullmatch(r"(\d+)\+?|\[(\d+), (\d+)\]", text)):
        raise InputError(f"{path}: '{text}' is not an opset version such as 13, 13+ or [7, 12]")
    return range(int(bounds[1] or bounds[2]), int(bounds[1] or bounds[3]) + 1)


def _resolve_parameter(parameters: str, direction: str, index: int, constraints: dict[str, str]) -> frozenset[int]:
    """Return the dtypes of a parameter. `parameters` lists the signature of each version, whose type names differ."""
    for signature in parameters.split("<br>or<br>"):
        for type_name in re.findall(rf"\*{direction}\* \w+:\*\*(.+?)\*\*", signature)[index : index + 1]:
            if dtypes := _get_dtypes(re.findall(r"tensor\((\w+)\)", constraints.get(type_name, type_name))):
                return dtypes
    return ALL_DTYPES


def read_tensorrt_table(path: Path) -> list[Kernel]:
    """Read onnx-tensorrt's docs/operators.md."""
    kernels = []
    for op, is_supported, types in _iter_rows(_read_text(path), column_count=3):
        if is_supported.startswith("Y"):
            names = [name for word in re.findall(r"\w+", types) for name in _TENSORRT_DTYPES.get(word, [word.lower()])]
            dtypes = _get_dtypes(names + _TENSORRT_UNDOCUMENTED_DTYPES.get(op, []))
            kernels.append(Kernel(op, ALL_DTYPES if op in _TENSORRT_RESULT_TYPED_OPS or not dtypes else dtypes))
    return kernels


def read_core_ml_builders(directory: Path) -> list[Kernel]:
    """Read the builders that can create an ML Program from ONNX Runtime's core/providers/coreml/builders."""
    factory = _read_source(directory / "op_builder_factory.cc")
    base = "".join(_read_source(directory / "impl" / f"base_op_builder.{suffix}") for suffix in ("cc", "h"))
    sources = [_read_source(path) for path in sorted(directory.glob("impl/*_op_builder.cc"))]
    base_dtypes = _list_cpp_dtypes(_find_function(base, "::IsInputDtypeSupport", "::HasSupportedInputsImpl"))
    kernels = []
    for function, name in re.findall(r'(Create\w+OpBuilder)\("(\w+)"', factory):
        source = next((text for text in sources if f"void {function}(" in text), "")
        if re.search(r"SupportsMLProgram\(\) const override\s*\{\s*return true", source):
            check = _find_function(source, "::HasSupportedInputsImpl")
            uses_base_check = not check or re.search("IsInputDtypeSupport|BaseOpBuilder::HasSupportedInputs", check)
            dtypes = _list_cpp_dtypes(check) | (base_dtypes if uses_base_check else frozenset())
            if name == "Where":  # its check also names the type of the condition
                dtypes -= {DTYPES["bool"]}
            first, last = (_find_opset_bound(bound, source + base) for bound in ("Min", "Max"))
            op = f"com.microsoft.{name}" if name in _CORE_ML_CONTRIB_OPS else name
            versions = ALL_VERSIONS if get_schema(op, NEWEST_OPSET) is None else range(first, last + 1)
            kernels.append(Kernel(op, dtypes, versions, dtypes if op == "Cast" else ALL_DTYPES))
    return kernels


def _find_function(source: str, *names: str) -> str:
    """Return the definition in `source` of the first of `names` that it has, or an empty string."""
    matches = (re.search(rf"^\S[^\n]*{name}\(.*?^\}}", source, re.DOTALL | re.MULTILINE) for name in names)
    return next((match[0] for match in matches if match), "")


def _find_opset_bound(bound: str, source: str) -> int:
    """Return the lowest number that the first definition of Get{bound}SupportedOpSet in `source` returns."""
    definition = re.search(rf"Get{bound}SupportedOpSet\([^)]*\) const(?: override)? \{{(.*?)\}}", source, re.DOTALL)
    return min(map(int, re.findall(r"return (\d+);", definition[1] if definition else "")), default=1)


def _list_cpp_dtypes(source: str) -> frozenset[int]:
    return _get_dtypes(name.lower() for name in re.findall(r"TensorProto_DataType_([A-Z0-9]+)", source))


def _get_dtypes(names: Iterable[str]) -> frozenset[int]:
    return frozenset(DTYPES[name] for name in names if DTYPES.get(name))


def _iter_rows(text: str, column_count: int) -> Iterator[list[str]]:
    """Yield the first `column_count` cells of each row of the Markdown tables in `text`."""
    for line in text.splitlines():
        if line.startswith("|"):
            yield ([cell.strip() for cell in line[1:].split("|")] + [""] * column_count)[:column_count]


def _read_source(path: Path) -> str:
    return re.sub(r"//.*", "", _read_text(path))


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the table {path}: {error}") from None
