"""Cuts a model at named values."""

from collections.abc import Sequence

import onnx
from onnx import helper

from onnxgraft.catalogue.targets import Target
from onnxgraft.editing.comparison import record_inputs
from onnxgraft.editing.ports import find_values, set_outputs
from onnxgraft.editing.session import EditSession
from onnxgraft.engine import canonicalize
from onnxgraft.equivalence.interface import get_output_specs
from onnxgraft.equivalence.segments.cutting import remove_dead_nodes
from onnxgraft.errors import InputError
from onnxgraft.model.dims import get_dim_name
from onnxgraft.model.graph import Model, Value
from onnxgraft.model.io.inline import inline_functions


def cut_at_values(session: EditSession, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    """Reduce the model of `session` to what computes `output_names`, or its outputs, from `input_names`.

    An input of the model remains if it is in `input_names` or is still needed.
    """
    model = session.read_model()
    graph = model.graph
    output_names = list(dict.fromkeys(output_names or [spec.name for spec in get_output_specs(model)]))
    cut_inputs = find_values(model, input_names)
    new_names = [name for name, value in cut_inputs.items() if value not in graph.inputs]
    infos = _infer_value_infos(session, list(dict.fromkeys([*output_names, *new_names])))

    set_outputs(model, list(find_values(model, output_names).values()), [infos[name] for name in output_names])
    for name in new_names:
        old_value, cut_inputs[name] = cut_inputs[name], Value(name)
        cut_inputs[name].declared = infos[name]
        graph.replace(old_value, cut_inputs[name])
    remove_dead_nodes(model)
    if unused_name := next((name for name in new_names if not cut_inputs[name].used), None):
        raise InputError(f"the outputs {output_names} do not depend on '{unused_name}', or only through another input")
    graph.inputs = list(dict.fromkeys([*cut_inputs.values(), *(value for value in graph.inputs if value.used)]))
    graph.defaults = {value: tensor for value, tensor in graph.defaults.items() if value.used or value in graph.inputs}

    reference = _expose_values(session, infos)
    original, result = session.replace_model(model)
    if session.should_verify:
        session.compare_outputs(session.create_runner(reference, original), result)


def _expose_values(session: EditSession, infos: dict[str, onnx.ValueInfoProto]) -> Model:
    """Return the model of `session` with the outputs `infos`."""
    model = session.read_model()
    set_outputs(model, list(find_values(model, infos).values()), list(infos.values()))
    remove_dead_nodes(model)
    return model


def _infer_value_infos(session: EditSession, names: Sequence[str]) -> dict[str, onnx.ValueInfoProto]:
    """Type the values `names` by inference, by their declarations or, failing both, by running the model."""
    model = session.read_model()
    values, infos = find_values(model, names), {info.name: info for info in model.proto.graph.output}
    inline_functions(model)
    canonicalize(model, Target("portable"))
    infos = {name: infos.get(name) or _make_value_info(name, value) for name, value in values.items()}
    untyped = {
        name: onnx.ValueInfoProto(name=name)
        for name, info in infos.items()
        if info.type.WhichOneof("value") in (None, "tensor_type") and not info.type.tensor_type.HasField("shape")
    }
    if untyped:
        runner = session.create_runner(_expose_values(session, untyped))
        for _, outputs in record_inputs(runner, session.user_inputs[:1], {}, scenario_count=1).runs:
            for name, array in zip(untyped, outputs, strict=True):
                if hasattr(array, "dtype"):
                    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
                    infos[name] = helper.make_tensor_value_info(name, dtype, [None] * array.ndim)
    if untyped_name := next((name for name in untyped if not infos[name].type.WhichOneof("value")), None):
        raise InputError(f"the type of '{untyped_name}' cannot be inferred; declare it in value_info, or give --inputs")
    return infos


def _make_value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    if value.declared and (not value.dtype or value.shape is None):
        return helper.make_value_info(name, value.declared.type)
    if not value.dtype:
        return onnx.ValueInfoProto(name=name)
    shape = None if value.shape is None else [dim if isinstance(dim, int) else get_dim_name(dim) for dim in value.shape]
    return helper.make_tensor_value_info(name, value.dtype, shape)
