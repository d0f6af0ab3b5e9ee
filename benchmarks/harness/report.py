"""Markdown tables and summary figures. `models` holds a record for each model and tool."""

from statistics import geometric_mean

from benchmarks.harness.peers import PEERS
from benchmarks.harness.tools import ORIGINAL, PORTABLE_PEERS, TARGETS, TOOLS, VERIFYING

LARGE_MODEL_MEGABYTES = 300
CONVOLUTION_BOUND = "resnet"  # nearly all of its time is in one kernel, which no rewrite changes


def format_table(header, rows):
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def find_best(records, field, tools=PEERS, verified=True):
    """The lowest value among the tools whose output verifies, or else among those that gave one."""
    values = [r[field] for tool in tools if field in (r := records.get(tool, {})) and _is_eligible(r, verified)]
    return min(values, default=None)


def _is_eligible(record, verified):
    return not record["failure"] and (record.get("verified") or not verified)


def _format_cell(record, field, spec):
    if record.get("failure"):
        return "failed"
    if field not in record:
        return ""
    text = format(record[field], spec)
    return f"~~{text}~~" if record.get("verified") is False else text


def _format_tool_table(models, field, spec, tools):
    tools = [tool for tool in tools if any(field in records.get(tool, {}) for records in models.values())]
    rows = [
        [name, *(_format_cell(model_records.get(tool, {}), field, spec) for tool in tools)]
        for name, model_records in models.items()
    ]
    return format_table(["model", *tools], rows) if tools else ""


def _get_field(models, tool, field):
    return {name: records[tool][field] for name, records in models.items() if field in records.get(tool, {})}


def _divide_by_best(models, tool, field, peers=PEERS, verified=True):
    """By model, `field` of `tool` over the best peer's, or over the original's if no peer is eligible."""
    baselines = {
        name: find_best(model_records, field, peers, verified) or model_records[ORIGINAL].get(field)
        for name, model_records in models.items()
    }
    return {name: value / baselines[name] for name, value in _get_field(models, tool, field).items() if baselines[name]}


def _iter_figures(models):
    """Each figure's name and its values by model."""
    yield "nodes, ort-cpu over the best peer's", _divide_by_best(models, "ort-cpu", "nodes")
    yield "nodes, portable over the best portable peer's", _divide_by_best(models, "portable", "nodes", PORTABLE_PEERS)
    without_resnet = {name: records for name, records in models.items() if CONVOLUTION_BOUND not in name}
    for tool in [*reversed(TARGETS), *PEERS]:
        yield f"model speed-up without ResNet, {tool}", _get_field(without_resnet, tool, "speedup")
    yield "model speed-up with ResNet, ort-cpu", _get_field(models, "ort-cpu", "speedup")
    large = {
        name: records for name, records in models.items() if records[ORIGINAL]["file_megabytes"] > LARGE_MODEL_MEGABYTES
    }
    for title, subset, tool, verified in [
        ("ort-cpu against the fastest peer", models, "ort-cpu", True),
        (f"the same on models over {LARGE_MODEL_MEGABYTES} MB", large, "ort-cpu", True),
        ("ort-cpu against the fastest peer, right or wrong", models, "ort-cpu", False),
        (f"the same on models over {LARGE_MODEL_MEGABYTES} MB", large, "ort-cpu", False),
        (f"{VERIFYING} against the fastest peer", models, VERIFYING, True),
    ]:
        ratios = _divide_by_best(subset, tool, "seconds", verified=verified)
        yield f"tool speed-up, {title}", {name: 1 / ratio for name, ratio in ratios.items()}
    for tool in [*TARGETS, VERIFYING]:
        yield f"peak MB, {tool}", _get_field(models, tool, "megabytes")
    yield (
        "peak MB, the leanest peer",
        {name: low for name, model_records in models.items() if (low := find_best(model_records, "megabytes"))},
    )


def _format_summary(models):
    rows = []
    for title, values in _iter_figures(models):
        if values:
            spec = ".0f" if "MB," in title else ".2f"
            extremes = (
                f"{values[name]:{spec}} ({name})" for name in (min(values, key=values.get), max(values, key=values.get))
            )
            rows.append([title, len(values), format(geometric_mean(values.values()), spec), *extremes])
    return format_table(["figure", "models", "geometric mean", "lowest", "highest"], rows)


def _format_checks(models):
    def format_tally(values):
        return f"{sum(values.values())} of {len(values)}" if values else ""

    rows = []
    for tool in TOOLS:
        if finished := {name: not failure for name, failure in _get_field(models, tool, "failure").items()}:
            rows.append(
                [
                    tool,
                    format_tally(finished),
                    *(format_tally(_get_field(models, tool, key)) for key in ("verified", "fixpoint")),
                ]
            )
    return format_table(["tool", "finished", "verified", "same bytes when optimised again"], rows)


def _iter_problems(models):
    for name, records in models.items():
        for tool, record in records.items():
            if problem := record.get("failure") or record.get("reason"):
                yield f"- {name}, {tool}: `{problem.replace('`', chr(39))}`"
            if record.get("fixpoint") is False:
                yield f"- {name}, {tool}: optimising the output again changes it"


def format_report(models):
    outputs = [*PEERS, *TARGETS]
    sections = {
        "Nodes other than Constant": _format_tool_table(models, "nodes", "d", [ORIGINAL, *outputs]),
        "Fused attention operators": _format_tool_table(models, "attention", "d", outputs),
        "Largest absolute error on the sample inputs": _format_tool_table(models, "error", ".1e", outputs),
        "Latency in ms": _format_tool_table(models, "milliseconds", ".1f", [ORIGINAL, *outputs]),
        "Speed-up over the original": _format_tool_table(models, "speedup", ".2f", outputs),
        "Seconds to optimise": _format_tool_table(models, "seconds", ".2f", TOOLS),
        "Peak memory in MB": _format_tool_table(models, "megabytes", ".0f", TOOLS),
        "Problems": "\n".join(_iter_problems(models)),
        "Checks": _format_checks(models),
        "Summary": _format_summary(models),
    }
    paragraphs = [f"## {title}\n\n{body}" for title, body in sections.items() if body]
    return "\n\n".join(["A struck figure belongs to an output that does not verify, and does not count.", *paragraphs])
