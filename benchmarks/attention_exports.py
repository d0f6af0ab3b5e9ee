"""Tiny untrained models of many architectures, for `benchmarks.attention_coverage`. Needs torch and transformers.

    python -m benchmarks.attention_exports DIRECTORY [ARCHITECTURE...]

Writes ARCHITECTURE-ATTENTION-EXPORTER.onnx and its sample inputs, except where they exist.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn

from benchmarks.harness.exports import export_with, save_sample

WIDTH, HEADS = 64, 4
TOKENS = {0: "batch", 1: "seq"}
SMALL = {
    "vocab_size": 128,
    "hidden_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "intermediate_size": 96,
    "pad_token_id": 0,
    "use_cache": False,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "batched_mm"}
VISION = {"image_size": 32, "patch_size": 8, **SMALL}
SPEECH = {"conv_dim": [16], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embeddings": 16}
SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": HEADS, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}


def make_text_inputs(length=12, past=0):
    mask = torch.ones(2, past + length, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": (torch.randint(5, 100, (2, length)), TOKENS), "attention_mask": (mask, TOKENS)}


def make_seq2seq_inputs():
    return make_text_inputs() | {"decoder_input_ids": (torch.randint(5, 100, (2, 7)), {0: "batch", 1: "target"})}


def make_image_inputs():
    return {"pixel_values": (torch.randn(2, 3, 32, 32), {0: "batch"})}


def make_audio_inputs():
    return {"input_values": (torch.randn(2, 100), {0: "batch", 1: "samples"})}


def make_embedding_inputs():
    return {
        "x": (torch.randn(2, 12, WIDTH), TOKENS),
        "attention_mask": (make_text_inputs()["attention_mask"][0].flip(1), TOKENS),
    }


def make_hub_builder(model_type, sample=make_text_inputs, **settings):
    def build_model(attention):
        config = transformers.AutoConfig.for_model(
            model_type, **(settings if sample is make_image_inputs else SMALL | settings)
        )
        return transformers.AutoModel.from_config(config, attn_implementation=attention), sample()

    return build_model


class TorchLayers(nn.Module):
    """nn.MultiheadAttention computes the weights itself if they are asked for."""

    def __init__(self, attention):
        super().__init__()
        self.weights = attention == "eager"
        self.own, self.cross = (nn.MultiheadAttention(WIDTH, HEADS, batch_first=first) for first in (True, False))

    def forward(self, x, attention_mask):
        x = x + self.own(x, x, x, key_padding_mask=attention_mask == 0, need_weights=self.weights)[0]
        x = x.transpose(0, 1)
        memory = x[::2].tanh()
        return (self.cross(x, memory, memory, need_weights=self.weights)[0],)


class Diffusion(nn.Module):
    """As in U-Nets: one head over the channels of an image, and heads that are folded into the batch."""

    def __init__(self, attention):
        super().__init__()
        self.eager, self.qkv = attention == "eager", nn.Conv1d(WIDTH, 3 * WIDTH, 1)
        self.maps = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x, attention_mask):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x.transpose(1, 2)).chunk(3, dim=1)
        if self.eager:
            x = torch.bmm(v, (torch.bmm(q.transpose(1, 2), k) * WIDTH**-0.5).softmax(2).transpose(1, 2))
        else:
            x = torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q * 0.35, k * 0.35).softmax(-1), v)
        q, k, v = (linear(x.transpose(1, 2)).reshape(batch, length, HEADS, -1).transpose(1, 2) for linear in self.maps)
        q, k, v = (operand.reshape(batch * HEADS, length, -1) for operand in (q, k, v))
        bias = ((1 - attention_mask.float()) * -1e4)[:, None].repeat_interleave(HEADS, dim=0)
        y = torch.bmm(torch.baddbmm(bias, q, k.transpose(1, 2), alpha=0.25).softmax(-1), v)
        return (y.reshape(batch, HEADS, length, -1).transpose(1, 2).reshape(batch, length, WIDTH),)


class Einsums(nn.Module):
    """As JAX and einops users write it, with the heads left behind the tokens."""

    def __init__(self, attention):
        super().__init__()
        self.eager, self.qkv = attention == "eager", nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, attention_mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        masked = attention_mask == 0
        if self.eager:
            scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) / 4).masked_fill(masked[:, None, None], -1e4)
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            return (torch.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdim=True), v).flatten(2),)
        scores = torch.einsum("bqhd,bkhd->bqkh", q * 0.25, k).masked_fill(masked[:, None, :, None], -1e9)
        return (torch.einsum("bqkh,bkhd->bqhd", scores.softmax(2), v).flatten(2),)


class Cached(nn.Module):
    """A decoder of one layer, whose keys and values are inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, past_key, past_value):
        cache = transformers.DynamicCache()
        cache.update(past_key, past_value, 0)
        hidden = self.model(input_ids, attention_mask=attention_mask, past_key_values=cache, use_cache=True)[0]
        return hidden, cache.layers[0].keys, cache.layers[0].values


