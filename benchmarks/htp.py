"""Placement and accuracy on Qualcomm's HTP, before and after `optimize --target qnn-npu`.

    python -m benchmarks.htp DIRECTORY                 the corpus
    python -m benchmarks.htp DIRECTORY --names detr-eager-ts --placement-only
    python -m benchmarks.htp DIRECTORY --names minilm-eager-ts --max-error 0.05
    python -m benchmarks.htp DIRECTORY --decoders --names smollm2-sdpa-builder --dim kv_cache_dim 64

Both models get the same static shapes, which are small because the emulator is slow. The error is the relative L2 error
against the original on the CPU. The originals' measurements are cached in DIRECTORY/htp.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import onnxgraft
from benchmarks import corpus
from benchmarks.harness.process import ROOT
from onnxgraft.engine import make_inputs_static
from onnxgraft.equivalence.generation import Generation
from onnxgraft.equivalence.metrics import ErrorSums
from onnxgraft.model.io.read import read_model
from onnxgraft.precision.measurement.instrumentation import open_model
from onnxgraft.runtimes import ORT_CPU, RunError, Worker

TARGET = "qnn-npu"
PADDING_LENGTH = 3
SEQUENCE_LENGTH = 16
MAX_DIMS = {"pixel_values": (1, 3, 112, 112), "input_values": (1, 4000), "input_features": (1, 80, 3000)}


def load_small_inputs(model, sample_path):
    """Crop the model's sample to a batch of one and a short sequence or small image, with some padding."""
    declared = {info.name: info.type.tensor_type.shape.dim for info in model.graph.input}
    feeds = {}
    for name, feed in np.load(sample_path).items():
        max_dims = MAX_DIMS.get(name, (1, SEQUENCE_LENGTH, *feed.shape[2:]))
        ends = [dim.dim_value or max_dim for dim, max_dim in zip(declared[name], max_dims, strict=False)]
        feeds[name] = np.ascontiguousarray(feed[tuple(map(slice, ends))])
    if "attention_mask" in feeds:
        feeds["attention_mask"][:, -PADDING_LENGTH:] = 0
    if "input_lengths" in feeds:
        feeds["input_lengths"][:] = SEQUENCE_LENGTH
    return feeds


def generate_step_inputs(source, dims):
    """Return the inputs with which the decoder at `source` generates one token after a short prompt."""
    samples = source.parent.with_name(source.parent.name.split("-")[0]) / "evaluation"
    tokens = np.load(min(samples.iterdir()))["input_ids"][:, :SEQUENCE_LENGTH]
    make_inputs_static(model := read_model(source), dims, {})
    generation = Generation.from_model(model)
    with Worker() as worker, open_model(worker, ORT_CPU, source) as session:
        *_, (input_set, _) = generation.iter_steps(generation.load_prompt({"input_ids": tokens}, {}, 1), session.run)
    return input_set.feeds


