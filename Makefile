PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-platforms test-gpu lint dev

demo: .venv/demo.installed
	$(BIN)/python examples/demo.py

test: SELECTION := not slow
test-slow: SELECTION := slow
test test-slow: dev
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m "$(SELECTION)" $(PYTEST_OPTIONS)

# Needs root on Debian. The tests of one file share a Slurm, a guest or a mount, so they stay in one process.
test-platforms: dev
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile tests/platforms $(PYTEST_OPTIONS)

# Uses $(PYTHON) as it is, and installs nothing. It needs a CUDA build of torch, torchward's dependencies, pytest,
# pytest-timeout, torchdata and nvidia-ml-py.
test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This torch sees no GPU.")'
	$(PYTHON) -m pytest --confcutdir tests/gpu tests/gpu $(PYTEST_OPTIONS)
	$(PYTHON) benchmarks/saving.py --rounds 3 cuda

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
