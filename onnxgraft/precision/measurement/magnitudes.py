"""Measures the largest magnitude of every float32 value of a model, on the CPU."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto

from onnxgraft.equivalence.generation import Generation
from onnxgraft.equivalence.inputs.budget import OverBudgetError
from onnxgraft.equivalence.inputs.user_inputs import Batch, select_evenly
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.model.graph import Model, Node, Value
from onnxgraft.precision.generated_samples import generate_samples
from onnxgraft.precision.samples import Samples
from onnxgraft.runtimes import ORT_CPU, Feeds, RunError, Worker

_MAX_BATCH_COUNT = 16
_LARGEST = float(np.finfo(np.float32).max)


def measure_magnitudes(
    path: Path, names: Collection[str], dims: Mapping[str, int], batches: Sequence[Batch]
) -> dict[str, float]:
    """Run the model at `path` on `batches`, or on inputs generated at `dims`, and reduce the values called `names`.

    An infinity counts as the largest float32. The result is empty if the model does not run.
    """
    magnitudes: dict[str, float] = {}
    measured_names: list[str] = []
    with Worker() as worker, suppress(RunError, OverBudgetError):
        runner = ModelRunner(path, worker, ORT_CPU)
        output_count = len(runner.model.graph.outputs)
        with runner.load(final_edit=partial(_append_reductions, names=names, measured_names=measured_names)) as session:

            def record_run(feeds: Feeds) -> None:
                for name, magnitude in zip(measured_names, session.run(feeds)[output_count:], strict=True):
                    magnitudes[name] = min(float(np.fmax(magnitude, magnitudes.get(name, 0.0))), _LARGEST)

            if not batches:
                generate_samples(runner.model, dims, record_run)
            samples = Samples(
                batches, batches, get_input_specs(runner.model), dims, "given", Generation.from_model(runner.model)
            )
            for feeds in samples.iter_feeds(select_evenly(batches, _MAX_BATCH_COUNT)):
                record_run(feeds)
    return magnitudes


def _append_reductions(model: Model, names: Collection[str], measured_names: list[str]) -> None:
    """Add an output with the largest magnitude of each value in `names`, and append its name to `measured_names`."""
    graph = model.graph
    values = [
        value for value in (*graph.inputs, *(v for node in graph.nodes for v in node.outputs)) if value.name in names
    ]
    reductions = [Value(f"{value.name}/absmax") for value in values]
    for value, reduction in zip(values, reductions, strict=True):
        graph.add(Node("Abs", [value], {}, [absolute := Value("")]))
        graph.add(Node("ReduceMax", [absolute], {"keepdims": 0}, [reduction]))
    graph.set_outputs([*graph.outputs, *reductions])
    graph.output_infos = [*graph.output_infos, *(ValueInfoProto(name=value.name) for value in reductions)]
    measured_names += (value.name for value in values)
