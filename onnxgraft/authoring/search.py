"""Searches a model for a pattern."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from onnxgraft.authoring.graph_access import rewrite_until
from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.source import Source, Span
from onnxgraft.engine import BoundRule, Context, Match, iter_matches
from onnxgraft.engine.diagnostics import (
    Miss,
    collect_type_variables,
    extract_model,
    find_nearest_misses,
    format_binding,
    format_node,
    format_op,
)
from onnxgraft.errors import InputError
from onnxgraft.model.dtypes import DTYPE_NAMES
from onnxgraft.model.graph import Node, Value
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.write import write_model
from onnxgraft.paths import StrPath
from onnxgraft.pipeline.job import InputModel, Job
from onnxgraft.recursion import allow_deep_recursion

_STATEMENT = re.compile(r"(\s*#.*\n)*[\w\s,*]+[=:]")
_OPERATOR = re.compile(r"([a-z]\w*\.)*[A-Z]\w*")
_RULE_NAME = re.compile(r"[\w-]+(/[\w-]+)?")


class PatternMatch:
    """One match of a pattern, with its root `node` and its `bindings` as text."""

    def __init__(self, match: Match, context: Context) -> None:
        self._match = match
        self._context = context
        self.node = format_node(match.nodes[0]) if match.nodes else ""
        type_names = collect_type_variables(match.rule)
        self.bindings = {
            name: format_binding(bound_value, name in type_names) for name, bound_value in match.bindings.items()
        }

    @cached_property
    @allow_deep_recursion()
    def model(self) -> onnx.ModelProto:
        """The matched nodes as a model of their own."""
        return to_proto(extract_model(self._context, self._match.nodes))

    @allow_deep_recursion()
    def save(self, path: StrPath) -> None:
        source = self._context.model.source
        if source and Path(path).exists() and source.exists() and source.samefile(path):
            raise InputError(f"{path}: this is the model being searched; save the match under another name")
        write_model(extract_model(self._context, self._match.nodes), path)

    def to_json(self) -> dict[str, Any]:
        bindings = {
            name: _describe_binding(bound_value, self.bindings[name])
            for name, bound_value in self._match.bindings.items()
        }
        return {"node": self.node, "nodes": [_describe_node(node) for node in self._match.nodes], "bindings": bindings}

    def __repr__(self) -> str:
        return f"PatternMatch({self.node})"


class Matches(list[PatternMatch]):
    """The matches in graph order. If there are none, `misses` has the nearest ones."""

    def __init__(self, matches: Iterable[PatternMatch]) -> None:
        super().__init__(matches)
        self.misses: list[Miss] = []


def find_matches(job: Job, pattern: str, after: str | None) -> Matches:
    """Search the model of `job` for `pattern`, after the rules of the phase `after` unless that is None."""
    rule, parameters = parse_query(job.catalogue, pattern)
    input_model = InputModel(job)
    context = rewrite_until(input_model, input_model.copy(), after)
    rule_matches = iter_matches(context, BoundRule(rule, parameters), strict=True)
    matches = Matches(PatternMatch(match, context) for match in rule_matches if match.nodes)
    if not matches:
        matches.misses = find_nearest_misses(context, rule, parameters)
    return matches


def parse_query(catalogue: Catalogue, pattern: str) -> tuple[s.Rule, Mapping[str, Any]]:
    """Return `pattern` as a checked rule without replacements, and the parameter values that it reads."""
    from onnxgraft.catalogue.modules import QueryNamespace
    from onnxgraft.dsl.checker import Checker
    from onnxgraft.dsl.parser import parse_statements

    if _OPERATOR.fullmatch(pattern.strip()):
        pattern = f"*outputs = {pattern.strip()}(*inputs, **attributes)"
    elif _RULE_NAME.fullmatch(pattern.strip()):
        try:
            capability, rule = catalogue.get_rule(pattern.strip())
        except InputError:
            for op in (op for op in OPERATORS.list_names("") if op.lower() == pattern.strip().lower()):
                raise InputError(f"unknown rule '{pattern.strip()}'; did you mean the operator '{op}'?") from None
            raise
        return s.Rule(rule.name, rule.statements, span=rule.span), capability.defaults
    prefix = "" if _STATEMENT.match(pattern) else "_ = "
    source = Source("<pattern>", prefix + pattern, pattern, [0] * len(prefix) + list(range(len(pattern) + 1)))
    rule = s.Rule("the pattern", parse_statements(source), span=Span(source, 0, len(source.text)))
    return Checker(OPERATORS, (), QueryNamespace(catalogue)).check_rule(rule), {}


def _describe_node(node: Node) -> dict[str, Any]:
    name = node.proto.name if node.proto else ""
    return {"op": format_op(node.op), "name": str(name), "outputs": [value.name for value in node.outputs]}


def _describe_binding(bound_value: Any, text: str) -> dict[str, Any]:
    if type(bound_value) is not Value:
        return {"text": text}
    shape = (
        None if bound_value.shape is None else [dim if isinstance(dim, int) else str(dim) for dim in bound_value.shape]
    )
    fields = {"name": bound_value.name, "dtype": DTYPE_NAMES.get(bound_value.dtype), "shape": shape}
    return {"text": text, **fields, "constant": bound_value.const is not None}
