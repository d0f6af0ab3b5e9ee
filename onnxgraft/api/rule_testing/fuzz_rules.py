"""`onnxgraft.fuzz_rules`"""

from collections.abc import Callable, Iterable
from pathlib import Path

from onnxgraft.authoring.rule_tests import RuleTest, make_rule_test, save_counterexample, select_rules
from onnxgraft.errors import InputError
from onnxgraft.fuzzer.campaign import DEFAULT_EXAMPLE_COUNT
from onnxgraft.fuzzer.isolation import FuzzTask, run_task
from onnxgraft.paths import StrPath
from onnxgraft.recursion import allow_deep_recursion, wrap_host_callback
from onnxgraft.runtimes.executor import run_all


@allow_deep_recursion()
def fuzz_rules(
    *paths: StrPath,
    only: str | Iterable[str] = (),
    seed: int = 0,
    examples: int = DEFAULT_EXAMPLE_COUNT,
    jobs: int | None = 1,
    scheduler: str | None = None,
    save: StrPath | None = None,
    progress: Callable[[RuleTest], None] | None = None,
) -> list[RuleTest]:
    """Test the rules at `paths`, or the built-in rules if there are none.

    `only` selects rules, flags or packs by name, with shell wildcards. Counterexamples are written to the directory
    `save`. `progress` is called with each result as it finishes. `jobs=None` starts one process per core.
    """
    if examples < 1:
        raise InputError(f"the number of examples must be at least 1, not {examples}")
    tested_rules = select_rules(paths, [only] if isinstance(only, str) else list(only))
    results, report_result = {}, wrap_host_callback(progress)
    for task, campaign_result in run_all(
        run_task, (FuzzTask(entry, seed, examples) for entry in tested_rules), jobs, scheduler
    ):
        results[task.tested_rule.name] = result = make_rule_test(task.tested_rule, campaign_result)
        if result.counterexample and save is not None:
            save_counterexample(result, paths, Path(save))
        report_result(result)
    return [results[tested_rule.name] for tested_rule in tested_rules]
