"""Writes real inputs for a pretrained model: NAME.calibration/ and NAME.evaluation/, with one batch in each file.

Text is from Python's reference manual, and images are crops of scikit-image's photographs. The two splits share no
paragraph and no photograph.
"""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")

import numpy as np
from skimage import data, transform
from transformers import AutoTokenizer

TOKENIZERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilgpt2": "distilbert/distilgpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5enc": "google-t5/t5-small",
}
PHOTOGRAPHS = {
    "calibration": ["astronaut", "coffee", "hubble_deep_field", "camera"],
    "evaluation": ["chelsea", "rocket", "coins"],
}
BATCH_COUNT, TASK_ROW_COUNT = 16, 256


def list_paragraphs(split):
    paragraphs = list(dict.fromkeys(" ".join(line.split()) for text in topics.values() for line in text.split("\n\n")))
    middle = len(paragraphs) // 2
    return paragraphs[middle:] if split == "evaluation" else paragraphs[:middle]


def iter_text_batches(tokenizer, split):
    """Yield two rows of 128 tokens, of which the second is padded after 96."""
    token_ids = np.array(tokenizer(" ".join(list_paragraphs(split)), verbose=False)["input_ids"], np.int64)
    generator, mask = np.random.default_rng(0), np.ones((2, 128), np.int64)
    mask[1, 96:] = 0
    for _ in range(BATCH_COUNT):
        starts = generator.integers(0, len(token_ids) - 128, 2)
        yield {"input_ids": np.array([token_ids[start : start + 128] for start in starts]), "attention_mask": mask}


def iter_image_batches(split, batch_count=BATCH_COUNT, batch_size=2):
    generator = np.random.default_rng(0)

    def draw_crop():
        image = getattr(data, generator.choice(PHOTOGRAPHS[split]))()
        image = np.dstack([image] * 3) if image.ndim == 2 else image
        side = int(min(image.shape[:2]) * generator.uniform(0.5, 1))
        top, left = (generator.integers(0, dim - side + 1) for dim in image.shape[:2])
        image = transform.resize(image[top : top + side, left : left + side], (224, 224))
        return ((image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)

    for _ in range(batch_count):
        yield {"pixel_values": np.array([draw_crop() for _ in range(batch_size)], np.float32)}


def make_task_inputs(tokenizer):
    """Return distinct paragraphs, or without a `tokenizer` crops, of the evaluation split as one batch."""
    if tokenizer is None:
        return next(iter_image_batches("evaluation", 1, TASK_ROW_COUNT))
    paragraphs = [text for text in list_paragraphs("evaluation") if len(text) > 100][:TASK_ROW_COUNT]
    tokens = tokenizer(paragraphs, padding=True, truncation=True, max_length=64, return_tensors="np")
    return {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}


def write_samples(model, has_task):
    repository = TOKENIZERS.get(model.stem.split("-")[0])
    tokenizer = repository and AutoTokenizer.from_pretrained(repository)
    if has_task:
        np.savez(model.with_suffix(".task.npz"), **make_task_inputs(tokenizer))
    for split in PHOTOGRAPHS:
        (directory := model.with_suffix(f".{split}")).mkdir(exist_ok=True)
        for index, batch in enumerate(iter_text_batches(tokenizer, split) if tokenizer else iter_image_batches(split)):
            np.savez(directory / f"{index:02}.npz", **batch)


if __name__ == "__main__":
    write_samples(Path(sys.argv[1]), has_task=sys.argv[2:] == ["task"])