def write_static_model(source, path, dims):
    """Write `source` with the shapes of its small inputs, and return those inputs."""
    model = onnx.load(source)
    sample_path, values = source.with_suffix(".npz"), {}
    feeds = load_small_inputs(model, sample_path) if sample_path.exists() else generate_step_inputs(source, dims)
    for info in (info for info in model.graph.input if info.name in feeds):
        for dim, length in zip(info.type.tensor_type.shape.dim, feeds[info.name].shape, strict=True):
            values[dim.dim_param], dim.dim_value = length, length
    for info in (*model.graph.value_info, *model.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param and dim.dim_param in values:
                dim.dim_value = values[dim.dim_param]
    onnx.save(model, path)
    return feeds


def measure_on_device(path, original, batches, options):
    """Return the partitions of the model at `path`, its CPU nodes and its error, or why it does not run."""
    backend = onnxgraft.load_rules().get_target(TARGET).get_backend()
    measurement = {}
    try:
        with Worker(options.timeout) as worker:
            with worker.open(backend, path, optimize=True) as session:
                measurement["partitions"] = sum(partition.is_on_device for partition in session.list_partitions())
                measurement["cpu_nodes"] = Counter(op for op, _ in session.list_fallbacks())
                if options.placement_only:
                    return measurement
                actual = [session.run(feeds) for feeds in batches]
            with worker.open(ORT_CPU, original) as session:
                all_sums = [ErrorSums() for _ in actual[0]]
                for feeds, outputs in zip(batches, actual, strict=True):
                    for sums, before, after in zip(all_sums, session.run(feeds), outputs, strict=True):
                        sums.add(before, after)
                measurement["error"] = max(sums.relative_l2 for sums in all_sums)
    except RunError as error:
        measurement["failure"] = str(error)[:200]
    return measurement


def format_measurement(measurement):
    cpu_nodes = ", ".join(f"{count} {op}" for op, count in Counter(measurement.get("cpu_nodes")).most_common(6))
    error = f"{measurement['error']:.3g}" if "error" in measurement else measurement.get("failure", "")
    return f"{measurement.get('partitions', '')} | {cpu_nodes or 'none'} | {error}"


def benchmark_model(name, directory, options):
    original, result = directory / "original.onnx", directory / "result.onnx"
    source = options.directory / (f"{name}/model.onnx" if options.decoders else f"{name}.onnx")
    feeds = write_static_model(source, original, {dim_name: int(dim) for dim_name, dim in options.dim})
    cache = options.directory / "htp" / f"{name}{'.placement' * options.placement_only}.json"
    if not cache.exists():
        cache.parent.mkdir(exist_ok=True)
        cache.write_text(json.dumps(measure_on_device(original, original, [feeds], options)))
    yield format_measurement(json.loads(cache.read_text()))
    if not options.original_only:
        inputs = None if options.generated_inputs else feeds
        onnxgraft.optimize(original, result, target=TARGET, inputs=inputs, verify=False)
        yield format_measurement(measure_on_device(result, original, [feeds], options))


def benchmark_quantization(name, directory, options):
    """Quantise with the calibration samples, and measure the result on the device with the evaluation samples."""
    source, result = options.directory / f"{name}.onnx", directory / "result.onnx"
    if not source.with_suffix(".evaluation").exists():
        subprocess.run([sys.executable, "-m", "benchmarks.harness.samples", source.resolve()], check=True, cwd=ROOT)
    calibration, evaluation = (
        [crop_sample(path, options.length) for path in sorted(source.with_suffix(suffix).iterdir())]
        for suffix in (".calibration", ".evaluation")
    )
    shapes = {name: feed.shape for name, feed in calibration[0].items()}
    optimized = onnxgraft.optimize(
        source, result, target=TARGET, shapes=shapes, inputs=calibration, max_error=options.max_error,
        device_timeout=options.timeout, verify=False,
    )  # fmt: skip
    report = optimized.precision
    yield f"{report.recipes} of {len(report.sites)} sites, {report.bytes_after / 1e6:.0f} MB"
    yield f"{report.error:.3g} on {report.held_out_count} batches, with {report.backend} {report.note}"
    yield format_measurement(measure_on_device(result, source, evaluation, options))


def crop_sample(path, length):
    """Keep the last `length` tokens before and in the padding of the sample's padded row."""
    end = int(np.load(path)["attention_mask"][-1].sum()) + PADDING_LENGTH
    return {name: feed[-1:, max(end - length, 0) : end] for name, feed in np.load(path).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    corpus.add_arguments(parser)
    parser.add_argument("--names", nargs="+", help="these models, instead of the corpus")
    parser.add_argument("--decoders", action="store_true", help="the names are those of benchmarks.decoder_exports")
    parser.add_argument("--dim", nargs=2, action="append", default=[], help="a decoder's dimension, and its value")
    parser.add_argument("--placement-only", action="store_true", help="compile the models, but do not run them")
    parser.add_argument("--original-only", action="store_true", help="do not optimise")
    parser.add_argument("--generated-inputs", action="store_true", help="do not give the sample to optimize")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one load or run")
    parser.add_argument("--max-error", type=float, help="quantise these text models instead, within this error")
    parser.add_argument("--length", type=int, default=32, help="tokens in each sample for --max-error")
    options = parser.parse_args()
    names = options.names or corpus.select_models(options)
    if not options.decoders:
        corpus.build_corpus(options.directory, names)
    measure, columns = benchmark_model, ["partitions", "CPU nodes", "error"] * 2
    if options.max_error is not None:
        measure, columns = benchmark_quantization, ["recipes", "held-out error", *columns[:3]]
    print(f"| model | {' | '.join(columns)} | seconds |\n{'| --- ' * (len(columns) + 2)}|")
    for name in names:
        start_time = time.monotonic()
        with tempfile.TemporaryDirectory() as directory:
            cells = " | ".join(measure(name, Path(directory), options))
        print(f"| {name} | {cells} | {time.monotonic() - start_time:.0f} |", flush=True)


if __name__ == "__main__":
    main()
