"""The memory of all processes, early and late in ten minutes of collecting and learning."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial

import torch

import headrace as hr
from perf import machine
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.collectors import check_actions, start_pipeline
from perf.envs import CARTPOLE
from perf.timing import wait

READINGS = 100


async def _learn(pipeline: "hr.Pipeline", seconds: float) -> list[int]:
    net, start, readings = CARTPOLE.policy(), time.monotonic(), []
    for reading in range(1, READINGS + 1):
        while time.monotonic() < start + seconds * reading / READINGS:
            for _ in range(20):
                batch = await pipeline.sample(256)
                await pipeline.update_priority(batch["index"], torch.rand(256) + 0.1)
            await pipeline.update_policy(net)
        check_actions(CARTPOLE, await pipeline.sample(256))
        readings.append(machine.resident_bytes())
    check((await pipeline.stats()).restarts == 0, "a restart may have hidden a leak")
    return readings


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    @cache
    def readings() -> list[int]:
        buffer = hr.ReplayBuffer(CARTPOLE.capacity, sampler=hr.Prioritized(0.6, 0.4))
        return wait(_learn(start_pipeline(CARTPOLE, held, buffer=buffer), plan.size(600, 5)))

    def tenth(number: int, stack: ExitStack) -> Measure:
        values = itertools.cycle(readings()[(number - 1) * 10 : number * 10])
        return lambda seconds: next(values)

    # In the first minute the ring fills and every process touches it for the first time.
    yield Row(
        "endurance-memory",
        "Memory in the 2nd and the 10th minute of a run",
        {"headrace-early": partial(tenth, 2), "headrace": partial(tenth, 10)},
        [Target("cost", "headrace-early", 1.02)],
        unit="bytes",
        mode="full",
        rounds=10,
    )
