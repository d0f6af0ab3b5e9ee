import json

from click.testing import CliRunner

from onnxgraft.cli import main


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_the_summary_agrees_with_verify(mlp, samples, tmp_path):
    output = tmp_path / "out.onnx"
    options = ["--target", "ort-cpu", "--max-error", "0.03", "--objective", "size", "--inputs", samples]
    result = run_command("optimize", mlp, "-o", output, *options)
    assert result.exit_code == 0
    rows = {line.split("  ")[0]: line.split("  ")[-1].strip() for line in result.output.splitlines()}
    assert {"recipe", "speed-up", "file size"} <= rows.keys() and rows["error"].endswith("on 3 held-out batches")

    held_out = [argument for index in (2, 5, 8) for argument in ("--inputs", samples / f"{index}.npz")]
    check = json.loads(run_command("verify", mlp, output, *held_out, "--json").output)
    check = max(check["errors"].values(), key=lambda output: output["relative_l2"])
    assert f"{check['relative_l2']:.3g}" == rows["error"].split()[0] and 0.999 < check["cosine"] < 1
