"""Read and check the inputs that a user supplies."""

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxgraft.equivalence.compare import is_float
from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.interface import TensorSpec, is_compatible_shape
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.tensor import Array
from onnxgraft.paths import validate_path

Batch = str | os.PathLike[str] | Mapping[str, Any]  # an .npz file, or arrays by input name
UserInputs = Batch | Sequence[Batch]  # where a path may also be a directory of .npz files


def list_batches(inputs: UserInputs) -> list[Batch]:
    """Return the batches of `inputs`, with each directory replaced by its .npz files in name order. Reads none."""
    batches: list[Batch] = []
    for source in [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else inputs:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise InputError(
                f"inputs: expected a path or a mapping of arrays by input name, not {type(source).__name__}"
            )
        if isinstance(source, Mapping) or not validate_path(source).is_dir():
            batches.append(source)
            continue
        files = [path for path in Path(source).iterdir() if path.suffix.lower() == ".npz" and path.name[0] != "."]
        if not files:
            raise InputError(f"{source}: this directory has no .npz file")
        batches += sorted(files)
    if not batches:
        raise InputError("inputs: the list is empty")
    return batches


def select_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` of `items`, evenly spaced from the first."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def load_user_inputs(inputs: Batch, specs: Sequence[TensorSpec], dims: Mapping[str, int]) -> InputSet:
    """Load `inputs`, an .npz path or a mapping, and validate it against `specs` and the static `dims`."""
    source = "inputs" if isinstance(inputs, Mapping) else os.fspath(inputs)
    try:
        return _validate_arrays(inputs if isinstance(inputs, Mapping) else _read_npz(source), specs, dims)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _read_npz(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise InputError("not an .npz file; write one with numpy.savez(path, input_name=array)")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return dict(archive)
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        pickled = "allow_pickle" in str(error)
        raise InputError("holds pickled objects, which are never loaded" if pickled else f"damaged: {error}") from None


def _validate_arrays(arrays: Mapping[str, Any], specs: Sequence[TensorSpec], dims: Mapping[str, int]) -> InputSet:
    names = [spec.name for spec in specs]
    for name in arrays:
        if name not in names:
            raise InputError(
                f"the model has no input '{name}'{format_suggestion(name, names) or f'; it takes {names}'}"
            )
    feeds: dict[str, Any] = {}
    dim_values: dict[str, int] = {}
    for spec in specs:
        if spec.name not in arrays:
            if not spec.overridable and not spec.type.HasField("optional_type"):
                raise InputError(f"the input '{spec.name}' is missing")
        elif not spec.is_tensor:
            feeds[spec.name] = arrays[spec.name]
        else:
            array = feeds[spec.name] = _convert_array(spec, arrays[spec.name])
            if spec.shape is not None:
                declared = [dims.get(dim, dim) if isinstance(dim, str) else dim for dim in spec.shape]
                if not is_compatible_shape(array.shape, declared):
                    raise InputError(f"'{spec.name}' has shape {list(array.shape)}, but the model takes {declared}")
                dim_values |= {
                    name: n for name, n in zip(spec.shape, array.shape, strict=True) if isinstance(name, str)
                }
    return InputSet(feeds, dim_values, "given inputs")


def _convert_array(spec: TensorSpec, value: Any) -> Array:
    """Convert `value` to the dtype of `spec`. Floats may be rounded; other conversions must be lossless."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"'{spec.name}' is not an array: {error}") from None
    expected_dtype = spec.dtype
    if array.dtype == expected_dtype:
        return array
    if expected_dtype.kind == "O" and array.dtype.kind in "US":
        return (np.strings.decode(array, errors="replace") if array.dtype.kind == "S" else array).astype(object)
    if array.dtype == f"V{expected_dtype.itemsize}":  # how numpy.savez stores bfloat16 and the 8-bit floats
        return array.view(expected_dtype)
    is_numeric = array.dtype.kind in "biuf" or (is_float(array.dtype) and array.dtype.kind != "c")
    if expected_dtype.kind == "O" or not is_numeric or (is_float(array.dtype) and not is_float(expected_dtype)):
        raise InputError(f"'{spec.name}' has type {array.dtype}, but the model takes {expected_dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(expected_dtype)
    is_preserved = np.isfinite(converted) == np.isfinite(array) if is_float(expected_dtype) else converted == array
    if not np.all(is_preserved):
        raise InputError(f"'{spec.name}' has {array.dtype} values that do not fit the model's {expected_dtype}")
    return converted
