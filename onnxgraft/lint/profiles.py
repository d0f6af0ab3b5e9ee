"""Checks the operator, domain and limit names in profiles, and the values in gates."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.document import Document, as_list
from onnxgraft.dsl.source import Span
from onnxgraft.errors import format_suggestion
from onnxgraft.lint.diagnostic import LintDiagnostic
from onnxgraft.lint.names import KnownNames, find_misspelt

_OPERATOR_TABLES = (
    "operators",
    "also",
    "results",
    "first_opsets",
    "last_opsets",
    "ranks",
    "costs",
    "host_inputs",
    "unsupported_forms",
)
_GATE_FIELDS = {
    "target": "name",
    "runtime": "runtime",
    "device": "device",
    "vendor": "vendor",
    "precision": "precision",
}


def check_gates(document: Document, catalogue: Catalogue) -> Iterator[LintDiagnostic]:
    """Warn of gate values that no target has. The target may be defined in another pack."""
    known_values = {
        key: {(getattr(target, field_name) or "").lower() for target in catalogue.targets.values()}
        for key, field_name in _GATE_FIELDS.items()
    }
    for entry in (*document.data.get("capabilities", ()), *document.data.get("validators", ())):
        gates = (*as_list(entry.get("when", [])), *as_list(entry.get("unless", [])))
        for key, known in known_values.items():
            for value in (value for gate in gates for value in as_list(gate.get(key, []))):
                if value.lower() not in known:
                    message = (
                        f"has a gate for the {key} '{value}', which no target has{format_suggestion(value, known)}"
                    )
                    owner = str(entry.get("flag") or entry["name"])
                    yield LintDiagnostic("gate", "warning", owner, document.get_span(value), message)


class ProfileChecker:
    """A profile may list operators and limits of its own, so only a near miss of a known name is reported."""

    def __init__(self, catalogue: Catalogue, names: KnownNames, used_limits: Collection[str]) -> None:
        self._catalogue, self._names, self._used_limits = catalogue, names, used_limits

    def check_document(self, document: Document) -> Iterator[LintDiagnostic]:
        for entry in document.data.get("targets", ()):
            for span, message in self._check_target(document, entry):
                yield LintDiagnostic("name", "warning", str(entry["name"]), span, message)

    def _check_target(self, document: Document, entry: dict[str, Any]) -> Iterator[tuple[Span, str]]:
        target = self._catalogue.targets[entry["name"].lower()]
        for section in (entry, *entry.get("older", {}).values()):
            for key in _OPERATOR_TABLES:
                own_operators = () if key in ("operators", "also") else target.operators or ()
                for op in section.get(key, ()):
                    if intended := self._find_operator(op, own_operators):
                        yield document.get_span(section[key], op), _describe_operator(op, intended)
            for name in section.get("limits", ()):
                if name not in self._used_limits and (intended := _find_limit(name, self._used_limits)):
                    message = f"sets the limit '{name}', which no rule reads; did you mean '{intended}'?"
                    yield document.get_span(section["limits"], name), message
            # The loader checks the entry's own "without" against the inherited operators.
            for text in (*section.get("rejects", ()), *(() if section is entry else section.get("without", ()))):
                op = text.partition(":")[0]
                if not set(op) & set("@*?[") and (intended := self._find_operator(op, target.operators or ())):
                    yield document.get_span(text), _describe_operator(op, intended)
        for operators in entry.get("older_operators", {}).values():
            for op in operators:
                if intended := self._find_operator(op, target.operators or ()):
                    yield document.get_span(operators, op), _describe_operator(op, intended)
        yield from self._check_forms(document, entry.get("unsupported_forms", {}))
        yield from self._check_properties(document, entry)

    def _find_operator(self, op: str, own_operators: Collection[str]) -> str | None:
        if op in own_operators or self._names.get_signature(op):
            return None
        return self._names.find_misspelt_operator(op) or find_misspelt(op, own_operators)

    def _check_forms(self, document: Document, forms_by_operator: dict[str, Any]) -> Iterator[tuple[Span, str]]:
        """A feature starts with the name of an attribute or an input."""
        for op, forms in forms_by_operator.items():
            signature = self._names.get_signature(op)
            names = (
                [*signature.attributes, *(formal.name for formal in signature.inputs), "output"] if signature else []
            )
            for form, feature in ((entry, key) for entry in forms for key in entry):
                name = feature.partition(".")[0]
                if name not in names and (intended := find_misspelt(name, names)):
                    message = f"names '{name}', which {op} does not have; did you mean '{intended}'?"
                    yield document.get_span(form, feature), message

    def _check_properties(self, document: Document, entry: dict[str, Any]) -> Iterator[tuple[Span, str]]:
        """Check the values that gates and rules compare: a misspelt runtime would match no validator's gate."""
        others = [target for target in self._catalogue.targets.values() if target.name != entry["name"].lower()]
        known: dict[str, set[str]] = {
            key: {getattr(target, key).lower() for target in others} for key in ("runtime", "device", "vendor")
        }
        known["domains"] = {domain for target in others for domain in target.domains} | self._names.list_domains()
        known["domains"] |= set(self._catalogue.targets[entry["name"].lower()].operators or ())  # single operators
        for key, choices in known.items():
            # Device names are too short to tell a misspelling from another device, such as "tpu".
            for value in (value for value in as_list(entry.get(key, [])) if value.lower() not in choices):
                intended = find_misspelt(value, choices)
                if intended and (len(value) > 3 or sorted(value.lower()) == sorted(intended)):
                    yield (
                        document.get_span(value),
                        f"has the unknown value '{value}' in '{key}'; did you mean '{intended}'?",
                    )


def _find_limit(name: str, used_limits: Iterable[str]) -> str | None:
    return find_misspelt(name, used_limits) or next((used for used in used_limits if name == f"max_{used}"), None)


def _describe_operator(op: str, intended: str) -> str:
    return f"lists the unknown operator '{op}'; did you mean '{intended}'? If it is your own, declare it"
