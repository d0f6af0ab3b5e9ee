"""Finds out what a runtime and device support, by running one-operator models in a child process."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from statistics import median_high

from onnx import TensorProto

from onnxgraft.catalogue.targets import Target
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPE_NAMES
from onnxgraft.ops.opsets import NEWEST_OPSET, OLDEST_OPSET, get_schema
from onnxgraft.probing.form_probe import probe_forms
from onnxgraft.probing.runner import ProbeStatus, SampleRunner
from onnxgraft.probing.samples import Sample, load_samples, parse_sample
from onnxgraft.runtimes import (
    Backend,
    RunError,
    RuntimeInfo,
    Worker,
)
from onnxgraft.runtimes.base import UnavailableError, get_registered_kernels, make_start_error, read_start_log

PROBE_TIMEOUT_SECONDS = 60  # for one model

_MAX_SAMPLE_COUNT = 4  # for each operator and type
_MAX_PROBED_RANK = 9
_MIN_SUPPORTED_FRACTION = 0.9  # of the operators must run at the opset to which models are raised
_ALL_DTYPES = frozenset(DTYPE_NAMES)
_COMMON_DTYPES = (TensorProto.FLOAT, TensorProto.INT32)
_DTYPE_BY_PRECISION = {"f16": "float16", "bf16": "bfloat16"}
_RANK_PROBES = {
    "Add": "Add(x, x)",
    "Transpose": "Transpose(x)",
    "MatMul": "MatMul(x, x)",
    "Softmax": "Softmax(x)",
    "Sqrt": "Sqrt(x)",
    "Tanh": "Tanh(x)",
    "LayerNormalization": "LayerNormalization(x, g)",
}
_OUTPUT_DTYPE_PROBES = {
    "Cast": [f"({name}[2] x) => (float y) {{{{ y = Cast<to={{dtype}}>(x) }}}}" for name in ("float", "int32")],
    "ConstantOfShape": ["(int64[1] x) => (float y) {{ y = ConstantOfShape<value={name}[1] {{1}}>(x) }}"],
}


def get_runtime_info(worker: Worker, backend: Backend) -> RuntimeInfo:
    """Return the runtime, device and precision that `backend` uses. Raises UnavailableError or StartError."""
    built = parse_sample("Relu", "(float[2] x) => (float y) { y = Relu(x) }", 13).build()
    assert built
    try:
        with worker.open(backend, built.model, optimize=True) as session:
            if session.list_fallbacks():  # a provider whose driver fails may start, but accept no node
                raise make_start_error(backend, worker.call(read_start_log, backend, built.model))
            session.run(built.feeds)
            return session.info
    except UnavailableError:
        raise
    except RunError as error:
        raise make_start_error(backend, str(error)) from None


class Prober:
    def __init__(self, worker: Worker, backend: Backend, report_progress: Callable[[str], None]) -> None:
        self.worker, self.backend, self.report_progress = worker, backend, report_progress
        self.info = get_runtime_info(worker, backend)
        self.runner = SampleRunner(worker, backend)

    def build_profile(self, base: Target, only: Collection[str] = ()) -> Target:
        """Return `base` with the probed facts. If `only` lists operators, keep the entries of all others."""
        for op in (op for op in only if op not in load_samples()):
            raise InputError(f"there is no probe for the operator '{op}'{format_suggestion(op, load_samples())}")
        newest_opset = next(
            (
                version
                for version in range(NEWEST_OPSET, OLDEST_OPSET, -1)
                if self._can_run("Relu", "[2]", "Relu(x)", version)
            ),
            OLDEST_OPSET,
        )
        registered = self.worker.call(get_registered_kernels, self.backend)
        operators = (
            dict(base.operators or {})
            if only
            else {op: registered[op] for op in registered.keys() - load_samples().keys()}
        )
        opset_bounds = base.first_opsets, base.last_opsets
        first_opsets, last_opsets = (
            {op: version for op, version in bounds.items() if only and op not in only} for bounds in opset_bounds
        )
        forms = {op: op_forms for op, op_forms in base.unsupported_forms.items() if only and op not in only}
        ranks = {op: rank for op, rank in base.ranks.items() if only and op not in only}
        preferred_opset = min(newest_opset, base.opset or newest_opset)
        supported: dict[str, frozenset[int]] = {}
        for op in only or load_samples():
            self.report_progress(f"probing {op}")
            operators.pop(op, None)
            if dtypes := self._probe_dtypes(op, preferred_opset, registered.get(op, frozenset()), base.cpu_fallback):
                operators[op] = supported[op] = dtypes
        if base.cpu_fallback:
            self._prefetch_opsets(supported, newest_opset)
        for op, dtypes in supported.items():
            self.report_progress(f"probing the forms of {op}")
            self._record_opsets(op, dtypes, newest_opset, first_opsets, last_opsets)
            if base.cpu_fallback:
                first_opset = first_opsets.get(op, min(_list_schema_versions(op, newest_opset), default=0))
                opset = max(first_opset, min(preferred_opset, last_opsets.get(op, preferred_opset)))
                forms[op], op_rank = probe_forms(op, dtypes, opset, self.runner)
                ranks |= {op: op_rank} if op_rank else {}
        common_ranks = self._probe_ranks(operators)
        max_rank = median_high(common_ranks.values() or [_MAX_PROBED_RANK])
        ranks |= common_ranks
        provenance = f"probed on {self.info}"
        sources = dict.fromkeys(("operators", "newest_opset", "last_opsets", "ranks", "dynamic_shapes"), provenance)
        if base.cpu_fallback:
            sources["unsupported_forms"] = f"induced from mutated samples, {provenance}"
        if only:
            sources["operators"] = (
                f"{', '.join(only)}: {provenance}; others: {base.sources.get('operators', 'inherited')}"
            )
        elif registered:
            sources["operators"] += "; operators without a probe are those of its kernel registry"
        return replace(
            base.drop_kernel_history(only or {*operators, *load_samples(), *(base.operators or ())}),
            version=self.info.get_version(base.runtime) or base.version,
            evidence=base.evidence if only else "probed",
            opset=base.opset and _choose_max_opset(min(base.opset, newest_opset), last_opsets, len(operators)),
            newest_opset=newest_opset,
            dynamic_shapes=self._can_run("Relu", "[N]", "Relu(x)"),
            precision=_DTYPE_BY_PRECISION.get(self.info.precision, base.precision)
            if self.backend.device != "CPU"
            else "",
            operators=dict(sorted(operators.items())),
            results={op: self._probe_output_dtypes(op) for op in _OUTPUT_DTYPE_PROBES if op in operators},
            first_opsets=first_opsets,
            last_opsets=last_opsets,
            ranks={op: rank for op, rank in sorted(ranks.items()) if rank != max_rank},
            unsupported_forms={op: op_forms for op, op_forms in sorted(forms.items()) if op_forms},
            limits=base.limits | ({"rank": max_rank} if max_rank < _MAX_PROBED_RANK else {}),
            sources=base.sources | sources,
        )

    def _run_sample(self, sample: Sample, opset: int | None = None) -> ProbeStatus:
        built = sample.build(opset)
        return self.runner.get_status(built) if built else ProbeStatus.UNTESTED

    def _can_run(self, op: str, shape: str, call: str, opset: int = 17) -> bool:
        graph = f"(float{shape} x) => (float y) <float[2] g = {{1, 1}}> {{ y = {call} }}"
        return self._run_sample(parse_sample(op, graph, opset)) is ProbeStatus.SUPPORTED

    def _prefetch_samples(self, cases: Iterable[tuple[str, int]], opset: int | None) -> None:
        """Run the first sample of each operator and dtype in `cases` at `opset`, in one batch."""
        samples = (_sort_samples(op, dtype)[0].with_dtype(dtype).build(opset) for op, dtype in cases if dtype)
        self.runner.prefetch_statuses(list(filter(None, samples)))

    def _prefetch_opsets(self, operators: dict[str, frozenset[int]], newest_opset: int) -> None:
        """Run the models that `_record_opsets` starts with, in one batch for each opset."""
        versions = {op: _list_schema_versions(op, newest_opset) for op in operators}
        for opset in range(OLDEST_OPSET, newest_opset + 1):
            ops = (op for op in operators if versions[op] and opset in (*versions[op], newest_opset))
            self._prefetch_samples(((op, _choose_dtype(op, operators[op])) for op in ops), opset)

    def _probe_dtype(self, op: str, dtype: int, opset: int | None) -> ProbeStatus:
        """Return the best status of a few samples of `op` at `dtype` and `opset`."""
        best_status, attempt_count = ProbeStatus.UNTESTED, 0
        for sample in _sort_samples(op, dtype):
            status = self._run_sample(sample.with_dtype(dtype), opset)
            best_status, attempt_count = (
                min(best_status, status, key=lambda candidate: candidate.value),
                attempt_count + (status is not ProbeStatus.UNTESTED),
            )
            if best_status is ProbeStatus.SUPPORTED or attempt_count == (
                _MAX_SAMPLE_COUNT if sample.dtype == dtype else 2
            ):
                break
        return best_status

    def _probe_dtypes(self, op: str, max_opset: int, registered: frozenset[int], has_fallback: bool) -> frozenset[int]:
        """Return the dtypes that `op` supports, trying the opsets nearest to `max_opset` first, lower before higher.

        A dtype in `registered`, from the kernel registry, counts unless a probe shows it to be unsupported. With
        `has_fallback`, where each model may start the device's compiler, the common dtypes are tried first.
        """
        supported, untested = set[int](), load_samples()[op][0].get_allowed_dtypes()
        opsets = (
            {*versions, max_opset}
            if (versions := _list_schema_versions(op, NEWEST_OPSET)) and versions[0] <= max_opset
            else versions
        )
        for opset in sorted(opsets, key=lambda version: (version > max_opset, abs(version - max_opset))) or [0]:
            if has_fallback:
                common = (dtype for dtype in untested if dtype in (load_samples()[op][0].dtype, *_COMMON_DTYPES))
                screening = (self._probe_dtype(op, dtype, opset or None) for dtype in common)
                if not (supported or registered or ProbeStatus.SUPPORTED in screening):
                    continue
                self._prefetch_samples(((op, dtype) for dtype in untested), opset or None)
            statuses = {dtype: self._probe_dtype(op, dtype, opset or None) for dtype in untested}
            supported |= {dtype for dtype, status in statuses.items() if status is ProbeStatus.SUPPORTED}
            if supported:
                supported |= {dtype for dtype in registered if statuses.get(dtype) is ProbeStatus.FAILED}
                untested = [dtype for dtype in untested if statuses[dtype] is ProbeStatus.UNTESTED]
        return (
            _ALL_DTYPES
            if 0 in supported
            else frozenset(supported | registered.intersection(untested) if supported else ())
        )

    def _record_opsets(
        self,
        op: str,
        dtypes: frozenset[int],
        newest_opset: int,
        first_opsets: dict[str, int],
        last_opsets: dict[str, int],
    ) -> None:
        dtype = _choose_dtype(op, dtypes)
        statuses = {
            version: self._probe_dtype(op, dtype, version) for version in _list_schema_versions(op, newest_opset)
        }
        # A runtime that expands an operator by its definition may have that for some opsets only.
        for opset in range(newest_opset, max(statuses, default=newest_opset), -1):
            statuses[opset] = self._probe_dtype(op, dtype, opset)
            if statuses[opset] is not ProbeStatus.UNSUPPORTED or ProbeStatus.SUPPORTED not in statuses.values():
                break
        if supported_opsets := [opset for opset, status in statuses.items() if status is ProbeStatus.SUPPORTED]:
            unsupported_opsets = [opset for opset, status in statuses.items() if status is ProbeStatus.UNSUPPORTED]
            if any(opset < min(supported_opsets) for opset in unsupported_opsets):
                first_opsets[op] = min(supported_opsets)
            if later_opsets := [opset for opset in unsupported_opsets if opset > max(supported_opsets)]:
                last_opsets[op] = min(later_opsets) - 1

    def _probe_ranks(self, operators: Collection[str]) -> dict[str, int]:
        def find_max_rank(op: str) -> int:
            ranks = range(_MAX_PROBED_RANK, 1, -1)
            return next(
                (rank for rank in ranks if self._can_run(op, str([2] * rank), _RANK_PROBES[op])), _MAX_PROBED_RANK
            )

        return {op: find_max_rank(op) for op in _RANK_PROBES if op in operators}

    def _probe_output_dtypes(self, op: str) -> frozenset[int]:
        """Return the dtypes that `op` can produce. Only numeric types and bool are probed; the others are assumed."""
        basic_dtypes = {*DTYPE_CLASSES["numeric"], TensorProto.BOOL}

        def is_unsupported(dtype: int) -> bool:
            graphs = (graph.format(dtype=dtype, name=DTYPE_NAMES[dtype]) for graph in _OUTPUT_DTYPE_PROBES[op])
            return all(self._run_sample(parse_sample(op, graph, 21)) is ProbeStatus.UNSUPPORTED for graph in graphs)

        return _ALL_DTYPES - set(filter(is_unsupported, basic_dtypes))


def _choose_dtype(op: str, dtypes: frozenset[int]) -> int:
    sample_dtype = load_samples()[op][0].dtype
    return sample_dtype if sample_dtype in dtypes or not sample_dtype else min(dtypes)


def _sort_samples(op: str, dtype: int) -> list[Sample]:
    """Return the samples of `op` that can be converted to `dtype`, those that have it first."""
    samples = (sample for sample in load_samples()[op] if bool(sample.dtype) == bool(dtype))
    return sorted(samples, key=lambda sample: sample.dtype != dtype)


def _list_schema_versions(op: str, newest_opset: int) -> list[int]:
    """Return the opsets up to `newest_opset` at which the standard operator `op` changes."""
    schemas = (get_schema(op, opset) for opset in range(OLDEST_OPSET, newest_opset + 1))
    return sorted(
        {max(op_schema.since_version, OLDEST_OPSET) for op_schema in schemas if op_schema and not op_schema.deprecated}
    )


def _choose_max_opset(upper_bound: int, last_opsets: dict[str, int], operator_count: int) -> int:
    """Return the highest opset up to `upper_bound` at which enough operators still have a kernel."""
    candidates = (
        version
        for version in range(upper_bound, OLDEST_OPSET, -1)
        if sum(last_opset < version for last_opset in last_opsets.values())
        <= (1 - _MIN_SUPPORTED_FRACTION) * operator_count
    )
    return next(candidates, OLDEST_OPSET)
