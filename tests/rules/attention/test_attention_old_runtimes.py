"""The forms that older releases of ONNX Runtime need. Each was run on the release that it is written for."""

import numpy as np
import onnx
import pytest

from tests.rules.attention.graphs import FUSED, make_feeds
from tests.support import run_model

MASKED_GRAPH = FUSED["lowest bias"]


def get_kernel_inputs(model, feeds):
    """The query, key, value and bias that the MultiHeadAttention of `model` receives for `feeds`."""
    (node,) = (node for node in model.graph.node if node.op_type == "MultiHeadAttention")
    probed = onnx.ModelProto.FromString(model.SerializeToString())
    probed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.input if name)
    return run_model(probed, **feeds)[1:]


@pytest.mark.parametrize(("version", "head_count"), [("1.16", 4), ("1.20", 4), ("1.21.0", 4), ("1.21.1", 1)])
def test_bias_is_expanded_over_heads_where_the_kernel_misreads_it(optimize, version, head_count):
    feeds = make_feeds(MASKED_GRAPH)
    result = optimize(MASKED_GRAPH, feeds=feeds, target=f"ort-cpu@{version}")
    assert get_kernel_inputs(result, feeds)[-1].shape == (3, head_count, 3, 5)


@pytest.mark.parametrize(("version", "is_padded"), [("1.16", True), ("1.27", True), ("1.29", False)])
def test_operands_are_never_empty_where_the_kernel_crashes_on_them(optimize, version, is_padded):
    result = optimize(MASKED_GRAPH, target=f"ort-cpu@{version}")
    for name in "BST":
        arrays = get_kernel_inputs(result, make_feeds(MASKED_GRAPH, **{name: 0}))
        assert all(map(np.size, arrays)) == is_padded
