"""Resolves the imports of packs, and checks their definitions in dependency order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnxgraft.catalogue.catalogue import Catalogue
from onnxgraft.catalogue.released import ReleasedDefinitions, describe_upgrade, list_released_names
from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.checker import Checker
from onnxgraft.dsl.former_names import get_current_name
from onnxgraft.dsl.namespace import PRELUDE, Module, Namespace, select_definition
from onnxgraft.dsl.source import RuleError, Span
from onnxgraft.errors import format_suggestion

MODULES_FORMAT = 2  # the first pack format in which definitions are private


@dataclass(eq=False)
class ModuleSource:
    """The parsed, unchecked contents of `module`."""

    module: Module
    declarations: Sequence[s.Declaration]  # of all its files
    imports: Sequence[s.Import] = ()  # for the whole pack
    format_version: int = MODULES_FORMAT


class Linker:
    """Checks the definitions of `sources`, which may import each other and the modules of `catalogue`."""

    def __init__(self, catalogue: Catalogue, sources: Sequence[ModuleSource]) -> None:
        self.catalogue = catalogue
        self.released = ReleasedDefinitions(catalogue.operators)
        self._sources = {source.module: source for source in sources}
        self._checkers: dict[Module, Checker] = {}
        self._in_progress: list[Module] = []
        for source in sources:  # unchecked for now, for error messages
            source.module.definitions = {line.name: line for line in _filter_definitions(source.declarations)}
            catalogue.modules.pop(source.module.path, None)
        self.modules = [*catalogue.modules.values(), *self._sources]

    def link_module(self, module: Module) -> Checker:
        """Add `module` and its imports to the catalogue, and return the checker for its rules."""
        if module not in self._checkers:
            source = self._sources[module]
            self._in_progress.append(module)
            try:
                namespace = _PackNamespace(self, source)
            finally:
                self._in_progress.pop()
            checker = Checker(OPERATORS, _filter_definitions(source.declarations), namespace)
            self._check_operators(checker.definitions)
            module.definitions = checker.definitions
            self.catalogue.modules[module.path], self._checkers[module] = module, checker
        return self._checkers[module]

    def _check_operators(self, definitions: dict[str, s.Definition]) -> None:
        """Nodes carry only an operator's name, so even a private operator has one definition in all packs."""
        for name, first in self.catalogue.operators.items():
            if isinstance(second := definitions.get(name), s.Operator) and second != first:
                raise RuleError(second.span, f"the operator '{name}' is already defined at {first.span.location}")

    def import_prelude(self, importer: Module) -> list[Module]:
        preludes = [module for module in self.modules if module.is_builtin and module.name == PRELUDE]
        if importer.name == PRELUDE and importer.is_builtin:
            return []
        for module in filter(self._sources.__contains__, preludes):
            self.link_module(module)
        return preludes

    def import_module(self, line: s.Import, importer: Module) -> Module:
        """The module that `line` names. As for capabilities, the user's overrides a built-in one."""
        others = [module for module in self.modules if module is not importer]
        candidates = [module for module in others if module.name == line.pack]
        candidates = [module for module in candidates if module.definitions] or candidates[:1]
        candidates = [module for module in candidates if not module.is_builtin] or candidates
        if not candidates and line.pack == importer.name:
            raise RuleError(line.span, f"'{line.pack}' is this pack, whose definitions need no import")
        if not candidates:
            suggestion = format_suggestion(line.pack, (module.name for module in others if module.definitions))
            raise RuleError(line.span, f"unknown pack '{line.pack}'{suggestion or '; load it too, with --rules'}")
        module, *namesakes = candidates
        if namesakes:
            raise RuleError(line.span, f"both {module.path} and {namesakes[0].path} are named '{line.pack}'")
        if module in self._in_progress:
            cycle = [*self._in_progress[self._in_progress.index(module) :], module]
            raise RuleError(line.span, f"the imports form a cycle: {' -> '.join(member.name for member in cycle)}")
        if module in self._sources:
            self.link_module(module)
        return module


