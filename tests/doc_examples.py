"""Runs the examples of a Markdown page from top to bottom.

| fence | what is done |
| --- | --- |
| any with `title="FILE"` | It is written to that file. |
| `console` | Each `$ onnxgraft` line runs, and exits with 0 or as its `# exit N` says. The lines under it appear in its output, in order, with any spacing and with `...` for any text. |
| `sh` | Its `onnxgraft` lines are only parsed. |
| `python` | It runs, in one namespace for the page. |
| `graft`, or `json` with a "format" | It loads as rules. |
"""  # noqa: E501

import re
import shlex
import shutil
from pathlib import Path

import click
from click.testing import CliRunner

import onnxgraft
from onnxgraft.cli import main
from tests.support import ROOT

FENCE = re.compile(r'^( *)```(\w*)(?: +title="([^"]+)")? *\n(.*?)^\1```', re.MULTILINE | re.DOTALL)


def run_session(text):
    for entry in re.split(r"^ *\$ ", text.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        program, *args = shlex.split(command, comments=True)
        assert program == "onnxgraft", "other programs belong in an sh block"
        run = CliRunner().invoke(main, args, prog_name=program, catch_exceptions=False)
        status = re.search(r"# exit (\d)", command)
        assert run.exit_code == int(status[1] if status else 0), f"{command}\n{run.output}"
        printed = ("".join(line.split()) for line in run.output.splitlines())
        for line in (line for line in shown if line.strip() not in ("", "...")):
            pattern = ".*".join(map(re.escape, "".join(line.split()).split("...")))
            assert any(re.fullmatch(pattern, output_line) for output_line in printed), (
                f"{command}\nlacks: {line}\n{run.output}"
            )


def parse_commands(text):
    for line in re.findall(r"^ *onnxgraft ([^|>&\n]*)", text.replace("\\\n", " "), re.MULTILINE):
        command, args = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group) and not args[0].startswith("-"):
            command, args = command.commands[args[0]], args[1:]
        if "--help" not in args and "--version" not in args:
            command.make_context("onnxgraft", args)


def run_examples(page):
    """Run the examples in the file `page` in the working directory, which gets a copy of examples/."""
    shutil.copytree(ROOT / "examples", "examples")
    names = {}
    for _, language, title, text in FENCE.findall(page.read_text("utf-8")):
        if title:
            Path(title).parent.mkdir(parents=True, exist_ok=True)
            Path(title).write_text(text, encoding="utf-8")
        elif language == "console":
            run_session(text)
        elif language == "sh":
            parse_commands(text)
        elif language == "python":
            exec(compile(text, f"an example in {page.name}", "exec"), names)
        elif language == "graft" or (language == "json" and '"format"' in text):
            (path := Path(f"example.{language}")).write_text(text, encoding="utf-8")
            onnxgraft.load_rules(path)
            path.unlink()
