"""A pack of format 1 sees the definitions of onnxgraft 0.1.

`definitions_0_1.txt` has the keyword, name and parameter count of each, as that release loaded them.
"""

import warnings
from pathlib import Path

import pytest

import onnxgraft
from onnxgraft.dsl import syntax as s
from onnxgraft.errors import InputError, UpgradeWarning
from tests.support import list_ops, parse_graph, write_pack

DEFINITIONS = [line.split() for line in Path(__file__).with_name("definitions_0_1.txt").read_text().splitlines()]
MODEL = "(float[2, 3] x) => (float[2, 3] y) { y = Sin(x) }"


def write_format_1_pack(directory, text, format_version=1):
    (directory / "old.graft").write_text(text)
    capability = {"flag": "old", "numerics": "rounding", "sources": ["old.graft"]}
    return write_pack(directory / "pack.json", format=format_version, capabilities=[capability])


def format_use(keyword, name, parameter_count):
    parameters = ", ".join(f"p{index}" for index in range(int(parameter_count)))
    if keyword == "ops":
        return f"ops Use_{name} = {name}"
    if keyword == "pattern":
        return f"pattern use_{name}({parameters}) {{ case {name}({parameters}) }}"
    return f"fn use_{name}({parameters}) = {name}({parameters})"


def test_every_released_name_resolves_to_the_released_definition(tmp_path):
    path = write_format_1_pack(tmp_path, "\n".join(format_use(*definition) for definition in DEFINITIONS))
    with pytest.warns(UpgradeWarning, match='old.graft:1:.* set "format": 2'):
        module = onnxgraft.load_rules(path).modules[str(path)]
    assert len(DEFINITIONS) == 306
    assert sorted(module.released_names) == sorted(name for _, name, _ in DEFINITIONS)
    calls = (call for use in module.definitions.values() for call in s.walk_tree(use) if isinstance(call, s.Call))
    assert {Path(call.definition.span.source.path).name for call in calls} == {"release-0.1.graft"}


def test_released_function_builds_its_released_nodes_also_from_the_cache(tmp_path):
    path = write_format_1_pack(tmp_path, "rule r { y = Sin(x)  y => swapped(Cos(swapped(x))) }")
    for _ in range(2):
        with pytest.warns(UpgradeWarning, match=r"\(swapped\)"):
            result = onnxgraft.optimize(parse_graph(MODEL), rules=path, only="old", verify=False)
        assert list_ops(result.model) == ["Transpose", "Cos", "Transpose"]


def test_own_definitions_override_the_prelude_and_newer_functions_without_a_warning(tmp_path):
    text = (
        "ops View = Sin  fn make_ones(x) = Cos(x)  fn stat(x) = Abs(x)  rule r { y = View(x)  y => stat(make_ones(x)) }"
    )
    with warnings.catch_warnings(action="error", category=UpgradeWarning):
        catalogue = onnxgraft.load_rules(write_format_1_pack(tmp_path, text))
    result = onnxgraft.optimize(parse_graph(MODEL), rules=catalogue, only="old", verify=False)
    assert list_ops(result.model) == ["Cos", "Abs"]


def test_released_operator_and_attribute_are_renamed_in_strings(tmp_path):
    text = """rule r { y = Weigh(_, v, **_)  where op(v) != "Attend" and attr(y, "cap") > 0  y => v }"""
    path = write_format_1_pack(tmp_path, text)
    with pytest.warns(UpgradeWarning):
        _, rule = onnxgraft.load_rules(path).get_rule("old/r")
    strings = [node.value for node in s.walk_tree(rule) if isinstance(node, s.Literal) and node.value]
    assert strings == ["ScaledDotProductAttention", "softcap"]
    assert [(remark.kind, remark.severity) for remark in onnxgraft.check_rules(path).remarks] == [("format", "warning")]


@pytest.mark.parametrize(
    ("call", "step"),
    [
        ("swapped(x)", r"copy 'swapped' from \S+release-0.1.graft"),
        ("Attend(x, x, x)", "write 'ScaledDotProductAttention'"),
    ],
)
def test_format_2_rejects_a_released_name_with_the_upgrade_step(tmp_path, call, step):
    with pytest.raises(InputError, match=step):
        onnxgraft.load_rules(write_format_1_pack(tmp_path, f"fn f(x) = {call}", format_version=2))
