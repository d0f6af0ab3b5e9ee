"""Compare onnxgraft with its peers on the corpus.

    python -m benchmarks.compare DIRECTORY

Each run updates results.json in the work directory for the chosen models, tools and stages. It then prints tables of
all that the file holds for those models, and draws comparison.svg beside it.
"""

import argparse
import json
import os
import platform
import sys
import time
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from benchmarks import corpus
from benchmarks.harness import stages
from benchmarks.harness.peers import PEERS
from benchmarks.harness.plot import draw_comparison
from benchmarks.harness.report import format_report
from benchmarks.harness.tools import ORIGINAL, TARGETS, TOOLS, VERIFYING

VERIFICATION_FIELDS = ("verified", "reason", "error")
PACKAGES = ("onnxgraft", "onnx", "onnxruntime", "onnxsim", "onnxslim", "onnxscript")


def _list_pending_tools(records, options):
    return [tool for tool in options.tools if not (options.reuse == "outputs" and tool in PEERS and tool in records)]


def _list_tools_with_output(records, options):
    """The verifying run is only timed: it has checked its own output."""
    return [tool for tool in options.tools if tool != VERIFYING and "digest" in records.get(tool, {})]


def optimize(corpus_model, records, options):
    stages.compute_digest(corpus_model.source)  # brings it into the page cache, for the first tool as for the last
    for tool in _list_pending_tools(records, options):
        old, new = records.get(tool, {}), stages.optimize(corpus_model, tool, options.repeat)
        is_same = options.reuse and old.get("digest") == new.get("digest")
        records[tool] = new | {key: old[key] for key in VERIFICATION_FIELDS if is_same and key in old}


def verify(corpus_model, records, options):
    if tools := [
        tool
        for tool in _list_tools_with_output(records, options)
        if not (options.reuse and "verified" in records[tool])
    ]:
        for tool, fields in stages.verify(corpus_model, tools).items():
            records[tool] |= fields


def check_fixpoint(corpus_model, records, options):
    for tool in _list_tools_with_output(records, options):
        if tool in TARGETS:
            records[tool] |= stages.check_fixpoint(corpus_model, tool)


def measure_latency(corpus_model, records, options):
    tools = [tool for tool in _list_tools_with_output(records, options) if records[tool].get("verified", True)]
    for tool, fields in stages.measure_latency(corpus_model, tools, options.seconds).items():
        records[tool] |= fields


STAGES = {"optimize": optimize, "verify": verify, "fixpoint": check_fixpoint, "latency": measure_latency}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    corpus.add_arguments(parser)
    parser.add_argument("--work", type=Path, help="for outputs and results, 2.4 GB a tool (default: DIRECTORY/work)")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=list(STAGES), help="with none, only report")
    parser.add_argument(
        "--reuse",
        choices=["verdicts", "outputs"],
        help="keep the verdict on an output whose bytes are as before; with `outputs`, also do not run a peer again",
    )
    parser.add_argument("--repeat", type=int, default=1, help="run each tool this often, and take the fastest")
    parser.add_argument("--seconds", type=float, default=1.0, help="to spend on the latency of each output")
    return parser.parse_args()


def main():
    options = parse_arguments()
    names, work_directory = corpus.select_models(options), (options.work or options.directory / "work").resolve()
    corpus.build_corpus(options.directory, names)
    work_directory.mkdir(parents=True, exist_ok=True)
    results_path = work_directory / "results.json"
    models = json.loads(results_path.read_text())["models"] if results_path.exists() else {}
    setting = ", ".join([*(f"{name} {version(name)}" for name in PACKAGES), f"Python {platform.python_version()}"])
    setting += f", {os.cpu_count()} {platform.machine()} cores"
    corpus_models = {
        name: stages.CorpusModel(options.directory.resolve() / f"{name}.onnx", work_directory) for name in names
    }

    if "optimize" in options.stages:
        smallest = min(corpus_models, key=lambda name: corpus_models[name].source.stat().st_size)
        for tool in _list_pending_tools(
            models.get(smallest, {}), options
        ):  # compiles its bytecode and fills its caches
            corpus_models[smallest].run(tool, corpus_models[smallest].source, work_directory / "warm-up.onnx")
    stage_seconds = Counter()
    for name, corpus_model in corpus_models.items():
        original = stages.count_nodes(corpus_model.source) | {
            "file_megabytes": corpus_model.source.stat().st_size / 1e6
        }
        records = models.setdefault(name, {ORIGINAL: original})
        for stage in sorted(options.stages, key=list(STAGES).index):
            print(f"{name}: {stage}", file=sys.stderr)
            start = time.perf_counter()
            STAGES[stage](corpus_model, records, options)
            stage_seconds[stage] += time.perf_counter() - start
            results_path.write_text(json.dumps({"setting": setting, "models": models}, indent=1))

    selected_records = {name: models[name] for name in names}
    print(format_report(selected_records), setting, sep="\n\n")
    draw_comparison(selected_records, work_directory / "comparison.svg")
    print(
        *(f"{stage} took {seconds:.0f} s" for stage, seconds in stage_seconds.items()),
        f"see {work_directory}",
        sep="; ",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
