"""The resolved arguments of one call, and the model that they name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnx import TensorProto

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.loader import load_rules
from onnxgraft.catalogue.selection import EnabledCapability, resolve_parameters
from onnxgraft.catalogue.targets import Target
from onnxgraft.dsl.source import RuleError
from onnxgraft.engine import (
    Context,
    NodeFilter,
    NodeGlob,
    NonConvergenceError,
    Observer,
    Rewriter,
    RuleSet,
    RuleTimer,
    SavedMasks,
    canonicalize,
    create_rewriter,
    make_inputs_static,
)
from onnxgraft.errors import InputError
from onnxgraft.model.graph import Model
from onnxgraft.model.io.read import ModelSource, get_source_name, read_model
from onnxgraft.model.protos import pause_gc
from onnxgraft.paths import StrPath
from onnxgraft.pipeline.config import describe_rule_changes, merge_config
from onnxgraft.pipeline.magnitudes import Magnitudes
from onnxgraft.pipeline.node_globs import parse_node_globs
from onnxgraft.pipeline.options import Options
from onnxgraft.pipeline.selection import Selection
from onnxgraft.precision.plan import PrecisionPlan
from onnxgraft.probing.auto_target import find_target
from onnxgraft.recursion import wrap_host_callback

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Job:
    """What stays the same however often the model is rewritten. Build it with `create_job`."""

    source: ModelSource
    options: Options  # merged with their config file
    catalogue: Catalogue
    target: Target
    replayed: Mapping[str, str] | None  # the capabilities of the config file, with their reasons
    rule_set: RuleSet
    progress: Progress | None
    make_observer: Callable[[], Observer] | None = None  # called once for each rewrite of the model
    replayed_plan: PrecisionPlan | None = None  # from the config file
    replayed_magnitudes: Mapping[str, float] | None = None  # from the config file
    display_name: str | None = None  # if `source` is a temporary copy
    unedited_model: Model | None = None  # if `source` is an edited copy; the writer protects its files
    node_globs: Sequence[NodeGlob] = ()
    saved_masks: SavedMasks | None = None  # if `source` is the result of an earlier step
    warnings: Sequence[str] = ()  # about the config file

    @property
    def name(self) -> str:
        """The name of the model in messages."""
        return self.display_name or get_source_name(self.source)

    def report_progress(self, step: str) -> None:
        wrap_host_callback(self.progress)(step)

    def select_capabilities(self) -> Selection:
        """Return the initial selection, from the options, the config and the target's defaults."""
        return Selection(self.catalogue, self.target, self.options, self.replayed)

    def create_rewriter(
        self, model: Model, enabled: Sequence[EnabledCapability], observer: Observer | None = None
    ) -> Rewriter:
        with prefix_errors(self.name):
            return create_rewriter(
                model,
                enabled,
                self.target,
                self.rule_set,
                opset=self.options.opset,
                observer=observer,
                node_filter=NodeFilter(model, self.node_globs, self.saved_masks) if self.node_globs else None,
                timer=RuleTimer() if self.options.time_rules else None,
            )

    def canonicalize(self, model: Model) -> Context:
        """Convert `model` in place to the engine's canonical form, without running any rule or pass."""
        with prefix_errors(self.name):
            return canonicalize(model, self.target, self.rule_set.internal_operators, self.options.opset)


def create_job(source: ModelSource, user_options: Options, progress: Progress | None = None) -> Job:
    """Load the config, the packs and the target that `user_options` names. `source` is not read yet."""
    options, replayed, plan, magnitudes, rule_hashes = merge_config(user_options)
    catalogue = options.rules if isinstance(options.rules, Catalogue) else load_rules(*options.rules)
    with prefix_errors(None if user_options.target else options.config):
        target = find_target(catalogue, options.target or "portable")
    with prefix_errors(options.config):
        resolve_parameters(catalogue, {key: value for key, value in options.set.items() if key not in user_options.set})
    if unknown_flags := sorted({*(replayed or ()), *(plan.flags if plan else ())} - catalogue.capabilities.keys()):
        raise InputError(f"{options.config}: unknown capability '{unknown_flags[0]}'; is one of its packs missing?")
    rule_set = RuleSet(catalogue.operators)
    has_user_names = user_options.disable or user_options.include_nodes or user_options.exclude_nodes
    with prefix_errors(None if has_user_names else options.config):
        node_globs = parse_node_globs(options, catalogue)
        for name in options.disabled_rules:
            catalogue.get_rule(name)
    return Job(
        source,
        options,
        catalogue,
        target,
        replayed,
        rule_set,
        progress,
        replayed_plan=plan,
        replayed_magnitudes=magnitudes,
        node_globs=node_globs,
        warnings=[f"{options.config}: {change}" for change in describe_rule_changes(rule_hashes, catalogue)],
    )


class InputModel:
    """The model of `job`, with the dimensions of its options made static. The engine rewrites copies of it."""

    def __init__(self, job: Job, magnitudes: Magnitudes | None = None) -> None:
        self.job, self.magnitudes = job, magnitudes or Magnitudes(self._measure_magnitudes)
        self._static_dims: dict[str, int] | None = None
        self._unused_copies: list[Model] = []

    @property
    def static_dims(self) -> dict[str, int]:
        """The value of each symbolic dimension that the options make static. The first use may read the model."""
        if self._static_dims is None:
            self._unused_copies.append(self._read())
        return self._static_dims or {}

    def copy(self) -> Model:
        """Return a graph that nothing else refers to. It is read from the source, without loading weights."""
        return self._unused_copies.pop() if self._unused_copies else self._read()

    def _measure_magnitudes(self) -> Mapping[str, float]:
        """Only a float16 target needs them. Without `verify`, the model is run only on the user's `inputs`."""
        job, options = self.job, self.job.options
        if job.replayed_magnitudes is not None:
            return job.replayed_magnitudes
        if job.target.precision != "float16" or not (options.verify or options.inputs is not None):
            return {}
        from onnxgraft.model.io.inline import inline_functions
        from onnxgraft.model.io.temporary import open_as_file
        from onnxgraft.precision.measurement.magnitudes import measure_magnitudes

        inline_functions(model := self.copy())
        job.canonicalize(model)
        values = (*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs))
        names = {value.name for value in values if value.name and value.dtype == TensorProto.FLOAT}
        job.report_progress("measuring value ranges")
        with open_as_file(job.source) as path:
            return measure_magnitudes(path, names, {**options.verify_dims, **self.static_dims}, options.list_batches())

    def _read(self) -> Model:
        job = self.job
        job.report_progress("reading")
        with pause_gc():
            model = read_model(job.source)
        model.trusts_shapes, model.weights_name = job.options.trust_shapes, job.options.weights_file
        if job.unedited_model:
            model.source, model.weights_files = job.unedited_model.source, job.unedited_model.weights_files
        with prefix_errors(job.name):
            self._static_dims = make_inputs_static(model, job.options.dims, job.options.shapes)
        return model


@contextmanager
def prefix_errors(file: StrPath | None) -> Iterator[None]:
    """Prefix `file` to the message of an `InputError` that names no file."""
    try:
        yield
    except InputError as error:
        if file and not isinstance(error, RuleError | NonConvergenceError) and not str(error).startswith(str(file)):
            error.args = (f"{file}: {error}",)
        raise
