PYTHON ?= python3
BIN := .venv/bin

.PHONY: install run test test-cuda lint types soak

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
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# PYTEST=pytest uses an environment of your own, which needs no Ray.
PYTEST ?= $(BIN)/pytest
test-cuda: $(if $(findstring $(BIN),$(PYTEST)),install)
	$(PYTEST) -m cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# Type checkers can't follow setuptools' package-dir, so they get a tree of links.
types: install
	rm -rf build/types
	mkdir -p build/types
	cp -rs "$(CURDIR)/pipeline" build/types/headrace
	cp -rs "$(CURDIR)/actors" "$(CURDIR)/storage" build/types/headrace/
	MYPYPATH=build/types $(BIN)/mypy -p headrace

soak: install
	$(BIN)/python -m tests.soak

-include perf/targets.mk
