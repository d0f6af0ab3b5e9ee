"""Plots of onnxgraft beside its peers."""

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from benchmarks.harness.tools import ORIGINAL

_PEER = {"markersize": 6, "markerfacecolor": "none", "markeredgewidth": 1.2}
_MARKS = {
    "onnxsim": {"label": "onnxsim", "marker": "s", "color": "#009e73", **_PEER},
    "onnxslim": {"label": "onnxslim", "marker": "D", "color": "#cc79a7", **_PEER},
    "onnxscript": {"label": "onnxscript", "marker": "v", "color": "#e69f00", **_PEER},
    "onnxscript-ort": {"label": "onnxscript for ORT", "marker": "^", "color": "#d55e00", **_PEER},
    "ort-transformers": {"label": "ORT transformers", "marker": "o", "color": "#555555", **_PEER},
    "portable": {"label": "onnxgraft portable", "marker": "o", "color": "#7cc4ee", "markersize": 7},
    "ort-cpu": {"label": "onnxgraft ort-cpu", "marker": "o", "color": "#00538a", "markersize": 8},
}
_QUANTIZER_MARKS = {
    "quantize_dynamic": {"marker": "^", "color": "#d55e00", **_PEER},
    "quantize_static": {"marker": "v", "color": "#e69f00", **_PEER},
    "MatMulNBits": {"marker": "o", "color": "#555555", **_PEER},
    "NNCF": {"marker": "D", "color": "#cc79a7", **_PEER},
    "onnxsim": {"marker": "s", "color": "#009e73", **_PEER},
}
_ERROR_LIMITS = (0.005, 1.5)  # a point outside them is drawn at the edge
_PANELS = {
    "nodes": "Nodes left, % of the original\n(lower is better)",
    "speedup": "Speed-up over the original\n(higher is better)",
    "seconds": "Seconds to optimise\n(lower is better)",
    "megabytes": "Peak memory, MB\n(lower is better)",
}


def _draw_panel(axes, models, field):
    for tool, mark in _MARKS.items():
        for row, records in enumerate(models.values()):
            record = records.get(tool, {})
            if field in record and not record["failure"] and record.get("verified", True):
                scale = 100 / records[ORIGINAL]["nodes"] if field == "nodes" else 1
                axes.plot(record[field] * scale, row, **mark)
    if field == "speedup":
        axes.axvline(1, color="#999999", linewidth=0.8, zorder=0)
    elif field == "nodes":
        axes.set_xlim(left=0)
    elif axes.has_data():
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    _style_panel(axes, _PANELS[field])


def draw_comparison(models, path):
    """Draw a row for each model, a panel for each metric, and a marker for each tool."""
    figure = Figure(figsize=(12, 1.6 + 0.32 * len(models)), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, field in zip(panels, _PANELS, strict=True):
        _draw_panel(axes, models, field)
    panels[0].set_yticks(range(len(models)), list(models))
    panels[0].set_ylim(len(models) - 0.5, -0.5)
    figure.legend(
        handles=[Line2D([], [], linestyle="", **mark) for mark in reversed(_MARKS.values())],
        loc="outside lower center",
        ncols=len(_MARKS),
        frameon=False,
        fontsize=9,
        title="An output that does not verify has no mark",
        title_fontsize=9,
    )
    _save_figure(figure, path)


def draw_precision_curves(models, budgets, path):
    """Draw speed-up against error in a panel for each model: a curve over `budgets`, and a marker for each peer."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(2, -(-len(models) // 2), sharex=True, sharey=True, squeeze=False).flat
    curve = {**_MARKS["ort-cpu"], "label": "onnxgraft --max-error", "markersize": 6}
    for axes, (name, records) in zip(panels, models.items(), strict=False):
        points = [records[str(budget)] for budget in budgets if not records[str(budget)]["failure"]]
        errors = [max(point["error"], _ERROR_LIMITS[0]) for point in points]
        axes.plot(errors, [point["speedup"] for point in points], clip_on=False, **curve)
        for peer, mark in _QUANTIZER_MARKS.items():
            if not (record := records[peer])["failure"]:
                error = min(max(record["error"], _ERROR_LIMITS[0]), _ERROR_LIMITS[1])
                axes.plot(error, record["speedup"], clip_on=False, **mark)
        axes.axhline(1, color="#999999", linewidth=0.8, zorder=0)
        axes.set(xscale="log", xlim=_ERROR_LIMITS)
        axes.set_xticks([0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1], ["0.01", "0.02", "0.05", "0.1", "0.2", "0.5", "1"])
        axes.xaxis.set_minor_locator(NullLocator())
        _style_panel(axes, name.split("-")[0])
    figure.supylabel("Speed-up over the original", fontsize=10)
    marks = [curve, *({"label": peer, "linestyle": "", **mark} for peer, mark in _QUANTIZER_MARKS.items())]
    figure.legend(
        handles=[Line2D([], [], **mark) for mark in marks],
        loc="outside lower center",
        ncols=len(marks),
        frameon=False,
        fontsize=9,
        title="Relative L2 error on unseen samples",
    )
    _save_figure(figure, path)


def _style_panel(axes, title):
    axes.set_title(title, fontsize=10)
    axes.grid(color="#e8e8e8")
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def _save_figure(figure, path):
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "onnxgraft"}):
        figure.savefig(path)
