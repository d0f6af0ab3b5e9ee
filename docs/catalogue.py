"""Writes catalogue.md from the built-in packs: `python docs/catalogue.py`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from onnxgraft import load_rules
from onnxgraft.catalogue.catalogue import Capability, Catalogue
from onnxgraft.catalogue.loader import BUILTIN_DIRECTORY
from onnxgraft.catalogue.targets import Target
from onnxgraft.dsl.source import Span

PAGE = Path(__file__).with_suffix(".md")

_HEAD = """\
# Catalogue

{rules} rules in {capabilities} capabilities, and {validators} validators. `onnxgraft rules show FLAG` prints a
capability's rules, and [packs](packs.md) explains phases and numerics. Where a capability is not on by default, a
[validator](#validators), `--tune` or `--enable` can switch it on. `python docs/catalogue.py` writes this page."""


def page(catalogue: Catalogue) -> str:
    capabilities = [each for each in catalogue.capabilities.values() if each.is_builtin]
    rules = sum(len(each.rules) for each in capabilities)
    parts = [_HEAD.format(rules=rules, capabilities=len(capabilities), validators=len(catalogue.validators))]
    for pack in dict.fromkeys(each.pack for each in capabilities):
        rows = (_row(catalogue, each) for each in capabilities if each.pack == pack)
        parts.append(_section(f"The {pack} pack", ("flag", "does", "numerics", "phase", "default for", "rules"), rows))
    parameters = (
        (f"`{each.flag}.{name}`", f"`{parameter.default}`", parameter.description)
        for each in capabilities
        for name, parameter in each.parameters.items()
    )
    validators = (
        (f"`{name}`", each.message, _targets(catalogue, each.is_applicable_to), ", ".join(f"`{f}`" for f in each.cures))
        for name, each in sorted(catalogue.validators.items())
    )
    parts.append(_section("Parameters", ("`--set`", "default", "meaning"), parameters))
    parts.append(_section("Validators", ("name", "finds", "for", "cures"), validators))
    return "\n\n".join(parts) + "\n"


def _row(catalogue: Catalogue, capability: Capability) -> tuple[str, ...]:
    files = ", ".join(dict.fromkeys(_link(rule.span) for rule in capability.rules))
    return (
        f"`{capability.flag}`",
        capability.description,
        capability.numerics,
        "all" if capability.engine_pass else ", ".join(capability.phases),
        _targets(catalogue, capability.is_default_on),
        f"{len(capability.rules)} in {files}" if files else "a pass" if capability.engine_pass else "",
    )


def _link(span: Span) -> str:
    path = Path(span.source.path)
    return f"[{path.name}](../onnxgraft/rules/{path.relative_to(BUILTIN_DIRECTORY).as_posix()})"


def _targets(catalogue: Catalogue, holds: Callable[[Target], bool]) -> str:
    inside = [name for name in sorted(catalogue.targets) if holds(catalogue.get_target(name))]
    outside = sorted(catalogue.targets.keys() - inside)
    if len(outside) < len(inside):
        return f"all but {', '.join(outside)}" if outside else "all"
    return ", ".join(inside) or "none"


def _section(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, ["---"] * len(header), *rows))
    return f"## {title}\n\n" + "\n".join(f"| {line} |" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(page(load_rules()), encoding="utf-8")
