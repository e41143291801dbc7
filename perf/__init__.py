"""Headrace's benchmarks, beside their limits and their peers. Run `python -m perf --help`."""
