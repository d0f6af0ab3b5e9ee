"""Selects the rules to fuzz, and turns the fuzzer's campaigns into test results."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY, load_rules
from onnxgraft.dsl.former_names import get_current_rule_name
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.fuzzer.campaign import CampaignResult
from onnxgraft.fuzzer.counterexample import Counterexample
from onnxgraft.fuzzer.rule_under_test import RuleUnderTest, list_rules_under_test
from onnxgraft.output_files import write_json
from onnxgraft.paths import StrPath


@dataclass
class RuleTest:
    """The test result of one rule. `str` gives the full report."""

    rule: str  # FLAG/NAME
    location: str
    examples: int = 0  # the graphs on which the rule fired and was checked
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    counterexample: Counterexample | None = None
    saved: Path | None = None  # the counterexample's file

    @property
    def passed(self) -> bool:
        return not self.problems

    def __str__(self) -> str:
        lines = [f"{self.rule} at {self.location}", *(f"  {line}" for line in (*self.problems, *self.notes))]
        if self.counterexample:
            lines += ["", "Counterexample", "", str(self.counterexample)]
        return "\n".join(lines + [f"Saved as {self.saved}"] * bool(self.saved))

    def to_json(self) -> dict[str, Any]:
        fields = {key: getattr(self, key) for key in ("rule", "location", "passed", "examples", "problems", "notes")}
        counterexample = self.counterexample and self.counterexample.to_json()
        return fields | {"counterexample": counterexample, "saved": self.saved and str(self.saved)}


def select_rules(paths: tuple[StrPath, ...], only: list[str]) -> list[RuleUnderTest]:
    """Return the rules at `paths`, or the built-in ones, whose name, flag or pack matches any pattern in `only`."""
    catalogue, roots = load_rules(*paths), [Path(path).resolve() for path in paths] or [BUILTIN_DIRECTORY.resolve()]

    def is_under_roots(tested_rule: RuleUnderTest) -> bool:
        files = (Path(part.span.source.path).resolve() for part in (tested_rule.capability, tested_rule.rule))
        return any(file.is_relative_to(root) for file in files for root in roots)

    def get_names(tested_rule: RuleUnderTest) -> tuple[str, ...]:
        return tested_rule.name, tested_rule.rule.name, tested_rule.capability.flag, tested_rule.capability.pack

    tested_rules = list(filter(is_under_roots, list_rules_under_test(catalogue)))
    if not tested_rules:
        raise InputError(f"{', '.join(map(str, paths))}: there is no rule to test")
    known = {name for tested_rule in tested_rules for name in get_names(tested_rule)}
    only = [pattern if pattern in known else get_current_rule_name(pattern) for pattern in only]
    for pattern in (pattern for pattern in only if not any(fnmatchcase(name, pattern) for name in known)):
        raise InputError(f"no rule, flag or pack is called '{pattern}'{format_suggestion(pattern, known)}")
    return [
        entry for entry in tested_rules if any(fnmatchcase(name, x) for name in get_names(entry) for x in only or ["*"])
    ]


def make_rule_test(tested_rule: RuleUnderTest, campaign_result: CampaignResult | Exception) -> RuleTest:
    result = RuleTest(tested_rule.name, tested_rule.rule.span.location)
    if isinstance(campaign_result, InputError):
        raise campaign_result
    if isinstance(campaign_result, Exception):
        result.problems.append(f"its test was aborted: {type(campaign_result).__name__}: {campaign_result}")
        return result
    result.examples, result.counterexample = campaign_result.example_count, campaign_result.counterexample
    result.problems, result.notes = campaign_result.problems, campaign_result.notes
    return result


def save_counterexample(result: RuleTest, paths: tuple[StrPath, ...], directory: Path) -> None:
    """Write the counterexample of `result` to `directory`. A write error becomes a note on `result`."""
    assert result.counterexample
    path = directory / f"{result.rule.replace('/', '.')}.json"
    origin = {"rule": result.rule, "paths": [str(Path(entry).absolute()) for entry in paths]}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        write_json(path, origin | result.counterexample.to_json())
        result.saved = path
    except (OSError, InputError) as error:
        result.notes.append(f"the counterexample is not saved: {error}")
