PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(if $(SHARED),--shared=$(SHARED))

.PHONY: run test test-slow lint

run: .venv/installed  ## the main job; pass overrides as ARGS="data=digits"
	$(BIN)/python train.py model=neighbor_acc $(ARGS)

test: .venv/installed-dev  ## SHARED=directory adds the tests on public tables
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps imbalanced-learn sklearn-compat  # for one test; they would hold scikit-learn back
	touch $@ .venv/installed
