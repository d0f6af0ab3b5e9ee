"""What ONNX operators mean: shapes, opsets, kernels, traits and value ranges."""
