"""`onnxgraft.matching_graphs`"""

from hypothesis.strategies import SearchStrategy

from onnxgraft.authoring.rule_tests import select_rules
from onnxgraft.errors import InputError
from onnxgraft.fuzzer.matching_graphs import MatchingGraph, build_matching_strategy
from onnxgraft.paths import StrPath
from onnxgraft.recursion import allow_deep_recursion


@allow_deep_recursion()
def matching_graphs(rule: str, *paths: StrPath) -> SearchStrategy[MatchingGraph]:
    """Return a Hypothesis strategy for valid graphs on which `rule` fires.

    `rule` is a rule's name or `FLAG/RULE`, in `paths` or, if there are none, among the built-in rules. Raise
    `InputError` if it does not select exactly one rule, or if that rule never fires.
    """
    tested_rules = select_rules(paths, [rule])
    if len(tested_rules) > 1:
        names = ", ".join(tested_rule.name for tested_rule in tested_rules[:3])
        raise InputError(f"'{rule}' selects {len(tested_rules)} rules, such as {names}; name one as FLAG/RULE")
    return build_matching_strategy(tested_rules[0])
