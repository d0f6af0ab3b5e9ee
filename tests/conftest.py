import onnxgraft  # noqa: F401  (disables telemetry before a test imports onnxruntime)
