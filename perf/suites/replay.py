"""What the buffer's other calls cost, beside a plain sample from the same buffer."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
import torch
from tensordict import TensorDict

import headrace as hr
from perf import buffers, data
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.data import REWARD, Workload, check_batch, check_draws
from perf.timing import per_await, per_call, wait

ENVS, STEPS = 20, 64
SEQUENCES, LENGTH = 64, 80
CAMERA, CHUNKS = (3, 96, 96), 64
OFFSETS = {"observation": [-1, 0], "action": list(range(16))}
ACHIEVED = ("next", "observation")

Filled = Callable[[], tuple[hr.ReplayBuffer, TensorDict]]


def fill(
    stack: ExitStack, work: Workload, horizon: int, **options: object
) -> tuple[hr.ReplayBuffer, TensorDict]:
    """The workload in episodes of `horizon` steps, written a rollout at a time."""
    rows, number = work.data.clone(recurse=False), torch.arange(work.rows)
    done = (number % horizon == horizon - 1)[:, None]
    rows["next", "done"] = rows["next", "terminated"] = done
    rows["collector", "traj_ids"] = number // horizon
    buffer = buffers.start_headrace(stack, work.rows, **options)
    for rollout in rows.view(ENVS, -1).split(STEPS, 1):
        wait(buffer.extend(rollout))
    return buffer, rows


def plain(filled: Filled, batch: int, stack: ExitStack) -> Measure:
    buffer, rows = filled()
    check_draws(lambda: wait(buffer.sample(batch)), rows, batch)
    return per_await(partial(buffer.sample, batch))


def future(filled: Filled, batch: int, horizon: int, stack: ExitStack) -> Measure:
    buffer, rows = filled()
    sample = partial(buffer.sample, batch, future=hr.Future([ACHIEVED]))
    numbers = check_batch(drawn := wait(sample()), rows, batch)
    later = numbers + drawn["future", "steps"][:, 0]
    check(torch.equal(later // horizon, numbers // horizon), "a later row is of another episode")
    check(torch.equal(drawn["future"][ACHIEVED], rows[ACHIEVED][later]), "a later row differs")
    check((later - numbers).float().mean() > horizon / 6, "the later rows are too near")
    return per_await(sample)


def _batches(buffer: hr.ReplayBuffer, batch: int) -> list[TensorDict]:
    """So many batches that their rows don't stay in the processor's caches."""
    return wait(buffer.sample(4000 * batch, keys=["action"])).split(batch)


def get(filled: Filled, batch: int, stack: ExitStack) -> Measure:
    buffer, rows = filled()
    indices = itertools.cycle([drawn["index"] for drawn in _batches(buffer, batch)])
    check_draws(lambda: wait(buffer.get(next(indices))), rows, batch)
    return per_await(lambda: buffer.get(next(indices)))


def update(filled: Filled, batch: int, stack: ExitStack) -> Measure:
    buffer, _ = filled()
    first, *batches = _batches(buffer, batch)
    for action in (first["action"] + 1, first["action"]):
        wait(buffer.update(first["index"], {"action": action}))
        check(
            torch.equal(wait(buffer.get(first["index"]))["action"], action), "a row kept its value"
        )
    arguments = itertools.cycle([(b["index"], b.select("action")) for b in batches])
    return per_await(lambda: buffer.update(*next(arguments)))


def sequences(work: Workload, updated: bool, stack: ExitStack) -> Measure:
    """R2D2's loop gives small priorities to the rows that start a sequence, and to no others."""
    buffer, rows = fill(stack, work, data.EPISODE, sampler=hr.Prioritized(0.9))

    async def lower() -> None:
        async for some in buffer.rows(keys=[REWARD]):
            index = some["index"][some[REWARD][:, 0] % data.EPISODE <= data.EPISODE - LENGTH]
            await buffer.update_priority(index, np.full(len(index), 1e-3))

    if updated:
        wait(lower())
    sample = partial(buffer.sample, SEQUENCES, sequence_length=LENGTH)
    check_draws(lambda: wait(sample()), rows, SEQUENCES, LENGTH)
    return per_await(sample)


