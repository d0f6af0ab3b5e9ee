"""The README and the docs: their examples run, their links resolve, and they cover the public interface."""

import dataclasses
import re
import runpy

import click
import pytest

import onnxgraft
from onnxgraft.cli import main
from onnxgraft.dsl.vocabulary import FUNCTIONS
from tests.doc_examples import FENCE, run_examples
from tests.support import ROOT

pages = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.stem
)


def read_page(page):
    return (ROOT / page).read_text("utf-8")


@pages
def test_examples_give_the_documented_output(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pages
def test_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read_page(page)))
    broken = []
    for link in re.findall(r'(?:\]\(|src=")(?!\w+:)([^)\s"]+)', prose):
        name, _, anchor = link.partition("#")
        path = page.parent / name if name else page
        if not path.exists() or (anchor and path.suffix == ".md" and anchor not in list_anchors(path)):
            broken.append(link)
    assert not broken


def test_the_catalogue_is_current():
    page = runpy.run_path(ROOT / "docs/catalogue.py")["page"](onnxgraft.load_rules())
    assert page == read_page("docs/catalogue.md"), "run: python docs/catalogue.py"


def test_every_command_and_option_is_documented():
    def list_words(command, path):
        yield " ".join(path)
        yield from (option.opts[-1] for option in command.params if isinstance(option, click.Option) and path)
        for name, inner in getattr(command, "commands", {}).items():
            yield from list_words(inner, [*path, name])

    manual = "".join(map(read_page, ROOT.glob("docs/*.md")))
    assert {word for word in list_words(main, []) if not re.search(rf"{word}\b", manual)} == set()


def test_every_public_name_is_documented():
    names = [*onnxgraft.__all__, *(field.name for field in dataclasses.fields(onnxgraft.Options))]
    assert [name for name in names if not re.search(rf"[`.]{name}[`(]", read_page("docs/api.md"))] == []


def test_every_function_of_the_rule_language_is_documented():
    reference = read_page("docs/language.md")
    assert [name for name in FUNCTIONS if f"`{name}(" not in reference and f"`{name}`" not in reference] == []
