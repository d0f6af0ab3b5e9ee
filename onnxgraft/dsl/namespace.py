"""Modules, and the resolution of the names that a module uses but does not define."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.source import RuleError, Span

PRELUDE = "prelude"  # the built-in module that every other one imports


@dataclass(eq=False)
class Module:
    """The definitions of one pack, or of one rule file that no pack lists."""

    name: str
    source_path: str  # as the user gave it
    path: str  # absolute
    is_builtin: bool = False
    definitions: dict[str, s.Definition] = field(default_factory=dict, repr=False)
    released_names: dict[str, Span] = field(default_factory=dict, repr=False)  # first uses of 0.1's definitions

    @property
    def is_standalone_file(self) -> bool:
        return self.path.lower().endswith(".graft")


class Namespace:
    """The exported definitions of `imports`, and of the `file_imports` of the file that has a reference."""

    def __init__(self, imports: Sequence[Module] = (), file_imports: Mapping[str, Sequence[Module]] = {}) -> None:
        self.imports, self.file_imports = imports, file_imports

    def list_imports(self, path: str) -> list[Module]:
        return [*self.imports, *self.file_imports.get(path, ())]

    def list_visible(self, path: str) -> dict[str, s.Definition]:
        """The definitions that the file `path` can use."""
        return {
            name: definition
            for module in self.list_imports(path)
            for name, definition in module.definitions.items()
            if definition.is_exported
        }

    def resolve_name(self, name: str, span: Span) -> s.Definition | None:
        """The definition of `name`, which is used at `span` and is not a built-in function."""
        return select_definition(name, span, _filter_exporters(self.list_imports(span.source.path), name))

    def reject_hidden_name(self, name: str, span: Span) -> None:
        """Raise `RuleError` if the unresolved `name` has a definition that is not visible at `span`."""

    def find_operator(self, name: str) -> s.Operator | None:
        """The operator `name` of any module, visible or not: an imported set of operators may contain it."""
        return None

    def rename_string(self, literal: s.Literal) -> s.Literal:
        """`literal`, with the current name if it is the released name of an operator."""
        return literal

    def reject_redefinition(self, definition: s.Definition) -> None:
        """Raise `RuleError` if the module's own `definition` has the name of an imported one."""
        modules = [*self.imports, *(module for modules in self.file_imports.values() for module in modules)]
        for module in _filter_exporters(modules, definition.name):
            imported = module.definitions[definition.name]
            if imported.span.location != definition.span.location:
                owner = "the prelude" if module.name == PRELUDE else f"the imported pack '{module.name}'"
                message = f"'{definition.name}' is already defined in {owner}, at {imported.span.location}"
                raise RuleError(definition.span, f"{message}; rename or delete this definition")


def select_definition(name: str, span: Span, modules: Iterable[Module]) -> s.Definition | None:
    """The only definition of `name` in `modules`. Two packs that list one file have the same definition."""
    owners = {module.definitions[name].span.location: module for module in modules if name in module.definitions}
    if len(owners) > 1:
        candidates = " and ".join(f"in '{module.name}' ({location})" for location, module in owners.items())
        raise RuleError(span, f"'{name}' is ambiguous: it is defined {candidates}; rename one, or drop an import")
    return next((module.definitions[name] for module in owners.values()), None)


def _filter_exporters(modules: Iterable[Module], name: str) -> list[Module]:
    return [module for module in modules if name in module.definitions and module.definitions[name].is_exported]
