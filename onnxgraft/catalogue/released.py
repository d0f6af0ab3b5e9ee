"""The definitions of onnxgraft 0.1, in which every pack could use all those of the built-in packs."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from onnxgraft.catalogue.document import read_text
from onnxgraft.catalogue.signatures import OPERATORS
from onnxgraft.dsl import syntax as s
from onnxgraft.dsl.former_names import load_former_names
from onnxgraft.dsl.namespace import Module, Namespace
from onnxgraft.dsl.source import Source, Span

RELEASED_FILE = Path(__file__).with_name("release-0.1.graft")


@cache
def _read_source() -> Source:
    return Source(str(RELEASED_FILE), read_text(RELEASED_FILE))


@cache
def list_released_names() -> frozenset[str]:
    """The names, read without parsing the file."""
    helper_names = re.findall(r"^export \w+ (\w+)", _read_source().text, re.MULTILINE)
    return frozenset([*helper_names, *load_former_names()["operators"]])


class ReleasedDefinitions(Namespace):
    """The released helpers, parsed on first use. The released operators are the current `operators`, renamed."""

    def __init__(self, operators: Mapping[str, s.Operator]) -> None:
        super().__init__()
        self._operators = operators
        self._helpers: dict[str, s.Definition] = {}

    def resolve_name(self, name: str, span: Span) -> s.Definition | None:
        return self._operators.get(load_former_names()["operators"].get(name, ""))

    def find_operator(self, name: str) -> s.Operator | None:
        return self._operators.get(name)

    def load_definition(self, name: str, span: Span) -> s.Definition:
        """The definition of `name`, which is one of `list_released_names()` and is used at `span`."""
        from onnxgraft.dsl.checker import Checker
        from onnxgraft.dsl.parser import parse_file

        if operator := self.resolve_name(name, span):
            return operator
        if not self._helpers:
            helpers = (helper for helper in parse_file(_read_source()) if isinstance(helper, s.Definition))
            self._helpers = Checker(OPERATORS, helpers, self).definitions
        return self._helpers[name]


def describe_upgrade(name: str) -> str:
    """The step that replaces the released `name`."""
    if current_name := load_former_names()["operators"].get(name):
        return f"write '{current_name}' for '{name}', and import the pack 'attention'"
    return f"copy '{name}' from {RELEASED_FILE}"


def describe_released_uses(module: Module) -> tuple[Span, str]:
    """The first use of a released definition in `module`, and the warning with the upgrade step."""
    names = sorted(module.released_names)
    steps = [] if module.is_standalone_file else ['set "format": 2']
    steps += (describe_upgrade(name) for name in names if name in load_former_names()["operators"])
    if not load_former_names()["operators"].keys() >= set(names):
        steps.append(f"copy each helper that neither the prelude nor an imported pack has from {RELEASED_FILE}")
    span = min(module.released_names.values(), key=lambda span: (span.source.path, span.position))
    return span, f"uses definitions of onnxgraft 0.1 ({', '.join(names)}); to upgrade, {'; '.join(steps)}"
