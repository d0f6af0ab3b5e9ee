"""Names in JSON packs and profiles, and the analysis of unsaved files."""

import json

import pytest

from onnxgraft import check_rules
from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY
from onnxgraft.errors import InputError
from onnxgraft.lint.workspace import analyze_file
from tests.support import write_pack

TYPOS = {
    'rank(x) + "a" > 1': "without quotes",
    'supports("Atention")': "'Attention'",
    'attr(y, "alhpa") > 0': "'alpha'",
    'rank(x) < limit("rnak")': "'rank'",
}


def get_text_at(path, span):
    """The text of the file `path` from the position of `span` to the end of that line."""
    line, column = span.position
    return path.read_text().splitlines()[line - 1][column - 1 :]


@pytest.mark.parametrize("key", ["capabilities", "validators"])
def test_typo_in_json_is_located_in_the_file(tmp_path, key):
    entry = {"name": "r", "match": "y = Elu(x, **_)", "where": list(TYPOS)}
    entries = {
        "capabilities": {"flag": "c", "numerics": "exact", "rules": [entry | {"replace": "y => x"}]},
        "validators": entry | {"severity": "info", "message": "m"},
    }
    path = write_pack(tmp_path / "pack.json", **{key: [entries[key]]})
    remarks = check_rules(path).remarks
    assert [get_text_at(path, remark.span).split('\\"')[1] for remark in remarks] == ["a", "Atention", "alhpa", "rnak"]
    assert all(advice in remark.message for advice, remark in zip(TYPOS.values(), remarks, strict=True))
    assert {remark.severity for remark in remarks} == {"error"}


def test_default_of_a_list_parameter_is_checked_where_it_is_used(tmp_path):
    rule = {"name": "r", "match": "y = Sin(x)", "where": "op(x) in names", "replace": "y => x"}
    capability = {"flag": "c", "numerics": "exact", "parameters": {"names": ["Conv", "Gmem"]}, "rules": [rule]}
    (remark,) = check_rules(write_pack(tmp_path / "pack.json", capabilities=[capability])).remarks
    assert "'Gmem'; did you mean 'Gemm'?" in remark.message


@pytest.mark.parametrize(
    ("properties", "typo", "intended"),
    [
        ({"operators": {"Add": "*", "Rleu": "float"}}, "Rleu", "Relu"),
        ({"extends": "ort-cpu", "also": {"BiasGelu": "float"}}, "BiasGelu", "com.microsoft.BiasGelu"),
        ({"ranks": {"Trasnpose": 4}}, "Trasnpose", "Transpose"),
        ({"last_opsets": {"resize": 11}}, "resize", "Resize"),
        ({"operators": {"AcmeWarp": "*"}, "costs": {"AcmeWrap": 3}}, "AcmeWrap", "AcmeWarp"),
        ({"limits": {"rnak": 4}}, "rnak", "rank"),
        ({"limits": {"max_rank": 4}}, "max_rank", "rank"),
        ({"older": {"2.0": {"limits": {"tensor_byte": 4}}}}, "tensor_byte", "tensor_bytes"),
        ({"older": {"2.0": {"without": ["Sofmax"]}}}, "Sofmax", "Softmax"),
        ({"older": {"2.0": {"rejects": ["com.microsoft.Gleu:0(*)"]}}}, "com.microsoft.Gleu", "com.microsoft.Gelu"),
        ({"unsupported_forms": {"Gemm": [{"alhpa": [2.0]}]}}, "alhpa", "alpha"),
        ({"domains": ["com.microsft"]}, "com.microsft", "com.microsoft"),
        ({"runtime": "openvnio"}, "openvnio", "openvino"),
        ({"device": "nup"}, "nup", "npu"),
    ],
)
def test_misspelt_name_in_a_profile_is_located(tmp_path, properties, typo, intended):
    path = write_pack(tmp_path / "pack.json", targets=[{"name": "acme-npu", **properties}])
    (remark,) = check_rules(path).remarks
    assert get_text_at(path, remark.span).startswith(f'"{typo}')
    assert f"did you mean '{intended}'?" in remark.message


