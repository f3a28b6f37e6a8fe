"""What the manual shows is what the product takes. commands/test_quickstart.py runs its commands."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from manual import PAGES, commands, examples
from support import write_jsonl

from tokenloom import load_recipe
from tokenloom.cli import app
from tokenloom.configs.blocks import Block
from tokenloom.configs.starter import write_starter

COMMANDS = typer.main.get_command(app).commands
TEXT = "".join(path.read_text() for path in PAGES.values())


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_somewhere_and_the_readme_leads_to_every_page(name):
    page = PAGES[name]
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (path := page.parent / target if target else page).exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"
    assert name == "README.md" or f"(docs/{name})" in PAGES["README.md"].read_text()


def test_every_command_option_and_recipe_key_is_described():
    def blocks(kind):
        return [kind, *(each for below in kind.__subclasses__() for each in blocks(below))]

    keys = {
        field.alias or name
        for block in blocks(Block)
        for name, field in block.model_fields.items()
        if not field.exclude
    }
    options = {word for each in COMMANDS.values() for option in each.params for word in option.opts if word[:2] == "--"}
    assert [each for each in sorted(keys | options) if not re.search(rf"(?<![\w-]){each}\b", TEXT)] == []
    assert [each for each in COMMANDS if f"`{each}" not in PAGES["commands.md"].read_text()] == []


@pytest.mark.parametrize("words", commands(), ids=" ".join)
def test_each_command_is_understood_and_its_recipe_is_valid(words, tmp_path):
    for name in ("my-coder.yaml", "first.yaml"):
        write_starter(tmp_path / name)
    for recipe in (Path(__file__).parents[1] / "benchmarks").glob("*.yaml"):
        (tmp_path / recipe.name).write_text(recipe.read_text())
    given = COMMANDS[words[0]].make_context(words[0], words[1:]).params
    if "recipe" in given:
        assert load_recipe(given["recipe"], given["overrides"] or ()).stages


@pytest.mark.parametrize("example", examples("yaml"), ids=lambda example: example[0])
def test_each_recipe_is_valid_and_each_part_of_one_fits_a_whole(example, tmp_path):
    (tmp_path / "whole.yaml").write_text("extends: nanocoder\nsft: {dataset: {files: a}}\nrl: {dataset: {files: b}}")
    _, text = example
    if text.startswith("dataset:"):
        recipes = [f"sft:\n  {each.replace(chr(10), chr(10) + '  ')}" for each in re.split(r"\n(?=dataset)", text)]
    else:
        recipes = [text]
    for recipe in recipes:
        (tmp_path / "part.yaml").write_text(recipe if "name:" in recipe else f"extends: whole.yaml\n{recipe}")
        assert load_recipe("part.yaml").stages


@pytest.mark.usefixtures("api", "needs_isolation")
@pytest.mark.parametrize("name", ["commands.md", "datasets.md", "rewards.md", "sandbox.md"])
def test_each_python_example_runs(name, tmp_path):
    """That of tuning.md needs a vision model, and is in train/test_vision.py."""
    write_jsonl("chats.jsonl", [{"prompt": "Hi", "completion": "Yo"}])
    (tmp_path / "example.py").write_text("\n".join(code for _, code in examples("python", name)))
    subprocess.run([sys.executable, "example.py"], check=True)
    assert (tmp_path / "trial/mixtures/quickstart/manifest.json").exists() == (name == "commands.md")
