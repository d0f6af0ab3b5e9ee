"""`--custom-op-library`, with a library that is compiled here."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import onnxgraft
from tests.support import parse_model, write_pack

RULES = """
operator acme.Triple(x) { x: float  return Mul(x, 3) }
rule use_triple { y = Mul(x, 3)  y => acme.Triple(x) }
"""
PLAIN = parse_model("g (float[N,2] x) => (float[N,2] y) <float k = {3}> { y = Mul(x, k) }")
CUSTOM = parse_model("g (float[N,2] x) => (float[N,2] y) { y = acme.Triple(x) }", '"": 18, "acme": 1')


def compile_library(directory, factor):
    if not (compiler := shutil.which("cc")):
        pytest.skip("no C compiler is installed")
    source, library = Path(__file__).with_name("custom_op_library.c"), directory / f"times{factor}.so"
    subprocess.run([compiler, "-shared", "-fPIC", f"-DFACTOR={factor}", source, "-o", library], check=True)
    return library


def test_verify_and_bench_run_the_kernel(tmp_path):
    library = compile_library(tmp_path, 3)
    assert onnxgraft.verify(CUSTOM, PLAIN, custom_op_libraries=library).status == "verified"
    benchmark = onnxgraft.bench(CUSTOM, seconds=0.01, threads=1, custom_op_libraries=[library])
    assert len(benchmark.to_json()["models"]) == 1


def test_optimize_checks_the_kernel_instead_of_the_body_and_saves_no_library(tmp_path):
    (tmp_path / "triple.graft").write_text(RULES)
    write_pack(
        tmp_path / "pack.json", targets=[{"name": "acme", "extends": "ort-cpu", "also": {"acme.Triple": "float"}}]
    )
    options = {"rules": [tmp_path / "triple.graft", tmp_path / "pack.json"], "target": "acme", "only": "triple"}
    library, config = compile_library(tmp_path, 3), tmp_path / "saved.config"
    result = onnxgraft.optimize(PLAIN, custom_op_libraries=library, save_config=config, **options)
    assert (result.verification.status, result.verification.reason) == ("verified", "")
    assert library.name not in config.read_text()
    with pytest.raises(onnxgraft.NotEquivalentError):
        onnxgraft.optimize(PLAIN, custom_op_libraries=compile_library(tmp_path, 4), **options)
    config.write_text(json.dumps({"format": 1, "custom_op_libraries": [str(library)]}))
    with pytest.raises(onnxgraft.InputError, match="custom_op_libraries"):
        onnxgraft.optimize(PLAIN, config=config)


@pytest.mark.parametrize(
    ("name", "cause"), [("missing.so", "no such file"), ("text.so", "ONNX Runtime cannot load it")]
)
def test_unusable_library_is_bad_input(tmp_path, name, cause):
    (tmp_path / "text.so").write_text("not a library")
    with pytest.raises(onnxgraft.InputError, match=f"{name}: {cause}"):
        onnxgraft.verify(PLAIN, PLAIN, custom_op_libraries=tmp_path / name)
