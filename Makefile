PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 3
CHECK_JOBS ?= 2
# The quick tests and the quickstart's. CI runs all, with MARKS empty.
MARKS ?= (not server and not slow) or quickstart
LOWEST ?= .venv/lowest

.PHONY: run check test lint lowest install

run: install
	$(BIN)/tokenloom run quickstart

# The quick loop: lint, types, and the tests that start no server and are not slow.
check: lint
	$(BIN)/pytest --numprocesses $(CHECK_JOBS) --dist loadfile -m "not server and not slow"

test: install
	$(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder -m "$(MARKS)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests, with every dependency at its lower bound.
lowest: install
	$(PYTHON) -m venv --clear $(LOWEST)
	$(BIN)/python tests/lower_bounds.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/python -m pip install uv
	$(LOWEST)/bin/uv pip install --python $(LOWEST)/bin/python --requirement $(LOWEST)/requirements.txt --editable .
	$(LOWEST)/bin/pytest $(TESTS)

install: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tokenloom needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	@touch $@
