"""The exceptions with which shape rules and guards fail when a fact cannot be proven."""


class UndecidableError(Exception):
    """The graph does not determine the answer. The guard or shape rule that needed it fails."""


class ExplicitFailureError(ValueError):
    """A rule expression called `fail`, or a `where` line of a function or fold does not hold."""


# An expression that indexes past the end, divides by zero or reads the shape of an omitted input also fails.
EVALUATION_ERRORS = (UndecidableError, ArithmeticError, LookupError, TypeError, ValueError)
