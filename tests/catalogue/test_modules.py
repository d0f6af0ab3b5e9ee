"""Exports, imports and the prelude."""

import re

import pytest

import onnxgraft
from onnxgraft.catalogue.loader import load_builtin_rules
from onnxgraft.catalogue.released import list_released_names
from onnxgraft.errors import InputError
from tests.support import ROOT, list_ops, parse_graph, write_pack

MODEL = "(float[2] x) => (float[2] y) { y = Sin(x) }"
RULE = "rule r { y = Sin(x)  y => wrap(x) }"


@pytest.fixture
def write_files(tmp_path):
    """Writes NAME.graft for each keyword, and returns the directory."""

    def write_rule_files(**texts):
        for stem, text in texts.items():
            (tmp_path / f"{stem}.graft").write_text(text)
        return tmp_path

    return write_rule_files


def list_result_ops(directory, flag="main"):
    return list_ops(onnxgraft.optimize(parse_graph(MODEL), rules=directory, only=flag, verify=False).model)


def test_exported_function_keeps_the_private_helper_of_its_own_module(write_files):
    directory = write_files(
        main="import util\nfn inner(x) = Tan(x)\nrule r { y = Sin(x)  y => inner(wrap(x)) }",
        util="fn inner(x) = Cos(x)\nexport fn wrap(x) = Abs(inner(x))",
    )
    assert list_result_ops(directory) == ["Cos", "Abs", "Tan"]


@pytest.mark.parametrize(("imported", "expected_op"), [("a", "Cos"), ("z", "Tan")])
def test_import_selects_the_definition_whatever_the_load_order(write_files, imported, expected_op):
    files = {"a": "export fn wrap(x) = Cos(x)", "z": "export fn wrap(x) = Tan(x)"}
    assert list_result_ops(write_files(main=f"import {imported}\n{RULE}", **files)) == [expected_op]


def test_pack_imports_cover_inline_rules_and_validators(write_files, tmp_path):
    write_files(util="export fn wrap(x) = Cos(x)\nexport ops Periodic = Sin | Cos")
    rule = {"name": "r", "match": "y = Sin(x)", "replace": "y => wrap(x)"}
    entries = {
        "capabilities": [{"flag": "main", "numerics": "rounding", "rules": [rule]}],
        "validators": [{"name": "v", "severity": "info", "message": "m", "match": "y = Periodic(x)"}],
    }
    write_pack(tmp_path / "pack.json", imports=["util"], **entries)
    assert list_result_ops(tmp_path) == ["Cos"]
    write_pack(tmp_path / "pack.json", **entries)
    with pytest.raises(InputError, match=re.escape('add "imports": ["util"] to this pack')):
        onnxgraft.load_rules(tmp_path)


def test_import_line_covers_only_its_file(write_files, tmp_path):
    write_files(util="export fn wrap(x) = Cos(x)", first="import util\nfn f(x) = wrap(x)", second=RULE)
    capability = {"flag": "main", "numerics": "rounding", "sources": ["first.graft", "second.graft"]}
    write_pack(tmp_path / "pack.json", capabilities=[capability])
    with pytest.raises(InputError, match=r"second\.graft:1:27: .* add 'import util' at the top"):
        onnxgraft.load_rules(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"util": "fn wrap(x) = x", "main": RULE},
            r"main.graft:1:27: 'wrap' is private to the pack 'util'; export it at \S+:1:1, and add 'import util'",
        ),
        ({"util": "fn wrap(x) = x", "main": f"import util\n{RULE}"}, r"export it at \S+util.graft:1:1\n"),
        ({"util": "ops Odd = Sin | Tan", "main": "fn f(x) = op(x) in Odd"}, "'Odd' is private to"),
        ({"util": "operator a.Op(x) { return x }", "main": "fn f(x) = a.Op(x)"}, "'a.Op' is private to"),
        ({"main": "fn f(x) = ScaledDotProductAttention(x, x, x)"}, "add 'import attention'"),
        ({"main": "fn f(x) = is_viewable(x, x)"}, 'private to the prelude; .* in a pack with "format": 1'),
        (
            {"a": "export fn wrap(x) = x", "b": "export fn wrap(x) = x", "main": f"import a import b\n{RULE}"},
            r"main.graft:2:27: 'wrap' is ambiguous: it is defined in 'a' \(\S+\) and in 'b'",
        ),
        ({"a": "export fn f(x) = x", "main": "import a\nfn f(x) = x"}, "already defined in the imported pack 'a'"),
        ({"main": "ops View = Reshape"}, "'View' is already defined in the prelude"),
        ({"a": "export fn wrap(x) = x", "b": "import a\nfn f(x) = x", "main": f"import b\n{RULE}"}, "add 'import a'"),
        ({"a": "import b\nfn f(x) = x", "b": "import a\nfn g(x) = x"}, "cycle: a -> b -> a"),
        ({"main": "import main\nfn f(x) = x"}, "'main' is this pack"),
        ({"main": "import atention\nfn f(x) = x"}, "unknown pack 'atention'; did you mean 'attention'"),
        (
            {"a": "operator Op(x) { return x }", "b": "operator Op(x) { return Neg(x) }"},
            "the operator 'Op' is already defined",
        ),
    ],
)
def test_scope_error_says_what_to_do(write_files, files, message):
    with pytest.raises(InputError, match=message):
        onnxgraft.load_rules(write_files(**files))


def test_private_builtin_definition_is_located_for_copying(write_files):
    definitions = [
        definition for module in load_builtin_rules().modules.values() for definition in module.definitions.values()
    ]
    names = [definition.name for definition in definitions]
    private = next(
        definition
        for definition in definitions
        if not definition.is_exported
        and names.count(definition.name) == 1
        and definition.name not in list_released_names()
    )
    with pytest.raises(InputError, match=re.escape(f"copy its definition from {private.span.location}")):
        onnxgraft.load_rules(write_files(main=f"fn f(x) = {private.name}(x)"))


def test_find_sees_private_definitions(write_files):
    directory = write_files(util="pattern sine(x) { case Sin(x) }")
    assert len(onnxgraft.find(parse_graph(MODEL), "sine(x)", rules=directory)) == 1


def test_docs_list_exactly_the_exports_of_the_prelude():
    (prelude,) = (module for module in load_builtin_rules().modules.values() if module.name == "prelude")
    table = (ROOT / "docs/packs.md").read_text("utf-8").partition("### The prelude")[2].partition("###")[0]
    documented = re.findall(r"`(\w+)", " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)))
    assert set(documented) == {name for name, definition in prelude.definitions.items() if definition.is_exported}
