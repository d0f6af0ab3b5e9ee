"""The library leaves the recursion limit and the garbage collector of its host as they were."""

import gc
import subprocess
import sys
import threading

import pytest

import onnxgraft
from tests.support import list_ops, load_catalogue_with, parse_graph

MODEL = parse_graph("(float[2] x) => (float[2] y) { a = Neg(x)  b = Neg(a)  y = Relu(b) }")
CALLS = {
    "optimize": lambda progress: onnxgraft.optimize(MODEL, progress=progress),
    "analyze": lambda progress: onnxgraft.analyze(MODEL, target="qnn-npu", progress=progress),
    "verify": lambda progress: onnxgraft.verify(MODEL, MODEL, progress=progress),
    "find": lambda progress: onnxgraft.find(MODEL, "Relu", after="fuse", progress=progress),
    "explain": lambda progress: onnxgraft.explain(MODEL, "merge_transposes", progress=progress),
    "fuzz_rules": lambda progress: onnxgraft.fuzz_rules(only="merge_transposes", examples=2, progress=progress),
}


def get_host_state():
    return sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()


@pytest.mark.parametrize("function_name", CALLS)
def test_state_is_unchanged_in_progress_and_after_the_call(function_name):
    expected, states = get_host_state(), []
    CALLS[function_name](lambda _: states.append(get_host_state()))
    assert set(states) == {expected} and get_host_state() == expected


def test_state_is_restored_after_an_error():
    expected = get_host_state()
    with pytest.raises(onnxgraft.InputError):
        onnxgraft.optimize(MODEL, opset=1)
    assert get_host_state() == expected


def test_disabled_collector_stays_disabled():
    gc.disable()
    try:
        onnxgraft.optimize(MODEL, verify=False)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_state_is_restored_after_concurrent_calls():
    expected, barrier = get_host_state(), threading.Barrier(2, timeout=60)
    options = {"verify": False, "progress": lambda _: barrier.wait()}
    threads = [threading.Thread(target=onnxgraft.optimize, args=(MODEL,), kwargs=options) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not barrier.broken and get_host_state() == expected


def test_importing_the_api_changes_no_state():
    script = """
import gc, sys
expected = sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold()
from onnxgraft import *
assert (sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold()) == expected
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_pattern_deeper_than_the_host_limit_matches():
    count = 250
    nodes = " ".join(f"a{index} = Neg(x{index})" for index in range(count))
    inputs = ", ".join(f"float[1] x{index}" for index in range(count))
    operands = ", ".join(f"a{index}" for index in range(count))
    model = parse_graph(f"({inputs}) => (float[{count}] y) {{ {nodes} y = Concat<axis=0>({operands}) }}")
    rules = load_catalogue_with("rule r { y = Concat(*[Neg(x) for x in xs], axis=0)  y => Neg(Concat(*xs, axis=0)) }")
    assert list_ops(onnxgraft.optimize(model, rules=rules, only="mine", verify=False).model) == ["Concat", "Neg"]
