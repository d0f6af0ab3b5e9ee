"""The graphs and inputs for which the original has no defined result, so a difference is not a defect of the rule."""

import onnx

from onnxgraft.equivalence.compare import EXACT, compare
from onnxgraft.fuzzer.oracle.tracing import SessionFactory, Values
from onnxgraft.fuzzer.oracle.undefined_results import has_undefined_result
from onnxgraft.runtimes import RunError, Session

_REPEAT_COUNT = 8


def is_well_defined(
    model: onnx.ModelProto, unwrapped: onnx.ModelProto, feeds: Values, traced: Values, session_factory: SessionFactory
) -> bool:
    """Return whether the standard defines the result of `model` on `feeds`. Runtimes accept more than it allows.

    `unwrapped` is `model` without its enclosing If or Loop, and `traced` holds its values.
    """
    try:
        if model is not unwrapped:
            session_factory(model.SerializeToString()).run(feeds)
    except RunError:
        return False
    graph = unwrapped.graph
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer} | feeds | traced
    if any(has_undefined_result(node, values) for node in graph.node):
        return False
    return is_valid_onnx(unwrapped, feeds)


def is_valid_onnx(model: onnx.ModelProto, feeds: Values) -> bool:
    """Return whether ONNX's strict shape inference accepts `model` at the shapes of `feeds`."""
    static_model = onnx.ModelProto()
    static_model.CopyFrom(model)
    for info in static_model.graph.input:
        dtype = info.type.tensor_type.elem_type
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, feeds[info.name].shape))
    try:
        onnx.shape_inference.infer_shapes(static_model, check_type=True, strict_mode=True, data_prop=True)
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError:
        return False
    return True


def is_input_cast_collision(problem: str, graph: onnx.GraphProto, feeds: Values) -> bool:
    """Return whether `problem` is ONNX Runtime's failure to widen the float16 inputs of `graph` on the CPU.

    It gives the widened values one buffer if the inputs' dimension names agree, even where their lengths in `feeds`
    differ. Whether a model meets that depends on the order of its nodes, and no annotation reaches those values.
    """
    dtypes = {info.type.tensor_type.elem_type for info in graph.input}
    if "re-use buffer" not in problem or onnx.TensorProto.FLOAT16 not in dtypes:
        return False
    named_lengths = {
        (dim.dim_param, length)
        for info in graph.input
        if info.name in feeds
        for dim, length in zip(info.type.tensor_type.shape.dim, feeds[info.name].shape, strict=False)
        if dim.dim_param
    }
    return len(named_lengths) > len({name for name, _ in named_lengths})


def are_nondeterministic(models: list[onnx.ModelProto | None], feeds: Values, session_factory: SessionFactory) -> bool:
    """Return whether all `models` vary between runs on `feeds`. If only one does, the rewrite is wrong."""

    def is_nondeterministic(session: Session) -> bool:
        return any(compare(session.run(feeds), session.run(feeds), EXACT).problem for _ in range(_REPEAT_COUNT))

    try:
        return all(model and is_nondeterministic(session_factory(model.SerializeToString())) for model in models)
    except RunError:
        return False
