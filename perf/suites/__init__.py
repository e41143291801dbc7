"""The suites, in the order they run. Each is a module whose `rows(plan, held)` lists its rows.

`held` keeps what several rows of a suite share, until the suite ends. Listing sets nothing up.
"""

import importlib
from contextlib import ExitStack
from fnmatch import fnmatchcase

from perf.benchmark import Plan, Row

SUITES = (
    "learner",
    "launch",
    "sample",
    "replay",
    "write",
    "collect",
    "tensors",
    "growth",
    "compact",
    "checkpoint",
    "datasets",
    "robots",
    "torchrl",
    "queue",
    "tokens",
    "weights",
    "scaling",
    "supervision",
    "idle",
    "endurance",
    "remote",
    "cuda",
)
OPT_IN = ("endurance",)
# The rows that the README and the chart show, and that `python -m perf headline` runs.
HEADLINE = (
    "learner-dqn",
    "launch-*",
    "sample-*",
    "replay-*",
    "write-pixel",
    "collect-cartpole",
    "collect-pong",
    "collect-native",
    "collect-central",
    "compact-memory",
    "load-*-hdf5",
    "export-*",
    "remote-*",
)


def is_headline(row: str) -> bool:
    return any(fnmatchcase(row, pattern) for pattern in HEADLINE)


def load(suite: str, plan: Plan, held: ExitStack) -> list[Row]:
    return list(importlib.import_module(f"{__name__}.{suite}").rows(plan, held))
