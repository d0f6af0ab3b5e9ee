"""Measure start-up, and how time and memory grow with the graph, the rules and the weights.

python -m benchmarks.scaling
"""

import argparse
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import synthetic
from benchmarks.harness.process import measure_process
from benchmarks.harness.report import format_table
from benchmarks.harness.stages import count_nodes
from benchmarks.harness.tools import build_arguments

TEN_RULES = Path(__file__).parent / "harness" / "ten.graft"
REWRITER = ["-m", "benchmarks.harness.rewriters"]


class ScalingBenchmark:
    """Each `measure_` method yields rows: what was measured, the figure, and any baseline with the ratio of the two."""

    def __init__(self, directory, options):
        self.directory, self.nodes, self.options = directory, options.nodes, options
        self.first, self.second = directory / "first.onnx", directory / "second.onnx"

    def run(self, command):
        record = measure_process(command, self.directory / "bytecode")
        return sys.exit(record["failure"]) if record["failure"] else record

    def run_interleaved(self, *commands):
        """Run `commands` in turn, `--repeat` times, and return the records of each."""
        return zip(*([*map(self.run, commands)] for _ in range(self.options.repeat)), strict=True)

    def check_agreement(self):
        first, second = (count_nodes(path)["operators"] for path in (self.first, self.second))
        if first != second:
            sys.exit(f"the two runs should leave the same operators, but left {first} and {second}")

    def fill_caches(self):
        """Compile the bytecode and fill the caches."""
        small = synthetic.make_chain(self.directory / "small.onnx", 1)
        self.run(build_arguments("ort-cpu", small, self.first))
        self.run([*REWRITER, "onnxgraft", small, self.first, "only", TEN_RULES])
        self.run([*REWRITER, "onnxscript", small, self.first])

    def measure_help(self):
        (runs,) = self.run_interleaved(["-m", "onnxgraft", "--help"])
        yield ["`--help`, seconds", f"{_get_minimum(runs, 'seconds'):.2f}", "", ""]

    def measure_rewriter(self):
        model = synthetic.make_chain(self.directory / "chain.onnx", self.nodes // 2)
        onnxscript_runs, onnxgraft_runs, command_runs = self.run_interleaved(
            [*REWRITER, "onnxscript", model, self.first],
            [*REWRITER, "onnxgraft", model, self.second, "only", TEN_RULES],
            [*build_arguments("ort-cpu", model, self.second), "--rules", TEN_RULES, "--only", TEN_RULES.stem],
        )
        self.check_agreement()
        title = f"ten rules on {self.nodes // 2:,} nodes, onnxscript against onnxgraft"
        yield _format_row(f"{title}: seconds rewriting", onnxscript_runs, onnxgraft_runs, "printed")
        yield _format_row(f"{title}: seconds in all", onnxscript_runs, command_runs, "seconds")

    def measure_growth(self):
        yield from self.compare_sizes({"chain": synthetic.make_chain, "fan-out": synthetic.make_fan_out}, self.nodes)

    def measure_concat(self):
        generators = {"Concat of Slices": synthetic.make_concat_of_slices, "Concat chain": synthetic.make_concat_chain}
        yield from self.compare_sizes(generators, self.nodes // 20)

    def compare_sizes(self, generators, node_count):
        sizes = node_count, node_count // 10
        for name, make in generators.items():
            models = [make(self.directory / f"{size}.onnx", size) for size in sizes]
            large, small = self.run_interleaved(
                *([*REWRITER, "onnxgraft", model, self.first, "catalogue"] for model in models)
            )
            for field, unit in {"printed": "seconds rewriting", "seconds": "seconds in all", "megabytes": "MB"}.items():
                yield _format_row(f"{name}, {sizes[0]:,} against {sizes[1]:,} nodes: {unit}", large, small, field)

    def measure_rules(self):
        model = synthetic.make_chain(self.directory / "chain.onnx", self.nodes // 2)
        bases = {"the catalogue": ["catalogue"], "ten rules": ["only", TEN_RULES]}
        kinds = {"that do not match": False, "of which a third fail only at a guard": True}
        for (title, base), (kind, guards) in product(bases.items(), kinds.items()):
            unmatched_rules = synthetic.write_unmatched_rules(self.directory / "idle.graft", 1000, guards)
            more, fewer = self.run_interleaved(
                [*REWRITER, "onnxgraft", model, self.first, *base, unmatched_rules],
                [*REWRITER, "onnxgraft", model, self.second, *base],
            )
            self.check_agreement()
            title = f"{title} on {self.nodes // 2:,} nodes, with and without 1,000 {kind}: seconds rewriting"
            yield _format_row(title, more, fewer, "printed")

    def measure_weights(self):
        with TemporaryDirectory(dir=self.directory) as directory:
            model = synthetic.make_external_model(Path(directory, "heavy.onnx"), self.options.gigabytes)
            size = model.with_suffix(".data").stat().st_size / 1e9
            record = self.run(build_arguments("ort-cpu", model, Path(directory, "out.onnx")))
        for field, unit in {"megabytes": "MB", "seconds": "seconds"}.items():
            yield [f"{size:.1f} GB of external weights: {unit}", f"{record[field]:.2f}", "", ""]


PARTS = ["help", "rewriter", "growth", "concat", "rules", "weights"]


def _get_minimum(runs, field):
    return min(float(run[field]) for run in runs)


def _format_row(title, runs, baseline_runs, field):
    figure, baseline = _get_minimum(runs, field), _get_minimum(baseline_runs, field)
    return [title, f"{figure:.2f}", f"{baseline:.2f}", f"{figure / baseline:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--nodes", type=int, default=100_000, help="the largest graph; others are a half and a tenth")
    parser.add_argument("--gigabytes", type=float, default=6, help="of weights; twice that must be free in TMPDIR")
    parser.add_argument("--repeat", type=int, default=2, help="run each command this often, and take the least")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        scaling = ScalingBenchmark(Path(directory), options)
        scaling.fill_caches()
        print(format_table(["measurement", "figure", "baseline", "ratio"], []))
        for part in options.parts:
            for row in getattr(scaling, f"measure_{part}")():
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
