PYTHON ?= python3
BIN := .venv/bin
# tests/conftest.py makes the groups, and puts the longest first.
TWO_WORKERS := --numprocesses 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install run test test-slow test-matrix test-cuda lint types links scores soak

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would compile on one core. Some packages ship files for other versions of Python.
	$(BIN)/python -m compileall -qq -j0 -x '/tests/' .venv/lib pipeline actors storage || true
	touch $@

run: install
	$(BIN)/headrace run --env CartPole-v1

test: install
	$(BIN)/pytest $(TWO_WORKERS) -m 'not slow'

test-slow: install
	$(BIN)/pytest $(TWO_WORKERS) -m slow $(SLOW)

test-matrix:
	$(PYTHON) tests/matrix.py

# PYTEST=pytest uses an environment of your own, which needs Ray only for `headrace check`.
PYTEST ?= $(BIN)/pytest
test-cuda: $(if $(findstring $(BIN),$(PYTEST)),install)
	$(PYTEST) -m cuda

lint: install links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PYTHONPATH=build/links $(BIN)/lint-imports --no-cache --no-logo

types: install links
	MYPYPATH=build/links $(BIN)/mypy -p headrace

# Checkers can't follow setuptools' package-dir, so they get a tree of links.
links:
	rm -rf build/links
	mkdir -p build/links
	cp -rs "$(CURDIR)/pipeline" build/links/headrace
	cp -rs "$(CURDIR)/actors" "$(CURDIR)/storage" build/links/headrace/

# make scores [TASKS="dqn_acrobot ppo_hopper"]
scores: install
	$(BIN)/python -m perf.scores $(TASKS)

soak: install
	MODEL_GAMES=100 $(BIN)/pytest tests/pipeline/test_pipeline_model.py
	$(BIN)/python -m tests.soak $(if $(KILLS),--kills $(KILLS))

-include perf/targets.mk
