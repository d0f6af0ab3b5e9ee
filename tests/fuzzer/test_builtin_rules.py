"""A short campaign for every built-in rule. New rules are included automatically."""

import onnxgraft

test_rule = onnxgraft.pytest_cases(examples=16)
