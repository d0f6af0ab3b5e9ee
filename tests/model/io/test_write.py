import errno
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxgraft.errors import InputError
from onnxgraft.model.io import write
from onnxgraft.model.io.encode import to_proto
from onnxgraft.model.io.read import read_model
from onnxgraft.model.io.write import stage_model, write_model
from onnxgraft.model.tensor import Tensor
from tests.model.samples import find_value, make_ramp, make_weighted_model, read_weight, save_external

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX limits, locks and modes")


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def source(tmp_path):
    return save_external(make_weighted_model(), tmp_path / "in.onnx")


def read_with_new_weight(path, weight):
    model = read_model(path)
    find_value(model, "w").const = Tensor.from_array(weight)
    return model


def run_in_subprocess(script, *paths):
    imports = "import os, sys; from onnxgraft.model.io.read import *; from onnxgraft.model.io.write import *\n"
    return subprocess.run([sys.executable, "-c", imports + script, *paths], capture_output=True, text=True)


def test_uncommitted_staged_model_loads_and_leaves_no_files(tmp_path, source):
    before = read_directory(tmp_path)
    with stage_model(read_with_new_weight(source, make_ramp(1)), source) as staged:
        assert read_weight(staged.path) == make_ramp(1).tolist()
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize("external", [False, True])
def test_the_output_may_be_the_input(tmp_path, source, external):
    if not external:
        onnx.save(make_weighted_model(), source)
    model = read_model(source)
    write_model(read_with_new_weight(source, make_ramp(1)), source)
    assert read_weight(source) == make_ramp(1).tolist()
    assert (
        read_weight(to_proto(model))
        == np.fromfile(tmp_path / "weights.bin", np.float32).tolist()
        == make_ramp().tolist()
    )


def test_output_files_do_not_depend_on_previous_output(tmp_path, source):
    out = tmp_path / "a b..onnx"
    write_model(read_model(source), out)
    first = read_directory(tmp_path)
    assert len(first) == 4
    for model in (read_with_new_weight(source, make_ramp(1)), read_model(source), read_model(out)):
        write_model(model, out)
        assert len(read_directory(tmp_path)) == 4
    assert read_directory(tmp_path) == first
    assert onnx.load(out).graph.initializer[0].raw_data == make_ramp().tobytes()


def test_weights_that_a_copy_of_an_earlier_output_needs_are_kept(tmp_path):
    weight = np.zeros(500_000, np.float32)
    source = save_external(make_weighted_model(weight.copy()), tmp_path / "in.onnx")
    write_model(read_model(source), tmp_path / "out.onnx")
    shutil.copy(tmp_path / "out.onnx", tmp_path / "backup")
    weight[100] = 1  # between two samples, so both files have the same digest
    write_model(read_with_new_weight(source, weight), tmp_path / "out.onnx")
    assert (read_weight(tmp_path / "backup")[100], read_weight(tmp_path / "out.onnx")[100]) == (0, 1)


def test_a_model_over_the_limit_gets_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "MAX_INLINE", 8000)
    write_model(read_model(make_weighted_model()), tmp_path / "out.onnx")
    assert [path.read_bytes() for path in tmp_path.glob("out.onnx.*.data")] == [make_ramp().tobytes()]
    assert read_weight(tmp_path / "out.onnx") == make_ramp().tolist()


def test_copying_works_without_copy_file_range_and_pread(tmp_path, source, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    monkeypatch.delattr(os, "pread", raising=False)
    write_model(read_model(source), tmp_path / "out.onnx")
    assert read_weight(tmp_path / "out.onnx") == make_ramp().tolist()


@posix
def test_full_disk_leaves_existing_files_intact(tmp_path, source):
    before = read_directory(tmp_path)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))\n"
    result = run_in_subprocess(limit + "write_model(read_model(sys.argv[1]), sys.argv[1])", source)
    assert f"InputError: {source}: cannot write it" in result.stderr
    assert read_directory(tmp_path) == before


@posix
def test_kill_between_renames_keeps_previous_output_and_next_run_cleans_up(tmp_path, source):
    out = tmp_path / "out.onnx"
    write_model(read_with_new_weight(source, make_ramp(1)), out)
    die = "rename = os.replace; os.replace = lambda *paths: (rename(*paths), os._exit(9))\n"
    assert run_in_subprocess(die + "write_model(read_model(sys.argv[1]), sys.argv[2])", source, out).returncode == 9
    assert read_weight(out) == make_ramp(1).tolist()
    write_model(read_model(source), out)
    assert (read_weight(out), len(read_directory(tmp_path))) == (make_ramp().tolist(), 4)


