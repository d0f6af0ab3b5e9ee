"""Access to a graph at an intermediate phase, and to its nodes and values by name."""

from onnxgraft.catalogue.phases import PHASES
from onnxgraft.engine import Context
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.graph import Model, Node, Value
from onnxgraft.pipeline.job import InputModel
from onnxgraft.pipeline.recovery import rewrite_with_recovery


def check_phase(phase: str) -> None:
    if phase not in PHASES:
        raise InputError(f"unknown phase '{phase}'; the phases are {', '.join(PHASES)}")


def rewrite_until(input_model: InputModel, model: Model, phase: str | None) -> Context:
    """Rewrite `model`, a copy of `input_model`, up to the last rule of `phase`; if None, only canonicalise it."""
    job = input_model.job
    if phase is None:
        return job.canonicalize(model)
    check_phase(phase)
    selection = rewrite_with_recovery(input_model, job.select_capabilities()).selection
    rewriter = job.create_rewriter(model, selection.enabled)
    for earlier_phase in PHASES[: PHASES.index(phase)]:
        rewriter.run_phase(earlier_phase)
    rewriter.run_rules(phase)
    return rewriter.context


def index_values_by_name(model: Model) -> dict[str, Value]:
    """Map names to the values of `model`. A node name maps to its first output, unless a value has that name."""
    nodes = [node for node in model.iter_nodes() if node.outputs]
    values = {node.proto.name: node.outputs[0] for node in reversed(nodes) if node.proto}
    values |= {value.name: value for node in reversed(nodes) for value in (*node.inputs, *node.outputs) if value}
    values |= {info.name: value for info, value in zip(model.graph.output_infos, model.graph.outputs, strict=True)}
    return {name: value for name, value in values.items() if name and isinstance(name, str)}


def get_named_value(model: Model, name: str, model_name: str) -> Value:
    values = index_values_by_name(model)
    if name not in values:
        raise InputError(f"{model_name} has no node or value '{name}'{format_suggestion(name, list(values)[:5000])}")
    return values[name]


def get_named_node(model: Model, name: str, model_name: str) -> Node:
    if (node := get_named_value(model, name, model_name).producer) is None:
        raise InputError(f"{model_name}: '{name}' is an input or a constant, and not the result of a node")
    return node
