"""Time generation with the exports of `benchmarks.decoder_exports`, and with onnxgraft's results for them.

    python -m benchmarks.decoders DIRECTORY [--export NAME] [--variants NAME...] [--rounds N]

Each model gets a prompt of 500 tokens and generates 64 greedily, on one thread. Times are CPU time. The models take
turns at every step, and the figure is the median over all turns. The error is the relative L2 error of the logits on
text that no calibration has seen, against the export. Results are kept in DIRECTORY/NAME; delete one to rebuild it.
"""

import argparse
import os
import time
from pathlib import Path
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort

import onnxgraft

PROMPT_LENGTH, GENERATED_COUNT = 500, 64
ERROR_SAMPLE_COUNT, ERROR_PROMPT_LENGTH, ERROR_STEP_COUNT = 4, 200, 32
LAST_TOKEN, BOTH = ["last-token-logits"], ["last-token-logits", "shared-kv-cache"]
VARIANTS = {
    "lossless": {},
    "last-token": {"enable": LAST_TOKEN},
    "both": {"enable": BOTH},
    "last-token-0.05": {"enable": LAST_TOKEN, "max_error": 0.05},
    "both-4-bit-32": {"enable": [*BOTH, "quantize-compensated"]},
    "both-4-bit-64": {"enable": [*BOTH, "quantize-compensated"], "set": {"quantize-compensated.block_length": 64}},
}
PEERS = {"builder": "builder", "builder-4-bit": "builder4"}


class Generator:
    """A session with the state of one sequence. With `is_shared`, each present is written into its past."""

    def __init__(self, path, is_shared):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session, self.is_shared = ort.InferenceSession(path, options), is_shared
        self.inputs = {spec.name: spec for spec in self.session.get_inputs()}
        self.pasts = [name for name in self.inputs if name.startswith("past")]
        self.megabytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6

    def reset(self):
        self.length, capacity = 0, PROMPT_LENGTH + GENERATED_COUNT if self.is_shared else 0
        shapes = {name: (1, self.inputs[name].shape[1], capacity, self.head_width) for name in self.pasts}
        self.cache = {name: ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, "f")) for name, shape in shapes.items()}
        self.binding = self.session.io_binding()

    def run_step(self, tokens):
        """Return the logits after `tokens`, and the CPU seconds of the run."""
        binding, total = self.binding, self.length + len(tokens)
        feeds = {"input_ids": tokens, "attention_mask": np.ones(total), "position_ids": np.arange(self.length, total)}
        for name in feeds.keys() & self.inputs.keys():
            binding.bind_cpu_input(name, np.array([feeds[name]], np.int64))
        binding.clear_binding_outputs()
        binding.bind_output("logits")
        for name, past in self.cache.items():
            binding.bind_ortvalue_input(name, past)
            if self.is_shared:
                binding.bind_ortvalue_output(name.replace("past_key_values", "present"), past)
            else:
                binding.bind_output(name.replace("past_key_values", "present"))
        start = time.thread_time()
        self.session.run_with_iobinding(binding)
        seconds = time.thread_time() - start
        logits, *presents = binding.get_outputs()
        self.length = total
        if not self.is_shared:
            self.cache, self.binding = dict(zip(self.cache, presents, strict=True)), self.session.io_binding()
        return logits.numpy()[0, -1].copy(), seconds


def load_generators(options):
    family, attention, _ = options.export.split("-")
    export = options.directory / options.export / "model.onnx"
    generators = {"export": Generator(export, False)}
    for name in options.variants:
        if name in PEERS:
            generators[name] = Generator(options.directory / f"{family}-{attention}-{PEERS[name]}/model.onnx", True)
            continue
        settings, path = VARIANTS[name], export.with_name(f"{name}.onnx")
        if not path.exists():
            inputs = options.directory / family / "calibration"
            result = onnxgraft.optimize(export, path, target="ort-cpu", inputs=inputs, **settings)
            print(f"{name}: {result.verification.status}, {result.after.total()} nodes", flush=True)
            if result.precision:
                print(
                    f"  error {result.precision.error:.3g} in {result.precision.seconds:.0f} s:",
                    result.precision.recipes,
                )
        generators[name] = Generator(path, "shared-kv-cache" in settings.get("enable", ()))
    for generator in generators.values():
        generator.head_width = generators["export"].inputs["past_key_values.0.key"].shape[3]
    return generators


def time_generation(generators, prompt, round_count):
    """Return for each model the median seconds of the prompt and of a later step, and the tokens that it generates."""
    prompt_seconds, step_seconds = ({name: [] for name in generators} for _ in range(2))
    for _ in range(round_count):
        tokens = {name: [] for name in generators}
        for generator in generators.values():
            generator.reset()
        for step in range(GENERATED_COUNT):
            for name, generator in generators.items():
                logits, seconds = generator.run_step(tokens[name][-1:] if step else prompt)
                (step_seconds if step else prompt_seconds)[name].append(seconds)
                tokens[name].append(int(logits.argmax()))
    return {name: (median(prompt_seconds[name]), median(step_seconds[name]), tokens[name]) for name in generators}


def compute_logits(generator, texts):
    """Return the logits after a prompt from each of `texts`, and after each of its next tokens."""
    rows = []
    for text in texts:
        generator.reset()
        steps = [text[:ERROR_PROMPT_LENGTH], *text[ERROR_PROMPT_LENGTH:][:ERROR_STEP_COUNT, None]]
        rows += [generator.run_step(tokens)[0] for tokens in steps]
    return np.array(rows, np.float64)


def print_table(options):
    generators = load_generators(options)
    files = sorted((options.directory / options.export.split("-")[0] / "evaluation").glob("*.npz"))
    texts = [np.load(file)["input_ids"][0] for file in files[:ERROR_SAMPLE_COUNT]]
    timings = time_generation(generators, texts[0][:PROMPT_LENGTH], options.rounds)
    logits = {name: compute_logits(generator, texts) for name, generator in generators.items()}
    print("| model | MB | prefill, ms | decode, tokens/s | error | same tokens |\n" + "| --- " * 6 + "|")
    for name, (prompt_seconds, step_seconds, tokens) in timings.items():
        error = np.linalg.norm(logits[name] - logits["export"]) / np.linalg.norm(logits["export"])
        same_count = np.cumprod(np.equal(tokens, timings["export"][2])).sum()
        cells = f"{generators[name].megabytes:.0f} | {1e3 * prompt_seconds:.0f} | {1 / step_seconds:.1f} | {error:.3g}"
        print(f"| {name} | {cells} | {same_count} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--export", default="smollm2-sdpa-optimum")
    parser.add_argument("--variants", nargs="+", choices=[*VARIANTS, *PEERS], default=[*VARIANTS, *PEERS])
    parser.add_argument("--rounds", type=int, default=5)
    print_table(parser.parse_args())
