PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-platforms test-old-torch old-torch test-gpu lint dev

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

# The oldest torch of each part: 2.1 for the guard, and 2.4 for `Checkpoints` and `--resume`. Needs micromamba.
OLD_TORCH ?= 2.1 2.4
old-torch: $(OLD_TORCH:%=.venv/torch-%.installed)
test-old-torch: $(OLD_TORCH:%=test-torch-%)

# Left out: the frameworks, which need a newer torch; FSDP2, which needs a GPU there; tests that need newer features.
test-torch-2.1: SELECTION = tests/guard --ignore tests/guard/frameworks tests/checkpoint/test_versions.py \
	-k 'not (under_resume or scalers_factor or (stays_non_finite and True))'
test-torch-%: SELECTION = tests/checkpoint/distributed tests/checkpoint/state tests/test_stored_data.py \
	$(patsubst %,tests/checkpoint/test_%.py,checkpoints preemption) \
	$(patsubst %,tests/resume/test_%.py,distributed hidden_state old_torch script_styles session) \
	tests/resume/files/test_with_engine.py tests/resume/test_startup.py::test_a_spawned_process_resumes \
	-k 'not (fsdp or two_nodes_lose_one or weights_are_stored_once or could_not_be_loaded)'
test-torch-%: .venv/torch-%.installed
	.venv/torch-$*/bin/python -m pytest $(SELECTION) $(PYTEST_OPTIONS)

.PRECIOUS: .venv/torch-%.installed
.venv/torch-%.installed: pyproject.toml requirements-old-torch.txt
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/torch-$* --override-channels --channel conda-forge \
		python=3.11 pip 'numpy<2' 'pytorch=$*.*=cpu_generic*'
	.venv/torch-$*/bin/python -m pip install --quiet --editable . --requirement requirements-old-torch.txt
	touch $@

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
