"""Run one peer on one model, importing nothing that the peer does not need.

python -m benchmarks.harness.peers PEER MODEL OUT [SETTING=VALUE ...]
"""

import sys


def run_onnxsim(source, output):
    import onnx
    from onnxsim import simplify

    onnx.save(simplify(source)[0], output)


def run_onnxslim(source, output):
    import onnx
    from onnxslim import slim

    onnx.save(slim(source), output)


def run_onnxscript(source, output):
    import onnx_ir as ir
    from onnxscript.optimizer import optimize

    ir.save(optimize(ir.load(source)), output)


def run_onnxscript_ort(source, output):
    import onnx_ir as ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(source))[0], output)


def run_ort_transformers(source, output, kind="bert", heads="0", hidden="0", level="1", fuse="yes"):
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_model

    fusions = FusionOptions(kind)
    if kind != "vit":
        fusions.use_raw_attention_mask()  # the defaults reduce a mask to a length or drop it, and so break padding
    result = optimize_model(source, kind, int(heads), int(hidden), fusions, int(level), only_onnxruntime=fuse == "no")
    result.save_model_to_file(output)


PEERS = {
    "onnxsim": run_onnxsim,
    "onnxslim": run_onnxslim,
    "onnxscript": run_onnxscript,
    "onnxscript-ort": run_onnxscript_ort,
    "ort-transformers": run_ort_transformers,
}

if __name__ == "__main__":
    peer, source, output, *settings = sys.argv[1:]
    if peer != "ort-transformers":  # the only one that needs PyTorch; others would be slowed by finding it installed
        sys.modules.update(torch=None, transformers=None)
    PEERS[peer](source, output, **dict(setting.split("=") for setting in settings))
