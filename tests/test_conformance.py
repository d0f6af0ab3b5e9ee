"""ONNX's own operator cases keep their expected outputs. ONNXGRAFT_ALL_CASES=1 runs them all instead of a sample."""

import random
from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
from onnx import numpy_helper

from onnxgraft.equivalence.compare import Tolerance, compare
from onnxgraft.runtimes import RunError
from tests.onnx_cases import RUN_ALL, as_data, load_operator_cases
from tests.support import optimize_for_target, run_model

SAMPLE = 200


def with_constant_inputs(model, feeds):
    model = deepcopy(model)
    for info in list(model.graph.input):
        if info.type.HasField("tensor_type"):
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(feeds[info.name]), info.name))
            model.graph.input.remove(info)
    model.ir_version = max(model.ir_version, 4)
    return model


def find_mismatch(model, feeds, case):
    try:
        results = run_model(model, **{info.name: feeds[info.name] for info in model.graph.input})
    except RunError as error:
        return str(error)
    for expected, actual in zip(map(as_data, case.data_sets[0][1]), results, strict=True):
        narrow = getattr(actual, "itemsize", 4) < 4
        tolerance = None if narrow else Tolerance(rtol=case.rtol, atol=case.atol, stol=1e-6)
        if problem := compare(expected, actual, tolerance).problem:
            return problem
    return None


@pytest.mark.filterwarnings("ignore")
def test_operator_cases_keep_their_outputs():
    cases = sorted(load_operator_cases(), key=lambda case: case.name)
    if not RUN_ALL:
        cases = random.Random(0).sample(cases, SAMPLE)
    checked, problems = Counter(), {}
    for case in cases:
        feeds = {i.name: as_data(data) for i, data in zip(case.model.graph.input, case.data_sets[0][0], strict=True)}
        for form, model in ("given", case.model), ("constant", with_constant_inputs(case.model, feeds)):
            if find_mismatch(model, feeds, case):
                continue  # the runtime does not pass it
            checked[form] += 1
            for target in ("portable", "ort-cpu"):
                result = optimize_for_target(model, target).model
                if problem := find_mismatch(result, feeds, case):
                    problems[case.name, form, target] = problem
    print(f"of {len(cases)} cases, the runtime passes {dict(checked)}")
    assert not problems, "\n".join(f"{key}: {problem}" for key, problem in problems.items())
    assert min(checked.values()) > len(cases) / 3
