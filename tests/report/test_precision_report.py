"""The part of the HTML report that shows a precision search."""

import json
import re
from html import unescape

import numpy as np
import onnx
import pytest

import onnxgraft
from onnxgraft.report.page import render_page
from tests.report.test_report import MARKUP, get_section_text
from tests.support import parse_graph


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory, random = tmp_path_factory.mktemp("precision"), np.random.default_rng(0)
    model = parse_graph("(float[N,64] x) => (float[N,64] y) { a = MatMul(x, v)  r = Relu(a)  y = MatMul(r, w) }")
    for name in "vw":
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(size=(64, 64)).astype("f4"), name))
    inputs = [{"x": random.normal(size=(8, 64)).astype("f4")} for _ in range(8)]
    options = {"max_error": 0.05, "objective": "size", "only": "quantize-weights", "inputs": inputs}
    onnxgraft.optimize(model, target="ort-cpu", report=directory / "r.json", **options)
    return json.loads((directory / "r.json").read_text())


def render_with(data, **fields):
    return render_page(data | {"precision": data["precision"] | fields})


def get_circles(page, kind):
    return [(float(x), float(y)) for x, y in re.findall(rf'class="{kind}" cx="([\d.]+)" cy="([\d.]+)"', page)]


def test_page_shows_the_summary_and_sites_of_a_search(data):
    page, report = render_page(data), data["precision"]
    summary = get_section_text(page, "precision")
    assert f"error {report['error']:.3g} (l2, at most 0.05)" in summary
    assert "quantize-weights/matmul_weights_int8 2 unchanged 0" in summary
    assert get_section_text(page, "sites").count("MatMul matmul_weights_int8") == 2
    assert (len(get_circles(page, "result")), len(get_circles(page, "trial"))) == (1, len(report["trials"]))
    assert "size reduction" in summary


def test_plot_positions_follow_error_and_gain(data):
    trials = [{"error": 0.025, "gain": 1.5}, {"error": 0.075, "gain": 2.5}]
    page = render_with(data, objective="speed", error=0.05, speedup=2, lossless_speedup=1.1, trials=trials)
    ((result_x, result_y),), (low, high) = get_circles(page, "result"), get_circles(page, "trial")
    assert low[0] < high[0]
    assert low[1] > high[1]
    assert (result_x, result_y) == pytest.approx(np.mean([low, high], axis=0), abs=0.1)
    assert f'class="budget" d="M{result_x},' in page


def test_predicted_l2_errors_are_not_plotted_against_another_metric(data):
    frontier = [{"error": 0.01, "gain": 1.5}, {"error": 0.02, "gain": 2}]
    assert "<polyline" in render_with(data, frontier=frontier)
    assert "<polyline" not in render_with(data, frontier=frontier, metric="top1")


def test_search_without_sites_or_measurements_shows_its_note(data):
    empty = {"sites": [], "recipes": {}, "trials": [], "frontier": [], "outputs": {}}
    page = render_with(data, **empty, error=None, max_error=None, note="no recipe matches")
    summary = get_section_text(page, "precision")
    assert "error not measured" in summary
    assert "note no recipe matches" in summary
    assert 'id="sites"' not in page
    assert 'class="plot"' not in page


def test_500_sites_are_sorted_by_sensitivity_and_names_stay_text(data):
    sites = [
        {
            "name": f"{MARKUP}{index}",
            "op": MARKUP,
            "rule": f"a/{MARKUP}",
            "sensitivity": index / 1000 if index else None,
        }
        for index in range(500)
    ]
    page = render_with(data, sites=sites, recipes={f"a/{MARKUP}": 500}, outputs={MARKUP: {"l2": 0}}, note=MARKUP)
    names = [unescape(name) for name in re.findall("<bdi>(.*?)</bdi>", page)]
    assert names == [site["name"] for site in reversed(sites)]
    assert "<b id" not in page
    assert "<summary>492 more</summary>" in page
