"""The dimensions that a file declares for its inputs and outputs."""

import onnx

Dimension = onnx.TensorShapeProto.Dimension
_PLACEHOLDERS = {"", "none", "null", "unk", "unknown", "dynamic", "dyn", "any", "_"}


def get_declared_name(dim: Dimension) -> str | None:
    """The name of `dim`, unless it is a placeholder such as "?", which implies no equality."""
    name = dim.dim_param
    if not isinstance(name, str):  # not valid UTF-8
        return None
    bare = name.strip(" ?*.").lower()
    return None if bare in _PLACEHOLDERS or (bare[0] == "-" and bare[1:].isdigit()) else name


def get_static_value(dim: Dimension) -> int | None:
    """The value of `dim`, or None if it is dynamic. Some exporters write -1 for a dynamic dimension."""
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None


def get_declared_dim(dim: Dimension, owner: str, axis: int) -> int | str:
    """The value or name of `dim`. An unnamed dimension is named after `owner` and `axis`, as in "x[0]"."""
    return size if (size := get_static_value(dim)) is not None else get_declared_name(dim) or f"{owner}[{axis}]"
