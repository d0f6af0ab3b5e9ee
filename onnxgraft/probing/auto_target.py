"""Resolves a target name, probing this machine for `auto`."""

from dataclasses import replace

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.targets import AUTO, Target
from onnxgraft.runtimes import StartError, UnavailableError, Worker


def find_target(catalogue: Catalogue, name: str) -> Target:
    """Return the target `name` of `catalogue`; for `auto`, the most preferred one that runs on this machine."""
    if name.strip().lower() != AUTO:
        return catalogue.get_target(name)
    from onnxgraft.probing.prober import PROBE_TIMEOUT_SECONDS, get_runtime_info  # lazy: only `auto` needs it

    spec, notes = "portable", []
    candidates = (target for target in catalogue.targets.values() if target.preference and target.backend)
    with Worker(PROBE_TIMEOUT_SECONDS) as worker:
        for target in sorted(candidates, key=lambda target: -target.preference):
            try:
                info = get_runtime_info(worker, target.get_backend())
            except StartError as error:
                notes.append(f"auto skipped {target.name}: {error}")
            except UnavailableError:
                continue
            else:
                if not info.is_emulated:
                    spec = f"{target.name}@{info.get_version(target.runtime)}".removesuffix("@")
                    break
    return replace(catalogue.get_target(spec), notes=tuple(notes))
