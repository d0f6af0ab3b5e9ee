"""Runs a small model and returns all of its intermediate values."""

from collections.abc import Callable, Mapping
from typing import Any

import onnx

from onnxgraft.runtimes import Session

Values = dict[str, Any]
SessionFactory = Callable[[bytes], Session]


class TracingSession:
    """A session that returns every value of the main graph by name."""

    def __init__(self, model: onnx.ModelProto, session_factory: SessionFactory) -> None:
        graph = model.graph
        self.outputs = [info.name for info in graph.output]
        intermediates = [name for node in graph.node for name in node.output if name and name not in self.outputs]
        self._names = self.outputs + intermediates
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in intermediates)
        data = model.SerializeToString()
        del graph.output[len(self.outputs) :]
        self._session = session_factory(data)

    def run(self, feeds: Mapping[str, Any]) -> Values:
        return dict(zip(self._names, self._session.run(feeds), strict=True))


def unwrap_subgraph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with its If or Loop replaced by one run of the subgraph. Output names are kept."""
    flat = onnx.ModelProto()
    flat.CopyFrom(model)
    graph, wrapper = flat.graph, next(node for node in model.graph.node if node.op_type in ("If", "Loop"))
    body = next(attr.g for attr in wrapper.attribute if attr.name in ("then_branch", "body"))
    graph.node.remove(wrapper)
    graph.initializer.extend(body.initializer)
    graph.node.extend(node for node in body.node if not {info.name for info in body.input} & set(node.input))
    for name, result in zip(wrapper.output, body.output[-len(wrapper.output) :], strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [result.name], [name]))
    for info in graph.output:
        info.type.tensor_type.ClearField("shape")
    return flat
