"""Why a rule did or did not fire."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnxgraft.authoring.graph_access import get_named_node, index_values_by_name
from onnxgraft.catalogue.catalogue import Capability
from onnxgraft.catalogue.phases import PHASES
from onnxgraft.catalogue.selection import EnabledCapability, with_requirements
from onnxgraft.dsl import syntax as s
from onnxgraft.engine import (
    BoundRule,
    EnabledRule,
    Match,
    RewritePlan,
    can_rewrite,
    get_root_operators,
    iter_matches,
    plan_rewrite,
)
from onnxgraft.engine.diagnostics import Miss, find_nearest_misses, format_node, format_op
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Node
from onnxgraft.pipeline.job import InputModel, Job
from onnxgraft.pipeline.recovery import rewrite_with_recovery
from onnxgraft.pipeline.selection import Selection
from onnxgraft.precision.recipes import is_new_site, is_recipe

_ANY_PASS = "folding, merging or the removal of dead code"
_RECIPE_NOTE = "It is a recipe: each match is a candidate, and --max-error or --precision chooses one at a site."


@dataclass
class Explanation:
    """The trace of one rule. If its capability is `off`, the other fields describe a run with it enabled."""

    rule: str  # FLAG/NAME
    location: str
    phase: str  # the last one that it runs in
    off: str = ""  # why its capability is off
    fired: list[str] = field(default_factory=list)  # the nodes at which it fired
    taken: dict[str, str] = field(default_factory=dict)  # by matched node, the rule that rewrote it first
    misses: list[Miss] = field(default_factory=list)  # nearest first
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "misses": [miss.to_json() for miss in self.misses]}


def explain_rules(job: Job, name: str, node_name: str | None) -> list[Explanation]:
    """Trace the rules that `name` selects through the model of `job`, at the node `node_name` or at all nodes."""
    capability, rules = job.catalogue.find_rules(name)
    if not rules:
        raise InputError(f"'{name}' has no rules to explain")
    selection, disabled_reason = job.select_capabilities(), ""
    model = InputModel(job)
    selection = rewrite_with_recovery(model, selection).selection
    if not any(entry.capability is capability for entry in selection.enabled):
        disabled_reason = _describe_disabled_reason(job, capability, selection.enabled)
        selection = _enable_capability(selection, capability)
        if not is_recipe(capability):  # which needs a plan to run
            selection = rewrite_with_recovery(model, selection).selection
    traced = next(entry for entry in selection.enabled if entry.capability is capability)
    explanations = _Tracer(model, selection.enabled, traced, rules, node_name).run()
    return [replace(explanation, off=disabled_reason) for explanation in explanations]


def _describe_disabled_reason(job: Job, capability: Capability, enabled: Sequence[EnabledCapability]) -> str:
    options = job.options
    if capability.flag in options.disable:
        return "it is disabled"
    if options.only:
        return "--only leaves it out"
    if conflicting_flags := [
        entry.capability.flag for entry in enabled if entry.capability.has_conflict_with(capability)
    ]:
        return f"it conflicts with '{conflicting_flags[0]}'"
    if capability.is_default_on(job.target):
        return f"something that it requires is off: {', '.join(capability.requires)}"
    if capability.numerics == "lossy":
        return "it is lossy, and so never on by default"
    validators = [validator for validator in job.catalogue.validators.values() if capability.flag in validator.cures]
    if applicable_names := [validator.name for validator in validators if validator.is_applicable_to(job.target)]:
        return f"it is a workaround for '{applicable_names[0]}', which does not need it in this model"
    if validators:
        return f"it is a workaround for '{validators[0].name}', whose gate excludes the target {job.target.spec}"
    return f"it is not on by default for the target {job.target.name}" if capability.default else "it is off by default"


def _enable_capability(selection: Selection, capability: Capability) -> Selection:
    """Return `selection` with `capability` enabled, overriding the options that conflict with it or disable it."""
    options, catalogue = selection.options, selection.catalogue
    required = with_requirements(catalogue, capability.flag)
    conflicting_flags = {
        flag for flag, other in catalogue.capabilities.items() if any(map(other.has_conflict_with, required))
    }
    options = replace(
        options,
        enable=[capability.flag, *(flag for flag in options.enable if flag not in conflicting_flags)],
        only=[flag for flag in options.only if flag not in conflicting_flags],
        disable=[
            *(flag for flag in options.disabled_flags if catalogue.get_capability(flag) not in required),
            *options.disabled_rules,
        ],
    )
    return replace(selection, options=options)


class _RuleTrace:
    """One rule, and the nodes where its pattern has matched so far."""

    def __init__(self, rule: s.Rule, traced: EnabledCapability) -> None:
        self.rule = rule
        self.bound_rule = BoundRule(rule, traced.parameters)
        self.roots = get_root_operators(rule)
        last_phase = max(traced.capability.phases, key=PHASES.index)
        self.explanation = Explanation(f"{traced.capability.flag}/{rule.name}", rule.span.location, last_phase)
        self.pending: dict[Node, tuple[str, list[Node]]] = {}  # by anchor: its name then, and the matched nodes
        self.rewritten_nodes: list[Node] = []
        self.matches_later = False


class _Tracer:
    """Rewrites a model phase by phase, and records what happens to the matches of `rules`."""

    def __init__(
        self,
        input_model: InputModel,
        enabled: Sequence[EnabledCapability],
        traced: EnabledCapability,
        rules: Sequence[s.Rule],
        node_name: str | None,
    ) -> None:
        job = input_model.job
        self.job, self.traced, self.model = job, traced, input_model.copy()
        self.traces = [_RuleTrace(rule, traced) for rule in rules]
        self.flags = {id(rule): entry.capability.flag for entry in enabled for rule in entry.capability.rules}
        self.focus = get_named_node(self.model, node_name, job.name) if node_name is not None else None
        self.focus_text = format_node(self.focus) if self.focus else ""
        self.focus_name = next((value.name for value in self.focus.outputs if value.name), "") if self.focus else ""
        self.input_operators = {node.op for node in self.model.iter_nodes()}
        self.removed_by: dict[Node, str] = {}
        self.replaced: dict[Node, Sequence[Node]] = {}  # by added node, the nodes that it replaced
        self.is_evaluated = False
        self.rewriter = job.create_rewriter(self.model, enabled, self._record_rewrite)
        if is_recipe(traced.capability):
            self.rewriter.set_predicate(self._can_apply)
            for trace in self.traces:
                trace.explanation.notes.append(_RECIPE_NOTE)

    def _can_apply(self, rule: EnabledRule, match: Match) -> bool:
        """Among recipes, apply only the traced rules, since the order of the others does not decide a site."""
        is_traced = any(trace.rule is rule.rule for trace in self.traces)
        return not is_recipe(rule.capability) or (is_traced and is_new_site(rule, match))

    def run(self) -> list[Explanation]:
        last_phase = self.traces[0].explanation.phase
        for phase in self.rewriter.phases:
            self.job.report_progress(f"rewriting ({phase})")
            if not self.is_evaluated:
                self._record_matches(list(self.model.iter_nodes()))
            self.rewriter.run_rules(phase)
            if self.is_evaluated:
                self._check_later_phase(phase)
            elif phase == last_phase:
                self.is_evaluated = True
                for trace in self.traces:
                    self._evaluate_trace(trace)
            if self.is_evaluated and not any(map(self._is_unresolved, self.traces)):
                break
            self.rewriter.run_phase(phase)
        return [trace.explanation for trace in self.traces]

    def _is_in_focus(self, nodes: Sequence[Node]) -> bool:
        names = (value.name for node in nodes for value in node.outputs)
        return self.focus is None or self.focus in nodes or (self.focus_name != "" and self.focus_name in names)

    def _find_matches(self, trace: _RuleTrace, nodes: Sequence[Node]) -> dict[Node, list[Node]]:
        """Return the matched nodes by anchor, for each of `nodes` where the rule of `trace` could fire now."""
        matches = iter_matches(self.rewriter.context, trace.bound_rule, nodes, accept=can_rewrite)
        allowed = (match for match in matches if self._is_in_focus(match.nodes) and self._is_allowed(trace, match))
        return {match.anchor: list(match.nodes) for match in allowed}

    def _is_allowed(self, trace: _RuleTrace, match: Match) -> bool:
        """Whether the options let the rule of `trace` fire at `match`. If not, its explanation says so."""
        node_filter, explanation = self.rewriter.node_filter, trace.explanation
        if explanation.rule in self.traced.disabled_rules:
            cause = "--disable names this rule"
        elif node_filter and not node_filter.can_apply(plan_rewrite(match), self.traced.capability.flag):
            cause = "--include-node or --exclude-node protects a node of that match"
        else:
            return True
        if (note := f"It matches at {format_node(match.anchor)}, but {cause}.") not in explanation.notes:
            explanation.notes.append(note)
        return False

    def _record_matches(self, nodes: Sequence[Node]) -> None:
        for trace in self.traces:
            for anchor, matched in self._find_matches(trace, nodes).items():
                trace.pending[anchor] = format_node(anchor), matched

    def _record_rewrite(self, match: Match, plan: RewritePlan) -> None:
        if self.is_evaluated:
            return
        self._record_matches([node for node in plan.matched if node in plan.removed])
        self.removed_by |= dict.fromkeys(plan.removed, f"{self.flags[id(match.rule)]}/{match.rule.name}")
        self.replaced |= dict.fromkeys(plan.added, tuple(plan.removed))
        for trace in self.traces:
            if trace.rule is match.rule and self._is_in_focus(match.nodes):
                trace.explanation.fired.append(format_node(match.nodes[0]))
                trace.rewritten_nodes += match.nodes

    def _collect_predecessors(self, nodes: Sequence[Node]) -> set[Node]:
        predecessors, worklist = set[Node](), list(nodes)
        while worklist:
            if (node := worklist.pop()) not in predecessors:
                predecessors.add(node)
                worklist += self.replaced.get(node, ())
        return predecessors

    def _evaluate_trace(self, trace: _RuleTrace) -> None:
        explanation, fired_nodes = trace.explanation, set(trace.explanation.fired)
        reached = self._collect_predecessors(
            trace.rewritten_nodes
        )  # another rule fired there first, but this one still did
        for anchor, (name, matched) in trace.pending.items():
            if name not in fired_nodes and anchor not in reached and any(node.graph is None for node in matched):
                removing_rules = (self.removed_by[node] for node in matched if node in self.removed_by)
                explanation.taken[name] = next(removing_rules, _ANY_PASS)
        if self.focus and explanation.fired:
            return
        focus = self._get_current_node(self.focus) if self.focus else None
        if self.focus and self.focus.graph is None and not explanation.taken:
            explanation.notes.append(
                f"{self.focus_text} was rewritten by {self.removed_by.get(self.focus, _ANY_PASS)}."
            )
        if focus or not self.focus:
            explanation.misses = find_nearest_misses(
                self.rewriter.context, trace.rule, self.traced.parameters, focus, explanation.rule
            )
        if not (self.focus or explanation.misses or explanation.fired or explanation.taken):
            explanation.notes.append(self._describe_missing_root(trace))

    def _get_current_node(self, node: Node) -> Node | None:
        value = index_values_by_name(self.model).get(self.focus_name)
        return node if node.graph else value.producer if value else None

    def _describe_missing_root(self, trace: _RuleTrace) -> str:
        root_text = " or ".join(sorted(map(format_op, trace.roots))) or "node"
        recreated = {self.replaced[node] for node in self.replaced if node.op in trace.roots}
        removed = {node for node in self.removed_by if node.op in trace.roots}.difference(*recreated)
        if not removed and not trace.roots & self.input_operators:
            return f"The graph has no {root_text} in the {trace.explanation.phase} phase."
        removing_rules = sorted({self.removed_by[node] for node in removed}) or [_ANY_PASS]
        return f"No {root_text} is left in the {trace.explanation.phase} phase, after {', '.join(removing_rules)}."

    @staticmethod
    def _is_unresolved(trace: _RuleTrace) -> bool:
        return not trace.matches_later and bool(trace.explanation.misses or not trace.explanation.fired)

    def _check_later_phase(self, phase: str) -> None:
        for trace in filter(self._is_unresolved, self.traces):
            missed = {anchor for miss in trace.explanation.misses for anchor in miss.anchors}
            matched_nodes = map(format_node, self._find_matches(trace, list(self.model.iter_nodes())))
            if location := next(
                (name for name in matched_nodes if name in missed or not trace.explanation.fired), None
            ):
                trace.matches_later = True
                trace.explanation.notes.append(
                    f"It would fire at {location} in the later {phase} phase; "
                    f'give its capability "phase": "{phase}" in a pack.'
                )
