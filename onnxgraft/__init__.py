"""Rewrite ONNX graphs by rules that are data."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from onnxgraft.errors import GraftError, InputError, NotEquivalentError

if TYPE_CHECKING:
    from onnxgraft.api.analyze import analyze as analyze
    from onnxgraft.api.bench import bench as bench
    from onnxgraft.api.convert_rules import convert_rules as convert_rules
    from onnxgraft.api.edit import edit as edit
    from onnxgraft.api.explain import explain as explain
    from onnxgraft.api.find import find as find
    from onnxgraft.api.format_rules import format_rules as format_rules
    from onnxgraft.api.inspect import inspect as inspect
    from onnxgraft.api.new_pack import new_pack as new_pack
    from onnxgraft.api.optimize import optimize as optimize
    from onnxgraft.api.optimize_many import optimize_many as optimize_many
    from onnxgraft.api.probe import probe as probe
    from onnxgraft.api.rule_testing.fuzz_rules import fuzz_rules as fuzz_rules
    from onnxgraft.api.rule_testing.matching_graphs import matching_graphs as matching_graphs
    from onnxgraft.api.rule_testing.pytest_cases import pytest_cases as pytest_cases
    from onnxgraft.api.rule_testing.replay import replay as replay
    from onnxgraft.api.serve_lsp import serve_lsp as serve_lsp
    from onnxgraft.api.verify import verify as verify
    from onnxgraft.catalogue.loader import load_rules as load_rules
    from onnxgraft.lint.check import check_rules as check_rules
    from onnxgraft.pipeline.options import Options as Options
    from onnxgraft.pipeline.result import Result as Result

# onnxruntime reads this when it is imported, and would otherwise upload telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each name is imported when it is first used, so that `--help` and the child processes start at once.
_MODULE_BY_NAME = {
    "optimize": "api.optimize",
    "optimize_many": "api.optimize_many",
    "analyze": "api.analyze",
    "probe": "api.probe",
    "verify": "api.verify",
    "inspect": "api.inspect",
    "bench": "api.bench",
    "edit": "api.edit",
    "find": "api.find",
    "explain": "api.explain",
    "new_pack": "api.new_pack",
    "convert_rules": "api.convert_rules",
    "serve_lsp": "api.serve_lsp",
    "format_rules": "api.format_rules",
    "check_rules": "lint.check",
    "fuzz_rules": "api.rule_testing.fuzz_rules",
    "matching_graphs": "api.rule_testing.matching_graphs",
    "pytest_cases": "api.rule_testing.pytest_cases",
    "replay": "api.rule_testing.replay",
    "load_rules": "catalogue.loader",
    "Options": "pipeline.options",
    "Result": "pipeline.result",
}

__all__ = ["GraftError", "InputError", "NotEquivalentError"]
__all__ += _MODULE_BY_NAME

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'onnxgraft' has no attribute '{name}'")
        return getattr(import_module(f"onnxgraft.{_MODULE_BY_NAME[name]}"), name)
