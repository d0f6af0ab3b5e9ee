import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from onnxgraft.cli import main


def get_completions(line):
    *before, typed = line.split(" ")
    return [item.value for item in ShellComplete(main, {}, "onnxgraft", "_").get_completions(before, typed)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("opt", ["optimize"]),
        ("rules ch", ["check"]),
        ("optimize m.onnx --no-v", ["--no-verify"]),
        ("optimize m.onnx --target ort-cp", ["ort-cpu"]),
        ("optimize m.onnx --target au", ["auto"]),
        ("targets show ort-cp", ["ort-cpu"]),
        ("optimize m.onnx --disable fuse-gelu,fold-con", ["fuse-gelu,fold-constants"]),
        ("optimize m.onnx --set fold-constants.g", ["fold-constants.growth="]),
        ("find m.onnx Relu --after si", ["simplify"]),
        ("rules show fuse_softsi", ["fuse_softsign"]),
    ],
)
def test_completion_offers_matching_words(line, words):
    assert get_completions(line) == words


def test_user_rules_complete_and_invalid_ones_are_ignored(cli):
    Path("zebra.graft").write_text("rule zebra_stripes { y = Neg(Neg(x))  y => x }")
    assert get_completions("explain --rules zebra.graft m.onnx zeb") == ["zebra", "zebra_stripes"]
    Path("zebra.graft").write_text("rule {")
    assert get_completions("explain --rules zebra.graft m.onnx zeb") == []


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_a_script_is_printed(cli, shell):
    assert f"_ONNXGRAFT_COMPLETE={shell}_complete" in cli("completion", shell).stdout


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_script_completes_in_bash():
    script = """eval "$(onnxgraft completion bash)"
        COMP_WORDS=(onnxgraft optimize m.onnx --target tens) COMP_CWORD=4
        _onnxgraft_completion onnxgraft; echo "${COMPREPLY[@]}" """
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True) == "tensorrt\n"


def iter_commands(command=main):
    yield command
    for inner in getattr(command, "commands", {}).values():
        yield from iter_commands(inner)


def test_every_command_and_option_has_help():
    options = [entry for command in iter_commands() for entry in command.params if isinstance(entry, click.Option)]
    assert [entry.name for entry in (*iter_commands(), *options) if not entry.help] == []
