"""The workloads of TorchRL's own storage and buffer benchmarks."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial

import torch
from tensordict import TensorDict

from perf import writes
from perf.benchmark import Measure, Plan, Row, Target, check
from perf.buffers import fill_headrace, gatherer, start_headrace, start_torchrl
from perf.data import check_draws
from perf.timing import per_await, per_call, wait
from perf.writes import Write

IMAGES = [(50, 3, 64, 64), (100, 4, 84, 84), (100, 4, 128, 128), (200, 4, 84, 84)]
BATCH, ROWS, POPULATED = 256, 10_000, 400
ROUNDS, FLOATS = 100, 10_000
AGAINST_TORCHRL = [Target("speed", "torchrl")]


def _images(count: int, *shape: int) -> TensorDict:
    number = torch.arange(count, dtype=torch.float32)[:, None]
    leaves = {"pixels": torch.rand(count, *shape), "action": torch.rand(count, 4), "reward": number}
    return TensorDict(leaves, [count])


@cache
def _nested(count: int) -> TensorDict:
    floats = torch.rand(count, 5)
    floats[:, 0] = torch.arange(count)
    pixels = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return TensorDict({"a": floats, ("b", "c"): pixels}, [count])


def _bare_sample(stack: ExitStack) -> Measure:
    gather = gatherer(_nested(ROWS), BATCH)
    check_draws(lambda: TensorDict(gather(), [BATCH]), _nested(ROWS), BATCH, number="a")
    return per_call(gather)


def _headrace_sample(iterate: bool, stack: ExitStack, prefetch: int | None = None) -> Measure:
    buffer = fill_headrace(stack, _nested(ROWS))
    draw = partial(buffer.sample, BATCH)
    if iterate:
        batches = buffer.batches(BATCH, prefetch=prefetch)
        stack.callback(lambda: wait(batches.aclose()))
        draw = batches.__anext__

    async def first() -> TensorDict:
        return await draw()

    check_draws(lambda: wait(first()), _nested(ROWS), BATCH, number="a")
    return per_await(draw)


def _torchrl_sample(iterate: bool, stack: ExitStack, prefetch: int | None = None) -> Measure:
    buffer = start_torchrl(stack, "local", ROWS, batch_size=BATCH, prefetch=prefetch)
    buffer.extend(_nested(ROWS))
    draw = iter(buffer).__next__ if iterate else buffer.sample
    check_draws(draw, _nested(ROWS), BATCH, number="a")
    return per_call(draw)


def _headrace_populate(stack: ExitStack) -> Measure:
    data = _nested(POPULATED)
    buffer = fill_headrace(stack, data)
    check_draws(lambda: wait(buffer.sample(32)), data, 32, number="a")
    return per_await(lambda _: buffer.extend(data), buffer.clear)


def _torchrl_populate(stack: ExitStack) -> Measure:
    data, buffer = _nested(POPULATED), start_torchrl(stack, "local", POPULATED)
    buffer.extend(data)
    check_draws(lambda: buffer.sample(32), data, 32, number="a")
    return per_call(lambda _: buffer.extend(data), buffer.empty)


def _check_floats(drawn: torch.Tensor, floats: torch.Tensor) -> None:
    check(drawn.shape == (3, 1) and torch.isin(drawn, floats).all(), "drew what wasn't written")


def _headrace_rounds(capacity: int, stack: ExitStack) -> Measure:
    buffer = start_headrace(stack, capacity)
    data = TensorDict({"value": torch.randn(FLOATS, 1)}, [FLOATS])

    async def rounds() -> TensorDict:
        for _ in range(ROUNDS):
            await buffer.extend(data)
            batch = await buffer.sample(3)
        return batch

    _check_floats(wait(rounds())["value"], data["value"])
    return per_await(rounds)


def _torchrl_rounds(capacity: int, stack: ExitStack) -> Measure:
    buffer = start_torchrl(stack, "local", capacity, batch_size=3)
    floats = torch.randn(FLOATS, 1)

    def rounds() -> torch.Tensor:
        for _ in range(ROUNDS):
            buffer.extend(floats)
            batch = buffer.sample()
        return batch

    _check_floats(rounds(), floats)
    return per_call(rounds)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    row = partial(Row, stretch=0.5)
    for shape in IMAGES:
        write = Write(partial(_images, *shape), shape[0] * 4, "reward")
        size = "x".join(map(str, shape))
        yield row(
            f"torchrl-write-{size}",
            f"Write {size} float32 pixels",
            {
                "bare-copy": partial(writes.bare_copy, write),
                "headrace": partial(writes.headrace, write, "lazy"),
                "headrace-contiguous": partial(writes.headrace, write, "contiguous"),
                "torchrl-steps-lazy": partial(writes.torchrl, write, "lazy"),
                "torchrl-steps-stacked": partial(writes.torchrl, write, "stacked"),
                "torchrl-contiguous": partial(writes.torchrl, write, "contiguous"),
            },
            [
                Target("speed", "torchrl-steps"),
                Target("speed", "torchrl-contiguous", subject="headrace-contiguous"),
            ],
            mode="quick" if shape == IMAGES[1] else "full",
        )
    for name, iterate in (("sample", False), ("iterate", True)):
        yield row(
            f"torchrl-{name}",
            f"{name.title()} 256 of 10,000 nested rows",
            {
                "bare": _bare_sample,
                "headrace": partial(_headrace_sample, iterate),
                "torchrl-local": partial(_torchrl_sample, iterate),
                "torchrl-prefetching": partial(_torchrl_sample, iterate, prefetch=2),
            },
            AGAINST_TORCHRL,
        )
    yield row(
        "torchrl-prefetch",
        "Iterate over 256 of 10,000 nested rows, 2 batches ahead on a thread",
        {
            "headrace": partial(_headrace_sample, True, prefetch=2),
            "torchrl-local": partial(_torchrl_sample, True, prefetch=2),
        },
        AGAINST_TORCHRL,
    )
    yield row(
        "torchrl-populate",
        "Fill an emptied buffer with 400 nested rows",
        {"headrace": _headrace_populate, "torchrl-local": _torchrl_populate},
        AGAINST_TORCHRL,
    )
    for capacity in (10_000, 100_000, 1_000_000):
        yield row(
            f"torchrl-extend-sample-{capacity}",
            f"100 rounds of extending by 10,000 floats and sampling 3, capacity {capacity:,}",
            {
                "headrace": partial(_headrace_rounds, capacity),
                "torchrl-local": partial(_torchrl_rounds, capacity),
            },
            AGAINST_TORCHRL,
            mode="quick" if capacity == 1_000_000 else "full",
        )
