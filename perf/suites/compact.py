"""A million real Pong transitions, compact and compressed: their memory, and a batch's time."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import torch
from tensordict import TensorDict

import headrace as hr
from perf import envs, machine
from perf.benchmark import Measure, Plan, Row, Target, check, require
from perf.buffers import start_headrace
from perf.data import check_draws
from perf.timing import per_await, wait

BATCH = 32
FRAME_BYTES = 84 * 84


def _record(episodes: int) -> TensorDict:
    """Whole episodes of random play. Each step carries its number, so batches can be checked."""
    env, steps = envs.pong(), []
    env.action_space.seed(0)
    for episode in range(episodes):
        (observation, _), done = env.reset(seed=episode), False
        while not done:
            action = env.action_space.sample()
            following, reward, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            flags = [terminated], [truncated], [done]
            steps.append((observation, action, following, np.float32([reward]), *flags, episode))
            observation = following
    env.close()
    after = [("next", key) for key in ("observation", "reward", "terminated", "truncated", "done")]
    keys = ["observation", "action", *after, ("collector", "traj_ids")]
    columns = dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))
    return TensorDict(columns | {"number": torch.arange(len(steps))}, [len(steps)])


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    capacity = plan.size(1_000_000, 4_000)
    recorded = cache(partial(_record, plan.size(3, 1)))

    def fill(stack: ExitStack, size: int, **options: object) -> "hr.ReplayBuffer":
        buffer = start_headrace(stack, size, **options)
        for _ in range(size // len(recorded()) + 1):
            wait(buffer.extend(recorded()))
        kept = wait(buffer.stats()).size
        check(kept == size, f"the buffer holds {kept} rows of {size}")
        check_draws(lambda: wait(buffer.sample(BATCH)), recorded(), BATCH, number="number")
        return buffer

    @cache
    def compact(compress: bool) -> tuple["hr.ReplayBuffer", int]:
        """The buffer, and the larger of what it says it reserved and what the kernel counts."""
        machine.require_memory(capacity * (1000 if compress else FRAME_BYTES * 1.3))
        before = machine.resident_bytes("Pss_Shmem")
        buffer = fill(held, capacity, compact=True, frame_stack=4, compress=compress)
        counted = machine.resident_bytes("Pss_Shmem") - before
        return buffer, max(counted, wait(buffer.stats()).nbytes)

    def memory(stack: ExitStack, compress: bool = False) -> Measure:
        return lambda seconds: compact(compress)[1]

    def sample_compact(stack: ExitStack, compress: bool = False) -> Measure:
        return per_await(partial(compact(compress)[0].sample, BATCH))

    def sample_plain(stack: ExitStack) -> Measure:
        # A plain million would take 56 GB. Fewer rows can only make this side faster.
        return per_await(partial(fill(stack, min(capacity, 20_000)).sample, BATCH))

    row = partial(Row, mode="full", needs=partial(require, "ale_py", "cv2", "lz4"))
    yield row(
        "compact-memory",
        "Memory for 1,000,000 Pong transitions",
        {"computed-frames": lambda stack: lambda _: capacity * FRAME_BYTES, "headrace": memory},
        [Target("value", must=8e9, goal=7.3e9), Target("cost", "computed-frames")],
        unit="bytes",
        rounds=1,
    )
    yield row(
        "compact-sample",
        "Sample 32 Pong transitions, of 1,000,000 compact and of 20,000 plain",
        {"headrace-plain": sample_plain, "headrace": sample_compact},
        [Target("cost", "headrace-plain", 2)],
    )
    yield row(
        "compress-memory",
        "Memory for 1,000,000 Pong transitions with compress=True",
        {"headrace": partial(memory, compress=True)},
        [Target("value", must=0.6e9, goal=0.35e9)],
        unit="bytes",
        rounds=1,
    )
    yield row(
        "compress-sample",
        "Sample 32 Pong transitions, of 1,000,000 compressed and of 20,000 plain",
        {"headrace-plain": sample_plain, "headrace": partial(sample_compact, compress=True)},
        [Target("cost", "headrace-plain", 4, 2)],
    )
