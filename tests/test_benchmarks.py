"""Benchmarks are seldom run, so these tests notice when the product or the manual moves away from them."""

import importlib
import pkgutil
import re

import pytest
from manual import PAGES

import benchmarks

MODULES = [each.name for each in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]


@pytest.mark.parametrize("name", MODULES)
def test_every_benchmark_can_be_imported(name):
    importlib.import_module(name)


def test_every_benchmark_that_the_manual_names_exists():
    text = "".join(path.read_text() for path in PAGES.values())
    for name, part in re.findall(r"python -m (benchmarks\.\w+)(?: ([a-z][a-z-]*))?", text):
        module = importlib.import_module(name)
        assert not part or hasattr(module, part.replace("-", "_")), f"{name} has no part {part}"
