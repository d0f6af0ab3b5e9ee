"""Recipes: the lossy capabilities that apply only at the sites that a precision plan names."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

from onnxgraft.catalogue.catalogue import Capability, Catalogue
from onnxgraft.catalogue.phases import PRECISION_PHASE
from onnxgraft.catalogue.targets import Target
from onnxgraft.engine import EnabledRule, Match


def is_recipe(capability: Capability) -> bool:
    return capability.numerics == "lossy" and PRECISION_PHASE in capability.phases


def is_new_site(rule: EnabledRule, match: Match) -> bool:
    """Return whether `rule` built no node of `match`. A recipe may match its own result, but applies only once."""
    return all(node.rule != rule.name for node in match.nodes)


def list_searched_flags(
    catalogue: Catalogue, target: Target, precision: str | None, objective: str, enabled: Collection[str]
) -> list[str]:
    """Return the recipes of `precision` or, without one, those meant for `target` and `objective`.

    The latter include each lossy capability of the user's, whatever its phase, unless it is already `enabled`.
    """
    capabilities = catalogue.capabilities.values()
    if precision:
        return [capability.flag for capability in capabilities if capability.precision == precision]
    return [
        capability.flag
        for capability in capabilities
        if capability.numerics == "lossy" and capability.is_meant_for(target)
        if not capability.objectives or objective in capability.objectives
        if is_recipe(capability) or not (capability.is_builtin or capability.flag in enabled)
    ]


@cache
def convert_to_recipe(capability: Capability) -> Capability:
    return capability if capability.phases == (PRECISION_PHASE,) else replace(capability, phases=(PRECISION_PHASE,))
