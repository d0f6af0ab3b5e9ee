"""Makes a profile of what a runtime and device on this machine really support."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.targets import AUTO, Target
from onnxgraft.errors import InputError
from onnxgraft.output_files import check_writable, write_json
from onnxgraft.probing.auto_target import find_target
from onnxgraft.probing.prober import PROBE_TIMEOUT_SECONDS, Prober
from onnxgraft.runtimes import Backend, RunError, RuntimeInfo, Worker


@dataclass(frozen=True)
class ProbeResult:
    target: Target
    before: Target  # the profile that it started from
    info: RuntimeInfo  # the runtime, device and precision really used
    runs: int
    crashes: dict[str, str]  # by operator

    @property
    def changes(self) -> dict[str, tuple[str, str]]:
        """The previous and the probed dtypes of each operator for which they differ."""
        old, new = (target.to_json().get("operators", {}) for target in (self.before, self.target))
        return {op: (old.get(op, ""), new.get(op, "")) for op in sorted(old | new) if old.get(op) != new.get(op)}

    def pack(self) -> dict[str, Any]:
        return {"format": 1, "name": self.target.name, "targets": [self.target.to_json()]}

    def to_json(self) -> dict[str, Any]:
        return {"ran_on": str(self.info), "runs": self.runs, "crashes": self.crashes, "pack": self.pack()}


def run_probe(
    base: Target, operators: Sequence[str], output: Path | None, report_progress: Callable[[str], None]
) -> ProbeResult:
    """Probe `operators`, or all if there are none, on the backend of `base`, and write the pack to any `output`."""
    if output:
        check_writable(output)
    with Worker(PROBE_TIMEOUT_SECONDS) as worker:
        try:
            prober = Prober(worker, base.get_backend(), report_progress)
        except RunError as error:
            raise InputError(f"cannot probe {base.name} here: {error}") from None
        profile = prober.build_profile(base, operators)
        result = ProbeResult(profile, base, prober.info, prober.runner.model_count, prober.runner.crashes)
    if output:
        write_json(output, result.pack())
    return result


def get_base_profile(catalogue: Catalogue, requested_name: str, backend: str | None) -> Target:
    """Return the profile that a probe of `requested_name` on `backend` starts from."""
    name = requested_name.strip().lower()
    if backend is None:
        known_target = find_target(catalogue, name)
        if not known_target.runtime or not known_target.backend:
            raise InputError(f"the target {known_target.name} names no runtime to probe; give one with --backend")
        return known_target
    if len(backend.split()) != 2 or backend.split()[0].lower() not in ("onnxruntime", "onnxruntime-web", "openvino"):
        raise InputError(f"'{backend}' is not a backend such as 'onnxruntime CUDA' or 'openvino GPU'")
    if name == AUTO or not name.replace("-", "").replace("_", "").isalnum() or name.startswith("-"):
        raise InputError(f"'{requested_name}' cannot be a target's name; use letters, digits and hyphens")
    parsed_backend = Backend.parse(backend)
    if name in catalogue.targets:
        target = catalogue.targets[name]
        is_same_provider = target.backend and Backend.parse(target.backend) == parsed_backend
        options = target.provider_options if is_same_provider else {}
        return replace(target, backend=str(parsed_backend), provider_options=options)
    device_class = Backend(parsed_backend.runtime, parsed_backend.device.partition(".")[0])
    for similar_target in catalogue.targets.values():
        if similar_target.runtime and similar_target.backend and Backend.parse(similar_target.backend) == device_class:
            return replace(similar_target, name=name, backend=str(parsed_backend), preference=0)
    return Target(
        name,
        runtime=parsed_backend.runtime,
        device=device_class.device.lower(),
        backend=str(parsed_backend),
        opset=catalogue.get_target("ort-cpu").opset,
        cpu_fallback=parsed_backend.runtime == "onnxruntime",
        domains=("com.microsoft",) if parsed_backend.runtime == "onnxruntime" else (),
    )
