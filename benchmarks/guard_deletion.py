"""Mutation-tests the fuzzer: deletes each guard of each built-in rule, and counts the deletions that it detects.

A guard is one conjunct of a `where`, or a type in a pattern. Many guards only decide whether a rewrite is profitable,
so deleting them leaves the rule sound. A deletion is shown to be unsound by a directed search with the guard negated,
which generates only graphs that the guard rejected, or by one of the rule's `misses` examples. If these find a
counterexample, or the search finds few graphs, the rule is tested without the guard and without its `misses` examples,
at the default settings and with another seed. A guard in a sub-pattern is tested in up to four of the rules that use
it.

Usage: python -m benchmarks.guard_deletion [--only NAME]... [--sample N] [--examples N] [--jobs N] [--json FILE]
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from onnxgraft import load_rules
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.source import Span
from onnxgraft.fuzzer.campaign import DEFAULT_EXAMPLE_COUNT
from onnxgraft.fuzzer.counterexample import Counterexample
from onnxgraft.fuzzer.generation.seeds import parse_example
from onnxgraft.fuzzer.isolation import FuzzTask, run_task
from onnxgraft.fuzzer.rule_under_test import RuleUnderTest, list_rules_under_test
from onnxgraft.model.dtypes import DTYPE_CLASSES, DTYPES
from onnxgraft.runtimes.executor import run_all

TRUE = s.Name("true")
MAX_RULES_PER_GUARD = 4  # for a guard in a sub-pattern


class Deletion(NamedTuple):
    users: list[tuple[RuleUnderTest, s.Expr]]  # each rule that has the guard, with its own copy of it
    text: str


def list_deletions(tested_rules: list[RuleUnderTest]) -> list[Deletion]:
    """List the guards of `tested_rules`.

    A guard in a sub-pattern is one deletion, named after the first rule that uses it.
    """
    deletions: dict[object, Deletion] = {}
    for tested_rule in tested_rules:
        counts = Counter[str]()
        for guard, span in _iter_guards(tested_rule):
            location = span.source.path, span.source.to_file_offset(span.start)
            if location not in deletions:
                counts[text := " ".join(span.text.split())] += 1
                deletions[location] = Deletion(
                    [], f"{tested_rule.name}: {text}{f' #{counts[text]}' * (counts[text] > 1)}"
                )
            deletions[location].users.append((tested_rule, guard))
    return list(deletions.values())


def _iter_guards(tested_rule: RuleUnderTest) -> Iterator[tuple[s.Expr, Span]]:
    for term in (term for owner in (tested_rule.rule, *tested_rule.patterns) for term in _walk_without_hints(owner)):
        if isinstance(term, s.Where):
            yield from ((guard, guard.span) for guard in s.split_conjunction(term.condition))
        elif isinstance(term, s.Typed) and term.dtype and term.dtype.id in (*DTYPES, *DTYPE_CLASSES, "scalar"):
            yield term, term.dtype.span


def _walk_without_hints(node: s.Syntax) -> Iterator[s.Syntax]:
    if not isinstance(node, s.Hint):
        yield node
        yield from (term for child in s.get_children(node) for term in _walk_without_hints(child))


def substitute_term(tested_rule: RuleUnderTest, old: s.Syntax, new: s.Syntax) -> RuleUnderTest:
    """Return `tested_rule` with `new` substituted for `old`, and without its `misses` examples, which would reveal the
    deletion.
    """
    copies: dict[int, Any] = {id(old): new}

    def copy_term(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(copy_term, item))
        if isinstance(item, s.Syntax) and id(item) not in copies:
            copies[id(item)] = replace(
                item, **{entry.name: copy_term(getattr(item, entry.name)) for entry in fields(item)}
            )
        return copies[id(item)] if isinstance(item, s.Syntax) else item

    rule = copy_term(tested_rule.rule)
    rule = replace(rule, examples=tuple(example for example in rule.examples if example.matches))
    return RuleUnderTest(replace(tested_rule.capability, rules=(rule,)), tested_rule.runtime)


def classify_deletion(deletion: Deletion, examples: int) -> tuple[str, str]:
    """Return a verdict and its detail. `deletion` is caught if the test of one of its rules fails."""
    verdicts = []
    for tested_rule, guard in deletion.users[:MAX_RULES_PER_GUARD]:
        verdicts.append(_classify_in_rule(tested_rule, guard, examples))
        if verdicts[-1][0] == "caught":
            break
    return min(verdicts, key=lambda verdict: ("caught", "survived", "no fault").index(verdict[0]))


def _classify_in_rule(tested_rule: RuleUnderTest, guard: s.Expr, examples: int) -> tuple[str, str]:
    if isinstance(guard, s.Typed):  # a type cannot be negated, so search longer instead
        deleted = directed = substitute_term(tested_rule, guard, replace(guard, dtype=None))
        examples *= 3
    else:
        deleted = substitute_term(tested_rule, guard, TRUE)
        directed = substitute_term(tested_rule, guard, s.Unary("not", s.Call("provably", (guard,))))
    directed_result = run_task(FuzzTask(directed, 1, examples, is_verdict_only=True))
    counterexample = directed_result.counterexample or find_counterexample_in_misses(tested_rule, deleted)
    if counterexample or directed_result.example_count < examples / 2:
        default_result = run_task(FuzzTask(deleted, 0, DEFAULT_EXAMPLE_COUNT, is_verdict_only=True))
        if default_result.counterexample:
            return "caught", f"after {default_result.example_count} graphs, {default_result.counterexample.problem}"
    return (
        ("survived", counterexample.problem)
        if counterexample
        else ("no fault", f"on {directed_result.example_count} graphs")
    )


def find_counterexample_in_misses(tested_rule: RuleUnderTest, deleted: RuleUnderTest) -> Counterexample | None:
    """Run `deleted` on the `misses` examples of `tested_rule`, which are independent of the generator's coverage."""
    misses = (parse_example(example, tested_rule) for example in tested_rule.rule.examples if not example.matches)
    return next(filter(None, (run_task(FuzzTask(deleted, 0, 1, example)).counterexample for example in misses)), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", help="a pack, or FLAG/RULE with wildcards")
    parser.add_argument("--sample", type=int, help="this many deletions, drawn at random")
    parser.add_argument("--examples", type=int, default=DEFAULT_EXAMPLE_COUNT, help="for the directed search")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--json", type=Path, help="keep the verdicts here, and go on from those that it has")
    arguments = parser.parse_args()
    tested_rules, names = list_rules_under_test(load_rules()), arguments.only or ["*"]
    tested_rules = [
        entry for entry in tested_rules if any(x == entry.capability.pack or fnmatchcase(entry.name, x) for x in names)
    ]
    all_deletions = list_deletions(tested_rules)
    sample = sorted(all_deletions, key=lambda entry: Random(entry.text).random())[: arguments.sample]
    verdicts = json.loads(arguments.json.read_text()) if arguments.json and arguments.json.exists() else {}
    for deletion, result in run_all(
        partial(classify_deletion, examples=arguments.examples),
        (entry for entry in sample if entry.text not in verdicts),
        arguments.jobs,
    ):
        verdicts[deletion.text] = verdict = ("error", repr(result)) if isinstance(result, Exception) else result
        print(f"{verdict[0]:9} {deletion.text}: {verdict[1][:120]}", flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(verdicts, indent=1))
    counts = Counter(verdicts[entry.text][0] for entry in sample)
    print(f"{len(sample)} of {len(all_deletions)} deletions: {dict(counts)}")
    print(f"caught {counts['caught']} of the {counts['caught'] + counts['survived']} that were shown to be unsound")


if __name__ == "__main__":
    main()
