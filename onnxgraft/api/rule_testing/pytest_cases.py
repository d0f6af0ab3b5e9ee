"""`onnxgraft.pytest_cases`"""

from collections.abc import Iterable
from typing import Any

from onnxgraft.authoring.rule_tests import make_rule_test, select_rules
from onnxgraft.fuzzer.campaign import DEFAULT_EXAMPLE_COUNT
from onnxgraft.fuzzer.isolation import FuzzTask, run_task
from onnxgraft.fuzzer.rule_under_test import RuleUnderTest
from onnxgraft.paths import StrPath


def pytest_cases(
    *paths: StrPath, only: str | Iterable[str] = (), seed: int = 0, examples: int = DEFAULT_EXAMPLE_COUNT
) -> Any:
    """Return a pytest test with one case for each rule that `paths` and `only` select.

    In a test module: `test_rules = onnxgraft.pytest_cases("my-rules")`.
    """
    import pytest

    tested_rules = select_rules(paths, [only] if isinstance(only, str) else list(only))

    @pytest.mark.parametrize("tested_rule", tested_rules, ids=[tested_rule.name for tested_rule in tested_rules])
    def test_rule(tested_rule: RuleUnderTest) -> None:
        if not (result := make_rule_test(tested_rule, run_task(FuzzTask(tested_rule, seed, examples)))).passed:
            pytest.fail(str(result), pytrace=False)

    return test_rule
