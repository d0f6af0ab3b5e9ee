import json
import shlex
from pathlib import Path

import pytest

WRONG = "rule drop_zero { y = Add(x, const c)  where c == 0  y => x }"
RIGHT = "rule drop_zero { y = Add(x, 0)  y => x }"
BOTH = f"{WRONG}\nrule twice {{ y = Neg(Neg(x))  y => x }}"


@pytest.fixture
def fuzz(cli):
    def run(rules, *options):
        Path("my rules.graft").write_text(rules)
        return cli("rules", "test", "my rules.graft", "--examples", 20, "--jobs", 1, *options)

    return run


def test_correct_rule_passes_and_leaves_no_file(fuzz):
    result = fuzz(RIGHT)
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "1 passed, 0 failed")
    assert [path.name for path in Path().iterdir()] == ["my rules.graft"]


def test_counterexample_is_shown_and_replays_until_the_rule_is_fixed(fuzz, cli):
    result = fuzz(WRONG)
    assert result.exit_code == 1
    for part in ("Counterexample", "= Add (", "Inputs:", "Original's results:", "Rewritten results:"):
        assert part in result.output
    command = shlex.split(result.output.partition("Replay it with: onnxgraft ")[2].splitlines()[0])
    assert cli(*command).exit_code == 1
    Path("my rules.graft").write_text(RIGHT)
    assert cli(*command).exit_code == 0


def test_the_outcome_depends_on_the_seed_alone(fuzz):
    serial_run, parallel_run, reseeded = (
        json.loads(fuzz(BOTH, "--json", *more).output) for more in ([], ["--jobs", 2], ["--seed", 5])
    )
    assert [(rule["rule"], rule["passed"]) for rule in serial_run["rules"]] == [
        ("my-rules/drop_zero", False),
        ("my-rules/twice", True),
    ]
    assert serial_run == parallel_run != reseeded


def test_a_dask_cluster_gives_the_same_results(fuzz, scheduler):
    cluster_run = fuzz(BOTH, "--json", "--scheduler", scheduler)
    assert json.loads(cluster_run.stdout) == json.loads(fuzz(BOTH, "--json").stdout)


def test_only_selects_rules(fuzz):
    assert fuzz(BOTH, "--only", "tw*").exit_code == 0
    result = fuzz(BOTH, "--only", "twcie")
    assert result.exit_code == 2
    assert "did you mean 'twice'" in result.output


def test_unwritable_directory_does_not_hide_the_counterexample(fuzz):
    result = fuzz(WRONG, "--save", "my rules.graft")
    assert result.exit_code == 1
    assert "Counterexample" in result.output
    assert "not saved" in result.output


@pytest.mark.parametrize("text", ["", "[]", '{"rule": "a"}', '{"inputs": {}, "model": "!", "setup": 1}'])
def test_a_file_that_is_no_counterexample_is_bad_input(cli, text):
    Path("case.json").write_text(text)
    result = cli("rules", "test", "--replay", "case.json")
    assert result.exit_code == 2
    assert "case.json" in result.output


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("fn twice(x) = 2 * x", "no rule to test"),
        ('rule r { y = Neg(Neg(x))  y => x  matches "nonsense" }', "this example is"),
    ],
)
def test_bad_rule_files_are_bad_input(fuzz, rules, message):
    result = fuzz(rules)
    assert result.exit_code == 2
    assert message in result.output
