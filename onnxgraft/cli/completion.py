"""`onnxgraft completion`, and the completion callbacks of the options."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem, get_completion_class

from onnxgraft.errors import GraftError

if TYPE_CHECKING:
    from onnxgraft.catalogue.catalogue import Catalogue

Completer = Callable[[click.Context, click.Parameter, str], list[CompletionItem]]


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_script(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, options, flags, targets and rules.

    \b
    bash  eval "$(onnxgraft completion bash)"    in ~/.bashrc
    zsh   eval "$(onnxgraft completion zsh)"     in ~/.zshrc, after compinit
    fish  onnxgraft completion fish | source     in ~/.config/fish/config.fish
    """
    completion_class = get_completion_class(shell)
    assert completion_class
    click.echo(completion_class(context.find_root().command, {}, "onnxgraft", "_ONNXGRAFT_COMPLETE").source())


def _make_completer(list_choices: Callable[[Catalogue], Iterable[tuple[str, str]]]) -> Completer:
    """Return a callback that offers `list_choices` of the built-in packs and any `--rules` on the command line."""

    def complete_word(context: click.Context, parameter: click.Parameter, format_type: str) -> list[CompletionItem]:
        from onnxgraft import load_rules

        try:
            catalogue = load_rules(*(context.params.get("rules") or ()))
        except GraftError:
            return []
        prefix, comma, start = format_type.rpartition(",")
        candidates = (
            (word, description) for word, description in dict(list_choices(catalogue)).items() if word.startswith(start)
        )
        # Each item is one line of the protocol, whatever a pack's descriptions hold.
        return [
            CompletionItem(prefix + comma + word, help=" ".join(description.split()))
            for word, description in sorted(candidates)
        ]

    return complete_word


def _list_flags(catalogue: Catalogue) -> list[tuple[str, str]]:
    return [(flag, capability.description) for flag, capability in catalogue.capabilities.items()]


flags = _make_completer(_list_flags)
rules = _make_completer(
    lambda catalogue: [
        *((rule.name, capability.flag) for capability, rule in catalogue.list_rules()),
        *_list_flags(catalogue),
    ]
)
targets = _make_completer(
    lambda catalogue: [("auto", ""), *((name, target.description) for name, target in catalogue.targets.items())]
)
parameters = _make_completer(
    lambda catalogue: (
        (f"{flag}.{name}=", parameter.description)
        for flag, capability in catalogue.capabilities.items()
        for name, parameter in capability.parameters.items()
    )
)
