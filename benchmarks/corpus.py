"""Build the benchmark corpus: real ONNX models, each with sample inputs beside it.

    python -m benchmarks.corpus DIRECTORY

Writes NAME.onnx and NAME.npz (2.4 GB), except where they exist. An exported model is named MODEL-ATTENTION-EXPORTER:
`ts` is TorchScript at opset 17, `dyn` is dynamo. A `hub-` model is downloaded as its publisher exported it.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.harness.process import ROOT

CORPUS = [
    "minilm-eager-ts",
    "minilm-sdpa-dyn",
    "distilgpt2-eager-ts",
    "smollm2-sdpa-ts",
    "smollm2-eager-dyn",
    "t5enc-eager-ts",
    "deberta-eager-ts",
    "dinov2-sdpa-ts",
    "resnet50-eager-ts",
    "whisperenc-sdpa-dyn",
    "hub-minilm",
    "hub-minilm-int8",
    "hub-kokoro",
    "hub-piper",
]
EXTRA = ["detr-eager-ts", "wav2vec2-sdpa-dyn", "mobilenetv3-eager-ts", "keras-efficientnetv2"]


def build_corpus(directory, names):
    directory.mkdir(parents=True, exist_ok=True)
    # The sample is written last, so it marks a complete model.
    if missing := [name for name in names if not (directory / f"{name}.npz").exists()]:
        # In a process of its own, so that no framework's threads or memory stay behind to disturb a measurement.
        subprocess.run(
            [sys.executable, "-m", "benchmarks.harness.exports", directory.resolve(), *missing], check=True, cwd=ROOT
        )


def add_arguments(parser):
    parser.add_argument("directory", type=Path, help="where the models are, or are to be built")
    parser.add_argument("--extra", action="store_true", help="four models of other kinds, instead of the corpus")
    parser.add_argument("--models", nargs="+", default=[""], metavar="TEXT", help="only those with this in their name")


def select_models(options):
    names = [name for name in (EXTRA if options.extra else CORPUS) if any(text in name for text in options.models)]
    return names or sys.exit(f"no model has {' or '.join(options.models)} in its name")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_arguments(parser)
    options = parser.parse_args()
    build_corpus(options.directory, select_models(options))
