"""Sites: the parts of a model at which lossy rules compete, of which at most one may apply."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from onnxgraft.engine import Candidate, EnabledRule
from onnxgraft.model.graph import Graph, Node, Value


@dataclass(frozen=True)
class Choice:
    """The planned rewrite of a site by one rule, which matches once or at each of several sibling nodes."""

    rule: EnabledRule
    root_names: list[str]  # the first root of each match
    matched: list[Node]  # in topological order, as is `added`
    added: list[Node]
    removed: list[Node]
    pairs: list[tuple[Value, Value]]  # each replaced value, with its replacement

    def list_boundary_names(self) -> list[str]:
        """Return the names of the existing values that it reads and replaces."""
        paired = (value for pair in self.pairs for value in pair)
        values = [*list_operands(self.matched), *list_operands(self.added), *paired]
        return [value.name for value in values if value.const is None and value.producer not in self.added]


@dataclass(frozen=True)
class Site:
    choices: list[Choice]  # in the order in which the engine would try them

    @property
    def name(self) -> str:
        return ", ".join(self.choices[0].root_names)

    @property
    def op(self) -> str:
        """The first operator that the site computes."""
        return self.choices[0].matched[0].op


def list_operands(nodes: Sequence[Node]) -> list[Value]:
    """Return the values that `nodes` read and do not compute, other than constants."""
    inputs = (value for node in nodes for value in node.inputs if value and value.const is None)
    return list(dict.fromkeys(value for value in inputs if value.producer not in nodes))


def group_sites(candidates: Iterable[Candidate], graph: Graph, names: set[str]) -> list[Site]:
    """Group the `candidates` that replace a common node.

    Only those in `graph` whose boundary values are among `names` can be measured; the others are dropped.
    """
    groups: dict[Node, list[Choice]] = {}
    for candidate in candidates:
        plan = candidate.plan
        matched, root_names = sorted(plan.matched, key=lambda node: node.order), [plan.pairs[0][0].name]
        choice = Choice(candidate.rule, root_names, matched, [*plan.added], [*plan.removed], [*plan.pairs])
        if plan.graph is not graph or not names.issuperset(choice.list_boundary_names()):
            continue
        overlapping = {id(groups[node]): groups[node] for node in matched if node in groups}
        merged = [*(other for group in overlapping.values() for other in group), choice]
        groups |= {node: merged for member in merged for node in member.removed}
    return [Site(group) for group in {id(group): group for group in groups.values()}.values()]


def merge_sibling_sites(sites: Iterable[Site]) -> list[Site]:
    """Merge the `sites` that offer the same rules on the same operands.

    With one rule, they share whatever it computes from those operands alone, such as their quantisation.
    """
    groups: dict[Hashable, list[Site]] = {}
    for site in sites:
        keys = [(choice.rule.name, *list_operands(choice.matched)) for choice in site.choices]
        groups.setdefault(frozenset(Counter(keys).items()), []).append(site)
    merged = []
    for group in groups.values():
        by_rule = (sorted(site.choices, key=lambda choice: choice.rule.name) for site in group)
        merged.append(Site([_merge_choices(choices) for choices in zip(*by_rule, strict=True)]))
    return merged


def _merge_choices(choices: Sequence[Choice]) -> Choice:
    return Choice(
        choices[0].rule,
        [name for choice in choices for name in choice.root_names],
        list(dict.fromkeys(node for choice in choices for node in choice.matched)),
        [node for choice in choices for node in choice.added],
        [node for choice in choices for node in choice.removed],
        [pair for choice in choices for pair in choice.pairs],
    )
