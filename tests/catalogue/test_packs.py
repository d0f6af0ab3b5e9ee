import pytest

from onnxgraft import InputError, load_rules
from onnxgraft.catalogue.selection import select_capabilities
from tests.support import list_ops, optimize_and_check, write_pack

MERGE_EXP = {
    "name": "merge_exp",
    "match": "y = Mul(Exp(a), Exp(b))",
    "where": "rank(a) >= 1",
    "replace": "y => Exp(Add(a, b))",
}
GRAPH = "(float[N] a, float[N] b) => (float[N] y) { p = Exp(a) q = Exp(b) y = Mul(p, q) }"


def make_capability(flag="merge-exp", **keys):
    return {"flag": flag, "numerics": "rounding", "default": True, "rules": [MERGE_EXP], **keys}


def write_acme_pack(directory, *capabilities):
    return write_pack(directory / "acme pack.json", capabilities=capabilities)


def get_load_error(path):
    with pytest.raises(InputError) as raised:
        load_rules(path)
    return str(raised.value).replace(f"{path.parent}/", "")


def test_a_pack_rewrites_a_model(tmp_path):
    assert list_ops(
        optimize_and_check(GRAPH, rules=write_acme_pack(tmp_path, make_capability()), only="merge-exp")
    ) == ["Add", "Exp"]


@pytest.mark.parametrize(
    ("where", "fires"),
    [(["rank(a) == 1", "rank(b) == 2"], False), (["rank(a) == 2 or", "rank(b) == 1"], True), ([], True)],
)
def test_guard_list_is_parsed_per_line_or_as_one_text(tmp_path, where, fires):
    path = write_acme_pack(tmp_path, make_capability(rules=[{**MERGE_EXP, "where": where}]))
    assert ("Add" in list_ops(optimize_and_check(GRAPH, rules=path, only="merge-exp"))) is fires


def test_files_with_bom_crlf_and_backslashes_load(tmp_path):
    rule = "# größer ≥\r\nrule r {\r\n\ty = Mul(Exp(ä), Exp(b))\r\n\ty => Exp(Add(ä, b))\r\n}\r\n"
    (tmp_path / "my rules.graft").write_bytes(rule.encode("utf-8-sig"))
    path = write_acme_pack(tmp_path, make_capability(rules=[], sources=[".\\my rules.graft"]))
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "settings.json").write_text('{"editor": "any"}')
    assert list_ops(optimize_and_check(GRAPH, rules=tmp_path, only="merge-exp")) == ["Add", "Exp"]


def test_edit_invalidates_the_cache(tmp_path):
    path = write_acme_pack(tmp_path, make_capability(rules=[], sources=["r.graft"]))
    for name in ("first", "later"):
        (tmp_path / "r.graft").write_text(f"rule {name} {{ y = Neg(Neg(x)) y => x }}")
        assert [rule.name for rule in load_rules(path).capabilities["merge-exp"].rules] == [name]


def test_error_in_inline_rule_points_into_the_json(tmp_path):
    rule = {**MERGE_EXP, "match": ["y = Mul(p, Exp(b))", 'p = Pad(a, _, mode="é", mod=1)']}
    assert get_load_error(write_acme_pack(tmp_path, make_capability(rules=[rule]))) == (
        "acme pack.json:14:45: Pad has no attribute 'mod'; did you mean 'mode'?\n"
        '              "p = Pad(a, _, mode=\\"\\u00e9\\", mod=1)"\n'
        "                                              ^^^"
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"defualt": True}, "17:7: unknown key 'defualt'; did you mean 'default'?"),
        ({"numerics": "roundng"}, "did you mean 'rounding'?"),
        ({"numerics": "lossy"}, "A lossy capability is never on by default"),
        ({"priority": "high"}, 'capabilities[0].priority: expected integer, not "high"'),
        ({"requires": ["fold-constant"]}, "did you mean 'fold-constants'?"),
        ({"sources": ["absent.graft"]}, "there is no file 'absent.graft'"),
        ({"when": {"version": "new"}}, "not a version range"),
    ],
)
def test_invalid_capability_is_reported(tmp_path, keys, message):
    assert message in get_load_error(write_acme_pack(tmp_path, make_capability(**keys)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "pack.json:1:1: not valid JSON"),
        (b'{"format": 1,\n "name": "a",}', "pack.json:2:13: not valid JSON"),
        (b'{"format": 3, "name": "a"}', "format: 3 is not one of"),
        (b'{"format": 1, "name": "a", "name": "b"}', "'name' is given twice"),
        (b"[]", "expected object"),
        (b"[" * 200_000, "nested too deeply"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_malformed_pack_is_reported(tmp_path, content, message):
    (tmp_path / "pack.json").write_bytes(content)
    assert message in get_load_error(tmp_path / "pack.json")


def test_parameters_reach_the_rules(tmp_path):
    rule = {**MERGE_EXP, "where": "rank(a) >= least"}
    options = {
        "rules": write_acme_pack(tmp_path, make_capability(rules=[rule], parameters={"least": 2})),
        "only": "merge-exp",
    }
    assert "Add" not in list_ops(optimize_and_check(GRAPH, **options))
    assert "Add" in list_ops(optimize_and_check(GRAPH, set={"merge-exp.least": "1"}, **options))
    with pytest.raises(InputError, match="must be a number, not 'many'"):
        optimize_and_check(GRAPH, set={"merge-exp.least": "many"}, **options)
    with pytest.raises(InputError, match="did you mean 'least'"):
        optimize_and_check(GRAPH, set={"merge-exp.lest": 1}, **options)


@pytest.fixture
def chosen(tmp_path):
    path = write_acme_pack(
        tmp_path,
        make_capability("base", default=False),
        make_capability("top", requires=["base"]),
        make_capability("conflicting", default=False, conflicts=["base"]),
        make_capability("gated", when={"runtime": "ONNXRuntime", "version": ">=1.20"}),
    )
    catalogue = load_rules(path)

    def select_flags(target="portable", **options):
        enabled = select_capabilities(catalogue, catalogue.get_target(target), **options)
        return [entry.capability.flag for entry in enabled if not entry.capability.is_builtin]

    return select_flags


def test_selection_follows_requirements_conflicts_and_gates(chosen):
    assert chosen() == chosen(only=["top"]) == chosen("ort-cpu@1.19") == ["base", "top"]
    assert chosen("ORT-CPU") == ["base", "top", "gated"]
    assert chosen(disable=["base"]) == []
    assert chosen(enable=["conflicting"]) == ["conflicting"]
    with pytest.raises(InputError, match="conflicts with"):
        chosen(enable=["conflicting", "top"])
    with pytest.raises(InputError, match="'base' is disabled"):
        chosen(enable=["top"], disable=["base"])


def test_an_installed_package_adds_packs_without_being_imported(tmp_path, monkeypatch):
    (packs := tmp_path / "acme_rules" / "packs").mkdir(parents=True)
    (packs.parent / "__init__.py").write_text("raise SystemExit('imported')")
    write_acme_pack(packs, make_capability())
    (info := tmp_path / "acme_rules-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onnxgraft.packs]\nacme = acme_rules.packs\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_rules().capabilities["merge-exp"].pack == "acme"
