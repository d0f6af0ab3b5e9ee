import pytest
from click.testing import CliRunner

from onnxgraft.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    return lambda *args: CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def scheduler(cli):
    """The address of a Dask cluster with one worker, started in the working directory."""
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        yield cluster.scheduler_address
