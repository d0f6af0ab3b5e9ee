"""Targets, which describe what a runtime and device can run, and gates, which are predicates on targets."""

import fnmatch
import json
import math
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import onnx.defs
from packaging.version import InvalidVersion, Version

from onnxgraft.catalogue.document import Document, as_list
from onnxgraft.catalogue.forms import Form
from onnxgraft.catalogue.kernels import UNBOUNDED_OPSET, format_dtypes, get_kernel_dtypes, parse_kernels
from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl.operators import is_plugin
from onnxgraft.dsl.source import RuleError
from onnxgraft.errors import InputError, format_suggestion
from onnxgraft.runtimes import Backend

AUTO = "auto"
_RUNTIME_DOMAIN = "com.microsoft"

_DtypesByOperator = dict[str, frozenset[int]]  # by operator

_DTYPE_TABLE_KEYS = ("results", "operators")
_LIST_KEYS = ("domains", "fuses")
_MERGED_KEYS = ("limits", "costs", "sources")  # merged with the inherited values; every other key overrides them


@dataclass(frozen=True)
class Target:
    """A profile. `pack.schema.json` describes the fields."""

    name: str
    description: str = ""
    runtime: str = ""
    device: str = ""
    vendor: str = ""
    version: str | None = None
    backend: str = ""
    provider_options: dict[str, dict[str, str]] = field(default_factory=dict, repr=False, compare=False)
    preference: int = 0
    evidence: str = "read"
    opset: int | None = None  # None keeps the model's own
    newest_opset: int | None = None
    dynamic_shapes: bool = True
    cpu_fallback: bool = False
    qdq_groups: bool = False
    offloads_io_quantization: bool = False
    fuses: tuple[str, ...] = ()
    shapes_on_cpu: bool = True
    expands_functions: bool = True
    precision: str = ""
    domains: tuple[str, ...] = ()
    operators: dict[str, frozenset[int]] | None = field(default=None, repr=False, compare=False)
    # The text of each entry of `operators` that has opset ranges.
    ranged_kernels: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    older_operators: dict[str, dict[str, str]] = field(default_factory=dict, repr=False, compare=False)
    results: dict[str, frozenset[int]] = field(default_factory=dict, repr=False, compare=False)
    first_opsets: dict[str, int] = field(default_factory=dict, repr=False, compare=False)
    last_opsets: dict[str, int] = field(default_factory=dict, repr=False, compare=False)
    ranks: dict[str, int] = field(default_factory=dict, repr=False, compare=False)
    unsupported_forms: dict[str, list[Form]] = field(default_factory=dict, repr=False, compare=False)
    limits: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    costs: dict[str, float] = field(default_factory=dict, repr=False, compare=False)
    host_inputs: dict[str, list[int]] = field(default_factory=dict, repr=False, compare=False)
    older: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False, compare=False)
    sources: dict[str, str] = field(default_factory=dict, repr=False, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)  # on how `auto` chose it; not a key of the profile

    def supports(self, op: str, dtype: int = 0) -> bool:
        """Whether rules may build `op` for `dtype`, or for any dtype if that is 0."""
        return self._is_allowed_domain(op) and self.can_run(op, dtype)

    def can_run(self, op: str, dtype: int = 0) -> bool:
        """Whether the target loads `op` for `dtype`, even if it is another runtime's and rules never build it."""
        if self.operators is None:
            return self._is_allowed_domain(op)
        return op in self.operators and (not dtype or dtype in self.operators[op])

    def _is_allowed_domain(self, op: str) -> bool:
        """A custom operator needs no entry in `domains` if `operators` lists it. ONNX Runtime's own operators do."""
        if onnx.defs.has(op):
            return True
        # A few of ONNX Runtime's own operators are in the standard domain.
        domain = op.rpartition(".")[0] or (_RUNTIME_DOMAIN if OPERATORS.get_published_signature(op) else "")
        is_custom = domain not in (_RUNTIME_DOMAIN, "ai.onnx.ml") or is_plugin(op)
        return domain in self.domains or op in self.domains or (is_custom and op in (self.operators or ()))

    def has_kernel_at(self, op: str, opset: int, dtype: int = 0) -> bool:
        return opset in self.find_kernel_opsets(op, dtype, opset)

    def find_kernel_opsets(self, op: str, dtype: int, min_opset: int) -> range:
        """The first consecutive opsets from `min_opset` on at which `op` has a kernel for `dtype` (0 for any).

        It applies only the opset bounds; `can_run` says whether there is a kernel at all.
        """
        if op not in self.ranged_kernels:
            stop = self.last_opsets[op] + 1 if op in self.last_opsets else UNBOUNDED_OPSET
            return range(max(min_opset, self.first_opsets.get(op, 0)), stop)
        groups = (group for group in parse_kernels(self.ranged_kernels[op]) if not dtype or dtype in group.dtypes)
        opsets = range(0)
        for start, stop in sorted((max(group.opsets.start, min_opset), group.opsets.stop) for group in groups):
            if not opsets:
                opsets = range(start, stop)
            elif start <= opsets.stop:
                opsets = range(opsets.start, max(opsets.stop, stop))
        return opsets

    def drop_kernel_history(self, ops: Collection[str]) -> Target:
        """Drop the opset ranges and the `older_operators` of `ops`, whose entries in `operators` are replaced."""

        def filter_entries(entries: dict[str, str]) -> dict[str, str]:
            return {op: text for op, text in entries.items() if op not in ops}

        older = {version: filter_entries(entries) for version, entries in self.older_operators.items()}
        return replace(
            self,
            ranged_kernels=filter_entries(self.ranged_kernels),
            older_operators={version: entries for version, entries in older.items() if entries},
        )

    def get_backend(self, for_verification: bool = False) -> Backend:
        """Return `backend`, which must be set, with its `provider_options`."""
        options = self.provider_options.get("always", {})
        if for_verification:
            options = options | self.provider_options.get("verification", {})
        emulator_options = self.provider_options.get("emulator", {})
        return replace(Backend.parse(self.backend), options=options, emulator_options=emulator_options)

    def get_limit(self, name: str) -> float:
        return self.limits.get(name, math.inf)

    def get_max_rank(self, op: str) -> float:
        return self.ranks.get(op, self.get_limit("rank"))

    @property
    def max_opset(self) -> int | None:
        """The highest opset that the target loads."""
        return self.newest_opset or self.opset

    @property
    def computes_shapes_on_cpu(self) -> bool:
        """Whether shape arithmetic may use operators that the device lacks."""
        return self.cpu_fallback and self.shapes_on_cpu

    @property
    def provenance(self) -> str:
        return "probed on the real runtime" if self.evidence == "probed" else "only read from documentation, not run"

    @property
    def spec(self) -> str:
        """As `--target` takes it."""
        return f"{self.name}@{self.version}" if self.version else self.name

    def summarize(self) -> dict[str, Any]:
        properties = {key: getattr(self, key) for key in ("name", "description", "version", "evidence")}
        return properties | {"summary": self.provenance} | ({"notes": list(self.notes)} if self.notes else {})

    def with_version(self, version: str) -> Target:
        try:
            Version(version)
        except InvalidVersion:
            raise InputError(f"target {self.name}: '{version}' is not a version such as 2025.4") from None
        return replace(self, version=version).with_limits_of_version()

    def with_limits_of_version(self) -> Target:
        """Apply `older_operators` and `older`. An unknown `version` may be the oldest; a pre-release is its release."""
        target, release = (
            self,
            Version(Version(self.version or "0").base_version),
        )
        for older_than in sorted(self.older_operators, key=Version, reverse=True):
            if release < Version(older_than):
                target = target._replace_kernels(self.older_operators[older_than])
        for older_than, restrictions in self.older.items():
            if release < Version(older_than):
                target = target._apply_restrictions(restrictions)
        return target

    def _replace_kernels(self, entries: dict[str, str]) -> Target:
        operators = (self.operators or {}) | {op: get_kernel_dtypes(text) for op, text in entries.items()}
        return replace(
            self,
            operators={op: dtypes for op, dtypes in operators.items() if dtypes},
            ranged_kernels={op: text for op, text in (self.ranged_kernels | entries).items() if "@" in text},
        )

    def _apply_restrictions(self, restrictions: dict[str, Any]) -> Target:
        target = replace(
            self, limits=self.limits | {k: min(v, self.get_limit(k)) for k, v in restrictions["limits"].items()}
        )
        if (max_opset := restrictions["opset"]) and self.opset:
            target = replace(
                target, opset=min(self.opset, max_opset), newest_opset=min(self.max_opset or max_opset, max_opset)
            )
        last_opsets = {
            op: min(last, self.last_opsets.get(op, last)) for op, last in restrictions["last_opsets"].items()
        }
        target = replace(target, last_opsets=self.last_opsets | last_opsets)
        if self.operators and restrictions["without"]:
            target = replace(
                target, operators={k: v for k, v in self.operators.items() if k not in restrictions["without"]}
            )
        return target

    def to_json(self) -> dict[str, Any]:
        """The target in the JSON form of a pack."""
        properties: dict[str, Any] = asdict(self) | {key: list(getattr(self, key)) for key in _LIST_KEYS}
        del properties["notes"]
        for key in _DTYPE_TABLE_KEYS:
            if operators := properties.pop(key):
                properties[key] = {op: format_dtypes(types) for op, types in operators.items()}
        ranged_kernels = properties.pop("ranged_kernels")
        if self.operators:
            properties["operators"] |= {op: text for op, text in ranged_kernels.items() if op in self.operators}
        properties["older"] = {
            older_than: {k: v for k, v in restrictions.items() if v} for older_than, restrictions in self.older.items()
        }
        return properties


