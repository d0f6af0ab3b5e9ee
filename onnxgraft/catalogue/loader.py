"""Finds and loads the built-in, installed and user packs."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from onnxgraft.catalogue.cache import load_cached
from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.errors import InputError, UpgradeWarning
from onnxgraft.paths import (
    EXAMPLES_SUFFIX,
    RULES_DIRECTORY,
    StrPath,
    is_examples_file,
    validate_path,
)

BUILTIN_DIRECTORY = RULES_DIRECTORY


def load_rules(*paths: StrPath) -> Catalogue:
    """Load the built-in packs, installed packs, and `paths`: packs, `.graft` files or directories."""
    catalogue = load_without_warnings(*paths)
    for module in (module for module in catalogue.modules.values() if module.released_names):
        from onnxgraft.catalogue.released import describe_released_uses

        span, message = describe_released_uses(module)
        warnings.warn(f"{span.location}: '{module.name}' {message}", UpgradeWarning, stacklevel=2)
    return catalogue


def load_without_warnings(*paths: StrPath) -> Catalogue:
    requested_paths = [*_find_installed_packs(), *map(validate_path, paths)]
    files = (file for path in requested_paths for file in (list_pack_files(path) if path.is_dir() else [path]))
    files_by_resolved_path = {validate_path(file).resolve(): file for file in map(get_rule_file, files)}
    user_files = [
        file
        for resolved, file in files_by_resolved_path.items()
        if not resolved.is_relative_to(BUILTIN_DIRECTORY.resolve())
    ]
    base = load_builtin_rules()
    if not user_files:
        return base.merge_with(Catalogue())
    return base.merge_with(
        load_cached(
            [*map(Path, base.files), *user_files],
            lambda: _read_packs(base, user_files, requested_paths, is_builtin=False),
        )
    )


@cache
def load_builtin_rules() -> Catalogue:
    files = list_pack_files(BUILTIN_DIRECTORY)
    return load_cached(files, lambda: _read_packs(Catalogue(), files, (), is_builtin=True))


def _read_packs(base: Catalogue, files: Sequence[Path], explicit_paths: Sequence[Path], is_builtin: bool) -> Catalogue:
    from onnxgraft.catalogue.packs import PackReader  # imports the parser, which a cache hit does not need

    catalogue = base.merge_with(Catalogue())
    PackReader(catalogue, is_builtin).read(files, explicit_paths)
    return catalogue.subtract(base)


def list_pack_files(directory: Path) -> list[Path]:
    files = sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in (".json", ".graft")
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
    )
    if not files:
        raise InputError(f"{directory}: holds no pack (.json) and no rule file (.graft)")
    return files


def get_rule_file(path: Path) -> Path:
    """`path`, or its sibling with the rules if `path` holds their examples."""
    if not is_examples_file(path) or not path.is_file():
        return path
    rule_path = path.with_name(path.name[: -len(EXAMPLES_SUFFIX)] + path.suffix)
    if not rule_path.is_file():
        raise InputError(f"{path}: holds examples for '{rule_path.name}', which does not exist")
    return rule_path


def _find_installed_packs() -> list[Path]:
    """The directories that `onnxgraft.packs` entry points name. They are located, never imported."""
    directories = []
    for entry in sorted(entry_points(group="onnxgraft.packs"), key=lambda entry: entry.name):
        package, *inner = entry.module.split(".")
        spec = find_spec(package)
        if spec is None or not spec.submodule_search_locations:
            raise InputError(
                f"the entry point '{entry.name}' names '{entry.module}', which is not an installed package"
            )
        directories.append(Path(next(iter(spec.submodule_search_locations)), *inner))
    return directories
