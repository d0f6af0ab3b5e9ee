"""The forms of an operator that a device rejects: conjunctions of conditions on a node's features."""

from collections.abc import Mapping
from typing import Any

FeatureValue = str | int | float
Features = Mapping[str, FeatureValue]  # from `engine.get_features`
Form = dict[str, Any]  # by feature, a list of its values or {"not": list}


def is_matching_form(form: Form, features: Features) -> bool:
    """Whether `features` satisfies every condition of `form`. A missing feature satisfies none."""
    return all(
        name in features
        and (features[name] not in condition["not"] if isinstance(condition, dict) else features[name] in condition)
        for name, condition in form.items()
    )


def format_form(form: Form, features: Features) -> str:
    """Describe the values in `features` that match `form`."""
    return ", ".join(f"{name} = {features[name]}" for name in form)


def format_conditions(form: Form) -> str:
    return " and ".join(
        f"{name} not in {condition['not']}" if isinstance(condition, dict) else f"{name} in {condition}"
        for name, condition in form.items()
    )
