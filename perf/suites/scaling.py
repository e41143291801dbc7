"""More collectors, more shards and more learners, on this machine's cores."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial

import ray
from tensordict import TensorDictBase

import headrace as hr
from perf import buffers, collectors, data, machine
from perf.benchmark import Measure, Plan, Row, Target
from perf.envs import CARTPOLE


@ray.remote(num_cpus=0)
class Learner:
    def __init__(self, buffer: "hr.ReplayBuffer", batch: int) -> None:
        self.sample = partial(buffer.sample, batch)

    async def draw(self) -> TensorDictBase:
        return await self.sample()

    async def count_batches(self, start: float, end: float) -> int:
        """Counts inside a window that all learners share, so that they compete for the cores."""
        while time.monotonic() < start:
            await self.sample()
        batches = 0
        while time.monotonic() < end:
            await self.sample()
            batches += 1
        return batches


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    work = data.vector(plan)
    # Powers of two, up to twice the cores.
    counts = [2**power for power in range(6) if 2**power <= 2 * machine.cores()]

    def against_one(sizes: list[int]) -> list[Target]:
        return [Target("speed", "headrace-01", subject=f"headrace-{n:02}") for n in sizes[1:]]

    yield Row(
        "scaling-collectors",
        "Collect CartPole, by number of collectors, steps",
        {
            f"{name}-{count:02}": partial(start, replace(CARTPOLE, collectors=count))
            for count in counts
            for name, start in (("bare", collectors.bare), ("headrace", collectors.headrace))
        },
        against_one(counts)
        + [Target("speed", f"bare-{n:02}", subject=f"headrace-{n:02}") for n in counts],
        unit="rate",
        mode="full",
        stretch=6,
        rounds=3,
    )

    shards = [1, 2, 4, 8]
    yield Row(
        "scaling-shards",
        "Sample 256 vector rows, by number of shards",
        {f"headrace-{n:02}": partial(buffers.headrace_sample, work, shards=n) for n in shards},
        against_one(shards),
    )

    @cache
    def learners() -> list[ray.actor.ActorHandle]:
        buffer = buffers.fill_headrace(held, work.data)
        actors = [Learner.remote(buffer, work.batch) for _ in range(counts[-1])]
        for actor in actors:
            held.callback(ray.kill, actor)
            data.check_draws(lambda a=actor: ray.get(a.draw.remote()), work.data, work.batch)
        return actors

    def sample_together(count: int, stack: ExitStack) -> Measure:
        def measure(seconds: float) -> float:
            actors, start = learners()[:count], time.monotonic() + 0.03
            counted = [actor.count_batches.remote(start, start + seconds) for actor in actors]
            return seconds / max(1, sum(ray.get(counted)))

        return measure

    yield Row(
        "scaling-learners",
        "Sample 256 vector rows, by number of learners, batches",
        {f"headrace-{n:02}": partial(sample_together, n) for n in counts},
        against_one(counts),
        unit="rate",
        mode="full",
    )
