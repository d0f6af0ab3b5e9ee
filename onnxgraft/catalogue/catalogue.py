"""What packs hold, once they are parsed and checked."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxgraft.catalogue.targets import Gate, Target
from onnxgraft.dsl.former_names import get_current_rule_name
from onnxgraft.dsl.namespace import Module
from onnxgraft.dsl.source import GENERATED_SPAN, Span
from onnxgraft.dsl.syntax import Operator, Rule
from onnxgraft.errors import InputError, format_suggestion

Scalar = bool | int | float | str
Setting = Scalar | tuple[Scalar, ...]


class Parameter(NamedTuple):
    default: Setting
    description: str = ""


class Bound(NamedTuple):
    """A lossy result stays within `atol + rtol * |original|` in each element, plus `l2` times its tensor's norm.

    It holds on `inputs`: "any" finite ones, the "calibration" samples, or "masked" ones, whose large values only mask
    a part of each Softmax row.
    """

    atol: float = 0.0
    rtol: float = 0.0
    l2: float = 0.0
    inputs: str = "any"


@dataclass(frozen=True, eq=False)
class Capability:
    flag: str
    pack: str
    description: str = ""
    numerics: str = "rounding"
    bound: Bound | None = None
    precision: str | None = None  # the value of `--precision` that selects it
    objectives: tuple[str, ...] = ()  # of the searches that try it unasked; all if empty
    changes_interface: bool = False
    default: bool = False
    when: tuple[Gate, ...] = ()
    unless: tuple[Gate, ...] = ()
    phases: tuple[str, ...] = ("simplify",)
    priority: int = 0
    is_ordered: bool = False  # the order of its rules is deliberate
    precedes: tuple[str, ...] = ()  # the flags of equal priority that it deliberately comes before
    requires: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    parameters: dict[str, Parameter] = field(default_factory=dict)
    engine_pass: str | None = None
    rules: tuple[Rule, ...] = field(default=(), repr=False)
    is_builtin: bool = False
    span: Span = field(default=GENERATED_SPAN, repr=False)

    @property
    def sort_key(self) -> tuple[int, bool]:
        """At one node, rules are tried in this order, and then in the catalogue's."""
        return -self.priority, self.is_builtin

    @property
    def defaults(self) -> dict[str, Setting]:
        return {name: parameter.default for name, parameter in self.parameters.items()}

    def has_conflict_with(self, other: Capability) -> bool:
        return other.flag in self.conflicts or self.flag in other.conflicts

    def is_meant_for(self, target: Target) -> bool:
        return _is_enabled_by_gates(self.when, self.unless, target)

    def is_default_on(self, target: Target) -> bool:
        return self.default and self.is_meant_for(target)

    def to_json(self) -> dict[str, Any]:
        return {
            "flag": self.flag,
            "pack": self.pack,
            "description": self.description,
            "numerics": self.numerics,
            "changes_interface": self.changes_interface,
            "default": self.default,
            "phases": list(self.phases),
            "requires": list(self.requires),
            "conflicts": list(self.conflicts),
            "parameters": self.defaults,
            "rules": [rule.name for rule in self.rules],
        }


@dataclass(frozen=True, eq=False)
class Validator:
    """Detects what a target cannot run, or runs slowly: by `query`, by `limit`, or by the rules of `cures`."""

    name: str
    severity: str
    message: str
    when: tuple[Gate, ...] = ()
    unless: tuple[Gate, ...] = ()
    query: Rule | None = field(default=None, repr=False)
    limit: str | None = None
    cures: tuple[str, ...] = ()
    source: str = ""
    span: Span = field(default=GENERATED_SPAN, repr=False)

    def is_applicable_to(self, target: Target) -> bool:
        return _is_enabled_by_gates(self.when, self.unless, target)

    def get_severity(self, target: Target) -> str:
        if self.severity == "unsupported":
            return "warning" if target.cpu_fallback else "error"
        return self.severity


