"""Runs every check that needs no graph."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from onnxgraft.catalogue.catalogue import Capability, Catalogue
from onnxgraft.catalogue.document import Document, read_text
from onnxgraft.catalogue.released import describe_released_uses
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.namespace import Module
from onnxgraft.lint.diagnostic import LintDiagnostic
from onnxgraft.lint.expression_checker import Finding
from onnxgraft.lint.names import ENGINE_LIMITS, KnownNames
from onnxgraft.lint.profiles import ProfileChecker, check_gates
from onnxgraft.lint.rule_checker import RuleChecker
from onnxgraft.lint.rules import RuleLinter


def check_statically(
    catalogue: Catalogue, base: Catalogue, read_file: Callable[[Path], str] = read_text, only_file: str = ""
) -> list[LintDiagnostic]:
    """Check the entries of `catalogue` that are not in `base`. `read_file` returns the text of their packs.

    With `only_file`, types are inferred only in that file.
    """
    checked, checker = catalogue.subtract(base), RuleChecker(names := KnownNames(catalogue))
    capabilities = list(checked.capabilities.values())
    diagnostics = [
        *_check_types(checked, checker, only_file),
        *RuleLinter(catalogue, capabilities).collect_diagnostics(),
    ]
    for capability in capabilities:
        diagnostics += (
            *_check_bound(capability),
            *_check_statistics(capability),
            *_check_precedence(capability, catalogue),
        )
    # The limits of the built-in targets are those that the built-in rules read.
    used_limits = {*ENGINE_LIMITS, *KnownNames(base).limits, *checker.read_limits}
    for module in checked.modules.values():
        diagnostics += _check_format(module)
        if not module.is_standalone_file:
            document = Document(Path(module.source_path), read_file(Path(module.path)))
            diagnostics += check_gates(document, catalogue)
            diagnostics += ProfileChecker(catalogue, names, used_limits).check_document(document)
    return sort_diagnostics(diagnostics)


def sort_diagnostics(diagnostics: Sequence[LintDiagnostic]) -> list[LintDiagnostic]:
    return sorted(diagnostics, key=lambda diagnostic: (diagnostic.span.source.path, diagnostic.span.position))


def _check_types(checked: Catalogue, checker: RuleChecker, only_file: str) -> Iterator[LintDiagnostic]:
    """Report each mismatch and unknown name once, although a definition is checked again at each call."""
    owners: dict[Finding, str] = {}

    def check_declaration(owner: str, declaration: s.Syntax, check: Callable[..., None], *arguments: object) -> None:
        if only_file in ("", declaration.span.source.path):
            check(declaration, *arguments)
            owners.update((finding, owner) for finding in checker.findings if finding not in owners)
            checker.findings.clear()

    for module in checked.modules.values():
        for name, definition in module.definitions.items():
            check_declaration(name, definition, checker.check_definition)
    for capability, rule in checked.list_rules():
        owner = f"{capability.flag}/{rule.name}"
        check_declaration(owner, rule, checker.check_rule, capability.defaults, capability.span)
    for validator in checked.validators.values():
        if validator.query:
            check_declaration(validator.name, validator.query, checker.check_rule, {}, validator.span)
    defects = {finding.origin for finding in owners if finding.origin == finding.span}
    reported = set()
    for finding, owner in sorted(owners.items(), key=lambda pair: pair[0].problem.severity):
        if finding.span not in reported and (finding.origin == finding.span or finding.origin not in defects):
            reported.add(finding.span)
            yield LintDiagnostic(finding.kind, finding.problem.severity, owner, finding.span, finding.problem.message)


def _check_format(module: Module) -> Iterator[LintDiagnostic]:
    if module.released_names:
        yield LintDiagnostic("format", "warning", module.name, *describe_released_uses(module))


def _check_bound(capability: Capability) -> Iterator[LintDiagnostic]:
    if capability.numerics == "lossy" and not capability.bound:
        message = "is lossy and has no bound, so its rules cannot pass 'rules test'"
        yield LintDiagnostic("bound", "warning", capability.flag, capability.span, message)


def _check_precedence(capability: Capability, catalogue: Catalogue) -> Iterator[LintDiagnostic]:
    flags = [other.flag for other in sorted(catalogue.capabilities.values(), key=lambda other: other.sort_key)]
    for flag in (flag for flag in capability.precedes if flags.index(flag) <= flags.index(capability.flag)):
        message = f"is declared to precede '{flag}', but is not tried before it; move it up, or raise its priority"
        yield LintDiagnostic("overlap", "error", capability.flag, capability.span, message)


def _check_statistics(capability: Capability) -> Iterator[LintDiagnostic]:
    """Report the first call of `stat` in each rule of `capability` that can never have a result."""
    for rule in capability.rules if capability.numerics != "lossy" else ():
        for call in s.walk_tree(rule, into_definitions=True):
            if not isinstance(call, s.Call) or call.name != "stat" or call.definition:
                continue
            if "device" not in capability.phases or call.args[1:] != (s.Literal("absmax"),):
                message = 'reads a statistic, which only a lossy capability gets, or as "absmax" a device workaround'
                yield LintDiagnostic("statistic", "error", f"{capability.flag}/{rule.name}", call.span, message)
                break
