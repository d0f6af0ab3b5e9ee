"""Time attention on ONNX Runtime's CPU provider, and measure the memory of its chunks.

    python -m benchmarks.attention kernels [--threads N]
    python -m benchmarks.attention chunks [--threads N] [--heads 8] [--length 4096]

`kernels` compares the three operators that attention can become. `chunks` compares `chunk-attention` with
`decompose-attention`; the memory is that of a whole process that loads the model and runs it twice.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import onnxgraft
from benchmarks.harness.process import measure_process

HEADER = '<ir_version: 11, opset_import: ["": 23, "com.microsoft": 1]> attention '
SHAPES = [(2, 12, 128, 32), (2, 6, 257, 64), (1, 12, 512, 64), (1, 6, 1024, 64), (1, 6, 1500, 64)]
RUN_TWICE = """import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = onnxruntime.InferenceSession(sys.argv[1], options)
feeds = {info.name: numpy.ones(info.shape, numpy.float32) for info in session.get_inputs()}
session.run(None, feeds), session.run(None, feeds)"""


def measure_milliseconds(models, threads, repeats):
    """The minimum time of each of `models`, run in turn. With one of `threads` it is CPU time."""
    import onnxruntime  # after onnxgraft, which disables its telemetry

    options, clock = onnxruntime.SessionOptions(), time.process_time if threads == 1 else time.perf_counter
    options.intra_op_num_threads = threads
    sessions = {
        name: onnxruntime.InferenceSession(model.SerializeToString(), options) for name, model in models.items()
    }
    generator, best = np.random.default_rng(0), dict.fromkeys(models, np.inf)
    inputs = next(iter(sessions.values())).get_inputs()
    feeds = {info.name: generator.standard_normal(info.shape, np.float32) for info in inputs}
    for _ in range(repeats):
        for name, session in sessions.items():
            start = clock()
            session.run(None, feeds)
            best[name] = min(best[name], 1e3 * (clock() - start))
    return best


def make_kernel_models(batch, heads, length, width, causal):
    shape = f"float[{batch},{length},{heads * width}]"
    lengths = f"int32[{batch}] last = {{{', '.join([str(length - 1)] * batch)}}}, int32 total = {{{length}}}"
    bodies = {
        "Attention": f"{{ y = Attention<q_num_heads={heads}, kv_num_heads={heads}, is_causal={causal}>(q, k, v) }}",
        "MultiHead": f"{{ y = com.microsoft.MultiHeadAttention<num_heads={heads}, unidirectional={causal}>(q, k, v) }}",
        "GroupQuery": f"""<{lengths}> {{ y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads={heads}, kv_num_heads={heads}, causal={causal}>(q, k, v, "", "", last, total) }}""",
    }
    signature = f"{HEADER}({shape} q, {shape} k, {shape} v) => ({shape} y) "
    return {name: onnx.parser.parse_model(signature + body) for name, body in bodies.items()}


def compare_kernels(options):
    for dims in SHAPES:
        for causal in (0, 1):
            times = measure_milliseconds(make_kernel_models(*dims, causal), options.threads, 8)
            print(f"{dims!s:20} {'causal' if causal else '':7}", *(f"{name} {ms:6.2f} " for name, ms in times.items()))


def compare_chunking(options):
    shape = f"float[1,{options.heads},{options.length},64]"
    text = f"{HEADER}({shape} q, {shape} k, {shape} v) => ({shape} y) {{ y = Attention(q, k, v) }}"
    models = {
        flag: onnxgraft.optimize(onnx.parser.parse_model(text), enable=flag, verify=False).model
        for flag in ("decompose-attention", "chunk-attention")
    }
    times = measure_milliseconds(models, options.threads, 5)
    with tempfile.TemporaryDirectory() as directory:
        for flag, model in models.items():
            onnx.save(model, path := Path(directory, f"{flag}.onnx"))
            run = measure_process(["-c", RUN_TWICE, path, options.threads], Path(directory))
            print(f"{flag:20} {times[flag]:7.1f} ms {run['megabytes']:7.0f} MB {run['failure']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figure", choices=["kernels", "chunks"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--length", type=int, default=4096)
    options = parser.parse_args()
    {"kernels": compare_kernels, "chunks": compare_chunking}[options.figure](options)
