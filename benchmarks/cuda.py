"""Times float16 transformers on ONNX Runtime's CUDA provider: as exported, after its own optimiser, and after ours.

    python -m benchmarks.cuda_exports DIRECTORY --jobs 8
    python -m benchmarks.cuda DIRECTORY --jobs 8

Each model is run in a process of its own. Its candidates are timed in turn, with inputs and outputs on the device.
The error is the relative L2 distance from the export's output on the same provider.
"""

import argparse
import json
import statistics
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import onnxgraft
from onnxgraft.runtimes import Backend
from onnxgraft.runtimes.ort import ort
from onnxgraft.runtimes.providers import find_provider

# The capabilities that each of our candidates disables.
VARIANTS = {
    "ours": [],
    "unpacked": ["pack-attention-projections"],
    "standard": ["pack-attention-projections", "prefer-cudnn-attention"],
    "unfused-norms": ["fuse-residual-norms"],
}
ROUND_COUNT, RUNS_PER_ROUND = 7, 5


def get_variant_path(path, variant):
    return path.with_suffix(f".{variant}.onnx")


def optimize_variants(path):
    """Write each variant that differs from the earlier ones."""
    seen = []
    for variant, disabled in VARIANTS.items():
        result = onnxgraft.optimize(path, target="ort-cuda", disable=disabled, verify=False)
        get_variant_path(path, variant).unlink(missing_ok=True)
        if result.after not in seen:
            seen.append(result.after)
            result.save(get_variant_path(path, variant))


def make_scenarios(sample):
    """The sample, and inputs that select other kernels or have fully masked rows."""
    scenarios = {"sample": sample}
    if "input_ids" in sample:
        scenarios["one short sequence"] = {name: array[:1, :64] for name, array in sample.items()}
        scenarios["odd length"] = {name: array[:, :-3] for name, array in sample.items()}
    else:
        scenarios["one image"] = {name: array[:1] for name, array in sample.items()}
    if "attention_mask" in sample:
        scenarios["left padding"] = sample | {"attention_mask": sample["attention_mask"][:, ::-1]}
    scenarios["empty batch"] = {name: array[:0] for name, array in sample.items()}
    return {
        label: {name: np.ascontiguousarray(array) for name, array in feeds.items()}
        for label, feeds in scenarios.items()
    }


def create_session(path, device):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    provider = find_provider(Backend.parse(f"onnxruntime {device}"))
    session = ort.InferenceSession(path, options, providers=[provider.name])
    if provider.name not in session.get_providers():
        raise RuntimeError(f"{provider.name} did not start")
    return session


def count_cpu_nodes(session):
    partitions = [part for part in session.get_provider_graph_assignment_info() if part.ep_name.startswith("CPU")]
    return Counter(node.op_type for partition in partitions for node in partition.get_nodes())


def bind_inputs(session, feeds, device):
    binding = session.io_binding()
    for info in session.get_inputs():
        binding.bind_ortvalue_input(info.name, ort.OrtValue.ortvalue_from_numpy(feeds[info.name], device.lower()))
    for info in session.get_outputs():
        binding.bind_output(info.name, device.lower())
    return binding


def time_interleaved(sessions, feeds, device):
    """The median milliseconds of a run of each session."""
    bindings = {name: bind_inputs(session, feeds, device) for name, session in sessions.items()}
    times = {name: [] for name in sessions}
    for _ in range(ROUND_COUNT):
        for name, session in sessions.items():
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                session.run_with_iobinding(bindings[name])
                bindings[name].synchronize_outputs()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: round(statistics.median(values), 3) for name, values in times.items()}


def compute_error(actual, expected):
    difference = np.linalg.norm(actual.astype(np.float32) - expected.astype(np.float32))
    return float(f"{difference / max(np.linalg.norm(expected.astype(np.float32)), 1e-30):.2g}")


def apply_to_values(function, arguments, label):
    """`function` of each value of `arguments`. Failures are printed and omitted."""
    results = {}
    for name, argument in arguments.items():
        try:
            results[name] = function(argument)
        except Exception as error:  # the runtime's exceptions share no other base
            print(f"  {label}: {name} failed: {str(error)[-200:]}", flush=True)
    return results


def measure_scenario(sessions, label, feeds, device):
    outputs = apply_to_values(lambda session: session.run(None, feeds)[0], sessions, label)
    if reference := next(iter(outputs), None):
        errors = {name: compute_error(output, outputs[reference]) for name, output in outputs.items()}
        print(f"  {label}: error {json.dumps(errors)}", flush=True)
    if label not in ("left padding", "empty batch"):
        times = time_interleaved({name: sessions[name] for name in outputs}, feeds, device)
        print(f"  {label}: ms {json.dumps(times)}", flush=True)


def measure_model(path, device):
    print(path.stem, flush=True)
    paths = {"exported": path} | {name: get_variant_path(path, name) for name in ("peer", *VARIANTS)}
    existing = {name: file for name, file in paths.items() if file.exists()}
    sessions = apply_to_values(lambda file: create_session(file, device), existing, "load")
    if "ours" in sessions and device != "CPU":
        print(f"  our nodes on the CPU: {dict(count_cpu_nodes(sessions['ours']))}", flush=True)
    for label, feeds in make_scenarios(dict(np.load(path.with_suffix(".npz")))).items():
        measure_scenario(sessions, label, feeds, device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--models", default="*", help="a glob of the models' names")
    parser.add_argument("--device", default="CUDA", choices=["CUDA", "CPU"])
    parser.add_argument("--jobs", type=int, default=1, help="the number of models that are optimised in parallel")
    arguments = parser.parse_args()
    paths = [path.with_suffix(".onnx") for path in sorted(arguments.directory.glob(f"{arguments.models}.npz"))]
    context = get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, context) as pool:
        list(pool.map(optimize_variants, paths))
    for path in paths:
        process = context.Process(target=measure_model, args=(path, arguments.device))
        process.start()
        process.join()
        if process.exitcode:
            print(f"  {path.stem} ended with exit code {process.exitcode}", flush=True)
