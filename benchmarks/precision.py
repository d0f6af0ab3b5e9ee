"""Measure speed against error for `--max-error` and for other quantisers.

    python -m benchmarks.precision DIRECTORY [--plot docs/precision.svg]

Each tool calibrates on one split of real samples, and its error is measured on the other. Results are kept in
DIRECTORY/precision, and only missing ones are made again; all of a model's results are then timed in one run.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import onnxgraft
from benchmarks.corpus import build_corpus
from benchmarks.harness.plot import draw_precision_curves
from benchmarks.harness.process import ROOT, measure_process
from benchmarks.harness.report import format_table
from onnxgraft.equivalence.metrics import ErrorSums
from onnxgraft.runtimes import ORT_CPU, RunError, open_session

MODELS = [
    "minilm-eager-ts",
    "t5enc-eager-ts",
    "dinov2-sdpa-ts",
    "distilgpt2-eager-ts",
    "smollm2-sdpa-ts",
    "resnet50-eager-ts",
]
CLASSIFIER = "resnet18-eager-ts"  # for top-1 agreement; it is not in the means
BUDGETS = (0.01, 0.02, 0.05, 0.1)
PEERS = ("quantize_dynamic", "quantize_static", "MatMulNBits", "NNCF", "onnxsim")
HEADLINE_BUDGET, HEADLINE_LIMIT = 0.05, 0.06  # on the calibration split; on the evaluation split
TASK_BATCH_SIZE = 16


def build_arguments(tool, model, output):
    samples = model.with_suffix(".calibration")
    if tool in PEERS:
        return ["-m", "benchmarks.harness.quantizers", tool, model, output, samples]
    options = [] if tool == "lossless" else ["--max-error", tool, "--inputs", samples]
    return ["-m", "onnxgraft", "optimize", model, "-o", output, "--target", "ort-cpu", *options]


def make_result(tool, model):
    """Return the record of `tool` on `model`, with the `path` of its result."""
    output = model.parent / "precision" / f"{model.stem}.{tool}.onnx"
    output.parent.mkdir(exist_ok=True)
    if not (record_path := output.with_suffix(".json")).exists():
        record = measure_process(build_arguments(tool, model, output), output.parent / "bytecode")
        record_path.write_text(json.dumps(record))
        print(model.stem, tool, f"{record['seconds']:.0f} s", record["failure"], file=sys.stderr)
    return json.loads(record_path.read_text()) | {"path": str(output)}


def predict_classes(logits, _inputs):
    return logits.argmax(-1)


def predict_neighbours(states, inputs):
    """Return for each text the index of the nearest other one, by the cosine of their mean states."""
    vectors = (states * inputs["attention_mask"][..., None]).sum(1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors @ vectors.T - 2 * np.eye(len(vectors))).argmax(1)


TASKS = {CLASSIFIER: predict_classes, "minilm-eager-ts": predict_neighbours}


def run_task(session, model):
    inputs = dict(np.load(model.with_suffix(".task.npz")))
    starts = range(0, len(next(iter(inputs.values()))), TASK_BATCH_SIZE)
    batches = ({name: array[start : start + TASK_BATCH_SIZE] for name, array in inputs.items()} for start in starts)
    return TASKS[model.stem](np.concatenate([session.run(batch)[0] for batch in batches]), inputs)


def add_errors(model, records):
    """Add `error`, and `agreement` if `model` has a task. Both are stored, as they do not depend on timing."""
    batches = [dict(np.load(path)) for path in sorted(model.with_suffix(".evaluation").glob("*.npz"))]
    if not (pending := [record for record in records.values() if not record["failure"] and "error" not in record]):
        return
    original = open_session(ORT_CPU, model, optimize=True)
    expected = [original.run(batch)[0] for batch in batches]
    answers = run_task(original, model) if model.stem in TASKS else None
    for record in pending:
        try:
            session, sums = open_session(ORT_CPU, record["path"], optimize=True), ErrorSums()
            for batch, output in zip(batches, expected, strict=True):
                sums.add(output, session.run(batch)[0], counts_rows=False)
            record["error"] = sums.relative_l2
            if answers is not None:
                record["agreement"] = float(np.mean(run_task(session, model) == answers))
        except RunError as error:
            record["failure"] = str(error)[:300]
        Path(record["path"]).with_suffix(".json").write_text(json.dumps(record))


def add_speedups(model, records):
    running = [record for record in records.values() if not record["failure"]]
    paths, sample = [record["path"] for record in running], model.with_suffix(".evaluation") / "00.npz"
    benchmark = onnxgraft.bench(model, *paths, target="ort-cpu", inputs=sample, seconds=10)
    for record, entry in zip(running, benchmark.models[1:], strict=True):
        record["speedup"] = entry.speedup.median


def find_best_peer(records):
    """Return the best speed-up of a peer within the headline error, or 1 for the original."""
    return max([1, *(records[peer]["speedup"] for peer in PEERS if records[peer].get("error", 1) <= HEADLINE_LIMIT)])


def format_results(results):
    def format_cell(record):
        return "fails" if record["failure"] else f"{record['speedup']:.2f}x, {record['error']:.3f}"

    def format_agreement(record):
        return "fails" if record["failure"] else f"{record['agreement']:.1%}"

    tools = list(next(iter(results.values())))
    rows = [[tool, *(format_cell(records[tool]) for records in results.values())] for tool in tools]
    headline = {name: records[str(HEADLINE_BUDGET)] for name, records in results.items()}
    searches = [f"{record['seconds']:.0f} s, {record['megabytes']:.0f} MB" for record in headline.values()]
    rows.append(["search", *searches])
    parts = [format_table(["tool", *results], rows)]
    if tasks := [name for name in results if name in TASKS]:
        rows = [[tool, *(format_agreement(results[name][tool]) for name in tasks)] for tool in tools]
        parts.append(format_table(["agreement", *tasks], rows))
    if names := [name for name in results if name in MODELS]:
        ours = geometric_mean(headline[name]["speedup"] for name in names)
        peers = geometric_mean(find_best_peer(results[name]) for name in names)
        parts.append(f"at {HEADLINE_BUDGET}: {ours:.2f}x the original, and {ours / peers:.2f}x the best peer")
    return "\n\n".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="where the models are, or are to be built")
    parser.add_argument("--models", nargs="+", default=[*MODELS, CLASSIFIER], metavar="NAME")
    parser.add_argument("--plot", type=Path, help="an image file for the curves")
    options = parser.parse_args()
    build_corpus(options.directory, options.models)
    results = {}
    for name in options.models:
        model = options.directory.resolve() / f"{name}.onnx"
        if not model.with_suffix(".task.npz" if name in TASKS else ".evaluation").exists():
            command = [sys.executable, "-m", "benchmarks.harness.samples", model, *["task"] * (name in TASKS)]
            subprocess.run(command, check=True, cwd=ROOT)
        results[name] = {tool: make_result(tool, model) for tool in ("lossless", *map(str, BUDGETS), *PEERS)}
        add_errors(model, results[name])
        add_speedups(model, results[name])
        (model.parent / "precision" / "results.json").write_text(json.dumps(results))
    print(format_results(results))
    if options.plot:
        draw_precision_curves({name: results[name] for name in results if name in MODELS}, BUDGETS, options.plot)


if __name__ == "__main__":
    main()
