"""Measure how well verification distinguishes correct rewrites from faulty ones.

    python -m benchmarks.verification MODEL... [--faults N]

The correct rewrite is ONNX Runtime's own offline optimisation. Each fault scales one of its float constants by 1.01, at
evenly spaced depths.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from onnxgraft.equivalence.verify import Baseline
from onnxgraft.model.graph import Value
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.write import write_model
from onnxgraft.model.tensor import Tensor


def optimize_with_runtime(source: Path, target: Path) -> None:
    import onnxruntime as ort  # after onnxgraft, which disables its telemetry

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    ort.InferenceSession(source, options)


def inject_fault(source: Path, target: Path, depth: float) -> None:
    model = read_model(source)
    weights = [
        (node, value, value.const)
        for node in model.graph.nodes
        for value in node.inputs
        if value and value.const and value.const.size > 8 and value.const.to_array().dtype == np.float32
        if value.const.to_array().any()  # scaling zeros is no fault
    ]
    node, old, tensor = weights[int(depth * len(weights))]
    new = Value("faulty", Tensor.from_array(tensor.to_array() * np.float32(1.01)))
    node.set_inputs([new if value is old else value for value in node.inputs])
    write_model(model, target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--faults", type=int, default=4)
    arguments = parser.parse_args()
    print("| model | correct rewrite | method | largest relative error | seconds | faults caught |")
    print("| --- " * 6 + "|")
    for path in arguments.models:
        with tempfile.TemporaryDirectory() as directory, Baseline(path, trust_shapes=True) as baseline:
            fused, faulty = Path(directory, "fused.onnx"), Path(directory, "faulty.onnx")
            optimize_with_runtime(path, fused)
            start = time.perf_counter()
            verdict = baseline.check(fused)
            seconds, caught = time.perf_counter() - start, 0
            for number in range(arguments.faults):
                inject_fault(fused, faulty, (number + 0.5) / arguments.faults)
                caught += baseline.check(faulty).status == "failed"
        cells = [path.stem, verdict.status, verdict.method, f"{verdict.max_relative:.1e}", f"{seconds:.1f}"]
        print(f"| {' | '.join(cells)} | {caught} of {arguments.faults} |", flush=True)


if __name__ == "__main__":
    main()
