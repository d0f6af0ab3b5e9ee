"""An index from a node's neighbourhood to the rules that could match there.

Each rule has a list of constraints, each of which requires one of a set of labels at a given distance upstream of the
anchor. A label is an operator, `const`, or the value of a scalar constant. The candidates are cached by label sets.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.plan import plan_matching
from onnxgraft.engine.evaluation.values import FLOATING, cast_checked
from onnxgraft.engine.evaluation.view import NORMALIZED_OPS, get_scalar
from onnxgraft.model.graph import Node, Value
from onnxgraft.ops.undecidable import UndecidableError

_MAX_DEPTH = 4
_MAX_UNFILTERED_RULES = 3  # trying this many rules is cheaper than another level of the index
_MAX_FANOUT = 32  # values at one distance

IndexConstraints = list[tuple[int, frozenset[Hashable]]]


def get_index_constraints(rule: s.Rule) -> IndexConstraints:
    anchor = plan_matching(rule)[0].line
    assert isinstance(anchor, s.Bind)
    binds = (line for line in rule.statements if isinstance(line, s.Bind) and len(line.targets) == 1)
    named = {target.id: (line.term, None) for line in binds if isinstance(target := line.targets[0], s.Name)}
    named.pop("_", None)
    # A constant is tried at its consumers.
    return _collect_constraints(anchor.term, named, int(s.is_constant_line(anchor)), _MAX_DEPTH * 4)


def get_root_operators(rule: s.Rule) -> frozenset[str]:
    """Return the operators at which `rule` can be anchored, or an empty set if it can be any."""
    roots = next((labels for depth, labels in get_index_constraints(rule) if depth == 0), frozenset())
    return frozenset(label for label in roots if isinstance(label, str))


_Bindings = Mapping[str, tuple[s.Expr, "_Bindings | None"]]  # each variable's term, and that term's scope if it differs


def _collect_constraints(term: s.Expr, names: _Bindings, depth: int, fuel: int) -> IndexConstraints:
    if depth > _MAX_DEPTH or not fuel:
        return []
    match s.unwrap_term(term):
        case s.Name(name) if name in names:
            inner, outer = names[name]
            return _collect_constraints(inner, names if outer is None else outer, depth, fuel - 1)
        case s.Const():
            return [(depth, frozenset({"const"}))]
        case s.Literal(int() | float() as number):
            return [(depth, _get_rounded_forms(number))]
        case s.Alternatives(options):
            return _merge_alternatives([_collect_constraints(option, names, depth, fuel) for option in options])
        case s.Repeat(call) as repeat:
            return _collect_constraints(s.expand_repeat(repeat, call.args[0]), names, depth, fuel // 2)
        case s.Call(_, args, s.Pattern(_, parameters, cases)):
            # A parameter that a case computes is not a graph value, and does not occur in that case's term.
            arguments = {parameter: (arg, names) for parameter, arg in zip(parameters, args, strict=True)}
            return _merge_alternatives([_collect_constraints(case.term, arguments, depth, fuel // 2) for case in cases])
        case s.Op(ops, args, optional=optional):
            indexed_args = args[:1] if ops == s.ANY_OPERATOR or NORMALIZED_OPS.intersection(ops) else args
            present = [] if ops == s.ANY_OPERATOR else [(depth, frozenset[Hashable](ops))]
            present += (
                constraint for arg in indexed_args for constraint in _collect_constraints(arg, names, depth + 1, fuel)
            )
            return (
                _merge_alternatives([present, _collect_constraints(args[0], names, depth, fuel)])
                if optional
                else present
            )
    return []


def _merge_alternatives(options: list[IndexConstraints]) -> IndexConstraints:
    first_constraints = [dict(reversed(constraints)) for constraints in options]
    shared = (depth for depth in first_constraints[0] if all(depth in first for first in first_constraints))
    return [(depth, frozenset().union(*(first[depth] for first in first_constraints))) for depth in shared]


@cache
def _get_rounded_forms(number: float) -> frozenset[Hashable]:
    forms = {number}
    for dtype in FLOATING if number != 0 and number != 1 else ():
        with suppress(UndecidableError):
            forms.add(float(cast_checked(number, dtype)))
    return frozenset(forms)


class _Bucket[T]:
    def __init__(self, entries: list[tuple[T, IndexConstraints]], depth: int) -> None:
        self.entries = entries
        self.items = [entry for entry, _ in entries]
        self.depth = depth
        deeper = [
            (distance, labels) for _, constraints in entries for distance, labels in constraints if distance > depth
        ]
        self.is_leaf = not deeper or (depth > 0 and len(entries) <= _MAX_UNFILTERED_RULES)
        self.relevant_labels = frozenset().union(*(labels for distance, labels in deeper if distance == depth + 1))
        self.has_number_labels = any(not isinstance(label, str) for label in self.relevant_labels)
        self.children: dict[frozenset[Hashable], _Bucket[T]] = {}

    def create_child(self, labels: frozenset[Hashable]) -> _Bucket[T]:
        depth = self.depth + 1
        child_entries = [
            e
            for e in self.entries
            if all(distance != depth or not labels.isdisjoint(required_labels) for distance, required_labels in e[1])
        ]
        self.children[labels] = _Bucket(child_entries, depth)
        return self.children[labels]


class RuleIndex[T]:
    def __init__(self, entries: Sequence[tuple[T, IndexConstraints]]) -> None:
        self._root = _Bucket(list(entries), -1)
        self._by_op: dict[str, _Bucket[T]] = {}

    def get_candidates(self, node: Node) -> list[T]:
        """Return the entries whose constraints hold at `node`, in their original order."""
        bucket = self._by_op.get(node.op) or self._by_op.setdefault(
            node.op, self._root.create_child(frozenset({node.op}))
        )
        values: list[Value | None] = node.inputs
        while not bucket.is_leaf and (len(values) <= _MAX_FANOUT or not bucket.depth):
            labels: list[Hashable] = []
            producer_inputs: list[Value | None] = []
            for value in values:
                if value is None:
                    continue
                if value.producer:
                    labels.append(value.producer.op)
                    producer_inputs += value.producer.inputs
                elif value.const:
                    labels.append("const")
                    if bucket.has_number_labels and value.const.size == 1:
                        labels.append(get_scalar(value))
            key = bucket.relevant_labels.intersection(labels)
            bucket, values = bucket.children.get(key) or bucket.create_child(key), producer_inputs
        return bucket.items
