"""The docs' commands, flags, files and links are real ones."""

import re
import shlex
import tomllib
from itertools import takewhile
from pathlib import Path

import click
import pytest

from driftgate.cli import main
from driftgate.core.policy import load_policy
from driftgate.runs.recordings import open_recording
from driftgate.settings import ServeSettings, load_settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = sorted((ROOT / "docs").glob("*.md"))
REFERENCE = ROOT / "docs/reference"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(language):
    return [
        block
        for page in PAGES
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]


def test_every_command_parses():
    lines = re.findall(r"^driftgate .*", "".join(blocks("sh")).replace("\\\n", ""), re.MULTILINE)
    for line in lines:
        words = shlex.split(line, comments=True)
        _, name, *arguments = takewhile(lambda word: word not in ("&", "|", "||", ">", "2>"), words)
        main.commands[name].make_context(name, arguments, parent=click.Context(main))
    assert len(lines) > 10


def test_every_toml_example_and_the_golden_file_load(tmp_path):
    path = tmp_path / "example"
    for block in blocks("toml"):
        path.write_text(block)
        assert (
            load_settings(ServeSettings, {}, path)
            if "candidate" in tomllib.loads(block)
            else load_policy(path)
        )
    path.write_text(next(block for block in blocks("json") if "generated_ids" in block))
    assert len(open_recording(path)) == 1


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-")
            for each in re.findall(r"^#+ (.*)", text, re.MULTILINE)
        ]
        assert not anchor or anchor in headings, (target, anchor)


@each_page
def test_every_picture_exists(page):
    for source in re.findall(r'<img src="([^"]*)"', page.read_text()):
        assert (page.parent / source).is_file()


def test_the_guide_has_at_most_4000_words():
    assert 0 < sum(len(page.read_text().split()) for page in GUIDE) <= 4000


def test_the_readme_lists_the_guide_and_the_index_lists_the_reference():
    readme, index = (ROOT / "README.md").read_text(), (REFERENCE / "README.md").read_text()
    assert [page.name for page in GUIDE if f"](docs/{page.name})" not in readme] == []
    assert [page.name for page in REFERENCE.glob("*.md") if f"]({page.name})" not in index] == ["README.md"]
