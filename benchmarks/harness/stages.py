"""The measurements of one model. Each gives new fields for a tool's record."""

import hashlib
import os
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness.process import measure_process
from benchmarks.harness.tools import ORIGINAL, build_arguments
from onnxgraft import InputError
from onnxgraft.equivalence.verify import Baseline
from onnxgraft.model.io.inline import inline_functions
from onnxgraft.model.io.read import read_model
from onnxgraft.runtimes import ORT_CPU, RunError, open_session

THREADS = 2
MIN_ROUNDS = 7


@dataclass(frozen=True)
class CorpusModel:
    """A model of the corpus, and the directory that the tools write to."""

    source: Path
    work_directory: Path

    @property
    def sample(self):
        return self.source.with_suffix(".npz")

    def get_output_path(self, tool):
        return self.source if tool == ORIGINAL else self.work_directory / tool / self.source.name

    def run(self, tool, source, output):
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)
        os.sync()  # or it would compete with the writing of the last tool's output
        return measure_process(build_arguments(tool, source, output), self.work_directory / "bytecode")


def count_nodes(path):
    """Nodes other than Constant. A subgraph counts once, and a local function once for each call."""
    model = read_model(path)
    inline_functions(model)
    ops = Counter(node.op for graph in model.graph.walk() for node in graph.nodes)
    ops.update(node.op_type for function in model.opaque_functions for node in function.node)
    del ops["Constant"]
    attention = sum(number for op, number in ops.items() if op.endswith("Attention"))
    return {"nodes": ops.total(), "attention": attention, "operators": dict(ops.most_common())}


def compute_digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def optimize(corpus_model, tool, repeat):
    output = corpus_model.get_output_path(tool)
    record = min(
        (corpus_model.run(tool, corpus_model.source, output) for _ in range(repeat)), key=lambda run: run["seconds"]
    )
    try:
        return record if record["failure"] else record | count_nodes(output) | {"digest": compute_digest(output)}
    except InputError as error:
        return record | {"failure": str(error)}


def verify(corpus_model, tools):
    """Check on generated inputs and on the sample. The original runs once for all tools."""
    with (
        Baseline(corpus_model.source) as generated,
        Baseline(corpus_model.source, inputs=corpus_model.sample) as sample,
    ):
        return {tool: _check_output(corpus_model.get_output_path(tool), generated, sample) for tool in tools}


def _check_output(path, generated, sample):
    checks = {"generated": generated.check(path), "sample": sample.check(path)}
    problems = [f"{inputs} inputs: {check.reason}" for inputs, check in checks.items() if check.status != "verified"]
    return {"verified": not problems, "reason": "; ".join(problems), "error": checks["sample"].max_absolute}


def check_fixpoint(corpus_model, tool):
    with TemporaryDirectory(dir=corpus_model.work_directory) as directory:
        second_output = Path(directory, corpus_model.source.name)
        failure = corpus_model.run(tool, corpus_model.get_output_path(tool), second_output)["failure"]
        return {
            "fixpoint": not failure
            and compute_digest(second_output) == compute_digest(corpus_model.get_output_path(tool))
        }


def measure_latency(corpus_model, tools, seconds):
    """Run the original and each output in turn, on the sample, for about `seconds` each."""
    feeds, sessions = dict(np.load(corpus_model.sample)), {}
    for tool in [ORIGINAL, *tools]:
        try:
            # These sessions stop their threads' spinning when a run ends, so they leave the cores to the next.
            session = open_session(ORT_CPU, corpus_model.get_output_path(tool), optimize=True, threads=THREADS)
            session.time(feeds, 2)
            sessions[tool] = session
        except RunError as error:
            print(f"{corpus_model.get_output_path(tool)} does not run: {error}", file=sys.stderr)
    times, shuffler = {tool: [] for tool in sessions}, random.Random(0)
    deadline = time.perf_counter() + seconds * len(sessions)
    while len(times[ORIGINAL]) < MIN_ROUNDS or time.perf_counter() < deadline:
        for tool in shuffler.sample(list(sessions), len(sessions)):
            times[tool] += sessions[tool].time(feeds)
    return {
        tool: {
            "milliseconds": 1000 * statistics.median(tool_times),
            "speedup": statistics.median(np.divide(times[ORIGINAL], tool_times)),  # round by round, which cancels drift
        }
        for tool, tool_times in times.items()
    }
