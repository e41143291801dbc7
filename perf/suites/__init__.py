"""The suites, in the order they run. Each is a module whose `rows(plan, held)` lists its rows.

`held` keeps what several rows of a suite share, until the suite ends. Listing sets nothing up.
"""

import importlib
from contextlib import ExitStack

from perf.benchmark import Plan, Row

SUITES = (
    "learner",
    "launch",
    "sample",
    "replay",
    "write",
    "collect",
    "growth",
    "compact",
    "checkpoint",
    "datasets",
    "torchrl",
    "queue",
    "weights",
    "scaling",
    "idle",
    "endurance",
    "remote",
    "cuda",
)
OPT_IN = ("endurance",)


def load(suite: str, plan: Plan, held: ExitStack) -> list[Row]:
    return list(importlib.import_module(f"{__name__}.{suite}").rows(plan, held))
