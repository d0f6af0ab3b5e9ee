"""The rule under test, and the properties derived from its syntax tree."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from onnxgraft.catalogue.catalogue import Capability, Catalogue, Scalar
from onnxgraft.catalogue.targets import Target
from onnxgraft.dsl import syntax as s
from onnxgraft.fuzzer.operator_traits import MASKABLE_OPS, list_op_types
from onnxgraft.model.dtypes import DTYPE_NAMES

RUNTIME_TARGET = "ort-cpu"
_MAX_DIM = 2**17
_MAX_SEQUENCE_LENGTH = 2**10  # attention scores are quadratic in it

SourceRange = tuple[str, int, int]  # (path, start, end); equal for a definition in all packs that list its file
BranchKey = tuple[int, str]  # the id of the syntax node, and the operator if it is a set


class Branch(NamedTuple):
    """One branch of a pattern: a case, an alternative, an optional node or its absence, or one operator of a set."""

    choice: s.Syntax
    op: str
    description: str
    owner: SourceRange | None  # the enclosing sub-pattern

    @property
    def key(self) -> BranchKey:
        return id(self.choice), self.op

    @property
    def source_key(self) -> tuple[SourceRange, str]:
        return _get_source_range(self.choice), self.op

    @property
    def is_named_inline(self) -> bool:
        """Whether the pattern names `op` directly rather than through an `ops` set."""
        return self.op in re.split(r"[\s|(){]+", re.split(r"(?<=.)[({]", self.choice.span.text)[0].replace("?", ""))

    def __str__(self) -> str:
        return f"{self.description} at {self.choice.span.location}"


@dataclass(frozen=True, eq=False)
class RuleUnderTest:
    capability: Capability  # restricted to this rule
    runtime: Target  # the profile of the local runtime
    # The sub-patterns that this rule is the first to use, each with the other rules that use it.
    owned_patterns: dict[SourceRange | None, list[RuleUnderTest]] = field(default_factory=dict)

    @property
    def rule(self) -> s.Rule:
        return self.capability.rules[0]

    @property
    def name(self) -> str:
        return f"{self.capability.flag}/{self.rule.name}"

    @cached_property
    def subterms(self) -> list[s.Syntax]:
        return list(s.walk_tree(self.rule, into_definitions=True))

    @cached_property
    def operators(self) -> dict[str, s.Operator]:
        return {subterm.name: subterm for subterm in self.subterms if isinstance(subterm, s.Operator)}

    @cached_property
    def bodiless_operators(self) -> list[str]:
        """The custom operators in the rule that have only result types, so that nothing defines what they compute."""
        return sorted(name for name, operator in self.operators.items() if not operator.results)

    @cached_property
    def _literals(self) -> list[Scalar]:
        literals: list[Scalar] = [subterm.value for subterm in self.subterms if isinstance(subterm, s.Literal)]
        for default in self.capability.defaults.values():
            literals += default if isinstance(default, tuple) else (default,)
        return literals

    @cached_property
    def numbers(self) -> list[int | float]:
        """The rule's numeric literals and parameter defaults, which are likely boundary values."""
        return sorted({number for number in self._literals if isinstance(number, int | float)})

    @cached_property
    def strings(self) -> set[str]:
        return {text for text in self._literals if isinstance(text, str)}

    @cached_property
    def runnable_operators(self) -> list[str]:
        """The standard operators that the local runtime has, with a simple one first."""
        ops = (op for op in self.runtime.operators or () if "." not in op and op != "Constant")
        return sorted(ops, key=lambda op: (op != "Neg", op))

    @cached_property
    def literal_dims(self) -> list[int]:
        max_dim = _MAX_DIM if MASKABLE_OPS.isdisjoint(list_op_types(self.rule)) else _MAX_SEQUENCE_LENGTH
        return [number for number in self.numbers if type(number) is int and 4 < number <= max_dim]

    @cached_property
    def reads_opset(self) -> bool:
        return s.Name("opset") in self.subterms

    @cached_property
    def reads_statistics(self) -> bool:
        """Whether it calls `stat` and can be calibrated, which only a lossy rule or a workaround can."""
        can_be_calibrated = self.capability.numerics == "lossy" or "device" in self.capability.phases
        return can_be_calibrated and bool(self._get_first_arguments("stat"))

    @cached_property
    def queried_limits(self) -> list[str]:
        return sorted({str(name.value) for name in self._get_first_arguments("limit") if isinstance(name, s.Literal)})

    @cached_property
    def queried_operators(self) -> list[str]:
        """The operators that the rule may pass to `supports`."""
        queried: list[s.Syntax] = [*self._get_first_arguments("supports")]
        if not all(isinstance(term, s.Literal) for term in queried):
            queried = self.subterms
        names = {name for term in queried if isinstance(term, s.Op) for name in term.names}
        names |= {str(term.value) for term in queried if isinstance(term, s.Literal)}
        return sorted(names & (self.runtime.operators or {}).keys())

    def _get_first_arguments(self, function: str) -> list[s.Expr]:
        calls = (subterm for subterm in self.subterms if isinstance(subterm, s.Call) and not subterm.definition)
        return [call.args[0] for call in calls if call.name == function]

    @cached_property
    def patterns(self) -> list[s.Pattern]:
        subterms = (subterm for line in self._binds for subterm in s.walk_tree(line, into_definitions=True))
        return list({id(subterm): subterm for subterm in subterms if isinstance(subterm, s.Pattern)}.values())

    @property
    def _binds(self) -> list[s.Bind]:
        return [line for line in self.rule.statements if isinstance(line, s.Bind)]

    @cached_property
    def branches(self) -> list[Branch]:
        branches = [branch for line in self._binds for branch in _iter_branches(line, None)]
        for pattern in self.patterns:
            for case in pattern.cases:
                branches += [
                    Branch(
                        case,
                        "",
                        f"the case `{_abbreviate_term(case.term)}` of {pattern.name}",
                        _get_source_range(pattern),
                    )
                ]
                branches += _iter_branches(case.term, _get_source_range(pattern))
        return branches

    @cached_property
    def operator_alternatives(self) -> dict[str, list[str]]:
        """For each operator in the pattern's operator sets, the operators that share a set with it."""
        sets = [branch.choice.names for branch in self.branches if isinstance(branch.choice, s.Op) and branch.op]
        ops = {op for names in sets for op in names}
        return {op: sorted({other for names in set(sets) if op in names for other in names}) for op in ops}