class _PackNamespace(Namespace):
    """The imports of `source`, and the released definitions that it may use."""

    def __init__(self, linker: Linker, source: ModuleSource) -> None:
        self._linker, self._module = linker, source.module
        self._is_format_1 = source.format_version < MODULES_FORMAT
        self._prelude = Namespace(linker.import_prelude(source.module))
        imports = [linker.import_module(line, source.module) for line in source.imports]
        file_imports: dict[str, list[Module]] = {}
        for line in (line for line in source.declarations if isinstance(line, s.Import)):
            file_imports.setdefault(line.span.source.path, []).append(linker.import_module(line, source.module))
        # In format 1, the pack's own and the released definitions take precedence over the prelude.
        super().__init__([*imports, *(() if self._is_format_1 else self._prelude.imports)], file_imports)

    def list_visible(self, path: str) -> dict[str, s.Definition]:
        return self._prelude.list_visible(path) | super().list_visible(path)

    def resolve_name(self, name: str, span: Span) -> s.Definition | None:
        if definition := super().resolve_name(name, span):
            return definition
        if self._can_use_released(name):
            self._module.released_names.setdefault(name, span)
            return self._linker.released.load_definition(name, span)
        return self._prelude.resolve_name(name, span)

    def rename_string(self, literal: s.Literal) -> s.Literal:
        prefix, separator, name = str(literal.value).rpartition(".")
        current_name = get_current_name("operators", name)
        if current_name == name or prefix not in ("", s.INTERNAL_DOMAIN) or name in self._module.definitions:
            return literal
        if not self._can_use_released(name):
            return literal
        self._module.released_names.setdefault(name, literal.span)
        return replace(literal, value=prefix + separator + current_name)

    def _can_use_released(self, name: str) -> bool:
        """A standalone file states no format, so it gets only the released names that have no other meaning."""
        if self._module.is_builtin or not (self._is_format_1 or self._module.is_standalone_file):
            return False
        return name in list_released_names() and (self._is_format_1 or not self._list_owners(name))

    def _list_owners(self, name: str) -> list[Module]:
        return [module for module in self._linker.modules if name in module.definitions and module is not self._module]

    def find_operator(self, name: str) -> s.Operator | None:
        return self._linker.catalogue.operators.get(name)

    def reject_hidden_name(self, name: str, span: Span) -> None:
        if self._is_format_1 and "." in name:  # any operator of another domain was valid
            return
        owners = self._list_owners(name)
        owners.sort(key=lambda owner: (owner.is_builtin, not owner.definitions[name].is_exported))
        if not owners:
            if name in list_released_names():
                raise RuleError(span, f"'{name}' was a definition of onnxgraft 0.1; {describe_upgrade(name)}")
            return
        owner, definition = owners[0], owners[0].definitions[name]
        steps = []
        if not definition.is_exported and not owner.is_builtin:
            steps.append(f"export it at {definition.span.location}")
        elif not definition.is_exported and name in list_released_names():  # its meaning may have changed since
            steps.append(f'{describe_upgrade(name)}, or use it in a pack with "format": 1')
        elif not definition.is_exported:
            steps.append(f"copy its definition from {definition.span.location}")
        if definition.is_exported or not (owner.is_builtin or owner in self.list_imports(span.source.path)):
            steps.append(_describe_import(owner.name, span))
        state = "is defined in" if definition.is_exported else "is private to"
        owner_name = "the prelude" if owner.name == PRELUDE else f"the pack '{owner.name}'"
        raise RuleError(span, f"'{name}' {state} {owner_name}; {', and '.join(steps)}")


class QueryNamespace(Namespace):
    """For a pattern on the command line, which may use any definition of `catalogue`, private and released ones too."""

    def __init__(self, catalogue: Catalogue) -> None:
        super().__init__(list(catalogue.modules.values()))
        self._released = ReleasedDefinitions(catalogue.operators)

    def resolve_name(self, name: str, span: Span) -> s.Definition | None:
        definition = (
            select_definition(name, span, (module for module in self.imports if not module.is_builtin))
            or super().resolve_name(name, span)
            or select_definition(name, span, self.imports)
        )
        return definition or (self._released.load_definition(name, span) if name in list_released_names() else None)

    def find_operator(self, name: str) -> s.Operator | None:
        return self._released.find_operator(name)


def _filter_definitions(declarations: Iterable[s.Declaration]) -> list[s.Definition]:
    return [declaration for declaration in declarations if isinstance(declaration, s.Definition)]


def _describe_import(pack: str, span: Span) -> str:
    if not span.source.path.lower().endswith(".graft"):
        return f'add "imports": ["{pack}"] to this pack'
    is_word = all(part.isidentifier() for part in pack.split("-"))
    return f"add 'import {pack if is_word else f'"{pack}"'}' at the top of this file"