@dataclass(frozen=True)
class Gate:
    """Matches the targets that satisfy each of its non-empty fields."""

    target: tuple[str, ...] = ()
    runtime: tuple[str, ...] = ()
    device: tuple[str, ...] = ()
    vendor: tuple[str, ...] = ()
    precision: tuple[str, ...] = ()
    version: str = ""

    def is_satisfied_by(self, target: Target) -> bool:
        criteria = (self.target, self.runtime, self.device, self.vendor, self.precision)
        properties = (target.name, target.runtime, target.device, target.vendor, target.precision or "")
        if any(
            expected and actual.lower() not in expected for expected, actual in zip(criteria, properties, strict=True)
        ):
            return False
        if not self.version or target.version is None:
            return True
        from packaging.specifiers import SpecifierSet

        return SpecifierSet(self.version).contains(target.version, prereleases=True)


def read_gates(document: Document, entries: Any) -> tuple[Gate, ...]:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    gates = []
    for entry in as_list(entries):
        try:
            version = str(SpecifierSet(entry.get("version", "")))
        except InvalidSpecifier:
            raise RuleError(
                document.get_span(entry["version"]), "not a version range such as '>=2025.1,<2026.2'"
            ) from None
        names = {key: tuple(name.lower() for name in as_list(entry[key])) for key in entry if key != "version"}
        gates.append(Gate(**names, version=version))
    return tuple(gates)


