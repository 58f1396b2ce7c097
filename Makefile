PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test bench paper aflam lint format

demo: .venv/.installed
	$(BIN)/cutlayer demo

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 2

# For the options: make bench ARGS=--help
bench: .venv/.installed
	$(BIN)/python -m benchmarks $(ARGS)

paper: .venv/.installed
	$(BIN)/python -m studies $(ARGS)

aflam: .venv/.installed
	$(BIN)/python -m studies.aflam $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: .venv/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "cutlayer needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(PIP_INSTALL) .
	@touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP_INSTALL) '.[dev]'
	@touch $@
