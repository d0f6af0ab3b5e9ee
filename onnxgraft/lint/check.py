"""`rules check`"""

from dataclasses import dataclass
from typing import Any

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.loader import load_builtin_rules, load_without_warnings
from onnxgraft.lint.diagnostic import LintDiagnostic
from onnxgraft.lint.overlaps import check_overlaps
from onnxgraft.lint.static import check_statically, sort_diagnostics
from onnxgraft.paths import StrPath


@dataclass(frozen=True)
class LintResult:
    capabilities: int
    rules: int
    remarks: list[LintDiagnostic]

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "remarks": [remark.to_json() for remark in self.remarks]}


def check_rules(*paths: StrPath) -> LintResult:
    """Check the packs at `paths`, or else the built-in ones. One that does not load raises `InputError`."""
    catalogue = load_without_warnings(*paths)
    base = load_builtin_rules() if paths else Catalogue()
    checked = catalogue.subtract(base)
    diagnostics = check_statically(catalogue, base)
    unreachable_rules = {diagnostic.rule for diagnostic in diagnostics if diagnostic.kind in ("hidden", "duplicate")}
    diagnostics += check_overlaps(catalogue, list(checked.capabilities.values()), unreachable_rules)
    return LintResult(len(checked.capabilities), len(checked.list_rules()), sort_diagnostics(diagnostics))
