import json

import jsonschema
import pytest

import onnxgraft
from tests.support import list_ops, optimize_and_check, parse_graph

X = "(float[2,4] x) => (float[2,4] y)"


def test_template_pack_fires_and_includes_its_schema(tmp_path):
    directory = tmp_path / "My Rules"
    assert onnxgraft.new_pack(directory).rule == "my_rules"
    pack = json.loads((directory / "pack.json").read_text())
    jsonschema.validate(pack, json.loads((directory / pack["$schema"]).read_text()))
    assert onnxgraft.check_rules(directory).remarks == []
    graph = X + "{ n = Sin(x)  a = Exp(x)  b = Exp(n)  y = Mul(a, b) }"
    assert list_ops(optimize_and_check(graph, rules=directory, only="my-rules")) == ["Sin", "Add", "Exp"]


REGIONS = {
    "numbers and attributes": (
        X + "<float k = {0.1}> { e = Elu<alpha=0.3>(x)  m = Mul(e, k)  y = Softmax<axis=-2>(m) }",
        ["y = Softmax(Mul(Elu(x, alpha=0.3), 0.1), axis=-2)"],
    ),
    "a value with two consumers, weights and axes": (
        X + "<float[4] w = {1,2,3,4}, int64[1] a = {-1}> { s = Mul(x, w)  m = ReduceMean(s, a)  y = Sub(s, m) }",
        ["t1 = Mul(x, const c1)", "y = Sub(t1, ReduceMean(t1, [-1]))"],
    ),
    "several outputs, an omitted input and a side input": (
        "(float[2,4] x, float z) => (float[2,2] y)"
        " { p, q = Split<axis=1, num_outputs=2>(x)  c = Clip(q, , z)  y = Mod<fmod=1>(p, c) }",
        ["t1, t2 = Split(x, axis=1, num_outputs=2)", "y = Mod(t1, Clip(t2, none, a1), fmod=1)"],
    ),
}


@pytest.mark.parametrize(("graph", "lines"), REGIONS.values(), ids=REGIONS)
def test_a_region_becomes_a_pattern_that_matches(tmp_path, graph, lines):
    pack = onnxgraft.new_pack(tmp_path / "mine", model=parse_graph(graph), starts=["x"], ends=["y"])
    assert [line.strip() for line in pack.text.splitlines()[2:-2]] == lines
    assert pack.matches == 1
    assert len(onnxgraft.find(parse_graph(graph), "mine", rules=tmp_path / "mine")) == 1


def test_a_region_with_two_ends_has_two_roots(tmp_path):
    model = parse_graph(X + "{ s = Sin(x)  c = Cos(x)  y = Add(s, c) }")
    pack = onnxgraft.new_pack(tmp_path / "mine", model=model, starts=["x"], ends=["s", "c"])
    assert pack.text.endswith("{\n  y1 = Sin(x)\n  y2 = Cos(x)\n  y1 => y1\n  y2 => y2\n}\n")
    assert pack.matches == 1


@pytest.mark.parametrize(
    ("starts", "ends", "message"),
    [
        (["s"], ["c"], "'c' is not computed from 's'"),
        (["x"], ["nope"], "has no node or value 'nope'"),
        (["x"], ["dead"], "after the simplify phase, has no node or value 'dead'"),
        ([], ["y"], "needs all three"),
    ],
)
def test_bad_regions_write_nothing(tmp_path, starts, ends, message):
    model = parse_graph(X + "{ s = Sin(x)  c = Cos(x)  dead = Neg(x)  y = Add(s, c) }")
    with pytest.raises(onnxgraft.InputError, match=message):
        onnxgraft.new_pack(tmp_path / "mine", model=model, starts=starts, ends=ends)
    assert list(tmp_path.iterdir()) == []


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "pack.json").write_text("mine")
    with pytest.raises(onnxgraft.InputError, match="exists already"):
        onnxgraft.new_pack(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
