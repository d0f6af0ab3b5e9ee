import onnxgraft
from tests.support import load_builtin_rules


def analyze_for_target(model, target, **options):
    return onnxgraft.analyze(model, target=target, **{"rules": load_builtin_rules(), **options})


def find_finding(name, result):
    return next((finding for finding in result.findings if finding.validator == name), None)
