"""Rules as JSON trees, and `rules convert`."""

import json
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

import onnxgraft
from onnxgraft.authoring.conversion import read_contents
from onnxgraft.cli import main
from onnxgraft.dsl.parser import parse_file
from onnxgraft.dsl.source import Source
from onnxgraft.paths import RULES_DIRECTORY
from tests.dsl.samples import ALL_CONSTRUCTS

BUILTIN_PACKS = [
    path
    for path in sorted(RULES_DIRECTORY.glob("*/*.json"))
    if json.loads(path.read_bytes()).keys() & {"capabilities", "validators"}
]
TREE_RULE = {
    "name": "merge_exp",
    "match": {"bind": "y", "pattern": {"op": "Mul", "inputs": [{"op": "Exp", "inputs": [name]} for name in "ab"]}},
    "where": [{">=": [{"call": "rank", "args": ["a"]}, 1]}, "rank(b) < 3"],
    "replace": {"root": "y", "value": {"op": "Exp", "inputs": [{"op": "Add", "inputs": ["a", "b"]}]}},
}


def write_pack(path, rule, **settings):
    capability = {"flag": "merge", "numerics": "rounding", "default": True, "rules": [rule], **settings}
    path.write_text(json.dumps({"format": 2, "name": "acme", "capabilities": [capability]}, indent=1))
    return path


def summarize_contents(path):
    """Everything that conversion must keep. `repr` tells 1 from 1.0."""
    contents = read_contents(path)
    rules = [
        (replace(rule, examples=tuple(sorted(rule.examples, key=repr))), description)
        for rules in contents.rules
        for rule, description in rules
    ]
    for validator in contents.data.get("validators", ()):
        validator.pop("match", None)
        validator.pop("where", None)
    contents.data.pop("$schema", None)
    return contents.data, list(map(repr, [*contents.definitions, *rules, *contents.queries.values()]))


@pytest.mark.parametrize(
    "path", [RULES_DIRECTORY / "prelude.graft", *BUILTIN_PACKS], ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_builtin_rules_survive_text_to_json_to_text(path, tmp_path):
    onnxgraft.convert_rules(path, tmp_path / "trees.json")
    onnxgraft.convert_rules(tmp_path / "trees.json", tmp_path / "text")  # validates the trees against the schema
    assert "sources" not in (tmp_path / "trees.json").read_text("utf-8").partition('"targets"')[0]
    assert summarize_contents(tmp_path / "text") == summarize_contents(path)


def test_every_construct_survives(tmp_path):
    (tmp_path / "a.graft").write_text(ALL_CONSTRUCTS, encoding="utf-8")
    onnxgraft.convert_rules(tmp_path / "a.graft", tmp_path / "a.json")
    onnxgraft.convert_rules(tmp_path / "a.json", tmp_path / "b.graft")
    json.loads((tmp_path / "a.json").read_bytes(), parse_constant=pytest.fail)
    actual = parse_file(Source("b", (tmp_path / "b.graft").read_text("utf-8")))
    assert repr(actual) == repr(parse_file(Source("a", ALL_CONSTRUCTS)))


def test_comments_and_sibling_examples_are_kept(tmp_path):
    (tmp_path / "a.graft").write_text("fn f(x) = x  # same\n# above\nrule r {\n  y = Neg(x)  # inside\n  y => f(x)\n}")
    (tmp_path / "a.examples.graft").write_text('# sibling\nexamples r { misses "# text" }')
    for source, output in (("a.graft", "a.json"), ("a.json", "b.graft")):
        run = CliRunner().invoke(main, ["rules", "convert", str(tmp_path / source), "-o", str(tmp_path / output)])
        assert run.output == f"wrote {tmp_path / output}\n"
    assert (tmp_path / "b.graft").read_text() == (
        "# same\nfn f(x) = x\n\n"
        '# above\n# inside\n# sibling\nrule r {\n  y = Neg(x)\n  y => f(x)\n  misses "# text"\n}\n'
    )


def test_tree_rule_loads_as_its_text_does(tmp_path):
    (path := tmp_path / "merge.graft").write_text(
        "rule merge_exp { y = Mul(Exp(a), Exp(b)) where rank(a) >= 1 where rank(b) < 3 y => Exp(Add(a, b)) }"
    )
    expected = onnxgraft.load_rules(path).capabilities["merge"].rules
    assert onnxgraft.load_rules(write_pack(tmp_path / "a.json", TREE_RULE)).capabilities["merge"].rules == expected


@pytest.mark.parametrize(
    ("pattern", "line_text", "message"),
    [
        ({"op": "Mull", "inputs": ["a", "b"]}, '"Mull"', "unknown operator 'Mull'; did you mean 'Mul'"),
        ({"op": "Mul", "input": ["a", "b"]}, '"input"', "unknown key 'input'; did you mean 'inputs'"),
        ({"op": "Mul", "args": ["a", "b"]}, '"pattern"', "'call' is a dependency of 'args'"),
        ({"op": "Mul", "const": "a"}, '"const"', "the key 'const' does not belong beside 'op'"),
        ({"op": "Mul", "inputs": ["a", "Exp(b)"]}, '"Exp(b)"', "match.pattern.inputs[1]: expected a name"),
        ({"op": "mul", "inputs": ["a", "b"]}, '"mul"', "expected an operator such as Relu"),
        ({"op": "Mul", "inputs": ["a", "b"], "attributes": {"axes": 1}}, '"attributes"', "axes"),
        ({"op": "Mul", "inputs": ["a", float("nan")]}, '"inputs"', "not NaN"),
    ],
)
def test_error_points_into_the_tree(tmp_path, pattern, line_text, message):
    path = write_pack(tmp_path / "a.json", TREE_RULE | {"match": {"bind": "y", "pattern": pattern}})
    with pytest.raises(onnxgraft.InputError, match=re.escape(message)) as error:
        onnxgraft.load_rules(path)
    assert str(error.value).startswith(str(path))
    assert line_text in path.read_text().splitlines()[error.value.span.position[0] - 1]


@pytest.mark.parametrize(
    ("guard", "message"),
    [
        ("[" * 100 + "]" * 100, "nested more than 100 levels"),
        ("[" * 270 + "]" * 270, "nested more than 256 levels|nested too deeply"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps([{"op": "Neg"}] * 100_000), "more than 200,000 values"),
    ],
    ids=["deep tree", "deep JSON", "deeper than the stack", "wide"],
)
def test_deep_or_huge_tree_is_rejected(tmp_path, guard, message):
    path = write_pack(tmp_path / "a.json", TREE_RULE | {"where": ["GUARD"]})
    path.write_text(path.read_text().replace('"GUARD"', guard))
    with pytest.raises(onnxgraft.InputError, match=message):
        onnxgraft.load_rules(path)


@pytest.mark.parametrize(
    ("rule", "settings", "output", "message"),
    [
        (TREE_RULE, {"phase": "fuse"}, "b.graft", "cannot hold the pack's 'phase'; give a directory"),
        (TREE_RULE | {"name": "merge-exp"}, {}, "b.graft", "its name must be an identifier"),
        (TREE_RULE, {}, "a.json", "this run uses that file"),
        (TREE_RULE, {}, "b.txt", "must be a .json file"),
    ],
)
def test_lossy_or_invalid_conversion_writes_nothing(tmp_path, rule, settings, output, message):
    original = (path := write_pack(tmp_path / "a.json", rule, **settings)).read_text()
    with pytest.raises(onnxgraft.InputError, match=message):
        onnxgraft.convert_rules(path, tmp_path / output)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], original)
