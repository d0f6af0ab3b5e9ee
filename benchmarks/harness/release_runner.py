"""Runs models on the ONNX Runtime of this interpreter.

For each line of stdin with tab-separated MODEL_PATH, FEEDS_PATH, OUTPUT_PATH and IS_OPTIMIZED (0 or 1), it saves the
outputs and prints an empty line, or prints the error.
It needs only NumPy and Python 3.11, so that old releases can run it.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

onnxruntime.disable_telemetry_events()
onnxruntime.set_default_logger_severity(4)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for line in sys.stdin:
    model_path, feeds_path, output_path, is_optimized = line.split("\t")
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if int(is_optimized) else levels.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
        np.savez(output_path, *session.run(None, dict(np.load(feeds_path))))
        print(flush=True)
    except Exception as error:
        print(" ".join(str(error).split()) or type(error).__name__, flush=True)
    session = None