def build_cached_decoder(model_type, dtype, attention, groups=HEADS, **settings):
    model, _ = make_hub_builder(model_type, **settings)(attention)
    for name, weight in model.named_parameters():
        if any(part in name for part in ("q_proj", "k_proj", "c_attn")):
            weight.data *= 50  # scores in the tens
    inputs = make_text_inputs(3, past=9)
    inputs["attention_mask"] = inputs["attention_mask"][0], {0: "batch", 1: "total"}
    for name in ("past_key", "past_value"):
        inputs[name] = torch.randn(2, groups, 9, WIDTH // HEADS, dtype=dtype), {0: "batch", 2: "past"}
    return Cached(model.to(dtype)), inputs


def make_module_builder(module):
    return lambda attention: (module(attention), make_embedding_inputs())


ARCHITECTURES = {
    "bart": make_hub_builder("bart", make_seq2seq_inputs, **SEQ2SEQ),
    "swin": make_hub_builder(
        "swin", make_image_inputs, image_size=32, embed_dim=32, depths=[2], num_heads=[2], window_size=4
    ),
    "bloom": make_hub_builder("bloom"),
    "gemma2": make_hub_builder("gemma2", num_hidden_layers=2, sliding_window=4, **GROUPED),
    "gptoss": make_hub_builder("gpt_oss", sliding_window=4, **EXPERTS, **GROUPED),
    "torch": make_module_builder(TorchLayers),
    "llama32": partial(build_cached_decoder, "llama", torch.float32, groups=2, **GROUPED),
    "llama16": partial(build_cached_decoder, "llama", torch.float16, groups=2, **GROUPED),
    "gpt2cached": partial(build_cached_decoder, "gpt2", torch.float32),
    "falcon": make_hub_builder("falcon"),
    "gptneo": make_hub_builder("gpt_neo", attention_types=[[["local"], 1]], window_size=4),
    "gptneox": make_hub_builder("gpt_neox"),
    "mpt": make_hub_builder("mpt"),
    "t5": make_hub_builder("t5", make_seq2seq_inputs, d_kv=16, d_ff=96, num_decoder_layers=1),
    "modernbert": make_hub_builder("modernbert", num_hidden_layers=2, local_attention=4),
    "clip": make_hub_builder("clip_text_model"),
    "segformer": make_hub_builder(
        "segformer",
        make_image_inputs,
        num_encoder_blocks=1,
        depths=[1],
        hidden_sizes=[32],
        num_attention_heads=[2],
        sr_ratios=[2],
    ),
    "xlnet": make_hub_builder("xlnet", d_head=16, d_inner=96),
    "starcoder": make_hub_builder("gpt_bigcode"),
    "diffusion": make_module_builder(Diffusion),
    "einsums": make_module_builder(Einsums),
    "vitdet": make_hub_builder(
        "vitdet", make_image_inputs, pretrain_image_size=32, use_relative_position_embeddings=True, **VISION
    ),
    "beit": make_hub_builder("beit", make_image_inputs, use_relative_position_bias=True, **VISION),
    "swinv2": make_hub_builder(
        "swinv2", make_image_inputs, image_size=32, embed_dim=32, depths=[2], num_heads=[2], window_size=4
    ),
    "wavlm": make_hub_builder("wavlm", make_audio_inputs, **SPEECH),
    "conformer": make_hub_builder("wav2vec2-conformer", make_audio_inputs, **SPEECH),
    "gpt1": make_hub_builder("openai-gpt"),
    "gptj": make_hub_builder("gptj", rotary_dim=8),
    "deberta1": make_hub_builder("deberta", relative_attention=True, pos_att_type=["c2p", "p2c"]),
    "squeezebert": make_hub_builder("squeezebert", embedding_size=WIDTH),
    "xlm": make_hub_builder("xlm"),
    "mpnet": make_hub_builder("mpnet"),
}


@torch.no_grad()
def export_model(path):
    name, attention, exporter = path.stem.split("-")
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name](attention)
    outputs = ["out", "present_key", "present_value"] if isinstance(model, Cached) else ["out"]
    axes = {key: names for key, (_, names) in inputs.items()}
    sample = {key: value for key, (value, _) in inputs.items()}
    export_with(exporter, model, path, sample, axes, outputs)
    save_sample(path, sample)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    torch.backends.mha.set_fastpath_enabled(False)  # it cannot be exported
    for name in sys.argv[2:] or ARCHITECTURES:
        for form in ("eager-ts", "sdpa-ts", "eager-dyn", "sdpa-dyn"):
            if not (path := directory / f"{name}-{form}.onnx").with_suffix(".npz").exists():
                try:
                    export_model(path)
                except Exception as error:  # not every architecture has both forms, or suits both exporters
                    print(f"no {path.stem}: {str(error).splitlines()[0][:150]}")
