"""Run a model file, or an edited copy of it, in the worker process with seeded random operators."""

import ctypes
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from onnxgraft.equivalence.adapter import adapt_interface
from onnxgraft.equivalence.randomness import assign_seeds, find_random_nodes, tabulate_random_nodes
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model, Node
from onnxgraft.model.io.inline import inline_functions
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.text import TEXT_SUFFIXES
from onnxgraft.model.io.write import write_model
from onnxgraft.runtimes import Backend, Feeds, OutOfMemoryError, RunError, RuntimeInfo, Worker

_M_PERTURB = -6  # the glibc mallopt parameter that fills allocated memory

ModelEdit = Callable[[Model], None]


class TemporaryCopyError(OutOfMemoryError):
    """A temporary copy of the model cannot be written: a resource failure, not a defect of the model."""


class ModelRunner:
    """Runs the model at `path`. Its random nodes get the seeds of their counterparts in `original`.

    It runs behind the adapter for its own interface changes, those of `original`, and `interface_changes`.
    """

    def __init__(
        self,
        path: Path,
        worker: Worker,
        backend: Backend,
        original: ModelRunner | None = None,
        interface_changes: Sequence[str] = (),
    ) -> None:
        self.path, self.worker, self.backend = path, worker, backend
        self.interface_changes: Sequence[str] = original.interface_changes if original else interface_changes
        self._is_adapted = False
        self._counterparts: list[Node] | None = find_random_nodes(original.model) if original else None
        self.model: Model = self.read_model()  # read-only; edits apply to fresh copies

    def read_model(self) -> Model:
        """Return a fresh copy of the model, with functions inlined and random nodes seeded."""
        model = read_model(self.path)
        inline_functions(model)
        self.interface_changes = [*dict.fromkeys((*self.interface_changes, *model.interface_changes))]
        self._is_adapted = adapt_interface(model, self.interface_changes)
        assign_seeds(find_random_nodes(model), self._counterparts or [])
        return model

    @contextmanager
    def load(
        self, *edits: ModelEdit, final_edit: ModelEdit | None = None, optimize: bool = False
    ) -> Iterator[RunnerSession]:
        """Open a session after `edits`. Random nodes that `final_edit` adds draw new numbers in each run."""
        edits = (*edits, tabulate_random_nodes) if find_random_nodes(self.model) else edits
        model = self.read_model() if edits or final_edit else self.model
        for edit in edits:
            edit(model)
        reload = bool(find_random_nodes(model))
        if final_edit:
            final_edit(model)
        with ExitStack() as stack:
            session = None
            if not (edits or final_edit or self._is_adapted or self.path.suffix.lower() in TEXT_SUFFIXES):
                try:
                    session = RunnerSession(self.worker, self.backend, self.path, reload, optimize)
                except RunError as error:  # a runtime may reject symbolic links to external data
                    if type(error) is not RunError or not any(
                        p.is_symlink() for p in (self.path, *model.weights_files)
                    ):
                        raise
            session = session or RunnerSession(
                self.worker, self.backend, _write_temporary_copy(model, stack), reload, optimize
            )
            stack.callback(session.close)
            yield session


class RunnerSession:
    """A session. With `reload` it is reopened for each run, which resets its random number generators."""

    def __init__(self, worker: Worker, backend: Backend, path: Path, reload: bool, optimize: bool) -> None:
        self._open = partial(worker.open, backend, path, optimize)
        self._worker, self._session = worker, self._open()
        self._reload, self._needs_reload = reload, False
        self.info: RuntimeInfo = self._session.info

    def run(self, feeds: Feeds) -> list[Any]:
        if self._needs_reload:
            self.close()
            self._session = self._open()
        self._needs_reload = self._reload
        return self._session.run(feeds)

    def check_feeds(self, feeds: Feeds) -> None:
        """If the next run needs a reload, first raise the RunError for `feeds` that would waste it."""
        if self._needs_reload:
            self._session.run(feeds)

    def run_with_filled_memory(self, feeds: Feeds, fill_byte: int) -> list[Any]:
        """Run on `feeds` with new allocations filled from `fill_byte`, where the C library supports that."""
        self._worker.call(_set_malloc_fill, fill_byte)
        try:
            return self.run(feeds)
        finally:
            self._worker.call(_set_malloc_fill, 0)

    def close(self) -> None:
        self._session.close()


def _set_malloc_fill(fill_byte: int) -> None:
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_PERTURB, fill_byte)


def _write_temporary_copy(model: Model, stack: ExitStack) -> Path:
    try:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxgraft-", ignore_cleanup_errors=True))
        write_model(model, path := Path(directory, "model.onnx"))
    except (InputError, OSError) as error:
        raise TemporaryCopyError(f"cannot write a temporary copy: {error}") from None
    return path
