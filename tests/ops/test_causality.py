"""The bound on the future keys of a mask, against the mask's actual values."""

import numpy as np
import pytest

from onnxgraft.engine import canonicalize
from onnxgraft.model.io.read import read_model
from onnxgraft.ops.causality import bound_future_keys
from tests.support import load_builtin_rules, parse_graph, run_model

GRAPH = """(float[S] x, float[P] past, bool[1] flag) => (float[?,?] y)
  <int64 zero = {0}, int64 one = {1}, int64[1] k = {1}, float open = {0}, float low = {-inf}, float large = {-1e30}> {
  rows = Shape(x) before = Shape(past) columns = Add(rows, before) dims = Concat<axis=0>(rows, columns)
  p = Squeeze(before) t = Squeeze(columns) j = Range(zero, t, one) r = Range(p, t, one) i = Unsqueeze(r, k)
  lows = Expand(low, dims) %s }"""


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("c = LessOrEqual(j, i) y = Where(c, open, low)", -np.inf),
        ("c = GreaterOrEqual(i, j) d = And(c, flag) y = Where(d, open, low)", -np.inf),
        ("c = GreaterOrEqual(i, j) d = Or(c, flag) y = Where(d, open, low)", 0),
        ("c = Greater(i, j) y = Where(c, open, low)", -np.inf),
        ("n = Add(i, one) c = Less(j, n) y = Where(c, open, low)", -np.inf),
        ("n = Add(i, one) c = LessOrEqual(j, n) y = Where(c, open, low)", 0),
        ("c = Less(i, j) f = Cast<to=1>(c) y = Mul(f, large)", np.float32(-1e30)),
        ("c = Less(i, j) n = Not(c) y = Where(n, low, open)", 0),
        ("d = Add(p, one) y = Trilu(lows, d)", -np.inf),
        ("e = Add(p, one) d = Add(e, one) y = Trilu(lows, d)", 0),
        ("y = Trilu<upper=0>(lows, p)", 0),
    ],
)
def test_bound_is_the_greatest_future_element(nodes, expected):
    proto = parse_graph(GRAPH % nodes)
    context = canonicalize(model := read_model(proto), load_builtin_rules().get_target("portable"))
    (row_count,), (offset,) = (value.shape for value in model.graph.inputs[:2])
    assert bound_future_keys(context.ranges, model.graph.outputs[0], row_count, offset) == expected
    (mask,) = run_model(proto, x=np.zeros(3, "f"), past=np.zeros(2, "f"), flag=np.array([True]))
    assert mask[~np.tri(3, 5, 2, bool)].max() == expected
