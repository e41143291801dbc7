"""Pixel batches on a GPU, from pinned memory, and in and out of GPU storage. They need no Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from tensordict import TensorDict, TensorDictBase, lazy_stack

import headrace as hr
from perf import data
from perf.benchmark import Measure, Plan, Row, Target, Unavailable, check
from perf.buffers import fill_headrace, start_headrace, start_torchrl
from perf.data import Workload, check_draws
from perf.timing import per_await, per_call, wait

DEVICE = "cuda:0"
# Batches between waits for the device. Their time ends only when the last is really there.
BURST = 50
STEPS = 100  # In one write.


def _require_gpu() -> None:
    if not torch.cuda.is_available():
        raise Unavailable("PyTorch finds no CUDA device")


def _per_batch(draw: Callable[[], object]) -> Measure:
    def burst() -> None:
        for _ in range(BURST):
            draw()
        torch.cuda.synchronize()

    return lambda seconds: per_call(burst)(seconds) / BURST


def _check(work: Workload, draw: Callable[[], TensorDictBase]) -> None:
    check(draw()["observation"].device == torch.device(DEVICE), "a batch is not on the GPU")
    check_draws(draw, work.data, work.batch)


def _bandwidth(work: Workload, stack: ExitStack) -> Measure:
    """The time of a batch's bytes, at the bandwidth of one large copy from pinned memory."""
    batches = 64
    host = torch.ones(work.data[: work.batch].bytes() * batches, dtype=torch.uint8).pin_memory()
    device = torch.zeros_like(host, device=DEVICE)
    copy = partial(device.copy_, host, non_blocking=True)
    check(copy().all(), "the copy did not arrive")
    return lambda seconds: _per_batch(copy)(seconds) / batches


def _bare_gather(work: Workload, stack: ExitStack) -> Measure:
    columns = list(work.data.to(DEVICE).items(True, True))

    def gather() -> dict[object, torch.Tensor]:
        index = torch.randint(work.rows, (work.batch,), device=DEVICE)
        return {key: column.index_select(0, index) for key, column in columns}

    _check(work, lambda: TensorDict(gather(), [work.batch]))
    return _per_batch(gather)


def _headrace(work: Workload, on_device: bool, stack: ExitStack, shards: int = 1) -> Measure:
    options = {"device": DEVICE} if on_device else {"pin_memory": True}
    buffer = fill_headrace(stack, work.data, shards=shards, runtime=hr.Inline(), **options)
    draw = partial(buffer.sample, work.batch)
    if not on_device:
        batches = buffer.batches(work.batch, device=DEVICE)
        stack.callback(lambda: wait(batches.aclose()))
        draw = batches.__anext__

    async def burst(count: int = BURST) -> TensorDictBase:
        for _ in range(count):
            batch = await draw()
        torch.cuda.synchronize()
        return batch

    _check(work, lambda: wait(burst(1)))
    return lambda seconds: per_await(burst)(seconds) / BURST


def _torchrl(work: Workload, on_device: bool, stack: ExitStack) -> Measure:
    options = {"device": DEVICE} if on_device else {"pin_memory": True}
    buffer = start_torchrl(stack, "local", work.rows, batch_size=work.batch, **options)
    buffer.extend(work.data)
    draw = buffer.sample if on_device else lambda: buffer.sample().to(DEVICE, non_blocking=True)
    _check(work, draw)
    return _per_batch(draw)


def _steps(work: Workload) -> TensorDictBase:
    return lazy_stack([step.to(DEVICE) for step in work.data[:STEPS].unbind(0)])


def _bare_write(work: Workload, stack: ExitStack) -> Measure:
    source = torch.ones(work.data[:STEPS].bytes(), dtype=torch.uint8, device=DEVICE)
    copy = partial(torch.zeros_like(source).copy_, source)
    check(copy().all(), "the copy did not arrive")
    return _per_batch(copy)


def _headrace_write(work: Workload, stack: ExitStack) -> Measure:
    buffer = start_headrace(stack, 10 * STEPS, device=DEVICE, runtime=hr.Inline())
    write = partial(buffer.extend, _steps(work))  # It returns once its copies have landed.
    wait(write())
    check_draws(lambda: wait(buffer.sample(work.batch)), work.data[:STEPS], work.batch)
    return per_await(write)


def _torchrl_write(work: Workload, stack: ExitStack) -> Measure:
    buffer = start_torchrl(stack, "local", 10 * STEPS, batch_size=work.batch, device=DEVICE)
    write = partial(buffer.extend, _steps(work))
    write()
    check_draws(buffer.sample, work.data[:STEPS], work.batch)
    return _per_batch(write)


def rows(plan: Plan, held: ExitStack) -> Iterator[Row]:
    work = data.pixel(plan)
    row = partial(Row, mode="smoke", cluster="none", needs=_require_gpu)
    yield row(
        "cuda-pinned",
        "Bring 32 pixel rows from pinned memory to the GPU",
        {
            "bandwidth": partial(_bandwidth, work),
            "headrace": partial(_headrace, work, False),
            "torchrl-pinned": partial(_torchrl, work, False),
        },
        [Target("speed", "bandwidth", 0.7, 0.8), Target("speed", "torchrl")],
    )
    yield row(
        "cuda-storage",
        "Sample 32 pixel rows from GPU storage",
        {
            "bare": partial(_bare_gather, work),
            "headrace": partial(_headrace, work, True),
            "headrace-4-shards": partial(_headrace, work, True, shards=4),
            "torchrl-cuda": partial(_torchrl, work, True),
        },
        [Target("speed", "torchrl", 2), Target("cost", "bare")],
    )
    yield row(
        "cuda-write",
        f"Write a lazy stack of {STEPS} pixel steps from the GPU into GPU storage",
        {
            "bare": partial(_bare_write, work),
            "headrace": partial(_headrace_write, work),
            "torchrl-cuda": partial(_torchrl_write, work),
        },
        [Target("speed", "torchrl"), Target("cost", "bare")],
    )
