"""Sampling sequences: Headrace while another process writes, TorchRL with nobody writing."""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import numpy as np
import ray
from tensordict import TensorDict, TensorDictBase

import headrace as hr
from perf.benchmark import Measure, check, require
from perf.buffers import start_headrace, start_torchrl
from perf.data import EPISODE, Workload, check_batch, check_draws, columns_of
from perf.timing import per_await, per_call, reach, wait

COUNT = LENGTH = 16
ENVS, STEPS = 20, 50
# A rollout of 1,000 rows this often is about what two CartPole collectors write.
INTERVAL = 0.01


@ray.remote(num_cpus=0)
class Writer:
    """Writes the workload as rollouts, round and round, so that episodes span several writes."""

    def __init__(self, buffer: "hr.ReplayBuffer", work: Workload) -> None:
        self.buffer = buffer
        self.rollouts = [part.clone() for part in work.data.view(ENVS, -1).split(STEPS, 1)]
        self.upcoming = itertools.cycle(self.rollouts)
        self.writing = False

    async def fill(self) -> None:
        for _ in self.rollouts:
            await self.buffer.extend(next(self.upcoming))

    async def write(self) -> None:
        self.writing, due = True, time.perf_counter()
        while self.writing:
            await self.buffer.extend(next(self.upcoming))
            due += INTERVAL
            await asyncio.sleep(max(0, due - time.perf_counter()))

    async def stop(self) -> None:
        self.writing = False


def _check(work: Workload, sample: Callable[[], TensorDictBase]) -> None:
    check_draws(sample, work.data, COUNT, LENGTH)
    numbers = check_batch(sample(), work.data, COUNT, LENGTH)
    check((numbers.diff() == 1).all(), "a sequence's steps are not consecutive")
    check(((numbers // EPISODE).diff() == 0).all(), "a sequence crosses episodes")


def bare(work: Workload, stack: ExitStack) -> Measure:
    """Draws starts within episodes, and takes the rows that follow them from each column."""
    columns, steps = columns_of(work.data).items(), np.arange(LENGTH)
    firsts = np.flatnonzero(np.arange(work.rows) % EPISODE <= EPISODE - LENGTH)[:, None]
    draw = np.random.default_rng(0).integers

    def gather() -> dict[object, np.ndarray]:
        index = firsts[draw(len(firsts), size=COUNT)] + steps
        return {key: column.take(index, 0) for key, column in columns}

    _check(work, lambda: TensorDict(gather(), [COUNT, LENGTH]))
    return per_call(gather)


def headrace(work: Workload, stack: ExitStack) -> Measure:
    buffer = start_headrace(stack, work.rows)
    writer = Writer.remote(buffer, work)
    stack.callback(ray.kill, writer)
    ray.get(writer.fill.remote())
    sample = partial(buffer.sample, COUNT, sequence_length=LENGTH)

    def inserted() -> int:
        return wait(buffer.stats()).inserted

    def measure(seconds: float) -> float:
        before, writing = inserted(), writer.write.remote()
        reach(inserted, before + 1, 0.001)
        value = per_await(sample)(seconds)
        _check(work, lambda: wait(sample()))
        ray.get([writer.stop.remote(), writing])
        return value

    return measure


def torchrl(work: Workload, cached: bool, stack: ExitStack) -> Measure:
    """Its cache of episode bounds holds only while the data is unchanged."""
    require("torchrl")
    from torchrl.data import SliceSampler

    sampler = SliceSampler(
        slice_len=LENGTH,
        traj_key=("collector", "traj_ids"),
        truncated_key=None,
        cache_values=cached,
    )
    buffer = start_torchrl(stack, "local", work.rows, sampler=sampler, batch_size=COUNT * LENGTH)
    buffer.extend(work.data)
    _check(work, lambda: buffer.sample().reshape(COUNT, LENGTH))
    return per_call(buffer.sample)
