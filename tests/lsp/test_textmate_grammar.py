import json
import re

import pytest

from onnxgraft.dsl.vocabulary import KEYWORDS, RESERVED
from tests.support import ROOT

PATTERNS = json.loads((ROOT / "editors/vscode/graft.tmLanguage.json").read_bytes())["patterns"]


def get_scope(text):
    """The scope of the first pattern that matches at the start of `text`."""
    return next((rule.get("name") for rule in PATTERNS if re.match(rule.get("match") or rule["begin"], text)), "")


def test_keywords_are_those_of_the_grammar():
    grammar = re.sub(r"(?m)^//.*", "", (ROOT / "onnxgraft/dsl/grammar.lark").read_text())
    expected = {*re.findall(r'"([a-z]+)"', grammar), *re.findall(r"\.2: /([a-z]+)", grammar)}
    expressions = " ".join(rule["match"] for rule in PATTERNS if rule.get("name", "").startswith("keyword"))
    assert set(re.findall(r"[a-z]{2,}", expressions)) == expected == KEYWORDS
    assert all(get_scope(keyword).startswith("keyword") for keyword in KEYWORDS)


def test_reserved_names_are_highlighted():
    assert [name for name in RESERVED if not get_scope(name).startswith(("constant", "support"))] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("com.microsoft.Gelu?(x)", "entity.name.type.graft"),
        ("rank(x)", "entity.name.function.graft"),
        ('"""a', "string.quoted.triple.graft"),
        ("# where", "comment.line.number-sign.graft"),
        ("1e-5", "constant.numeric.graft"),
        ("inner", ""),
    ],
)
def test_scope(text, expected):
    assert get_scope(text) == expected
