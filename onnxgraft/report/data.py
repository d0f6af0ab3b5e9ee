"""Collects a report's data, and writes it."""

import re
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY
from onnxgraft.dsl.printer import format_as_written
from onnxgraft.dsl.syntax import Rule
from onnxgraft.errors import InputError
from onnxgraft.output_files import check_writable, write_json, write_text
from onnxgraft.pipeline.job import Job
from onnxgraft.pipeline.result import Result
from onnxgraft.pipeline.run import run_pipeline
from onnxgraft.report.drawings import DrawingRecorder

_HTML_SUFFIXES = (".html", ".htm")


def run_with_report(job: Job, output: Path | None, path: Path) -> Result:
    """Call `run_pipeline` with `job` and `output`, and write its report to `path`."""
    options = job.options
    if path.suffix.lower() not in (*_HTML_SUFFIXES, ".json"):
        raise InputError(f"{path}: a report's name ends in .html or .json")
    check_writable(path, (job.source, output, *options.list_batches(), options.config, *job.catalogue.files))
    result = run_pipeline(
        replace(job, options=replace(options, time_rules=True), make_observer=DrawingRecorder), output
    )
    data = _collect_data(result, job.name)
    if path.suffix.lower() in _HTML_SUFFIXES:
        from onnxgraft.report.page import render_page

        write_text(path, render_page(data))
    else:
        write_json(path, data)
    return result


def _collect_data(result: Result, model: str) -> dict[str, Any]:
    """Return `result.to_json()` with the source and a drawing of each rule that fired, most frequent first."""
    recorder, rules = result.rewritten.observer, []
    assert isinstance(recorder, DrawingRecorder)
    capabilities = {entry.capability.flag: entry.capability for entry in result.rewritten.selection.enabled}
    for name, count in result.fired.most_common():
        flag, _, rule_name = name.partition("/")
        capability = capabilities[flag]
        rule = next((rule for rule in capability.rules if rule.name == rule_name), None)
        fields = {"name": name, "fired": count, "description": capability.description, "numerics": capability.numerics}
        source = {"location": _format_location(rule), "source": _format_without_examples(rule)} if rule else {}
        rules.append({**fields, **source, "sample": recorder.get_sample(rule) if rule else None})
    return {"onnxgraft": version("onnxgraft"), "model": model, **result.to_json(), "rules": rules}


def _format_location(rule: Rule) -> str:
    """Return the file and line of `rule`. Reports are shared, so the installation directory is omitted."""
    path = Path(rule.span.source.path)
    display_path = (
        path.relative_to(BUILTIN_DIRECTORY.parent.parent).as_posix() if path.is_relative_to(BUILTIN_DIRECTORY) else path
    )
    return f"{display_path}:{rule.span.position[0]}"


def _format_without_examples(rule: Rule) -> str:
    """Return the source of `rule` without its examples, since the report shows a drawing instead."""
    text = format_as_written(replace(rule, examples=()))
    if not rule.examples or text != rule.span.text:
        return text
    before = text[: rule.examples[0].span.start - rule.span.start]
    return re.sub(r"(\n\s*#.*)*\Z", "", before.rstrip()) + "\n}"
