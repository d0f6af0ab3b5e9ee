"""Runs a model and its rewritten form on the same inputs, and compares their results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

import numpy as np
import onnx

from onnxgraft.equivalence.compare import is_vacuous
from onnxgraft.errors import GraftError
from onnxgraft.fuzzer.counterexample import Counterexample
from onnxgraft.fuzzer.generation import tensors
from onnxgraft.fuzzer.generation.model_builder import GeneratedModel, InputSpec, get_symbolic_dims
from onnxgraft.fuzzer.oracle.empty_tensors import list_empty_tensors
from onnxgraft.fuzzer.oracle.exclusions import are_nondeterministic, is_input_cast_collision, is_well_defined
from onnxgraft.fuzzer.oracle.input_shapes import Shapes, bind_dims, iter_shape_variants
from onnxgraft.fuzzer.oracle.numerics import NumericsChecker
from onnxgraft.fuzzer.oracle.tracing import SessionFactory, TracingSession, Values, unwrap_subgraph
from onnxgraft.fuzzer.rule_runner import RewriteAttempt, RuleRunner
from onnxgraft.model.dims import Sym, get_bounds, substitute_symbols
from onnxgraft.model.graph import Model
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.tensor import NUMPY_TYPES
from onnxgraft.runtimes import RunError, UnsupportedError

_DATA_STYLES = {
    "exact": ("normal", "halves", "extreme", "large", "small"),
    "rounding": ("normal", "halves", "positive", "large", "small", "tiny", "mask"),
    "lossy": ("normal", "halves", "positive"),
}
_INTEGER_DATA_STYLES = ("wide", "integer limits")  # integers are exact in every class; floats get normal data
_L2_DATA_STYLES = ("large", "small", "rows", "zeros")  # a bound relative to the norm holds at any scale

Runs = list[tuple[Values, Values]]  # feeds, each with all values of the original on them


@dataclass
class Verdict:
    is_checked: bool = False  # false if the original does not run, or has no result to compare
    counterexample: Counterexample | None = None
    skip_reason: str = ""
    empty_tensors: tuple[str, ...] = ()  # of the counterexample; one without any is preferred


class Oracle:
    """With `optimizing_factory`, whose sessions optimise the graph, the rewritten model is also checked in those."""

    def __init__(
        self, runner: RuleRunner, session_factory: SessionFactory, optimizing_factory: SessionFactory | None = None
    ) -> None:
        self.runner, self.session_factory, self._optimizing_factory = runner, session_factory, optimizing_factory
        self.capability = runner.tested_rule.capability

    def check(self, example: GeneratedModel, attempt: RewriteAttempt, data_seed: int) -> Verdict:
        """Compare `example` with its rewritten form in `attempt`, on inputs that are generated from `data_seed`."""
        before = self.runner.expand_internal_operators(example)
        unwrapped, unexpanded = (
            unwrap_subgraph(model) if example.wrapper else model for model in (before, example.model)
        )
        op_types = {node.op_type for model in (unwrapped, unexpanded) for node in model.graph.node}
        try:
            original = TracingSession(unwrapped, self.session_factory)
        except RunError as error:
            return Verdict(skip_reason=str(error))
        runs = Runs()
        calibration_feeds = [example.feeds] if self.runner.tested_rule.reads_statistics else []
        for feeds in chain(calibration_feeds, self._generate_feeds(example.inputs, data_seed, op_types)):
            try:
                runs.append((feeds, original.run(feeds)))
            except RunError as error:
                if not runs:
                    return Verdict(skip_reason=str(error))
        empty_verdict = None
        for failure in self._iter_failures(example, unwrapped, attempt, runs):
            if is_input_cast_collision(failure.problem, before.graph, failure.feeds):
                continue
            traced = next(traced for feeds, traced in runs if feeds is failure.feeds)
            empty_tensors = tuple(list_empty_tensors(unwrapped.graph, failure.feeds, traced))
            if empty_tensors and empty_verdict:
                continue
            is_defined = is_well_defined(before, unwrapped, failure.feeds, traced, self.session_factory)
            if is_defined and not are_nondeterministic([before, failure.after], failure.feeds, self.session_factory):
                if not empty_tensors:
                    return Verdict(True, failure)
                empty_verdict = Verdict(True, failure, empty_tensors=empty_tensors)
            elif failure.feeds is runs[0][0]:
                return Verdict(skip_reason="the graph is not valid ONNX, or its results are random")
        return empty_verdict or Verdict(
            not all(is_vacuous([traced[name] for name in original.outputs]) for _, traced in runs)
        )

    def _generate_feeds(self, inputs: list[InputSpec], seed: int, op_types: set[str]) -> Iterator[Values]:
        """Yield each data style at the shapes of `inputs`, then normal data at other shapes."""
        random, free_inputs = np.random.default_rng(seed), [spec for spec in inputs if spec.is_free]
        styles = _DATA_STYLES[self.capability.numerics] if free_inputs else ("normal",)
        if free_inputs and self.capability.bound and self.capability.bound.l2:
            styles += _L2_DATA_STYLES
        has_integers = any(spec.array.dtype.kind in "iu" for spec in free_inputs)
        styles += _INTEGER_DATA_STYLES * has_integers
        is_applicable = {
            "mask": any(spec.may_be_mask for spec in inputs),
            "tiny": any(spec.array.dtype == np.float16 for spec in inputs),
        }

        def generate_feeds(style: str, shapes: Shapes) -> Values:
            feeds = {spec.name: spec.array for spec in inputs}
            for spec in free_inputs:
                input_style = "normal" if style == "mask" and not spec.may_be_mask else style
                feeds[spec.name] = tensors.generate_array(
                    random, spec.array.dtype, shapes[spec.name], input_style, spec.domain
                )
            return feeds

        base_shapes = bind_dims(inputs, get_symbolic_dims(inputs))
        yield from (generate_feeds(style, base_shapes) for style in styles if is_applicable.get(style, True))
        yield from (generate_feeds("normal", shapes) for shapes in iter_shape_variants(inputs, random))
        if self.capability.numerics == "rounding" and op_types >= {"Softmax", "Where"}:
            for spec in (spec for spec in free_inputs if spec.array.dtype.kind == "f" and spec.array.size):
                feeds = generate_feeds("normal", base_shapes)  # with one value that the Where may mask
                feeds[spec.name].flat[-1] = random.choice([np.nan, np.inf, np.finfo(spec.array.dtype).max])
                yield feeds

    def _iter_failures(
        self, example: GeneratedModel, before: onnx.ModelProto, attempt: RewriteAttempt, runs: Runs
    ) -> Iterator[Counterexample]:
        """Yield a counterexample for each of `runs` on which the rewritten model fails or differs from `before`."""
        assert attempt.rewriter and attempt.rewritten
        after, names = None, [info.name for info in before.graph.output]
        try:
            attempt.rewriter.finish()
            after = to_proto(attempt.rewritten)
            session = TracingSession(after, self.session_factory)
        except GraftError as error:
            yield Counterexample(_describe_error(error), example, runs[0][0], after)
            return
        calibration = runs[0] if self.runner.tested_rule.reads_statistics else None
        checker, checked_shapes = NumericsChecker(self.capability, before, after, self.session_factory, calibration), []
        for feeds, traced in runs:
            failure = Counterexample("", example, feeds, after, {name: traced[name] for name in names})
            try:
                values = session.run(feeds)
            except RunError as error:
                yield replace(failure, problem=_describe_error(error))
                continue
            actual = {name: values[name][-1, ...] if example.wrapper == "Loop" else values[name] for name in names}
            violations = ((name, checker.find_violation(name, actual[name], feeds, traced)) for name in names)
            problem = next((f"'{name}' {violation}" for name, violation in violations if violation), "")
            if not problem and (shapes := [array.shape for array in feeds.values()]) not in checked_shapes:
                checked_shapes.append(shapes)
                problem = _find_inference_error(attempt.rewritten, feeds | values)
            if problem:
                yield replace(failure, problem=problem, actual=actual)
        if self._optimizing_factory and not example.wrapper:
            check_before, check_after = (
                _make_output_check(model, self._optimizing_factory, checker) for model in (before, after)
            )
            for feeds, traced in runs:
                if (problem := check_after(feeds, traced)) and not check_before(feeds, traced):
                    yield Counterexample(f"with the runtime's graph optimisations, {problem}", example, feeds, after)


def _make_output_check(
    model: onnx.ModelProto, session_factory: SessionFactory, checker: NumericsChecker
) -> Callable[[Values, Values], str]:
    """Return a function that runs `model` on its feeds and describes a difference from the original's traced values.

    It fetches only the outputs, since tracing would prevent the runtime's fusions.
    """
    get_session = cache(lambda: session_factory(model.SerializeToString()))

    def check_outputs(feeds: Values, traced: Values) -> str:
        try:
            outputs = zip(model.graph.output, get_session().run(feeds), strict=True)
        except RunError as error:
            return _describe_error(error)
        violations = ((info.name, checker.find_violation(info.name, array, feeds, traced)) for info, array in outputs)
        return next((f"'{name}' {violation}" for name, violation in violations if violation), "")

    return check_outputs


def _describe_error(error: GraftError) -> str:
    if not isinstance(error, RunError):
        return f"the result cannot be written: {error}"
    symptom = "has no kernel" if isinstance(error, UnsupportedError) else "fails"
    return f"the original runs, but the result {symptom}: {error}"


def _find_inference_error(model: Model, values: Values) -> str:
    """Describe the first input or node output of `model` whose inferred type differs from its array in `values`."""
    dims: dict[str, int] = {}
    for value in model.graph.inputs:
        for dim, actual in zip(value.shape or (), np.shape(values.get(value.name or "", 0)), strict=False):
            if isinstance(dim, Sym) and dim.atom:
                dims.setdefault(dim.atom.name, actual)
                if actual < get_bounds(dim)[0]:
                    return f"the dimension {dim} of '{value.name}' was inferred to exceed {actual}"
    for value in (*model.graph.inputs, *(value for node in model.graph.nodes for value in node.outputs)):
        array = values.get(value.name) if value.name else None
        if not isinstance(array, np.ndarray) or value.shape is None:
            continue
        shape = [substitute_symbols(dim, dims) for dim in value.shape]
        is_equal = len(shape) == array.ndim and all(a in (None, b) for a, b in zip(shape, array.shape, strict=True))
        if not is_equal or (value.dtype and NUMPY_TYPES[value.dtype] != array.dtype):
            return f"'{value.name}' was inferred as {list(value.shape)}, but is {array.dtype}{list(array.shape)}"
    return ""
