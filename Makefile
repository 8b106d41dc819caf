PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable

.PHONY: demo test lint format

demo: .venv/installed
	@$(BIN)/warploom generate "Who is Albert Einstein?" --temperature 0

test: .venv/installed-dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/yapf --parallel --recursive --in-place src tests benchmarks tutorials examples

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/installed
