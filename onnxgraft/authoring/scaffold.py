"""Creates a pack with one rule."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onnxgraft.authoring.graph_access import check_phase, get_named_value, rewrite_until
from onnxgraft.authoring.search import parse_query
from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.printer import to_text
from onnxgraft.engine import BoundRule, iter_matches
from onnxgraft.engine.diagnostics import PatternWriter
from onnxgraft.errors import InputError
from onnxgraft.pipeline.job import InputModel, Job

_SCHEMA_FILENAME = "pack.schema.json"
_RULE_TEMPLATE = """\
# Replace this rule by your own: what to match, when it applies, and its replacement.
rule {name} {{
  y = Mul(Exp(a), Exp(b))
  where rank(a) >= 1
  y => Exp(Add(a, b))
}}
"""


class NewPack(NamedTuple):
    files: list[Path]
    rule: str  # its name
    text: str  # of the rule file
    matches: int | None  # of its pattern, in the model that it was taken from


def create_pack(job: Job, directory: Path, phase: str, starts: Sequence[str], ends: Sequence[str]) -> NewPack:
    """Write a pack to `directory` with one rule in `phase`: a template, or the region from `starts` to `ends`."""
    model = job.source
    flag = re.sub(r"[^A-Za-z0-9]+", "-", directory.resolve().name).strip("-").lower() or "my-rules"
    name = ("rule_" if flag[0].isdigit() else "") + flag.replace("-", "_")
    check_phase(phase)
    if len({model is None, not starts, not ends}) > 1:
        raise InputError("a region needs all three of --model, --from and --to")
    if flag in job.catalogue.capabilities:
        raise InputError(
            f"{directory}: there is a capability '{flag}' already, which yours would replace; pick another name"
        )
    text, match_count = (
        (_RULE_TEMPLATE.format(name=name), None)
        if model is None
        else _make_rule_from_region(job, phase, name, starts, ends)
    )
    capability = {
        "flag": flag,
        "description": "What it does, in one sentence.",
        "numerics": "rounding",
        "default": True,
    }
    pack = {"$schema": f"./{_SCHEMA_FILENAME}", "format": 2, "name": flag}
    pack["capabilities"] = [{**capability, "phase": phase, "sources": [f"{flag}.graft"]}]
    contents = {
        directory / "pack.json": json.dumps(pack, indent=2) + "\n",
        directory / f"{flag}.graft": text,
        directory / _SCHEMA_FILENAME: (BUILTIN_DIRECTORY / _SCHEMA_FILENAME).read_text(
            "utf-8"
        ),  # a copy, which editors find offline on any machine
    }
    _write_new_files(directory, contents)
    return NewPack(list(contents), name, text, match_count)


def _make_rule_from_region(
    job: Job, phase: str, name: str, starts: Sequence[str], ends: Sequence[str]
) -> tuple[str, int]:
    input_model = InputModel(job)
    model = input_model.copy()
    for value_name in (*starts, *ends):
        get_named_value(model, value_name, job.name)
    context, model_name = rewrite_until(input_model, model, phase), f"{job.name}, after the {phase} phase,"
    start_values, end_values = (
        [get_named_value(model, value_name, model_name) for value_name in value_names] for value_names in (starts, ends)
    )
    try:
        writer = PatternWriter(context, start_values, end_values)
        lines = writer.build_lines()
    except InputError as error:
        raise InputError(f"{job.name}: {error}") from None
    pattern, _ = parse_query(job.catalogue, "\n".join(map(to_text, lines)))
    rule = s.Rule(name, tuple(lines), tuple(s.Replace(root, root) for root in writer.roots))
    heading = "# The pattern is taken from a model. Write what replaces it after each '=>'.\n"
    return f"{heading}{to_text(rule)}\n", sum(1 for _ in iter_matches(context, BoundRule(pattern, {}), strict=True))


def _write_new_files(directory: Path, contents: dict[Path, str]) -> None:
    if existing_paths := [path for path in contents if path.exists() or path.is_symlink()]:
        raise InputError(f"{existing_paths[0]}: exists already")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for path, text in contents.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be written: {error.strerror}") from None
