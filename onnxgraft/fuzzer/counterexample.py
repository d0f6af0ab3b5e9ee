"""A failing test case: its text form, and the JSON form from which it is replayed."""

import sys
from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxgraft.fuzzer.generation.model_builder import GeneratedModel, InputSpec
from onnxgraft.fuzzer.generation.settings import RuleSettings
from onnxgraft.fuzzer.oracle.tracing import Values

_MAX_PRINTED_ELEMENTS = 200  # per tensor; a model line may have 10 times as many characters
# The field of `RuleSettings` for each key of the file format.
_SETTINGS_FIELDS = {
    "parameters": "parameters",
    "lacking": "unsupported_dtypes",
    "limits": "limits",
    "keeps_opset": "keeps_opset",
}


@dataclass
class Counterexample:
    problem: str
    example: GeneratedModel
    feeds: Values
    after: onnx.ModelProto | None = None
    expected: Values | None = None
    actual: Values | None = None

    def __str__(self) -> str:
        sections = {
            "Settings": str(self.example.settings),
            "Original": format_model(self.example.model),
            "Rewritten": self.after and format_model(self.after),
            "Inputs": _format_values(self.feeds),
            "Original's results": _format_values(self.expected),
            "Rewritten results": _format_values(self.actual),
        }
        indented = {title: text.replace("\n", "\n  ") for title, text in sections.items() if text}
        return "\n".join(f"{title}:\n  {text}" for title, text in indented.items())

    def to_json(self) -> dict[str, Any]:
        """`model` and `inputs` are base64 protobuf messages, since ONNX's text format loses precision."""
        return {
            "problem": self.problem,
            "text": str(self).splitlines(),
            "setup": _encode_settings(self.example.settings),
            "wrapper": self.example.wrapper,
            "model": _encode_proto(self.example.model),
            "inputs": {name: _encode_proto(numpy_helper.from_array(array)) for name, array in self.feeds.items()},
        }


def load_saved_model(data: dict[str, Any]) -> GeneratedModel:
    """Return the model in `data`, the output of `Counterexample.to_json`, with its inputs fixed to the saved values."""
    arrays = {
        name: numpy_helper.to_array(onnx.load_tensor_from_string(b64decode(text)))
        for name, text in data["inputs"].items()
    }
    inputs = [InputSpec(name, array, array.shape, is_free=False) for name, array in arrays.items()]
    return GeneratedModel(
        onnx.load_model_from_string(b64decode(data["model"])), inputs, _decode_settings(data["setup"]), data["wrapper"]
    )


def _encode_settings(settings: RuleSettings) -> dict[str, Any]:
    return {key: getattr(settings, name) for key, name in _SETTINGS_FIELDS.items()}


def _decode_settings(data: dict[str, Any]) -> RuleSettings:
    settings = RuleSettings(**{_SETTINGS_FIELDS[key]: value for key, value in data.items()})
    parameters: dict[str, Any] = settings.parameters
    settings.parameters = {name: tuple(value) if type(value) is list else value for name, value in parameters.items()}
    return settings


def _encode_proto(message: onnx.ModelProto | onnx.TensorProto) -> str:
    return b64encode(message.SerializeToString()).decode()


def format_model(model: onnx.ModelProto) -> str:
    lines = (line.rstrip() for line in onnx.printer.to_text(model).splitlines())
    return "\n".join(
        line if len(line) <= 10 * _MAX_PRINTED_ELEMENTS else f"{line[: 10 * _MAX_PRINTED_ELEMENTS]} ..."
        for line in lines
    )


def _format_values(values: Values | None) -> str:
    return "\n".join(f"{name} = {_format_value(value)}" for name, value in (values or {}).items())


def _format_value(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return f"[{', '.join(map(_format_value, value))}]" if isinstance(value, list) else str(value)
    flat = np.array2string(
        value.ravel(), sys.maxsize, separator=", ", threshold=_MAX_PRINTED_ELEMENTS, formatter={"all": str}
    )
    return f"{value.dtype}{list(value.shape)} {{{flat[1:-1]}}}"
