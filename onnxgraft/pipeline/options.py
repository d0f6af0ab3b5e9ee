"""The options of `optimize` and the functions that share them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxgraft.catalogue.catalogue import Catalogue, Setting
from onnxgraft.errors import InputError
from onnxgraft.paths import StrPath

OUTPUT_SUFFIX = ".opt.onnx"
OBJECTIVES = ("speed", "size")
PRECISIONS = ("float16", "bfloat16")
MAX_DEVICE_TIMEOUT_SECONDS = 86_400
_LIST_OPTIONS: tuple[str, ...] = ("rules", "enable", "disable", "only", "metric_outputs")
_LIST_OPTIONS += ("include_nodes", "exclude_nodes", "custom_op_libraries")

Batch = StrPath | Mapping[str, Any]
MetricFunction = Callable[[Mapping[str, Any], Mapping[str, Any]], float]


def get_default_output(model: Path) -> Path:
    return model.parent / (model.stem + OUTPUT_SUFFIX)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `optimize`. Each means what the command-line option of that name does."""

    target: str | None = None  # "portable", unless `config` names one
    rules: Catalogue | Sequence[StrPath] = ()
    enable: Sequence[str] = ()
    disable: Sequence[str] = ()  # each a FLAG or a FLAG/RULE
    only: Sequence[str] = ()
    include_nodes: Sequence[str] = ()  # each a GLOB or a FLAG=GLOB
    exclude_nodes: Sequence[str] = ()
    set: Mapping[str, Setting] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    trust_shapes: bool = False
    freeze_initializers: bool = False
    opset: int | None = None
    config: StrPath | None = None
    save_config: StrPath | None = None
    tune: bool = False
    tune_budget: float | None = None  # seconds; 60 for `tune`, and unlimited for the precision search
    max_error: float | None = None
    metric: str | MetricFunction = "l2"
    metric_outputs: Sequence[str] = ()
    objective: str = "speed"
    precision: str | None = None
    verify: bool = True
    inputs: Batch | Sequence[Batch] | None = None
    verify_dims: Mapping[str, int] = field(default_factory=dict)
    device_timeout: float = 120.0  # seconds, for each check on a 16-bit device
    atol: float | None = None
    rtol: float | None = None
    report: StrPath | None = None
    weights_file: str | None = None
    bench: bool = False
    strict: bool = False
    time_rules: bool = False  # implied by `report`, and by `--json`
    custom_op_libraries: Sequence[StrPath] = ()  # native code, so never read from a config

    def __post_init__(self) -> None:
        for name in _LIST_OPTIONS:
            if isinstance(value := getattr(self, name), str | os.PathLike):  # a single value for a list
                object.__setattr__(self, name, (value,))
        if self.objective not in OBJECTIVES:
            raise InputError(f"unknown objective '{self.objective}'; choose {' or '.join(OBJECTIVES)}")
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"unknown precision '{self.precision}'; choose {' or '.join(PRECISIONS)}")
        if not 0 < self.device_timeout <= MAX_DEVICE_TIMEOUT_SECONDS:
            raise InputError(
                f"device_timeout must be in (0, {MAX_DEVICE_TIMEOUT_SECONDS}] seconds, but is {self.device_timeout}"
            )
        if self.tune_budget is not None and not self.tune_budget > 0:
            raise InputError(f"the time for tuning must be more than 0 seconds, not {self.tune_budget}")

    @property
    def disabled_flags(self) -> list[str]:
        return [name for name in self.disable if "/" not in name]

    @property
    def disabled_rules(self) -> list[str]:
        return [name for name in self.disable if "/" in name]

    def list_batches(self) -> list[Batch]:
        """Return the files and mappings of `inputs`, with each directory replaced by its files."""
        if self.inputs is None:
            return []
        from onnxgraft.equivalence.inputs.user_inputs import list_batches

        return list_batches(self.inputs)
