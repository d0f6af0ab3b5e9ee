"""Disables the default capabilities that make rewriting or verification fail."""

from bisect import bisect_left
from collections.abc import Callable

from onnxgraft.catalogue.selection import EnabledCapability
from onnxgraft.engine import NonConvergenceError, find_invalid_subgraph_node
from onnxgraft.errors import NotEquivalentError
from onnxgraft.pipeline.job import InputModel
from onnxgraft.pipeline.rewriting import RewriteResult, rewrite, rewrite_with_autoconf
from onnxgraft.pipeline.selection import Selection

_MAX_LEFT_OUT_COUNT = 8


def rewrite_with_recovery(model: InputModel, selection: Selection, validate_input: bool = False) -> RewriteResult:
    """Call `rewrite_with_autoconf`, and retry without the defaults that cycle or make the result unloadable."""
    selection = selection.with_workarounds({})
    while True:
        try:
            result = rewrite_with_autoconf(model, selection, validate_input)
        except NonConvergenceError as error:
            # The user cannot fix a cycle among built-in capabilities, but must see one that their own are part of.
            cycling = [entry for entry in selection.enabled if entry.capability.flag in error.flags]
            default_flags = [entry.capability.flag for entry in cycling if entry.is_optional]
            if not default_flags or not all(entry.capability.is_builtin for entry in cycling):
                raise
            selection = selection.with_left_out(default_flags[-1:], str(error))
        else:
            default_flags = [entry.capability.flag for entry in result.effective if entry.is_optional]
            if not default_flags or not (node := find_invalid_subgraph_node(result.model)):
                return result
            reason = f"runtimes would infer that a {node.op} in a branch or loop cannot run, and reject the model"
            selection = selection.with_left_out(default_flags, reason)


def disable_failing_capability(
    model: InputModel, failed: RewriteResult, reason: str, is_failing: Callable[[RewriteResult], bool]
) -> Selection:
    """Return the selection of `failed` without the capability that makes `is_failing` true.

    `reason` describes the failure. Raise `NotEquivalentError` unless that capability is enabled only by default, or is
    a built-in workaround.
    """
    entry = _bisect_capabilities(model, failed, is_failing)
    is_workaround = entry and entry.capability.is_builtin and entry.capability.flag in failed.selection.workarounds
    if entry and (entry.is_optional or is_workaround) and len(failed.selection.left_out) < _MAX_LEFT_OUT_COUNT:
        return failed.selection.with_left_out([entry.capability.flag], reason)
    cause = f" The failing capability is '{entry.capability.flag}' ({entry.reason})." if entry else ""
    raise NotEquivalentError(f"{model.job.name}: the result is not equivalent, and was not written: {reason}.{cause}")


def _bisect_capabilities(
    model: InputModel, failed: RewriteResult, is_failing: Callable[[RewriteResult], bool]
) -> EnabledCapability | None:
    """Return the last capability of the shortest failing prefix of `failed.effective`, with built-in defaults first."""
    candidates = sorted(failed.effective, key=lambda entry: (not entry.capability.is_builtin, not entry.is_optional))

    def is_prefix_failing(length: int) -> bool:
        model.job.report_progress("bisecting the capabilities")
        return is_failing(rewrite(model, failed.selection.restrict_to(candidates[:length])))

    length = bisect_left(range(len(candidates)), True, key=is_prefix_failing)
    return candidates[length - 1] if length else None
