"""`onnxgraft.probe`"""

from collections.abc import Callable, Sequence
from pathlib import Path

from onnxgraft.catalogue.loader import load_rules
from onnxgraft.paths import StrPath
from onnxgraft.probing.probe import ProbeResult, get_base_profile, run_probe
from onnxgraft.recursion import allow_deep_recursion, wrap_host_callback


@allow_deep_recursion()
def probe(
    target: str,
    output: StrPath | None = None,
    *,
    backend: str | None = None,
    operators: Sequence[str] = (),
    rules: Sequence[StrPath] = (),
    progress: Callable[[str], None] | None = None,
) -> ProbeResult:
    """Run one-operator models on the runtime of `target`, and write the profile as a pack to any `output`.

    With a `backend` ("onnxruntime ROCM", "openvino GPU.1"), `target` may be a new name. With `operators`, only those
    are probed. `rules` are additional packs.
    """
    base = get_base_profile(load_rules(*rules), target, backend)
    return run_probe(base, operators, None if output is None else Path(output), wrap_host_callback(progress))
