"""Renames values, and changes the element types of a model's inputs and outputs."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy

import onnx

from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPE_NAMES, DTYPES
from onnxgraft.model.graph import Model, Node, Value

_ALIASES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
_CASTABLE_DTYPES = DTYPE_CLASSES["numeric"] | {onnx.TensorProto.BOOL}


def get_values_by_name(model: Model) -> dict[str, Value]:
    """Return the inputs, constants and node outputs of the main graph of `model`."""
    graph = model.graph
    values = [value for node in graph.nodes for value in (*node.inputs, *node.outputs)]
    return {value.name: value for value in (*values, *graph.inputs, *graph.outputs) if value and value.name}


def find_values(model: Model, names: Iterable[str]) -> dict[str, Value]:
    """Return the values `names` of the main graph of `model`. Raise `InputError` for an unknown name."""
    values, names = get_values_by_name(model), list(names)
    for name in names:
        if name not in values:
            nodes = (node for node in model.graph.nodes if node.proto and node.proto.name == name and node.outputs)
            hints = (f"; that is a node, whose output is '{node.outputs[0].name}'" for node in nodes)
            raise InputError(
                f"the main graph has no value '{name}'{next(hints, '') or format_suggestion(name, values)}"
            )
    return {name: values[name] for name in names}


def set_outputs(model: Model, values: list[Value], infos: list[onnx.ValueInfoProto]) -> None:
    """Replace the outputs of `model`. Its training graphs and quantisation annotations, which name values, go."""
    model.graph.set_outputs(values)
    model.graph.output_infos = list(map(copy, infos))
    model.proto.ClearField("training_info")
    model.proto.graph.ClearField("quantization_annotation")
    model.proto.graph.ClearField("output")
    model.proto.graph.output.extend(model.graph.output_infos)


def rename_values(model: Model, new_names: Mapping[str, str]) -> None:
    """Rename values of `model` simultaneously, by `new_names`. An intermediate value yields its name to another."""
    graph, values = model.graph, find_values(model, new_names)
    output_count = len(model.proto.graph.output)
    interface_names = {*(value.name for value in graph.inputs), *(info.name for info in model.proto.graph.output)}
    old_names: dict[str, str] = {}
    for old_name in (*sorted(interface_names - new_names.keys()), *new_names):
        if not (new_name := new_names.get(old_name, old_name)):
            raise InputError(f"the new name of '{old_name}' is empty")
        if old_names.setdefault(new_name, old_name) != old_name:
            raise InputError(f"'{old_names[new_name]}' and '{old_name}' cannot both be named '{new_name}'")
    for name, value in get_values_by_name(model).items():
        value.name = new_names[name] if name in values else "" if old_names.get(name, name) != name else name
    for info in graph.output_infos:
        info.name = new_names.get(info.name, info.name)
    if model.proto.training_info or model.proto.graph.quantization_annotation:
        set_outputs(model, graph.outputs[:output_count], graph.output_infos[:output_count])


def convert_input_types(model: Model, types: Mapping[str, str]) -> None:
    """Give inputs of `model` the `types`, and cast them back. A key is an input's name, or the dtype of several."""
    graph = model.graph
    inputs = {value.name: value for value in graph.inputs if value not in graph.defaults}
    for name, dtype in _resolve_types([value.declared for value in inputs.values() if value.declared], types).items():
        value, cast_result = inputs[name], Value(f"{name}/cast")
        assert value.declared
        if value.exported:
            raise InputError(f"the input '{name}' is also an output, so its type cannot change")
        graph.replace(value, cast_result)
        graph.add(Node("Cast", [value], {"to": value.declared.type.tensor_type.elem_type}, [cast_result]))
        value.declared.type.tensor_type.elem_type = dtype
        model.opsets.setdefault("", 13)


def convert_output_types(model: Model, types: Mapping[str, str]) -> None:
    """Cast outputs of `model` to `types`, whose keys are as in `convert_input_types`."""
    graph = model.graph
    dtypes, outputs = _resolve_types(model.proto.graph.output, types), list(graph.outputs)
    for index, (value, info) in enumerate(zip(graph.outputs, graph.output_infos, strict=True)):
        if info.name in dtypes:
            if value in graph.inputs:
                raise InputError(f"the output '{info.name}' is also an input, so its type cannot change")
            value.name, value.declared = f"{info.name}/uncast", None
            outputs[index] = graph.add(Node("Cast", [value], {"to": dtypes[info.name]}, [Value(info.name)])).outputs[0]
            info.type.tensor_type.elem_type = dtypes[info.name]
            model.opsets.setdefault("", 13)
    graph.set_outputs(outputs)


def _resolve_types(infos: Sequence[onnx.ValueInfoProto], types: Mapping[str, str]) -> dict[str, int]:
    """Return the new dtype of each of `infos` that `types` changes. A name takes precedence over a dtype."""
    old_dtypes, new_dtypes = {info.name: info.type.tensor_type.elem_type for info in infos}, dict[str, int]()
    for key in sorted(types, key=old_dtypes.__contains__):
        names = [key] if key in old_dtypes else [name for name, old in old_dtypes.items() if old == _find_dtype(key)]
        if not names:
            known = ", ".join(f"{name} ({DTYPE_NAMES.get(old, 'not a tensor')})" for name, old in old_dtypes.items())
            raise InputError(f"'{key}' is neither the name nor the type of any of {known}")
        if (dtype := _find_dtype(types[key])) not in _CASTABLE_DTYPES:
            choices = [name for name, known_dtype in DTYPES.items() if known_dtype in _CASTABLE_DTYPES]
            raise InputError(f"cannot convert '{key}' to '{types[key]}'; choose one of {', '.join(choices)}")
        if old_dtypes[names[0]] not in _CASTABLE_DTYPES:
            raise InputError(f"'{names[0]}' is not a numeric or Boolean tensor, so its type cannot change")
        new_dtypes |= dict.fromkeys(names, dtype or 0)
    return {name: dtype for name, dtype in new_dtypes.items() if dtype != old_dtypes[name]}


def _find_dtype(name: str) -> int | None:
    return DTYPES.get(_ALIASES.get(name.lower(), name.lower()))


def freeze_initializers(model: Model) -> None:
    """Remove the inputs of `model` that have a default, which makes those initializers constants."""
    model.graph.inputs = [value for value in model.graph.inputs if value not in model.graph.defaults]
