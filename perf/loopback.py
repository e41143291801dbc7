"""Runs a row in a process where Ray's own tools start a cluster on loopback and contact nothing.

Ray reads these settings when it is imported, so they can't be given to a process that has it.
"""

import os
import pickle
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from perf.benchmark import Plan, Row
from perf.isolation import isolated_ray
from perf.result import Result
from perf.runner import run_row
from perf.suites import load


def run_row_on_loopback(suite: str, row: Row, plan: Plan) -> Result:
    with isolated_ray() as settings:
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
        environment = inherited | settings
        exchange = Path(settings["HOME"], "exchange")
        exchange.write_bytes(pickle.dumps((suite, row.name, plan)))
        status = subprocess.call([sys.executable, "-m", __name__, exchange], env=environment)
        if status:
            return Result(row, failed={"headrace": f"the row's process ended with {status}"})
        return Result(row, *pickle.loads(exchange.read_bytes()))


def _serve(exchange: Path) -> None:
    suite, name, plan = pickle.loads(exchange.read_bytes())
    with ExitStack() as held:
        result = run_row(next(row for row in load(suite, plan, held) if row.name == name), plan)
    exchange.write_bytes(pickle.dumps((result.values, result.not_run, result.failed)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
