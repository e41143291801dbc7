# make perf [SUITES="sample write"] [QUICK=1] [PERF_ARGS="--only-headrace"]
.PHONY: perf

# The peers need another release of PyTorch than the tests do, so they get their own environment.
.venv-perf/installed: pyproject.toml perf/constraints.txt
	$(PYTHON) -m venv .venv-perf
	.venv-perf/bin/pip install --quiet --constraint perf/constraints.txt --editable '.[perf]'
	touch $@

perf: .venv-perf/installed
	.venv-perf/bin/python -m perf $(SUITES) $(if $(QUICK),--quick) $(PERF_ARGS)
