"""From starting Python to the first batch, with no cluster up."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from perf.benchmark import Measure, Plan, Row, Target, check

IMPORTS = """
import gymnasium, ray, tensordict, torch
print(256, flush=True)
"""

FIRST_BATCH = """
import asyncio
import headrace as hr
from perf.envs import CARTPOLE

async def main():
    policy, buffer, runtime = CARTPOLE.policy(), hr.ReplayBuffer(1_000_000), hr.Ray("local")
    async with hr.Pipeline("CartPole-v1", policy=policy, buffer=buffer, runtime=runtime) as pipe:
        print(len(await pipe.sample(256)), flush=True)

asyncio.run(main())
"""


def _until_it_prints(program: str, stack: ExitStack) -> Measure:
    def measure(seconds: float) -> float:
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
            line = process.stdout.readline()
            elapsed = time.perf_counter() - start
            process.communicate()
        check(line == b"256\n" and process.returncode == 0, f"the program printed {line!r}")
        return elapsed

    return measure


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    yield Row(
        "launch-first-batch",
        "From launch to the first batch",
        {
            "imports": partial(_until_it_prints, IMPORTS),
            "headrace": partial(_until_it_prints, FIRST_BATCH),
        },
        [Target("value", must=15)],
        cluster="none",
        rounds=2 if plan.mode == "full" else 1,
    )