def _is_enabled_by_gates(when: tuple[Gate, ...], unless: tuple[Gate, ...], target: Target) -> bool:
    return (not when or any(gate.is_satisfied_by(target) for gate in when)) and not any(
        gate.is_satisfied_by(target) for gate in unless
    )


def _diff_entries(entries: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    return {name: entry for name, entry in entries.items() if entry is not base.get(name)}


@dataclass
class Catalogue:
    """The built-in packs, followed by the user's. A user entry overrides a built-in one of the same name."""

    capabilities: dict[str, Capability] = field(default_factory=dict)
    validators: dict[str, Validator] = field(default_factory=dict)
    targets: dict[str, Target] = field(default_factory=dict)
    modules: dict[str, Module] = field(default_factory=dict)  # by path, each after its imports
    files: dict[str, str] = field(default_factory=dict)  # the digest of each file that was read, by path

    def merge_with(self, overlay: Catalogue) -> Catalogue:
        """A new catalogue in which the entries of `overlay` come last and override those of the same name."""
        retained = {
            flag: capability for flag, capability in self.capabilities.items() if flag not in overlay.capabilities
        }
        return Catalogue(
            retained | overlay.capabilities,
            self.validators | overlay.validators,
            self.targets | overlay.targets,
            self.modules | overlay.modules,
            self.files | overlay.files,
        )

    def subtract(self, base: Catalogue) -> Catalogue:
        """The entries that are not in `base`, with all of `files`."""
        return Catalogue(
            _diff_entries(self.capabilities, base.capabilities),
            _diff_entries(self.validators, base.validators),
            _diff_entries(self.targets, base.targets),
            _diff_entries(self.modules, base.modules),
            self.files,
        )

    @property
    def operators(self) -> dict[str, Operator]:
        definitions = (definition for module in self.modules.values() for definition in module.definitions.values())
        return {definition.name: definition for definition in definitions if isinstance(definition, Operator)}

    def get_capability(self, flag: str) -> Capability:
        if flag not in self.capabilities:
            raise InputError(f"unknown capability '{flag}'{format_suggestion(flag, self.capabilities)}")
        return self.capabilities[flag]

    def list_rules(self) -> list[tuple[Capability, Rule]]:
        return [(capability, rule) for capability in self.capabilities.values() for rule in capability.rules]

    def get_rule(self, name: str) -> tuple[Capability, Rule]:
        """A rule by NAME or FLAG/NAME. Of several with one name, the one loaded last."""
        for capability, rule in reversed(self.list_rules()):
            if name in (rule.name, f"{capability.flag}/{rule.name}"):
                return capability, rule
        if (current_name := get_current_rule_name(name)) != name:
            return self.get_rule(current_name)
        choices = [*self.capabilities, *(rule.name for _, rule in self.list_rules())]
        if "/" in name:
            choices = [f"{capability.flag}/{rule.name}" for capability, rule in self.list_rules()]
        raise InputError(f"unknown rule '{name}'{format_suggestion(name, choices)}")

    def find_rules(self, name: str) -> tuple[Capability, tuple[Rule, ...]]:
        """The rules of the capability whose flag is `name`, or else the single rule `name`."""
        if name in self.capabilities:
            return self.capabilities[name], self.capabilities[name].rules
        capability, rule = self.get_rule(name)
        return capability, (rule,)

    def get_target(self, target_spec: str) -> Target:
        """A target by NAME or NAME@VERSION."""
        name, separator, version = target_spec.strip().lower().partition("@")
        if name not in self.targets:
            suggestion = format_suggestion(name, self.targets) or f"; the targets are {', '.join(sorted(self.targets))}"
            if name.endswith(".json"):
                suggestion = "; give the file with --rules, and the name of its target with --target"
            raise InputError(f"unknown target '{name}'{suggestion}")
        target = self.targets[name]
        return target.with_version(version) if separator else target.with_limits_of_version()
