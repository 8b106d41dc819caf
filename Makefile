PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable
YAPF := $(BIN)/yapf --parallel --recursive src tests benchmarks tutorials examples

.PHONY: demo test lint format

demo: .venv/installed
	@$(BIN)/warploom generate "Who is Albert Einstein?" --temperature 0

test: .venv/installed-dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(YAPF) --diff
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(YAPF) --in-place

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/installed
