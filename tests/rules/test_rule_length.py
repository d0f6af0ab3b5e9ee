"""Built-in rules stay short enough to read at once."""

from tests.support import load_builtin_rules

MAX_LINE_COUNT = 25


def test_no_builtin_rule_exceeds_max_line_count():
    line_counts = {
        f"{flag}/{rule.name}": len(rule.span.text.splitlines())
        for flag, capability in load_builtin_rules().capabilities.items()
        for rule in capability.rules
    }
    assert line_counts["decompose-attention/decompose_attention"] > 10, "a span must cover its whole rule"
    assert {name: count for name, count in line_counts.items() if count > MAX_LINE_COUNT} == {}
