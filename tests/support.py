"""Helpers that build small models and packs, and optimise, run and compare them."""

import json
import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgraft
from onnxgraft.runtimes import ORT_CPU, Backend, available_backends, open_session

ROOT = Path(__file__).parents[1]
OPENVINO, WEBGPU = Backend("openvino"), Backend(device="WebGpu")

get_available_backends = cache(available_backends)
load_builtin_rules = cache(onnxgraft.load_rules)


def require_target_backend(name):
    """Return the backend of the built-in target `name`, with its provider options, as `require_backend` allows."""
    require_backend(backend := load_builtin_rules().get_target(name).get_backend())
    return backend


def require_backend(backend):
    """Skip the test if `backend` is missing. CI installs every runtime, so there it fails instead."""
    if backend not in get_available_backends():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{backend} is not installed")


def parse_model(text, opsets='"": 18', ir=10):
    """`text` is a model without its header."""
    return onnx.parser.parse_model(f"<ir_version: {ir}, opset_import: [{opsets}]> {text}")


def parse_graph(text, opset=18):
    """`text` is a graph from its inputs on: `(float[2] x) => (float[2] y) { ... }`."""
    return parse_model(f"g {text}", f'"": {opset}, "com.microsoft": 1')


def list_ops(model):
    """The operators of the main graph, in order."""
    return [node.op_type for node in model.graph.node if node.op_type != "Constant"]


def run_model(model, **feeds):
    return open_session(ORT_CPU, model.SerializeToString()).run(feeds)


def make_random_feeds(model, dim_value=3):
    """Normal values for each input, with every symbolic dimension at `dim_value`."""
    generator, feeds = np.random.default_rng(0), {}
    for info in model.graph.input:
        tensor = info.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else dim_value for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = generator.normal(size=shape)
        feeds[info.name] = np.asarray(
            values > 0 if dtype == np.bool_ else values * (3 if dtype.kind == "i" else 1), dtype
        )
    return feeds


def assert_same_results(original, result, feeds=None, tolerance=1e-4):
    onnx.checker.check_model(result, full_check=True)
    for case in [feeds] if feeds else [make_random_feeds(original, dim) for dim in (3, 1)]:
        for expected, actual in zip(run_model(original, **case), run_model(result, **case), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def optimize_for_target(model, target, **options):
    """The `Result` for `target`: with the built-in rules and unverified, unless `options` say otherwise."""
    return onnxgraft.optimize(model, target=target, **{"rules": load_builtin_rules(), "verify": False, **options})


def optimize_and_check(text, opset=18, feeds=None, **options):
    """The optimised model, which is checked to give the original's results."""
    original = parse_graph(text, opset)
    result = onnxgraft.optimize(original, verify=False, **options).model
    assert_same_results(original, result, feeds)
    return result


def write_pack(path, **entries):
    Path(path).write_text(json.dumps({"format": 2, "name": "acme", **entries}, indent=2))
    return path


@cache
def load_catalogue_with(rules):
    """The built-in packs, and `rules` as the capability `mine`."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "mine.graft").write_text(rules)
        return onnxgraft.load_rules(Path(directory, "mine.graft"))


def apply_rules(rules, text, opset=18, **options):
    """The model after `rules` alone."""
    return optimize_and_check(text, opset, rules=load_catalogue_with(rules), only="mine", **options)
