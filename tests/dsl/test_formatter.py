import json
import re

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxgraft
from onnxgraft.cli import main
from onnxgraft.dsl import formatter
from onnxgraft.dsl.formatter import format_source
from onnxgraft.dsl.source import Source
from onnxgraft.paths import RULES_DIRECTORY
from tests.dsl.samples import ALL_CONSTRUCTS
from tests.support import ROOT

UNFORMATTED = "rule r{y=Neg( Neg(x,) ) y=>x}"
FORMATTED = "rule r {\n  y = Neg(Neg(x))\n  y => x\n}\n"


def format_text(text):
    return format_source(Source("test.graft", text))


def test_formatted_text_is_unchanged():
    assert format_text(ALL_CONSTRUCTS) == ALL_CONSTRUCTS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (UNFORMATTED, FORMATTED),
        ("", ""),
        ("\n\n# a\n\n\n# b", "# a\n\n# b\n"),
        ("fn f(x)=x not\n in x\n\n\nfn g(x)=1 #one", "fn f(x) = x not in x\n\nfn g(x) = 1  #one\n"),
        (
            "rule r { # a\n\n# b\ny = Add(x, # c\n z) # d\n\n\ny => x\n# e\n\n} # f\n# g",
            "rule r {  # a\n  # b\n  y = Add(\n    x,  # c\n    z\n  )  # d\n\n  y => x\n  # e\n}  # f\n# g\n",
        ),
    ],
)
def test_layout(text, expected):
    assert format_text(text) == expected


def test_long_lines_wrap():
    a, b, c = (letter * 50 for letter in "abc")
    text = f"rule r {{ y = Sum({a}, {b}, {c}) where {a} and {b} and {c} y => {a} if {b} else {c} if x else x }}"
    assert format_text(text).splitlines() == [
        "rule r {",
        "  y = Sum(",
        f"    {a}, {b},",
        f"    {c}",
        "  )",
        f"  where {a} and {b}",
        f"    and {c}",
        f"  y => {a} if {b}",
        f"    else {c} if x",
        "    else x",
        "}",
    ]


# A comment cannot follow a contextual keyword, or split the tokens that it looks ahead to.
GAPS = [
    match.end()
    for match in re.finditer(
        r'""".*?"""|"[^"]*"|(?:import|export|examples|returns|nonempty|external|not|\*ys)\s+|'
        r"fold.*?in |from |([(\[{,:]|\s+)",
        ALL_CONSTRUCTS,
        re.DOTALL,
    )
    if match[1]
]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.dictionaries(st.sampled_from(GAPS), st.sampled_from(["{}\n", "\n{}\n", "\n\n{}\n\n"]), min_size=12, max_size=40)
)
def test_comments_in_any_position_are_kept(templates):
    text = ALL_CONSTRUCTS
    for offset in sorted(templates, reverse=True):
        text = text[:offset] + templates[offset].format(f"# note {offset}") + text[offset:]
    formatted = format_text(text)
    assert re.findall(r"# note \d+$", formatted, re.MULTILINE) == [f"# note {offset}" for offset in sorted(templates)]
    assert format_text(formatted) == formatted


def run_fmt(*args):
    return CliRunner().invoke(main, ["rules", "fmt", *map(str, args)], catch_exceptions=False)


def test_check_reports_without_writing(tmp_path):
    (path := tmp_path / "a.graft").write_text(UNFORMATTED)
    (tmp_path / "b.graft").write_bytes(FORMATTED.replace("\n", "\r\n").encode("utf-8-sig"))
    run = run_fmt("--check", "--json", tmp_path)
    assert (run.exit_code, json.loads(run.output)["changed"], path.read_text()) == (1, [str(path)], UNFORMATTED)
    assert (run_fmt(tmp_path).exit_code, path.read_text()) == (0, FORMATTED)
    assert run_fmt("--check", tmp_path).exit_code == 0


@pytest.mark.parametrize(
    ("name", "message"), [("b.graft", "b.graft:1:9: the text ends"), ("b.json", "only .graft"), ("c.graft", "No such")]
)
def test_bad_input_leaves_every_file_unchanged(tmp_path, name, message):
    (path := tmp_path / "a.graft").write_text(UNFORMATTED)
    (tmp_path / "b.graft").write_text("rule r {")
    (tmp_path / "b.json").write_text("{}")
    run = run_fmt(path, tmp_path / name)
    assert (run.exit_code, path.read_text()) == (2, UNFORMATTED)
    assert message in run.output


def test_result_with_another_meaning_is_not_written(tmp_path, monkeypatch):
    (path := tmp_path / "a.graft").write_text("fn f(x)=1")
    monkeypatch.setattr(formatter, "render_layout", lambda layout: "fn f(x) = 1.0\n")
    with pytest.raises(onnxgraft.InputError, match="would change the meaning"):
        onnxgraft.format_rules(path)
    assert path.read_text() == "fn f(x)=1"


def test_builtin_rules_and_examples_are_formatted():
    result = onnxgraft.format_rules(RULES_DIRECTORY, ROOT / "examples", check=True)
    assert len(result.files) > 100
    assert not result.changed, "run: onnxgraft rules fmt onnxgraft/rules examples"
