import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnxgraft.runtimes import (
    ORT_CPU,
    Backend,
    OutOfMemoryError,
    RunError,
    UnavailableError,
    UnsupportedError,
    open_session,
)
from tests.support import OPENVINO, WEBGPU, get_available_backends, parse_model, require_backend


def serialize_model(text):
    return parse_model(text, '"": 21, "acme": 1').SerializeToString()


def test_backends_ignore_case_and_pickle():
    assert pickle.loads(pickle.dumps(Backend("OnnxRuntime", "cpuExecutionProvider"))) == ORT_CPU
    assert get_available_backends()[0] == ORT_CPU


@pytest.mark.parametrize("backend", [ORT_CPU, OPENVINO, WEBGPU], ids=str)
def test_runs_and_names_the_device(backend, capfd):
    require_backend(backend)
    text = "g (float[N] x, float k, float unused) => (float[N] y, float[N] z) { z = Neg(x) y = Mul(x, k) }"
    session = open_session(backend, serialize_model(text))
    y, z = session.run({"x": np.float32([1, 2]), "k": np.float32(3), "unused": np.float32(0)})
    session.run({"x": np.float32([7, 7]), "k": np.float32(3), "unused": np.float32(0)})  # must not overwrite y and z
    assert (y.tolist(), z.tolist()) == ([3, 6], [-1, -2])
    assert (session.info.runtime, session.info.device) == (backend.runtime, backend.device)
    assert session.info.precision in ("model", "f32")
    assert session.list_fallbacks() == []
    assert capfd.readouterr().out == ""


def test_lists_cpu_fallbacks():
    require_backend(WEBGPU)
    session = open_session(WEBGPU, serialize_model("g (float[2,2] x) => (float y) { n = Neg(x) [det] y = Det(n) }"))
    assert session.list_fallbacks() == [("Det", "det")]


@pytest.mark.parametrize("backend", [ORT_CPU, OPENVINO], ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", ml_dtypes.bfloat16), ("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)],
)
def test_extension_dtypes_round_trip(backend, name, dtype):
    require_backend(backend)
    to = getattr(onnx.TensorProto, name.upper())
    text = f"g ({name}[3] x) => (float[3] f, {name}[3] y) {{ f = Cast<to=1>(x) n = Neg(f) y = Cast<to={to}>(n) }}"
    f, y = open_session(backend, serialize_model(text)).run({"x": np.array([1, -2, 3], dtype)})
    assert f.tolist() == [1, -2, 3]
    assert y.dtype == dtype
    assert y.astype(np.float32).tolist() == [-1, 2, -3]


@pytest.mark.parametrize(
    ("backend", "body", "error_type"),
    [
        (ORT_CPU, "y = acme.Thing(x)", UnsupportedError),
        (OPENVINO, "y = acme.Thing(x)", UnsupportedError),
        (ORT_CPU, "b = Cast<to=16>(x) c = Cos(b) y = Cast<to=1>(c)", RunError),
        (ORT_CPU, "b = Cast<to=11>(x) c = Hardmax(b) y = Cast<to=1>(c)", UnsupportedError),
        (ORT_CPU, "s = Constant<value_ints=[5]>() y = Reshape(x, s)", RunError),
        (ORT_CPU, "s = Constant<value_ints=[1000000000000000, 2]>() y = Expand(x, s)", OutOfMemoryError),
        (Backend(device="Abacus"), "y = Neg(x)", UnavailableError),
        (Backend("openvino", "Abacus"), "y = Neg(x)", UnavailableError),
        (Backend("abacus"), "y = Neg(x)", UnavailableError),
    ],
)
def test_errors_are_classified_without_console_output(backend, body, error_type, capfd):
    if error_type is not UnavailableError:
        require_backend(backend)
    text = f"g (float[N] x) => (float[] y) {{ {body} }}"
    with pytest.raises(RunError) as caught:
        open_session(backend, serialize_model(text)).run({"x": np.float32([1, 2])})
    assert caught.type is error_type
    assert tuple(capfd.readouterr()) == ("", "")


def test_openvino_telemetry_is_never_imported():
    require_backend(OPENVINO)
    code = "import sys, onnxgraft.runtimes.ov; print([m for m in sys.modules if 'telemetry' in m or '.ovc' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
