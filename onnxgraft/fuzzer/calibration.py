"""Supplies the statistics that a rule reads with `stat`, from one run of a generated model."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import onnx

from onnxgraft.fuzzer.generation.model_builder import GeneratedModel
from onnxgraft.fuzzer.oracle.tracing import SessionFactory, TracingSession, Values, unwrap_subgraph
from onnxgraft.model.graph import Value
from onnxgraft.model.tensor import Array
from onnxgraft.precision.measurement.statistics import collect_statistics
from onnxgraft.precision.plan import StatisticKey
from onnxgraft.runtimes import RunError


class Calibration:
    """The statistics of `example` on its own `feeds`. It runs `get_runnable_model()` when the first one is read."""

    def __init__(
        self,
        example: GeneratedModel,
        get_runnable_model: Callable[[], onnx.ModelProto],
        session_factory: SessionFactory,
    ) -> None:
        self._example, self._get_runnable_model, self._session_factory = example, get_runnable_model, session_factory

    @cached_property
    def _values(self) -> Values:
        model, feeds = self._get_runnable_model(), self._example.feeds
        try:
            session = TracingSession(unwrap_subgraph(model) if self._example.wrapper else model, self._session_factory)
            return feeds | session.run(feeds)
        except RunError:
            return {}

    def read_statistic(self, value: Value, kind: str, axis: int | None) -> Array | None:
        array = value.const.to_array() if value.const else self._values.get(value.name)
        if not isinstance(array, np.ndarray) or (axis is not None and axis >= array.ndim):
            return None
        key = StatisticKey(value.name, kind, axis)
        return collect_statistics([key], [{value.name: array}]).get(key)
