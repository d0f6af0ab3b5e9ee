import pytest

from tests.support import assert_same_results, list_ops, optimize_for_target, parse_graph


@pytest.fixture
def optimize():
    """Optimises a graph in ONNX text, and checks its results. With `twice`, a second run must change nothing."""

    def optimize_graph(text, opset=18, feeds=None, opset_limit=None, twice=False, **options):
        options = {"target": "ort-cpu", "opset": opset_limit} | options
        original = parse_graph(text, opset)
        result = optimize_for_target(original, **options).model
        assert_same_results(original, result, feeds)
        if twice:
            assert list_ops(optimize_for_target(result, **options).model) == list_ops(result)
        return result

    return optimize_graph
