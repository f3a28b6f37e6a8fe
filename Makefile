PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv/lowest

.PHONY: run test lint lowest install

run: install
	$(BIN)/tokenloom run quickstart

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests, with every dependency at its lower bound. KEEP=torch leaves a package at the version that `dev` has.
lowest: install
	$(PYTHON) -m venv --clear $(LOWEST)
	$(BIN)/python tests/lower_bounds.py $(KEEP) > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --no-compile --requirement $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install --no-deps --editable .
	$(LOWEST)/bin/pytest $(TESTS)

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tokenloom needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	@touch $@
