"""Optimise the corpus for a target, and try the results.

    python -m benchmarks.targets openvino DIRECTORY    equal results, and speed by the median of interleaved runs
    python -m benchmarks.targets webgpu DIRECTORY      equal results, and CPU fallbacks as predicted and as placed
    python -m benchmarks.targets wasm DIRECTORY        equal results and speed under Node.js, with onnxruntime-web

WebGPU gets inputs truncated to a batch of one and short sequences, since a software adapter is slow. WebAssembly gets
a batch of one and at most 64 tokens.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import numpy as np

import onnxgraft
from benchmarks import corpus
from onnxgraft.equivalence.interface import get_input_specs
from onnxgraft.equivalence.verify import verify_files
from onnxgraft.model.io.read import read_model
from onnxgraft.performance.timing import is_significant_speedup, time_interleaved
from onnxgraft.runtimes import Backend, RunError, Worker, open_session

OPENVINO, WEBGPU = Backend("openvino"), Backend(device="WebGpu")
WASM, MAX_WASM_TOKEN_COUNT = Backend("onnxruntime-web", "WASM"), 64
MAX_SEQUENCE_LENGTH = 40  # past 32, where WebGPU changes kernels


def compare_outputs(original, result, backend, feeds):
    verification = verify_files(original, result, backend=backend, inputs=feeds)
    if verification.status == "verified":
        return f"equal ({verification.max_absolute:.0e})"
    label = "the original fails too" if verification.status == "unverified" else "DIFFERENT"
    return f"{label}: {verification.reason[:200]}"


def measure_speedup(original, result, feeds, rounds, threads, default_precision):
    """Above 1, the result is faster. With one of `threads`, CPU time is measured, which excludes other processes."""
    clock = time.process_time if threads == 1 else time.perf_counter
    pair = [open_session(OPENVINO, path, default_precision, threads) for path in (original, result)]

    def time_run(session):
        start = clock()
        session.run(feeds)
        return clock() - start

    for session in pair * 2:
        session.run(feeds)
    ratios = []
    for index in range(rounds):
        durations = {session: time_run(session) for session in (pair if index % 2 else pair[::-1])}
        ratios.append(durations[pair[0]] / durations[pair[1]])
    return f"{median(ratios):.2f}x ({pair[0].info.precision})"


def benchmark_openvino(original, result, feeds, options):
    optimized = onnxgraft.optimize(original, result, target="openvino-cpu", disable=options.disable, verify=False)
    yield f"{optimized.before.total()} -> {optimized.after.total()}"
    yield "" if options.no_compare else compare_outputs(original, result, OPENVINO, feeds)
    for default_precision in (False, True):
        try:
            yield measure_speedup(original, result, feeds, options.rounds, options.threads, default_precision)
        except RunError:
            yield "does not run"


def count_predicted_fallbacks(analysis, key):
    unsupported = (finding for finding in analysis.findings if finding.validator == "unsupported-operator")
    return Counter(location.op for finding in unsupported for location in getattr(finding, key))


def compare_fallbacks(expected, model):
    try:
        with Worker() as worker, worker.open(WEBGPU, model) as session:
            fallbacks = session.list_fallbacks()
    except RunError as error:
        return f"{expected.total()} / does not load: {str(error)[:100]}"
    node_names = {node.proto.name for node in read_model(model).iter_nodes()}
    placed = Counter(op for op, name in fallbacks if name in node_names)
    mismatches = [f"{op} {expected[op]}/{placed[op]}" for op in sorted(expected | placed) if expected[op] != placed[op]]
    if added := len(fallbacks) - placed.total():
        mismatches.append(f"and {added} that the runtime adds")
    return f"{expected.total()} / {placed.total()}" + (f" ({', '.join(mismatches)})" if mismatches else "")


def truncate_inputs(model, feeds):
    truncated = {}
    for spec in get_input_specs(read_model(model)):
        ends = [
            size if type(size) is int else MAX_SEQUENCE_LENGTH if axis else 1 for axis, size in enumerate(spec.shape)
        ]
        truncated[spec.name] = np.ascontiguousarray(feeds[spec.name][tuple(map(slice, ends))])
    return truncated


def benchmark_webgpu(original, result, feeds, options):
    original_analysis = onnxgraft.analyze(original, target="ort-webgpu", only="remove-dead-code")
    optimized = onnxgraft.optimize(original, result, target="ort-webgpu", disable=options.disable, verify=False)
    yield compare_fallbacks(count_predicted_fallbacks(original_analysis, "found"), original)
    yield compare_fallbacks(count_predicted_fallbacks(optimized, "remaining"), result)
    yield "" if options.no_compare else compare_outputs(original, result, WEBGPU, truncate_inputs(original, feeds))


def benchmark_wasm(original, result, feeds, options):
    feeds = {
        name: feed[:1, :MAX_WASM_TOKEN_COUNT] if feed.dtype.kind == "i" else feed[:1]
        for name, feed in feeds.items()
        if feed.ndim > 1
    } | {name: feed for name, feed in feeds.items() if feed.ndim < 2}
    optimized = onnxgraft.optimize(original, result, target="ort-wasm", disable=options.disable, verify=False)
    yield f"{optimized.before.total()} -> {optimized.after.total()}"
    yield "" if options.no_compare else compare_outputs(original, result, WASM, feeds)
    with Worker() as worker:
        sessions = [worker.open(WASM, path, optimize=True) for path in (original, result)]
        before, after = time_interleaved(sessions, [feeds] * 2, range(options.rounds, options.rounds + 1), 0)
    ratios = [old / new for old, new in zip(before, after, strict=True)]
    yield f"{median(before) * 1e3:.0f} -> {median(after) * 1e3:.0f}"
    yield f"{median(ratios):.2f}x" + " SLOWER" * is_significant_speedup([1 / ratio for ratio in ratios])


RUNTIMES = {
    "openvino": (benchmark_openvino, ["nodes", "results", "speed in float32", "speed at the default precision"]),
    "webgpu": (benchmark_webgpu, ["fallbacks before: predicted / placed", "after: predicted / placed", "results"]),
    "wasm": (benchmark_wasm, ["nodes", "results", "CPU milliseconds", "speed"]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runtime", choices=RUNTIMES)
    corpus.add_arguments(parser)
    parser.add_argument("--rounds", type=int, default=21, help="runs of each model, for each speed")
    parser.add_argument("--threads", type=int, default=0, help="OpenVINO's, instead of all")
    parser.add_argument("--disable", nargs="+", default=[], metavar="FLAG")
    parser.add_argument("--no-compare", action="store_true", help="do not compare the results")
    options = parser.parse_args()
    corpus.build_corpus(options.directory, names := corpus.select_models(options))
    measure, columns = RUNTIMES[options.runtime]
    print(f"| model | {' | '.join(columns)} |\n{'| --- ' * (len(columns) + 1)}|")
    for name in names:
        original, feeds = options.directory / f"{name}.onnx", dict(np.load(options.directory / f"{name}.npz"))
        with tempfile.TemporaryDirectory() as directory:
            cells = measure(original, Path(directory, "result.onnx"), feeds, options)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
