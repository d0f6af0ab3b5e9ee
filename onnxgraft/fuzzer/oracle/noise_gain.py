"""Measures the error that a given relative error in each operand causes in a model's results.

An `l2` bound is relative to the norm of a result. Cancellation can make that norm arbitrarily small, while the error
that rounded operands cause stays as large, so the bound applies to the larger of the two.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxgraft.equivalence.compare import compute_norm, compute_rms
from onnxgraft.fuzzer.oracle.overflow import is_float_array
from onnxgraft.fuzzer.oracle.tracing import SessionFactory, Values
from onnxgraft.model.tensor import Array
from onnxgraft.runtimes import RunError, Session

_DRAW_COUNT = 32
_DEVIATION_COUNT = 5  # an error with few degrees of freedom varies widely, and its limit is as many deviations higher
_SHAPING_OPS = frozenset({"Resize", "Upsample", "Range"})  # their float operands, except any data, determine a shape


class NoiseGain:
    """Runs `model` with Gaussian noise on its float operands. `traced` holds its values on one set of `feeds`."""

    def __init__(self, model: onnx.ModelProto, feeds: Values, traced: Values, session_factory: SessionFactory) -> None:
        self._model, self._session_factory = model, session_factory
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        values = self._constants | feeds | traced
        self._operands = {  # by node index and input index, since each use of a value may be rounded differently
            (node_index, input_index): name
            for node_index, node in enumerate(model.graph.node)
            for input_index, name in enumerate(_list_data_operands(node))
            if is_float_array(values.get(name))
        }
        self._dtypes = {name: values[name].dtype for name in self._operands.values()}

    def estimate_error_norm(self, name: str, relative_error: float, feeds: Values, traced: Values) -> float:
        """Return a limit for the norm of the change in the output `name`, if each operand has `relative_error`."""
        expected = traced[name].astype(np.float64)
        try:
            results = [outputs[name] for outputs in self._iter_runs(relative_error, feeds, traced)]
        except RunError:
            return 0.0
        norms = [compute_norm(result - expected) for result in results if result.shape == expected.shape]
        return float(np.mean(norms) + _DEVIATION_COUNT * np.std(norms)) if norms else 0.0

    def _iter_runs(self, relative_error: float, feeds: Values, traced: Values) -> Iterator[Values]:
        random, values = np.random.default_rng(0), self._constants | feeds | traced
        deviations = {name: relative_error * _compute_magnitudes(values[name]) for name in self._dtypes}
        output_names = [info.name for info in self._model.graph.output]
        for _ in range(_DRAW_COUNT):
            noise = {
                f"noise {key}": np.asarray(random.normal(0, deviations[name]), self._dtypes[name])
                for key, name in self._operands.items()
            }
            yield dict(zip(output_names, self._session.run(feeds | noise), strict=True))

    @cached_property
    def _session(self) -> Session:
        noisy = onnx.ModelProto()
        noisy.CopyFrom(self._model)
        graph = noisy.graph
        del graph.node[:]
        for node_index, node in enumerate(self._model.graph.node):
            inputs = list(node.input)
            for input_index, name in enumerate(node.input):
                if (key := (node_index, input_index)) in self._operands:
                    dtype, inputs[input_index] = helper.np_dtype_to_tensor_dtype(self._dtypes[name]), f"noisy {key}"
                    graph.input.append(helper.make_tensor_value_info(f"noise {key}", dtype, None))
                    graph.node.append(helper.make_node("Add", [name, f"noise {key}"], [inputs[input_index]]))
            graph.node.append(node)
            graph.node[-1].input[:] = inputs
        return self._session_factory(noisy.SerializeToString())


def _list_data_operands(node: onnx.NodeProto) -> list[str]:
    return list(node.input[: node.op_type != "Range"] if node.op_type in _SHAPING_OPS else node.input)


def _compute_magnitudes(array: Array) -> Array:
    """Return the scale of each element's error: its own magnitude for floats, and the tensor's for a shared step."""
    magnitudes = np.abs(array.astype(np.float64))
    return np.asarray(np.where(np.isfinite(magnitudes), np.maximum(magnitudes, compute_rms(array)), 0))
