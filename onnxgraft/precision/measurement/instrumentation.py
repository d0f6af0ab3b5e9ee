"""Copies of a model that expose intermediate values, or add noise to them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from onnx import ValueInfoProto, helper

from onnxgraft.model.graph import Model, Node, Value
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.temporary import open_temporary_copy
from onnxgraft.runtimes import ORT_CPU, Backend, Feeds, Worker, WorkerSession


class NamedSession:
    """A session, with the runtime's optimisations on, whose results are keyed by output name."""

    def __init__(self, session: WorkerSession, model: Model) -> None:
        self.session = session
        self._names = [info.name for info in model.graph.output_infos]

    def run(self, feeds: Feeds) -> dict[str, Any]:
        return dict(zip(self._names, self.session.run(feeds), strict=True))


@contextmanager
def open_model(worker: Worker, backend: Backend, source: Model | Path) -> Iterator[NamedSession]:
    """Load `source`, a file or a graph that is written to a temporary one."""
    with (
        nullcontext(source) if isinstance(source, Path) else open_temporary_copy(source) as path,
        worker.open(backend, path, optimize=True) as session,
    ):
        yield NamedSession(session, read_model(path) if isinstance(source, Path) else source)


@contextmanager
def open_capturing(worker: Worker, path: Path, names: Collection[str]) -> Iterator[NamedSession]:
    """Load the model at `path` with its intermediate values called `names` as further outputs."""
    model = read_model(path)
    graph, output_names = model.graph, {info.name for info in model.graph.output_infos}
    values = [value for node in graph.nodes for value in node.outputs if value.name in names]
    values += [value for value in graph.defaults if value.name in names]  # inputs that the samples may omit
    values = [value for value in values if value.name not in output_names]
    graph.set_outputs([*graph.outputs, *values])
    graph.output_infos = [*graph.output_infos, *(ValueInfoProto(name=value.name) for value in values)]
    with open_model(worker, ORT_CPU, model) as session:
        yield session


def format_noise_name(name: str) -> str:
    return f"{name}/noise"


@contextmanager
def open_injecting(worker: Worker, path: Path, dtypes: Mapping[str, int]) -> Iterator[NamedSession]:
    """Load the model at `path` with an input of any shape that is added to each value named in `dtypes`."""
    model = read_model(path)
    graph = model.graph
    for value in [value for node in graph.nodes for value in node.outputs if value.name in dtypes]:
        noise, total = Value(format_noise_name(value.name)), Value(value.name)
        noise.declared = helper.make_tensor_value_info(noise.name, dtypes[value.name], None)
        graph.inputs.append(noise)
        graph.replace(value, total)
        value.name = ""
        assert value.producer
        graph.add(Node("Add", [value, noise], {}, [total])).order = value.producer.order
    with open_model(worker, ORT_CPU, model) as session:
        yield session
