"""From starting Python to the first batch, with no cluster up."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil

from perf.benchmark import Measure, Plan, Row, Target, check

IMPORTS = """
import gymnasium, sys, tensordict, torch
print(256, flush=True)
sys.stdin.read()
"""

FIRST_BATCH = """
import asyncio, sys
import headrace as hr
from perf.envs import CARTPOLE

async def main():
    policy, buffer, runtime = CARTPOLE.policy(), hr.ReplayBuffer(1_000_000), hr.Ray("local")
    async with hr.Pipeline("CartPole-v1", policy=policy, buffer=buffer, runtime=runtime) as pipe:
        print(len(await pipe.sample(256)), flush=True)
        sys.stdin.read()

asyncio.run(main())
"""


@contextmanager
def _printed(program: str) -> Iterator[psutil.Process]:
    """Gives the program's process once it has printed. It then waits for its input to end."""
    command = [sys.executable, "-c", program]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        check((line := process.stdout.readline()) == b"256\n", f"the program printed {line!r}")
        yield process
        process.communicate()
    check(process.returncode == 0, f"the program ended with {process.returncode}")


def _until_it_prints(program: str, stack: ExitStack) -> Measure:
    def measure(seconds: float) -> float:
        start = time.perf_counter()
        with _printed(program):
            return time.perf_counter() - start

    return measure


def _memory(program: str, stack: ExitStack) -> Measure:
    """A page that several processes share counts once."""

    def measure(seconds: float) -> float:
        with _printed(program) as process:
            return sum(p.memory_full_info().pss for p in (process, *process.children(True)))

    return measure


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    yield Row(
        "launch-first-batch",
        "From launch to the first batch",
        {
            "imports": partial(_until_it_prints, IMPORTS),
            "headrace": partial(_until_it_prints, FIRST_BATCH),
        },
        [Target("cost", "imports", 2.5, 1.5)],
        cluster="none",
        rounds=3 if plan.mode == "full" else 1,
    )
    yield Row(
        "launch-memory",
        "Memory of all processes at the first batch",
        {"imports": partial(_memory, IMPORTS), "headrace": partial(_memory, FIRST_BATCH)},
        [Target("cost", "imports")],
        unit="bytes",
        cluster="none",
        rounds=1,
    )
