"""Saves a selection as a config file, and loads one, so that a run can be replayed to the same bytes."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxgraft.catalogue.catalogue import Capability, Catalogue
from onnxgraft.catalogue.document import Document, read_text
from onnxgraft.dsl.hashing import hash_declarations
from onnxgraft.dsl.source import RuleError
from onnxgraft.errors import InputError
from onnxgraft.output_files import write_json
from onnxgraft.paths import StrPath, validate_path
from onnxgraft.pipeline.options import Options
from onnxgraft.pipeline.selection import Selection
from onnxgraft.precision.plan import PrecisionPlan


class MergedConfig(NamedTuple):
    options: Options
    capabilities: dict[str, str] | None = None
    plan: PrecisionPlan | None = None
    magnitudes: dict[str, float] | None = None
    rule_hashes: Mapping[str, str] = {}  # by flag


def merge_config(options: Options) -> MergedConfig:
    """Return `options` over the values in `options.config`, and the choices and measurements saved there."""
    if options.config is None:
        return MergedConfig(options)
    path = Path(options.config)
    document = Document(path, read_text(path))
    document.validate("config.schema.json")
    saved = json.loads(json.dumps(document.data))  # with plain strings
    rules = options.rules
    if not isinstance(rules, Catalogue):
        rules = [*(_resolve_rule_path(document, name) for name in document.data.get("rules", ())), *rules]
    merged = replace(
        options,
        target=options.target or saved.get("target"),
        rules=rules,
        disable=[*saved.get("disabled_rules", ()), *options.disable],
        include_nodes=[*saved.get("include_nodes", ()), *options.include_nodes],
        exclude_nodes=[*saved.get("exclude_nodes", ()), *options.exclude_nodes],
        strict=options.strict or saved.get("strict", False),
        set={**saved.get("set", {}), **options.set},
        dims={**saved.get("dims", {}), **options.dims},
        shapes={**saved.get("shapes", {}), **options.shapes},
        trust_shapes=options.trust_shapes or saved.get("trust_shapes", False),
        freeze_initializers=options.freeze_initializers or saved.get("freeze_initializers", False),
        opset=options.opset or saved.get("opset"),
    )
    is_searching = options.max_error is not None or options.precision is not None
    try:
        plan = PrecisionPlan.from_json(saved["precision"]) if "precision" in saved and not is_searching else None
    except ValueError as error:
        raise InputError(f"{path}: a statistic is damaged: {error}") from None
    return MergedConfig(merged, saved.get("capabilities"), plan, saved.get("magnitudes"), saved.get("rule_hashes", {}))


def _hash_rules(capability: Capability) -> str:
    return hash_declarations(replace(rule, examples=()) for rule in capability.rules)


def describe_rule_changes(rule_hashes: Mapping[str, str], catalogue: Catalogue) -> list[str]:
    """Return a message if the rules of `catalogue` no longer have a config's `rule_hashes`."""
    capabilities = (catalogue.capabilities[flag] for flag in rule_hashes if flag in catalogue.capabilities)
    flags = [capability.flag for capability in capabilities if _hash_rules(capability) != rule_hashes[capability.flag]]
    message = f"the rules of {', '.join(flags)} have changed since it was saved, so the result may differ"
    return [message] if flags else []


def _resolve_rule_path(document: Document, name: str) -> Path:
    try:
        return validate_path(document.path.parent / str(name))
    except InputError as error:
        raise RuleError(document.get_span(name), str(error)) from None


def save_config(selection: Selection, magnitudes: Mapping[str, float] | None, path: Path) -> None:
    """Write `selection` to `path`, with default parameter values too, so that a changed default has no effect."""
    options, enabled = selection.options, selection.enabled
    rules = () if isinstance(options.rules, Catalogue) else options.rules
    lossless = replace(selection, workarounds={}).without_recipes() if selection.plan else selection
    config: dict[str, object] = {
        "format": 1,
        "target": selection.target.spec,
        "rules": [_make_relative(rule_path, path.parent) for rule_path in rules],
        "dims": {name: int(dim) for name, dim in options.dims.items()},
        "shapes": {name: list(map(int, shape)) for name, shape in options.shapes.items()},
        "trust_shapes": options.trust_shapes,
        "opset": options.opset,
        "set": {
            f"{entry.capability.flag}.{name}": value for entry in enabled for name, value in entry.parameters.items()
        },
        "capabilities": {entry.capability.flag: entry.reason for entry in lossless.enabled},
    }
    if magnitudes is not None:
        config["magnitudes"] = magnitudes
    optional_values = {
        "freeze_initializers": options.freeze_initializers,
        "strict": options.strict,
        "disabled_rules": list(dict.fromkeys(options.disabled_rules)),
        "include_nodes": list(dict.fromkeys(options.include_nodes)),
        "exclude_nodes": list(dict.fromkeys(options.exclude_nodes)),
    }
    config |= {key: value for key, value in optional_values.items() if value}
    capabilities = (selection.catalogue.capabilities[entry.capability.flag] for entry in enabled)
    config["rule_hashes"] = {
        capability.flag: _hash_rules(capability) for capability in capabilities if capability.rules
    }
    if selection.plan:
        config["precision"] = selection.plan.to_json()
    write_json(path, config)


def _make_relative(path: StrPath, directory: Path) -> str:
    try:
        return Path(os.path.relpath(Path(path).resolve(), directory.resolve())).as_posix()
    except ValueError:  # on another drive
        return Path(path).resolve().as_posix()
