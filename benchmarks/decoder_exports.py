"""Exports of language models with a key/value cache, for `benchmarks.decoders`. Needs torch and transformers.

    python -m benchmarks.decoder_exports DIRECTORY [NAME...]

NAME is MODEL-ATTENTION-EXPORTER, and is written to DIRECTORY/NAME/model.onnx unless that exists. The exporter is `ts`
(TorchScript), `dyn` (Dynamo), `optimum`, or onnxruntime-genai's builder, as `builder` or `builder4` (4-bit weights).
optimum needs an older transformers, so run its exports from an environment of their own.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

SAMPLE_LENGTH, SAMPLE_COUNT = 512, 12
PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper": "openai/whisper-tiny",
}
SMALL = {"vocab_size": 320, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}
UNTRAINED = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma": GROUPED,
    "gemma2": GROUPED | {"sliding_window": 6},
    "olmo2": GROUPED,
    "granite": GROUPED,
    "cohere": GROUPED,
    "phi": {"intermediate_size": 96},
    "phi3": {"num_key_value_heads": 2, "intermediate_size": 96},
    "stablelm": {"num_key_value_heads": 2, "intermediate_size": 96},
    "gpt2": {},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {"intermediate_size": 96},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "falcon": {},
}
DEFAULT_NAMES = ["smollm2-sdpa-ts", "distilgpt2-eager-dyn"]


class CachedDecoder(torch.nn.Module):
    """Takes and returns the cache as flat tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = transformers.DynamicCache()
        for layer_index, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer_index)
        output = self.model(input_ids, attention_mask=attention_mask, position_ids=position_ids, past_key_values=cache)
        return output.logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def load_model(family, attention):
    if family in PRETRAINED:
        return transformers.AutoModelForCausalLM.from_pretrained(
            PRETRAINED[family], attn_implementation=attention, dtype=torch.float32
        )
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SMALL, **UNTRAINED[family], initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@torch.no_grad()
def export_with_torch(model, exporter, path):
    tokens = torch.randint(5, 100, (2, 8))
    layers = model.eval()(tokens[:, :5], past_key_values=transformers.DynamicCache()).past_key_values.layers
    suffixes = [f"{index}.{kind}" for index in range(len(layers)) for kind in ("key", "value")]
    past = [tensor.contiguous() for layer in layers for tensor in (layer.keys, layer.values)]
    inputs = tokens[:, 5:].contiguous(), torch.ones_like(tokens), torch.tensor([[5, 6, 7]] * 2), *past
    lengths = {"input_ids": "seq", "attention_mask": "total", "position_ids": "seq"}
    axes = {name: {0: "batch", 1: length} for name, length in lengths.items()}
    axes |= {f"past_key_values.{suffix}": {0: "batch", 2: "past"} for suffix in suffixes}
    if exporter == "ts":
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    else:
        shapes = list(axes.values())
        options = {"external_data": False, "verbose": False, "dynamic_shapes": (*shapes[:3], tuple(shapes[3:]))}
    outputs = ["logits", *(f"present.{suffix}" for suffix in suffixes)]
    torch.onnx.export(
        CachedDecoder(model).eval(), inputs, path, input_names=list(axes), output_names=outputs, **options
    )


def export_with_optimum(family, attention, directory):
    from optimum.exporters.onnx import main_export, model_configs, onnx_export_from_model

    # optimum 2.1 keeps partials in class attributes, which Python binds as methods from 3.14.
    for config_class in vars(model_configs).values():
        if isinstance(factory := getattr(config_class, "NORMALIZED_CONFIG_CLASS", None), partial):
            config_class.NORMALIZED_CONFIG_CLASS = staticmethod(factory)
    if family == "whisper":
        main_export(PRETRAINED[family], directory, task="automatic-speech-recognition-with-past", do_validation=False)
        (directory / "decoder_model_merged.onnx").rename(directory / "model.onnx")
    else:
        model = load_model(family, attention).eval()
        onnx_export_from_model(model, directory, task="text-generation-with-past", do_validation=False)


def export_with_builder(family, precision, directory):
    options = ["-m", PRETRAINED[family], "-o", directory, "-p", precision, "-e", "cpu", "-c", directory / "downloads"]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options, "--extra_options", "hf_token=false"]
    subprocess.run(command, check=True)


def write_samples(family, directory):
    """Write consecutive passages of Python's reference manual, as files that hold only `input_ids`."""
    text = " ".join(word for topic in sorted(topics)[::3] for word in topics[topic].split())
    tokens = np.array(transformers.AutoTokenizer.from_pretrained(PRETRAINED[family])(text, verbose=False)["input_ids"])
    directory.mkdir(exist_ok=True)
    for index in range(2 * SAMPLE_COUNT):
        subset = directory / ("calibration", "evaluation")[index % 2]
        subset.mkdir(exist_ok=True)
        np.savez(subset / f"{index:02}.npz", input_ids=tokens[None, index * SAMPLE_LENGTH :][:, :SAMPLE_LENGTH])


def export_decoder(name, root):
    family, attention, exporter = name.split("-")
    (directory := root / name).mkdir(parents=True, exist_ok=True)
    if family in PRETRAINED and not (root / family).exists():
        write_samples(family, root / family)
    if (directory / "model.onnx").exists():
        return
    if exporter == "optimum":
        export_with_optimum(family, attention, directory)
    elif exporter.startswith("builder"):
        export_with_builder(family, "int4" if exporter == "builder4" else "fp32", directory)
    else:
        export_with_torch(load_model(family, attention), exporter, directory / "model.onnx")


if __name__ == "__main__":
    for model_name in sys.argv[2:] or DEFAULT_NAMES:
        try:
            export_decoder(model_name, Path(sys.argv[1]))
        except Exception as error:  # not every architecture suits every exporter
            print(f"no {model_name}: {str(error).partition('\n')[0][:150]}")
