import onnx
import pytest

from tests.support import list_ops, parse_graph

GRAPH = "(float[N,4] x) => (float[N,4] y) { i = Identity(x) r = Relu(i) y = Exp(r) }"


@pytest.fixture
def directory(tmp_path):
    for name in ("a/model.onnx", "b/model.onnx"):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        onnx.save(parse_graph(GRAPH), tmp_path / "in" / name)
    (tmp_path / "in/broken.onnx").write_bytes(b"")


def assert_two_of_three_are_written(run):
    assert run.exit_code == 2
    assert "broken.onnx" in run.stderr
    assert [list_ops(onnx.load(f"out/{name}/model.opt.onnx")) for name in "ab"] == [["Relu", "Exp"]] * 2


def test_one_bad_model_does_not_stop_the_rest(cli, directory):
    assert_two_of_three_are_written(cli("optimize", "in", "-o", "out", "--jobs", 2))


def test_models_can_go_to_a_dask_cluster(cli, directory, scheduler):
    assert_two_of_three_are_written(cli("optimize", "in", "-o", "out", "--scheduler", scheduler))


def test_two_models_are_never_written_to_one_file(cli, directory):
    run = cli("optimize", "in/a/model.onnx", "in/b/model.onnx", "-o", "out")
    assert run.exit_code == 2
    assert "would both be written" in run.stderr
