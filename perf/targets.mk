# make perf [SUITES="sample write"] [QUICK=1] [PERF_ARGS="--only-headrace"]
.PHONY: perf

# The peers need another release of PyTorch than the tests do, so they get their own environment.
.venv-perf/installed: pyproject.toml perf/constraints.txt
	$(PYTHON) -m venv .venv-perf
	.venv-perf/bin/pip install --quiet --constraint perf/constraints.txt --editable '.[perf]'
	@# Without its dependency ray[default], which would change what every Ray cluster here starts.
	.venv-perf/bin/pip install --quiet --no-deps TransferQueue==0.1.11
	touch $@

# The robots suite's peer needs a PyTorch below 2.11. Without this, that suite is reported as not run.
.venv-lerobot/installed:
	$(PYTHON) -m venv .venv-lerobot
	.venv-lerobot/bin/pip install --quiet lerobot==0.4.4 torch==2.9.1 'torchcodec==0.9.*'
	touch $@

perf: .venv-perf/installed
	.venv-perf/bin/python -m perf $(SUITES) $(if $(QUICK),--quick) $(PERF_ARGS)
