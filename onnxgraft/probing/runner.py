"""Runs one-operator models on a device, and caches whether it supports each."""

import math
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum
from itertools import batched

import onnx

from onnxgraft.probing.samples import BuiltSample
from onnxgraft.runtimes import ORT_CPU, Backend, CrashError, RunError, TimedOutError, UnsupportedError, Worker

_NAME_SEPARATOR = "|"


class ProbeStatus(Enum):
    SUPPORTED, UNSUPPORTED, FAILED, UNTESTED = range(4)  # FAILED may be a defect of the sample


class SampleRunner:
    def __init__(self, worker: Worker, backend: Backend) -> None:
        self._worker, self._backend = worker, backend
        self._statuses: dict[bytes, ProbeStatus] = {}  # by model, on the device
        self._cpu_statuses: dict[bytes, ProbeStatus] = {}
        self.crashes: dict[str, str] = {}  # by operator

    @property
    def model_count(self) -> int:
        return len(self._statuses)

    def get_status(self, sample: BuiltSample) -> ProbeStatus:
        """Return whether the device runs `sample`. A crash, a timeout or a CPU fallback is UNSUPPORTED."""
        if sample.model not in self._statuses:
            try:
                status = ProbeStatus.UNSUPPORTED if self._run_model(self._backend, sample) else ProbeStatus.SUPPORTED
            except (CrashError, TimedOutError) as error:
                self.crashes[sample.op], status = str(error), ProbeStatus.UNSUPPORTED
            except RunError as error:
                status = _classify_error(error)
            self._statuses[sample.model] = status
        return self._statuses[sample.model]

    def get_cpu_status(self, sample: BuiltSample) -> ProbeStatus:
        """Return whether ONNX Runtime's CPU provider runs `sample`. FAILED shows that the model is invalid."""
        if sample.model not in self._cpu_statuses:
            try:
                self._run_model(ORT_CPU, sample)
                self._cpu_statuses[sample.model] = ProbeStatus.SUPPORTED
            except RunError as error:
                self._cpu_statuses[sample.model] = _classify_error(error)
        return self._cpu_statuses[sample.model]

    def prefetch_statuses(self, samples: Sequence[BuiltSample]) -> None:
        """Cache the statuses of `samples`, which share their opsets, by running them side by side in one model.

        A device's compiler takes much longer to start than to compile a node. The device must have a CPU fallback.
        """
        pending = {sample.model: sample for sample in samples if sample.model not in self._statuses}.values()
        self._run_batch([sample for sample in pending if self.get_cpu_status(sample) is ProbeStatus.SUPPORTED])

    def _run_batch(self, samples: list[BuiltSample], can_split: bool = True) -> None:
        """Run `samples` as one model. If that decides nothing and `can_split`, try smaller batches, once."""
        if len(samples) < 2:
            return
        with suppress(RunError):
            names = self._run_model(self._backend, _merge_samples(samples))
            rejected = {name.partition(_NAME_SEPARATOR)[0] for name in names}
            if all(prefix.isdecimal() for prefix in rejected):  # the nodes of an expanded function have other names
                for index, sample in enumerate(samples):
                    status = ProbeStatus.UNSUPPORTED if str(index) in rejected else ProbeStatus.SUPPORTED
                    self._statuses[sample.model] = status
                return
        for chunk in batched(samples, math.isqrt(len(samples)), strict=False) if can_split else ():
            self._run_batch(list(chunk), can_split=False)

    def _run_model(self, backend: Backend, sample: BuiltSample) -> list[str]:
        """Run `sample` on `backend`, and return the names of the nodes that fall back to the CPU."""
        try:
            session = self._worker.open(backend, sample.model, threads=1)
        except RunError as error:
            if type(error) is not RunError or backend.runtime != "onnxruntime" or backend == ORT_CPU:
                raise
            # A provider may depend on the optimiser, which is otherwise off because it removes nodes.
            session = self._worker.open(backend, sample.model, optimize=True, threads=1)
        with session:
            fallbacks = session.list_fallbacks()
            if not fallbacks or not sample.op:
                session.run(sample.feeds)
            return [name for _, name in fallbacks]


def _classify_error(error: RunError) -> ProbeStatus:
    return ProbeStatus.UNSUPPORTED if isinstance(error, UnsupportedError) else ProbeStatus.FAILED


def _merge_samples(samples: Sequence[BuiltSample]) -> BuiltSample:
    """Return one model with the graphs of all `samples`, whose names are prefixed with their index. Its `op` is ""."""
    merged, feeds = onnx.ModelProto(), dict[str, object]()
    for index, sample in enumerate(samples):
        model, prefix = onnx.ModelProto.FromString(sample.model), f"{index}{_NAME_SEPARATOR}"
        for position, node in enumerate(model.graph.node):
            node.name = f"node{position}"
        onnx.compose.add_prefix_graph(model.graph, prefix, inplace=True)
        merged.graph.MergeFrom(model.graph)
        merged.opset_import.extend(entry for entry in model.opset_import if entry not in merged.opset_import)
        merged.ir_version = max(merged.ir_version, model.ir_version)
        feeds |= {prefix + name: feed for name, feed in sample.feeds.items()}
    return BuiltSample("", merged.SerializeToString(), feeds)
