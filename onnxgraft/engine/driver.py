"""Runs the enabled rules and passes over a model, phase by phase, each phase to a fixpoint."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from onnxgraft.catalogue.phases import LOWERING_PHASE, PHASES, PRECISION_PHASE
from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.catalogue.targets import Target
from onnxgraft.dsl.source import RuleError
from onnxgraft.engine.compiler.compiled import CompiledRule, Match
from onnxgraft.engine.compiler.index import RuleIndex
from onnxgraft.engine.compiler.layout import collect_nonzero_dims
from onnxgraft.engine.compiler.rule_set import EnabledRule, RuleSet
from onnxgraft.engine.evaluation.context import Context, Env
from onnxgraft.engine.evaluation.values import LimitExceededError
from onnxgraft.engine.matching import plan_rewrite
from onnxgraft.engine.passes.base import Pass
from onnxgraft.engine.passes.registry import create_passes
from onnxgraft.engine.rewriting import canonicalization
from onnxgraft.engine.rewriting.constant_subgraphs import find_budget_exempt_nodes
from onnxgraft.engine.rewriting.custom_operators import mark_sensitive_inputs
from onnxgraft.engine.rewriting.editor import Editor
from onnxgraft.engine.rewriting.node_filter import NodeFilter, list_changed_nodes
from onnxgraft.engine.rewriting.plan import RewritePlan, RewriteRejectedError
from onnxgraft.engine.timing import RuleTimer
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model, Node
from onnxgraft.recursion import allow_deep_recursion

# The number of rewrites that do not shrink the graph is limited to BASE_BUDGET + BUDGET_PER_NODE * node count.
BASE_BUDGET, BUDGET_PER_NODE = 2000, 10
GROWTH_PER_REWRITE = 20  # nodes; a rewrite that adds more counts as several

_PASSES_BIT = 1  # in `Editor.failure_bits`: no pass changes the node

Observer = Callable[[Match, RewritePlan], None]
RulePredicate = Callable[[EnabledRule, Match], bool]


class NonConvergenceError(InputError):
    """The rewrite budget is exhausted. `flags` are the capabilities whose rules keep firing."""

    def __init__(self, message: str, flags: set[str]) -> None:
        super().__init__(message)
        self.flags = flags


class Candidate(NamedTuple):
    """A rewrite that the engine would accept. The new nodes of `plan` are outside the graph."""

    rule: EnabledRule
    match: Match
    plan: RewritePlan


def create_rewriter(
    model: Model,
    enabled: Sequence[EnabledCapability],
    target: Target,
    rule_set: RuleSet,
    *,
    opset: int | None = None,
    observer: Observer | None = None,
    can_apply: RulePredicate | None = None,
    check_types: bool = True,
    node_filter: NodeFilter | None = None,
    timer: RuleTimer | None = None,
) -> Rewriter:
    """Run the `prepare` hooks of the `enabled` passes on `model`, canonicalise it in place, and return its rewriter.

    `opset` fixes the opset of the result. `observer` is called before each rewrite. `can_apply` can veto a match before
    its replacement is built. Without `check_types`, a replacement of the wrong dtype or shape is applied, so that the
    fuzzer can detect it. `node_filter` restricts the nodes that change. `timer` measures each rule and pass.
    """
    context = Context(model, target, rule_set.internal_operators, opset)
    context.checks_types = check_types
    editor = Editor(context, node_filter)
    passes = create_passes(editor, enabled)
    if timer:
        _time_passes(passes, timer)
    change_counts = [graph_pass.prepare() for graph_pass in passes]
    canonicalization.convert_to_canonical(editor)
    rewriter = Rewriter(editor, rule_set.list_rules(enabled), passes, observer, can_apply, timer)
    for graph_pass, change_count in zip(passes, change_counts, strict=True):
        rewriter.record_changes(graph_pass, change_count)
    return rewriter


def _time_passes(passes: Sequence[Pass], timer: RuleTimer) -> None:
    for graph_pass in passes:
        for hook in ("prepare", "visit", "run_at_fixpoint", "finish") if graph_pass.flag else ():
            if getattr(type(graph_pass), hook) is not getattr(Pass, hook):
                setattr(graph_pass, hook, partial(timer.measure, graph_pass.flag, getattr(graph_pass, hook)))


class Rewriter:
    """Rewrites the canonical model of `editor`: call `run`, or `run_phase` for each of `phases`, then `finish`."""

    def __init__(
        self,
        editor: Editor,
        rules: Sequence[EnabledRule],
        passes: Sequence[Pass],
        observer: Observer | None = None,
        can_apply: RulePredicate | None = None,
        timer: RuleTimer | None = None,
    ) -> None:
        self.timer, self.node_filter = timer, editor.node_filter
        self.context, self.editor = editor.context, editor
        self.fired: Counter[str] = Counter()  # by FLAG/RULE, or by FLAG for a pass
        self._rules, self._passes = rules, passes
        self.phases = [phase for phase in PHASES if phase != PRECISION_PHASE or self._list_rules(phase)]
        self._node_passes = [graph_pass for graph_pass in passes if type(graph_pass).visit is not Pass.visit]
        self._observer, self._can_apply = observer, can_apply
        # A capability that is disabled by default was requested by the user, or is a workaround that the target needs.
        self.context.rounding_rules = {
            rule.rule for rule in rules if rule.capability.numerics == "rounding" and rule.capability.default
        }
        node_count = sum(len(graph.nodes) for graph in self.context.model.iter_graphs())
        self._budget = BASE_BUDGET + BUDGET_PER_NODE * node_count
        self._failure_bits: dict[Hashable, int] = {Pass: _PASSES_BIT}  # for each rule, and each set of rules
        self._index = RuleIndex[tuple[EnabledRule, int]]([])  # of `_swept_rules`
        self._recent_rules: deque[EnabledRule] = deque(maxlen=200)
        self._swept_rules: frozenset[EnabledRule] = frozenset()  # those of the last sweep
        self._swept_at = self._fixpoint_passes_ran_at = -1  # `editor.edit_count` when each last started
        self._next_phase_index = 0

    def set_predicate(self, can_apply: RulePredicate | None) -> None:
        """From now on, apply a rule only to the matches for which `can_apply(rule, match)` is true."""
        self._can_apply, self._swept_at = can_apply, -1

    def run(self, on_phase: Callable[[str], None] = lambda phase: None, *, until: str = PHASES[-1]) -> None:
        """Run the phases that have not run yet, up to and including `until`. `on_phase` is called before each."""
        for phase in self.phases:
            if self._next_phase_index <= PHASES.index(phase) <= PHASES.index(until):
                on_phase(phase)
                self.run_phase(phase)

    def run_phase(self, phase: str) -> None:
        self.run_rules(phase)
        self._next_phase_index = PHASES.index(phase) + 1
        if phase == LOWERING_PHASE:
            canonicalization.expand_internal_operators(self.editor)
            if PRECISION_PHASE in self.phases:  # `iter_candidates` must see the graph that its rules will see
                self._run_to_fixpoint([])
        if phase == PHASES[-1]:
            for graph_pass in self._passes:
                self.record_changes(graph_pass, graph_pass.finish())

    @allow_deep_recursion()
    def run_rules(self, phase: str) -> None:
        """Run the rules of `phase` and the passes to a fixpoint, but not the steps that end the phase."""
        if phase in self.phases:
            self._run_to_fixpoint(self._list_rules(phase))

    def finish(self) -> None:
        """Convert the model from the canonical form to one that can be written."""
        canonicalization.convert_from_canonical(self.editor)

    def iter_candidates(self, phase: str) -> Iterator[Candidate]:
        """Yield the first acceptable rewrite of each rule of `phase` at each node, without editing the graph.

        Candidates come in topological order, and at one node in the rules' order. The predicate filters them.
        """
        index = RuleIndex([(rule, rule.index_constraints) for rule in self._list_rules(phase)])
        nodes = list(self.editor.iter_worklist())
        self._update_analyses()
        candidates: list[Candidate] = []

        def collect_candidate(rule: EnabledRule, compiled: CompiledRule, env: Env) -> bool:
            if candidate := self._make_candidate(rule, Match(compiled, env)):
                candidates.append(candidate)
            return candidate is not None

        for node in nodes:
            for rule in index.get_candidates(node) if node.outputs else ():
                if self._try_rule(rule, node, collect_candidate):
                    yield candidates.pop()

    def _list_rules(self, phase: str) -> list[EnabledRule]:
        return [rule for rule in self._rules if phase in rule.capability.phases]

    def record_changes(self, graph_pass: Pass, change_count: int) -> None:
        if change_count and graph_pass.flag:
            self.fired[graph_pass.flag] += change_count

    def _run_to_fixpoint(self, rules: list[EnabledRule]) -> None:
        while self._swept_at != self.editor.edit_count or not self._swept_rules.issuperset(rules):
            self._run_sweep(rules)
            if self._swept_at == self.editor.edit_count != self._fixpoint_passes_ran_at:
                self._fixpoint_passes_ran_at = self.editor.edit_count
                for graph_pass in self._passes:
                    if self.fired[graph_pass.flag] < self._budget:
                        self.record_changes(graph_pass, graph_pass.run_at_fixpoint())

    def _run_sweep(self, rules: list[EnabledRule]) -> None:
        """Try the passes and `rules` at every node. A sweep with no edit has reached the fixpoint."""
        edit_count, swept_rules = self.editor.edit_count, frozenset(rules)
        if swept_rules != self._swept_rules:
            self._index = RuleIndex([((rule, self._get_failure_bit(rule)), rule.index_constraints) for rule in rules])
        self._update_analyses()
        sweep_bit = self._get_failure_bit(swept_rules)
        for node in self.editor.iter_worklist(sweep_bit):
            if node.outputs:
                self._visit(node, sweep_bit)
        self._swept_at, self._swept_rules = edit_count, swept_rules

    def _get_failure_bit(self, key: Hashable) -> int:
        return self._failure_bits.setdefault(key, 1 << len(self._failure_bits))

    def _update_analyses(self) -> None:
        for graph in self.context.model.graph.walk():
            known_dims = self.context.nonzero_dims.setdefault(graph, set())
            if new_dims := collect_nonzero_dims(graph) - known_dims:
                known_dims |= new_dims
                self.editor.failure_bits = {}
        self.context.sensitivity.rebuild(self.context.model)
        if self.context.custom_operators or self.context.model.functions:
            mark_sensitive_inputs(self.context)

    def _visit(self, node: Node, sweep_bit: int) -> None:
        """Make one change at `node`, or else cache the local failures there; with `sweep_bit` if all are local."""
        failures = self.editor.failure_bits.get(node, 0)
        if not failures & _PASSES_BIT:
            for graph_pass in self._node_passes:
                if self.node_filter and not graph_pass.can_change(node):
                    continue
                if change_count := graph_pass.visit(node):
                    self.record_changes(graph_pass, change_count)
                    return
            failures |= _PASSES_BIT
            for graph_pass in self._node_passes:
                if graph_pass.is_nonlocal(node):
                    failures, sweep_bit = failures & ~_PASSES_BIT, 0
                    break
        for rule, rule_bit in self._index.get_candidates(node):
            if not failures & rule_bit:
                if self._try_rule(rule, node, self._apply):
                    return
                if self.context.is_nonlocal:
                    sweep_bit = 0
                else:
                    failures |= rule_bit
        self.editor.failure_bits[node] = failures | sweep_bit

    def _try_rule(
        self, rule: EnabledRule, node: Node, accept: Callable[[EnabledRule, CompiledRule, Env], bool]
    ) -> bool:
        try:
            if self.timer:
                return self.timer.measure(rule.name, rule.compiled.try_match, self.context, node, partial(accept, rule))
            return rule.compiled.try_match(self.context, node, partial(accept, rule))
        except LimitExceededError as limit:
            if rule.capability.is_builtin:  # a very large node is not a user error
                return False
            raise RuleError(rule.rule.span, f"the rule '{rule.rule.name}' {limit}") from None

    def _make_candidate(self, rule: EnabledRule, match: Match) -> Candidate | None:
        try:
            if self._can_apply is None or self._can_apply(rule, match):
                plan = plan_rewrite(match)
                if not self.node_filter or self.node_filter.can_apply(plan, rule.capability.flag):
                    return Candidate(rule, match, plan)
        except RewriteRejectedError:
            pass
        self.context.is_nonlocal = True  # the reason may be the predicate, or a consumer outside the match
        return None

    def _apply(self, rule: EnabledRule, compiled: CompiledRule, env: Env) -> bool:
        if not (candidate := self._make_candidate(rule, Match(compiled, env))):
            return False
        plan = candidate.plan
        if self._observer:
            self._observer(candidate.match, plan)
        new_nodes = plan.list_new_nodes()
        for node in new_nodes:
            node.rule = rule.name
        for node in plan.reordered:
            node.order = plan.order
        self.editor.budget_exempt_nodes |= find_budget_exempt_nodes(
            plan.added, plan.removed, rule.capability.numerics == "lossy"
        )
        if self.node_filter:
            self.node_filter.inherit([*new_nodes, *plan.list_copied_nodes()], list_changed_nodes(plan))
        plan.commit_opset_bounds()
        plan.prepare_insertion()
        self.editor.substitute(plan.graph, plan.pairs, plan.added, plan.order)
        self.fired[rule.name] += 1
        self._recent_rules.append(rule)
        self._budget -= max(0, 1 + (len(plan.added) - len(plan.removed)) // GROWTH_PER_REWRITE)
        if self._budget < 0:
            raise self._make_non_convergence_error()
        return True

    def _make_non_convergence_error(self) -> NonConvergenceError:
        repeated_rules = [rule for rule, count in Counter(self._recent_rules).most_common() if count > 1]
        rules = repeated_rules or [self._recent_rules[-1]]
        locations = "".join(f"\n  {rule.name} at {rule.rule.span.location}" for rule in rules)
        flags = {rule.capability.flag for rule in rules}
        return NonConvergenceError(f"rewriting does not converge; these rules keep firing:{locations}", flags)
