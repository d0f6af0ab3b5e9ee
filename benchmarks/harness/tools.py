"""The tools that are compared, and the command line of each."""

from benchmarks.harness.peers import PEERS

ORIGINAL = "original"
PORTABLE_PEERS = ("onnxsim", "onnxslim", "onnxscript")  # those that keep to the standard operators
TARGETS = ("portable", "ort-cpu")
VERIFYING = "ort-cpu-verifying"
ONNXGRAFT_OPTIONS = {target: ["--target", target, "--no-verify"] for target in TARGETS} | {
    VERIFYING: ["--target", "ort-cpu"]
}
TOOLS = [*PEERS, *ONNXGRAFT_OPTIONS]

# For onnxruntime.transformers: of the plausible settings, those that leave the fewest nodes in an output that verifies.
TRANSFORMER_SETTINGS = {
    "minilm-eager-ts": "kind=bert heads=12 hidden=384",
    "minilm-sdpa-dyn": "kind=bert heads=12 hidden=384 level=0",
    "distilgpt2-eager-ts": "kind=gpt2 heads=12 hidden=768",
    "smollm2-sdpa-ts": "kind=qwen3 heads=9 hidden=576",
    "smollm2-eager-dyn": "kind=qwen3 heads=9 hidden=576 level=2",
    "t5enc-eager-ts": "kind=t5 heads=8 hidden=512 level=2",
    "deberta-eager-ts": "kind=bert heads=6 hidden=384",
    "dinov2-sdpa-ts": "kind=vit heads=6 hidden=384",
    "resnet50-eager-ts": "level=2",
    "whisperenc-sdpa-dyn": "kind=bart heads=6 hidden=384",
    "hub-minilm": "kind=bert heads=12 hidden=384",
    "hub-minilm-int8": "kind=bert heads=12 hidden=384 level=2",
    "hub-kokoro": "level=2 fuse=no",  # its own fusions crash on this model
}


def build_arguments(tool, source, output):
    """What follows `python` to run a tool on a model."""
    if tool in ONNXGRAFT_OPTIONS:
        return ["-m", "onnxgraft", "optimize", source, "-o", output, *ONNXGRAFT_OPTIONS[tool]]
    settings = TRANSFORMER_SETTINGS.get(source.stem, "") if tool == "ort-transformers" else ""
    return ["-m", "benchmarks.harness.peers", tool, source, output, *settings.split()]