def test_staging_directory_of_live_run_is_not_removed(tmp_path, source):
    with stage_model(read_model(source), tmp_path / "a.onnx") as staged:
        write_model(read_model(source), tmp_path / "b.onnx")
        staged.commit()
    assert read_weight(tmp_path / "a.onnx") == make_ramp().tolist()


def test_concurrent_commits_to_one_output_keep_its_weights(tmp_path, source, monkeypatch):
    """The first commit reuses the previous output's weights file, which the second would remove as an orphan."""
    out = tmp_path / "out.onnx"
    write_model(read_model(source), out)
    replace_file, sleep = write.replace_file, time.sleep
    is_second_blocked_or_done = threading.Event()
    futures = []

    def commit_second_before_rename(*args, **kwargs):
        monkeypatch.setattr(write, "replace_file", replace_file)
        futures.append(pool.submit(second.commit))
        futures[0].add_done_callback(lambda _: is_second_blocked_or_done.set())
        assert is_second_blocked_or_done.wait(60)
        replace_file(*args, **kwargs)

    with (
        stage_model(read_model(source), out) as first,
        stage_model(read_with_new_weight(source, make_ramp(1)), out) as second,
        ThreadPoolExecutor() as pool,
    ):
        monkeypatch.setattr(write, "replace_file", commit_second_before_rename)
        monkeypatch.setattr(time, "sleep", lambda seconds: (is_second_blocked_or_done.set(), sleep(seconds)))  # polling
        first.commit()
        futures[0].result()
    assert (read_weight(out), len(read_directory(tmp_path))) == (make_ramp(1).tolist(), 4)


def test_concurrent_runs_with_equal_weights_digests_get_separate_files(tmp_path):
    weight = np.zeros(500_000, np.float32)
    source, out = save_external(make_weighted_model(weight.copy()), tmp_path / "in.onnx"), tmp_path / "out.onnx"
    weight[100] = 1  # between two samples of the digest
    with stage_model(read_with_new_weight(source, weight), out) as staged:
        write_model(read_model(source), out)
        staged.commit()
    assert (read_weight(out)[100], len(read_directory(tmp_path))) == (1, 4)


@posix
@pytest.mark.filterwarnings("ignore:flock")
@pytest.mark.parametrize("error_number", [errno.ENOLCK, errno.ENOSYS])
def test_writing_works_on_a_file_system_without_locks(tmp_path, source, monkeypatch, error_number):
    def raise_lock_error(*args):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr("fcntl.flock", raise_lock_error)
    write_model(read_model(source), tmp_path / "out.onnx")
    assert (read_weight(tmp_path / "out.onnx"), len(read_directory(tmp_path))) == (make_ramp().tolist(), 4)


@posix
def test_new_files_follow_the_umask_and_replaced_ones_keep_their_mode(tmp_path, source):
    (tmp_path / "plain").touch()
    write_model(read_model(source), tmp_path / "out.onnx")
    assert {path.stat().st_mode for path in tmp_path.glob("out*")} == {(tmp_path / "plain").stat().st_mode}
    source.chmod(0o600)
    write_model(read_model(source), source)
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("in*")] == [0o600, 0o600]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gone/m.onnx", "does not exist"),
        (".", "a directory"),
        ("weights.bin", "input's weights"),
        ("m" * 300, "too long"),
    ],
)
def test_invalid_destination_is_rejected(tmp_path, source, name, cause):
    before = read_directory(tmp_path)
    with pytest.raises(InputError, match=cause):
        write_model(read_model(source), tmp_path / name)
    assert read_directory(tmp_path) == before


def test_text_output_keeps_every_bit(tmp_path, source):
    weight = make_ramp() / 3
    with stage_model(read_with_new_weight(source, weight), tmp_path / "out.onnxtxt") as staged:
        assert read_weight(staged.path) == weight.tolist()
        staged.commit()
    assert "y = Add (x, w)" in (tmp_path / "out.onnxtxt").read_text()
    assert read_weight(to_proto(read_model(tmp_path / "out.onnxtxt"))) == weight.tolist()
    assert len(read_directory(tmp_path)) == 3


def test_lossy_text_output_is_rejected(tmp_path):
    packed, trained = make_weighted_model(), make_weighted_model()
    packed.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.array([1, -2, 3], ml_dtypes.int4), "w"))
    trained.training_info.add()
    for proto in (packed, trained):
        with pytest.raises(InputError, match=r"out\.txt: ONNX text cannot hold"):
            write_model(read_model(proto), tmp_path / "out.txt")
    assert read_directory(tmp_path) == {}
