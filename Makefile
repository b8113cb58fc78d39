PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint dev

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(PYTEST_OPTIONS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

dev: .venv/dev.installed

.venv/%.installed: pyproject.toml $(wildcard requirements-*.txt) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable . --requirement requirements-$*.txt
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
