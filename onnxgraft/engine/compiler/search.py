"""Matcher fragments that search for their subject: further roots, all consumers of a value, and constants."""

from collections.abc import Iterator
from itertools import islice
from operator import attrgetter

from onnxgraft.dsl import syntax as s
from onnxgraft.engine.compiler.combinators import Continuation, MatcherFragment, chain_fragments, make_guard
from onnxgraft.engine.compiler.expressions import Scope
from onnxgraft.engine.compiler.matcher import Matcher
from onnxgraft.engine.evaluation.context import ANCHOR, CHOICES, CONTEXT, MATCHED, UNSET, Env
from onnxgraft.model.graph import Node, Value

MAX_SEARCHED_CONSUMERS = 64  # consumers of one value that are searched for a further root


def get_search_depth(term: s.Expr) -> int:
    """An upper bound on the number of edges between an operand of the pattern `term` and its result."""
    subterms = list(s.walk_tree(term, into_definitions=True))
    repeats = (subterm for subterm in subterms if isinstance(subterm, s.Repeat))
    repeated_depth = sum((repeat.max_count - 1) * get_search_depth(repeat.call) for repeat in repeats)
    return repeated_depth + sum(isinstance(subterm, s.Op) for subterm in subterms)


def _list_start_values(env: Env, start_slots: list[int]) -> list[Value]:
    bound = (env[start] if type(env[start]) is tuple else (env[start],) for start in start_slots)
    return [value for group in bound for value in group if type(value) is Value][:1]


def _iter_downstream_nodes(values: list[Value], depth: int) -> Iterator[Node]:
    for _ in range(depth):
        nodes = list(dict.fromkeys(islice((node for value in values for node in value.uses), MAX_SEARCHED_CONSUMERS)))
        if not nodes:
            return
        yield from (node for node in nodes if node.outputs)
        values = [value for node in nodes for value in node.outputs]


def make_node_search(start_slots: list[int], depth: int, slot: int) -> MatcherFragment:
    """Bind `slot` to each candidate node for a pattern line, starting at the first bound value in `start_slots`.

    The candidate is that value's producer if `depth` is 0, and otherwise each unmatched node up to `depth` edges
    downstream.
    """

    def iter_candidate_nodes(env: Env) -> Iterator[Node]:
        values = _list_start_values(env, start_slots)
        if not depth:
            return (value.producer for value in values if value.producer)
        return (node for node in _iter_downstream_nodes(values, depth) if node not in env[MATCHED])

    def link_fragment(continuation: Continuation) -> Continuation:
        def match_fragment(env: Env) -> bool:
            for node in iter_candidate_nodes(env):
                env[slot] = node
                env[CONTEXT].count_steps()
                if continuation(env):
                    return True
            return False

        return match_fragment

    return link_fragment


def make_constant_search(rule_name: str, slot: int) -> MatcherFragment:
    """Bind `slot` to each constant input of the anchor, unless the rule `rule_name` built the anchor from it."""

    def link_fragment(continuation: Continuation) -> Continuation:
        def match_fragment(env: Env) -> bool:
            node: Node = env[ANCHOR]
            if node.is_pinned or node.rule.partition("/")[2] == rule_name:
                return False
            env[MATCHED].append(node)
            for value in dict.fromkeys(node.inputs):
                if value and value.const:
                    env[slot] = value
                    env[CONTEXT].count_steps()
                    if continuation(env):
                        return True
            env[MATCHED].pop()
            return False

        return match_fragment

    return link_fragment


def compile_consumer_search(line: s.Bind, start_slot: int, scope: Scope) -> MatcherFragment:
    """`*ys = [item for a in xs]`: collect every node downstream of `start_slot` that matches `item`, in graph order.

    Only the first match of each node is kept, since backtracking over all of them would be exponential. The plain
    `Matcher` is used, because a node that does not match is no failure to diagnose.
    """
    term, matcher, frame = line.term, Matcher(), scope.frame
    assert isinstance(term, s.Comprehension)
    scope.allocate_shared_slots(term)
    element, inner = frame.allocate_slot(), scope.create_child(term.names)
    fragments = [matcher.compile_pattern(term.item, element, inner), *map(make_guard, inner.deferred_checks)]
    match_element = chain_fragments(fragments)(lambda env: True)
    row_slots, stop = [element, *inner.slots.values()], frame.slot_count
    column_slots = [frame.allocate_slot() for _ in row_slots]
    lists = zip((s.get_target_name(line.targets[0]), *term.sources), column_slots, strict=True)
    bind_lists = chain_fragments([matcher.compile_pattern(name, slot, scope) for name, slot in lists])
    depth = get_search_depth(term.item)

    def link_fragment(continuation: Continuation) -> Continuation:
        finish = bind_lists(continuation)

        def match_fragment(env: Env) -> bool:
            saved, matched_count, choice_count, rows = env.copy(), len(env[MATCHED]), len(env[CHOICES]), []
            nodes = dict.fromkeys(_iter_downstream_nodes(_list_start_values(env, [start_slot]), depth))
            for node in sorted(nodes, key=attrgetter("order")):
                env[CONTEXT].count_steps()
                env[element:stop] = [node.outputs[0], *[UNSET] * (stop - element - 1)]
                if match_element(env):
                    rows.append([None if env[slot] is UNSET else env[slot] for slot in row_slots])
            if rows:
                for slot, column in zip(column_slots, zip(*rows, strict=True), strict=True):
                    env[slot] = column
                if finish(env):
                    return True
            env[: len(saved)] = saved
            del env[MATCHED][matched_count:], env[CHOICES][choice_count:]
            return False

        return match_fragment

    return link_fragment
