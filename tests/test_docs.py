"""The docs' commands and snippets run, their links resolve, and they name every option."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from bnfold.cli.main import main
from bnfold.rewrite.propagation.rules import registry
from tests.builder import SAMPLE_DIRECTORY

ROOT = SAMPLE_DIRECTORY.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_code_blocks(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page)], ids=lambda page: page.name)
def test_commands_and_snippets_run(page, cli, tmp_path, monkeypatch):
    shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "sample_models")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "RULES", dict(registry.RULES))
    for language, code in find_code_blocks(page):
        if language == "sh":
            for program, *arguments in map(shlex.split, code.splitlines()):
                assert (program, cli(*arguments).exit_code) == ("bnfold", 0)
        else:
            exec(code, names := {})
            for test in [value for name, value in names.items() if name.startswith("test_")]:
                test()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_option_is_documented():
    options = {name for command in main.commands.values() for option in command.params for name in option.opts}
    text = (ROOT / "docs" / "cli.md").read_text()
    assert not [name for name in options if name.startswith("-") and f"`{name}" not in text]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the export extra")
def test_export_pipeline_example():
    command = [sys.executable, ROOT / "examples" / "export_pipeline.py"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert "3.920 once folded" in process.stdout, process.stderr
