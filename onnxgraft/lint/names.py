"""Checks the names that rules and profiles give as strings: operators, attributes, limits, statistics and flags."""

import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

import onnx.defs

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl.signature import Signature
from onnxgraft.dsl.syntax import INTERNAL_DOMAIN, STATISTIC_KINDS
from onnxgraft.errors import format_suggestion
from onnxgraft.lint.kinds import NameSet

ENGINE_LIMITS = ("rank", "dimension", "ir_version")  # those that the engine and the validators read themselves

_LONG_NAME_LENGTH = 12  # from this length, a misspelling may differ in two characters
_FREE_TEXT_ATTRIBUTES = ("equation", "pattern", "delimiter", "locale")


class Problem(NamedTuple):
    severity: str
    message: str


def find_misspelt(name: str, choices: Iterable[str]) -> str | None:
    """The choice of which `name` is a misspelling. Stricter than a suggestion, since `name` may be the user's own."""

    def count_edits(choice: str) -> int:
        edits = SequenceMatcher(None, name.lower(), choice.lower()).get_opcodes()
        count = sum(
            max(end - start, other_end - other) for tag, start, end, other, other_end in edits if tag != "equal"
        )
        is_moved = count == 2 and sorted(name.lower()) == sorted(choice.lower())
        return count - is_moved

    max_edits = 0 if len(name) < 3 else 1 + (len(name.rpartition(".")[2]) >= _LONG_NAME_LENGTH)
    candidates = [
        (count_edits(choice), sorted(choice) != sorted(name), choice)
        for choice in choices
        if abs(len(choice) - len(name)) <= max_edits and not re.fullmatch(rf"{re.escape(choice)}\d*", name)
    ]
    edit_count, _, closest = min(candidates, default=(0, False, None))
    return closest if edit_count <= max_edits else None


class KnownNames:
    """The names that are valid with the packs of `catalogue`. Each `check_*` method returns None for a valid name."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._declared = {operator.op: operator for operator in catalogue.operators.values()}
        self._listed = {op for target in catalogue.targets.values() for op in target.operators or ()}
        self.limits = {*ENGINE_LIMITS}
        for target in catalogue.targets.values():
            self.limits.update(target.limits, *(restrictions["limits"] for restrictions in target.older.values()))

    @cached_property
    def _operator_names(self) -> list[str]:
        return [*OPERATORS.list_names("."), *self._declared]

    @cached_property
    def _attribute_names(self) -> set[str]:
        signatures = map(self.get_signature, self._operator_names)
        return {name for signature in signatures if signature for name in signature.attributes}

    def list_domains(self) -> set[str]:
        return {op.rpartition(".")[0] for op in (*self._declared, *self._listed)}

    def get_signature(self, op: str) -> Signature | None:
        return OPERATORS.get_signature(op, self._declared.get(op))

    def check_name(self, name: str, names: NameSet) -> Problem | None:
        match names.category:
            case "operator":
                return self._check_operator(name)
            case "shown operator":
                return self._check_shown_operator(name)
            case "limit":
                return self._check_limit(name)
            case "statistic":
                return _check_member(name, STATISTIC_KINDS, "reads the unknown statistic")
            case "interface":
                flags = [flag for flag, owner in self._catalogue.capabilities.items() if owner.changes_interface]
                return _check_member(name, flags, "asks for the unknown interface change")
        return _check_attribute_value(name, names)

    def find_misspelt_operator(self, op: str) -> str | None:
        """The operator that `op` misspells or gives in the wrong domain, unless `op` is published or declared."""
        if self.get_signature(op):
            return None
        qualified_names = (name for name in self._operator_names if name.endswith(f".{op}"))
        return next(qualified_names, None) or find_misspelt(op, self._operator_names)

    def _check_operator(self, op: str) -> Problem | None:
        message = f"names the unknown operator '{op}'"
        if intended := self.find_misspelt_operator(op):
            # One of another domain, or one that a profile lists, may exist all the same.
            is_certain = OPERATORS.is_unknown(op) and op not in self._listed
            return Problem("error" if is_certain else "warning", f"{message}; did you mean '{intended}'?")
        if self.get_signature(op) or op in self._listed:
            return None
        if intended := find_misspelt(op, self._listed):
            return Problem("warning", f"{message}; did you mean '{intended}'?")
        if not OPERATORS.is_unknown(op) and not op.startswith(f"{INTERNAL_DOMAIN}."):
            return None
        suggestion = format_suggestion(op, self._operator_names) or "; declare it, or load a profile that lists it"
        return Problem("warning", message + suggestion)

    def _check_shown_operator(self, op: str) -> Problem | None:
        """`op()` and `consumers()` give an internal operator without its domain."""
        prefix = f"{INTERNAL_DOMAIN}."
        if op.startswith(prefix):
            return Problem("error", f"names '{op}', but 'op' and 'consumers' give it as '{op.removeprefix(prefix)}'")
        internal_names = [name.removeprefix(prefix) for name in self._declared if name.startswith(prefix)]
        if op in internal_names or not (problem := self._check_operator(op)):
            return None
        if intended := find_misspelt(op, internal_names):
            return Problem("error", f"names the unknown operator '{op}'; did you mean '{intended}'?")
        return problem

    def _check_limit(self, name: str) -> Problem | None:
        if name in self.limits:
            return None
        message = f"reads the limit '{name}', which no target sets, so it is always inf"
        if intended := find_misspelt(name, self.limits):
            return Problem("error", f"{message}; did you mean '{intended}'?")
        return Problem("warning", message + (format_suggestion(name, self.limits) or "; check its profile with it"))

    def check_attribute(self, name: str, producers: Collection[tuple[str, Signature]]) -> Problem | None:
        """Check that one of `producers` has the attribute `name`; if there are none, that it is no misspelling."""
        if not producers:
            intended = name not in self._attribute_names and find_misspelt(name, self._attribute_names)
            message = f"reads the attribute '{name}', which no operator has; did you mean '{intended}'?"
            return Problem("warning", message) if intended else None
        attributes = sorted({attribute for _, signature in producers for attribute in signature.attributes})
        if name in attributes:
            return None
        advice = format_suggestion(name, attributes) or f"; the attributes are: {', '.join(attributes) or 'none'}"
        if any(formal.name == name for _, signature in producers for formal in signature.inputs):
            advice = "; it is an input, so bind it in the pattern"
        operators = " | ".join(op for op, _ in producers)
        return Problem("error", f"reads the attribute '{name}', which {operators} does not have{advice}")


def _check_member(name: str, choices: Collection[str], message: str) -> Problem | None:
    if name in choices:
        return None
    advice = format_suggestion(name, choices) or f"; give one of {', '.join(choices)}"
    return Problem("error", f"{message} '{name}'{advice}")


def _check_attribute_value(value: str, names: NameSet) -> Problem | None:
    """ONNX lists the values of a string attribute only in its description, so `value` is compared with those words."""
    if names.attribute in _FREE_TEXT_ATTRIBUTES or not all(map(onnx.defs.has, names.operators)):
        return None
    attributes = (onnx.defs.get_schema(op).attributes.get(names.attribute) for op in names.operators)
    words = {word for attribute in attributes if attribute for word in re.findall(r"\w+", attribute.description)}
    if value in words or not (intended := find_misspelt(value, words)):
        return None
    return Problem("warning", f"gives '{names.attribute}' the unknown value '{value}'; did you mean '{intended}'?")
