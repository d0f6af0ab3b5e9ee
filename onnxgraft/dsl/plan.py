"""The order in which a rule's lines are matched, which need not be the order in which they are written."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeGuard

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.source import RuleError
from onnxgraft.dsl.vocabulary import RESERVED
from onnxgraft.errors import format_suggestion


class Step(NamedTuple):
    """A line to match. If its own name is not yet bound, it is searched for under the bound value `search_root`."""

    line: s.Bind | s.Declare
    search_root: str | None = None


def is_variable(node: s.Syntax) -> TypeGuard[s.Name]:
    return isinstance(node, s.Name) and node.id != "_" and node.id not in RESERVED


def _is_pattern_call(call: s.Call) -> bool:
    return isinstance(call.definition, s.Pattern)


def iter_bound_names(term: s.Syntax, is_pattern: Callable[[s.Call], bool] = _is_pattern_call) -> Iterator[str]:
    """Yield the names that the pattern `term` binds, excluding those that its expressions only read."""
    match term:
        case s.Name(name):
            if is_variable(term):
                yield name
        case s.Comprehension(item, names, sources, None) if all(isinstance(source, s.Name) for source in sources):
            yield from (name for name in iter_bound_names(item, is_pattern) if name not in names)
            yield from (name for source in sources for name in iter_bound_names(source))
        case s.Call() if not is_pattern(term):
            pass
        case s.Unary() | s.Binary() | s.Compare() | s.Choose() | s.Index() | s.Sliced() | s.Rebuild() | s.Fold():
            pass
        case _:
            for child in s.get_children(term):
                yield from iter_bound_names(child, is_pattern)


def plan_matching(rule: s.Rule) -> list[Step]:
    """The matching steps of the checked `rule`. The first is the anchor: the line that is tried at each node."""
    memo = vars(rule)  # so it is saved with the cached rule, and dropped from a changed copy
    steps: list[Step] = memo.get("plan") or memo.setdefault("plan", _build_plan(rule))
    return steps


def _build_plan(rule: s.Rule) -> list[Step]:
    binds = [line for line in rule.statements if isinstance(line, s.Bind)]
    if not binds:
        raise RuleError(rule.span, f"'{rule.name}' matches nothing; it needs a line such as 'y = Op(x)'")
    _check_roots(rule, binds)
    consumed_names = {name for line in binds for name in iter_bound_names(line.term)}
    anchors = [line for line in binds if not s.is_consumer_line(line)]
    if not anchors:
        raise RuleError(binds[0].span, "a list of consumers needs another line that matches one of them")
    terminal_lines = [line for line in anchors if not _get_target_names(line) & consumed_names] or anchors
    roots = {line.root.id for line in rule.replacements}
    anchor = ([line for line in terminal_lines if _get_target_names(line) & roots] or terminal_lines)[-1]

    steps, bound = [Step(anchor)], set(iter_bound_names(anchor))
    remaining = [line for line in rule.statements if isinstance(line, s.Bind | s.Declare) and line is not anchor]
    while remaining:
        step = _select_next_step(remaining, bound)
        steps.append(step)
        bound.update(iter_bound_names(step.line))
        remaining = [line for line in remaining if line is not step.line]
    return steps


def _select_next_step(remaining: list[s.Bind | s.Declare], bound: set[str]) -> Step:
    # Types are cheap and reject early; then lines whose node is known; searching comes last.
    ready = [line for line in remaining if _get_target_names(line) & bound]
    if ready:
        return Step(min(ready, key=lambda line: isinstance(line, s.Bind)))
    for line in sorted(remaining, key=s.is_consumer_line):
        if isinstance(line, s.Bind) and (shared := [name for name in _iter_operand_names(line.term) if name in bound]):
            return Step(line, shared[0])
    raise RuleError(remaining[0].span, "this line shares no value with the rest of the pattern")


def _iter_operand_names(term: s.Expr) -> Iterator[str]:
    yield from s.get_subject_names(term)
    match s.unwrap_term(term):
        case s.Op(args=operands) | s.Call(args=operands) | s.Alternatives(operands):
            for node in operands:
                yield from _iter_operand_names(node)
        case s.Repeat(call):
            yield from _iter_operand_names(call)
        case s.Comprehension(item, names):
            yield from (name for name in _iter_operand_names(item) if name not in names)


def _get_target_names(line: s.Bind | s.Declare) -> set[str]:
    if isinstance(line, s.Declare):
        return set(s.get_subject_names(line.typed))
    return {s.get_target_name(target).id for target in line.targets} - {"_"}


def has_constant_roots(rule: s.Rule) -> bool:
    """Whether `rule` replaces constants rather than the results of nodes. Raises `RuleError` if it replaces both."""
    constant_lines = (line for line in rule.statements if isinstance(line, s.Bind) and s.is_constant_line(line))
    constants = {name for line in constant_lines for name in _get_target_names(line)}
    is_constant = {line.root.id in constants for line in rule.replacements}
    if len(is_constant) > 1:
        raise RuleError(rule.replacements[-1].span, "a rule replaces either constants or the results of nodes")
    return True in is_constant


def _check_roots(rule: s.Rule, binds: list[s.Bind]) -> None:
    nodes = {name for line in binds for name in _get_target_names(line)}
    nodes |= {node.name.id for line in binds for node in s.walk_tree(line) if isinstance(node, s.Label)}
    replaced: set[str] = set()
    for root in (line.root for line in rule.replacements):
        if root.id not in nodes:
            message = f"only the result of a matched node can be replaced, and no line says '{root.id} = ...'"
            if any(s.Const(root) in s.walk_tree(line) for line in binds):
                message += f"; add the line 'const {root.id}' to replace the constant for all its consumers"
            raise RuleError(root.span, message + format_suggestion(root.id, nodes))
        if root.id in replaced:
            raise RuleError(root.span, f"'{root.id}' is replaced twice")
        replaced.add(root.id)
    has_constant_roots(rule)
