"""Each row of the table of onnxsim's and onnxslim's options in docs/cli.md, and the summary of `optimize`."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import ROOT, list_ops, parse_graph, parse_model

ONES = ",".join("1" * 64)
GRAPH = f"""(float[batch,4,64] x, float[64] bias) => (float[batch,4,64] y) <float[64] bias = {{{ONES}}}> {{
    t = Transpose(w) h = MatMul(x, t) i = Identity(h) b = Abs(bias) y = Add(i, b) }}"""
OTHER_MODELS = {
    "function.onnx": """g (float[2] x) => (float[2] y) { y = local.f(x) }
        <domain: "local", opset_import: ["": 18]> f (a) => (b) { b = Exp(a) }""",
    "branch.onnx": """g (float[2] x, bool c) => (float[2] y) { y = If(c) <then_branch = t () => (float[2] p) {
        i = Identity(x) p = Exp(i) }, else_branch = e () => (float[2] q) { q = Abs(x) }> }""",
    "half.onnx": "g (float16[2] x) => (float16[2] y) { y = Exp(x) }",
    "range.onnx": """g (int64[1] x) => (int64[100] y) <int64 a = {0}, int64 b = {100}, int64 c = {1}> {
        r = Range(a, b, c) y = Add(x, r) }""",
}
OPTIMIZE, FAST, EDIT = "optimize a.onnx -o b.onnx", "optimize a.onnx -o b.onnx --no-verify", "edit a.onnx -o b.onnx"


def load_result():
    return onnx.load("b.onnx")


def list_ports(side):
    return [onnx.helper.printable_value_info(info) for info in getattr(load_result().graph, side)]


def list_weight_types():
    return {onnx.TensorProto.DataType.Name(tensor.data_type) for tensor in load_result().graph.initializer}


# By the row's first cell: a command, and a test of its output.
ROWS = {
    "optimise": (FAST, lambda _: list_ops(load_result()) == ["MatMul", "Abs", "Add"]),
    "compare results": (OPTIMIZE, lambda out: "verified on" in out),
    "compare on given inputs": (f"{OPTIMIZE} --inputs x.npz", lambda out: "batch=9, given inputs" in out),
    "compare at given dimensions": (f"{OPTIMIZE} --verify-dim batch=6", lambda out: "inputs     batch=6" in out),
    "set tolerances": (f"{OPTIMIZE} --atol 0.5 --rtol 0.25", lambda out: "0.5 + 0.25 * |value|" in out),
    "fix an input's shape": (f"{FAST} --shape x=2,4,64", lambda _: list_ports("output") == ["%y[FLOAT, 2x4x64]"]),
    "change a fixed dimension": (
        f"{OPTIMIZE} --shape x=2,7,64",
        lambda _: list_ports("output") == ["%y[FLOAT, 2x7x64]"],
    ),
    "make a dimension dynamic": (
        f"{EDIT} --shape x=batch,seq,64",
        lambda _: list_ports("output") == ["%y[FLOAT, batchxseqx64]"],
    ),
    "skip a rewrite": (f"{FAST} --disable remove-no-ops", lambda _: "Identity" in list_ops(load_result())),
    "add a rewrite": (f"{FAST} --enable annotate-shapes", lambda _: len(load_result().graph.value_info) > 0),
    "list the rewrites": ("rules list", lambda out: "fold-constants" in out),
    "skip constant folding": (f"{FAST} --disable fold-constants", lambda _: "Transpose" in list_ops(load_result())),
    "limit folded tensors": (
        "optimize range.onnx -o b.onnx --no-verify --set fold-constants.growth=8",
        lambda _: "Range" in list_ops(load_result()),
    ),
    "change the opset": (f"{FAST} --opset 21", lambda _: load_result().opset_import[0].version == 21),
    "inline local functions": ("optimize function.onnx -o b.onnx --no-verify", lambda _: not load_result().functions),
    "rewrite inside subgraphs": (
        "optimize branch.onnx -o b.onnx --no-verify",
        lambda _: "Identity" not in str(load_result()),
    ),
    "keep initializers overridable": (FAST, lambda out: len(list_ports("input")) == 2 and "--freeze-init" in out),
    "fold initializers that are inputs": (
        f"{OPTIMIZE} --freeze-initializers",
        lambda _: len(list_ports("input")) == 1 and "Abs" not in list_ops(load_result()),
    ),
    "write external data": (
        f"{OPTIMIZE} --weights-file b.data",
        lambda _: Path("b.data").stat().st_size == 64 * 64 * 4 and bool(load_result()),
    ),
    "show a model": ("inspect a.onnx", lambda out: "float[batch, 4, 64]" in out),
    "see what changed": (f"{FAST} --report r.html", lambda _: "remove-no-ops" in Path("r.html").read_text("utf-8")),
    "profile the nodes": ("bench a.onnx --profile --seconds 0.01", lambda out: "MatMul" in out),
    "extract a subgraph": (
        f"{EDIT} --keep-inputs h --keep-outputs i",
        lambda _: list_ops(load_result()) == ["Identity"],
    ),
    "change input or output types": (
        f"{EDIT} --input-type x=float16 --output-type y=float16",
        lambda _: "FLOAT16" in list_ports("input")[0] and "FLOAT16" in list_ports("output")[0],
    ),
    "convert to 16 bits": (f"{OPTIMIZE} --precision float16", lambda _: "FLOAT16" in list_weight_types()),
    "convert to float32": ("edit half.onnx -o b.onnx --float32", lambda _: list_ports("output") == ["%y[FLOAT, 2]"]),
    "quantise": (
        f"{OPTIMIZE} --target ort-cpu --max-error 0.05 --objective size --inputs x.npz y.npz z.npz",
        lambda _: not {"INT8", "UINT8"}.isdisjoint(list_weight_types()),
    ),
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    generator, model = np.random.default_rng(0), parse_graph(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(generator.standard_normal((64, 64), np.float32), "w"))
    onnx.save(model, tmp_path / "a.onnx")
    for name, text in OTHER_MODELS.items():
        onnx.save(parse_model(text, '"": 18, "local": 1'), tmp_path / name)
    for name in "xyz":
        np.savez(tmp_path / f"{name}.npz", x=generator.standard_normal((9, 4, 64), np.float32))


def test_the_rows_are_those_of_the_documented_table():
    table = (ROOT / "docs/cli.md").read_text("utf-8").partition("| to | onnxsim")[2]
    assert re.findall(r"^\| (\w[^|]*) \|", table, re.MULTILINE) == list(ROWS)
    assert "| none" not in table


@pytest.mark.parametrize("row", ROWS)
def test_the_equivalent_option_has_its_effect(cli, row):
    command, has_effect = ROWS[row]
    run = cli(*shlex.split(command))
    assert run.exit_code == 0 and has_effect(run.stdout), run.output


def test_a_missing_second_model_suggests_the_output_option(cli):
    run = cli("optimize", "a.onnx", "new model.onnx")
    assert run.exit_code == 2 and "use -o 'new model.onnx'" in run.stderr
    assert not Path("a.opt.onnx").exists()


def test_costs_describe_the_original_even_if_the_output_replaces_it(cli):
    byte_count = Path("a.onnx").stat().st_size
    result = json.loads(cli("optimize", "a.onnx", "-o", "a.onnx", "--dim", "batch=2", "--bench", "--json").stdout)
    assert result["file_bytes"] == {"before": byte_count, "after": Path("a.onnx").stat().st_size}
    assert result["flops"]["before"] == result["flops"]["after"] == 2 * 2 * 4 * 64 * 64
    assert [timing["inputs"] for timing in result["benchmark"]["models"]] == [{"x": [2, 4, 64]}] * 2


def test_a_config_replays_frozen_initializers_and_a_changed_shape(cli):
    cli(*shlex.split(f"{FAST} --freeze-initializers --shape x=1,8,64 --save-config c.json"))
    assert cli("optimize", "a.onnx", "-o", "c.onnx", "--no-verify", "--config", "c.json").exit_code == 0
    assert Path("c.onnx").read_bytes() == Path("b.onnx").read_bytes()


@pytest.mark.parametrize(
    ("name", "message"), [("../w.data", "plain file name"), ("a.onnx", "uses that file"), ("b.onnx", "uses that file")]
)
def test_a_weights_file_cannot_leave_the_directory_or_replace_a_model(cli, name, message):
    for command in FAST, EDIT:
        run = cli(*shlex.split(command), "--weights-file", name)
        assert run.exit_code == 2 and message in run.stderr
