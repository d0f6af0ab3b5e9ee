"""Exports or downloads the corpus models. `benchmarks.corpus` runs this for those that are missing."""

import os
import shutil
import sys
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download


def make_text_inputs():
    mask = torch.ones(2, 128, dtype=torch.long)
    mask[1, 96:] = 0
    return {"input_ids": torch.randint(5, 1000, (2, 128)), "attention_mask": mask}, {0: "batch", 1: "seq"}


def make_image_inputs():
    return {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}


def make_detection_inputs():
    return {"pixel_values": torch.randn(2, 3, 320, 416)}, {0: "batch", 2: "height", 3: "width"}


def make_spectrogram_inputs():
    return {"input_features": torch.randn(2, 80, 3000)}, {0: "batch"}


def make_waveform_inputs():
    return {"input_values": torch.randn(2, 32000)}, {0: "batch", 1: "samples"}


def make_pretrained_loader(repo, model_class=transformers.AutoModel, **options):
    return lambda attention: model_class.from_pretrained(
        repo, attn_implementation=attention, dtype=torch.float32, **options
    )


def build_untrained_deberta(attention):
    config = transformers.DebertaV2Config(
        vocab_size=2000,
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=6,
        intermediate_size=1536,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )
    return transformers.AutoModel.from_config(config, attn_implementation=attention)


FAMILIES = {
    "minilm": (make_pretrained_loader("sentence-transformers/all-MiniLM-L6-v2"), make_text_inputs),
    "distilgpt2": (make_pretrained_loader("distilbert/distilgpt2", use_cache=False), make_text_inputs),
    "smollm2": (make_pretrained_loader("HuggingFaceTB/SmolLM2-135M-Instruct", use_cache=False), make_text_inputs),
    "t5enc": (lambda _: transformers.T5EncoderModel.from_pretrained("google-t5/t5-small"), make_text_inputs),
    "deberta": (build_untrained_deberta, make_text_inputs),
    "dinov2": (make_pretrained_loader("facebook/dinov2-small"), make_image_inputs),
    "resnet50": (make_pretrained_loader("microsoft/resnet-50"), make_image_inputs),
    "resnet18": (
        make_pretrained_loader("timm/resnet18.a1_in1k", transformers.AutoModelForImageClassification),
        make_image_inputs,
    ),
    "whisperenc": (
        lambda attention: make_pretrained_loader("openai/whisper-tiny")(attention).encoder,
        make_spectrogram_inputs,
    ),
    "detr": (
        make_pretrained_loader("facebook/detr-resnet-50", transformers.AutoModelForObjectDetection),
        make_detection_inputs,
    ),
    "wav2vec2": (
        make_pretrained_loader("facebook/wav2vec2-base-960h", transformers.AutoModelForCTC),
        make_waveform_inputs,
    ),
    "mobilenetv3": (
        make_pretrained_loader("timm/mobilenetv3_small_100.lamb_in1k", transformers.AutoModelForImageClassification),
        make_image_inputs,
    ),
}
OUTPUTS = {"detr": ["logits", "boxes"]}  # the others give only their first


def make_bert_inputs():
    inputs, _ = make_text_inputs()
    return {**inputs, "token_type_ids": torch.zeros_like(inputs["input_ids"])}


def make_piper_inputs():
    # Both noise scales are zero, which makes the output repeatable.
    scales = torch.tensor([0.0, 1.0, 0.0])
    return {"input": torch.randint(1, 100, (1, 60)), "input_lengths": torch.tensor([60]), "scales": scales}


def make_kokoro_inputs():
    return {"input_ids": torch.randint(1, 100, (1, 20)), "style": torch.randn(1, 256) * 0.1, "speed": torch.ones(1)}


DOWNLOADS = {
    "hub-minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", make_bert_inputs),
    "hub-minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", make_bert_inputs),
    "hub-kokoro": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", make_kokoro_inputs),
    "hub-piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", make_piper_inputs),
}


class PositionalWrapper(torch.nn.Module):
    def __init__(self, model, inputs, outputs):
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *values):
        return self.model(**dict(zip(self.inputs, values, strict=True)))[: len(self.outputs)]


def export_with(exporter, model, path, inputs, axes, outputs):
    """`inputs` holds a sample of each input, and `axes` the names of its symbolic axes."""
    if exporter == "ts":
        options = {"dynamo": False, "opset_version": 17, "dynamic_axes": axes}
    else:
        shapes = (tuple(dict(axes[name]) for name in inputs),)
        options = {"dynamo": True, "external_data": False, "verbose": False, "dynamic_shapes": shapes}
    wrapped = PositionalWrapper(model, list(inputs), outputs).eval()
    torch.onnx.export(wrapped, (*inputs.values(),), path, input_names=list(inputs), output_names=outputs, **options)


def save_sample(path, inputs):
    np.savez(path.with_suffix(".npz"), **{name: np.asarray(value) for name, value in inputs.items()})


@torch.no_grad()
def export_torch_model(path):
    family, attention, exporter = path.stem.split("-")
    load, sample = FAMILIES[family]
    inputs, axes = sample()
    export_with(exporter, load(attention), path, inputs, dict.fromkeys(inputs, axes), OUTPUTS.get(family, ["out"]))
    return inputs


def export_keras_model(path):
    """EfficientNetV2-B0 through tf2onnx, with random weights."""
    import keras
    import tensorflow as tf
    import tf2onnx

    keras.utils.set_random_seed(0)
    model = keras.applications.EfficientNetV2B0(weights=None, classifier_activation=None, include_preprocessing=False)
    images = torch.randn(8, 224, 224, 3).numpy()
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(keras.random.normal(layer.beta.shape, stddev=0.1))
    model(images, training=True)  # sets the batch statistics, without which the activations vanish
    signature = [tf.TensorSpec((None, 224, 224, 3), name="images")]
    tf2onnx.convert.from_function(tf.function(lambda images: model(images)), signature, opset=17, output_path=str(path))
    return {"images": images[:2]}


def download_model(path):
    repo, file, sample = DOWNLOADS[path.stem]
    shutil.copyfile(hf_hub_download(repo, file), path)
    return sample()


if __name__ == "__main__":
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        path = Path(sys.argv[1], f"{name}.onnx")
        inputs = {"hub": download_model, "keras": export_keras_model}.get(name.partition("-")[0], export_torch_model)(
            path
        )
        save_sample(path, inputs)
        print("built", path, file=sys.stderr)
