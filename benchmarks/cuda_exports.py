"""Float16 transformers with random weights, for `benchmarks.cuda`. Needs torch and transformers, but no network.

    python -m benchmarks.cuda_exports DIRECTORY [--tiny] [ARCHITECTURE-ATTENTION-EXPORTER...]

Writes NAME.onnx, sample inputs in NAME.npz, and the result of `onnxruntime.transformers` in NAME.peer.onnx.
It runs on Python 3.12 and later, and does not import onnxgraft.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1")

import torch
import transformers

from benchmarks.harness.exports import export_with, save_sample
from benchmarks.harness.peers import run_ort_transformers

BASE = {"hidden_size": 768, "num_attention_heads": 12, "num_hidden_layers": 12}
TINY = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 96}
TEXT = {"vocab_size": 1000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
# The model type in transformers, the model type in the peer, and the configuration.
ARCHITECTURES = {
    "bert": ("bert", "bert", TEXT),
    "vit": ("vit", "vit", {}),
    "gpt2": ("gpt2", "gpt2", TEXT),
    "llama": ("llama", "gpt2", TEXT | {"num_key_value_heads": 2, "intermediate_size": 2048}),
    "unmasked_llama": ("llama", "gpt2", TEXT | {"num_key_value_heads": 2, "intermediate_size": 2048}),
}
# TorchScript's float16 SDPA exports of BERT and GPT-2 have a LayerNormalization of mixed types, which does not load.
DEFAULT_NAMES = [
    *(f"{name}-{form}" for name in ("bert", "vit", "gpt2", "llama") for form in ("eager-ts", "sdpa-dyn")),
    "llama-sdpa-ts",
    "unmasked_llama-sdpa-dyn",
]


def make_inputs(architecture, batch_size, length):
    if architecture == "vit":
        return {"pixel_values": torch.randn(batch_size, 3, 224, 224).half()}, {0: "batch"}
    inputs = {"input_ids": torch.randint(5, 1000, (batch_size, length))}
    if not architecture.startswith("unmasked"):
        inputs["attention_mask"] = torch.ones(batch_size, length, dtype=torch.long)
        inputs["attention_mask"][1, length * 3 // 4 :] = 0
    return inputs, {0: "batch", 1: "seq"}


@torch.no_grad()
def export_model(path, is_tiny):
    architecture, attention, exporter = path.stem.split("-")
    model_type, peer_type, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    torch.set_num_threads(1)
    settings = BASE | settings | (TINY if is_tiny else {})
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases of 0 and scales of 1 would be optimised away
            parameter += 0.05 * torch.randn_like(parameter)
    inputs, axes = make_inputs(architecture, 2, 8)
    export_with(exporter, model.half(), path, inputs, dict.fromkeys(inputs, axes), ["out"])
    save_sample(path, make_inputs(architecture, *((2, 12) if is_tiny else (16, 256)))[0])
    heads, width = settings["num_attention_heads"], settings["hidden_size"]
    # Level 0 skips the runtime's own optimiser, which would insert the CPU provider's casts to float32.
    run_ort_transformers(str(path), str(path.with_suffix(".peer.onnx")), peer_type, heads, width, level="0")


def try_export(path, is_tiny):
    try:
        export_model(path, is_tiny)
    except Exception as error:  # an exporter or the peer may not support this release of transformers
        return f"{path.stem}: {type(error).__name__}: {str(error)[:300]}"
    return f"{path.stem}: exported"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=DEFAULT_NAMES)
    parser.add_argument("--tiny", action="store_true", help="two layers of width 64")
    parser.add_argument("--jobs", type=int, default=1, help="the number of parallel exports")
    arguments = parser.parse_intermixed_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    paths = [arguments.directory / f"{name}.onnx" for name in arguments.names]
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for status in pool.map(partial(try_export, is_tiny=arguments.tiny), paths):
            print(status, flush=True)
