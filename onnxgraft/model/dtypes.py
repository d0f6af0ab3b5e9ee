"""Element types by name and by class."""

from onnx import TensorProto

DTYPES: dict[str, int] = {name.lower(): code for name, code in TensorProto.DataType.items() if code}
DTYPE_NAMES = {code: name for name, code in DTYPES.items()}
DTYPES |= {"float32": TensorProto.FLOAT, "float64": TensorProto.DOUBLE}

_FLOATING = frozenset(DTYPES[name] for name in ("float", "double", "float16", "bfloat16"))
_INTEGER = frozenset(DTYPES[f"{sign}int{bits}"] for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPE_CLASSES = {"floating": _FLOATING, "integer": _INTEGER, "numeric": _FLOATING | _INTEGER}
