"""How the command line handles bad files and I/O failures."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgraft
from tests.support import parse_graph

GRAPH = "(float[N,4] x) => (float[N,4] y) { i = Identity(x)  y = Relu(i) }"
MODEL = parse_graph(GRAPH).SerializeToString()
RULE = "rule r { y = Neg(Neg(x))  y => x }"


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("option", "name", "content", "cause"),
    [
        (None, "a.onnx", b"", "the file is empty"),
        (None, "a.onnx", MODEL[:30], "cut off"),
        (None, "a.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (None, "a.onnx", b"<!DOCTYPE html>", "HTML page"),
        (None, "a.onnx", parse_graph(GRAPH.replace("(x)", "(y)")).SerializeToString(), "cycle"),
        (None, "a.onnxtxt", f"g {GRAPH}".encode(), "start it with a line such as <ir_version"),
        ("--rules", "a.graft", b"", "holds no rule"),
        ("--rules", "a.graft", RULE.encode("utf-16"), "save it as UTF-8"),
        ("--rules", "a.txt", RULE.encode(), "must end in .graft"),
        ("--rules", "a.json", b"", "the file is empty"),
        ("--rules", "a.json", b'{"format": 1, "name": "a",}', "comma"),
        ("--rules", "a.json", b'// mine\n{"format": 1, "name": "a"}', "cannot hold comments"),
        ("--config", "a.json", b"{", "not valid JSON"),
        ("--config", "a.json", b'{"format": 1, "dims": {"N": "two"}}', "expected integer"),
        ("--config", "a.json", b'{"format": 1, "opset": 19.0}', "opset: expected integer or null, not 19.0"),
        ("--config", "a.json", b'{"format": 1, "target": "ort-cpo"}', "did you mean 'ort-cpu'"),
        ("--config", "a.json", b'{"format": 1, "set": {"fold-constants.size": 1}}', "no parameter 'size'"),
        ("--config", "a.json", b'{"format": 1, "capabilities": {"nope": ""}}', "a.json: unknown capability 'nope'"),
        ("--config", "a.json", rb'{"format": 1, "rules": ["a\u0000b"]}', "no file can have this name"),
        ("--config", "a.json", rb'{"format": 1, "rules": ["\ud800"]}', "no file can have this name"),
        ("--config", "a.json", b'{"format": 1, "set": {"fold-constants.growth": NaN}}', "not NaN"),
        ("--rules", "a.json", b'{"format": 1, "name": "a", "targets": [{"name": "t", "limits": {"n": NaN}}]}', "NaN"),
        ("--inputs", "a.npz", MODEL, "not an .npz file"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(cli, option, name, content, cause):
    Path("m.onnx").write_bytes(MODEL)
    Path(name).write_bytes(content)
    before = files()
    run = cli("optimize", *(["m.onnx", option] if option else []), name)
    assert (run.exit_code, run.stdout, files()) == (2, "", before)
    assert run.stderr.startswith(f"error: {name}")
    assert cause in run.stderr


@pytest.mark.parametrize("args", [[], ["m.onnx", "--rules"], ["m.onnx", "--save-config"]])
def test_invalid_path_is_bad_input(cli, args):
    run = cli("optimize", *args, "x" * 5000)
    assert (run.exit_code, run.stderr[:10]) == (2, "error: xxx")


@pytest.mark.parametrize(
    ("option", "name", "content"),
    [("--rules", "a.graft", RULE), ("--config", "a.json", '{"format": 1}'), ("--inputs", "a.npz", "")],
)
def test_the_output_never_replaces_another_input(cli, option, name, content):
    Path("m.onnx").write_bytes(MODEL)
    Path(name).write_text(content)
    run = cli("optimize", "m.onnx", option, name, "-o", name)
    assert (run.exit_code, Path(name).read_text()) == (2, content)
    assert "this run uses that file" in run.stderr


def run_with_file_size_limit(*args, largest_file, when_exceeded):
    """A limit on the size of files stands for a full disk or, if its signal is left to act, for a kill in mid-write."""
    script = f"""import resource, signal, sys
from onnxgraft.cli import main
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.{when_exceeded})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({largest_file}, {largest_file}))
main()"""
    return subprocess.run([sys.executable, "-c", script, "optimize", *args], capture_output=True, text=True)


@pytest.fixture(params=["m.onnx", "earlier.onnx"])
def output(request, cli):
    """The input or an earlier result, each with external weights."""
    model = parse_graph("(float[N,512] x) => (float[N,512] y) { i = Identity(x)  y = MatMul(i, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(512, dtype=np.float32), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data")
    assert cli("optimize", "m.onnx", "-o", "earlier.onnx", "--no-verify").exit_code == 0
    return request.param


def test_failed_verification_preserves_existing_files(cli, output):
    Path("wrong.graft").write_text("rule r { y = MatMul(x, w)  y => Gemm(x, Neg(w)) }")
    before = files()
    run = cli("optimize", "m.onnx", "-o", output, "--rules", "wrong.graft", "--enable", "wrong")
    assert (run.exit_code, files()) == (1, before)
    assert "not equivalent" in run.stderr


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs POSIX")
@pytest.mark.parametrize("when_exceeded", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "kill"])
def test_interrupted_write_preserves_existing_files(cli, output, when_exceeded):
    before = files()
    run = run_with_file_size_limit("m.onnx", "-o", output, largest_file=500_000, when_exceeded=when_exceeded)
    assert run.returncode == (2 if when_exceeded == "SIG_IGN" else -signal.SIGXFSZ)
    assert when_exceeded == "SIG_DFL" or run.stderr.startswith(f"error: {output}: cannot write it")
    assert files() == before

    assert cli("optimize", "m.onnx", "-o", output, "--no-verify").exit_code == 0
    assert [path for path in Path().iterdir() if path.is_dir()] == []


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs POSIX")
def test_a_full_disk_leaves_an_earlier_report_whole(cli):
    Path("m.onnx").write_bytes(MODEL)
    args = "m.onnx", "--no-verify", "--report", "r.html"
    assert cli("optimize", *args).exit_code == 0
    before = files()
    run = run_with_file_size_limit(*args, largest_file=10_000, when_exceeded="SIG_IGN")
    assert (run.returncode, files()) == (2, before)
    assert run.stderr.startswith("error: r.html: cannot write it")


@pytest.mark.parametrize("option", ["output", "rules", "config", "save_config", "report", "inputs"])
@pytest.mark.parametrize("name", ["a\0.json", "\ud800.json", "loop.json"])
def test_unresolvable_path_is_bad_input(cli, option, name):
    Path("m.onnx").write_bytes(MODEL)
    Path("loop.json").symlink_to("loop.json")
    with pytest.raises(onnxgraft.InputError, match=r"\.json"):
        onnxgraft.optimize("m.onnx", **{option: name})


@pytest.mark.parametrize(("value", "exit_code"), [("nan", 2), ("-NaN", 2), ("inf", 0)])
def test_a_parameter_is_never_nan(cli, value, exit_code):
    Path("m.onnx").write_bytes(MODEL)
    run = cli("optimize", "m.onnx", "--no-verify", "--set", f"fold-constants.growth={value}")
    assert (run.exit_code, "must be a number" in run.stderr) == (exit_code, bool(exit_code))
