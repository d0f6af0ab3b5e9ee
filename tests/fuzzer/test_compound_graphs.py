"""Fuzzes the default catalogue on random graphs in which many rules interact."""

from collections import Counter
from functools import partial
from random import Random

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import onnxgraft
from onnxgraft.authoring.search import parse_query
from onnxgraft.catalogue.catalogue import Capability
from onnxgraft.catalogue.selection import select_capabilities
from onnxgraft.engine import RuleSet, create_rewriter
from onnxgraft.fuzzer.generation.choices import make_random_sampler
from onnxgraft.fuzzer.generation.model_builder import GeneratedModel, InputSpec
from onnxgraft.fuzzer.generation.settings import RuleSettings
from onnxgraft.fuzzer.oracle.differential import Oracle
from onnxgraft.fuzzer.rule_runner import RewriteAttempt
from onnxgraft.fuzzer.rule_under_test import RUNTIME_TARGET, RuleUnderTest
from onnxgraft.fuzzer.search_space import ModelSpec, SearchSpace
from onnxgraft.model.io.decode import decode_model
from onnxgraft.runtimes import ORT_CPU, Worker
from tests.support import parse_graph

EXAMPLE_COUNT = 60

# `{x}` is the latest value, `{z}` any earlier one, and `{n}` makes names distinct.
OPERATIONS = [
    "Transpose({x}, perm=_)",
    "Reshape({x}, _)",
    "(Unsqueeze | Squeeze | Expand | Tile)({x}, _)",
    "Flatten({x}, axis=_)",
    "Slice({x}, _, _, _, _)",
    "Gather({x}, const i{n}, axis=_)",
    "Concat({x}, _, axis=_)",
    "Pad({x}, _)",
    "(Add | Sub | Mul | Div)({x}, const c{n}: scalar)",
    "(Add | Mul)({x}, const c{n})",
    "(Add | Sub | Mul | Max)({x}, {z})",
    "(Relu | Neg | Abs | Sigmoid | Tanh | Identity)({x})",
    "Mul({x}, Sigmoid({x}))",
    "Clip({x}, _, _)",
    "Where(Less({x}, _), {x}, _)",
    "Cast({x}, to=_)",
    "(ReduceSum | ReduceMean | ReduceMax)({x}, _, keepdims=_)",
    "Softmax({x}, axis=_)",
    "Add(MatMul({x}, const w{n}), const b{n})",
    "Conv({x}, const w{n}, const b{n}, **_)",
    "BatchNormalization({x}, const g{n}, const b{n}, const m{n}, const v{n})",
    "LayerNormalization({x}, const g{n}, const b{n})",
    "Div(d{n} @ Sub({x}, ReduceMean({x}, [-1])), Sqrt(Add(ReduceMean(Pow(d{n}, 2), [-1]), 0.001)))",
    "MatMul(Softmax(Mul(MatMul({x}, _), 0.5), axis=-1), _)",
    "Div(Mul({x}, 0.1), 0.3)",
    "Reciprocal(Add(Exp(Neg({x})), 1))",
]
CONSUMERS = ["(Ceil | Floor | Round | Sign | IsNaN | Log)({x})", "Equal({x}, {z})", "Cast({x}, to=int32)"]
pattern_steps = strategies.builds(
    lambda operations, consumers, indices: list(zip(operations + consumers, indices, strict=False)),
    strategies.lists(strategies.sampled_from(OPERATIONS), min_size=3, max_size=7),
    strategies.lists(strategies.sampled_from(CONSUMERS), max_size=1),
    strategies.permutations(range(8)),
)

# Operations on a float matrix `{x}` and an earlier one `{z}`, which the pattern generator seldom connects to the
# dimensions of the inputs.
SHAPE_OPERATIONS = [
    "{y}s = Shape<end=1>({z})  {y}t = Concat<axis=0>({y}s, wildcard)  {y} = Reshape({x}, {y}t)",
    "{y}s = Shape<start=1>({z})  {y}t = Concat<axis=0>(wildcard, {y}s)  {y} = Reshape({x}, {y}t)",
    "{y}s = Shape({z})  {y} = Reshape({x}, {y}s)",
    "{y}s = Shape({z})  {y}f = Reshape({x}, wildcard)  {y} = Reshape<allowzero=1>({y}f, {y}s)",
    "{y}s = Shape({z})  {y} = Expand({x}, {y}s)",
    "{y}s = Shape({x})  {y}c = ConstantOfShape({y}s)  {y} = Add({z}, {y}c)",
    "{y}s = Shape<end=1>({z})  {y} = Slice({x}, zero, {y}s)",
    "{y}s = Shape<end=1>({z})  {y} = Slice({x}, {y}s, end)",
    "{y} = Concat<axis=0>({x}, {z})",
    "{y} = Concat<axis=1>({z}, {x})",
    "{y}e = Slice({z}, zero, zero)  {y} = Concat<axis=0>({y}e, {x})",
    "{y} = Transpose({x})",
    "{y} = Sub({x}, {z})",
    "{y}t = Transpose({z})  {y} = MatMul({x}, {y}t)",
    "{y} = ReduceSum({x}, zero)",
    "{y}d = Div({x}, three)  {y}m = Mul({y}d, seven)  {y} = Ceil({y}m)",
]
SHAPE_HEADER = """(float[N,M] t0, float[N,M] t1, float[N,N] t2) => (float[?,?] y)
    <int64[1] wildcard = {-1}, int64[1] zero = {0}, int64[1] end = {1000}, float three = {3}, float seven = {7}>"""
