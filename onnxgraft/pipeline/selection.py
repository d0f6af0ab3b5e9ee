"""The choices that determine how a model is rewritten."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.selection import EnabledCapability, resolve_parameters, select_capabilities
from onnxgraft.catalogue.targets import Target
from onnxgraft.pipeline.options import Options
from onnxgraft.precision.plan import PrecisionPlan
from onnxgraft.precision.recipes import convert_to_recipe, is_recipe


@dataclass(frozen=True)
class Selection:
    """The capabilities to run. Each step of the pipeline derives a new selection, and a config saves the last one.

    The mappings are keyed by flag, and hold the reason. Construction raises `InputError` if `options` has an unknown
    or conflicting flag or parameter.
    """

    catalogue: Catalogue
    target: Target
    options: Options
    replayed: Mapping[str, str] | None = None  # from a config; replaces the defaults and `workarounds`
    workarounds: Mapping[str, str] = field(default_factory=dict)  # enabled by autoconf
    tuned: Mapping[str, str | None] = field(default_factory=dict)  # enabled by tuning, or disabled if None
    left_out: Mapping[str, str] = field(default_factory=dict)  # defaults that recovery disabled
    subset: frozenset[str] | None = None  # restricts `enabled`, to isolate the effect of a capability
    recipes: Sequence[str] | None = None  # flags; replaces the recipes that `options` enable
    plan: PrecisionPlan | None = None  # restricts the recipes to its sites
    enabled: tuple[EnabledCapability, ...] = field(init=False)

    def __post_init__(self) -> None:
        tuned_on = {flag: reason for flag, reason in self.tuned.items() if reason}
        enabled = select_capabilities(
            self.catalogue,
            self.target,
            enable=self.options.enable,
            disable=[*self.options.disabled_flags, *self.left_out, *(self.tuned.keys() - tuned_on.keys())],
            only=self.options.only,
            settings=self.options.set,
            needed={**self.workarounds, **tuned_on} if self.replayed is None else self._list_replayed(),
            defaults=self.replayed is None,
        )
        if self.recipes is not None:
            parameters = resolve_parameters(self.catalogue, self.options.set)
            enabled = [entry for entry in enabled if not is_recipe(entry.capability)] + [
                EnabledCapability(
                    convert_to_recipe(self.catalogue.capabilities[flag]), parameters[flag], "chosen for each site"
                )
                for flag in self.recipes
            ]
        if self.subset is not None:
            enabled = [entry for entry in enabled if entry.capability.flag in self.subset]
        if rules := list(map(self.catalogue.get_rule, self.options.disabled_rules)):
            names = frozenset(f"{capability.flag}/{rule.name}" for capability, rule in rules)
            enabled = [replace(entry, disabled_rules=names) for entry in enabled]
        object.__setattr__(self, "enabled", tuple(enabled))

    def _list_replayed(self) -> dict[str, str]:
        """Recipes may need workarounds that the lossless model did not need."""
        return {**(self.workarounds if self.recipes else {}), **(self.replayed or {})}

    def without_recipes(self) -> Selection:
        return replace(self, recipes=(), plan=None)

    def with_recipes(self, flags: Sequence[str], plan: PrecisionPlan) -> Selection:
        """Fix the other capabilities as they are, and add the recipes `flags` at the sites of `plan`."""
        reasons = {entry.capability.flag: entry.reason for entry in self.without_recipes().enabled}
        return replace(self, replayed=reasons, workarounds={}, recipes=flags, plan=plan)

    def with_workarounds(self, workarounds: Mapping[str, str]) -> Selection:
        """Replace the previous workarounds by `workarounds`."""
        return replace(self, workarounds=dict(workarounds))

    def with_tuned(self, flag: str, reason: str | None) -> Selection:
        """Enable `flag` for `reason`, or disable it if `reason` is None."""
        return replace(self, tuned={**self.tuned, flag: reason})

    def with_left_out(self, flags: Iterable[str], reason: str) -> Selection:
        """Disable the default capabilities `flags`, which caused the failure `reason`."""
        return replace(self, left_out={**self.left_out, **dict.fromkeys(flags, reason)})

    def restrict_to(self, entries: Iterable[EnabledCapability]) -> Selection:
        """Keep only `entries`, even if they require others."""
        return replace(self, subset=frozenset(entry.capability.flag for entry in entries))