def _robot_rows(count: int) -> TensorDict:
    """Episodes of a camera and an arm. Each row's camera and action begin with its number."""
    number = torch.arange(count)
    camera = torch.randint(256, (count, *CAMERA), dtype=torch.uint8)
    camera.view(count, -1)[:, 0] = number % 256
    return TensorDict(
        observation=camera,
        action=number[:, None].repeat(1, 7).float(),
        next={"done": (number % data.EPISODE == data.EPISODE - 1)[:, None]},
        collector={"traj_ids": number // data.EPISODE},
        batch_size=[count],
    )


def _around(numbers: np.ndarray, key: str) -> np.ndarray:
    first = numbers[:, None] // data.EPISODE * data.EPISODE
    return np.clip(numbers[:, None] + OFFSETS[key], first, first + data.EPISODE - 1)


def bare_offsets(robot: Callable[[], TensorDict], stack: ExitStack) -> Measure:
    """Only the copies: the rows' numbers are worked out beforehand."""
    columns = {key: robot()[key].numpy() for key in OFFSETS}
    anchors = np.random.default_rng(0).integers(len(robot()), size=(1000, CHUNKS))
    places = itertools.cycle([{key: _around(some, key) for key in OFFSETS} for some in anchors])
    return per_call(lambda: [columns[key].take(rows, 0) for key, rows in next(places).items()])


def offsets(robot: Callable[[], TensorDict], stack: ExitStack) -> Measure:
    buffer = buffers.start_headrace(stack, len(robot()))
    wait(buffer.extend(robot()))
    sample = partial(buffer.sample, CHUNKS, offsets=OFFSETS, keys=[])
    batch = wait(sample())
    numbers = batch["action"][:, 0, 0].long().numpy()
    check(len(set(numbers)) > CHUNKS // 2, "the anchors are too alike")
    for key in OFFSETS:
        check(torch.equal(batch[key], robot()[key][_around(numbers, key)]), f"{key} differs")
    return per_await(sample)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    work = data.vector(plan)
    filled = {horizon: cache(partial(fill, held, work, horizon)) for horizon in (50, 1000)}
    for horizon, bound in ((50, 3), (1000, 6)):
        yield Row(
            f"replay-future-{horizon}",
            f"Sample 256 vector rows with a later one, from episodes of {horizon:,} steps",
            {
                "headrace-plain": partial(plain, filled[horizon], work.batch),
                "headrace-future": partial(future, filled[horizon], work.batch, horizon),
            },
            [Target("cost", "headrace-plain", bound, 2, subject="headrace-future")],
        )
    yield Row(
        "replay-by-index",
        "Get 256 vector rows, and rewrite their actions",
        {
            "headrace-sample": partial(plain, filled[50], work.batch),
            "headrace-get": partial(get, filled[50], work.batch),
            "headrace-update": partial(update, filled[50], work.batch),
        },
        [
            Target("cost", "headrace-sample", 1, subject="headrace-get"),
            Target("cost", "headrace-sample", 2, subject="headrace-update"),
        ],
        stretch=0.25,
        repeat=4,
    )
    yield Row(
        "replay-prioritized-sequences",
        f"Sample {SEQUENCES} sequences of {LENGTH} by priority, before and after updates",
        {
            "headrace-fresh": partial(sequences, work, False),
            "headrace-updated": partial(sequences, work, True),
        },
        [Target("cost", "headrace-fresh", 2, 1, subject="headrace-updated")],
    )
    robot = cache(partial(_robot_rows, plan.size(20_000, 2_000)))
    yield Row(
        "replay-offsets",
        f"Sample {CHUNKS} rows, each with 2 camera frames and 16 actions",
        {"bare-gather": partial(bare_offsets, robot), "headrace": partial(offsets, robot)},
        [Target("cost", "bare", 1.5, 1.1)],
    )