def test_own_limits_operators_and_devices_have_no_diagnostic(tmp_path):
    target = {
        "name": "acme-tpu",
        "runtime": "acme",
        "device": "tpu",
        "domains": ["acme"],
        "limits": {"lanes": 8, "ranks": 2, "sram_bytes": 4096},
        "operators": {"AcmeConv": "*", "Relu6": "*", "acme.Fused": "*"},
    }
    guards = ['supports("AcmeConv") and op(x) != "acme.Fused"', 'size(x) < limit("lanes") * limit("ranks")']
    rule = {"name": "r", "match": "y = Sin(x)", "where": guards, "replace": "y => x"}
    capability = {"flag": "c", "numerics": "exact", "when": {"device": "TPU"}, "rules": [rule]}
    assert check_rules(write_pack(tmp_path / "pack.json", targets=[target], capabilities=[capability])).remarks == []


def test_misspelt_gate_value_and_workaround_flag_are_located(tmp_path):
    validator = {"name": "v", "severity": "info", "message": "m", "limit": "rank"}
    path = write_pack(tmp_path / "pack.json", validators=[validator | {"unless": [{"vendor": ["apple", "intle"]}]}])
    (remark,) = check_rules(path).remarks
    assert (get_text_at(path, remark.span), remark.kind) == ('"intle"', "gate")
    with pytest.raises(InputError, match="did you mean 'merge-axes'") as caught:
        check_rules(write_pack(path, validators=[validator | {"cures": ["merge-axis"]}]))
    assert get_text_at(path, caught.value.span) == '"merge-axis"'


def test_unsaved_rule_file_is_analysed_with_its_pack_and_imports(tmp_path):
    path = tmp_path / "rules" / "mine.graft"
    path.parent.mkdir()
    path.write_text("not the text of the editor")
    (tmp_path / "util.graft").write_text("export fn is_small(x) = size(x) < 4\nfn get_two() = 2")
    capability = {"flag": "c", "numerics": "exact", "parameters": {"count": 2}, "sources": ["rules/mine.graft"]}
    write_pack(tmp_path / "pack.json", imports=["util"], capabilities=[capability])
    text = 'rule a { y = Sni(x)  y => x }\nrule b { y = Cos(x)  where is_small(x) and count > "2"  y => x }'
    analysis = analyze_file(path, {path: text})
    assert [(entry.kind, entry.span.position) for entry in analysis.diagnostics] == [
        ("load", (1, 14)),
        ("type", (2, 44)),
    ]
    assert {"is_small", "View", "get_two"} & analysis.definitions.keys() == {"is_small", "View"}


@pytest.mark.parametrize(
    ("filename", "text"),
    [
        ("a.graft", "rule a { y = "),
        ("a.examples.graft", "rule"),
        ("a.json", "{"),
        ("a.json", json.dumps({"format": 2, "name": "a", "imports": 1, "capabilities": [1], "sources": 2})),
        ("a.json", json.dumps({"format": 2, "name": "a", "sources": ["missing.graft"]})),
    ],
)
def test_invalid_unsaved_text_gives_a_load_diagnostic(tmp_path, filename, text):
    (tmp_path / "a.graft").write_text("fn f(x) = x")
    (path := tmp_path / filename).write_text("")
    (diagnostic,) = analyze_file(path, {path: text}).diagnostics
    assert (diagnostic.kind, diagnostic.span.source.path) == ("load", str(path))


@pytest.mark.parametrize("filename", ["prelude.graft", "fusion/gelu.graft", "shapes/pack.json"])
def test_builtin_file_has_no_diagnostic_in_the_editor(filename):
    assert analyze_file(BUILTIN_DIRECTORY / filename, {}).diagnostics == []
