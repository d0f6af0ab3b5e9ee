import onnx
import pytest

import onnxgraft
from tests.support import list_ops, write_pack

LEFT = "rule left { y = Mul(Sinh(a), b)  y => Div(b, Asinh(a)) }\n"
RIGHT = "rule right { y = Mul(a, Cosh(b))  y => Sub(a, Acosh(b)) }\n"


@pytest.fixture
def write_capabilities(tmp_path):
    """Takes capabilities as (rule text, other keys), and gives them the flags c0, c1 and so on."""

    def write_entries(*capabilities):
        entries = []
        for index, (text, keys) in enumerate(capabilities):
            (tmp_path / f"{index}.graft").write_text(text)
            entries.append({"flag": f"c{index}", "numerics": "exact", "sources": [f"{index}.graft"]} | keys)
        return write_pack(tmp_path / "pack.json", capabilities=entries)

    return write_entries


def test_witness_has_another_result_for_each_order(write_capabilities):
    (remark,) = onnxgraft.check_rules(write_capabilities((LEFT + RIGHT, {}))).remarks
    assert (remark.kind, remark.severity, remark.rule) == ("overlap", "warning", "c0/right")
    assert "'c0/left'" in remark.message
    witness = onnx.parser.parse_model(remark.to_json()["witness"])
    assert sorted(list_ops(witness)) == ["Cosh", "Mul", "Sinh"]
    for text, expected_op in (LEFT + RIGHT, "Div"), (RIGHT + LEFT, "Sub"):
        result = onnxgraft.optimize(witness, rules=write_capabilities((text, {})), only="c0", verify=False)
        assert list_ops(result.model)[-1] == expected_op


@pytest.mark.parametrize(
    ("first", "second", "is_reported"),
    [
        ("y = Sinh(x)  where rank(x) > 1  y => Asinh(x)", "y = Sinh(x)  where rank(x) < 4  y => Acosh(x)", True),
        ("y = Sinh(x)  where rank(x) > 2  y => Asinh(x)", "y = Sinh(x)  where rank(x) < 3  y => Acosh(x)", False),
        ("y = Pointwise(Sinh(x), **_)  y => Asinh(x)", "y = Mish(x: float)  y => Acosh(x)", True),
        ("y = Sinh(wrapped(x))  y => Asinh(x)", "y = Sinh(Cosh(x: float))  y => Acosh(x)", True),
        ("y = Sinh(x: float16)  y => Asinh(x)", "y = Sinh(x: float)  y => Acosh(x)", False),
        ("y = Sinh(x)  where rank(x) > 1  y => Asinh(x)", "y = Sinh(x)  where rank(x) < 4  y => Asinh(x)", False),
        # The built-in rules then remove the difference.
        ("y = Sinh(x)  where rank(x) > 1  y => Atan(x)", "y = Sinh(x: float)  y => Atan(Neg(Neg(x)))", False),
    ],
)
def test_overlap_needs_a_shared_match_and_different_final_graphs(write_capabilities, first, second, is_reported):
    text = f"pattern wrapped(x) {{ case Atanh(x) case Cosh(x) }} rule a {{ {first} }} rule b {{ {second} }}"
    remarks = onnxgraft.check_rules(write_capabilities((text, {}))).remarks
    assert [remark.kind for remark in remarks] == ["overlap"] * is_reported


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ([(LEFT + RIGHT, {"ordered": True})], []),
        ([(LEFT, {"ordered": True}), (RIGHT, {})], [("warning", "c1/right")]),
        ([(LEFT, {"precedes": ["c1"]}), (RIGHT, {})], []),
        ([(LEFT, {}), (RIGHT, {"priority": 1})], []),
        ([(LEFT, {}), (RIGHT, {"phase": "fuse"})], []),
        ([(LEFT, {}), (RIGHT, {"conflicts": ["c0"]})], []),
        ([(LEFT, {"priority": 1}), (RIGHT, {"precedes": ["c0"]})], [("error", "c1")]),
    ],
)
def test_declared_precedence_resolves_an_overlap(write_capabilities, capabilities, expected):
    remarks = onnxgraft.check_rules(write_capabilities(*capabilities)).remarks
    assert [(remark.severity, remark.rule) for remark in remarks] == expected
