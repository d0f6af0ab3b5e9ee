"""Renders a report's data as HTML. The template escapes all of it, and the page may load nothing."""

import base64
import hashlib
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, FileSystemLoader

from onnxgraft.dsl.highlighting import highlight_tokens
from onnxgraft.equivalence.compare import Tolerance
from onnxgraft.report.precision import build_plot, list_site_rows

_TEMPLATE_DIRECTORY = Path(__file__).parent


def render_page(data: dict[str, Any]) -> str:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATE_DIRECTORY), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(tokens=highlight_tokens, count="{:,}".format, tolerance=lambda terms: Tolerance(**terms))
    licence, library, script, style = (
        (_TEMPLATE_DIRECTORY / name).read_text("utf-8")
        for name in ("vendor/dagre.LICENSE", "vendor/dagre-3.1.5.min.js", "page.js", "page.css")
    )
    script = f"/* dagre\n\n{licence}*/\n{library.partition('//# sourceMappingURL')[0]}\n{script}"
    before, after = data["operators"]["before"], data["operators"]["after"]
    counts = [(op, before.get(op, 0), after.get(op, 0)) for op in before | after]
    precision = data.get("precision")
    return environment.get_template("page.html").render(
        **data,
        title=PurePath(data["model"]).name,
        counts=sorted(counts, key=lambda row: (-max(row[1:]), row[0])),
        largest=max((max(row[1:]) for row in counts), default=1),
        drawn=sorted((rule for rule in data["rules"] if rule["sample"]), key=_estimate_removed_nodes, reverse=True),
        effective={name.partition("/")[0] for name in data["fired"]},
        plot=precision and build_plot(precision),
        sites=precision and list_site_rows(precision),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=style,
    )


def _estimate_removed_nodes(rule: dict[str, Any]) -> int:
    """Extrapolate the net number of nodes that `rule` removed from its first firing."""
    kinds = [box["kind"] for side in ("before", "after") for box in rule["sample"][side]["boxes"]]
    return int(rule["fired"] * (kinds.count("removed") - kinds.count("added")))