def read_target(document: Document, entry: dict[str, Any], known_targets: dict[str, Target]) -> Target:
    properties: dict[str, Any] = json.loads(json.dumps(entry))  # with plain strings
    properties["name"] = properties["name"].lower()
    if properties["name"] == AUTO:
        raise RuleError(
            document.get_span(entry["name"]), f"'{AUTO}' is reserved for target detection; choose another name"
        )
    base = Target("")
    if parent := properties.pop("extends", "").lower():
        if parent not in known_targets:
            raise RuleError(
                document.get_span(entry["extends"]),
                f"unknown target '{parent}'{format_suggestion(parent, known_targets)}",
            )
        base = replace(known_targets[parent], evidence="read", preference=0)
    if properties.get("version"):
        try:
            Target(properties["name"]).with_version(properties["version"])
        except InputError as error:
            raise RuleError(document.get_span(entry["version"]), str(error)) from None
    if "opset" in properties:
        properties.setdefault("newest_opset", None)
    properties |= {key: tuple(properties[key]) for key in _LIST_KEYS if key in properties}
    if "older" in properties:
        defaults: dict[str, Any] = {"opset": None, "limits": {}, "without": [], "last_opsets": {}, "rejects": []}
        properties["older"] = {
            version: defaults | restrictions for version, restrictions in properties["older"].items()
        }
    for key in properties.keys() & {*_DTYPE_TABLE_KEYS, "also"}:
        properties[key] = {str(op): _read_dtypes(document, names) for op, names in entry[key].items()}
    for entries in entry.get("older_operators", {}).values():
        for text in entries.values():
            _read_dtypes(document, text)
    if properties.keys() & {"without", "also"}:
        properties.pop("without", None)
        operators = properties.get("operators", base.operators)
        properties["operators"] = _remove_operators(document, entry, operators) | properties.pop("also", {})
    if properties.get("older_operators") and properties.get("operators", base.operators) is None:
        raise RuleError(document.get_span(entry["name"]), '"older_operators" needs a list in "operators"')
    entries = {str(op): str(text) for key in ("operators", "also") for op, text in entry.get(key, {}).items()}
    if "operators" in entry:
        base = replace(base, ranged_kernels={}, older_operators={})
    elif "operators" in properties:
        base = base.drop_kernel_history(entries.keys() | (base.operators or {}).keys() - properties["operators"])
    properties["ranged_kernels"] = base.ranged_kernels | {op: text for op, text in entries.items() if "@" in text}
    return replace(base, **properties | {key: getattr(base, key) | properties.get(key, {}) for key in _MERGED_KEYS})


def _remove_operators(
    document: Document, entry: dict[str, Any], operators: _DtypesByOperator | None
) -> _DtypesByOperator:
    if operators is None:
        message = '"without" and "also" change a list of operators; give one in "operators", or by "extends"'
        raise RuleError(document.get_span(entry["name"]), message)
    removed = set()
    for op in entry.get("without", ()):
        if not (matches := fnmatch.filter(operators, op)):
            raise RuleError(document.get_span(op), f"the target does not list '{op}'{format_suggestion(op, operators)}")
        removed.update(matches)
    return {op: types for op, types in operators.items() if op not in removed}


def _read_dtypes(document: Document, text: str) -> frozenset[int]:
    try:
        return get_kernel_dtypes(str(text))
    except ValueError as error:
        raise RuleError(document.get_span(text), str(error)) from None
