"""Static checks for rules that load but are cyclic, duplicate, shadowed or ineffective."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from onnxgraft.catalogue.catalogue import Capability, Catalogue
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import is_variable, iter_bound_names
from onnxgraft.dsl.terms import Equation, is_same_term, iter_matches, substitute_names, to_equation
from onnxgraft.lint.diagnostic import LintDiagnostic

_MAX_CYCLE_LENGTH = 4  # rewrites
_MAX_TERMS = 200  # explored from one rule's result


@dataclass(eq=False)
class RuleEntry:
    capability: Capability
    rule: s.Rule
    sort_key: int  # at one node, the lowest is tried first

    @property
    def name(self) -> str:
        return f"{self.capability.flag}/{self.rule.name}"

    @property
    def reference(self) -> str:
        return f"'{self.name}' ({self.rule.span.location})"

    @cached_property
    def outer_names(self) -> frozenset[str]:
        """The outermost operators and sub-patterns of its pattern lines."""
        binds = (line for line in self.rule.statements if isinstance(line, s.Bind))
        return frozenset(name for line in binds for name in _get_root_names(line.term))

    @cached_property
    def equation(self) -> Equation | None:
        return to_equation(self.rule, self.capability.flag, list(self.capability.parameters))

    @cached_property
    def normalized_rule(self) -> s.Rule:
        """The rule with its variables numbered, and without hints and examples."""
        numbers: dict[str, str] = {}

        def normalize_names(subterm: s.Syntax) -> s.Syntax:
            if is_variable(subterm):
                parameter_name = (
                    f"{self.capability.flag}.{subterm.id}" if subterm.id in self.capability.parameters else ""
                )
                return s.Name(parameter_name or numbers.setdefault(subterm.id, str(len(numbers))))
            return s.map_children(subterm, normalize_names)

        lines = (line for line in (*self.rule.statements, *self.rule.replacements) if not isinstance(line, s.Hint))
        body: Any = tuple(map(normalize_names, lines))
        return s.Rule("", body)


def list_entries(catalogue: Catalogue) -> list[RuleEntry]:
    """The rules of `catalogue`, in the order in which they are tried at a node."""
    ordered_rules = sorted(catalogue.list_rules(), key=lambda pair: pair[0].sort_key)
    return [RuleEntry(capability, rule, order) for order, (capability, rule) in enumerate(ordered_rules)]


def can_run_together(catalogue: Catalogue, a: Capability, b: Capability) -> bool:
    """Whether `a` and `b` can run in one phase. Defaults for different targets are alternatives."""
    if not set(a.phases) & set(b.phases) or a.has_conflict_with(b):
        return False
    both = (a.is_default_on(target) and b.is_default_on(target) for target in catalogue.targets.values())
    return not (a.default and b.default) or any(both)


class RuleLinter:
    def __init__(self, catalogue: Catalogue, checked: Sequence[Capability]) -> None:
        self.catalogue, self.checked = catalogue, checked
        self.entries = list_entries(catalogue)
        self._by_outer_name: dict[str, list[RuleEntry]] = {}  # so that only related rules are converted to equations
        for entry in self.entries:
            for name in entry.outer_names:
                self._by_outer_name.setdefault(name, []).append(entry)
        self.cycles: set[frozenset[RuleEntry]] = set()

    def collect_diagnostics(self) -> list[LintDiagnostic]:
        diagnostics: list[LintDiagnostic] = []
        for entry in (entry for entry in self.entries if entry.capability in self.checked):
            if no_op := _find_no_op(entry):
                diagnostics.append(no_op)
                continue
            diagnostics += filter(
                None, (self._find_duplicate(entry) or self._find_shadowing(entry), self._find_cycle(entry))
            )
            diagnostics += _find_unused_names(entry)
        return diagnostics

    def _get_entries_by_root(self, term: s.Expr) -> list[RuleEntry]:
        name = next(iter(_get_root_names(term)), "")
        entries = self._by_outer_name.get(name, ())
        return [entry for entry in entries if entry.equation and name in _get_root_names(entry.equation.pattern)]

    def _list_copies(self, entry: RuleEntry) -> list[RuleEntry]:
        related = (other for other in self.entries if other.outer_names == entry.outer_names)
        return [other for other in related if other.normalized_rule == entry.normalized_rule]

    def _is_always_enabled_with(self, other: Capability, capability: Capability) -> bool:
        targets = [
            target
            for target in self.catalogue.targets.values()
            if capability.is_default_on(target) or not capability.default
        ]
        is_on = other is capability or other.flag in capability.requires or all(map(other.is_default_on, targets))
        return (
            is_on
            and set(capability.phases) <= set(other.phases)
            and can_run_together(self.catalogue, capability, other)
        )

    def _get_severity(self, other: RuleEntry) -> str:
        """Only a warning if `other` is built in, since it may change or be disabled."""
        return "error" if other.capability in self.checked else "warning"

    def _find_duplicate(self, entry: RuleEntry) -> LintDiagnostic | None:
        equation = entry.equation
        equivalents = (
            [
                other
                for other in self._get_entries_by_root(equation.pattern)
                if _are_equivalent(equation, other.equation)
            ]
            if equation
            else []
        )
        for other in (*self._list_copies(entry), *equivalents):
            is_first = other.sort_key < entry.sort_key or other.capability not in self.checked
            if is_first and can_run_together(self.catalogue, entry.capability, other.capability):
                always = self._is_always_enabled_with(other.capability, entry.capability)
                severity, message = (
                    self._get_severity(other) if always else "warning",
                    f"is the same rule as {other.reference}",
                )
                return LintDiagnostic("duplicate", severity, entry.name, entry.rule.span, message)
        return None

    def _find_shadowing(self, entry: RuleEntry) -> LintDiagnostic | None:
        if not (equation := entry.equation):
            return None
        for subterm in _iter_unconditional_calls(equation.pattern):
            for other in self._get_entries_by_root(subterm):
                assert other.equation
                # Nodes are visited from the inputs on, so an inner one is rewritten first, whatever the priorities.
                is_first = (
                    other.sort_key < entry.sort_key
                    if subterm is equation.pattern
                    else _does_change_root(other.equation, subterm)
                )
                if (
                    other is entry
                    or not is_first
                    or not self._is_always_enabled_with(other.capability, entry.capability)
                ):
                    continue
                matches = iter_matches(other.equation, subterm, equation.conditions)
                if any(
                    _has_no_extra_requirements(substitute_names(other.equation.result, bindings), equation)
                    for bindings in matches
                ):
                    description = "all that it matches" if subterm is equation.pattern else "a part of its pattern"
                    message = f"can never fire: {other.reference} rewrites {description} first"
                    span = entry.rule.span if subterm is equation.pattern else subterm.span
                    return LintDiagnostic("hidden", self._get_severity(other), entry.name, span, message)
        return None

    def _find_cycle(self, entry: RuleEntry) -> LintDiagnostic | None:
        """Rewrite the result of `entry`, searching for a term that its rule provably matches again."""
        if not (equation := entry.equation):
            return None
        paths = [(equation.result, [entry])]
        for term, path in paths:
            rematches = (
                subterm
                for subterm in _iter_unconditional_calls(term)
                if any(True for _ in iter_matches(equation, subterm, equation.conditions))
            )
            if any(_count_calls(subterm) >= _count_calls(equation.pattern) for subterm in rematches):
                if frozenset(path) in self.cycles:
                    return None
                self.cycles.add(frozenset(path))
                others = " and ".join(other.reference for other in path[1:])
                message = f"is undone by {others} in the same phase" if others else "matches its own result"
                return LintDiagnostic(
                    "cycle", "error", entry.name, entry.rule.span, f"{message}, so rewriting would not end"
                )
            if len(path) < _MAX_CYCLE_LENGTH and len(paths) < _MAX_TERMS:
                paths += self._iter_rewrites(term, path, equation.conditions)
        return None

    def _iter_rewrites(
        self, term: s.Expr, path: list[RuleEntry], facts: Sequence[s.Expr]
    ) -> Iterator[tuple[s.Expr, list[RuleEntry]]]:
        for subterm in _iter_unconditional_calls(term):
            for other in self._get_entries_by_root(subterm):
                assert other.equation
                if other not in path and all(
                    can_run_together(self.catalogue, other.capability, previous.capability) for previous in path
                ):
                    for bindings in iter_matches(other.equation, subterm, facts):
                        yield (
                            _replace_subterm(term, subterm, substitute_names(other.equation.result, bindings)),
                            [*path, other],
                        )
                        break


def _get_root_names(term: s.Expr) -> list[str]:
    term = s.unwrap_term(term)
    if isinstance(term, s.Alternatives):
        return [op for option in term.options for op in _get_root_names(option)]
    return list(term.names) if isinstance(term, s.Op) else [term.name] if isinstance(term, s.Call) else []


def _iter_unconditional_calls(term: s.Expr) -> Iterator[s.Expr]:
    """Yield the calls in `term` that are present for every choice of optional nodes and alternatives."""
    if isinstance(term, s.Call) and isinstance(term.definition, s.Pattern):
        yield term
    elif isinstance(term, s.Op):
        yield from () if term.optional else (term,)
        for arg in term.args[:1] if term.optional else term.args:
            yield from _iter_unconditional_calls(arg)


def _count_calls(term: s.Expr) -> int:
    return sum(1 for _ in _iter_unconditional_calls(term))


def _replace_subterm(term: s.Expr, old: s.Expr, new: s.Expr) -> s.Expr:
    return new if term == old else s.map_children(term, lambda subterm: _replace_subterm(subterm, old, new))


def _are_equivalent(a: Equation, b: Equation | None) -> bool:
    def is_subsuming(general: Equation, specific: Equation) -> bool:
        matches = iter_matches(general, specific.pattern, specific.conditions)
        return any(is_same_term(substitute_names(general.result, bindings), specific.result) for bindings in matches)

    return b is not None and is_subsuming(a, b) and is_subsuming(b, a)


def _does_change_root(other: Equation, subterm: s.Expr) -> bool:
    return isinstance(other.result, s.Op | s.Name) and not set(_get_root_names(other.result)) & set(
        _get_root_names(subterm)
    )


def _has_no_extra_requirements(result: s.Expr, equation: Equation) -> bool:
    """Whether `result` needs no operator or shape beyond those of `equation`, which may otherwise be a fallback."""
    known = [
        subterm for term in (equation.pattern, equation.result, *equation.conditions) for subterm in s.walk_tree(term)
    ]
    operators = {op for subterm in known if isinstance(subterm, s.Op) for op in subterm.names}
    return all(
        operators.issuperset(subterm.names) if isinstance(subterm, s.Op) else subterm in known
        for subterm in s.walk_tree(result)
        if isinstance(subterm, s.Op | s.Call | s.Index | s.Choose | s.Binary)
    )


def _find_no_op(entry: RuleEntry) -> LintDiagnostic | None:
    lines, equation = entry.rule.replacements, entry.equation
    if all(line.value == line.root for line in lines) or (
        equation and equation.pattern == equation.result and _count_calls(equation.pattern)
    ):
        return LintDiagnostic("idle", "warning", entry.name, lines[0].span, "replaces what it matches by itself")
    return None


def _find_unused_names(entry: RuleEntry) -> Iterator[LintDiagnostic]:
    """Names in shapes document axes, and `with` forwards its node's operands, so neither counts as unused."""
    rule = replace(entry.rule, examples=())
    subterms = list(s.walk_tree(rule))
    mentions = Counter(subterm.id for subterm in subterms if isinstance(subterm, s.Name))
    shapes = [subterm.dims for subterm in subterms if isinstance(subterm, s.Typed) and subterm.dims]
    rebuilt = {subterm.name.id for subterm in subterms if isinstance(subterm, s.Rebuild)}
    nodes = [(s.get_target_name(line.targets[0]), line.term) for line in rule.statements if isinstance(line, s.Bind)]
    labelled = [(subterm.name, subterm.term) for subterm in subterms if isinstance(subterm, s.Label)]
    forwarded_terms = [term for name, term in (*nodes, *labelled) if name.id in rebuilt]
    exempt_names = {name for term in (*shapes, *forwarded_terms) for name in iter_bound_names(term)}
    exempt_names |= {
        name for subterm in subterms if isinstance(subterm, s.Comprehension | s.Fold) for name in subterm.names
    }
    exempt_names |= {
        s.get_target_name(target).id for line in rule.statements if isinstance(line, s.Bind) for target in line.targets
    }
    bound = {
        name for line in rule.statements if isinstance(line, s.Bind | s.Declare) for name in iter_bound_names(line)
    }
    bound |= {
        s.get_target_name(target).id for line in rule.statements if isinstance(line, s.Let) for target in line.targets
    }
    candidates = {
        name for name in bound - exempt_names - entry.capability.parameters.keys() if not name.startswith("_")
    }
    for subterm in subterms:
        if isinstance(subterm, s.Name) and subterm.id in candidates and mentions[subterm.id] == 1:
            message = f"never uses '{subterm.id}'; write '_' or '_{subterm.id}' if that is meant"
            yield LintDiagnostic("unused", "warning", entry.name, subterm.span, message)