def list_rules_under_test(catalogue: Catalogue) -> list[RuleUnderTest]:
    runtime, tested_rules, first_users = catalogue.get_target(RUNTIME_TARGET), [], dict[SourceRange, RuleUnderTest]()
    if custom_ops := [operator.op for operator in catalogue.operators.values() if operator.is_custom]:
        kernels = dict.fromkeys(custom_ops, frozenset(DTYPE_NAMES))  # so that `supports` is true for them
        runtime = replace(runtime, operators=(runtime.operators or {}) | kernels)
    for capability, rule in catalogue.list_rules():
        tested_rules.append(tested_rule := RuleUnderTest(replace(capability, rules=(rule,)), runtime))
        for source_range in map(_get_source_range, tested_rule.patterns):
            first = first_users.setdefault(source_range, tested_rule)
            first.owned_patterns.setdefault(source_range, []).extend(
                [replace(tested_rule, owned_patterns={})] * (first is not tested_rule)
            )
    return tested_rules


def _get_source_range(subterm: s.Syntax) -> SourceRange:
    source, start, end = subterm.span
    return source.path, source.to_file_offset(start), source.to_file_offset(end)


def _iter_branches(term: s.Syntax, owner: SourceRange | None) -> Iterator[Branch]:
    for subterm in s.walk_tree(term):
        if isinstance(subterm, s.Alternatives) and any(
            isinstance(s.unwrap_term(x), s.Op | s.Call) for x in subterm.options
        ):
            yield from (
                Branch(option, "", f"the alternative `{_abbreviate_term(option)}`", owner) for option in subterm.options
            )
        if isinstance(subterm, s.Op) and subterm.optional:
            yield Branch(subterm, "", f"the optional `{_abbreviate_term(subterm)}`", owner)
            yield Branch(subterm.args[0], "", f"the absence of `{_abbreviate_term(subterm)}`", owner)
        if isinstance(subterm, s.Op) and len(subterm.names) > 1:
            yield from (Branch(subterm, op, f"the operator {op}", owner) for op in subterm.names)


def _abbreviate_term(term: s.Expr) -> str:
    text = " ".join(term.span.text.split())
    return text if len(text) <= 60 else f"{text[:57]}..."
