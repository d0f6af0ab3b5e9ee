"""Matches and applies rules, without knowledge of any particular rule or device.

Other packages import this module, `diagnostics` and `semantics`; the other modules are internal.
"""

from onnxgraft.engine.compiler.compiled import Match
from onnxgraft.engine.compiler.index import get_root_operators
from onnxgraft.engine.compiler.rule_set import BoundRule, EnabledRule, RuleSet
from onnxgraft.engine.driver import Candidate, NonConvergenceError, Observer, Rewriter, RulePredicate, create_rewriter
from onnxgraft.engine.evaluation.context import Context, CustomForm, InternalOperators, StatisticReader
from onnxgraft.engine.evaluation.features import describe_unsupported_form, get_features
from onnxgraft.engine.matching import can_rewrite, iter_matches, plan_rewrite
from onnxgraft.engine.rewriting.builder import Builder, CustomNode, collect_new_nodes
from onnxgraft.engine.rewriting.canonicalization import (
    InvalidOperandsError,
    canonicalize,
    compute_result_opset,
    finalize_model,
    has_form_at_opset,
)
from onnxgraft.engine.rewriting.constant_subgraphs import count_bytes, find_constant_subgraph
from onnxgraft.engine.rewriting.costs import estimate_cost
from onnxgraft.engine.rewriting.editor import sort_with_subgraphs
from onnxgraft.engine.rewriting.invalid_subgraphs import find_invalid_subgraph_node
from onnxgraft.engine.rewriting.node_filter import NodeFilter, NodeGlob, SavedMasks
from onnxgraft.engine.rewriting.plan import RewritePlan, RewriteRejectedError
from onnxgraft.engine.rewriting.static_inputs import make_inputs_static, make_outputs_static
from onnxgraft.engine.timing import RuleTimer

__all__ = [
    "BoundRule",
    "Builder",
    "Candidate",
    "Context",
    "CustomForm",
    "CustomNode",
    "EnabledRule",
    "InternalOperators",
    "InvalidOperandsError",
    "Match",
    "NodeFilter",
    "NodeGlob",
    "NonConvergenceError",
    "Observer",
    "RewritePlan",
    "RewriteRejectedError",
    "Rewriter",
    "RulePredicate",
    "RuleSet",
    "RuleTimer",
    "SavedMasks",
    "StatisticReader",
    "can_rewrite",
    "canonicalize",
    "collect_new_nodes",
    "compute_result_opset",
    "count_bytes",
    "create_rewriter",
    "describe_unsupported_form",
    "estimate_cost",
    "finalize_model",
    "find_constant_subgraph",
    "find_invalid_subgraph_node",
    "get_features",
    "get_root_operators",
    "has_form_at_opset",
    "iter_matches",
    "make_inputs_static",
    "make_outputs_static",
    "plan_rewrite",
    "sort_with_subgraphs",
]
