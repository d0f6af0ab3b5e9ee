"""Optimises many model files at once."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onnxgraft.errors import GraftError, InputError
from onnxgraft.pipeline.job import create_job
from onnxgraft.pipeline.options import OUTPUT_SUFFIX, Options, get_default_output
from onnxgraft.pipeline.run import run_pipeline
from onnxgraft.recursion import allow_deep_recursion
from onnxgraft.runtimes.executor import run_all


@dataclass(frozen=True)
class BatchResult:
    """The JSON form of the result for `model`, or an error message."""

    model: Path
    exit_code: int
    result: dict[str, Any] | None = None
    error: str | None = None


def run_batch(
    models: list[Path], output_directory: Path | None, options: dict[str, Any], jobs: int | None, scheduler: str | None
) -> Iterator[BatchResult]:
    """Yield the result for each model in `models`, in completion order. `jobs` and `scheduler` are as in `run_all`."""
    for name in (name for name in ("report", "save_config", "weights_file", "bench") if options.get(name)):
        raise InputError(f"--{name.replace('_', '-')} is for one model at a time")
    pairs = _assign_outputs(models, output_directory)
    create_job(pairs[0][0], Options(**options)).select_capabilities()  # a bad option is one error, not one per model
    for (model, _), batch_result in run_all(partial(_optimize_file, Path.cwd(), options), pairs, jobs, scheduler):
        if isinstance(batch_result, Exception):
            message = str(batch_result) if str(model) in str(batch_result) else f"{model}: {batch_result}"
            yield BatchResult(
                model, batch_result.exit_code if isinstance(batch_result, GraftError) else 1, error=message
            )
        else:
            yield batch_result


@allow_deep_recursion()
def _optimize_file(working_directory: Path, options: dict[str, Any], paths: tuple[Path, Path]) -> BatchResult:
    model, output = paths
    if Path.cwd() != working_directory:  # a cluster's worker
        model, output, options = (
            working_directory / model,
            working_directory / output,
            _resolve_option_paths(working_directory, options),
        )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create the directory {output.parent}: {error.strerror}") from None
    result = run_pipeline(create_job(model, Options(**options)), output)
    return BatchResult(paths[0], result.exit_code, result.to_json())


def _resolve_option_paths(directory: Path, options: dict[str, Any]) -> dict[str, Any]:
    def resolve_paths(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [resolve_paths(element) for element in value]
        return directory / value if isinstance(value, str | Path) else value

    return {
        name: resolve_paths(value) if name in ("rules", "inputs", "config", "custom_op_libraries") else value
        for name, value in options.items()
    }


def _assign_outputs(paths: list[Path], output_directory: Path | None) -> list[tuple[Path, Path]]:
    """Pair each model in `paths` with its output. Directory trees are mirrored under `output_directory`."""
    if output_directory and (output_directory.is_file() or output_directory.suffix.lower() == ".onnx"):
        raise InputError(f"{output_directory}: the output for several models must be a directory")
    sources: dict[Path, tuple[Path, Path]] = {}
    for path in paths:
        for model in _list_models(path) if path.is_dir() else [path]:
            relative_path = model.relative_to(path) if path.is_dir() else Path(model.name)
            output = get_default_output(output_directory / relative_path if output_directory else model)
            first_model, _ = sources.setdefault(output.resolve(), (model, output))
            if first_model.resolve() != model.resolve():
                raise InputError(f"{first_model} and {model} would both be written to {output}")
    if not sources:
        raise InputError("no model is given")
    for model, _ in sources.values():
        if model.resolve() in sources:
            raise InputError(f"{model} is to be optimised, but is also the output for {sources[model.resolve()][0]}")
    return list(sources.values())


def _list_models(directory: Path) -> list[Path]:
    models = sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() == ".onnx"
        and not path.name.endswith(OUTPUT_SUFFIX)
        and not path.is_dir()
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )
    if not models:
        raise InputError(f"{directory}: holds no .onnx file that is not an earlier output")
    return models
