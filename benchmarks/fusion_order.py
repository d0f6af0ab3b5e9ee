"""Check that no simplifying capability defeats a fusion: disabling one must not increase the fused operators.

    python -m benchmarks.fusion_order MODEL... [--target NAME]

Exits with 1 if one does.
"""

import argparse
from collections import Counter
from pathlib import Path

import onnxgraft

FUSED_SUFFIXES = ("Attention", "RotaryEmbedding", "Normalization", "GroupNorm", "Gelu", "HardSwish", "Swish", "Mish")


def count_fused_operators(result):
    """Count by kind, since a fusion may have several kernels. A BatchNormalization is better folded than kept."""
    kinds = Counter()
    for op, count in result.after.items():
        if op != "BatchNormalization":
            kinds.update(dict.fromkeys([suffix for suffix in FUSED_SUFFIXES if op.endswith(suffix)][:1], count))
    return kinds


def find_defeated_fusions(model, target="ort-cpu"):
    """Return, by the flag of each simplifying capability, the further operators that fuse without it."""
    result = onnxgraft.optimize(model, target=target, verify=False)
    fused, defeated = count_fused_operators(result), {}
    for capability in (entry.capability for entry in result.rewritten.effective):
        # Without CSE or the removal of dead code, more copies of the same operators would be counted.
        if capability.rules and "simplify" in capability.phases:
            other = onnxgraft.optimize(model, target=target, verify=False, disable=[capability.flag])
            if gained := count_fused_operators(other) - fused:
                defeated[capability.flag] = dict(gained)
    return defeated


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="ort-cpu")
    options = parser.parse_args()
    failure_count = 0
    for path in options.models:
        defeated_fusions = find_defeated_fusions(path, options.target)
        failure_count += bool(defeated_fusions)
        print(path, defeated_fusions or "ok", flush=True)
    raise SystemExit(failure_count > 0)
