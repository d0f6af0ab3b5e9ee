"""Rewrites, validates, enables the workarounds for the findings, and restarts from the original model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from onnxgraft.catalogue.catalogue import Catalogue, Validator
from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.engine import Context, NonConvergenceError, Rewriter
from onnxgraft.validators.finding import SEVERITIES, Finding, NodeLocation
from onnxgraft.validators.validation import GetParameters, ValidationRun

# The argument of `Select` maps the flag of each workaround to the reason for enabling it.
Select = Callable[[Mapping[str, str]], Sequence[EnabledCapability]]


class RewrittenGraph(Protocol):
    """A graph after the last phase, still in canonical form."""

    @property
    def rewriter(self) -> Rewriter: ...


class Autoconf:
    """The state of one autoconf loop. It terminates because each iteration accepts or rejects a workaround."""

    def __init__(self, catalogue: Catalogue, get_parameters: GetParameters) -> None:
        self._catalogue, self._get_parameters = catalogue, get_parameters
        self._workarounds: dict[str, str] = {}  # the enabled ones, with their reasons
        self._rejection_reasons: dict[str, str] = {}  # by the flag of each rejected workaround
        self._first_locations: dict[Validator, tuple[NodeLocation, ...]] = {}
        self._cleared: set[Validator] = set()
        self.last_validation: ValidationRun | None = None  # of the graph that `run` returned

    def validate(self, context: Context) -> ValidationRun:
        validation = ValidationRun(context, self._catalogue, self._get_parameters)
        self._first_locations = validation.locations | self._first_locations
        return validation

    def run[Graph: RewrittenGraph](
        self, select: Select, rewrite: Callable[[Mapping[str, str]], Graph]
    ) -> tuple[Graph, list[Finding]]:
        """Return the last rewritten graph and the findings, the most severe first.

        Given the workarounds, `select` returns all enabled capabilities, and `rewrite` runs them on a fresh copy.
        """
        rewritten = rewrite({})
        validation = self.validate(rewritten.rewriter.context)
        while new_workarounds := self._choose_workarounds(validation, select):
            try:
                rewritten = rewrite(self._workarounds | new_workarounds)
            except NonConvergenceError as error:
                for flag in error.flags & new_workarounds.keys() or new_workarounds:
                    other_flags = " and ".join(sorted(error.flags - {flag})) or "itself"
                    self._rejection_reasons[flag] = f"'{flag}' is disabled, because it cycles with {other_flags}"
                continue
            self._workarounds |= new_workarounds
            previous, validation = validation, self.validate(rewritten.rewriter.context)
            self._cleared |= previous.locations.keys() - validation.locations.keys()
        self.last_validation = validation
        findings = [self._make_finding(validator, validation, rewritten) for validator in self._first_locations]
        return rewritten, sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), finding.validator))

    def _choose_workarounds(self, validation: ValidationRun, select: Select) -> dict[str, str]:
        enabled_flags = {entry.capability.flag for entry in select(self._workarounds)} | self._workarounds.keys()
        new_workarounds: dict[str, str] = {}
        for validator, locations in validation.locations.items():
            for workaround in (self._catalogue.capabilities[flag] for flag in validator.cures):
                flag = workaround.flag
                if (
                    flag in enabled_flags
                    or flag in new_workarounds
                    or flag in self._rejection_reasons
                    or not validation.can_fix(validator, workaround)
                ):
                    continue
                reason = f"cures {validator.name} at {len(locations)} location(s): {validator.message}"
                if workaround.numerics == "lossy":
                    self._rejection_reasons[flag] = f"--enable {flag} would help, but changes results"
                elif workaround.changes_interface:
                    self._rejection_reasons[flag] = f"--enable {flag} would help, but changes the interface"
                elif all(
                    entry.capability is not workaround
                    for entry in select(self._workarounds | new_workarounds | {flag: reason})
                ):
                    self._rejection_reasons[flag] = f"'{flag}' would help, but is disabled"
                else:
                    new_workarounds[flag] = reason
        return new_workarounds

    def _make_finding(self, validator: Validator, validation: ValidationRun, rewritten: RewrittenGraph) -> Finding:
        first_locations, remaining = self._first_locations[validator], validation.locations.get(validator, ())
        fired_flags = {name.partition("/")[0] for name in rewritten.rewriter.fired}
        notes = [validation.get_advice(validator), *(self._rejection_reasons.get(flag, "") for flag in validator.cures)]
        if validator in self._cleared:
            notes.append("it was fixed, and another workaround reintroduced it")
        elif len(remaining) >= len(first_locations):
            notes += (
                f"'{flag}' is enabled, and did not fix it" for flag in validator.cures if flag in self._workarounds
            )
        return Finding(
            validator.name,
            validator.get_severity(rewritten.rewriter.context.target),
            validator.message,
            validator.source,
            first_locations,
            remaining,
            tuple(flag for flag in validator.cures if flag in fired_flags),
            "; ".join(filter(None, notes)) if remaining else "",
        )
