"""Measurements of onnxgraft and its peers. They need the `bench` extra."""
