"""Examples in an `examples` block or a sibling file."""

import pytest

import onnxgraft
from onnxgraft.errors import InputError
from tests.support import write_pack

RULE = 'rule double_neg { y = Neg(Neg(x)) y => x matches "inline" } examples double_neg { misses "block" }'


def list_examples(path):
    (rule,) = onnxgraft.load_rules(path).capabilities["mine"].rules
    return [(example.matches, example.text) for example in rule.examples]


@pytest.mark.parametrize("name", ["mine.graft", "mine.examples.graft", "pack.json", "."])
def test_sibling_examples_are_appended(tmp_path, name):
    (tmp_path / "mine.graft").write_text(RULE)
    write_pack(tmp_path / "pack.json", capabilities=[{"flag": "mine", "numerics": "exact", "sources": ["mine.graft"]}])
    if (tmp_path / name).exists():  # a cached catalogue must not hide a sibling that is added later
        assert list_examples(tmp_path / name) == [(True, "inline"), (False, "block")]
    (tmp_path / "mine.examples.graft").write_text('examples double_neg { matches "sibling" }')
    assert list_examples(tmp_path / name) == [(True, "inline"), (False, "block"), (True, "sibling")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine", "examples double_nge { }", r"mine\.graft has no rule 'double_nge'.*double_neg"),
        ("mine", "fn f(x) = x", "only 'examples' blocks belong here"),
        ("other", "examples r { }", "'other.graft', which does not exist"),
    ],
)
def test_invalid_sibling(tmp_path, name, text, message):
    (tmp_path / "mine.graft").write_text(RULE)
    (tmp_path / f"{name}.examples.graft").write_text(text)
    with pytest.raises(InputError, match=message):
        onnxgraft.load_rules(tmp_path)
