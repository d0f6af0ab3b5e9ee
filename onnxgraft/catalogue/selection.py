"""Selects the enabled capabilities, each with its parameters and the reason."""

import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

from onnxgraft.catalogue.catalogue import Capability, Catalogue, Scalar, Setting
from onnxgraft.catalogue.targets import Target
from onnxgraft.errors import InputError, format_suggestion

REASON_REQUESTED = "asked for"
REASON_DEFAULT = "on by default"


@dataclass(frozen=True)
class EnabledCapability:
    capability: Capability
    parameters: Mapping[str, Setting]
    reason: str = REASON_REQUESTED
    is_optional: bool = False  # enabled only by default, so it may be disabled if it causes a failure
    disabled_rules: frozenset[str] = frozenset()  # as FLAG/RULE


def select_capabilities(
    catalogue: Catalogue,
    target: Target,
    *,
    enable: Iterable[str] = (),
    disable: Iterable[str] = (),
    only: Iterable[str] = (),
    settings: Mapping[str, Setting] | None = None,
    needed: Mapping[str, str] | None = None,
    defaults: bool = True,
) -> list[EnabledCapability]:
    """The capabilities to run, in the catalogue's order. `needed` gives those that the target needs, with reasons.

    In a conflict, `enable` and `only` override `needed`, which overrides the defaults; later defaults override earlier.
    """
    only = list(only)
    disabled = {catalogue.get_capability(flag).flag for flag in disable}
    parameters = resolve_parameters(catalogue, settings or {})
    selected: dict[str, EnabledCapability] = {}

    def find_conflict(capability: Capability, others: Iterable[Capability]) -> str | None:
        if capability.flag in disabled:
            return f"'{capability.flag}' is disabled"
        conflicting_flags = (other.flag for other in others if other.has_conflict_with(capability))
        return next((f"'{capability.flag}' conflicts with '{flag}'" for flag in conflicting_flags), None)

    def enable_flag(flag: str, reason: str, is_required: bool = False) -> None:
        group = with_requirements(catalogue, flag)
        others = [*group, *(enabled.capability for enabled in selected.values())]
        if problem := next(filter(None, (find_conflict(capability, others) for capability in group)), None):
            if is_required:
                raise InputError(f"cannot enable '{flag}': {problem}")
            return
        for capability in group:
            is_default = reason == REASON_DEFAULT and capability.is_default_on(target)
            enable_reason = reason if capability.flag == flag or is_default else f"required by {flag}"
            selected.setdefault(
                capability.flag,
                EnabledCapability(capability, parameters[capability.flag], enable_reason, reason == REASON_DEFAULT),
            )

    for flag in (*only, *enable):
        enable_flag(flag, REASON_REQUESTED, is_required=True)
    if not only:
        for flag, reason in (needed or {}).items():
            enable_flag(flag, reason)
        for capability in reversed(catalogue.capabilities.values()):
            if defaults and capability.is_default_on(target):
                enable_flag(capability.flag, REASON_DEFAULT)
    return [selected[flag] for flag in catalogue.capabilities if flag in selected]


def with_requirements(catalogue: Catalogue, flag: str) -> list[Capability]:
    group = [catalogue.get_capability(flag)]
    for capability in group:
        group += (
            requirement
            for requirement in map(catalogue.get_capability, capability.requires)
            if requirement not in group
        )
    return group


def resolve_parameters(catalogue: Catalogue, settings: Mapping[str, Setting]) -> dict[str, dict[str, Setting]]:
    values = {flag: capability.defaults for flag, capability in catalogue.capabilities.items()}
    for key, value in settings.items():
        flag, _, name = key.partition(".")
        parameters = values[catalogue.get_capability(flag).flag]
        if name not in parameters:
            suggestion = format_suggestion(name, parameters) or f"; it has {', '.join(parameters) or 'none'}"
            raise InputError(f"'{flag}' has no parameter '{name}'{suggestion}")
        parameters[name] = _coerce_setting(parameters[name], value, key)
    return values


def _coerce_setting(default: Setting, value: Setting, key: str) -> Setting:
    """Convert `value`, which may be command-line text, to the type of `default`. `key` is for the error message."""
    if isinstance(default, tuple):
        return _coerce_list(default, value, key)
    return _coerce_scalar(default, value, key)


def _coerce_list(default: tuple[Scalar, ...], value: Any, key: str) -> tuple[Scalar, ...]:
    """`value` is a list, or text with commas. The elements have the type of the first of `default`, if it has one."""
    if isinstance(value, str):
        text = value.strip().removeprefix("[").removesuffix("]")
        value = [element.strip().strip('"') for element in text.split(",")] if text.strip() else []
    elements = value if isinstance(value, list | tuple) else [value]
    return tuple(
        _coerce_scalar(default[0] if default else _guess_default(element), element, f"each element of {key}")
        for element in elements
    )


def _guess_default(value: Any) -> Scalar:
    """A value of the type that `value` has, or that its text denotes."""
    with suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, Scalar) else ""


def _coerce_scalar(default: Scalar, value: Any, key: str) -> Scalar:
    if isinstance(value, str) and not isinstance(default, str):
        with suppress(ValueError):
            value = json.loads(value.lower()) if isinstance(default, bool) else float(value)
    if type(default) is int and type(value) is float and value.is_integer():
        value = int(value)
    is_compatible = type(value) is type(default) or {type(value), type(default)} == {int, float}
    if not is_compatible or (
        type(value) is float and math.isnan(value)
    ):  # NaN would make every comparison with it false
        expected_type = {bool: "true or false", str: "text"}.get(type(default), "a number")
        raise InputError(f"{key} must be {expected_type}, not {value!r}")
    return cast(Scalar, value)
