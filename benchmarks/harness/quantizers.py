"""Other quantisers, each run as `python -m benchmarks.harness.quantizers NAME SOURCE OUTPUT SAMPLE_DIRECTORY`."""

import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")

import numpy as np
import onnx


def run_dynamic(source, output, _batches, **options):
    from onnxruntime import quantization

    quantization.quantize_dynamic(source, output, per_channel=True, **options)


def run_static(source, output, batches):
    from onnxruntime import quantization

    reader = SimpleNamespace(get_next=partial(next, iter(batches), None))
    options = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["Conv", "MatMul", "Gemm"]}
    if "pixel_values" in batches[0] and not any(node.op_type == "Softmax" for node in onnx.load(source).graph.node):
        del options["op_types_to_quantize"]  # in a Conv network, the operators between the Convs are faster as integers
    quantization.quantize_static(source, output, reader, per_channel=True, **options)


def run_blocks(source, output, _batches):
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    config = nbits.DefaultWeightOnlyQuantConfig(block_size=128, is_symmetric=True, accuracy_level=4, bits=8)
    quantizer = nbits.MatMulNBitsQuantizer(onnx.load(source), bits=8, accuracy_level=4, algo_config=config)
    quantizer.process()
    onnx.save(quantizer.model.model, output)


def run_nncf(source, output, batches):
    import nncf

    model = onnx.load(source)
    kind = nncf.ModelType.TRANSFORMER if any(node.op_type == "Softmax" for node in model.graph.node) else None
    onnx.save(nncf.quantize(model, nncf.Dataset(batches), model_type=kind, subset_size=len(batches)), output)


def run_onnxsim(source, output, batches):
    import onnxsim

    onnx.save(onnxsim.quantize_auto(source, accuracy_budget=0.05, calibration_data=batches[:4]), output)


QUANTIZERS = {
    "quantize_dynamic": run_dynamic,
    "quantize_static": run_static,
    "MatMulNBits": run_blocks,
    "NNCF": run_nncf,
    "onnxsim": run_onnxsim,
}

if __name__ == "__main__":
    name, source, output, samples = sys.argv[1:]
    sys.modules.update(torch=None, transformers=None, openvino_telemetry=None)  # the last is how NNCF would report
    QUANTIZERS[name](source, output, [dict(np.load(path)) for path in sorted(Path(samples).glob("*.npz"))])
