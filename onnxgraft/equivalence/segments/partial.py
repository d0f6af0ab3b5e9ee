"""Verify the part of two models that a runtime can run."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxgraft.equivalence.runner import ModelRunner
from onnxgraft.equivalence.segments.stubs import PartialModel, StubKind, stub_unsupported_segments
from onnxgraft.equivalence.segments.unsupported import find_unsupported_nodes, infer_types
from onnxgraft.equivalence.verification import Verification
from onnxgraft.errors import InputError
from onnxgraft.model.io.write import write_model


def verify_supported_part(
    original: ModelRunner, result: ModelRunner, unverified: Verification, verify: Callable[[Path, Path], Verification]
) -> Verification:
    """Call `verify` on copies of `original` and `result` without their unsupported nodes.

    `unverified` is the verdict on the whole models. It is returned if nothing can be compared. Otherwise the status is
    "failed", or "unverified" with a reason that says what was compared.
    """
    for kind in StubKind:
        partials = _read_partial_model(original), _read_partial_model(result)
        original_nodes = set(partials[0].model.graph.nodes)
        if not any(partial.unsupported_nodes for partial in partials):
            break
        removed_ops = stub_unsupported_segments(*partials, kind)
        graph = partials[0].model.graph
        if not graph.outputs:
            break
        with TemporaryDirectory(prefix="onnxgraft-", ignore_cleanup_errors=True) as directory:
            paths = Path(directory, "original.onnx"), Path(directory, "result.onnx")
            try:
                for partial, path in zip(partials, paths, strict=True):
                    write_model(partial.model, path)
            except InputError as error:
                return replace(unverified, reason=f"{unverified.reason}; cannot write a temporary copy: {error}")
            verification = verify(*paths)
        if verification.status == "failed":
            return replace(verification, reason=f"with {', '.join(removed_ops)} cut out, {verification.reason}")
        if verification.status == "verified":
            checked_count = len(original_nodes.intersection(graph.nodes))
            scope = " and all nodes downstream" if kind is StubKind.NONE else ""
            reason = (
                f"{checked_count} of the original's {len(original_nodes)} nodes were checked and agree; "
                f"not checked: {', '.join(removed_ops)}{scope}, because {unverified.reason}"
            )
            return replace(verification, status="unverified", reason=reason)
    return unverified


def _read_partial_model(runner: ModelRunner) -> PartialModel:
    model = runner.read_model()
    types = infer_types(model)
    return PartialModel(model, types, find_unsupported_nodes(model, types, runner.worker, runner.backend))
