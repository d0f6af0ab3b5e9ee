"""The errors that users see. The CLI prints them without a traceback."""

from collections.abc import Iterable


class GraftError(Exception):
    """Base of every error that onnxgraft raises on purpose."""

    exit_code = 1


class InputError(GraftError):
    """A model, pack, rule or option that cannot be used. The message names the file and the cause."""

    exit_code = 2


class NotEquivalentError(GraftError):
    """A rewritten model does not compute what the original does."""


class UpgradeWarning(FutureWarning):
    """A pack of an earlier release was migrated as it loaded. The message gives the upgrade step."""


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """A message suffix that suggests the closest of `choices` to `word`, or "" if none is close."""
    from difflib import get_close_matches

    by_lowercase = {choice.lower(): choice for choice in sorted(choices)}
    close = get_close_matches(word.lower(), by_lowercase)
    close.sort(key=lambda choice: sorted(choice) != sorted(word.lower()))  # prefer transposed letters
    return f"; did you mean '{by_lowercase[close[0]]}'?" if close else ""
