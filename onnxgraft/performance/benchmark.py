"""Measures the latency, load time and peak memory of models on one backend, and compares them with the first."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from statistics import median, quantiles
from typing import Any, Literal, NamedTuple

from onnxgraft.catalogue.targets import Target
from onnxgraft.equivalence.inputs.generator import InputSet
from onnxgraft.equivalence.inputs.user_inputs import Batch
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model
from onnxgraft.model.io.temporary import open_as_binary_file
from onnxgraft.performance.node_times import NodeProfile, build_node_profile
from onnxgraft.performance.timing import MIN_SPEEDUP, choose_inputs, is_significant_speedup, time_interleaved
from onnxgraft.runtimes import ORT_CPU, Backend, RunError, Worker, WorkerSession
from onnxgraft.runtimes.base import import_runtime, profile_nodes
from onnxgraft.runtimes.memory import get_peak_memory

DEFAULT_SECONDS = 3.0
_REPLICATE_COUNT = 3  # fresh processes for each model, since two sessions of one model can differ by a few percent
_ROUND_COUNTS = range(4, 1001)  # for each replicate
_PROFILED_RUN_COUNTS = 3, 50  # the least and the most
_PROFILE_SECONDS = 1

Verdict = Literal["faster", "slower", "no difference"]


class BenchmarkInput(NamedTuple):
    name: str
    model: Model
    dims: Mapping[str, int]  # values for its symbolic dimensions


@dataclass(frozen=True)
class Quartiles:
    lower: float
    median: float
    upper: float


@dataclass(frozen=True)
class ModelTiming:
    model: str
    inputs: dict[str, list[int]]  # the shape of each
    latency_ms: Quartiles  # over the rounds
    load_ms: float
    peak_memory_bytes: int | None  # of the host, above that of the idle runtime; None where the system does not tell
    speedup: Quartiles | None  # the first model's latency divided by this one's, over the rounds
    verdict: Verdict | None  # None for the first model
    profile: NodeProfile | None


@dataclass(frozen=True)
class Benchmark:
    backend: str  # the runtime, device and precision really used
    threads: int  # 0 for the runtime's default
    rounds: int
    models: list[ModelTiming]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass
class _Samples:
    """The measurements of one model, with an entry for each replicate."""

    subject: BenchmarkInput
    path: Path
    input_set: InputSet | None = None
    round_seconds: list[list[float]] = field(default_factory=list)
    load_seconds: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)

    @property
    def feeds(self) -> dict[str, Any]:
        return self.input_set.feeds if self.input_set else {}


@dataclass(frozen=True)
class Benchmarker:
    backend: Backend
    batch: Batch | None = None  # replaces the generated inputs
    threads: int = 0
    seconds: float = DEFAULT_SECONDS  # of timing for all models together; slow models exceed it
    report_progress: Callable[[str], None] = lambda step: None

    def run(self, subjects: Sequence[BenchmarkInput], should_profile: bool = False) -> Benchmark:
        """Benchmark `subjects`. Raise `InputError` if one does not run."""
        with ExitStack() as stack:
            samples = [_Samples(entry, stack.enter_context(open_as_binary_file(entry.model))) for entry in subjects]
            for index in range(_REPLICATE_COUNT):
                self.report_progress(f"timing ({index + 1} of {_REPLICATE_COUNT})")
                runtime = self._run_replicate(samples, index)
            timings = [self._summarize(entry, samples[0], should_profile) for entry in samples]
        return Benchmark(runtime, self.threads, sum(map(len, samples[0].round_seconds)), timings)

    def _run_replicate(self, samples: list[_Samples], replicate_index: int) -> str:
        """Time each model in a fresh process, add to `samples`, and return the description of the runtime."""
        first_index = replicate_index % len(samples)  # the order of loading rotates too
        samples = samples[first_index:] + samples[:first_index]
        with ExitStack() as stack:
            workers = [stack.enter_context(Worker()).start() for _ in samples]
            with self._name_failure(samples):
                for worker in workers:
                    worker.call(import_runtime, self.backend)
            sessions = [self._open(entry, worker, samples[0]) for entry, worker in zip(samples, workers, strict=True)]
            deadline = time.monotonic() + self.seconds / _REPLICATE_COUNT
            with self._name_failure(samples):
                seconds = time_interleaved(sessions, [entry.feeds for entry in samples], _ROUND_COUNTS, deadline)
        for entry, round_seconds in zip(samples, seconds, strict=True):
            entry.round_seconds.append(round_seconds)
        return str(sessions[0].info)

    def _open(self, samples: _Samples, worker: Worker, first: _Samples) -> WorkerSession:
        """Load and warm up one model. Its symbolic dimensions take the values that they have for `first`."""
        with self._name_failure([samples]):
            idle_bytes, start_time = worker.call(get_peak_memory), time.perf_counter()
            session = worker.open(self.backend, samples.path, optimize=True, threads=self.threads)
            samples.load_seconds.append(time.perf_counter() - start_time)
            if samples.input_set is None:
                dims = {**(first.input_set.dims if first.input_set else {}), **samples.subject.dims}
                samples.input_set = choose_inputs(samples.subject.model, session, self.batch, dims)
            else:
                session.time(samples.feeds)
            session.time(samples.feeds)  # ONNX Runtime allocates its memory pattern in the second run
            if idle_bytes:
                samples.peak_bytes.append(worker.call(get_peak_memory) - idle_bytes)
        return session

    @contextmanager
    def _name_failure(self, samples: Sequence[_Samples]) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            names = ", ".join(entry.subject.name for entry in samples)
            raise InputError(f"{names}: cannot be timed on {self.backend}: {error}") from None

    def _summarize(self, samples: _Samples, first: _Samples, should_profile: bool) -> ModelTiming:
        ratios = [
            [baseline / own for baseline, own in zip(*pair, strict=True)]
            for pair in zip(first.round_seconds, samples.round_seconds, strict=True)
        ]
        latency_ms = _compute_quartiles([1000 * seconds for seconds in chain(*samples.round_seconds)])
        return ModelTiming(
            model=samples.subject.name,
            inputs={name: list(getattr(feed, "shape", ())) for name, feed in samples.feeds.items()},
            latency_ms=latency_ms,
            load_ms=1000 * median(samples.load_seconds),
            peak_memory_bytes=min(samples.peak_bytes, default=None),
            speedup=None if samples is first else _compute_quartiles([*chain(*ratios)]),
            verdict=None if samples is first else classify_ratios(ratios),
            profile=self._profile(samples, latency_ms.median / 1000) if should_profile else None,
        )

    def _profile(self, samples: _Samples, latency_seconds: float) -> NodeProfile:
        self.report_progress("profiling")
        run_count = median([*_PROFILED_RUN_COUNTS, int(_PROFILE_SECONDS / latency_seconds)])
        with Worker() as worker, self._name_failure([samples]):
            times = worker.call(profile_nodes, self.backend, str(samples.path), samples.feeds, run_count, self.threads)
        return build_node_profile(samples.subject.model, times)


def get_backend(target: Target | None) -> Backend:
    """Return the backend of `target`, or ONNX Runtime's CPU provider for one that is not specific to a runtime."""
    if target is None or not (target.backend or target.runtime):
        return ORT_CPU
    if not target.backend:
        raise InputError(f"cannot measure latency: the target {target.name} names no backend to run on")
    return target.get_backend()


def classify_ratios(ratios: Sequence[Sequence[float]]) -> Verdict:
    """Classify the speed-ups `ratios` of each replicate's rounds.

    A difference must be significant over all rounds, and reach `MIN_SPEEDUP` in every replicate.
    """

    def is_speedup(replicates: Sequence[Sequence[float]]) -> bool:
        return min(map(median, replicates)) >= MIN_SPEEDUP and is_significant_speedup([*chain(*replicates)])

    if is_speedup(ratios):
        return "faster"
    return "slower" if is_speedup([[1 / ratio for ratio in replicate] for replicate in ratios]) else "no difference"


def _compute_quartiles(values: Sequence[float]) -> Quartiles:
    return Quartiles(*quantiles(values, n=4, method="inclusive"))
