"""Count the attentions that fuse in each model of a directory, and verify the results.

    python -m benchmarks.attention_coverage DIRECTORY [--target NAME] [--models TEXT...]

The directory is that of `benchmarks.corpus` or `benchmarks.attention_exports`. Each model is also verified on its
sample inputs, and on those with the padding reversed. Any remaining Softmax is counted, a router's too.
"""

import argparse
from pathlib import Path

import numpy as np

import onnxgraft

KERNELS = ("Attention", "com.microsoft.MultiHeadAttention", "com.microsoft.GroupQueryAttention")


def get_exit_codes(path, result):
    sample = dict(np.load(path.with_suffix(".npz")))
    cases = [None, sample]
    if "attention_mask" in sample:
        cases.append(sample | {"attention_mask": sample["attention_mask"][:, ::-1].copy()})
    return [onnxgraft.verify(path, result.model, inputs=case).exit_code for case in cases]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--target", default="ort-cpu")
    parser.add_argument("--models", nargs="+", default=[""], metavar="TEXT", help="only those with this in their name")
    parser.add_argument("--no-verify", action="store_true")
    options = parser.parse_args()
    print(f"{'model':24} {'nodes':>12}  Softmax  kernels  exit codes of verify")
    for path in sorted(options.directory.glob("*.onnx")):
        if any(text in path.stem for text in options.models):
            result = onnxgraft.optimize(path, target=options.target, verify=False)
            before, after = result.before, result.after
            print(
                f"{path.stem:24} {before.total():4} -> {after.total():4}  {before['Softmax']:2} -> {after['Softmax']}",
                f"{sum(after[kernel] for kernel in KERNELS):8} ",
                *([] if options.no_verify else get_exit_codes(path, result)),
                flush=True,
            )