shape_steps = strategies.lists(
    strategies.tuples(strategies.sampled_from(SHAPE_OPERATIONS), strategies.integers(0, 7)), min_size=2, max_size=4
)


def format_steps(steps, input_count, prefix=""):
    """Return one line for each of `steps`. The inputs are t0 to t(`input_count` - 1), and the results follow them."""
    return "\n".join(
        (prefix + template).format(x=f"t{n - 1}", y=f"t{n}", z=f"t{index % n}", n=n)
        for n, (template, index) in enumerate(steps, input_count)
    )


class CatalogueChecker:
    """Rewrites models with the default rules for `target_name`, and records the rules that were checked."""

    def __init__(self, target_name, worker):
        self.catalogue = onnxgraft.load_rules()
        self.target, self.worker = self.catalogue.get_target(target_name), worker
        self.enabled, self.fired, self.checked_count = select_capabilities(self.catalogue, self.target), Counter(), 0

    def create_search_space(self, pattern):
        capability = Capability("compound", "", rules=(parse_query(self.catalogue, pattern)[0],))
        return SearchSpace(RuleUnderTest(capability, self.catalogue.get_target(RUNTIME_TARGET)))

    def check_model(self, example, runner):
        """Assert that rewriting `example` preserves its results. Return whether it had any to compare."""
        factories = (partial(self.worker.open, ORT_CPU, optimize=optimize, threads=1) for optimize in (False, True))
        model = decode_model(example.model)
        rewriter = create_rewriter(model, self.enabled, self.target, RuleSet(self.catalogue.operators))
        rewriter.run()
        verdict = Oracle(runner, *factories).check(example, RewriteAttempt(model, rewriter=rewriter), 0)
        failure = verdict.counterexample
        assert not failure, f"{failure.problem}\nafter {dict(rewriter.fired)}\n{failure}"
        if verdict.is_checked:
            self.fired.update(rewriter.fired)
            self.checked_count += 1
        return verdict.is_checked


@pytest.fixture(params=["portable", "ort-cpu"])
def checker(request):
    with Worker() as worker:  # an unusual graph can crash the runtime
        yield CatalogueChecker(request.param, worker)


def run_examples(strategy, check):
    settings = hypothesis.settings(
        max_examples=EXAMPLE_COUNT,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(0)(settings(hypothesis.given(strategy)(check)))()


def test_default_rules_preserve_results_of_operator_chains(checker):
    def check_steps(steps):
        pattern = format_steps(steps, 1, "{y} = ")
        space, random = checker.create_search_space(pattern), Random(checker.target.name + pattern)
        for _ in range(8):
            example = space.generate(ModelSpec(), make_random_sampler(random)).model
            if example and checker.check_model(example, space.runner):
                break

    run_examples(pattern_steps, check_steps)
    assert checker.checked_count >= 30
    assert len(checker.fired) >= 15, checker.fired


def test_default_rules_preserve_results_of_shape_computations(checker):
    runner = checker.create_search_space("y = Identity(x)").runner
    dims = [("N", "M"), ("N", "M"), ("N", "N")]
    inputs = [InputSpec(f"t{index}", np.ones((2, 2), np.float32), dims[index], True) for index in range(3)]

    def check_steps(steps):
        body = f"{format_steps(steps, 3)}\ny = Neg(t{len(steps) + 2})"
        example = GeneratedModel(parse_graph(f"{SHAPE_HEADER} {{ {body} }}"), inputs, RuleSettings())
        checker.check_model(example, runner)

    run_examples(shape_steps, check_steps)
    assert checker.checked_count >= 30
    assert len(checker.fired) >= 5, checker.fired
