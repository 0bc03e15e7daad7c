PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
INSTALL := $(PIP) --editable

# Most installed files are never imported, so pip compiles none, and Python caches those that are.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint typecheck pytest docs bench gpu-check graphviz clean

demo: $(VENV)/.demo
	$(BIN)/python examples/digits.py

test:
	@$(MAKE) --no-print-directory --jobs 2 graphviz lint typecheck docs pytest

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache

typecheck: $(VENV)/.dev
	$(BIN)/mypy

# tests/conftest.py forms the groups, and orders them.
pytest: $(VENV)/.dev graphviz
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder

docs: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.switch
	$(BIN)/python -m benchmarks.small_calls
	$(BIN)/python -m benchmarks.flow
	$(BIN)/python -m benchmarks.everyday
	$(BIN)/python -m benchmarks.experts
	$(BIN)/python -m benchmarks.experts_grid
	$(BIN)/python -m benchmarks.lora
	$(BIN)/python -m benchmarks.ways
	$(BIN)/python -m benchmarks.compiled
	$(BIN)/python -m benchmarks.adapters
	$(BIN)/python -m benchmarks.graph
	$(BIN)/python -m benchmarks.loop
	$(BIN)/python -m benchmarks.exits
	$(BIN)/python -m benchmarks.patterns
	$(BIN)/python -m benchmarks.from_module
	$(BIN)/python -m benchmarks.distributed
	$(BIN)/python -m benchmarks.monitor
	$(BIN)/python -m benchmarks.stock

# Installs nothing: a GPU machine has its own build of torch, and may have no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# The tests of pictures need Graphviz, which pip does not have. Only root, as in CI, gets it unasked.
graphviz:
	@command -v dot > /dev/null || { [ "$$(id -u)" = 0 ] && apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qq graphviz > /dev/null; } || \
		{ echo "Install Graphviz: apt, brew or conda install graphviz."; exit 1; }

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(INSTALL) ".[demo]"
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(INSTALL) ".[demo,dev,hf,lightning,plot]"
	@# A CUDA build of torch brings Triton along. It has wheels for Linux only.
	[ "$$(uname)" != Linux ] || $(PIP) --no-deps triton
	@touch $@
