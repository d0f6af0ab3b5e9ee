import json
import os
import re
import shutil
import subprocess
from html import escape

import onnx
import pytest

import onnxgraft
from onnxgraft.report.page import render_page
from tests.support import parse_graph, write_pack

GRAPH = """(float[N,4] x) => (float[N,4] y) <float one = {1}> {
    a = Abs(x)  d = Add(a, one)  s = Div(x, d)  t = Tan(s)  y = Erf(t) }"""
MARKUP = "</script><b id='injected' title=\"x\">&amp;"
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)

RULES = """\
rule expand_tan {
  y = Tan(x)  # a comment
  y => Div(Sin(x), Cos(x))
  # An example.
  matches "(float[2] x) => (float[2] y) { y = Tan(x) }"
}
"""
PACK = {
    "targets": [{"name": "toy", "runtime": "toy"}],
    "capabilities": [
        {"flag": "no-tan", "description": MARKUP, "numerics": "rounding", "phase": "device", "sources": ["toy.graft"]}
    ],
    "validators": [
        {"name": "tan", "severity": "error", "message": "Tan hangs.", "cures": ["no-tan"], "source": "Erratum 7"},
        {"name": "erf", "severity": "error", "message": MARKUP, "match": "y = Erf(x)"},
    ],
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """With the reports of one run, in which a finding is cured, one stays, and names hold markup."""
    directory = tmp_path_factory.mktemp("report")
    (directory / "toy.graft").write_text(RULES)
    write_pack(directory / "toy.json", **PACK)
    model = parse_graph(GRAPH)
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[2].input[0] = MARKUP
    model.graph.node[4].name = MARKUP
    onnx.save(model, directory / "m.onnx")
    for name in ("r.json", "r.html"):
        options = {"target": "toy", "rules": directory / "toy.json", "report": directory / name}
        onnxgraft.optimize(directory / "m.onnx", directory / "out.onnx", **options)
    return directory


@pytest.fixture
def data(directory):
    return json.loads((directory / "r.json").read_text())


def get_section_text(page, name):
    """The text of a card."""
    inside = re.search(rf'id="{name}">(.*?)</section>', page, re.DOTALL)[1]
    return " ".join(re.sub("<[^>]*>", " ", inside).split())


def test_page_renders_from_the_json_data(directory, data):
    """The two reports come from different runs, so their times differ."""
    pages = render_page(data), (directory / "r.html").read_text("utf-8")
    rendered, written = (re.sub("<h2>Time and firings.*?</section>", "", page, flags=re.DOTALL) for page in pages)
    assert rendered == written


def test_a_rule_comes_with_its_source_and_its_first_firing(data):
    rule = next(rule for rule in data["rules"] if rule["name"] == "no-tan/expand_tan")
    assert rule["source"] == "rule expand_tan {\n  y = Tan(x)  # a comment\n  y => Div(Sin(x), Cos(x))\n}"
    before, after = (
        {box["label"]: box["kind"] for box in rule["sample"][side]["boxes"]} for side in ("before", "after")
    )
    assert before == {"s": "input", "Tan": "removed", "t": "output"}
    assert after == {"s": "input", "Sin": "added", "Cos": "added", "Div": "added", "t": "output"}
    assert len(rule["sample"]["after"]["edges"]) == 5


def test_page_shows_findings_reasons_and_verification(data):
    page = render_page(data)
    findings = get_section_text(page, "findings")
    assert findings.startswith("Findings error erf")
    assert findings.endswith(
        "cured tan Tan hangs. 1 found, 0 left: Tan t (float[N,4]) Workaround: no-tan Source: Erratum 7"
    )
    assert "Cannot compile it" in page
    assert "cures tan at 1 location(s): Tan hangs. no-tan" in get_section_text(page, "capabilities")
    assert "result verified on onnxruntime" in get_section_text(page, "verification")


def test_page_shows_tuning_device_result_and_disabled_capabilities(data):
    trials = [{"flag": "a", "on": True, "speedup": 1.25, "kept": True}, {"flag": "b", "on": False, "speedup": 0.0}]
    page = render_page(
        data
        | {"tuning": {"backend": "toy 1.0", "inputs": "x[2, 4]", "trials": trials, "untried": ["c"]}}
        | {"on_device": data["verification"] | {"status": "failed", "backend": "toy 1.0", "reason": "y differs"}}
        | {"left_out": {"d": "y is wrong"}}
    )
    assert "x[2, 4] a on 1.250x kept b off fails Not tried within the budget: 1" in get_section_text(page, "tuning")
    assert "device failed on toy 1.0: y differs" in get_section_text(page, "verification")
    assert "disabled, because with it y is wrong d" in get_section_text(page, "capabilities")


def test_page_loads_no_resources_and_escapes_names(data):
    page = render_page(data)
    markup = re.sub(r"<script>.*?</script>", "", page, flags=re.DOTALL)
    assert re.findall(r'(?:src|href)="(?!#)|url\((?!#)|@import', markup) == []
    assert "default-src 'none'" in page
    assert "<b id" not in page


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_browser_draws_every_graph(directory, data, tmp_path):
    no_changes = ["--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        CHROMIUM,
        "--headless",
        "--disable-gpu",
        *no_changes,
        *as_root,
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
    ]
    dom = subprocess.check_output([*command, (directory / "r.html").as_uri()], stderr=subprocess.DEVNULL, timeout=120)
    drawings = [rule["sample"][side] for rule in data["rules"] if rule["sample"] for side in ("before", "after")]
    assert dom.count(b"<rect ") == sum(len(drawing["boxes"]) for drawing in drawings) > 0
    assert f"<title>{escape(MARKUP, quote=False)}\n" in dom.decode()


def test_new_nodes_name_their_rule(directory):
    nodes = onnx.load(directory / "out.onnx").graph.node
    rule_names = {node.op_type: {entry.key: entry.value for entry in node.metadata_props} for node in nodes}
    assert (rule_names["Sin"], rule_names["Erf"]) == ({"onnxgraft.rule": "no-tan/expand_tan"}, {})


def test_unchanged_in_memory_model_gets_a_report(tmp_path):
    onnxgraft.optimize(parse_graph("(float[2] x) => (float[2] x) {}"), verify=False, report=tmp_path / "r.HTML")
    assert "The models were not run." in (tmp_path / "r.HTML").read_text("utf-8")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("r.pdf", "ends in .html or .json"), ("no/r.html", "no such directory"), ("toy.json", "uses that")],
)
def test_bad_report_path_is_rejected_before_rewriting(directory, name, cause):
    with pytest.raises(onnxgraft.InputError, match=cause):
        onnxgraft.optimize(
            directory / "m.onnx", directory / "new.onnx", rules=directory / "toy.json", report=directory / name
        )
    assert not (directory / "new.onnx").exists()


@pytest.mark.parametrize("option", ["report", "save_config"])
def test_single_model_options_are_rejected_for_a_batch(directory, tmp_path, option):
    with pytest.raises(onnxgraft.InputError, match="is for one model at a time"):
        list(
            onnxgraft.optimize_many(
                [directory / "m.onnx", directory / "out.onnx"], tmp_path, **{option: tmp_path / "x.json"}
            )
        )
    assert list(tmp_path.iterdir()) == []
