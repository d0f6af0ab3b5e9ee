"""Induces the unsupported forms of an operator from accepted and rejected nodes, by sequential covering."""

from collections.abc import Sequence
from itertools import combinations

from onnxgraft.catalogue.forms import Features, Form, is_matching_form

_MAX_CONDITION_COUNT = 3


def induce_forms(accepted: Sequence[Features], rejected: Sequence[Features]) -> list[Form]:
    """Return forms that match none of `accepted`, and each of `rejected` that a few features distinguish from those.

    Forms with fewer conditions come first, then those that match more of `rejected`.
    """
    forms: list[Form] = []
    uncovered = list(rejected)
    for condition_count in range(1, _MAX_CONDITION_COUNT + 1):
        while candidates := [
            _generalize_form(form, accepted, uncovered)
            for form in _list_exact_forms(accepted, uncovered, condition_count)
        ]:
            best = max(candidates, key=lambda form: sum(is_matching_form(form, node) for node in uncovered))
            forms.append(best)
            uncovered = [node for node in uncovered if not is_matching_form(best, node)]
    return forms


def _list_exact_forms(accepted: Sequence[Features], rejected: Sequence[Features], condition_count: int) -> list[Form]:
    """Return the combinations of `condition_count` feature values that occur in `rejected` but not in `accepted`."""
    accepted_sets = [set(node.items()) for node in accepted]
    common = set.intersection(*accepted_sets, *(set(node.items()) for node in rejected)) if accepted else set()
    conjunctions = dict.fromkeys(
        conjunction
        for node in rejected
        for conjunction in combinations([pair for pair in node.items() if pair not in common], condition_count)
    )
    return [
        {name: [value] for name, value in conjunction}
        for conjunction in conjunctions
        if not any(pairs.issuperset(conjunction) for pairs in accepted_sets)
    ]


def _generalize_form(form: Form, accepted: Sequence[Features], rejected: Sequence[Features]) -> Form:
    """Extend each condition of `form` to the other values that are only rejected, and negate it if that is shorter."""
    form = dict(form)
    for name in form:
        context = {other: condition for other, condition in form.items() if other != name}
        accepted_values, rejected_values = (
            {node[name] for node in nodes if name in node and is_matching_form(context, node)}
            for nodes in (accepted, rejected)
        )
        rejected_values -= accepted_values
        is_negated = 0 < len(accepted_values) < len(rejected_values) or (
            len(accepted_values) == 1 and all(isinstance(value, float) for value in accepted_values)
        )
        is_negated &= not name.endswith("dtype")  # the samples have few of the types
        values = sorted(accepted_values if is_negated else rejected_values, key=str)
        form[name] = {"not": values} if is_negated else values
    return form
