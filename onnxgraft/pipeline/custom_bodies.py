"""Makes a model with declared custom operators runnable for verification, by replacing them with their bodies."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import InternalOperators, canonicalize, finalize_model
from onnxgraft.equivalence.verification import Verification
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model
from onnxgraft.model.io.inline import inline_functions
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.temporary import open_as_binary_file, open_temporary_copy
from onnxgraft.ops.opsets import NEWEST_OPSET
from onnxgraft.runtimes import ORT_CPU, RunError, Worker, get_custom_op_libraries

_REFERENCE_TARGET = Target("reference", opset=NEWEST_OPSET, domains=("com.microsoft",))


class RunnableModel(NamedTuple):
    path: Path
    expanded_ops: frozenset[str] = frozenset()  # the custom operators that were replaced by their bodies
    bare_ops: frozenset[str] = frozenset()  # those that remain, and have no function

    @property
    def needs_kernels(self) -> bool:
        """Whether the file that this was opened from has custom operators without a function."""
        return bool(self.expanded_ops or self.bare_ops)


@contextmanager
def open_runnable(path: Path, operators: InternalOperators, trust_shapes: bool) -> Iterator[RunnableModel]:
    """Yield the model at `path`, or a copy with the bodies of the custom `operators` that it has no function for.

    If custom operator libraries are in use and ONNX Runtime loads the model, their kernels run instead of the bodies.
    """
    if not any(operator.is_custom for operator in operators.values()):
        yield RunnableModel(path)
        return
    model = read_model(path)
    inline_functions(model)
    bare_ops = _list_custom_ops(model, operators)
    has_bodies = any(operators[op].has_body for op in bare_ops)
    has_kernels = has_bodies and get_custom_op_libraries() and _can_load(path)
    if not has_bodies or has_kernels or not _expand_bodies(model, operators, trust_shapes):
        yield RunnableModel(path, bare_ops=bare_ops)
    else:
        remaining_ops = _list_custom_ops(model, operators)
        with open_temporary_copy(model) as copy:
            yield RunnableModel(copy, bare_ops - remaining_ops, remaining_ops)


def add_body_note(verification: Verification, *models: RunnableModel) -> Verification:
    """Add to the reason of `verification` which operators of `models` ran as their bodies, and not as kernels."""
    if not (ops := sorted({op for model in models for op in model.expanded_ops})):
        return verification
    note = f"{', '.join(ops)} ran as the declared body, not as a kernel"
    return replace(verification, reason="; ".join(filter(None, (verification.reason, note))))


def _list_custom_ops(model: Model, operators: InternalOperators) -> frozenset[str]:
    return frozenset(node.op for node in model.iter_nodes() if node.op in operators and operators[node.op].is_custom)


def _can_load(path: Path) -> bool:
    with Worker() as worker, open_as_binary_file(read_model(path)) as binary_path, suppress(RunError):
        worker.open(ORT_CPU, binary_path).close()
        return True
    return False


def _expand_bodies(model: Model, operators: InternalOperators, trust_shapes: bool) -> bool:
    """Edit `model`, and return false if a body needs an opset that its other nodes cannot have."""
    model.trusts_shapes = trust_shapes
    with suppress(InputError):
        context = canonicalize(model, _REFERENCE_TARGET, operators)
        context.inlines_custom_operators = True
        finalize_model(context)
        return True
    return False
